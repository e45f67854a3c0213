"""Tensors and other arguments, as a plan's key and as the trace describe them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from dispatchdbg import torch_compat
from dispatchdbg.devices.layout import Layout, layout_of
from dispatchdbg.model.events import extent
from dispatchdbg.ops.arguments import dtype_name, encode
from dispatchdbg.record.core.storages import StorageState, shape_of

_TENSOR, _END, _TRUE, _FALSE = (object() for _ in range(4))
_AS_THEY_ARE = frozenset({int, str, type(None), torch.dtype, torch.layout, torch.memory_format})
_INTEGERS = frozenset({int})
_Tensor, _Parameter = torch.Tensor, torch.nn.Parameter


def scan(values: Iterable[Any], key: list[Any], tensors: list[torch.Tensor], floats: list[str]) -> None:
    """Flatten arguments into a key, and collect their tensors. 1, 1.0 and True must not make the same key.

    Floats stay out of the key, since an optimizer passes others at each step. In hex, -0.0 and NaN equal themselves.
    """
    for value in values:
        kind = type(value)
        if kind is _Tensor or kind is _Parameter:
            tensors.append(value)
            key.append(_TENSOR)
        elif kind in _AS_THEY_ARE:
            key.append(value)
        elif kind is list or kind is tuple:
            if _INTEGERS.issuperset(map(type, value)):  # sizes, mostly
                key.append(tuple(value))
                continue
            key.append(list)
            scan(value, key, tensors, floats)
            key.append(_END)
        elif kind is bool:
            key.append(_TRUE if value else _FALSE)
        elif kind is float:
            key.append(float)
            floats.append(value.hex())
        elif kind is torch.device:
            key.append(resolve(value))
        elif isinstance(value, torch.Tensor):
            tensors.append(value)
            key.append(_TENSOR)
        elif isinstance(value, list | tuple):
            scan([list(value)], key, tensors, floats)
        else:
            key.append(repr(encode(value, id)))


def resolve(device: torch.device) -> torch.device:
    """With its index, as tensors report it."""
    if device.type in ("cpu", "meta"):
        return device if device.index is None else torch.device(device.type)
    if device.index is not None:
        return device
    if device.type == "cuda":
        return torch.device("cuda", torch_compat.current_cuda_device() if torch.cuda.is_initialized() else 0)
    return torch.device(device.type, getattr(torch.get_device_module(device.type), "current_device", int)())


class TensorMetadata(NamedTuple):
    """What stays the same about a tensor from call to call, as in `store.schema.TENSOR_LAYOUT`."""

    name: str
    access: str
    dtype: str
    itemsize: int
    device: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    traits: str

    @classmethod
    def of(cls, name: str, access: str, tensor: torch.Tensor, state: StorageState) -> "TensorMetadata":
        device, traits = state.tag
        common = (name, access, dtype_name(tensor.dtype), tensor.dtype.itemsize, device)
        if not state.id:
            shape = shape_of(tensor)
            return cls(*common, shape, (0,) * len(shape), 0, traits)
        words = filter(None, (traits, "conj" * tensor.is_conj(), "neg" * tensor.is_neg()))
        return cls(*common, tuple(tensor.size()), tensor.stride(), int(tensor.storage_offset()), " ".join(words))

    @classmethod
    def of_each(
        cls, labels: Iterable[tuple[str, str]], tensors: list[torch.Tensor], states: Sequence[StorageState]
    ) -> "list[TensorMetadata]":
        return [cls.of(*label, tensor, state) for label, tensor, state in zip(labels, tensors, states, strict=True)]

    @property
    def extent(self) -> tuple[int, int]:
        return extent(self.shape, self.stride, self.offset, self.itemsize)

    @property
    def has_memory(self) -> bool:
        """Whether it is plain strided memory."""
        return self.traits.partition(" ")[0] in ("", "shared", "conj", "neg")

    def layout(self, position: int) -> Layout:
        return layout_of(position, self.dtype, self.itemsize, self.shape, self.stride, self.offset)


def is_pinned(tensor: torch.Tensor) -> bool:
    try:
        return tensor.is_cpu and torch.cuda.is_initialized() and tensor.is_pinned()
    except RuntimeError:  # the context is dead
        return False
