"""Hearing of every wait that torch makes, those inside C++ included: `item()`, the autograd engine, collectives.

torch reports these through `c10::impl::GPUTrace`. Its own bridge from there to Python cannot be used: it also enters
Python whenever a tensor is freed, and if an exception is in flight just then, it destroys the exception (activation
checkpointing then fails with a SystemError). Nor can it be switched off. So we give GPUTrace a table of functions of
our own, in which only the four kinds of wait enter Python. Which entry is which is found by trying each. The native
front end has a real subclass in place of this table.
"""

import _thread
import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

import torch

from dispatchdbg import torch_compat
from dispatchdbg.devices.cuda.driver import DriverError
from dispatchdbg.model.events import Sync

Listener = Callable[[Sync, int, int], None]  # what, an event's handle, a stream's handle

_ENTRIES = 128  # the real table has about forty
_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int8, ctypes.c_size_t, ctypes.c_size_t)
_NOTHING = ctypes.cast(ctypes.pythonapi.Py_IsInitialized, ctypes.c_void_p).value  # harmless, and needs no GIL


class WaitSource(Protocol):
    def listen(self, listener: Listener) -> None: ...
    def stop(self) -> bool: ...


@contextmanager
def passing_interrupts() -> Iterator[None]:
    """A KeyboardInterrupt cannot pass through torch's call of a listener, so it is sent again."""
    try:
        yield
    except KeyboardInterrupt:
        threading.Timer(0.01, _thread.interrupt_main).start()


class _Table:
    """What GPUTrace points at: a PyInterpreter, which points at an object, which points at its virtual functions."""

    def __init__(self, entries: dict[int, Callable[..., None]]) -> None:
        self._callbacks = {number: _ENTRY(function) for number, function in entries.items()}
        self._functions = (ctypes.c_void_p * _ENTRIES)(*[_NOTHING] * _ENTRIES)
        for number, callback in self._callbacks.items():
            self._functions[number] = ctypes.cast(callback, ctypes.c_void_p).value
        self._object = ctypes.c_void_p(ctypes.addressof(self._functions))
        self._interpreter = ctypes.c_void_p(ctypes.addressof(self._object))
        self.address = ctypes.addressof(self._interpreter)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # another thread may be calling through it at any time


class SyncCallbacks:
    """There is one in a process. Get it from `sync_callbacks`."""

    def __init__(self) -> None:
        try:
            c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
            self._on = ctypes.c_bool.in_dll(c10, "_ZN3c104impl8GPUTrace9haveStateE")
            self._target = ctypes.c_void_p.in_dll(c10, "_ZN3c104impl8GPUTrace13gpuTraceStateE")
            blank = (ctypes.c_size_t * 8)()
            c10._ZN3c104impl13PyInterpreter6disarmEv(blank)  # it writes the one pointer that we count on
        except (OSError, ValueError, AttributeError):
            raise DriverError("this build of torch does not expose its waits") from None
        if not blank[0] or any(blank[1:]):
            raise DriverError("this build of torch reports its waits in an unknown way")
        self._listener: Listener | None = None
        self._table: _Table | None = None

    def _point_at(self, table: _Table) -> None:
        self._target.value, self._on.value = table.address, True

    def _find_entries(self) -> dict[int, Sync]:
        called, thread = list[int](), threading.get_ident()

        def note(number: int, *_: object) -> None:
            if threading.get_ident() == thread:
                called.append(number)

        event = torch.cuda.Event()
        event.record()
        probes = {
            Sync.EVENT_WAIT: event.wait,
            Sync.EVENT_SYNCHRONIZE: event.synchronize,
            Sync.STREAM_SYNCHRONIZE: torch.cuda.current_stream().synchronize,
            Sync.DEVICE_SYNCHRONIZE: torch_compat.synchronize_cuda,
        }
        found: dict[int, Sync] = {}
        self._point_at(_Table({number: partial(note, number) for number in range(_ENTRIES)}))
        try:
            for what, probe in probes.items():
                called.clear()
                probe()
                if len(called) == 1:
                    found[called[0]] = what
        finally:
            self._on.value = False
        if len(found) != len(probes):
            raise DriverError("this build of torch does not report each kind of wait")
        return found

    def _heard(self, what: Sync, _object: Any, _device_type: int, first: int, second: int) -> None:
        with passing_interrupts():
            if listener := self._listener:
                listener(what, first, first if what is Sync.STREAM_SYNCHRONIZE else second)

    def listen(self, listener: Listener) -> None:
        """The first call waits for the current device."""
        if self._on.value:
            raise DriverError("torch's stream sanitizer, or something like it, has taken its GPU hooks")
        if self._table is None:
            entries = self._find_entries()
            self._table = _Table({number: partial(self._heard, what) for number, what in entries.items()})
        self._listener = listener
        self._point_at(self._table)

    def stop(self) -> bool:
        """False if something else took the hooks meanwhile, so that waits were missed."""
        self._listener = None
        kept = self._table is not None and self._target.value == self._table.address
        if kept:
            self._on.value = False
        return kept


@cache
def sync_callbacks() -> SyncCallbacks:
    return SyncCallbacks()
