"""The ways in which a program reaches a tensor's memory with no op: it reads it, lends it, or takes its address."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.devices.base import as_bytes, own_work
from dispatchdbg.model.events import Access
from dispatchdbg.ops.operator import leaves
from dispatchdbg.record.callsite import frames
from dispatchdbg.record.core import is_pinned
from dispatchdbg.record.hooks.front_end import FrontEnd

_CUDA_LIBRARIES = ("cupy", "numba.cuda", "pycuda", "warp", "jax")  # they can wait for a stream without torch
_NOT_READERS = ("copy", "torch._tensor_str")  # one reduces a tensor without reading it; the other is part of `repr`
_Memory = torch.Tensor | torch.UntypedStorage | torch.TypedStorage


class HostAccessHooks:
    """Tells the core of each such access, for the race analysis, and of memory that other code can now write."""

    def __init__(self, front_end: FrontEnd) -> None:
        self._front_end, self._recorder, self._session = front_end, front_end.recorder, front_end.session
        self._libraries: list[str] = []  # that the trace already names

    def read(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_back  # a thread may have been started on the method itself
        if args and not (caller and caller.f_globals.get("__name__") in _NOT_READERS):
            self._note(args[0], original.__name__.strip("_"))
        return original(*args, **kwargs)

    def exported(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        tensor = args[0] if args else next(filter(torch.is_tensor, kwargs.values()))
        self._note(tensor, original.__name__.strip("_"))
        with torch_compat.no_torch_function():
            is_copy = original.__name__ == "numpy" and not tensor.is_cpu
        if not is_copy:
            self._share(tensor)
        return result

    def address_taken(self, original: Callable[..., int], memory: _Memory) -> int:
        if (event := self._recorder.current) and not event.plan.op:  # a launch's event says what it may write
            return original(memory)
        caller = (sys._getframe(1).f_back or sys._getframe()).f_code
        # torch itself only compares addresses, except where it hands one to CuPy or Numba.
        file = caller.co_filename
        if not frames.is_internal(file) or frames.is_triton(file) or caller.co_name == "__cuda_array_interface__":
            self._share(memory)
        return original(memory)

    def storage_handed_over(self, original: Callable[..., Any], storage: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._share(storage)
        return original(storage, *args, **kwargs)

    def written_by_pointer(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """For composite ops, of which the mode would see the inner ops and not the loops between them."""
        with self._front_end.suspended():
            result = original(*args, **kwargs)
        with self._session.guarded(), torch_compat.no_torch_function():
            for _, tensor in leaves("", result):
                self._recorder.memory.invalidate(tensor)
        return result

    def _share(self, memory: _Memory) -> None:
        if not self._session.active:
            return
        with self._session.guarded(), torch_compat.no_torch_function():
            tensor = _as_tensor(memory)
            on_a_device = self._recorder.memory.share(tensor)
            if on_a_device and (
                new := [one for one in _CUDA_LIBRARIES if one in sys.modules and one not in self._libraries]
            ):
                self._libraries += new
                self._session.journal.update_metadata(unseen_waits=new)
            if self._session.options.check_inputs:  # a raw launch is likely near
                self._note(tensor, "data_ptr")

    def _note(self, tensor: torch.Tensor, how: str) -> None:
        if own_work.depth or not self._session.recording or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return
        with self._session.guarded(), torch_compat.no_torch_function(), torch_compat.no_torch_dispatch():
            # Printing hides its ops from modes, but other reads of device memory are ops.
            if not (tensor.is_cpu or how in ("repr", "data_ptr")):
                return
            if (event := self._recorder.current) and event.plan.op:
                return
            if self._session.options.light and tensor.is_cpu and not is_pinned(tensor):  # it cannot race
                return
            access = Access.NONE if how == "data_ptr" else Access.READ
            self._recorder.memory.note_access(how, access, tensor, self._front_end.locator.position(sys._getframe()))


def _as_tensor(memory: _Memory) -> torch.Tensor:
    if isinstance(memory, torch.Tensor):
        return memory
    with torch_compat.no_torch_dispatch():
        return as_bytes(torch_compat.untyped(memory))
