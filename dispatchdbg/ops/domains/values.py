"""Finding the elements of a tensor that break a constraint."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from dispatchdbg.model.domains.constraints import (
    Constraint,
    Leading,
    NotAllZero,
    Offsets,
    Operand,
    Row,
    Total,
    UntilNegative,
    Within,
)
from dispatchdbg.model.violation import Position, Violation
from dispatchdbg.ops.arguments import DTYPES
from dispatchdbg.ops.call import CPU
from dispatchdbg.ops.reference import to_host

PIECE = 1 << 22  # elements held on the host at a time

Tensors = Mapping[str, torch.Tensor]


def breach(constraint: Constraint, tensors: Tensors) -> Violation | None:
    """`tensors` has those that the op reads, by name."""
    tensor = _tensor(constraint.operand, tensors)
    if tensor is None:
        return None
    match constraint:
        case Within():
            return _outside_range(constraint, tensor, tensors)
        case Offsets():
            return _bad_offsets(constraint, _numbers(tensor)) if tensor.dim() else None
        case Total():
            return _wrong_total(constraint, tensor)
        case NotAllZero():
            return _zero_row(constraint, tensor)
    raise TypeError(constraint)


def _tensor(operand: Operand, tensors: Tensors) -> torch.Tensor | None:
    if operand.literal is not None:
        return torch.tensor(operand.literal, dtype=DTYPES[operand.dtype], device=CPU).reshape(operand.shape)
    tensor = tensors.get(operand.name)
    # Packed and sub-byte types have no arithmetic, and no op with a domain accepts them.
    return None if operand.dtype.startswith(("bits", "float4")) or operand.dtype[-1] in "1357" else tensor


def _numbers(tensor: torch.Tensor) -> torch.Tensor:
    """On the host, in a type that compares rightly with any bound: in uint8, -100 would wrap around."""
    host = to_host(tensor)
    if host.is_floating_point():
        return host if host.itemsize >= 4 else host.float()
    return host.long()


def _pieces(tensor: torch.Tensor, origin: Position, dim: int = 0) -> Iterator[tuple[Position, torch.Tensor]]:
    """Blocks of bounded size in row-major order, each with the position of its first element."""
    if tensor.numel() <= PIECE:
        yield origin, _numbers(tensor)
        return
    size = tensor.shape[dim]
    step = max(PIECE // (tensor.numel() // size), 1)
    for start in range(0, size, step):
        moved = (*origin[:dim], origin[dim] + start, *origin[dim + 1 :])
        yield from _pieces(tensor.narrow(dim, start, min(step, size - start)), moved, dim + 1)


def _first(mask: torch.Tensor) -> Position:
    flat = int(mask.reshape(-1).view(torch.uint8).argmax())
    return tuple(int(at) for at in np.unravel_index(flat, tuple(mask.shape)))


def _shifted(origin: Position, position: Position) -> Position:
    return tuple(start + at for start, at in zip(origin, position, strict=True))


def _outside_range(within: Within, tensor: torch.Tensor, tensors: Tensors) -> Violation | None:
    origin = (0,) * tensor.dim()
    if isinstance(within.part, Row):
        tensor, origin = tensor.narrow(0, within.part.number, 1), (within.part.number, *origin[1:])
    by_row = isinstance(within.part, Leading | UntilNegative)
    first: tuple[float, Position] | None = None
    count, low, high = 0, math.inf, -math.inf
    for start, values in [(origin, _numbers(tensor))] if by_row else _pieces(tensor, origin):
        if not within.banned and not any(within.excludes(end.item()) for end in values.aminmax()):
            continue
        mask = within.excludes(values)
        if by_row:
            mask &= _in_use(within, values, tensors)
        if invalid := int(mask.sum()):
            position, (least, most) = _first(mask), values[mask].aminmax()
            first = first or (values[position].item(), _shifted(start, position))
            count, low, high = count + invalid, min(low, least.item()), max(high, most.item())
    return within.breach(*first, count, (low, high)) if first else None


def _in_use(within: Within, values: torch.Tensor, tensors: Tensors) -> torch.Tensor | bool:
    if not isinstance(within.part, Leading):
        return (values < 0).cumsum(-1) == 0
    given = _tensor(within.part.lengths, tensors)
    if given is None:
        return False
    lengths, columns = _numbers(given).reshape(-1), torch.arange(values.shape[-1], device=CPU)
    if values.dim() == 1:
        return columns < lengths.sum()
    return values.shape[:-1] == lengths.shape and columns < lengths[:, None]


def _bad_offsets(offsets: Offsets, values: torch.Tensor) -> Violation | None:
    columns = torch.arange(values.shape[-1], device=CPU)
    previous = values.index_select(-1, (columns - 1).clamp(min=0))
    for mask, describe in (
        ((values < 0) | (values > offsets.size), offsets.beyond),
        (values < previous, lambda value, at, count: offsets.decrease(int(previous[at]), value, at, count)),
        ((columns == 0) & (values != 0) & offsets.from_zero, offsets.late_start),
        ((columns == len(columns) - 1) & (values != offsets.size) & offsets.to_end, offsets.early_end),
    ):
        if count := int(mask.sum()):
            position = _first(mask)
            return describe(int(values[position]), position, count)
    return None


def _wrong_total(total: Total, tensor: torch.Tensor) -> Violation | None:
    if total.one_row:
        whole = sum(int(values.sum()) for _, values in _pieces(tensor, (0,) * tensor.dim()))
        return total.breach(whole) if total.excludes(whole) else None
    totals = _numbers(tensor).sum(-1)
    mask = total.excludes(totals)
    return total.breach(int(totals[_first(mask)]), _first(mask), int(mask.sum())) if mask.any() else None


def _zero_row(constraint: NotAllZero, tensor: torch.Tensor) -> Violation | None:
    rows = tensor if tensor.dim() else tensor[None]
    empty = torch.ones(rows.shape[:-1], dtype=torch.bool, device=CPU)
    for start, values in _pieces(rows, (0,) * rows.dim()):
        block = tuple(slice(at, at + size) for at, size in zip(start[:-1], values.shape, strict=False))
        empty[block] &= (values == 0).all(-1)
    return constraint.breach(_first(empty), int(empty.sum())) if empty.any() else None
