"""Compiled regions, each as one event, and the option `eager`, which turns compilation off."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
