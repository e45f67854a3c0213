"""Compiled regions, each as one event, and the option `eager`, which turns compilation off."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.model.events import COMPILED_REGION, Access
from dispatchdbg.record.core import Results
from dispatchdbg.record.hooks.dispatch_mode import RecordingMode, device_of


class InductorHooks:
    """A region's results get digests, so that a NaN can be followed into it and out again."""

    def __init__(self, mode: RecordingMode) -> None:
        self._mode, self._has_warned = mode, False
        self._compiles_under_mode = False  # dynamo holds a lock while it compiles

    def region_called(self, original: Callable[..., Any], graph: Any, arguments: list[Any]) -> Any:
        if not self._mode.is_recording_here():
            return original(graph, arguments)
        mutated = getattr(graph, "mutated_input_idxs", range(len(arguments)))
        inputs = {
            f"input[{number}]": (value, Access.UPDATE if number in mutated else Access.READ)
            for number, value in enumerate(arguments)
            if torch.is_tensor(value)
        }
        results = Results.ANYWHERE if getattr(graph, "fx_kwargs", {}).get("is_backward", True) else Results.NEW
        with self._mode.suspended():
            return self._mode.launch(
                COMPILED_REGION, device_of(inputs), inputs, lambda: original(graph, arguments), results=results
            )

    @contextmanager
    def compilation_began(self, original: Callable[[], Any]) -> Iterator[None]:
        """`original` takes every mode off the stack, so this is the last moment to see whether ours is on it."""
        outer, self._compiles_under_mode = self._compiles_under_mode, self._mode in torch_compat.mode_stack()
        try:
            with original():
                yield
        finally:
            self._compiles_under_mode = outer

    def guards_built(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Guards hold only under the dispatch keys that they were built with, so an idle mode stands in for ours."""
        with RecordingMode() if self._compiles_under_mode else nullcontext():
            original(*args, **kwargs)

    def compiler_entered(self, original: Callable[[Any], Any], callback: Any) -> Any:
        """For a torch that cannot compile under a mode. With no callback, a function is compiled after the trace."""
        if not torch_compat.would_compile(chosen := original(callback)):
            return chosen
        if not self._has_warned:
            self._has_warned = True
            with self._mode.session.guarded():
                self._mode.session.warn(
                    f"torch.compile ran eager, since torch {torch.__version__} cannot compile while it is recorded; "
                    "recording compiled code needs torch 2.9"
                )
        return None

    @contextmanager
    def with_dynamo(self, original: Callable[[], Any]) -> Iterator[None]:
        """`cond` and its like need dynamo to find what their functions close over. It generates no kernels for them."""
        with torch.compiler.set_stance("default"), original():
            yield
