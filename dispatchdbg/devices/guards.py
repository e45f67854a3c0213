"""Memory that lies against a guard page: an address that is not mapped, so that touching it is a fault."""

import ctypes
import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from dispatchdbg import torch_compat

REACH = 1 << 20  # bytes: the least width of a guard, and of the padding that stands in for one


class Placement(NamedTuple):
    at_end: bool  # which end of the memory faces the guard
    guarded: bool  # if not, it is aligned just the same, but has padding on that side too
    alignment: int

    def mapped(self, nbytes: int, page: int) -> int:
        """How much to map. The other end always has padding, so that a fault tells the side."""
        return round_up(round_up(nbytes, self.alignment) + REACH * (1 if self.guarded else 2), page)

    def offset(self, nbytes: int, mapped: int) -> int:
        margin = 0 if self.guarded else REACH
        return mapped - margin - round_up(nbytes, self.alignment) if self.at_end else margin


Choose = Callable[[int], Placement | None]  # for an allocation of so many bytes; None leaves it to the device
Placed = Callable[[int], None]  # told the address of each allocation that was placed


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Guards(ABC):
    alignment: int  # what the device's kernels may assume of a tensor's address
    scratch_alignment: int | None  # the same of an op's own temporaries; None if they cannot be placed

    @abstractmethod
    def allocate(self, nbytes: int, placement: Placement, device: torch.device) -> torch.UntypedStorage: ...

    @abstractmethod
    def placing(self, choose: Choose, placed: Placed) -> AbstractContextManager[None]:
        """Place what torch allocates meanwhile."""


class HostGuards(Guards):
    """torch has no hook for its CPU allocator, so only what a kernel asks of `aten.empty` can be placed."""

    alignment = 1
    scratch_alignment = None  # a kernel may resize its temporaries, and mapped storages refuse that
    available = torch_compat.HANDS_OUT_KERNELS

    def __init__(self) -> None:
        self._protect = ctypes.CDLL(None, use_errno=True).mprotect
        self._protect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
        names = ("empty.memory_format", "empty_strided")
        self._kernels = {name: torch.library.get_kernel(f"aten::{name}", "CPU") for name in names}

    def allocate(self, nbytes: int, placement: Placement, device: torch.device) -> torch.UntypedStorage:
        mapped = placement.mapped(nbytes, mmap.PAGESIZE)
        region = mmap.mmap(-1, mapped + 2 * REACH, flags=mmap.MAP_PRIVATE)
        start = REACH + placement.offset(nbytes, mapped)
        storage = torch.frombuffer(region, dtype=torch.uint8, count=nbytes, offset=start).untyped_storage()
        base = storage.data_ptr() - start
        for guard in (base, base + REACH + mapped):
            if self._protect(guard, REACH, 0):
                raise OSError(ctypes.get_errno(), "mprotect failed")
        return storage

    @contextmanager
    def placing(self, choose: Choose, placed: Placed) -> Iterator[None]:
        def empty(kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
            tensor: torch.Tensor = kernel.call_boxed(keys, *args, **kwargs)
            nbytes = tensor.untyped_storage().nbytes()
            if nbytes and not kwargs.get("pin_memory") and (placement := choose(nbytes)):
                storage = self.allocate(nbytes, placement, tensor.device)
                placed(storage.data_ptr())
                tensor.set_(storage, 0, tensor.shape, tensor.stride())
            return tensor

        with torch_compat.scoped_library("aten", "IMPL") as library:
            for name, kernel in self._kernels.items():
                library.impl(name, partial(empty, kernel), "CPU", with_keyset=True, allow_override=True)
            yield
