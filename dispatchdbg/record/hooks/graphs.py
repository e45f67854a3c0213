"""CUDA graphs: when one is being captured, and each replay as one event."""

from collections.abc import Callable
from typing import Any

import torch

from dispatchdbg.model.events import GRAPH_REPLAY
from dispatchdbg.record.hooks.dispatch_mode import RecordingMode


class GraphHooks:
    """`after_capture` is called once a capture is over, when a paused recording may have resumed."""

    def __init__(self, mode: RecordingMode, after_capture: Callable[[], None]) -> None:
        self._mode, self._recorder, self._after_capture = mode, mode.recorder, after_capture

    def begin_capture(self, original: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
        original(graph, *args, **kwargs)
        self._recorder.capture_began(graph)
        # A graph replays on the device that it was captured on, and does not say which that is.
        graph._dispatchdbg = torch.device("cuda", torch.cuda.current_device())

    def end_capture(self, original: Callable[..., None], graph: Any) -> None:
        try:
            original(graph)
        finally:
            self._recorder.capture_ended(graph)
            self._after_capture()

    def replay(self, original: Callable[..., None], graph: Any) -> None:
        if not self._mode.is_recording_here():
            return original(graph)
        gpus = self._recorder.gpus
        likeliest = gpus[0] if len(gpus) == 1 else torch.device("cuda", torch.cuda.current_device())
        device = getattr(graph, "_dispatchdbg", likeliest)
        for gpu in {device, *gpus}:  # a capture can spread to other devices
            self._recorder.memory.invalidate_device(gpu)
        with self._mode.suspended():
            self._mode.launch(GRAPH_REPLAY, device, {}, lambda: original(graph))
        return None
