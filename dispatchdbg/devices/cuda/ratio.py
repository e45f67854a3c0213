"""Comparing a result with its reference in one kernel, where torch's ops would make ten passes over float64."""

import ctypes
import struct
from functools import cache
from importlib import resources

import torch

from dispatchdbg import torch_compat
from dispatchdbg.devices.cuda import nvrtc
from dispatchdbg.devices.cuda.driver import Config, Context, DriverError

DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)  # in the kernel's order
THREADS, LOADS, MOST_TERMS = 256, 4, 8
_BLOCKS_PER_SM = 16
_HEAD, _OPERAND = struct.Struct("<3Qd"), struct.Struct("<2Qd")


def source() -> str:
    defines = "".join(f"#define {name} {globals()[name]}\n" for name in ("THREADS", "LOADS", "MOST_TERMS"))
    return defines + resources.files(__package__).joinpath("ratio.cu").read_text()


class RatioKernel:
    """`ratio.cu` on one GPU."""

    def __init__(self, index: int) -> None:
        self._context, (self._function,) = Context(index), nvrtc.load(index, source(), "worst_ratio")
        self._grid = _BLOCKS_PER_SM * torch.cuda.get_device_properties(index).multi_processor_count

    def __call__(
        self, actual: torch.Tensor, expected: torch.Tensor, relative: float, floor: float,
        terms: list[tuple[torch.Tensor, float]],
    ) -> torch.Tensor:  # fmt: skip
        """On the current stream. The tensors are on this GPU, have one of DTYPES, and broadcast to `expected`."""
        worst, count = expected.new_zeros((), dtype=torch.float64), expected.numel()
        launch = ctypes.create_string_buffer(_HEAD.size + (2 + MOST_TERMS) * _OPERAND.size)
        _HEAD.pack_into(launch, 0, torch_compat.tensor_address(worst), count, len(terms), floor)
        # The list keeps each copy alive until the launch is queued.
        operands = [(_dense(one, expected), weight) for one, weight in ((actual, 0.0), (expected, relative), *terms)]
        for at, (tensor, weight) in enumerate(operands):
            address, element = torch_compat.tensor_address(tensor), DTYPES.index(tensor.dtype)
            _OPERAND.pack_into(launch, _HEAD.size + at * _OPERAND.size, address, element, weight)
        grid, stream = (
            min(-(-count // (THREADS * LOADS)), self._grid),
            torch_compat.current_raw_stream(self._context.index),
        )
        config, parameters = Config((grid, 1, 1), (THREADS, 1, 1), 0, stream), ctypes.c_void_p(ctypes.addressof(launch))
        arguments = (ctypes.byref(config), self._function, ctypes.byref(parameters), None)
        try:
            if self._context.call(self._context.driver.cuLaunchKernelEx, *arguments):
                raise DriverError(self._context.fault)
        except DriverError as error:  # `worst` is still 0, which would clear the call
            raise RuntimeError(f"the comparison's kernel did not run: {error}") from None
        return worst


def _dense(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return (tensor if tensor.shape == like.shape else tensor.expand(like.shape)).resolve_neg().contiguous()


@cache
def kernel_for(index: int) -> RatioKernel | None:
    """None where there is no NVRTC, as under ROCm."""
    try:
        return RatioKernel(index)
    except DriverError:
        return None
