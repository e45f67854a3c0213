"""What stays the same when a small op is called again: its arguments but for the tensors, and each tensor's form."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from dispatchdbg.devices.layout import Layout, layout_of
from dispatchdbg.model.events import Access, Event, TensorRef, extent
from dispatchdbg.ops.arguments import DTYPES
from dispatchdbg.ops.call import Call, Outputs

_PLAIN_DTYPES = frozenset(
    ("float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool")
)


class Form(NamedTuple):
    """A plain tensor's layout, wherever it lies in its storage."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    span: int  # elements from its first to its last
    size: int  # the larger of that and its number of elements
    is_contiguous: bool
    layout: Layout  # for a digest from its first byte


@lru_cache(1 << 14)
def _form(dtype: str, itemsize: int, shape: tuple[int, ...], stride: tuple[int, ...], traits: str) -> Form | None:
    if dtype not in _PLAIN_DTYPES or traits not in ("", "shared"):
        return None
    span, layout = extent(shape, stride, 0, 1)[1], layout_of(0, dtype, itemsize, shape, stride, 0)
    is_contiguous = stride == tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    size = max(span, math.prod(shape))
    return Form(DTYPES[dtype], shape, stride, span, size, is_contiguous, layout)


def form_of(ref: TensorRef) -> Form | None:
    """None for a tensor that is not real numbers in strided memory."""
    return _form(ref.dtype, ref.itemsize, ref.shape, ref.stride, ref.traits) if ref.storage else None


class _Position(int):
    """Stands for a tensor, by its place among an event's inputs."""


@dataclass(frozen=True)
class _Filled(Call):
    """It knows which of its arguments the op writes, so it need not ask the schema after each run."""

    written: tuple[str, ...] = ()

    def run_on_copies(self) -> Outputs:
        return super().run_on_copies() if self.written else self.run()

    def run(self) -> Outputs:
        return super().run() if self.through or self.autocast else self.outputs(self.op.call(**self.arguments))

    def outputs(self, result: Any) -> Outputs:
        if type(result) is not torch.Tensor or len(self.op.fresh) != 1:
            return super().outputs(result)
        outputs = {name: self.arguments[name] for name in self.written} if self.written else {}
        if self.op.fresh[0]:
            outputs["0"] = result
        return outputs


class Template:
    """The arguments of calls that differ only in their tensors. `call` is one such call, made from `event`."""

    def __init__(self, event: Event, call: Call) -> None:
        self.op = call.op
        self._holes: list[tuple[str, Any]] = []
        constants = dict(call.arguments)
        for name, recorded in event.arguments.items():
            if (hole := _with_positions(constants[name], recorded)) is not constants[name]:
                self._holes.append((name, hole))
                constants[name] = None
        self.constants = Call(call.op, constants)
        written = [(name, hole) for name, hole in self._holes if call.access(name) in (Access.WRITE, Access.UPDATE)]
        self._written = None if any(isinstance(hole, list) for _, hole in written) else tuple(dict(written))

    def fill(self, tensors: Sequence[torch.Tensor], constants: Call | None = None) -> Call:
        """`tensors` are in the order of the event's inputs. `constants` take the place of the template's own."""
        arguments = (constants or self.constants).arguments.copy()
        for name, hole in self._holes:
            arguments[name] = tensors[hole] if type(hole) is _Position else _filled(hole, tensors)
        return Call(self.op, arguments) if self._written is None else _Filled(self.op, arguments, written=self._written)


def _with_positions(value: Any, recorded: Any) -> Any:
    """The very value, if it holds no tensor."""
    if isinstance(value, torch.Tensor):
        return _Position(recorded["tensor"])
    if isinstance(value, list):
        items = list(map(_with_positions, value, recorded))
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    return value


def _filled(hole: Any, tensors: Sequence[torch.Tensor]) -> Any:
    if isinstance(hole, list):
        return [_filled(item, tensors) for item in hole]
    return tensors[hole] if type(hole) is _Position else hole
