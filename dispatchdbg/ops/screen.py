"""A quick first look at a small call. It can only clear a call: one that it does not clear goes to `Check`.

It uses the reference that `Check` uses, with a tolerance that is no wider: it leaves out the terms for long sums, for
steps and for overflow, and nudges the inputs by less. It does not look at dtypes, so `Check` must have passed one call
with the same ones. Its arithmetic is numpy's, which costs less on small arrays.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from dispatchdbg.model import traits
from dispatchdbg.model.events import Access
from dispatchdbg.ops import reference, sensitivity
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.precision import Precision, is_inexact, roundings, roundoff, widened
from dispatchdbg.ops.registry import Claim, Claims, NoReference, is_classified, rule_for

_DRAWS = 4
_NOISE = 1 << 16  # numbers that are drawn once, and then reused
_Array = npt.NDArray[np.float64]
_Sensitivity = Mapping[str, torch.Tensor]


class _Unequal(Exception):
    """A claim fails whatever the tolerance."""


class _Gap:
    """How far a result is from the expected one, and how far it may be, for each element."""

    __slots__ = ("_allowed", "_error", "_given", "_right")

    def __init__(self, given: _Array, right: _Array, allowed: _Array) -> None:
        self._given, self._right, self._allowed, self._error = given, right, allowed, np.abs(given - right)

    def worst(self, more: _Array | None = None) -> float:
        """The largest error over what is allowed, with `more` added to that."""
        ratio = self._error / (self._allowed if more is None else self._allowed + more)
        if not ratio.size:
            return 0.0
        worst: float = ratio.item(ratio.argmax()) if ratio.ndim else float(ratio)  # quicker than `max`. A NaN wins
        if worst < math.inf:
            return worst
        return float(np.where(self._given == self._right, 0.0, ratio).max())  # equal infinities, as in a mask


class Screen:
    """For calls of one op with the same dtypes and settings, whose outputs named in `covered` are to be judged."""

    def __init__(
        self, call: Call, outputs: Outputs, covered: set[str], flags: Mapping[str, Any], device_type: str
    ) -> None:
        op, rule, precision = call.op, rule_for(call.op), Precision.of(call.op, flags)
        self._rule, self._covered, self._precision = rule, covered, precision
        self._dtypes = {name: tensor.dtype for name, tensor in outputs.items()}
        units = {name: precision.unit(self._dtypes[name]) for name in covered if is_inexact(self._dtypes[name])}
        self._unit = max(units.values(), default=0.0)
        if rule.rounds_once:  # that depends on shapes and layouts, which differ among the calls of one screen
            self._unit = min(self._unit, roundoff(torch.float32))
        self._tolerances = {
            name: (roundings(unit) * unit, torch.finfo(self._dtypes[name]).tiny) for name, unit in units.items()
        }
        self._coarsest = max(units, key=units.__getitem__, default=None)
        # A copy's claims only excuse more than its reference does.
        self._is_direct = not (call.draws or (rule.claims and not traits.is_copy(op.name)))
        dtypes = [*self._dtypes.values(), *(tensor.dtype for _, tensor in call.tensors())]
        is_own_reference = device_type == "cpu" and all(dtype == widened(dtype) for dtype in dtypes)
        self._decomposes = is_own_reference and bool(units) and not (rule.reference or rule.claims or rule.own_dtype)
        special = rule.exact or rule.claims or rule.compared or rule.exact_tensors or rule.own_dtype or rule.normwise
        self._nudges = bool(units) and not (special or call.draws or op.family in traits.LINEAR_ALGEBRA)
        self._perturbed = {name for name, _ in call.tensors(Access.READ, Access.UPDATE)}

    @staticmethod
    def serves(call: Call) -> bool:
        rule = rule_for(call.op)
        is_special = rule.own_layout or rule.full_precision or rule.unwritten or (rule.caveat and rule.caveat(call))
        return is_classified(call.op) and not (is_special or call.op.is_replaced or call.autocast or call.through)

    def clear(self, wide: Callable[[], Call], outputs: Outputs, intact: Callable[[], Call]) -> float | None:
        """The worst error over the tolerance, if that is at most 1.

        `outputs` are widened. `wide` gives the call for the reference, which may overwrite it, and `intact` another.
        """
        try:
            worst = self._worst(wide(), outputs, intact)
            if self._decomposes and worst <= 1 and (other := reference.decomposed(intact())):
                worst = max(worst, self._worst(other, outputs, lambda: replace(intact(), through=other.through)))
        except (_Unequal, NoReference, RuntimeError, LookupError, ValueError, TypeError, AssertionError):
            return None
        return worst if worst <= 1 else None

    def _claims(self, call: Call, outputs: Outputs) -> Claims:
        if not self._is_direct:
            return reference.claims_for(call, outputs)
        expected = self._rule.reference(call) if self._rule.reference else call.run()
        return {name: Claim(outputs[name], expected[name]) for name in self._covered}

    def _worst(self, call: Call, outputs: Outputs, intact: Callable[[], Call]) -> float:
        worst, failing, gaps = 0.0, {}, {}
        for name, claim in self._claims(call, outputs).items():
            if (gap := self._gap(name, claim)) is None:
                continue
            if (ratio := gap.worst()) <= 1:
                worst = max(worst, ratio)
            else:
                failing[name], gaps[name] = claim, gap
        if not (failing and self._nudges):
            return math.inf if failing else worst
        call, factor = intact(), roundings(self._unit)
        if self._rule.scale or self._rule.wide_scale:
            scales = [scale(call) if scale else 0.0 for scale in (self._rule.scale, self._rule.wide_scale)]
            failing = {name: self._scaled(name, claim, scales) for name, claim in failing.items()}
            gaps = {name: gap for name, claim in failing.items() if (gap := self._gap(name, claim))}
        for response in self._responses(call, outputs, failing):
            ratios = [
                gap.worst(_finite(response[name]) * factor if name in response else None) for name, gap in gaps.items()
            ]
            if all(ratio <= 1 for ratio in ratios):
                return max([worst, *ratios])
        return math.inf

    def _scaled(self, name: str, claim: Claim, scales: list[Any]) -> Claim:
        """With the size of the terms that cancel inside the op."""
        own, wide = (_finite(scale.get(name, 0.0) if isinstance(scale, dict) else scale) for scale in scales)
        unit = min(self._precision.unit(self._dtypes[name]), roundoff(torch.float32))
        return claim._replace(scale=torch.as_tensor(own), slack=torch.as_tensor(wide * roundings(unit) * unit))

    def _gap(self, name: str, claim: Claim) -> _Gap | None:
        """None if the two are equal. Raises _Unequal if they differ where no rounding could explain it."""
        actual, expected, scale, slack = claim
        is_output = name in self._dtypes
        tolerance = self._tolerances.get(name if is_output else self._coarsest or "")
        if actual.dtype != expected.dtype:
            if actual.is_floating_point() and expected.is_floating_point():
                actual, expected = actual.double(), expected.double()
            elif is_output:
                raise _Unequal
        if actual.shape != expected.shape:
            raise _Unequal
        if self._rule.exact or tolerance is None or actual.dtype != torch.float64:
            if self._rule.exact and name in self._tolerances and self._dtypes[name] != expected.dtype:
                expected = expected.to(self._dtypes[name]).to(actual.dtype)
            if torch.equal(actual, expected):
                return None
            if self._rule.exact or slack is None or not expected.dtype == actual.dtype == torch.float64:
                raise _Unequal
        relative, floor = tolerance or (0.0, 0.0)
        right = expected.numpy()
        allowed = (np.abs(right) if scale is None else np.abs(right) + _finite(scale)) * relative
        return _Gap(actual.numpy(), right, allowed + (floor if slack is None else floor + np.asarray(slack)))

    def _responses(self, call: Call, outputs: Outputs, base: Claims) -> Iterator[_Sensitivity]:
        """Ever better estimates of how far the reference moves when its inputs move by half a rounding."""
        if self._rule.scale or self._rule.wide_scale:
            yield {}
        if self._rule.products:
            yield from sensitivity.of_products(call, base, self._unit)
            return
        found: dict[str, torch.Tensor] = {}
        for draw in range(_DRAWS):
            once, twice = (self._claims(self._nudged(call, draw, times), outputs) for times in (1, 2))
            for name, claim in base.items():
                # What jumps with one nudge stands still with the other. `Check` allows for a jump once, not 16 times.
                first, second = once[name].expected - claim.expected, twice[name].expected - once[name].expected
                change = torch.minimum(first.abs_(), second.abs_())
                found[name] = torch.maximum(change, found[name]) if draw else change
            yield found

    def _nudged(self, call: Call, draw: int, times: int) -> Call:
        unit, used = self._unit * times, 997 * draw

        def nudge(name: str, tensor: torch.Tensor) -> torch.Tensor:
            nonlocal used
            if name not in self._perturbed or tensor.dtype != torch.float64:
                return tensor.clone()
            start, used = used % _NOISE, used + tensor.numel()
            return tensor * _factors(unit, start, tensor.shape)

        return call.map_leaves(nudge)


@cache
def _noise(unit: float, periods: int) -> torch.Tensor:
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, _NOISE)
    return torch.from_numpy(np.tile(1 + unit * noise, periods))


@lru_cache(4096)
def _factors(unit: float, start: int, shape: torch.Size) -> torch.Tensor:
    count = shape.numel()
    return _noise(unit, count // _NOISE + 2)[start : start + count].view(shape)


def _finite(values: torch.Tensor | float) -> _Array:
    array = values.numpy() if isinstance(values, torch.Tensor) else np.asarray(values)
    is_finite = np.isfinite(array)
    return array if np.count_nonzero(is_finite) == array.size else np.where(is_finite, array, 0.0)
