"""The back ends under the native front end: the CPU's digests in C++, and a GPU as C++ needs it."""

import contextlib
import ctypes
from pathlib import Path
from typing import Any

import torch

from dispatchdbg.devices.base import Backend, Listener
from dispatchdbg.devices.cpu import CpuBackend
from dispatchdbg.devices.cuda.backend import CudaBackend
from dispatchdbg.devices.cuda.driver import DriverError
from dispatchdbg.devices.cuda.mapped import MappedMemory
from dispatchdbg.devices.cuda.waits import Listener as WaitListener
from dispatchdbg.devices.cuda.waits import passing_interrupts
from dispatchdbg.devices.layout import ELEMENTS, Layout
from dispatchdbg.devices.select import open_backend
from dispatchdbg.model.digest import Digest
from dispatchdbg.model.events import Sync
from dispatchdbg.torch_compat import hide_from_dynamo

_DRIVER = {
    "is_capturing_at": "cuStreamIsCapturing",
    "get_context": "cuCtxGetCurrent",
    "push_context": "cuCtxPushCurrent_v2",
    "pop_context": "cuCtxPopCurrent_v2",
    "write_value": "cuStreamWriteValue32_v2",
    "launch_kernel": "cuLaunchKernel",
    "copy_to_host": "cuMemcpyDtoHAsync_v2",
}
SMALL_VALUE_BYTES = 1024  # the most that C++ stores of an input
VALUE_SLOTS, VALUE_SLOT_BYTES = 4096, 64 + SMALL_VALUE_BYTES


class _SmallValues:
    """The memory of the native ring for values, for the back end to collect from and to close."""

    def __init__(self, gpu: Any, backend: CudaBackend) -> None:
        self._gpu, self._memory = gpu, MappedMemory(backend.context, VALUE_SLOTS * VALUE_SLOT_BYTES)
        gpu.values_on_host, gpu.values_on_device = self._memory.host, self._memory.device

    def collect(self, *, final: bool = False) -> None:
        if gpu := self._gpu:
            gpu.collect_values(final)
        if final:  # it holds the back end, and Python's collector cannot see that
            self._gpu = None

    def close(self) -> None:
        self._memory.close()


class _CpuBackend(CpuBackend):
    def __init__(self, module: Any, device: torch.device, listener: Listener) -> None:
        super().__init__(device, listener)
        self._module = module

    def digest_at(self, address: int, layout: Layout) -> Digest:
        element = ELEMENTS.index(layout.element)
        return Digest(*self._module.digest(element, address + layout.offset, layout.shape, layout.stride))


class NativeBackends:
    """Opens back ends for the core, and keeps the native side of each GPU that has marks."""

    def __init__(self, module: Any) -> None:
        self._module, self.gpus = module, dict[torch.device, Any]()

    def open(self, device: torch.device, listener: Listener, *, light: bool) -> Backend:
        if device.type == "cpu":
            return _CpuBackend(self._module, device, listener)
        backend = open_backend(device, listener, light=light)
        if isinstance(backend, CudaBackend):
            self.gpus[device] = self._gpu(backend)
        return backend

    def _gpu(self, backend: CudaBackend) -> Any:
        gpu, context = self._module.Gpu(backend), backend.context
        gpu.index, gpu.context, gpu.marker_buffer = context.index, context.handle.value, backend.marks_address
        for field, name in _DRIVER.items():
            setattr(gpu, field, _address(context.driver, name))
        torch_cuda = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cuda.so"))
        gpu.get_stream = _address(torch_cuda, "aoti_torch_get_current_cuda_stream")
        if ring := backend.digest_ring:
            gpu.issued = ring.issued = self._module.Counter()
            gpu.collected = ring.collected = self._module.Counter()
            gpu.digest_few, gpu.digest_many, gpu.full_grid = ring.function_for_few, ring.function, ring.grid
        if backend.value_rings:
            with contextlib.suppress(DriverError):  # Python then stores them
                backend.value_rings.append(_SmallValues(gpu, backend))
        return gpu


def _address(library: ctypes.CDLL, function: str) -> int | None:
    return ctypes.cast(getattr(library, function), ctypes.c_void_p).value


class NativeSyncCallbacks:
    """As `waits.SyncCallbacks`, through a class that the compiler has checked against torch's header."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def listen(self, listener: WaitListener) -> None:
        def heard(what: str, event: int, stream: int) -> None:
            with passing_interrupts():
                listener(Sync[what], event, stream)

        hide_from_dynamo(heard)
        if not self._module.listen_for_waits(heard):
            raise DriverError("torch's stream sanitizer, or something like it, has taken its GPU hooks")

    def stop(self) -> bool:
        return bool(self._module.stop_listening())
