"""Ops that place values in bins or pick the largest difference, where one rounding moves a whole term."""

import math

import torch

from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.reference import direct_claims, named
from dispatchdbg.ops.registry import Claims, provides

aten = torch.ops.aten


@provides("origin", "histc histogram _histogramdd_from_bin_cts", coordinates=("self",))
def _lowest_edge(call: Call) -> float:
    """A value's bin comes from its distance to the first edge. With no range given, that is the least value."""
    given = call.get("range") or [call.get("min", 0), call.get("max", 0)]
    if given[0] != given[1] or not call.first.numel():
        return float(max(map(abs, given[::2])))
    return float(call.first.nan_to_num(0.0, 0.0, 0.0).min().abs())


@provides("reference", "histc")
def _count_integers(call: Call) -> Outputs:
    """Only a GPU takes integers, as it does to count each expert's tokens. It finds their bins with no rounding."""
    values, bins = call.first, call["bins"]
    if values.is_floating_point():
        return call.run_on_copies()
    low, high = int(call["min"]), int(call["max"])
    if low == high and values.numel():
        low, high = int(values.min()), int(values.max())
    low, high = (low - 1, high + 1) if low == high else (low, high)
    wide = values.long()
    inside = wide[(wide >= low) & (wide <= high)]
    chosen = ((inside - low) * bins // (high - low)).clamp_max(bins - 1)
    return named(call, chosen.bincount(minlength=bins).to(values.dtype))


@provides("claims", "histogram _histogramdd_from_bin_cts")
def _density(call: Call, outputs: Outputs) -> Claims:
    """A density divides by the width of a bin, which is a difference of rounded edges."""
    claims, (counts, *others) = direct_claims(call, outputs), call.result_names()
    if not call["density"]:
        return claims
    sides = [claims[name].expected for name in others] or aten._histogramdd_bin_edges(
        call.first, call["bins"], range=call["range"]
    )
    cancelled = sum(edges.abs().max() / edges.diff().min() for edges in sides)
    return claims | {counts: claims[counts]._replace(scale=claims[counts].expected.abs() * cancelled)}


@provides("reference", "_cdist_backward _pdist_backward")
def _largest_difference(call: Call) -> Outputs:
    """The maximum norm finds its coordinate by equality with the saved distance, so that must be as wide as they."""
    if call["p"] != math.inf:
        return call.run_on_copies()
    if "pdist" in call.arguments:
        return call.with_arguments(pdist=torch.pdist(call["self"], math.inf)).run_on_copies()
    return call.with_arguments(cdist=torch.cdist(call["x1"], call["x2"], math.inf)).run_on_copies()
