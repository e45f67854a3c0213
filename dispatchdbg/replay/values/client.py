"""Asking the worker for an op's tensors. Only returning them needs torch in this process."""

import contextlib
import operator
import os
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from dispatchdbg.model.errors import TraceError, UsageError
from dispatchdbg.model.events import Event, TensorRef
from dispatchdbg.replay.ipc.client import Worker, WorkerDied
from dispatchdbg.store.paths import shown
from dispatchdbg.store.reader import Trace

if TYPE_CHECKING:
    import torch

_MOST_WARNINGS = 5  # of one call


def _stop(stack: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # a forked child leaves its parent's worker alone
        stack.close()


class ValueClient:
    """Owns a worker, which starts with the first question and stays until this object is closed or collected."""

    def __init__(self, device: str | None, imports: Sequence[str]) -> None:
        self._device, self._imports, self._lock = device, imports, threading.Lock()
        self._worker: Worker | None = None
        self._owner = -1
        self._stop: Callable[[], object] = lambda: None
        self.replayed = 0  # ops that the current worker has run

    def close(self) -> None:
        self._stop()
        self._worker = None

    def _ask(self, trace: Trace, method: str, event: Event, **arguments: object) -> Any:
        if trace.info.options.get("light"):
            raise TraceError(f"{shown(trace.path)} holds no values, since it is light: record again without --light")
        with self._lock:
            if self._worker is None or self._owner != os.getpid():
                stack, self._owner = contextlib.ExitStack(), os.getpid()
                self._worker = stack.enter_context(Worker(trace.files.trace, self._device, self._imports))
                self._stop = weakref.finalize(self, _stop, stack, self._owner)
            request = {"method": method, "run": trace.info.run, "index": event.index, **arguments}
            try:
                return self._worker.ask("values", request, lambda _: None)
            except WorkerDied as death:
                raise TraceError(
                    f"the replay for {event.name} ({event.place}) died ({death}): bisect names the op that does that"
                ) from None

    def describe(self, trace: Trace, event: Event, most: int) -> dict[str, Any]:
        return dict(self._ask(trace, "describe", event, most=most))

    def tensors(self, trace: Trace, index: int, side: str) -> "dict[str, torch.Tensor]":
        """Of the `inputs` or the `outputs`."""
        import torch

        from dispatchdbg.devices.host import memory
        from dispatchdbg.replay.values.tensors import tensor_over, with_sparse

        event = event_of(trace, index)
        refs: list[TensorRef] = getattr(event, side)
        dense, doubts = {}, []
        with tempfile.NamedTemporaryFile(prefix="dispatchdbg-") as file:
            answer = self._ask(trace, "write", event, side=side, file=file.name)
            self.replayed = answer["replayed"]
            for ref in (ref for ref in refs if ref.name in answer["tensors"]):
                subject = f"`{ref.name}` among the {side} of {event.name} ({event.place})"
                is_there, problem = (answer["tensors"][ref.name][key] for key in ("is_there", "problem"))
                if is_there:
                    data = torch.empty(ref.extent[1] - ref.extent[0], dtype=torch.uint8, device="cpu")
                    if len(data):
                        file.readinto(memory(data.untyped_storage().data_ptr(), len(data)))
                    dense[ref.name] = tensor_over(ref, data)
                    doubts += [f"{subject}: {problem}"] if problem else []
                elif _is_dispensable(event, ref, side):
                    doubts.append(f"{subject} is left out: {problem}")
                else:
                    raise TraceError(f"cannot rebuild {subject}: {problem}")
        more = [f"and {len(doubts) - _MOST_WARNINGS:,} more"] if doubts[_MOST_WARNINGS:] else []
        if doubts:
            warnings.warn("\n".join(doubts[:_MOST_WARNINGS] + more), stacklevel=3)
        return with_sparse(refs, dense)


def _is_dispensable(event: Event, ref: TensorRef, side: str) -> bool:
    """An input whose values do not decide the result, such as `out`, does not keep the caller from the others."""
    return side == "inputs" and event.computes and (not ref.is_read or ref.name.startswith("saved["))


def event_of(trace: Trace, index: int) -> Event:
    try:
        index = operator.index(index)
    except TypeError:
        raise UsageError(f"an op goes by its index, such as a finding's `index`, and not by {index!r}") from None
    try:
        return trace.event(index)
    except UsageError:
        segments = trace.info.segments
        if segments and 0 <= index < segments[-1]["first"]:
            raise TraceError(
                f"op {index} was dropped from {shown(trace.path)}: record with a larger --max-size, or with --steps"
            ) from None
        raise
