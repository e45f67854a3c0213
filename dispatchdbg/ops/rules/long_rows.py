"""A range of one huge row, for ops in which each result depends on all of the row: softmax, and indexed sums.

What the range needs of the whole row is added up in float64, a chunk at a time, where the input lies.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from dispatchdbg.model.events import Access
from dispatchdbg.ops import reference
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.precision import roundings, roundoff
from dispatchdbg.ops.registry import Axis
from dispatchdbg.ops.rules.ranges import told
from dispatchdbg.ops.sensitivity import REACH
from dispatchdbg.ops.tolerance import MOST_DRIFT

_CHUNK = 1 << 24


def _chunks(tensor: torch.Tensor, dim: int) -> Iterator[tuple[int, torch.Tensor]]:
    """Views of the tensor along `dim`, each with the index at which it starts."""
    size = tensor.shape[dim]
    step = max(_CHUNK * size // tensor.numel(), 1)
    for start in range(0, size, step):
        yield start, tensor.detach().narrow(dim, start, min(step, size - start))


def _log_total(x: torch.Tensor, dim: int) -> torch.Tensor:
    total = torch.cat([chunk.double().logsumexp(dim, True) for _, chunk in _chunks(x, dim)], dim).logsumexp(dim, True)
    return total.masked_fill_(total == math.inf, math.nan)  # one Inf makes a kernel's whole row NaN


def _total_and_size(gradient: torch.Tensor, weights: torch.Tensor | None, dim: int) -> torch.Tensor:
    """The sum of `gradient * weights`, stacked with the size that its rounding is relative to."""
    total = squares = torch.zeros((), dtype=torch.float64, device=gradient.device)
    for start, chunk in _chunks(gradient, dim):
        terms = chunk.double() * (1 if weights is None else weights.detach().narrow(dim, start, chunk.shape[dim]))
        total, squares = total + terms.sum(dim, True), squares + terms.square().sum(dim, True)
    return torch.stack([total, total.abs() + squares.sqrt()])


def _forward(log_total: torch.Tensor, is_log: bool, x: torch.Tensor, *_: object) -> torch.Tensor:
    logs = x - log_total.to(x.device)
    return logs if is_log else logs.exp_()


def _backward(total: torch.Tensor, is_log: bool, gradient: torch.Tensor, y: torch.Tensor, *_: object) -> torch.Tensor:
    return gradient - y.exp() * total.to(y.device) if is_log else y * (gradient - total.to(y.device))


def of_softmax(call: Call) -> list[Axis]:
    dim, is_log, known = call["dim"] % call.first.dim(), "log" in call.op.base, dict[Any, torch.Tensor]()
    names, size = [name for name, _ in call.tensors(Access.READ)], call.first.shape[dim]

    def cut(piece: Call, run: range) -> Call:
        rows, y = piece.first, piece.get("output")
        # Pieces along the other axes are views of one tensor, unless a sample has gathered them.
        key = tuple((one.untyped_storage(), one.storage_offset(), one.shape) for _, one in piece.tensors())
        if key not in known:
            known[key] = _log_total(rows, dim) if y is None else _total_and_size(rows, None if is_log else y, dim)
        piece = piece.with_arguments(**{name: piece[name].detach().narrow(dim, run.start, len(run)) for name in names})
        if y is None:
            return told(replace(piece, through=partial(_forward, known[key], is_log)), terms=size)
        (total, scale), y = known[key], piece["output"].double()
        piece = replace(piece, through=partial(_backward, total, is_log))
        return told(piece, terms=size, scale=scale * (y.exp() if is_log else y.abs()))

    return [] if any(call.tensors(Access.WRITE)) else [Axis(size, dict.fromkeys([*names, "0"], dim), cut=cut)]


def of_indexed_sum(call: Call) -> list[Axis]:
    """Only for a row that is too long to hold. A piece cannot tell which terms are alike, so it assumes all are."""
    into, index, name = call.first, call["index"], "source" if "source" in call.op.parameters else "src"
    dim, unit = call["dim"] % into.dim(), roundoff(into.dtype)
    is_plain = into.is_floating_point() and index.dim() == 1 and not any(call.tensors(Access.WRITE))
    if not (is_plain and index.numel()) or max(into.shape[dim], len(index)) <= reference.MOST_WHOLE:
        return []

    def cut(piece: Call, run: range) -> Call:
        own = piece.first.detach().narrow(dim, run.start, len(run))
        totals, squares, counts = own.new_zeros(3, *own.shape, dtype=torch.float64)
        for start, chunk in _chunks(piece[name].narrow(dim, 0, len(index)), dim):
            places = index[start : start + chunk.shape[dim]].to(chunk.device)
            inside = ((places >= run.start) & (places < run.stop)).nonzero()[:, 0]
            places, terms = (places[inside] - run.start).to(own.device), chunk.index_select(dim, inside)
            terms = terms.to(own.device, torch.float64)
            for sums, added in ((totals, terms), (squares, terms.square()), (counts, torch.ones_like(terms))):
                sums.index_add_(dim, places, added)
        size = (totals.abs() + REACH * squares.sqrt()) * abs(call.get("alpha", 1)) + own.abs()
        drift = (counts * unit).clamp_max_(MOST_DRIFT)
        piece = piece.with_arguments(self=own, index=torch.arange(len(run), device=own.device), **{name: totals})
        return told(piece, terms=1, scale=size * (1 + drift / (roundings(unit) * unit)))

    return [Axis(into.shape[dim], dict.fromkeys(["self", "index", name, *call.result_names()], dim), cut=cut)]
