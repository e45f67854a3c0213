"""A range of one huge row, for ops in which each result depends on all of the row: softmax, and indexed sums.

What the range needs of the whole row is added up in float64, a chunk at a time, where the input lies.
"""

import math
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
from dispatchdbg.ops.rules.totals import chunks, total
from dispatchdbg.ops.sensitivity import REACH
from dispatchdbg.ops.tolerance import MOST_DRIFT


def _log_total(x: torch.Tensor, dim: int) -> torch.Tensor:
    logs = torch.cat([chunk.double().logsumexp(dim, True) for (chunk,) in chunks([dim], x)], dim).logsumexp(dim, True)
    return logs.masked_fill_(logs == math.inf, math.nan)  # one Inf makes a kernel's whole row NaN


def _forward(log_total: torch.Tensor, base: str, x: torch.Tensor, *_: object) -> torch.Tensor:
    log_total = log_total.to(x.device)
    logs = x - (log_total.masked_fill(log_total == -math.inf, 0) if "safe" in base else log_total)
    return logs if "log" in base else logs.exp_()


def _backward(sums: torch.Tensor, is_log: bool, gradient: torch.Tensor, y: torch.Tensor, *_: object) -> torch.Tensor:
    return gradient - y.exp() * sums.to(y.device) if is_log else y * (gradient - sums.to(y.device))


def of_softmax(call: Call) -> list[Axis]:
    dim, is_log, known = call["dim"] % call.first.dim(), "log" in call.op.base, dict[Any, Any]()
    names, size = [name for name, _ in call.tensors(Access.READ)], call.first.shape[dim]

    def cut(piece: Call, run: range) -> Call:
        rows, y = piece.first, piece.get("output")
        # Pieces along the other axes are views of one tensor, unless a sample has gathered them.
        key = tuple((one.untyped_storage(), one.storage_offset(), one.shape) for _, one in piece.tensors())
        if key not in known:
            known[key] = (
                _log_total(rows, dim) if y is None else total(lambda g, y: g if is_log else g * y, [dim], rows, y)
            )
        piece = piece.with_arguments(**{name: piece[name].detach().narrow(dim, run.start, len(run)) for name in names})
        if y is None:
            return told(replace(piece, through=partial(_forward, known[key], call.op.base)), terms=size)
        (sums, scale), y = known[key], piece["output"].double()
        piece = replace(piece, through=partial(_backward, sums, is_log))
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
        aligned = index.view(-1, *[1] * (into.dim() - 1 - dim))
        for chunk, given in chunks([dim], piece[name].narrow(dim, 0, len(index)), aligned):
            places = given.flatten().to(chunk.device)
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
