"""CUDA through torch alone, for ROCm and for a driver that refuses marks. It still knows streams and graph capture."""

from functools import partial
from typing import Any

import torch

from dispatchdbg.devices.base import Backend, Listener


def is_capturing_here() -> bool:
    """Whether the current stream is being captured. Asking starts no context, and a dead one raises."""
    if not (torch.cuda.is_initialized() and torch._C._cuda_hasPrimaryContext(torch._C._cuda_getDevice())):  # type: ignore[attr-defined]
        return False
    try:
        return bool(torch._C._cuda_isCurrentStreamCapturing())
    except RuntimeError:
        return False


class PlainCudaBackend(Backend):
    def __init__(self, device: torch.device, listener: Listener | None) -> None:
        super().__init__(device, listener)
        self.stream = partial(torch._C._cuda_getCurrentRawStream, device.index)  # type: ignore[method-assign]

    def describe(self) -> dict[str, Any]:
        properties = torch.cuda.get_device_properties(self.device)
        return {
            "name": properties.name,
            "capability": f"{properties.major}.{properties.minor}",
            "cuda": torch.version.cuda,
        }

    def is_capturing(self, stream: int) -> bool:
        # torch's answer is for the current device, and asking a dead context raises.
        try:
            if torch._C._cuda_getDevice() == self.device.index:
                return bool(torch._C._cuda_isCurrentStreamCapturing())
            with torch.cuda.device(self.device):
                return bool(torch._C._cuda_isCurrentStreamCapturing())
        except RuntimeError:
            return False
