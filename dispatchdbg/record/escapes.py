"""The ways in which a program reaches a tensor's memory with no op: it reads it, lends it, or takes its address."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.devices.base import NO_STREAM, as_bytes, own_work
from dispatchdbg.model.events import Access, Kind, Source
from dispatchdbg.ops.operator import leaves
from dispatchdbg.record import frames, nesting
from dispatchdbg.record.mode import RecordingMode
from dispatchdbg.record.patching import replaced
from dispatchdbg.record.signatures import describe, is_pinned

_CUDA_LIBRARIES = ("cupy", "numba.cuda", "pycuda", "warp", "jax")  # they can wait for a stream without torch
_NOT_READERS = ("copy", "torch._tensor_str")  # one reduces a tensor without reading it; the other is part of `repr`

_ADDRESSES = ("data_ptr", "const_data_ptr")
# Composite ops, of which the mode would see some inner ops and not the loops between them. Their results are inputs.
_WRITE_BY_POINTER = (
    "_sobol_engine_draw", "_sobol_engine_ff_", "_sobol_engine_scramble_", "_sobol_engine_initialize_state_",
    "_saturate_weight_to_fp16",
)  # fmt: skip
_Memory = torch.Tensor | torch.UntypedStorage | torch.TypedStorage


def _as_tensor(memory: _Memory) -> torch.Tensor:
    if isinstance(memory, torch.Tensor):
        return memory
    with torch_compat.no_torch_dispatch():
        return as_bytes(torch_compat.untyped(memory))


class Escapes:
    def __init__(self, mode: RecordingMode) -> None:
        self._mode, self._recorder, self._session = mode, mode.recorder, mode.session
        self._told: list[str] = []

    def install(self, undo: ExitStack) -> None:
        hooks: list[tuple[Any, str, Callable[..., Any]]] = [
            *((torch.Tensor, name, self._address_taken) for name in _ADDRESSES if hasattr(torch.Tensor, name)),
            (torch.UntypedStorage, "_share_cuda_", self._sent_to_a_process),
            *((torch, name, self._written_by_pointer) for name in _WRITE_BY_POINTER),
            *((torch.Tensor, name, self._lent) for name in ("numpy", "__dlpack__", "apply_", "map_", "map2_")),
            *((owner, "to_dlpack", self._lent) for owner in (torch, torch.utils.dlpack)),
            *((torch.Tensor, name, self._read) for name in ("tolist", "__repr__", "__reduce_ex__")),
        ]
        # A storage's address is mostly taken to compare it. With check_inputs, a write through it would show.
        if not self._session.options.check_inputs:
            hooks += [(owner, "data_ptr", self._address_taken) for owner in (torch.UntypedStorage, torch.TypedStorage)]
        for hook in hooks:
            undo.enter_context(replaced(*hook))

    def _read(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_back  # a thread may have been started on the method itself
        if args and not (caller and caller.f_globals.get("__name__") in _NOT_READERS):
            self._note(args[0], original.__name__.strip("_"))
        return original(*args, **kwargs)

    def _lent(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        tensor = args[0] if args else next(filter(torch.is_tensor, kwargs.values()))
        self._note(tensor, original.__name__.strip("_"))
        with torch_compat.no_torch_function():
            is_copy = original.__name__ == "numpy" and not tensor.is_cpu
        if not is_copy:
            self._share(tensor)
        return result

    def _address_taken(self, original: Callable[..., int], memory: _Memory) -> int:
        caller = (sys._getframe(1).f_back or sys._getframe()).f_code
        # torch itself only compares addresses, except where it hands one to CuPy or Numba.
        file = caller.co_filename
        escapes = not frames.is_internal(file) or frames.is_triton(file) or caller.co_name == "__cuda_array_interface__"
        if escapes and nesting.enclosing()[1] != Kind.LAUNCH:  # which says what it may write
            self._share(memory)
        return original(memory)

    def _sent_to_a_process(self, original: Callable[..., Any], storage: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._share(storage)
        return original(storage, *args, **kwargs)

    def _written_by_pointer(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._mode.suspended():
            result = original(*args, **kwargs)
        with self._session.guarded(), torch_compat.no_torch_function():
            for _, tensor in leaves("", result):
                self._recorder.storages.state_of(tensor).forget(Source.OUTSIDE)
        return result

    def _share(self, memory: _Memory) -> None:
        if not self._session.active:
            return
        tensor = None
        with self._session.guarded(), torch_compat.no_torch_function():
            tensor = _as_tensor(memory)
            state = self._recorder.storages.state_of(tensor)
            state.share()
            if not state.place.is_host:  # too costly to watch, so it is stored again once
                state.forget(Source.SHARED)
                if libraries := [name for name in _CUDA_LIBRARIES if name in sys.modules and name not in self._told]:
                    self._told += libraries
                    self._session.journal.update_metadata(unseen_waits=libraries)
        if self._session.options.check_inputs and tensor is not None:  # a raw launch is likely near
            self._note(tensor, "data_ptr")

    def _note(self, tensor: torch.Tensor, how: str) -> None:
        if own_work.depth or not self._session.recording or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return
        with self._session.guarded(), torch_compat.no_torch_function(), torch_compat.no_torch_dispatch():
            # Printing hides its ops from modes, but other reads of device memory are ops.
            if not (tensor.is_cpu or how in ("repr", "data_ptr")) or nesting.enclosing()[1] == Kind.OP:
                return
            if self._session.options.light and tensor.is_cpu and not is_pinned(tensor):  # it cannot race
                return
            recorder, refs = self._recorder, list[int]()
            states = recorder.storages.observe([tensor], [], refs, False)
            if len(states) == 1 and (state := states[0]).id:
                backend = recorder.backends.get(state.place.device)
                recorder.segments.ledger.note(
                    {"kind": Kind.ACCESS, "op": how, "device": state.place.name},
                    recorder.position(sys._getframe()),
                    backend.stream() if backend else NO_STREAM,
                    [describe("self", Access.NONE if how == "data_ptr" else Access.READ, tensor, state)],
                    refs,
                )
