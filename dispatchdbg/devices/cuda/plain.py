"""CUDA through torch alone, for ROCm and for a driver that refuses marks. It still knows streams and graph capture."""

from functools import partial
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.devices.base import Backend, Listener


def is_capturing_here() -> bool:
    """Whether the current stream is being captured. Asking starts no context, and a dead one raises."""
    if not (torch.cuda.is_initialized() and torch_compat.has_cuda_context(torch_compat.current_cuda_device())):
        return False
    try:
        return bool(torch_compat.is_stream_capturing())
    except RuntimeError:
        return False


class PlainCudaBackend(Backend):
    def __init__(self, device: torch.device, listener: Listener | None) -> None:
        super().__init__(device, listener)
        self.stream = partial(torch_compat.current_raw_stream, device.index)  # type: ignore[method-assign]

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
            if torch_compat.current_cuda_device() == self.device.index:
                return bool(torch_compat.is_stream_capturing())
            with torch.cuda.device(self.device):
                return bool(torch_compat.is_stream_capturing())
        except RuntimeError:
            return False
