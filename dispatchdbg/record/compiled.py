"""Work that was put together beforehand and runs as a whole: compiled regions and CUDA graphs."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch

from dispatchdbg.model.events import COMPILED_REGION, GRAPH_REPLAY, Access, Source
from dispatchdbg.record import launches
from dispatchdbg.record.imports import when_imported
from dispatchdbg.record.mode import RecordingMode
from dispatchdbg.record.patching import replaced
from dispatchdbg.record.regions import Results


@contextmanager
def _with_dynamo(original: Callable[[], Any]) -> Iterator[None]:
    """`cond` and its like need dynamo to find what their functions close over. It generates no kernels for them."""
    with torch.compiler.set_stance("default"), original():
        yield


class CompiledWork:
    def __init__(self, mode: RecordingMode, capture_ended: Callable[[], None]) -> None:
        self._mode, self._recorder, self._session = mode, mode.recorder, mode.session
        self._capture_ended, self._undo = capture_ended, ExitStack()
        self._plans: dict[Any, Any] = {}

    def install(self) -> None:
        self._undo.enter_context(replaced(torch.cuda.CUDAGraph, "capture_begin", self._begin_capture))
        self._undo.enter_context(replaced(torch.cuda.CUDAGraph, "capture_end", self._end_capture))
        self._undo.enter_context(replaced(torch.cuda.CUDAGraph, "replay", self._graph_replay))
        self._undo.enter_context(when_imported("torch._inductor.output_code", self._hook_inductor))
        if self._session.options.eager:
            self._undo.enter_context(when_imported("torch._dynamo", self._turn_compilation_off))

    def remove(self) -> None:
        self._undo.close()

    def _turn_compilation_off(self, _: ModuleType) -> None:
        self._undo.enter_context(torch.compiler.set_stance("force_eager"))
        utilities = importlib.import_module("torch._higher_order_ops.utils")
        if hasattr(utilities, "_set_compilation_env"):
            self._undo.enter_context(replaced(utilities, "_set_compilation_env", _with_dynamo))

    def _begin_capture(self, original: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
        original(graph, *args, **kwargs)
        self._recorder.captures.add(id(graph))
        # A graph replays on the device that it was captured on, and does not say which that is.
        graph._dispatchdbg = torch.device("cuda", torch.cuda.current_device())

    def _end_capture(self, original: Callable[..., None], graph: Any) -> None:
        try:
            original(graph)
        finally:
            self._recorder.captures.discard(id(graph))
            self._capture_ended()

    def _graph_replay(self, original: Callable[..., None], graph: Any) -> None:
        if not self._mode.is_recording_here():
            return original(graph)
        gpus = [device for device in list(self._recorder.backends) if device.type == "cuda"]
        likeliest = gpus[0] if len(gpus) == 1 else torch.device("cuda", torch.cuda.current_device())
        device = getattr(graph, "_dispatchdbg", likeliest)
        for gpu in {device, *gpus}:  # a capture can spread to other devices
            self._recorder.storages.place(gpu).forget(Source.OPAQUE)
        with self._mode.suspended():
            self._recorder.launch(GRAPH_REPLAY, device, {}, lambda: original(graph))
        return None

    def _hook_inductor(self, module: ModuleType) -> None:
        self._undo.enter_context(replaced(module.CompiledFxGraph, "__call__", self._compiled_region))

    def _compiled_region(self, original: Callable[..., Any], graph: Any, inputs: list[Any]) -> Any:
        if not self._mode.is_recording_here():
            return original(graph, inputs)
        mutated = getattr(graph, "mutated_input_idxs", range(len(inputs)))
        named = {
            f"input[{number}]": (value, Access.UPDATE if number in mutated else Access.READ)
            for number, value in enumerate(inputs)
            if torch.is_tensor(value)
        }
        device = next((tensor.device for tensor, _ in named.values() if not tensor.is_cpu), torch.device("cpu"))
        results = None
        with self._mode.suspended():
            with self._session.guarded():
                reuses = getattr(graph, "fx_kwargs", {}).get("is_backward", True)
                results = Results(self._recorder.storages, named, self._plans, reuses)
            return launches.launch(
                self._recorder, COMPILED_REGION, device, named, lambda: original(graph, inputs), results
            )
