"""Whether rounding can explain how a call's results differ from one reference, and what to say if it cannot."""

import math
from dataclasses import dataclass

import torch

from dispatchdbg.model import traits
from dispatchdbg.model.coverage import Reason
from dispatchdbg.ops import mismatch, reference, repetition, result_types, sparse
from dispatchdbg.ops.arguments import dtype_name
from dispatchdbg.ops.call import CPU, Call, Outputs
from dispatchdbg.ops.mismatch import Mismatch, Positions
from dispatchdbg.ops.precision import is_inexact, roundoff
from dispatchdbg.ops.registry import Claim, Claims, is_elementwise, rule_for
from dispatchdbg.ops.results import Results
from dispatchdbg.ops.tolerance import MOST_DRIFT, Tolerance

MARGIN = 2.0  # the tolerance is an estimate, so an error up to this many times as large is only a note
_ILL_CONDITIONED = 1000  # roundings of the largest element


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
    """Owns the claims that the reference makes for `call` and `outputs`, and their tolerance.

    Raises NoReference if it can make none. A mismatch is only a suspicion until `second_opinions` has upheld it.
    """

    def __init__(self, results: Results, call: Call, outputs: Outputs, claims: Claims | None = None) -> None:
        self.results, self.call = results, call
        self.claims = reference.claims_for(call, outputs) if claims is None else claims
        self.tolerance = Tolerance(results, call, outputs, self.claims)
        self._own, self._dtypes, self._rule = results.own, results.dtypes, rule_for(results.own.op)

    def first_look(self) -> list[torch.Tensor]:
        """Each claim's worst error over its tolerance, with no noise and no wait for the device. It can only clear."""
        if self._of_shape_or_dtype():
            return [torch.tensor(math.inf, device=CPU)]
        self.tolerance.estimate_without_noise()
        return [self.tolerance.worst_if_finite(name, claim) for name, claim in self.claims.items()]

    def judge(self) -> Judgement:
        judgement = self._compare()
        judgement.note = judgement.note or self.caveat
        return judgement

    @property
    def caveat(self) -> str | None:
        return self._rule.caveat(self._own) if self._rule.caveat else None

    def _of_shape_or_dtype(self) -> Mismatch | None:
        for name, (actual, expected, *_) in self.claims.items():
            if actual.shape != expected.shape:
                return mismatch.of_shape(self._label(name), actual, expected)
            if right := self._right_dtype(name, expected):
                return mismatch.of_dtype(self._label(name), self._dtypes[name], right)
        return None

    def _compare(self) -> Judgement:
        if malformed := self._of_shape_or_dtype():
            return Judgement(divergence=math.inf, mismatch=malformed)
        worst = {name: self.tolerance.worst(name, claim) for name, claim in self.claims.items()}
        while (failing := [name for name, ratio in worst.items() if ratio > 1]) and self.tolerance.refine():
            worst |= {name: self.tolerance.worst(name, self.claims[name]) for name in failing}
        if not failing:
            return Judgement(divergence=max(worst.values(), default=0.0), note=self._conditioning())
        drifted, beyond_margin = failing[0], [name for name in failing if worst[name] > MARGIN]
        if self.tolerance.allow_for_repeats(failing):  # that is close to a worst case, so it needs no margin
            worst |= {name: self.tolerance.worst(name, self.claims[name]) for name in failing}
            if not (failing := [name for name in failing if worst[name] > 1]):
                return Judgement(divergence=max(worst.values()), note=repetition.note(self.claims[drifted]))
        if not (blamed := [name for name in failing if name in beyond_margin]):
            times = max(worst.values())
            note = f"is off by {times:.2g} times its tolerance, which is an estimate, so the kernel is not blamed"
            return Judgement(divergence=times, note=note)
        name = blamed[0]
        claim = self.claims[name]
        ratio = self.tolerance.ratio(name, claim)
        allowed = self.tolerance.of(name, claim)
        found = mismatch.of_values(self._label(name), *claim[:2], allowed, ratio, self._positions(name))
        drift = self.tolerance.drift(self.tolerance.dtype_of(name))
        if self.tolerance.sums_in_half:
            found.notes += self._signs_of_a_narrow_sum(name, claim, ratio > 1)
        elif drift > MOST_DRIFT and drift > repetition.relative_error(claim) and not self._spares_most(ratio > 1):
            found.notes.append("many of its terms are alike, and a running total of so many can drift this far")
        return Judgement(divergence=max(worst.values()), mismatch=found)

    def _positions(self, name: str) -> Positions | None:
        """A claim about some property of each element lies where the output of its shape does."""
        positions, shape = self.results.positions, self.claims[name].actual.shape
        alike = (own for own, output in self.results.outputs.items() if output.shape == shape)
        return positions.get(name) or positions.get(next(alike, name))

    def _spares_most(self, wrong: torch.Tensor) -> bool:
        """Of a range whose elements share their totals. A total that had drifted would move them all."""
        return bool(self._own.part and self._own.part.claims) and float(wrong.double().mean()) < 0.25

    def _signs_of_a_narrow_sum(self, name: str, claim: Claim, wrong: torch.Tensor) -> list[str]:
        """The output itself may be wider than the sum, as a float32 weight's gradient is under autocast."""
        dtype = max((dtype for dtype in self._dtypes.values() if is_inexact(dtype)), key=roundoff)
        how = f"accumulated in {dtype_name(dtype)} and not in float32"
        # Where indices choose the sums, only a few may be long enough to stall, as a padding token's is.
        few_are_long = self._rule.longest is not None and self.tolerance.longest * roundoff(dtype) >= 1
        if (few_are_long or wrong.double().mean() > 0.25) and _has_stalled(claim, wrong):
            return [f"the results fall short, as long sums do that are {how}"]
        rounding = roundoff(dtype) * claim.expected.abs() + self.tolerance.sensitivity.get(name, 0.0)
        fits = (claim.actual - claim.expected).abs() <= 2 * math.sqrt(self.tolerance.longest) * rounding
        return [f"an error of this size would follow if the sum were {how}"] if bool(fits[wrong].all()) else []

    def _right_dtype(self, name: str, expected: torch.Tensor) -> str | None:
        dtype = self._dtypes.get(name)
        if dtype is None or not name[0].isdigit() or self.call.draws or self.results.precision.autocast:
            return None
        by_kernel = not (self._rule.claims or self._rule.reference or self.call.through)
        right = result_types.by_reference(dtype, expected.dtype) if by_kernel else None
        return right or result_types.by_arguments(dtype, self.results.made)

    def _conditioning(self) -> str | None:
        """A large error that the inputs explain."""
        if is_elementwise(self._own.op) or not (self._own.op.family in traits.LINEAR_ALGEBRA or self._rule.normwise):
            return None
        unit = max(self.tolerance.units.values(), default=0.0)
        for name, (actual, expected, *_) in self.claims.items():
            if unit and name in self.tolerance.sensitivity and is_inexact(expected.dtype) and expected.numel() > 1:
                error = float((actual - expected).abs().max() / expected.abs().max())
                if error > _ILL_CONDITIONED * unit:
                    return (
                        f"is off by {error:.2g} of its largest value because its input is ill-conditioned: "
                        "one rounding of the input moves the result as much. The kernel is not at fault"
                    )
        return None

    def _label(self, name: str) -> str:
        whole = self.results.positions.get(name)
        label = mismatch.output_label(whole.name if whole and whole.name else name, self.results.has_several_outputs)
        return f"{label}.values()" if self._stays_sparse(name) else label

    def _stays_sparse(self, name: str) -> bool:
        """Its claim is then about its stored values, and has their shape."""
        output = self.results.outputs.get(name)
        return output is not None and sparse.is_sparse(output) and self.claims[name].actual.shape != output.shape

    def covers(self, name: str) -> bool:
        return name in self.claims or (self._rule.claims is not None and bool(self.claims))

    def expectation(self, name: str) -> tuple[torch.Tensor, torch.Tensor] | None:
        if name not in self.claims or name not in self._dtypes or self.call.draws or self._stays_sparse(name):
            return None
        return self.claims[name].expected, self.tolerance.widest(name)


def _has_stalled(claim: Claim, wrong: torch.Tensor) -> bool:
    """A narrow total errs both ways at first, and then stops growing: most of the error is a shortfall."""
    actual, expected = claim.actual[wrong], claim.expected[wrong]
    shortfall = ((expected.abs() - actual.abs()).clamp_min(0) * (actual != 0)).sum()
    return bool(shortfall > 0.9 * (actual - expected).abs().sum())
