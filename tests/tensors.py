"""Tensors of every dtype and layout that a digest has a path for."""

import torch

from dispatchdbg.devices.layout import layout_of
from dispatchdbg.devices.select import open_backend
from dispatchdbg.ops.arguments import dtype_name

DTYPES = [
    torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.complex64, torch.complex128,
    torch.float8_e4m3fn, torch.float8_e5m2, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64,
    torch.uint16, torch.uint32, torch.uint64,
]  # fmt: skip
VIEWS = {
    "whole": lambda x: x,
    "scalar": lambda x: x[1, 2, 3, 4],
    "empty": lambda x: x[:0],
    "misaligned": lambda x: x.flatten()[1:-2],
    "channels_last": lambda x: x.permute(0, 3, 1, 2),
    "transposed": lambda x: x.flatten(1).T,
    "gapped": lambda x: x[:, 1:, :, :32],
    "ragged": lambda x: x[..., :61],
    "narrow": lambda x: x[..., :3].permute(3, 0, 1, 2),
    "stepped": lambda x: x[..., ::3],
    "expanded": lambda x: x[:1, :, :1].expand(5, -1, 7, -1),
}


def sample(dtype, special=False):
    values = torch.randn(6, 20, 33, 64, generator=torch.Generator().manual_seed(0)) * 20
    if special and (dtype.is_floating_point or dtype.is_complex):
        values.view(-1)[::5003], values.view(-1)[7::9001], values.view(-1)[11::20011] = torch.nan, -torch.inf, 3e38
    if dtype.is_complex:
        return torch.complex(values, values.flip(0)).to(dtype)
    return values.to(dtype) if dtype.is_floating_point else values.long().to(dtype)


def digest(tensor, backend=None):
    layout = layout_of(
        0, dtype_name(tensor.dtype), tensor.itemsize, tensor.shape, tensor.stride(), tensor.storage_offset()
    )
    return (backend or open_backend(tensor.device)).digest_now(tensor, layout)
