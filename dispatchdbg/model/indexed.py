"""In-place indexed writes: which elements of a tensor such an op may touch, from layouts and arguments alone.

Of a large tensor, only those are digested. The order in which a Selection lists them is part of the file format.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

DIGESTED_ELEMENTS = "digested_elements"  # in the `detail` of an op whose digest covers only what it indexed: how many
_COUNT = re.compile(rf'"{DIGESTED_ELEMENTS}": ?(\d{{1,18}})')


class Tensor(Protocol):
    """An op's input, as the recorder or the trace describes it."""

    @property
    def dtype(self) -> str: ...
    @property
    def itemsize(self) -> int: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def stride(self) -> tuple[int, ...]: ...
    @property
    def traits(self) -> str: ...


class Index(NamedTuple):
    """One tensor of indices. A negative index counts from the end, and one that is out of range is taken as 0."""

    input: int  # its position among the op's inputs
    itemsize: int
    stride: tuple[int, ...]  # its own, along each dimension of the selection
    bound: int  # the size of the dimension that it indexes
    step: int  # the stride of that dimension


class Selection(NamedTuple):
    """Elements of the op's first input, as an array. An element that is indexed twice is in it twice.

    The one at coordinates c lies `c . stride + sum(index[c . index.stride] * index.step)` elements from the first.
    """

    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    indices: tuple[Index, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


_Arguments = Mapping[str, Any]
_Inputs = Sequence[Tensor]


def _slices(inputs: _Inputs, by_dim: dict[int, int]) -> Selection:
    """The indices are broadcast, and their dimensions come first. Each place in them stands for a whole slice."""
    target, rank = inputs[0], max(len(inputs[at].shape) for at in by_dim.values())
    rest = [dim for dim in range(len(target.shape)) if dim not in by_dim]
    shape, indices = [1] * rank, []
    for dim, at in by_dim.items():
        index, stride = inputs[at], [0] * (rank + len(rest))
        for place, (size, step) in enumerate(zip(index.shape, index.stride, strict=True), rank - len(index.shape)):
            if size != 1:
                if shape[place] not in (1, size):
                    raise ValueError("the indices do not broadcast")
                shape[place], stride[place] = size, step
        indices.append(Index(at, index.itemsize, tuple(stride), target.shape[dim], target.stride[dim]))
    shape += [target.shape[dim] for dim in rest]
    stride = [0] * rank + [target.stride[dim] for dim in rest]
    return Selection(target.dtype, target.itemsize, tuple(shape), tuple(stride), tuple(indices))


def _advanced(args: _Arguments, inputs: _Inputs) -> Selection:
    return _slices(inputs, {dim: index["tensor"] for dim, index in enumerate(args["indices"]) if index})


def _along_dim(args: _Arguments, inputs: _Inputs) -> Selection:
    return _slices(inputs, {args["dim"] % len(inputs[0].shape): args["index"]["tensor"]})


def _table_rows(args: _Arguments, inputs: _Inputs) -> Selection:
    return _slices(inputs, {0: args["indices"]["tensor"]})


def _scattered(args: _Arguments, inputs: _Inputs) -> Selection | None:
    target, at = inputs[0], args["index"]["tensor"]
    index, dim = inputs[at], args["dim"] % len(target.shape)
    if len(index.shape) != len(target.shape):
        return None
    stride = (*target.stride[:dim], 0, *target.stride[dim + 1 :])
    only = Index(at, index.itemsize, index.stride, target.shape[dim], target.stride[dim])
    return Selection(target.dtype, target.itemsize, index.shape, stride, (only,))


def _flattened(args: _Arguments, inputs: _Inputs) -> Selection | None:
    target, at = inputs[0], args["index"]["tensor"]
    index, dims = inputs[at], enumerate(zip(target.shape, target.stride, strict=True))
    if any(size != 1 and step != math.prod(target.shape[dim + 1 :]) for dim, (size, step) in dims):
        return None
    only = Index(at, index.itemsize, index.stride, math.prod(target.shape), 1)
    return Selection(target.dtype, target.itemsize, index.shape, (0,) * len(index.shape), (only,))


class _Write(NamedTuple):
    select: Callable[[_Arguments, _Inputs], Selection | None]
    overwrites: bool  # unless it is given `accumulate` or `reduce`


_WRITES = {
    "aten.index_put_": _Write(_advanced, True),
    "aten._index_put_impl_": _Write(_advanced, True),
    "aten.index_copy_": _Write(_along_dim, True),
    "aten.index_fill_": _Write(_along_dim, True),
    "aten.index_add_": _Write(_along_dim, False),
    "aten.index_reduce_": _Write(_along_dim, False),
    "aten.scatter_": _Write(_scattered, True),
    "aten.scatter_add_": _Write(_scattered, False),
    "aten.scatter_reduce_": _Write(_scattered, False),
    "aten.put_": _Write(_flattened, True),
    "aten.embedding_renorm_": _Write(_table_rows, False),
}


def is_indexed_write(op: str) -> bool:
    return op.rpartition(".")[0] in _WRITES


def overwrites(op: str, args: _Arguments) -> bool:
    """Whether an indexed write leaves values that do not depend on what the tensor held."""
    write = _WRITES.get(op.rpartition(".")[0])
    return bool(write and write.overwrites and not (args.get("accumulate") or args.get("reduce")))


def selection_of(op: str, args: _Arguments, inputs: _Inputs) -> Selection | None:
    """`args` are as in the trace. None for any other op, and where layouts do not tell, as with a mask."""
    write = _WRITES.get(op.rpartition(".")[0])
    try:
        selection = write.select(args, inputs) if write else None
    except (ArithmeticError, LookupError, TypeError, ValueError):  # they are not arguments that the op accepts
        return None
    if selection is None:
        return None
    indices = [inputs[index.input] for index in selection.indices]
    is_plain = all(tensor.traits in ("", "shared") for tensor in (inputs[0], *indices))
    return selection if is_plain and all(index.dtype in ("int32", "int64") for index in indices) else None


def digested_elements(detail: str | None) -> int | None:
    """From an event's `detail`. None if its digests cover whole tensors."""
    found = _COUNT.search(detail) if detail and DIGESTED_ELEMENTS in detail else None
    return int(found[1]) if found else None
