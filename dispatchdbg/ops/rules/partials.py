"""Condensing a huge reduction into a small one over its partial results, with no wide copy of the whole."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from dispatchdbg.model.events import Access
from dispatchdbg.ops import reference, sensitivity, slices
from dispatchdbg.ops.call import CPU, Call, Part
from dispatchdbg.ops.operator import operator_of
from dispatchdbg.ops.pieces import Piece
from dispatchdbg.ops.precision import is_inexact, roundoff, widened
from dispatchdbg.ops.registry import Axis, Place, Split, provides, rule_for
from dispatchdbg.ops.rules import ranges
from dispatchdbg.ops.rules.axes import MEAN, NONE, reduced

aten = torch.ops.aten
_SUM = operator_of(aten.sum.dim_IntList)


def _chunks(tensor: torch.Tensor, dims: list[int], place: Place) -> Iterator[torch.Tensor]:
    split = Split([Axis(tensor.shape[dim], {"self": dim}) for dim in dims])
    for piece in Piece(split).divided({"self": tensor.shape}, place.piece):
        yield reference.moved(piece.take("self", tensor), place.device).to(widened(tensor.dtype))


def _stand_ins(total: torch.Tensor, norm: torch.Tensor) -> list[torch.Tensor]:
    """Terms that cancel inside a chunk are still rounded. A pair of their size keeps that in the tolerance."""
    size = norm.nan_to_num(0.0, 0.0).to(total.dtype) / math.sqrt(2)
    return [size, -size, total]


def _reduced(call: Call) -> list[int]:
    return sorted(dim % call.first.dim() for dim in reduced(call))


@provides("condense", "sum mean amax amin max min any all linalg_vector_norm")
def _of_reduction(call: Call, place: Place) -> Call | None:
    x, dims = call.first, _reduced(call)
    if len(call.result_names()) > 1 or call.get("ord") == 0 or "out" in call.arguments or "other" in call.arguments:
        return None
    if len(dims) < x.dim() and x.numel() <= slices.largest_slice():
        return None
    return _in_chunks(call, dims, place)


def _in_chunks(call: Call, dims: list[int], place: Place) -> Call:
    x, options = call.first, {"ord": call["ord"]} if "ord" in call.op.parameters else {}
    name = {"mean": "sum", "max": "amax", "min": "amin"}.get(call.op.base, call.op.base)
    results: list[torch.Tensor] = []
    for chunk in _chunks(x, dims, place):
        result = getattr(aten, name)(chunk, dim=dims, keepdim=True, **options)
        is_rounded = name == "sum" and is_inexact(x.dtype)
        results += _stand_ins(result, torch.linalg.vector_norm(chunk, 2, dims, True)) if is_rounded else [result]
    partials = torch.cat(results, dims[0])
    return call.with_arguments(self=partials * (partials.numel() / x.numel()) if call.op.base == "mean" else partials)


def _is_huge_and_real(call: Call) -> bool:
    has_out = any(call.tensors(Access.WRITE))
    return bool(call.first.is_floating_point() and call.first.numel() > slices.largest_slice() and not has_out)


@provides("condense", "logsumexp")
def _of_exponentials(call: Call, place: Place) -> Call | None:
    return _in_chunks(call, _reduced(call), place) if _is_huge_and_real(call) else None


@provides("condense", "aminmax")
def _of_extremes(call: Call, place: Place) -> Call | None:
    if not _is_huge_and_real(call):
        return None
    dims = _reduced(call)
    chunks = _chunks(call.first, dims, place)
    ends = [end(chunk, dims, keepdim=True) for chunk in chunks for end in (torch.amin, torch.amax)]
    return call.with_arguments(self=torch.cat(ends, dims[0]))


@provides("condense", "var std var_mean std_mean")
def _of_moments(call: Call, place: Place) -> Call | None:
    """Shorter rows with the same mean and variance. Noise would move a very short one too far."""
    x, dims = call.first, _reduced(call)
    count = math.prod(x.shape[dim] for dim in dims)
    if not _is_huge_and_real(call) or count <= slices.MOST_WHOLE or "correction" not in call.op.parameters:
        return None
    pairs = max(slices.PIECE * count // x.numel() // 2, 1)
    mean = sum(chunk.sum(dims, keepdim=True) for chunk in _chunks(x, dims, place)) / count
    squares = [(chunk - mean).square_().sum(dims, keepdim=True) for chunk in _chunks(x, dims, place)]
    deviation = (torch.stack(squares).sum(0) / count).sqrt()
    rows = torch.cat([mean - deviation, mean + deviation], dims[0])
    rows = rows.repeat([pairs if dim == dims[0] else 1 for dim in range(x.dim())])
    return call.with_arguments(self=rows, correction=call.get("correction", 1) * 2 * pairs / count)


@provides("condense", "_foreach_norm _foreach_max")
def _of_members(call: Call, place: Place) -> Call | None:
    def partials(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel() <= place.piece:
            return tensor
        chunks = _chunks(tensor, list(range(tensor.dim())), place)
        return torch.stack([replace(call, arguments={**options, "self": [chunk]}).run()["0[0]"] for chunk in chunks])

    options = {"ord": call["ord"]} if "ord" in call.op.parameters else {}
    if call.get("ord") == 0 or "out" in call.arguments:
        return None
    return call.with_arguments(self=list(map(partials, call.first)))


@provides("condense", "nll_loss_forward nll_loss2d_forward")
def _chosen_scores(call: Call, place: Place) -> Call | None:
    """It reads one score of each sample or pixel."""
    scores, target, weight = call["self"].detach(), reference.moved(call["target"], place.device), call["weight"]
    if scores.dim() < 2 or "output" in call.arguments:
        return None
    ignored = target == call["ignore_index"]
    labels = target.masked_fill(ignored, 0).long().unsqueeze(1)
    chosen = scores.new_empty(labels.shape, device=place.device)
    axes = [Axis(size, {"scores": dim}) for dim, size in enumerate(scores.shape) if dim != 1]
    for piece in Piece(Split(axes)).divided({"scores": scores.shape}, place.piece):
        part, own, into = (piece.take("scores", one) for one in (scores, labels, chosen))
        into.copy_(reference.moved(part, place.device).gather(1, own))
    if weight is None:
        return call.with_arguments(self=chosen, target=-ignored.long(), ignore_index=-1)
    weights = reference.moved(weight, place.device)[labels.squeeze(1)]
    return replace(call, through=_weighted_loss).with_arguments(self=chosen.squeeze(1), target=ignored, weight=weights)


def _weighted_loss(
    scores: torch.Tensor, ignored: torch.Tensor, weights: torch.Tensor, reduction: int, _: int
) -> tuple[torch.Tensor, torch.Tensor]:
    losses, total = (-scores * weights).masked_fill(ignored, 0), weights.masked_fill(ignored, 0).sum()
    if reduction == NONE:
        return losses, torch.zeros_like(total)
    return losses.sum() / (total if reduction == MEAN else 1), total


@provides("condense", "mse_loss smooth_l1_loss huber_loss soft_margin_loss")
@provides("condense", "binary_cross_entropy binary_cross_entropy_with_logits")
def _of_losses(call: Call, place: Place) -> Call | None:
    """What cancels within each element's loss is rounded, and those errors need not average out."""
    if call["reduction"] == NONE or not _is_huge_and_real(call):
        return None
    rule, shapes = rule_for(call.op), {name: tensor.shape for name, tensor in call.tensors()}
    total = size = torch.zeros((), dtype=torch.float64, device=place.device)
    wide_share = min(roundoff(torch.float32) / roundoff(call.first.dtype), 1.0)
    for piece in Piece(Split(slices.elementwise_axes(call))).divided(shapes, place.piece):
        chunk = reference.widen(reference.snapshot(piece.call(call.with_arguments(reduction=NONE)), place.device), {})
        losses = reference.expected_outputs(chunk)["0"]
        total = total + losses.sum()
        for scale, share in ((rule.scale, 1.0), (rule.wide_scale, wide_share)):
            if scale:
                size = size + share * torch.as_tensor(scale(chunk)).expand(losses.shape).sum()
    count = call.first.numel() if call["reduction"] == MEAN else 1
    part = Part(shapes, scale=size / count, terms=call.first.numel())
    return Call(_SUM, {"self": total[None] / count, "dim": [0]}, part=part)


def _as_a_sum(call: Call, name: str, axes: list[Axis], place: Place) -> Call | None:
    """For an output that is a sum of products, whose partial results add up along these axes."""
    shapes = {name: tensor.shape for name, tensor in call.tensors()}
    is_small = Piece().largest(shapes) <= slices.largest_slice()
    if is_small or not all(is_inexact(tensor.dtype) for _, tensor in call.tensors()) or "out" in call.arguments:
        return None
    total = squares = peak = torch.zeros((), dtype=torch.float64, device=place.device)
    for number, piece in enumerate(Piece(Split(axes)).divided(shapes, place.piece)):
        own = reference.snapshot(piece.call(call), place.device)
        if number and "beta" in call.op.parameters:  # the first chunk has added it
            own = own.with_arguments(beta=0)
        result = reference.expected_outputs(chunk := reference.widen(own, {}))[name]
        norms = place.device != CPU and sensitivity.quick_norms(own)
        more = (
            norms[name].double().square()
            if norms
            else reference.expected_outputs(sensitivity.squared(chunk))[name].abs()
        )
        squares = squares + more + result.abs().square()  # partial results that cancel each other are rounded too
        total = total + result
        peak = peak.maximum(total.abs())
    # The sizes that `sensitivity.of_products` and `of_partial_sums` would find.
    size = torch.maximum(squares.sqrt() * sensitivity.REACH, (peak - total.abs()) / 2)
    terms = math.prod(axis.size for axis in axes)
    return Call(_SUM, {"self": total[None], "dim": [0]}, part=Part(shapes, scale=size, terms=terms))


@provides("condense", "mm addmm bmm baddbmm mv addmv dot vdot")
def _of_matrix_product(call: Call, place: Place) -> Call | None:
    *_, (first, left), (second, right) = call.tensors(Access.READ, Access.UPDATE)
    return _as_a_sum(
        call, call.result_names()[0], [Axis(left.shape[-1], {first: -1, second: -min(right.dim(), 2)})], place
    )


@provides("condense", "convolution_backward")
def _of_weight_gradient(call: Call, place: Place) -> Call | None:
    if call["output_mask"][0] or sum(call["output_mask"]) > 1:
        return None
    if call["output_mask"][2]:
        dims = [0, *range(2, call["grad_output"].dim())]
        return _in_chunks(Call(_SUM, {"self": call["grad_output"], "dim": dims}), dims, place)
    batch = Axis(len(call["input"]), {"grad_output": 0, "input": 0})
    return _as_a_sum(call, "1", [batch, *ranges.of_weight_gradient(call)], place)
