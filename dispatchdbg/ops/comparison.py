"""Whether rounding can explain the result of a call that is small enough to hold in float64.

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
from dataclasses import dataclass
from functools import cached_property

import torch

from dispatchdbg.model import traits
from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.events import Access, Role
from dispatchdbg.ops import mismatch, reference, repetition, result_types, sensitivity, slices, sparse, stock
from dispatchdbg.ops.arguments import dtype_name
from dispatchdbg.ops.arithmetic import differ, largest, weighted_sum
from dispatchdbg.ops.call import CPU, Call, Outputs
from dispatchdbg.ops.mismatch import Mismatch, Positions
from dispatchdbg.ops.operator import leaves
from dispatchdbg.ops.precision import Precision, is_inexact, roundings, roundoff, widened
from dispatchdbg.ops.registry import Claim, Claims, NoReference, Scale, is_classified, is_elementwise, rule_for

_READ = (Access.READ, Access.UPDATE)
MARGIN = 2.0  # the tolerance is an estimate, so an error up to this many times as large is only a note
_GROSS = 0.01  # of the largest value. No rounding inside a float32 custom op explains so much
_ILL_CONDITIONED = 1000  # roundings of the largest element
_SHORT_SUM = 16  # up to here, 2 * sqrt(terms) already allows the worst case
_MOST_DRIFT = 0.02  # a sum that is further off is reported, even if alike terms explain it


@dataclass
class Judgement:
    unchecked: Reason | None = None  # why there is no answer
    divergence: float | None = None  # the worst error over its tolerance
    mismatch: Mismatch | None = None
    note: str | None = None  # follows the op's name
    sampled: bool = False

    def include(self, piece: "Judgement") -> None:
        """One more piece that is right."""
        self.divergence, self.note = max(self.divergence or 0.0, piece.divergence or 0.0), self.note or piece.note


class Comparison:
    """`own` is a snapshot of the call. `positions` say where the slices of an output lie in the whole.

    Where `own` only condenses a call, `made` is that call, for its dtypes and the length of its sums.
    `on_cpu` is about the op under test, and `device` is where `own` lies. Off the CPU, a mismatch is only a suspicion.
    """

    def __init__(
        self,
        own: Call,
        precision: Precision,
        on_cpu: bool,
        positions: dict[str, Positions] | None = None,
        made: Call | None = None,
        device: torch.device = CPU,
    ) -> None:
        self._made, self._device = made or own, device
        self._own, self._precision, self._on_cpu, self._positions = own, precision, on_cpu, positions or {}
        self._rule, self._elementwise = rule_for(own.op), is_elementwise(own.op)
        self._claims: Claims = {}
        self._sensitivity: sensitivity.Sensitivity = {}
        self._repeats = 1.0  # how many terms of a sum are taken to be alike
        self._decomposed: Comparison | None = None  # the one that found the result wrong, if another did

    def _receive(self, outputs: Outputs, several: bool) -> Outputs:
        """Widen the call and its outputs. Gives those in their own dtypes."""
        self._dtypes, self._several = {name: tensor.dtype for name, tensor in outputs.items()}, several
        native = {name: reference.moved(tensor, self._device) for name, tensor in outputs.items()}
        # On the op's own device, a wider type is what makes the reference take another path than the kernel under test.
        if self._rule.own_dtype or (self._rule.exact and not self._on_cpu and self._device == CPU):
            self._call, self._outputs = self._own, native
        else:
            self._call = reference.widen(self._own, native)
            self._outputs = {name: tensor.to(widened(tensor.dtype)) for name, tensor in native.items()}
        return native

    def first_look(self, outputs: Outputs, several: bool) -> list[torch.Tensor]:
        """Each claim's worst error over its tolerance, with no noise and no wait for the device. It can only clear."""
        self._receive(outputs, several)
        self._claims = reference.claims_for(self._call, self._outputs)
        if self._of_shape_or_dtype():
            return [torch.tensor(math.inf, device=CPU)]
        # An input that is not finite shows in the ratio.
        if self._has_closed_form and self._rule.products and (norms := sensitivity.quick_norms(self._own)):
            reach = sensitivity.REACH * max(self._units.values())
            self._sensitivity = {name: norm.mul_(reach) for name, norm in norms.items()}
        elif self._has_closed_form:
            self._sensitivity = next(self._in_closed_form(), {})
        return [self._worst_if_finite(name, claim) for name, claim in self._claims.items()]

    def judge(self, outputs: Outputs, several: bool) -> Judgement:
        native = self._receive(outputs, several)
        if self._device != CPU:  # the excuses below all need the CPU
            self._claims = reference.claims_for(self._call, self._outputs)
            return self._with_caveat(self._compare())
        if self._needs_another_path() and (judgement := self._by_decomposition()):
            return judgement
        try:
            self._claims = reference.claims_for(self._call, self._outputs)
        except NoReference as refusal:
            if self._call is self._own or self._on_cpu or not (claims := self._own_claims(native)):
                return Judgement(unchecked=refusal.reason)
            self._call, self._outputs, self._claims = self._own, native, claims
        judgement = self._compare()
        if judgement.mismatch and "wrong" in judgement.mismatch.evidence and (excuse := self._excuse(native)):
            return Judgement(divergence=1.0, note=excuse)
        if judgement.mismatch and not (is_classified(self._own.op) or self._rule.reference or self._is_corroborated()):
            difference = "; ".join(" ".join(line.split()) for line in judgement.mismatch.details[-2:])
            note = f"differs from its float64 result ({difference or judgement.mismatch.headline})"
            return Judgement(unchecked=Reason.UNCLASSIFIED, note=note)
        return self._with_caveat(judgement)

    def _with_caveat(self, judgement: Judgement) -> Judgement:
        judgement.note = judgement.note or self.caveat
        return judgement

    @property
    def caveat(self) -> str | None:
        return self._rule.caveat(self._own) if self._rule.caveat else None

    def _is_corroborated(self) -> bool:
        """Whether more than the general tolerance speaks against an op that has no rule."""
        if self._on_cpu and self._sides_with_the_reference(self._own):
            return True  # in its own dtype, on contiguous copies or through torch's own kernel, it is right
        if self._own.op.role != Role.OPAQUE:
            return False
        # The user imported this op to have it checked.
        gross = max(_GROSS, 32 * max(self._units.values(), default=0.0))
        alike = (claim for claim in self._claims.values() if claim.actual.shape == claim.expected.shape)
        is_gross = any(not repetition.relative_error(claim) <= gross for claim in alike if claim.actual.numel())
        return is_gross and not reference.uses_finfo(self._call)

    def _needs_another_path(self) -> bool:
        """Whether the CPU's float64 kernel is the very one under test."""
        if not self._on_cpu or self._rule.reference or self._rule.claims or self._rule.own_dtype:
            return False
        if stock.restores(self._own.op):
            return False
        dtypes = [*self._dtypes.values(), *(tensor.dtype for _, tensor in self._own.tensors())]
        return self._own.op.is_replaced or all(dtype == widened(dtype) for dtype in dtypes)

    def _by_decomposition(self) -> Judgement | None:
        """None to go on with the kernel. Decompositions are written for float32, so they are held to no more."""
        call = reference.decomposed(self._call)
        if call is None:
            return None
        other = Comparison(self._own, self._precision.at_most_float32(), True, self._positions, self._made)
        other._call, other._outputs, other._dtypes, other._several = call, self._outputs, self._dtypes, self._several
        try:
            other._claims = reference.claims_for(call, self._outputs)
        except NoReference:
            return None
        judgement = other._compare()
        if judgement.mismatch is None:
            return None
        # A decomposition can be the faulty one. Blame needs a kernel that is not torch's, or float32 to side with it.
        self._decomposed = other if self._own.op.is_replaced or other._float32_agrees() else None
        return judgement if self._decomposed else None

    def _float32_agrees(self) -> bool:
        narrow = {torch.float64: torch.float32, torch.complex128: torch.complex64}
        call = self._own.map(lambda _, tensor: tensor.to(narrow.get(tensor.dtype, tensor.dtype)))
        return self._sides_with_the_reference(call)

    def _sides_with_the_reference(self, call: Call) -> bool:
        try:
            expected = reference.expected_outputs(call)
        except NoReference:
            return False
        claims = {
            name: claim._replace(actual=expected[name].to(claim.actual.dtype))
            for name, claim in self._claims.items()
            if name in expected
        }
        return self._all_hold(claims)

    def _own_claims(self, native: Outputs) -> Claims | None:
        try:
            return reference.claims_for(self._own, native)
        except NoReference:
            return None

    def _cpu_agrees(self, native: Outputs) -> bool:
        """The float64 kernel can be the faulty one. Two kernels that both sum in half precision prove nothing."""
        if self._rule.claims or self._rule.reference or self._sums_in_half:
            return False
        return self._all_hold(self._own_claims(native) or {})

    def _excuse(self, native: Outputs) -> str | None:
        """For values that differ from float64's, but not from those of torch's CPU kernel in the op's own dtype."""
        if self._call is self._own:
            return None
        if not self._on_cpu:
            agrees = self._cpu_agrees(native)
            return "differs from float64, but the CPU gives the same result in its dtype" if agrees else None
        if self._longest <= _SHORT_SUM or self._own.op.is_replaced:
            return None
        # That kernel is the one under test, so it is held to the worst case. A ramp's terms, for one, approach it.
        measured, self._repeats = self._repeats, self._longest
        possible, self._repeats = self._all_hold(self._claims), measured
        if possible and self._cpu_agrees(native):
            return "is off by no more than its sums can be if every addition rounds one way. The kernel is not blamed"
        return None

    def _all_hold(self, claims: Claims) -> bool:
        return bool(claims) and all(
            claim.actual.shape == claim.expected.shape and self._worst(name, claim) <= 1
            for name, claim in claims.items()
        )

    @property
    def _sums_in_half(self) -> bool:
        narrow = any(is_inexact(dtype) and dtype.itemsize == 2 for dtype in self._dtypes.values())
        return narrow and self._terms >= 64 and self._own.op.family in traits.LONG_SUMS

    def _of_shape_or_dtype(self) -> Mismatch | None:
        for name, (actual, expected, *_) in self._claims.items():
            if actual.shape != expected.shape:
                return mismatch.of_shape(self._label(name), actual, expected)
            if right := self._right_dtype(name, expected):
                return mismatch.of_dtype(self._label(name), self._dtypes[name], right)
        return None

    def _compare(self) -> Judgement:
        if malformed := self._of_shape_or_dtype():
            return Judgement(divergence=math.inf, mismatch=malformed)
        worst = {name: self._worst(name, claim) for name, claim in self._claims.items()}
        while (failing := [name for name, ratio in worst.items() if ratio > 1]) and self._refine():
            worst |= {name: self._worst(name, self._claims[name]) for name in failing}
        if not failing:
            return Judgement(divergence=max(worst.values(), default=0.0), note=self._conditioning())
        drifted, beyond_margin = failing[0], [name for name in failing if worst[name] > MARGIN]
        if self._allow_for_repeats(failing):  # that is close to a worst case, so it needs no margin
            worst |= {name: self._worst(name, self._claims[name]) for name in failing}
            if not (failing := [name for name in failing if worst[name] > 1]):
                return Judgement(divergence=max(worst.values()), note=repetition.note(self._claims[drifted]))
        if not (blamed := [name for name in failing if name in beyond_margin]):
            times = max(worst.values())
            note = f"is off by {times:.2g} times its tolerance, which is an estimate, so the kernel is not blamed"
            return Judgement(divergence=times, note=note)
        name = blamed[0]
        claim = self._claims[name]
        ratio = self._ratio(name, claim)
        found = mismatch.of_values(
            self._label(name), *claim[:2], self._tolerance(name, claim), ratio, self._positions.get(name)
        )
        if self._sums_in_half:
            found.notes += self._signs_of_a_narrow_sum(name, claim, ratio > 1)
        elif (drift := self._drift(self._dtype_of(name))) > _MOST_DRIFT and drift > repetition.relative_error(claim):
            found.notes.append("many of its terms are alike, and a running total of so many can drift this far")
        return Judgement(divergence=max(worst.values()), mismatch=found)

    def _signs_of_a_narrow_sum(self, name: str, claim: Claim, wrong: torch.Tensor) -> list[str]:
        """The output itself may be wider than the sum, as a float32 weight's gradient is under autocast."""
        dtype = max((dtype for dtype in self._dtypes.values() if is_inexact(dtype)), key=roundoff)
        how = f"accumulated in {dtype_name(dtype)} and not in float32"
        # Where indices choose the sums, only a few may be long enough to stall, as a padding token's is.
        few_are_long = self._rule.longest is not None and self._longest * roundoff(dtype) >= 1
        if (few_are_long or wrong.double().mean() > 0.25) and _has_stalled(claim, wrong):
            return [f"the results fall short, as long sums do that are {how}"]
        rounding = roundoff(dtype) * claim.expected.abs() + self._sensitivity.get(name, 0.0)
        fits = (claim.actual - claim.expected).abs() <= 2 * math.sqrt(self._longest) * rounding
        return [f"an error of this size would follow if the sum were {how}"] if bool(fits[wrong].all()) else []

    def _right_dtype(self, name: str, expected: torch.Tensor) -> str | None:
        dtype = self._dtypes.get(name)
        if dtype is None or not name[0].isdigit() or self._call.draws or self._precision.autocast:
            return None
        by_kernel = not (self._rule.claims or self._rule.reference or self._call.through)
        right = result_types.by_reference(dtype, expected.dtype) if by_kernel else None
        return right or result_types.by_arguments(dtype, self._made)

    def _conditioning(self) -> str | None:
        """A large error that the inputs explain."""
        for name, (actual, expected, *_) in self._claims.items():
            unit = max(*self._units.values(), 0.0) if name in self._sensitivity and not self._elementwise else 0.0
            if (
                unit
                and is_inexact(expected.dtype)
                and expected.numel() > 1
                and (self._own.op.family in traits.LINEAR_ALGEBRA or self._rule.normwise)
            ):
                error = float((actual - expected).abs().max() / expected.abs().max())
                if error > _ILL_CONDITIONED * unit:
                    return (
                        f"is off by {error:.2g} of its largest value because its input is ill-conditioned: "
                        "one rounding of the input moves the result as much. The kernel is not at fault"
                    )
        return None

    def _label(self, name: str) -> str:
        whole = self._positions.get(name)
        return mismatch.output_label(whole.name if whole and whole.name else name, self._several)

    def _refine(self) -> bool:
        """Improve the estimate of sensitivity. False once it is as good as it gets."""
        better = next(self._estimates, None)
        self._sensitivity = better or self._sensitivity
        return better is not None

    def _allow_for_repeats(self, failing: list[str]) -> bool:
        """False if that changes nothing. Like sensitivity, it is measured only when needed."""
        inexact = [dtype for dtype in self._dtypes.values() if is_inexact(dtype)]
        if inexact and self._longest > _SHORT_SUM and not self._rule.exact:
            # One constant channel does not show among hundreds, so the slices that fail are also measured alone.
            wrong = {name: self._ratio(name, self._claims[name]) > 1 for name in failing}
            calls = (self._made if self._rule.condense else self._own, *slices.around(self._own, wrong))
            accumulator = max(map(self._precision.accumulator, inexact))
            measured = (repetition.multiplicity(call, self._longest, accumulator) for call in calls)
            self._repeats = max(self._repeats, *measured)
        return self._repeats > 1

    def _drift(self, dtype: torch.dtype) -> float:
        """The relative error of a running total. At worst, every addition rounds the same way."""
        count = min(2 * math.sqrt(self._longest * self._repeats), self._longest / 2)
        return count * self._precision.accumulator(dtype)

    @cached_property
    def _units(self) -> dict[str, float]:
        """One rounding of each argument. An op may convert its inputs to its output's type."""
        unit, scratch = self._precision.unit, reference.scratch_names(self._own)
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
        return Comparison._estimate(weakref.proxy(self))

    def _estimate(self) -> Iterator[sensitivity.Sensitivity]:
        if self._rule.exact or self._call is self._own:
            return
        if not (is_classified(self._own.op) or self._sides_with_the_reference(self._call)):
            raise NoReference(Reason.RANDOM)  # its draws would pass for sensitivity
        given = (self._call, self._outputs, self._claims, self._units)
        if is_known := self._has_closed_form and self._inputs_are_finite:
            yield from self._in_closed_form()
        if not (is_known and self._rule.products):
            yield from (sensitivity.elementwise if self._elementwise else sensitivity.by_noise)(*given)
        if self._longest > _SHORT_SUM and self._own.op.family in traits.LONG_SUMS:
            yield sensitivity.combine(self._sensitivity, sensitivity.of_partial_sums(*given), torch.maximum)

    @property
    def _has_closed_form(self) -> bool:
        """Of its sensitivity."""
        return bool(self._rule.products or self._rule.norms) and not (self._rule.claims or self._call is self._own)

    def _in_closed_form(self) -> Iterator[sensitivity.Sensitivity]:
        estimate = sensitivity.of_products if self._rule.products else sensitivity.of_norms
        return estimate(self._call, self._claims, max(self._units.values()))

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
    def _longest(self) -> float:
        return self._rule.longest(self._own) if self._rule.longest else self._terms

    def _dtype_of(self, name: str) -> torch.dtype:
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
        up, down = (self._sensitivity.get(key) for key in sensitivity.steps(name))
        if up is None or down is None:
            return claim.expected
        gap = claim.actual.double() - claim.expected.double()
        if not self._elementwise:  # several terms may each lie on a step, and one draw of noise moves half of them
            reach = 2 * torch.maximum(up, down)
            return claim.expected + gap.nan_to_num(0.0).clamp(-reach, reach)
        return claim.expected + torch.where(gap > up / 2, up, torch.where(gap < -down / 2, -down, 0.0))

    def _tolerance(self, name: str, claim: Claim, *, is_finite: bool = False) -> torch.Tensor:
        """Each pass over a large tensor counts. With `is_finite`, it holds only if the expected values are."""
        dtype, response = self._dtype_of(name), self._sensitivity.get(name)
        if self._rule.exact or not (is_inexact(dtype) and is_inexact(claim.actual.dtype)):
            return claim.actual.new_zeros((), dtype=torch.float64) + (0.0 if claim.slack is None else claim.slack)
        size = claim.expected.to(widened(claim.expected.dtype)).abs()
        size = size if is_finite else size.nan_to_num_(0.0, 0.0)
        if self._rule.normwise and size.numel() and size.dim():
            size = size.amax(tuple(range(-min(size.dim(), 2), 0)), keepdim=True)
        scale, wide_scale = (scales[name] for scales in self._scales) if name in self._dtypes else (0.0, 0.0)
        unit, accumulator = self._precision.unit(dtype), self._precision.accumulator(dtype)
        summing = max(2 * math.sqrt(self._terms) * accumulator, min(self._drift(dtype), _MOST_DRIFT))
        sizes = (_finite(claim.scale), scale, _finite(self._own.part.scale if self._own.part else None), size)
        terms = [(torch.finfo(dtype).tiny, 1.0), (claim.slack, 1.0), (wide_scale, roundings(accumulator) * accumulator)]
        terms += [(one, roundings(unit) * unit + summing) for one in sizes]
        if response is not None:
            coarsest = max(*self._units.values(), unit)
            terms.append((response, roundings(coarsest) + summing / coarsest))
        return weighted_sum(terms)

    def _worst(self, name: str, claim: Claim) -> float:
        worst = float(self._worst_if_finite(name, claim))
        return worst if worst < math.inf else float(self._ratio(name, claim).max())

    def _worst_if_finite(self, name: str, claim: Claim) -> torch.Tensor:
        """The largest of `_ratio`, in fewer passes. It is NaN or Inf where that takes a closer look."""
        actual, expected = claim.actual, claim.expected
        if not actual.numel():
            return torch.tensor(0.0, device=CPU)
        if not self._rule.exact and actual.dtype == expected.dtype == torch.float64:
            claim = claim._replace(expected=self._across_steps(name, claim))
            return largest((actual - claim.expected).div_(self._tolerance(name, claim, is_finite=True)))
        if self._rule.exact and is_inexact(actual.dtype) and is_inexact(expected.dtype) and name in self._dtypes:
            expected = expected.to(self._dtypes[name]).to(expected.dtype)  # a cast rounds, and is then exact
        if actual.dtype != expected.dtype:
            return torch.tensor(math.inf, device=CPU)
        return torch.where(differ(actual, expected), math.inf, 0.0)

    def _ratio(self, name: str, claim: Claim) -> torch.Tensor:
        """Each element's error over its tolerance."""
        actual, expected, dtype = claim.actual, self._across_steps(name, claim), self._dtype_of(name)
        allowed = self._tolerance(name, claim._replace(expected=expected))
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
        excused, dtype = (actual == expected) | (actual.isnan() & expected.isnan()), self._dtype_of(name)
        if self._rule.exact or not is_inexact(dtype):
            return excused
        if (edge := self._sensitivity.get(sensitivity.on_edge(name))) is not None:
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

    def covers(self, name: str) -> bool:
        return name in self._claims or (self._rule.claims is not None and bool(self._claims))

    def expectation(self, name: str) -> tuple[torch.Tensor, torch.Tensor] | None:
        if self._decomposed:
            return self._decomposed.expectation(name)
        claim = self._claims.get(name)
        if claim is None or name not in self._dtypes or self._call.draws:
            return None
        for _ in range(2 * len(self._units) if self._elementwise else 4):
            self._refine()
        self._allow_for_repeats([])
        jumps = sum(2 * self._sensitivity.get(key, 0.0) for key in sensitivity.steps(name))
        return claim.expected, (self._tolerance(name, claim) + jumps).expand(claim.expected.shape)


def _has_stalled(claim: Claim, wrong: torch.Tensor) -> bool:
    """A narrow total errs both ways at first, and then stops growing: most of the error is a shortfall."""
    actual, expected = claim.actual[wrong], claim.expected[wrong]
    shortfall = ((expected.abs() - actual.abs()).clamp_min(0) * (actual != 0)).sum()
    return bool(shortfall > 0.9 * (actual - expected).abs().sum())


def _finite(scale: torch.Tensor | float | None) -> torch.Tensor | float:
    return scale.nan_to_num(0.0, 0.0) if isinstance(scale, torch.Tensor) else scale or 0.0
