"""Differentiating one recorded forward in float64, and comparing that with what its backward returned."""

import math
from collections.abc import Collection
from functools import cached_property, partial

import torch

from dispatchdbg.analysis.flow import view_of
from dispatchdbg.gradients import intent
from dispatchdbg.gradients.judge import APPROXIMATE, Comparison, Pattern, signs, wide
from dispatchdbg.gradients.slopes import Slopes
from dispatchdbg.model import traits
from dispatchdbg.model.derivatives import Agreement, Outcome
from dispatchdbg.model.errors import describe
from dispatchdbg.model.events import TensorRef, is_floating
from dispatchdbg.model.overlap import share_bytes
from dispatchdbg.ops.call import Outputs
from dispatchdbg.ops.registry import NoReference
from dispatchdbg.replay.backward import tape as tapes
from dispatchdbg.replay.backward.float64 import Evaluation, NotDifferentiable, Step, slots, spread, view
from dispatchdbg.replay.backward.tape import Tape, descendants, leading_to

_MARGIN = 4  # over an error that was estimated from one sample
_FLOAT32 = 2.0**-24
_FAILURES = (RuntimeError, NoReference, TypeError, ValueError, IndexError, AssertionError)
_SHADOW = "give it a reference and pass --import, or record with --shadow"
_UNSEEN = "no op that was recorded wrote its output; record with --shadow"
_RANDOM = intent.ROUNDS | {"native_dropout", "normal"}  # random ops whose derivative is known
_SCALES = frozenset({"clone", "copy", "_to_copy", "mul", "div", "neg", "add"})
Gradients = dict[int, torch.Tensor]  # by storage, so that inputs which share memory need no rule


class Derivative:
    """The check of one call. Work that only a difference calls for is done when one is met."""

    def __init__(self, tape: Tape) -> None:
        self._tape, self._unit = tape, tape.unit
        self._inputs = [ref for ref in tape.call.differentiable if ref.numel]
        self._outputs = [ref for ref in tape.call.forward.end.inputs if ref.name in tape.incoming.values]
        self._returned = {ref.name: ref for ref in tape.call.backward.end.inputs}
        self._reached, self._moved = descendants(tape.forward, self._inputs)
        self._path = leading_to(self._reached, self._outputs)
        self._derived: dict[int, tuple[Outputs, Gradients]] = {}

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
        except _FAILURES as error:
            return [Outcome("", Agreement.UNCHECKED, f"its forward does not run in float64 ({describe(error)})")]

    # The forward
    def _zeros(self) -> Gradients:
        return {ref.storage: torch.zeros(slots(ref), dtype=torch.float64) for ref in self._inputs}

    def _evaluate(self, shifts: Gradients, steps: list[Step]) -> tuple[Evaluation, Outputs]:
        if unrun := next((step for step in self._path if step.call is None), None):
            raise NotDifferentiable(f"the replay cannot run {unrun.event.name} in its forward; {_SHADOW}")
        if any(ref.name not in self._tape.outputs for ref in self._outputs):
            raise NotDifferentiable(_UNSEEN)
        evaluation = Evaluation(shifts)
        evaluation.run(steps)
        return evaluation, {ref.name: evaluation.read(ref, self._tape.outputs[ref.name]) for ref in self._outputs}

    def _differentiable(self, shifts: Gradients) -> tuple[Gradients, Outputs]:
        return shifts, self._evaluate({key: one.requires_grad_() for key, one in shifts.items()}, self._path)[1]

    @cached_property
    def _graph(self) -> tuple[Gradients, Outputs]:
        return self._differentiable(self._zeros())

    @staticmethod
    def _gradients(graph: tuple[Gradients, Outputs], incoming: Outputs) -> Gradients:
        leaves, outputs = graph[0], {name: one for name, one in graph[1].items() if one.requires_grad}
        if not outputs:
            return {storage: torch.zeros_like(leaf) for storage, leaf in leaves.items()}
        # One number, since autograd imports sympy to check the shapes of gradients that it is given.
        total = torch.stack([(incoming[name].conj() * one).real.sum() for name, one in outputs.items()]).sum()
        found = torch.autograd.grad(total, [*leaves.values()], retain_graph=True, materialize_grads=True)
        return dict(zip(leaves, (one.detach() for one in found), strict=True))

    def _derive(self, ref: TensorRef, incoming: Outputs) -> torch.Tensor:
        if id(incoming) not in self._derived:
            self._derived[id(incoming)] = (incoming, self._gradients(self._graph, incoming))
        return view(self._derived[id(incoming)][1][ref.storage], ref)

    @cached_property
    def _values(self) -> Gradients:
        """The inputs' storages, as far as the forward read them."""
        values, seen = self._zeros(), set[int]()
        for step in reversed(self._tape.forward):
            given = dict(step.call.tensors()) if step.call else {}
            for ref in (ref for ref in step.event.inputs if ref.is_read and is_floating(ref.dtype)):
                if ref.storage in values and ref.name in given and slots(ref) == len(values[ref.storage]):
                    count = spread(
                        torch.ones_like(value := wide(given[ref.name])) * (1 + 1j if value.is_complex() else 1), ref
                    )
                    values[ref.storage] = torch.where(count != 0, spread(value, ref) / count.abs(), values[ref.storage])
                    seen.add(ref.storage)
        for ref in self._outputs:  # an input that is returned as it is
            if ref.storage in values and ref.storage not in seen:
                values[ref.storage] = spread(wide(self._tape.outputs[ref.name]), ref)
        return values

    @cached_property
    def _nearby(self) -> list[Gradients]:
        """One rounding away on either side. Across a kink or a tie, any value between the two sides is right."""
        found = []
        for side in (1, -1):
            generator = torch.Generator().manual_seed(0)
            sizes = {key: one.abs().nan_to_num(0.0, 0.0) * self._unit + 1e-30 for key, one in self._values.items()}
            shifts = {
                key: side * one * signs(one, key) * (1 + torch.rand(one.shape, generator=generator, dtype=one.dtype))
                for key, one in sizes.items()
            }
            found.append(self._gradients(self._differentiable(shifts), self._tape.incoming.values))
        return found

    def _off_ties(self) -> Outputs:
        shifts = {
            key: one * 1e-4 * torch.rand(one.shape, generator=torch.Generator().manual_seed(0))
            for key, one in self._values.items()
        }
        with torch.no_grad():
            return self._evaluate(shifts, self._path)[1]

    @cached_property
    def _scrambled(self) -> Outputs:
        """With random signs nothing cancels, so the derivative shows the size of the terms that a backward sums."""
        return {name: value * signs(value, 0) for name, value in self._tape.incoming.values.items()}

    # The backward
    def _stored(self, returned: Outputs) -> Gradients:
        total = self._zeros()
        for ref in (ref for ref in self._inputs if ref.name in returned):
            value = wide(returned[ref.name]).sum_to_size(ref.shape)
            value = value.to(torch.complex128) if ref.dtype.startswith("complex") else value.real
            total[ref.storage] += spread(value, ref)
        return total

    @cached_property
    def _actual(self) -> Gradients:
        return self._stored(self._tape.returned)

    def _backward(self, noise: float = 0.0, skipped: Collection[str] = ()) -> Gradients:
        """The backward's own ops in float64, on what the forward saved in float64. Only its formula is left to err."""
        tape = self._tape
        try:
            with torch.no_grad():
                evaluation = self._evaluate(
                    {}, [step for step in tape.forward if not tapes.is_opaque(step) or step in self._path]
                )[0]
                evaluation = evaluation.fork(noise)
                steps = leading_to(tape.backward, self._returned.values())
                evaluation.run(
                    [Step(one.event, None, one.outputs) if tapes.is_opaque(one) else one for one in steps], skipped
                )
                return self._stored(
                    {name: evaluation.read(self._returned[name], one) for name, one in tape.returned.items()}
                )
        except _FAILURES:
            return self._actual

    @cached_property
    def _exact(self) -> tuple[Gradients, Gradients]:
        return self._backward(), self._backward(self._unit)

    # Judging
    def _by_element(self, ref: TensorRef) -> Comparison:
        actual, derive, incoming = view(self._actual[ref.storage], ref), partial(self._derive, ref), self._tape.incoming
        expected = derive(incoming.values)
        allowed = _MARGIN * self._unit * expected.abs() + 1e-300
        if (comparison := Comparison(actual, derive, incoming, allowed, self._unit)).fits(expected):
            return comparison
        allowed = allowed + _MARGIN * self._unit * derive(self._scrambled).abs()
        comparison = Comparison(actual, derive, incoming, allowed, self._unit)
        if comparison.fits(expected) or (
            not comparison.is_small and (self._quantizes or tapes.reruns_forward(self._tape))
        ):
            return comparison
        exact, noisy = (view(one[ref.storage], ref) for one in self._exact)
        moves = [view(gradients[ref.storage], ref) - expected for gradients in self._nearby] + [noisy - exact]
        allowed = allowed + (actual - exact).abs() + _MARGIN * torch.stack(moves).abs().amax(0)
        return Comparison(actual, derive, incoming, allowed, self._unit)

    def _slopes(self, ref: TensorRef) -> Slopes:
        own = spread(torch.ones(ref.shape, dtype=torch.float64), ref) != 0

        def forward(shift: torch.Tensor) -> Outputs:
            with torch.no_grad():
                return self._evaluate({ref.storage: shift * own}, self._path)[1]

        slopes = Slopes(forward, self._values[ref.storage] * own)
        slopes.directions = [one * own for one in slopes.directions]
        return slopes

    def _compare(self, ref: TensorRef) -> tuple[Comparison, bool]:
        """Also whether it is by element. A custom op may detach inside, so differences must confirm autograd."""
        if not any(map(tapes.is_opaque, self._path)):
            return self._by_element(ref), True
        try:
            comparison = self._by_element(ref)
            if comparison.fits(comparison.expected):
                return comparison, True
        except _FAILURES:
            comparison = None
        slopes, incoming = self._slopes(ref), self._tape.incoming
        if comparison:
            confirmation = slopes.compare(self._derived[id(incoming.values)][1][ref.storage], incoming, _FLOAT32)
            if confirmation.fits(confirmation.expected):
                return comparison, True
        return slopes.compare(self._actual[ref.storage], incoming, self._unit), False

    def _outcome(self, ref: TensorRef) -> Outcome:
        if ref.name in self._returned and ref.name not in self._tape.returned:
            return Outcome(ref.name, Agreement.UNCHECKED, "no op that was recorded wrote its gradient")
        comparison, by_element = self._compare(ref)
        if comparison.fits(comparison.expected):
            return Outcome(ref.name, Agreement.RIGHT) if by_element else Slopes.agreement(ref.name, comparison)
        pattern = comparison.pattern()
        # That a gradient is the derivative for another incoming one is no accident, and nobody's purpose.
        is_plain = pattern and pattern.name in ("ignored", "strided") and comparison.actual.any()
        if not is_plain and (obstacle := self._obstacle(ref)):
            return Outcome(ref.name, Agreement.UNCHECKED, obstacle)
        reason = intent.of_the_gradient(self._tape.returned.get(ref.name)) or self._passes_on
        if not (reason or is_plain) and self._quantizes:
            reason = intent.QUANTIZES
        if not (reason or comparison.expected.any()):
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
            return _UNSEEN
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
    def _quantizes(self) -> bool:
        return any(map(tapes.rounds, self._path)) or tapes.reinterprets(self._path, self._inputs)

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
        if by_element and _is_damped(comparison):
            return "it is smaller than the derivative only where that explodes"
        if by_element and (
            self._has_a_step_output or (any(map(tapes.has_kink, self._path)) and _fills_flats(comparison))
        ):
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
