"""The elements that a call of an indexed write selects, found from its tensors."""

import math
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch

from dispatchdbg.devices import indexed
from dispatchdbg.devices.base import as_bytes
from dispatchdbg.model.digest import Digest
from dispatchdbg.model.events import extent
from dispatchdbg.model.indexed import Selection, is_indexed_write, selection_of
from dispatchdbg.ops.arguments import dtype_name
from dispatchdbg.ops.call import Call


class _Input(NamedTuple):
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    traits: str

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        is_plain = tensor.layout == torch.strided and not (tensor.is_conj() or tensor.is_neg())
        stride, traits = (tensor.stride(), "") if is_plain else ((), "unusual")
        return cls(dtype_name(tensor.dtype), tensor.itemsize, tuple(tensor.shape), stride, traits)


def _select(call: Call, stride: tuple[int, ...] | None = None) -> tuple[Selection | None, list[torch.Tensor]]:
    """With the call's tensors. `stride` replaces that of the written one."""
    tensors: list[torch.Tensor] = []

    def described(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            return {"tensor": len(tensors) - 1}
        return list(map(described, value)) if isinstance(value, list | tuple) else value

    arguments = {name: described(call.arguments[name]) for name in call.op.parameters if name in call.arguments}
    inputs = list(map(_Input.of, tensors))
    if stride is not None:
        inputs[0] = inputs[0]._replace(stride=stride)
    return selection_of(call.op.name, arguments, inputs), tensors


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    span = extent(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.itemsize)
    return as_bytes(tensor.untyped_storage())[slice(*span)]


class IndexedPart:
    """Reads those elements of the written tensor, `target`. It copies the indices to the host when it is made."""

    def __init__(self, call: Call, selection: Selection, tensors: list[torch.Tensor]) -> None:
        self._call, self._selection, self.target = call, selection, tensors[0]
        self._indices = [_bytes(tensors[index.input]).to("cpu", copy=True) for index in selection.indices]

    @classmethod
    def of(cls, call: Call) -> Self | None:
        """None for any other op, and where the indices are no fewer than the tensor's elements."""
        selection, tensors = _select(call) if is_indexed_write(call.op.name) else (None, [])
        return cls(call, selection, tensors) if selection and selection.numel < tensors[0].numel() else None

    def _locate(self, selection: Selection) -> indexed.Places:
        return indexed.locate(selection, [index.data_ptr() for index in self._indices])

    @cached_property
    def _places(self) -> indexed.Places:
        return self._locate(self._selection)

    def elements(self) -> torch.Tensor:
        """All that lies within the written tensor's extent, with a row of bytes for each element. It is a view."""
        return _bytes(self.target).view(-1, self.target.itemsize)

    @cached_property
    def offsets(self) -> torch.Tensor:
        """The rows of `elements` that are indexed."""
        return torch.tensor(self._places.offsets, device=self.target.device)

    def digest(self) -> Digest:
        gathered = self.elements().index_select(0, self.offsets).cpu()
        return indexed.digest_gathered(self._selection, gathered.data_ptr(), self._places)

    def taken_from(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same elements of another tensor, which broadcasts to the shape of the written one."""
        shape = self.target.shape
        selection, _ = _select(self._call, tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape))))
        assert selection is not None
        return tensor.expand(shape).take(torch.tensor(self._locate(selection).offsets, device=tensor.device))
