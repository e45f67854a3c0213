"""How far rounding can move each element of a call's results from the reference.

An element may be off by

    roundings * (unit * |expected| + sensitivity)  +  2 * sqrt(terms) * accumulator * (|expected| + sensitivity / unit)

plus the dtype's underflow threshold, where `sensitivity` is how far the reference moves when the inputs move by one
rounding. Sensitivity costs further runs of the reference, so it is estimated only while some element needs it.
At a step, the value on its other side is right too, unless the op only compares its inputs.
Where terms are alike, `sqrt(terms)` grows towards `terms`, and a result that needs this gets a note.
"""

import math
import weakref
from collections.abc import Iterator
from functools import cached_property

import torch

from dispatchdbg.model import traits
from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.events import Access
from dispatchdbg.ops import reference, repetition, sensitivity, slices, sparse
from dispatchdbg.ops.arithmetic import (
    NEED_NO_WIDENING,
    Terms,
    largest,
    same,
    weighted_sum,
    worst_exact_ratio,
    worst_ratio,
)
from dispatchdbg.ops.call import CPU, Call, Outputs
from dispatchdbg.ops.operator import leaves
from dispatchdbg.ops.precision import is_inexact, roundings, roundoff, widened
from dispatchdbg.ops.registry import (
    Claim,
    Claims,
    NoReference,
    Scale,
    claims_of,
    is_classified,
    is_elementwise,
    rule_for,
)
from dispatchdbg.ops.results import Results

_READ = (Access.READ, Access.UPDATE)
SHORT_SUM = 16  # up to here, 2 * sqrt(terms) already allows the worst case
MOST_DRIFT = 0.02  # a sum that is further off is reported, even if alike terms explain it


class Tolerance:
    """Owns the estimates of sensitivity and of alike terms, which improve on request.

    `call` and `outputs` are what the reference was given, and `claims` what it made of them.
    """

    def __init__(self, results: Results, call: Call, outputs: Outputs, claims: Claims) -> None:
        self._own, self._made, self._precision = results.own, results.made, results.precision
        self._call, self._outputs, self._claims, self._dtypes = call, outputs, claims, results.dtypes
        self._rule, self._elementwise = rule_for(self._own.op), is_elementwise(self._own.op)
        self.sensitivity: sensitivity.Sensitivity = {}
        self._repeats = 1.0  # how many terms of a sum are taken to be alike
        self._slow_scale: dict[str, torch.Tensor | float] = {}

    def estimate_without_noise(self) -> None:
        """Set the sensitivity from its closed form, if any, with no wait. A NaN or Inf input shows in the ratio."""
        call = self._rule.thinned(self._own) if self._rule.thinned else self._own
        if self._has_closed_form and self._rule.products and (norms := sensitivity.quick_norms(call)):
            reach = sensitivity.REACH * max(self.units.values())
            self.sensitivity = {name: norm.mul_(reach) for name, norm in norms.items()}
        elif self._has_closed_form:
            self.sensitivity = next(self._in_closed_form(), {})

    def refine(self) -> bool:
        """Improve the estimate. False once it is as good as it gets."""
        better = next(self._estimates, None)
        self.sensitivity = better or self.sensitivity
        return better is not None or self._measure_slow_scale()

    def _measure_slow_scale(self) -> bool:
        """Run the rule's `slow_scale`, once. False if there is nothing to add."""
        if self._slow_scale or not self._rule.slow_scale:
            return False
        self._slow_scale = self._by_output(self._rule.slow_scale(self._call))
        return True

    def allow_for_repeats(self, failing: list[str]) -> bool:
        """False if that changes nothing. Like sensitivity, it is measured only when needed."""
        inexact = [dtype for dtype in self._dtypes.values() if is_inexact(dtype)]
        if inexact and self.longest > SHORT_SUM and not self._rule.exact:
            # One constant channel does not show among hundreds, so the slices that fail are also measured alone.
            wrong = {name: self.ratio(name, self._claims[name]) > 1 for name in failing}
            calls = (self._made if self._rule.condense else self._own, *slices.around(self._own, wrong))
            accumulator = max(map(self._precision.accumulator, inexact))
            measured = (repetition.multiplicity(call, self.longest, accumulator) for call in calls)
            self._repeats = max(self._repeats, *measured)
        return self._repeats > 1

    def all_hold(self, claims: Claims) -> bool:
        return bool(claims) and all(
            claim.actual.shape == claim.expected.shape and self.worst(name, claim) <= 1
            for name, claim in claims.items()
        )

    def admits_result_of(self, call: Call) -> bool:
        """Whether the results of another call, run as a reference is, lie within this tolerance."""
        try:
            expected = reference.expected_outputs(call)
        except NoReference:
            return False

        def laid_out(name: str) -> torch.Tensor:
            """As the claim has it, which differs for a sparse result."""
            result = expected[name]
            return (
                reference.equality(call, self._outputs[name], result).expected if sparse.is_sparse(result) else result
            )

        claims = {
            name: claim._replace(actual=laid_out(name).to(claim.actual.dtype))
            for name, claim in self._claims.items()
            if name in expected
        }
        return self.all_hold(claims)

    def holds_at_worst(self) -> bool:
        """Whether the claims hold if every addition rounds one way. A ramp's terms, for one, approach that."""
        measured, self._repeats = self._repeats, self.longest
        possible, self._repeats = self.all_hold(self._claims), measured
        return possible

    def widest(self, name: str) -> torch.Tensor:
        """The error allowed in each element of an output, after refining, and on either side of a step."""
        for _ in range(2 * len(self.units) if self._elementwise else 4):
            self.refine()
        self._measure_slow_scale()
        self.allow_for_repeats([])
        claim, jumps = self._claims[name], sum(2 * self.sensitivity.get(key, 0.0) for key in sensitivity.steps(name))
        return (self.of(name, claim) + jumps).expand(claim.expected.shape)

    @property
    def sums_in_half(self) -> bool:
        narrow = any(is_inexact(dtype) and dtype.itemsize == 2 for dtype in self._dtypes.values())
        return narrow and self._terms >= 64 and self._own.op.family in traits.LONG_SUMS

    def drift(self, dtype: torch.dtype) -> float:
        """The relative error of a running total. At worst, every addition rounds the same way."""
        count = min(2 * math.sqrt(self.longest * self._repeats), self.longest / 2)
        return count * self._precision.accumulator(dtype)

    @cached_property
    def units(self) -> dict[str, float]:
        """One rounding of each argument. An op may convert its inputs to its output's type."""
        unit, scratch = self._precision.inner_unit, reference.scratch_names(self._own)
        coarsest = max((unit(dtype) for name, dtype in self._dtypes.items() if name not in scratch), default=0.0)
        given = {
            name: [unit(item.dtype) for _, item in leaves(name, value) if torch.is_tensor(item) and item.itemsize > 1]
            for name, value in self._own.arguments.items()
        }
        if self._elementwise:
            coarsest = coarsest or max((one for units in given.values() for one in units), default=0.0)
        # Only a pointwise kernel rounds a Python number to a half type.
        number = (
            coarsest if self._own.op.pointwise or self._own.op.base.startswith("_foreach") else min(coarsest, 2.0**-24)
        )
        if self._elementwise:
            return {name: coarsest if units else number for name, units in given.items()}
        return {name: max(*units, coarsest) if units else number for name, units in given.items()}

    @cached_property
    def _estimates(self) -> Iterator[sensitivity.Sensitivity]:
        """A suspended generator that held its owner would be a cycle, and keep gigabytes until Python collected."""
        return Tolerance._estimate(weakref.proxy(self))

    def _estimate(self) -> Iterator[sensitivity.Sensitivity]:
        if self._rule.exact or self._call is self._own:
            return
        if not (is_classified(self._own.op) or self.admits_result_of(self._call)):
            raise NoReference(Reason.RANDOM)  # its draws would pass for sensitivity
        given = (self._call, self._outputs, self._claims, self.units)
        is_dense = not any(map(reference.stores_little, self._outputs.values()))
        if is_known := self._has_closed_form and self._inputs_are_finite and is_dense:
            yield from self._in_closed_form()
        if not (is_known and (self._rule.products or self._rule.needs_no_noise)):
            yield from (sensitivity.elementwise if self._elementwise else sensitivity.by_noise)(*given)
        if self.longest > SHORT_SUM and self._own.op.family in traits.LONG_SUMS:
            yield sensitivity.combine(self.sensitivity, sensitivity.of_partial_sums(*given), torch.maximum)

    @property
    def _has_closed_form(self) -> bool:
        """Of its sensitivity."""
        return bool(self._rule.products or self._rule.norms) and not (claims_of(self._own) or self._call is self._own)

    def _in_closed_form(self) -> Iterator[sensitivity.Sensitivity]:
        estimate = sensitivity.of_products if self._rule.products else sensitivity.of_norms
        return estimate(self._call, self._claims, max(self.units.values()))

    @cached_property
    def _inputs_are_finite(self) -> bool:
        values = (sparse.values_of(tensor) for _, tensor in self._own.tensors(*_READ))
        wide = (one if one.itemsize > 1 else one.double() for one in values if is_inexact(one.dtype) and one.numel())
        return all(math.isfinite(largest(tensor)) for tensor in wide)

    @cached_property
    def _terms(self) -> float:
        if self._elementwise:
            return 0
        if (part := self._own.part) and part.terms:
            return part.terms
        if self._rule.terms:
            return self._rule.terms(self._own)
        fewest = min((tensor.numel() for tensor in self._outputs.values() if tensor.numel()), default=1)
        return max(
            (max((*tensor.shape, tensor.numel() / fewest)) for _, tensor in self._made.tensors(*_READ)), default=0
        )

    @cached_property
    def longest(self) -> float:
        return self._rule.longest(self._own) if self._rule.longest else self._terms

    def dtype_of(self, name: str) -> torch.dtype:
        """A property of several outputs is as precise as the coarsest."""
        return self._dtypes.get(name) or max(self._dtypes.values(), key=roundoff)

    @cached_property
    def _scales(self) -> list[dict[str, torch.Tensor | float]]:
        return [
            self._by_output(scale(self._call) if scale else 0.0) for scale in (self._rule.scale, self._rule.wide_scale)
        ]

    def _by_output(self, scale: Scale) -> dict[str, torch.Tensor | float]:
        if isinstance(scale, dict):
            return {name: _finite(scale.get(name)) for name in self._dtypes}
        return dict.fromkeys(self._dtypes, _finite(scale))

    def _across_steps(self, name: str, claim: Claim) -> torch.Tensor:
        """The expected values, each moved to the other side of a step where that is nearer to the actual one."""
        up, down = (self.sensitivity.get(key) for key in sensitivity.steps(name))
        if up is None or down is None:
            return claim.expected
        gap = claim.actual.double() - claim.expected.double()
        if not self._elementwise:  # several terms may each lie on a step, and one draw of noise moves half of them
            reach = 2 * torch.maximum(up, down)
            return claim.expected + gap.nan_to_num(0.0).clamp(-reach, reach)
        return claim.expected + torch.where(gap > up / 2, up, torch.where(gap < -down / 2, -down, 0.0))

    def _is_rounded(self, name: str, claim: Claim) -> bool:
        return not self._rule.exact and is_inexact(self.dtype_of(name)) and is_inexact(claim.actual.dtype)

    def of(self, name: str, claim: Claim) -> torch.Tensor:
        """The error allowed in each element."""
        if not self._is_rounded(name, claim):
            return claim.actual.new_zeros((), dtype=torch.float64) + (0.0 if claim.slack is None else claim.slack)
        size = claim.expected.to(widened(claim.expected.dtype)).abs().nan_to_num_(0.0, 0.0)
        if self._rule.normwise and size.numel() and size.dim():
            dims = (-2, -1, *(self._rule.mixed_dims(self._own) if self._rule.mixed_dims else ()))
            size = size.amax(sorted({dim % size.dim() for dim in dims}), keepdim=True)
        relative, terms = self._parts(name, claim)
        return weighted_sum([*terms, (size, relative)])

    def _parts(self, name: str, claim: Claim) -> tuple[float, Terms]:
        """The error allowed relative to an element's own size, and what is added to that."""
        dtype, response = self.dtype_of(name), self.sensitivity.get(name)
        scale, wide_scale = (scales[name] for scales in self._scales) if name in self._dtypes else (0.0, 0.0)
        unit, accumulator = self._precision.unit(dtype), self._precision.accumulator(dtype)
        summing = max(2 * math.sqrt(self._terms) * accumulator, min(self.drift(dtype), MOST_DRIFT))
        relative = roundings(unit) * unit + summing
        sizes = (_finite(claim.scale), scale, _finite(self._own.part.scale if self._own.part else None))
        terms: Terms = [(torch.finfo(dtype).tiny, 1.0), (claim.slack, 1.0)]
        terms += [(one, roundings(accumulator) * accumulator) for one in (wide_scale, self._slow_scale.get(name))]
        terms += [(one, relative) for one in sizes]
        if response is not None:
            coarsest = max(*self.units.values(), self._precision.inner_unit(dtype))
            terms.append((response, roundings(coarsest) + summing / coarsest))
        return relative, terms

    def worst(self, name: str, claim: Claim) -> float:
        worst = float(self.worst_if_finite(name, claim))
        return worst if worst < math.inf else float(self.ratio(name, claim).max())

    def worst_if_finite(self, name: str, claim: Claim) -> torch.Tensor:
        """The largest of `ratio`, in fewer passes. It is NaN or Inf where that takes a closer look."""
        actual, expected = claim.actual, claim.expected
        if not actual.numel():
            return torch.tensor(0.0, device=CPU)
        if not self._rule.exact and expected.dtype == torch.float64 and actual.dtype in NEED_NO_WIDENING:
            claim = claim._replace(expected=self._across_steps(name, claim))
            if self._is_rounded(name, claim) and not self._rule.normwise:
                return worst_ratio(actual, claim.expected, *self._parts(name, claim))
            return worst_ratio(actual, claim.expected, 0.0, [(self.of(name, claim), 1.0)])
        if self._rule.exact and is_inexact(actual.dtype) and is_inexact(expected.dtype) and name in self._dtypes:
            expected = expected.to(self._dtypes[name]).to(actual.dtype)  # a cast rounds, and is then exact
        if actual.dtype != expected.dtype:
            return torch.tensor(math.inf, device=CPU)
        return worst_exact_ratio(actual, expected)

    def ratio(self, name: str, claim: Claim) -> torch.Tensor:
        """Each element's error over its tolerance."""
        actual, expected, dtype = claim.actual, self._across_steps(name, claim), self.dtype_of(name)
        allowed = self.of(name, claim._replace(expected=expected))
        if not (is_inexact(actual.dtype) or is_inexact(claim.expected.dtype)):
            error = (actual.double() - expected.double()).abs().clamp_min(1)
            return torch.where((actual == expected) | (error <= allowed), 0.0, math.inf)
        wide = torch.complex128 if actual.is_complex() or expected.is_complex() else torch.float64
        actual, expected = actual.to(wide), (expected.to(dtype) if self._rule.exact else expected).to(wide)
        ratio = (actual - expected).abs().div_(allowed)
        if bool(ratio.max() < math.inf):
            return ratio
        ratio = ratio.nan_to_num_(math.inf, math.inf).masked_fill_(allowed == math.inf, 0)
        return ratio.masked_fill_(self._excused(name, actual, expected, allowed), 0)

    def _excused(self, name: str, actual: torch.Tensor, expected: torch.Tensor, allowed: torch.Tensor) -> torch.Tensor:
        """Elements that are right although their difference is not a number."""
        excused, dtype = same(actual, expected), self.dtype_of(name)
        if self._rule.exact or not is_inexact(dtype):
            return excused
        if (edge := self.sensitivity.get(sensitivity.on_edge(name))) is not None:
            excused |= (edge > 0) & ~(actual.isfinite() & expected.isfinite())
        overflows = ~(expected.abs() + allowed < torch.finfo(dtype).max)
        if self._own.op.pointwise and not actual.is_complex() and not self._own.op.base.endswith("_backward"):
            beyond = actual.isnan() if dtype.itemsize == 1 else actual.sign() == expected.sign()
            return excused | (overflows & ~actual.isfinite() & beyond & ~expected.isnan())
        if self._elementwise:
            return excused | (overflows & ~actual.isfinite())
        # Whether a sum of infinities is Inf or NaN, and how far it spreads, depends on the algorithm.
        reached = slices.reach(self._own, name, overflows & ((allowed < math.inf) | ~expected.isfinite()))
        return excused | (reached & ~actual.isfinite()) | (overflows & (not self._inputs_are_finite))


def _finite(scale: torch.Tensor | float | None) -> torch.Tensor | float:
    return scale.nan_to_num(0.0, 0.0) if isinstance(scale, torch.Tensor) else scale or 0.0
