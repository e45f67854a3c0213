"""Sums over a tensor that is too large to hold in float64. They are taken a chunk at a time, where it lies."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from dispatchdbg.ops import slices
from dispatchdbg.ops.pieces import Piece
from dispatchdbg.ops.reference import moved
from dispatchdbg.ops.registry import Axis, Split
from dispatchdbg.ops.sensitivity import REACH


class Total(NamedTuple):
    value: torch.Tensor  # the summed dimensions are kept
    size: torch.Tensor  # what its rounding is relative to: the terms' norm, and the most that a running total reaches


def chunks(dims: Sequence[int], first: torch.Tensor, *others: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    """Views that cover the tensors along `dims`, in order. The others broadcast to the first."""
    split = Split([Axis(first.shape[dim], {"self": dim % first.dim() - first.dim()}) for dim in dims])
    # On the CPU, a large temporary costs more in page faults than in arithmetic.
    for piece in Piece(split).divided({"self": first.shape}, slices.PIECE if first.is_cpu else slices.MOST_WHOLE):
        yield [piece.take("self", tensor.detach()) for tensor in (first, *others)]


def in_float64(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return moved(tensor, device).double()


def total(terms: Callable[..., torch.Tensor], dims: Sequence[int], *tensors: torch.Tensor) -> Total:
    """Of `terms(*tensors)`, in float64. It may stack several kinds of term, which are then summed apart."""
    device, backs = tensors[0].device, [dim % tensors[0].dim() - tensors[0].dim() for dim in dims]
    value = squares = peak = torch.zeros((), dtype=torch.float64, device=device)
    for views in chunks(dims, *tensors):
        own = terms(*(in_float64(view, device) for view in views))
        partial = own.sum(backs, keepdim=True)
        value, squares = value + partial, squares + own.square().sum(backs, keepdim=True) + partial.square()
        peak = peak.maximum(value.abs())
    return Total(value, peak + REACH * squares.sqrt())
