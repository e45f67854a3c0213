"""Whether a backward that differs from the derivative is wrong, differs on purpose, or cannot be judged."""

import math
from dataclasses import replace
from functools import cached_property

import torch

from dispatchdbg.analysis.flow import view_of
from dispatchdbg.gradients import intent
from dispatchdbg.gradients.judge import APPROXIMATE, Comparison, Pattern, wide
from dispatchdbg.gradients.slopes import Slopes
from dispatchdbg.model import traits
from dispatchdbg.model.derivatives import Agreement, Outcome
from dispatchdbg.model.errors import describe
from dispatchdbg.model.events import TensorRef, is_floating
from dispatchdbg.model.overlap import share_bytes
from dispatchdbg.replay.backward import tape as tapes
from dispatchdbg.replay.backward.derivative import FAILURES, UNSEEN, Derivative
from dispatchdbg.replay.backward.float64 import NotDifferentiable, view
from dispatchdbg.replay.backward.tape import leading_to

_RANDOM = intent.ROUNDS | {"native_dropout", "normal"}  # random ops whose derivative is known
_SCALES = frozenset({"clone", "copy", "_to_copy", "mul", "div", "neg", "add"})


class Verdict(Derivative):
    """The outcome for each input of one call."""

    def outcomes(self) -> list[Outcome]:
        """None at all for a function that communicates, since its derivative spans other processes."""
        tape = self._tape
        if any(traits.is_collective(step.event.op or "") for step in (*tape.forward, *tape.backward)):
            return []
        try:
            if tape.obstacle:
                raise NotDifferentiable(tape.obstacle)
            with torch.enable_grad():
                return [self._outcome(ref) for ref in self._inputs]
        except NotDifferentiable as error:
            return [Outcome("", Agreement.UNCHECKED, str(error))]
        except FAILURES as error:
            return [Outcome("", Agreement.UNCHECKED, f"its forward does not run in float64 ({describe(error)})")]

    def _outcome(self, ref: TensorRef) -> Outcome:
        if ref.name in self._returned and ref.name not in self._tape.returned:
            return Outcome(ref.name, Agreement.UNCHECKED, "no op that was recorded wrote its gradient")
        comparison, by_element = self._compare(ref)
        if comparison.fits(comparison.expected):
            return Outcome(ref.name, Agreement.RIGHT) if by_element else Slopes.agreement(ref.name, comparison)
        pattern, quantizes = comparison.pattern(), tapes.quantizes(self._tape, self._path, ref)
        # That a gradient is the derivative for another incoming one is no accident, and nobody's purpose.
        is_plain = pattern and pattern.name in ("ignored", "strided") and comparison.actual.any()
        if not is_plain and (obstacle := self._obstacle(ref)):
            if quantizes or any(map(tapes.rounds, self._path)):  # such as one that takes its scale with `item()`
                return Outcome(ref.name, Agreement.DELIBERATE, intent.QUANTIZES)
            return Outcome(ref.name, Agreement.UNCHECKED, obstacle)
        reason = intent.of_the_gradient(self._tape.returned.get(ref.name)) or self._passes_on
        if not (reason or is_plain) and quantizes:
            reason = intent.QUANTIZES
        if not (reason or is_plain or comparison.expected.any()):
            reason = intent.SURROGATE
        if reason := reason or (None if pattern else self._excuse(ref, comparison, by_element)):
            return Outcome(ref.name, Agreement.DELIBERATE, reason)
        if not pattern and any(map(tapes.draws, leading_to(self._tape.backward, [self._returned[ref.name]]))):
            pattern = Pattern(
                "random", "uses other random numbers than the forward did", "save the mask, or the generator's state"
            )
        return comparison.outcome(ref.name, pattern, by_element=by_element)

    def _obstacle(self, ref: TensorRef) -> str | None:
        """Why the ops that were recorded may not be all that the outputs depend on."""
        tape = self._tape
        last = self._path[-1].event.index if self._path else math.inf  # a number that is read later is for the log
        numbers = [one.event for one in self._reached if one.name == "_local_scalar_dense" and one.event.index < last]
        for event in (*numbers, *tape.host_reads):
            if any(one.storage in self._moved and is_floating(one.dtype) for one in event.inputs):
                advice = "" if event in numbers and self._path else "; record with --shadow"
                return f"its forward computes outside torch's ops, from {event.location} on{advice}"
        made = {one.storage for step in tape.forward for one in step.event.outputs} | {
            one.storage for one in tape.call.forward.begin.inputs
        }
        if any(one.storage not in made for one in self._outputs):
            return UNSEEN
        if drawn := next(
            (
                step
                for step in self._path
                if tapes.draws(step) and step.reads & self._moved and step.name not in _RANDOM
            ),
            None,
        ):
            return f"{drawn.event.name} in its forward keeps its random numbers to itself"
        constants = [
            one for one in tape.call.forward.begin.inputs if one not in self._inputs and one.storage == ref.storage
        ]
        if any(share_bytes(view_of(one), view_of(ref)) for one in constants):
            return f"`{ref.name}` shares its memory with an input that needs no gradient"
        return None

    @cached_property
    def _passes_on(self) -> str | None:
        """Its ops must say so too, since a gate or an adapter that starts at zero passes its input on for now."""
        is_opaque = any(map(tapes.is_opaque, self._path))
        if not is_opaque and any(step.name not in _SCALES or len(step.reads & self._moved) > 1 for step in self._path):
            return None
        outputs = {one.name: wide(self._tape.outputs[one.name]) for one in self._outputs}
        inputs = (view(self._values[one.storage], one) for one in self._inputs)
        return intent.of_the_forward(inputs, outputs, self._unit, scaled=not is_opaque)

    @cached_property
    def _has_a_step_output(self) -> bool:
        """Such as a neuron's spikes, beside its potential."""
        return any(ref.storage in self._moved and not self._graph[1][ref.name].requires_grad for ref in self._outputs)

    def _excuse(self, ref: TensorRef, comparison: Comparison, by_element: bool) -> str | None:
        """Reasons that hold only for a difference with no pattern."""
        tape, returned = self._tape, [self._returned[ref.name]]
        backward, is_opaque = leading_to(tape.backward, returned), any(map(tapes.is_opaque, self._path))
        if intent.is_straight_through(wide(tape.returned[ref.name]), tape.incoming.values, masked=is_opaque):
            return intent.STRAIGHT_THROUGH
        if (is_opaque or any(map(tapes.decides, self._path))) and intent.has_few_levels(self._off_ties()):
            return intent.QUANTIZES
        if by_element and any(step.name in intent.CLAMPS for step in backward):
            unclamped = view(self._backward(skipped=intent.CLAMPS)[ref.storage], ref)
            if Comparison(unclamped, comparison.derive, tape.incoming, comparison.allowed, self._unit).is_small:
                return "it bounds the derivative with a clamp"
        if by_element and not comparison.is_small and (constraints := self._constraints(ref)).text:
            error = constraints.gradient((comparison.actual - comparison.expected).nan_to_num(0.0, 0.0, 0.0))
            if replace(comparison, actual=comparison.expected + error).is_small:
                return f"`{ref.name}` {constraints.text}, and the gradient is right for each change that keeps it so"
        if by_element and _is_damped(comparison):
            return "it is smaller than the derivative only where that explodes"
        if by_element and (self._has_a_step_output or (tapes.has_flats(self._path) and _fills_flats(comparison))):
            return "it gives a surrogate where the forward is flat"
        if reason := tapes.excuse(tape, self._path, backward):
            return reason
        if tape.call.forward.begin.details.get("library") and not comparison.is_small:
            return f"it is a library's, and is off by {comparison.share:.0%} of its norm with no pattern"
        return None


def _is_damped(comparison: Comparison) -> bool:
    """As by an epsilon in a denominator."""
    size = comparison.expected.abs().nan_to_num(0.0, 0.0)
    typical = size[size > 0].median()
    ordinary = (size < 100 * typical) | (comparison.actual.abs() > size)
    error = (comparison.actual - comparison.expected).abs().nan_to_num(0.0, 0.0)[ordinary]
    return not bool(ordinary.all()) and bool(error.norm() <= APPROXIMATE * size[ordinary].norm())


def _fills_flats(comparison: Comparison) -> bool:
    """A wrong mask would also cut off some elements that have a derivative."""
    is_flat, is_cut = comparison.expected == 0, comparison.actual == 0
    return bool((is_flat & ~is_cut).any()) and not bool((is_cut & ~is_flat).any())
