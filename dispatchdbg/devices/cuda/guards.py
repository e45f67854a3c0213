"""An allocator for torch that puts device memory against unmapped addresses, by the driver's virtual memory calls."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_ubyte, c_void_p
from functools import cache
from typing import NamedTuple, NoReturn

import torch

from dispatchdbg import torch_compat
from dispatchdbg.devices.cuda.driver import Context, DriverError
from dispatchdbg.devices.guards import REACH, Choose, Guards, Placed, Placement, round_up

_PINNED, _ON_DEVICE, _READ_WRITE, _LEAST = 1, 1, 3, 0
_ALLOCATE = ctypes.CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)  # size, device, stream
_FREE = ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_int, c_void_p)


class _Properties(ctypes.Structure):  # CUmemAllocationProp
    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location_type", c_int),
        ("location_id", c_int),
        ("win32", c_void_p),
        ("flags", c_ubyte * 8),
    )


class _Block(NamedTuple):
    address: int
    size: int


class _Pool:
    """One device's mapped blocks. Mapping is slow, so they are kept; the replay has one stream, which orders reuse."""

    def __init__(self, index: int) -> None:
        self.context = context = Context(index)
        self._properties = _Properties(_PINNED, 0, _ON_DEVICE, index)
        self._access = (c_int * 3)(_ON_DEVICE, index, _READ_WRITE)  # CUmemAccessDesc
        self.page = context.create(context.driver.cuMemGetAllocationGranularity, byref(self._properties), _LEAST)
        self._guard = round_up(REACH, self.page)
        self.idle: dict[int, list[_Block]] = defaultdict(list)

    def take(self, size: int) -> _Block:
        if self.idle[size]:
            return self.idle[size].pop()
        context, driver = self.context, self.context.driver
        handle = self.with_room(lambda: context.create(driver.cuMemCreate, size, byref(self._properties), 0))
        address = context.create(driver.cuMemAddressReserve, size + 2 * self._guard, self.page, 0, 0) + self._guard
        context.call(driver.cuMemMap, address, size, 0, handle, 0)
        context.call(driver.cuMemRelease, handle)  # the mapping keeps the memory
        context.call(driver.cuMemSetAccess, address, size, self._access, 1)
        return _Block(address, size)

    def with_room(self, allocate: Callable[[], int]) -> int:
        try:
            return allocate()
        except DriverError:
            self.context.synchronize()
            while self.idle:
                for address, size in self.idle.popitem()[1]:
                    self.context.call(self.context.driver.cuMemUnmap, address, size)
                    self.context.call(
                        self.context.driver.cuMemAddressFree, address - self._guard, size + 2 * self._guard
                    )
            return allocate()


class CudaGuards(Guards):
    """Make it before CUDA starts. It serves the process from then on, and must outlive every tensor.

    No exception can pass through torch's callbacks, so a refusal of the driver goes to `give_up`.
    """

    alignment = 16
    scratch_alignment = 512  # as torch's own allocator gives

    def __init__(self, give_up: Callable[[str], NoReturn]) -> None:
        self._give_up = give_up
        self._pool = cache(_Pool)
        self._blocks: dict[int, _Block] = {}  # by the address that was handed out
        self._placing: tuple[Choose, Placed] | None = None
        self._callbacks = (_ALLOCATE(self._allocate), _FREE(self._free))
        addresses = [ctypes.cast(callback, c_void_p).value or 0 for callback in self._callbacks]
        torch_compat.use_cuda_allocator(*addresses)

    def _allocate(self, nbytes: int, device: int, stream: int | None) -> int | None:
        try:
            pool = self._pool(device)
            try:
                return self._place(pool, nbytes) if nbytes else None
            except DriverError:
                if pool.context.synchronize():  # the op has already faulted, which torch is about to report
                    return None
                raise
        except Exception as error:
            self._give_up(f"{nbytes:,} bytes could not be placed on cuda:{device} ({error})")

    def _place(self, pool: _Pool, nbytes: int) -> int | None:
        if self._placing is None or (placement := self._placing[0](nbytes)) is None:
            return pool.with_room(lambda: pool.context.create(pool.context.driver.cuMemAlloc_v2, nbytes))
        block = pool.take(placement.mapped(nbytes, pool.page))
        if pool.context.fault:
            return None
        address = block.address + placement.offset(nbytes, block.size)
        self._blocks[address] = block
        self._placing[1](address)
        return address

    def _free(self, address: int | None, nbytes: int, device: int, stream: int | None) -> None:
        if address:
            pool = self._pool(device)
            if block := self._blocks.pop(address, None):
                pool.idle[block.size].append(block)
            else:
                pool.context.synchronize()
                pool.context.call(pool.context.driver.cuMemFree_v2, address)

    def allocate(self, nbytes: int, placement: Placement, device: torch.device) -> torch.UntypedStorage:
        with self.placing(lambda _: placement, lambda _: None):
            return torch.empty(nbytes, dtype=torch.uint8, device=device).untyped_storage()

    @contextmanager
    def placing(self, choose: Choose, placed: Placed) -> Iterator[None]:
        self._placing = choose, placed
        try:
            yield
        finally:
            self._placing = None
