"""Host memory that the device can write, taken from the system and not from torch's allocators."""

import contextlib
import ctypes
import mmap
import os
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np
import numpy.typing as npt

from dispatchdbg.devices.cuda.driver import Context, DriverError

_PORTABLE_AND_MAPPED = 0x1 | 0x2


class _Mapping(mmap.mmap):
    """Only the process that made it unmaps it.

    A forked child inherits this object but, after MADV_DONTFORK, not its pages. By the time the child collects the
    object, those addresses may hold the child's own data.
    """

    # Held here, since a module's globals may be gone when the interpreter exits.
    _getpid = staticmethod(os.getpid)
    _leak = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))

    def __init__(self, *_: object, **__: object) -> None:
        self._owner = self._getpid()

    def __del__(self) -> None:
        if hasattr(self, "_owner") and self._getpid() != self._owner:
            self._leak(self)


class MappedMemory:
    """With a path, it is a file in shared memory and survives the process."""

    def __init__(self, context: Context, size: int, path: Path | None = None) -> None:
        self._path = path
        try:
            self._map = self._map_file(path, size) if path else _Mapping(-1, size, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            self.unlink()
            raise DriverError(f"{path or 'host memory'}: {error.strerror}") from None
        self.bytes = np.frombuffer(self._map, np.uint8)
        self.host = int(self.bytes.ctypes.data)
        self._release: Callable[[], object] = lambda: None
        try:
            context.call(context.driver.cuMemHostRegister_v2, self.host, size, _PORTABLE_AND_MAPPED)
            # Also if it is dropped and never closed: the next registration at this address would fail.
            self._release = release = weakref.finalize(self, _unregister, context, self.bytes, os.getpid())
            release.atexit = False
            self.device = context.create(context.driver.cuMemHostGetDevicePointer_v2, self.host, 0)
        except DriverError:
            self.close()
            raise
        with contextlib.suppress(OSError):
            self._map.madvise(mmap.MADV_DONTFORK)  # a fork would copy every pinned page at once

    @staticmethod
    def _map_file(path: Path, size: int) -> mmap.mmap:
        with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "r+b") as file:
            file.write(bytes(size))  # a full /dev/shm must fail here, and not later as a SIGBUS
            file.flush()
            return _Mapping(file.fileno(), size)

    def unlink(self) -> None:
        if self._path:
            with contextlib.suppress(OSError):
                self._path.unlink()

    def close(self) -> None:
        """The mapping goes when its last view does."""
        self._release()
        self.unlink()


def _unregister(context: Context, mapped: npt.NDArray[np.uint8], owner: int) -> None:
    if os.getpid() == owner:  # a forked child has no context
        with contextlib.suppress(DriverError):
            context.call(context.driver.cuMemHostUnregister, int(mapped.ctypes.data))
