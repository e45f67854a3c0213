"""How many terms of an op's sums are alike: equal, or closer than one step of the running total.

Roundings of distinct terms partly cancel. A total rounds alike terms the same way each time, so it drifts.
"""

import math

import torch

from dispatchdbg.model.events import Access
from dispatchdbg.ops import sparse
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.precision import is_inexact, widened
from dispatchdbg.ops.reference import to_host
from dispatchdbg.ops.registry import Claim, rule_for

_MOST_SAMPLED = 1 << 20
_CLOSE_SHARE = 0.05  # any smooth distribution has some close pairs, whose roundings do cancel
_PARAMETERS = ("weight", "bias", "running_mean", "running_var")  # they scale or shift terms, and are often all equal


def multiplicity(call: Call, terms: float, accumulator: float, *, in_one_total: bool = False) -> float:
    """From 1, if a sum's terms are all distinct, up to `terms`.

    With `in_one_total`, they are added one by one, whatever the op's own kernel does.
    """
    rule, read = rule_for(call.op), dict(call.tensors(Access.READ, Access.UPDATE))
    step = 0.0 if rule.pairwise and not in_one_total else terms * accumulator
    if rule.summands:
        return _alike(rule.summands(call), terms, step, zeros=False)

    def alike(name: str) -> float:
        if name in rule.gathers:
            return _alike(read[name], terms, 0.0, zeros=True)
        return _alike(sparse.values_of(read[name]), terms, step, zeros=rule.centres)

    if rule.products and "grad_output" not in read:  # products are alike only where both factors are
        factors = [name for name in call.op.parameters if name in read and name != "bias"][-2:]
        return min(map(alike, factors), default=1.0)
    summed = [
        name
        for name, tensor in read.items()
        if name in rule.gathers or (is_inexact(tensor.dtype) and (tensor is call.first or name not in _PARAMETERS))
    ]
    return max(map(alike, summed), default=1.0)


def relative_error(claim: Claim) -> float:
    """The largest error, as a share of the largest value."""
    actual, expected = (side.to(torch.complex128 if side.is_complex() else torch.float64) for side in claim[:2])
    finite = expected.abs() < math.inf
    return float((actual - expected).abs().where(finite, 0).max() / expected.abs().where(finite, 0).max())


def note(claim: Claim) -> str:
    error = relative_error(claim)
    off = f"is off by {error:.2g} of its largest value" if error < math.inf else "should be 0, and is not quite"
    return (
        f"{off}. Many of its terms are alike, and a running total "
        "rounds those the same way each time, which explains that much. The kernel is not blamed"
    )


def _alike(tensor: torch.Tensor, terms: float, step: float, *, zeros: bool) -> float:
    """`step` is relative to the mean term. The summed dimensions are not known, so any of them count, or all."""
    sample, generator = _sample(tensor), torch.Generator().manual_seed(0)
    sizes = sample.abs()
    reach = step * sizes[sizes < math.inf].mean()

    def along(values: torch.Tensor, dim: int, among: float) -> float:
        if values.shape[dim] < 2 or not values.numel():
            return 1.0
        shuffled = values.index_select(dim, torch.randperm(values.shape[dim], generator=generator, device="cpu"))
        apart, counts = (shuffled - shuffled.roll(1, dim)).abs(), (shuffled != 0) | zeros
        equal, close = (float(((apart <= limit) & counts).double().mean()) for limit in (0, reach))
        return 1 + (among - 1) * (close if close > _CLOSE_SHARE else equal)

    by_dimension = math.prod(along(sample, dim, size) for dim, size in enumerate(tensor.shape))
    return min(terms, max(by_dimension, along(sample.flatten(), 0, min(terms, tensor.numel()))))


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    sample = tensor.detach()
    while sample.numel() > _MOST_SAMPLED:
        longest = max(range(sample.dim()), key=sample.size)
        sample = sample[(*[slice(None)] * longest, slice(None, None, 3))]
    return to_host(sample).to(widened(sample.dtype) if is_inexact(sample.dtype) else torch.float64)
