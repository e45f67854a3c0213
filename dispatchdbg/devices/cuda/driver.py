"""The few driver calls we make, through ctypes: marks then work with any torch build, and cost the least per call."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

import torch

_POINTER = c_void_p  # handles and device addresses too
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuGetErrorString": (c_int, _POINTER),
    "cuDeviceGet": (_POINTER, c_int),
    "cuDevicePrimaryCtxRetain": (_POINTER, c_int),
    "cuCtxGetCurrent": (_POINTER,),
    "cuCtxSetCurrent": (_POINTER,),
    "cuCtxPushCurrent_v2": (_POINTER,),
    "cuCtxPopCurrent_v2": (_POINTER,),
    "cuCtxSynchronize": (),
    "cuStreamSynchronize": (_POINTER,),
    "cuStreamQuery": (_POINTER,),
    "cuStreamGetFlags": (_POINTER, _POINTER),
    "cuStreamWriteValue32_v2": (_POINTER, _POINTER, c_uint, c_uint),
    "cuMemHostRegister_v2": (_POINTER, c_size_t, c_uint),
    "cuMemHostUnregister": (_POINTER,),
    "cuMemHostGetDevicePointer_v2": (_POINTER, _POINTER, c_uint),
    "cuPointerGetAttribute": (_POINTER, c_int, _POINTER),
    "cuMemAlloc_v2": (_POINTER, c_size_t),
    "cuMemFree_v2": (_POINTER,),
    "cuMemGetAllocationGranularity": (_POINTER, _POINTER, c_int),
    "cuMemAddressReserve": (_POINTER, c_size_t, c_size_t, _POINTER, c_uint64),
    "cuMemAddressFree": (_POINTER, c_size_t),
    "cuMemCreate": (_POINTER, c_size_t, _POINTER, c_uint64),
    "cuMemRelease": (_POINTER,),
    "cuMemMap": (_POINTER, c_size_t, c_size_t, _POINTER, c_uint64),
    "cuMemUnmap": (_POINTER, c_size_t),
    "cuMemSetAccess": (_POINTER, c_size_t, _POINTER, c_size_t),
    "cuMemsetD8Async": (_POINTER, c_ubyte, c_size_t, _POINTER),
    "cuMemcpyDtoHAsync_v2": (_POINTER, _POINTER, c_size_t, _POINTER),
    "cuModuleLoadData": (_POINTER, c_char_p),
    "cuModuleGetFunction": (_POINTER, _POINTER, c_char_p),
    "cuLaunchKernelEx": (_POINTER, _POINTER, _POINTER, _POINTER),
}
_NO_CONTEXT, _NOT_READY = 201, 600
_DEVICE_POINTER = 3  # an attribute of a pointer
# After one of these the context is dead, and every later call repeats it. The names are cuda.h's, less CUDA_ERROR_.
_STICKY = {
    4: "DEINITIALIZED",
    214: "ECC_UNCORRECTABLE",
    220: "NVLINK_UNCORRECTABLE",
    226: "CONTAINED",
    700: "ILLEGAL_ADDRESS",
    702: "LAUNCH_TIMEOUT",
    709: "CONTEXT_IS_DESTROYED",
    710: "ASSERT",
    714: "HARDWARE_STACK_ERROR",
    715: "ILLEGAL_INSTRUCTION",
    716: "MISALIGNED_ADDRESS",
    717: "INVALID_ADDRESS_SPACE",
    718: "INVALID_PC",
    719: "LAUNCH_FAILED",
    721: "TENSOR_MEMORY_LEAK",
    810: "MPS_CLIENT_TERMINATED",
    911: "EXTERNAL_DEVICE",
}


class Config(ctypes.Structure):
    """The driver's CUlaunchConfig."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


class DriverError(Exception):
    """The driver refused something, and the context lives on."""


@cache
def library() -> ctypes.CDLL:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
        for name, arguments in _SIGNATURES.items():
            getattr(driver, name).argtypes = arguments
    except (OSError, AttributeError) as error:
        raise DriverError(str(error)) from None
    return driver


def _explain(status: int) -> str:
    text = c_char_p()
    library().cuGetErrorString(status, byref(text))
    return text.value.decode() if text.value else f"error {status}"


class Context:
    """One device's primary context, which is the one torch uses."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.driver = library()
        self.fault: str | None = None  # what killed it
        self.alone = torch.cuda.device_count() == 1
        self.handle, device = c_void_p(), c_int()
        self.check("cuDeviceGet", self.driver.cuDeviceGet(byref(device), index))
        self.check("cuDevicePrimaryCtxRetain", self.driver.cuDevicePrimaryCtxRetain(byref(self.handle), device))

    def check(self, name: str, status: int) -> None:
        if status in _STICKY:
            self.fault = self.fault or _explain(status)
        elif status and status != _NOT_READY:
            raise DriverError(f"{name}: {_explain(status)}")

    @contextmanager
    def _pushed(self) -> Iterator[None]:
        self.check("cuCtxPushCurrent", self.driver.cuCtxPushCurrent_v2(self.handle))
        try:
            yield
        finally:
            self.driver.cuCtxPopCurrent_v2(byref(c_void_p()))

    def _is_current(self) -> bool:
        """Not the same as torch's current device: torch puts off going back to one that it has not used."""
        current = c_void_p()
        self.driver.cuCtxGetCurrent(byref(current))
        return current.value == self.handle.value

    def call(self, function: Any, *arguments: object) -> int:
        """The death of the context is no error here: it is noted in `fault`, and torch tells the program."""
        if self.alone or self._is_current():
            status = function(*arguments)
            if not status:
                return 0
            if status == _NO_CONTEXT:  # a thread's first CUDA call; torch is about to do the same
                self.driver.cuCtxSetCurrent(self.handle)
                status = function(*arguments)
        else:
            with self._pushed():
                status = function(*arguments)
        self.check(function.__name__, status)
        return int(status)

    def create(self, function: Any, *arguments: object) -> int:
        """Call a function whose first parameter receives a handle or an address."""
        result = c_void_p()
        self.call(function, byref(result), *arguments)
        return result.value or 0

    def can_address(self, address: int, length: int) -> bool:
        """Whether both ends of a range are memory that the device can reach."""
        try:
            for end in (address, address + length - 1):
                self.create(self.driver.cuPointerGetAttribute, _DEVICE_POINTER, end)
        except DriverError:
            return False
        return True

    def synchronize(self) -> str | None:
        self.call(self.driver.cuCtxSynchronize)
        return self.fault

    def is_busy(self, stream: int) -> bool:
        return self.call(self.driver.cuStreamQuery, stream) == _NOT_READY

    def is_dead(self, stream: int) -> bool:
        """Ask without waiting."""
        self.call(self.driver.cuStreamQuery, stream)
        return self.fault is not None
