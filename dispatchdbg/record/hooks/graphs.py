"""CUDA graphs: when one is being captured, and each replay as one event that has its ops' reads and writes."""

import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from dispatchdbg.model.events import CAPTURE, FREED, GRAPH_REPLAY, Access, Sync
from dispatchdbg.record.core import Launch, OpenEvent, Position, Results, Stores
from dispatchdbg.record.hooks.front_end import FrontEnd
from dispatchdbg.record.hooks.graph_captures import CaptureObserver, GraphCapture, Use
from dispatchdbg.record.hooks.graph_results import ResultObserver


class GraphHooks:
    """`after_capture` is called once a capture is over, when a paused recording may have resumed."""

    def __init__(self, front_end: FrontEnd, after_capture: Callable[[], None]) -> None:
        self._front_end, self._recorder, self._after_capture = front_end, front_end.recorder, after_capture

    # Each op pays for an observer, so these two join only once the program has a graph.
    @cached_property
    def _captures(self) -> CaptureObserver:
        self._recorder.add_observer(observer := CaptureObserver(self._front_end))
        return observer

    @cached_property
    def _results(self) -> ResultObserver:
        self._recorder.add_observer(observer := ResultObserver(self._recorder))
        return observer

    def begin_capture(self, original: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
        original(graph, *args, **kwargs)
        self._recorder.capture_began(graph)
        # A graph replays on the device that it was captured on, and does not say which that is.
        graph._dispatchdbg = torch.device("cuda", torch.cuda.current_device())
        graph._dispatchdbg_capture = None
        if self._front_end.is_recording_here() and not self._front_end.session.options.light:
            with self._front_end.session.guarded():
                graph._dispatchdbg_capture = self._captures.begin()

    def end_capture(self, original: Callable[..., None], graph: Any) -> None:
        try:
            original(graph)
        finally:
            if capture := getattr(graph, "_dispatchdbg_capture", None):
                with self._front_end.session.guarded():
                    self._captures.end(capture)
            self._recorder.capture_ended(graph)
            self._after_capture()

    def replay(self, original: Callable[..., None], graph: Any) -> None:
        if not self._front_end.is_recording_here():
            return original(graph)
        gpus = self._recorder.gpus
        likeliest = gpus[0] if len(gpus) == 1 else torch.device("cuda", torch.cuda.current_device())
        device, capture = getattr(graph, "_dispatchdbg", likeliest), getattr(graph, "_dispatchdbg_capture", None)
        with self._front_end.suspended():
            if capture and capture.is_whole and capture.observer is self._captures:
                return self._replay_capture(capture, device, lambda: original(graph))
            self._may_write_anything(device)
            self._front_end.launch(GRAPH_REPLAY, device, {}, lambda: original(graph))
        return None

    def _may_write_anything(self, device: torch.device) -> None:
        for gpu in {device, *self._recorder.gpus}:  # a capture can spread to other devices
            self._recorder.memory.invalidate_device(gpu)

    def _replay_capture(self, capture: GraphCapture, device: torch.device, work: Callable[[], None]) -> None:
        session, at = self._front_end.session, self._front_end.locator.position(sys._getframe())
        live: list[tuple[Use, torch.Tensor]] = []
        freed: list[dict[str, Any]] = []
        with session.guarded():
            live, freed = capture.tensors()
            self._note_waits(capture, live, device, at)
        launch = Launch(
            GRAPH_REPLAY, device, tuple((use.name, use.access) for use, _ in live), Results.ALL, stores=Stores.ALL,
            is_replayed=capture.is_replayed and not freed, draws=capture.draws,
            reaches_host=any(tensor.is_cpu for _, tensor in live),
        )  # fmt: skip

        def run(event: OpenEvent) -> None:
            if event.index >= 0:
                with session.guarded():
                    self._recorder.annotate(event, **{CAPTURE: capture.span}, **({FREED: freed} if freed else {}))
                    self._results.replayed(event)
            work()

        self._recorder.record(launch, [tensor for _, tensor in live], {}, at, run)
        with session.guarded():
            self._note_records(capture, live, device, at)
            if capture.has_raw_launches:
                self._may_write_anything(device)

    # The replay is one event, which comes after all of the graph's waits and before all of its records. An access that
    # lies on the other side of one is noted again there.
    def _note_waits(
        self, capture: GraphCapture, live: list[tuple[Use, torch.Tensor]], device: torch.device, at: Position
    ) -> None:
        for order, number in capture.waits:
            self._note_accesses([(use, tensor) for use, tensor in live if use.first < order], at)
            self._recorder.note_sync(Sync.EVENT_WAIT, str(device), _stream(device), at, event=number)

    def _note_records(
        self, capture: GraphCapture, live: list[tuple[Use, torch.Tensor]], device: torch.device, at: Position
    ) -> None:
        for order, number in capture.records:
            self._recorder.note_sync(Sync.EVENT_RECORD, str(device), _stream(device), at, event=number)
            self._note_accesses([(use, tensor) for use, tensor in live if use.last >= order], at)

    def _note_accesses(self, uses: list[tuple[Use, torch.Tensor]], at: Position) -> None:
        for use, tensor in uses:
            if not tensor.is_cpu:
                self._recorder.memory.note_access(
                    GRAPH_REPLAY, Access.READ if use.access == Access.READ else Access.WRITE, tensor, at
                )


def _stream(device: torch.device) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)
