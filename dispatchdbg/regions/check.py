"""Whether rounding can explain what a compiled region gave.

An output is right if each element, and the tensor as a whole, is about as near to the float64 result as runs that
round every op several times too coarsely. Such runs cost time, so more are made only while some output needs them.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property

import torch

from dispatchdbg.model.graph import input_name, position_in
from dispatchdbg.model.overlap import View, share_bytes
from dispatchdbg.ops import mismatch, stock
from dispatchdbg.ops.arguments import dtype_name
from dispatchdbg.ops.call import Outputs
from dispatchdbg.ops.chunks import blocks
from dispatchdbg.ops.mismatch import Mismatch
from dispatchdbg.ops.precision import Precision, is_inexact, roundings
from dispatchdbg.regions.call import RegionCall
from dispatchdbg.regions.draws import DrawLog
from dispatchdbg.regions.eager import EagerRun, OpFailed, Place
from dispatchdbg.regions.float64 import Float64Run
from dispatchdbg.regions.single_ops import JudgedOp, first_faulty_op

MOST_RUNS = 24
_REACH = 2  # an element may be this many times as far off as in any of those runs


@dataclass
class Judgement:
    divergence: float = 0.0  # the worst error over its tolerance
    mismatch: Mismatch | None = None
    wrong: list[str] = field(default_factory=list)  # the names of outputs
    kernel: Place | None = None  # an op that is just as wrong without the compiler


@dataclass
class _Spread:
    """How far rounding moves one output. Infinite where anything is right."""

    expected: torch.Tensor
    dtype: torch.dtype
    elements: torch.Tensor
    norm: float = 0.0

    def widen(self, other: torch.Tensor, times: float = 1.0) -> None:
        if other.shape != self.expected.shape:  # its size depends on a comparison that rounding flips
            self.elements = torch.full_like(self.elements, math.inf)
            return
        norm = 0.0
        for expected, moved, elements in blocks(self.expected, other, self.elements):
            distance = _distance(moved, expected) * times
            torch.maximum(elements, distance, out=elements)
            norm = math.hypot(norm, _norm(distance))
        self.norm = max(self.norm, norm)

    def widen_everywhere(self, other: torch.Tensor) -> None:
        """Any element may move as far as the furthest of `other`. Their norm keeps its limit."""
        distances = (_distance(moved, expected) for expected, moved in blocks(self.expected, other))
        self.elements.clamp_min_(max(float(distance.nan_to_num(0.0, 0.0).max()) for distance in distances))

    @cached_property
    def _least(self) -> torch.Tensor:
        """The last roundings, and what float32 formulas lose beside a typical element."""
        if not is_inexact(self.dtype):
            return torch.zeros_like(self.elements)
        unit, size = Precision().unit(self.dtype), self.expected.abs().nan_to_num(0.0, 0.0)
        inner = min(unit, Precision().unit(torch.float32))
        typical = size.flatten()[:: 1 + size.numel() // 4096].median() if size.numel() else 0.0
        return roundings(unit) * unit * size + (roundings(inner) * inner * typical + torch.finfo(self.dtype).tiny)

    @property
    def allowed(self) -> torch.Tensor:
        """An element that happened to stay still in every run may move as others do on average."""
        total = sum(part.nan_to_num(0.0, 0.0).sum() for (part,) in blocks(self.elements))
        return self.elements.clamp_min(total / max(self.elements.numel(), 1)).mul_(_REACH).add_(self._least)

    @cached_property
    def _least_norm(self) -> float:
        return math.hypot(*(_norm(part) for (part,) in blocks(self._least)))

    @property
    def allowed_norm(self) -> float:
        return self.norm + self._least_norm / 2

    def ratios(self, actual: torch.Tensor) -> tuple[torch.Tensor, float]:
        """Each element's error over its tolerance, and the same for their norm."""
        norm = 0.0
        for expected, ours, allowed in blocks(self.expected, actual, ratios := self.allowed):
            error = _distance(ours, expected).masked_fill_(allowed == math.inf, 0)
            norm = math.hypot(norm, _norm(error))
            torch.div(error, allowed, out=allowed).masked_fill_(error == 0, 0)
        return ratios, norm / self.allowed_norm if norm else 0.0


def _distance(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Integers are equal or not. Whether a sum that is not finite is Inf or NaN depends on its order."""
    actual = actual.to(expected.device, expected.dtype)
    if not is_inexact(expected.dtype):
        return torch.where(actual == expected, 0.0, math.inf).double()
    alike = (actual == expected) | (actual.isnan() & ~expected.isfinite()) | (expected.isnan() & ~actual.isfinite())
    return (actual - expected).abs().nan_to_num(math.inf, math.inf).masked_fill(alike, 0)


def _norm(values: torch.Tensor) -> float:
    """Of the finite elements."""
    finite = values.nan_to_num(0.0, 0.0)
    largest = float(finite.max()) if finite.numel() else 0.0
    return largest * float((finite / largest).norm()) if largest else 0.0


class RegionCheck:
    """The definition of one call, given what its compiled code drew. Raises OpFailed or UnmatchedDraws."""

    def __init__(self, call: RegionCall, log: DrawLog | None) -> None:
        self._call, self._log = call, log
        self._eager = EagerRun(call, log)
        self.eager = self._eager.evaluate()
        self._runs = 0

    def label(self, name: str) -> str:
        """An output, as a report names it."""
        if self._call.tangents is not None:
            return f"the gradient of {input_name(position_in(name))}"
        return (
            name
            if not name[0].isdigit()
            else f"output {position_in(name)}"
            if len(self._call.graph.outputs) > 1
            else "output"
        )

    @cached_property
    def _spreads(self) -> dict[str, _Spread]:
        with stock.in_use():
            exact = Float64Run(self._eager, self._log).results()
        return {
            name: _Spread(tensor, self.eager[name].dtype, torch.zeros_like(tensor, dtype=torch.float64))
            for name, tensor in exact.items()
            if name in self.eager and self._may_change(name)
        }

    def _may_change(self, name: str) -> bool:
        """The capture misses a write through an op that returns its input in eager mode alone, as idle dropout does."""
        if name[0].isdigit() or self.eager[name].untyped_storage() in self._eager.written:
            return True
        return any(
            self._call.inputs[at].untyped_storage() == self._call.inputs[position_in(name)].untyped_storage()
            for at in self._call.graph.mutated
        )

    def refine(self) -> bool:
        """Measure once more how far rounding moves the outputs. False once that is as good as it gets."""
        if self._runs == MOST_RUNS:
            return False
        self._runs += 1
        try:
            with stock.in_use():
                moved = Float64Run(self._eager, self._log, self._runs).results()
        except OpFailed:  # such coarse rounding took an index out of its range, say
            return True
        for name, spread in self._spreads.items():
            spread.widen(moved[name])
        return True

    def expectation(self, name: str) -> tuple[torch.Tensor, torch.Tensor, float] | None:
        """What an output should be, how far each element may be from that, and how far all together."""
        spread = self._spreads.get(name)
        return (spread.expected, spread.allowed, spread.allowed_norm) if spread else None

    def allow_for_eager(self) -> JudgedOp | None:
        """Accept what is no further from float64 than the program's own ops are, unless one of those is wrong."""
        worst = {name: self._worst(name, self.eager[name]) for name in self._spreads}
        if any(ratio > 0.5 for ratio in worst.values()) and (found := first_faulty_op(self._call, self._log)):
            return found
        for name, spread in self._spreads.items():
            if worst[name] > 1:  # the runs missed elements that rounding can move, such as a maximum's near ties
                spread.widen_everywhere(self.eager[name])
            spread.widen(self.eager[name], 2)
        return None

    def _worst(self, name: str, actual: torch.Tensor) -> float:
        if actual.shape != self._spreads[name].expected.shape:  # it is eager's, so a size depends on rounding
            return 0.0
        elements, whole = self._spreads[name].ratios(actual)
        return max(float(elements.max()), whole) if elements.numel() else 0.0

    def judge(self, actual: Outputs) -> Judgement:
        if found := self._of_another_kind(actual):
            return Judgement(math.inf, found[1], [found[0]])
        worst = {name: self._worst(name, actual[name]) for name in self._spreads}
        while (failing := [name for name in worst if worst[name] > 1]) and self.refine():
            worst |= {name: self._worst(name, actual[name]) for name in failing}
        if failing and (kernel := self.allow_for_eager()):
            return Judgement(max(worst.values()), kernel.judgement.mismatch, failing, kernel.place)
        worst |= {name: self._worst(name, actual[name]) for name in failing}
        if not (failing := [name for name in failing if worst[name] > 1]):
            return Judgement(max(worst.values(), default=0.0))
        return Judgement(max(worst.values()), self._mismatch(max(failing, key=worst.__getitem__), actual), failing)

    def _of_another_kind(self, actual: Outputs) -> tuple[str, Mismatch] | None:
        for name, eager in self.eager.items():
            label, ours = self.label(name), actual.get(name)
            if ours is None:
                return name, Mismatch(f"does not give {label}", [], {"output": label})
            if ours.shape != eager.shape and not any(node.binds for node in self._call.graph.nodes):
                return name, mismatch.of_shape(label, ours, eager)
            if ours.dtype != eager.dtype:
                return name, mismatch.of_dtype(label, ours.dtype, dtype_name(eager.dtype))
            if not self._may_change(name) and bool(_distance(ours, eager).any()):
                return name, Mismatch(f"writes {label}, which its ops only read", [], {"output": label})
        return None

    def _mismatch(self, name: str, actual: Outputs) -> Mismatch:
        spread, ours = self._spreads[name], actual[name].to(self._spreads[name].expected.device)
        (ratio, whole), allowed = spread.ratios(ours), spread.allowed
        if not bool((ratio > 1).any()):  # many elements are a little off, so hold each to its share of the whole
            allowed = torch.full_like(allowed, spread.allowed_norm / math.sqrt(ratio.numel()))
            ratio = _distance(ours, spread.expected).masked_fill(ratio == 0, 0) / allowed
        found = mismatch.of_values(
            self.label(name), ours.cpu(), spread.expected.cpu(), allowed.cpu(), ratio.cpu(), None
        )
        found.evidence["norm_over_tolerance"] = whole if math.isfinite(whole) else None
        return found

    def aliasing_text(self, left: str, right: str, shares: bool) -> str:
        where = "in the memory of" if shares else "apart from"
        return f"returns {self.label(left)} {where} {self.label(right)}, unlike eager mode"

    def aliasing(self, actual: Outputs) -> tuple[str, str, bool] | None:
        """Two tensors that share memory in eager mode and not here, or the reverse, and whether they share it here."""
        if self._call.tangents is not None:
            return None
        ours, theirs = _sharing(actual), _sharing(self.eager)
        return next(((*pair, pair in ours) for pair in sorted(ours ^ theirs)), None)


def _sharing(outputs: Outputs) -> set[tuple[str, str]]:
    views: dict[torch.UntypedStorage, list[View]] = {}
    for name, one in outputs.items():
        if one.layout == torch.strided and one.numel():
            layout = (tuple(one.shape), one.stride(), int(one.storage_offset()) * one.itemsize)
            views.setdefault(one.untyped_storage(), []).append(View(name, "", "", one.itemsize, "", *layout))
    return {
        (left.name, right.name)
        for group in views.values()
        for left in group
        for right in group
        if left.name < right.name and left.name[0].isdigit() and share_bytes(left, right)
    }
