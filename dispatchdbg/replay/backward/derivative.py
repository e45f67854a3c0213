"""Differentiating one recorded forward in float64, and comparing that with what its backward returned."""

from collections.abc import Collection
from functools import cached_property, partial

import torch

from dispatchdbg.gradients.constraints import Constraints
from dispatchdbg.gradients.judge import FLOAT32, Comparison, signs, smallest, wide
from dispatchdbg.gradients.slopes import Slopes
from dispatchdbg.model.events import TensorRef, is_floating
from dispatchdbg.ops.arguments import DTYPES
from dispatchdbg.ops.call import Outputs
from dispatchdbg.ops.registry import NoReference
from dispatchdbg.replay.backward import tape as tapes
from dispatchdbg.replay.backward.float64 import Evaluation, NotDifferentiable, Step, slots, spread, view
from dispatchdbg.replay.backward.tape import Tape, descendants, leading_to

_MARGIN = 4  # over an error that was estimated from one sample
FAILURES = (RuntimeError, NoReference, TypeError, ValueError, IndexError, AssertionError)
_SHADOW = "give it a reference and pass --import, or record with --shadow"
UNSEEN = "no op that was recorded wrote its output; record with --shadow"
Gradients = dict[int, torch.Tensor]  # by storage, so that inputs which share memory need no rule


class Derivative:
    """Both sides of one call's comparison. What only a difference calls for waits until one is met."""

    def __init__(self, tape: Tape) -> None:
        self._tape, self._unit = tape, tape.unit
        self._inputs = [ref for ref in tape.call.differentiable if ref.numel]
        self._outputs = [ref for ref in tape.call.forward.end.inputs if ref.name in tape.incoming.values]
        self._returned = {ref.name: ref for ref in tape.call.backward.end.inputs}
        self._reached, self._moved = descendants(tape.forward, self._inputs)
        self._path = leading_to(self._reached, self._outputs)
        self._derived: dict[int, tuple[Outputs, Gradients]] = {}

    # The forward
    def _zeros(self) -> Gradients:
        return {ref.storage: torch.zeros(slots(ref), dtype=torch.float64) for ref in self._inputs}

    def _evaluate(self, shifts: Gradients, steps: list[Step]) -> tuple[Evaluation, Outputs]:
        if unrun := next((step for step in self._path if step.call is None), None):
            raise NotDifferentiable(f"the replay cannot run {unrun.event.name} in its forward; {_SHADOW}")
        if any(ref.name not in self._tape.outputs for ref in self._outputs):
            raise NotDifferentiable(UNSEEN)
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
        except FAILURES:
            return self._actual

    @cached_property
    def _exact(self) -> tuple[Gradients, Gradients]:
        return self._backward(), self._backward(self._unit)

    # Comparing
    def _by_element(self, ref: TensorRef) -> Comparison:
        actual, derive, incoming = view(self._actual[ref.storage], ref), partial(self._derive, ref), self._tape.incoming
        expected = derive(incoming.values)
        allowed = _MARGIN * self._unit * expected.abs() + _MARGIN * smallest(
            DTYPES[self._returned.get(ref.name, ref).dtype]
        )
        if (comparison := Comparison(actual, derive, incoming, allowed, self._unit)).fits(expected):
            return comparison
        allowed = allowed + _MARGIN * self._unit * derive(self._scrambled).abs()
        comparison = Comparison(actual, derive, incoming, allowed, self._unit)
        if comparison.fits(expected) or (
            not comparison.is_small
            and (tapes.quantizes(self._tape, self._path, ref) or tapes.reruns_forward(self._tape))
        ):
            return comparison
        exact, noisy = (view(one[ref.storage], ref) for one in self._exact)
        moves = [view(gradients[ref.storage], ref) - expected for gradients in self._nearby] + [noisy - exact]
        allowed = allowed + (actual - exact).abs() + _MARGIN * torch.stack(moves).abs().amax(0)
        return Comparison(actual, derive, incoming, allowed, self._unit)

    def _constraints(self, ref: TensorRef) -> Constraints:
        whole = self._tape.inputs.get(ref.name)  # data from outside is stored only when an op reads it
        return Constraints(view(self._values[ref.storage], ref) if whole is None else wide(whole), self._unit)

    def _slopes(self, ref: TensorRef) -> Slopes:
        def forward(shift: torch.Tensor) -> Outputs:
            with torch.no_grad():
                return self._evaluate({ref.storage: shift}, self._path)[1]

        values, constraints = self._values[ref.storage], self._constraints(ref)
        shares = spread(view(torch.ones_like(values), ref), ref).abs()  # how many of its elements each number is
        return Slopes(
            forward,
            values * (shares != 0),
            lambda direction: spread(constraints.direction(view(direction, ref)), ref) / shares.clamp(min=1),
        )

    def _compare(self, ref: TensorRef) -> tuple[Comparison, bool]:
        """Also whether it is by element. A custom op may detach inside, so differences must confirm autograd."""
        if not any(map(tapes.is_opaque, self._path)):
            return self._by_element(ref), True
        try:
            comparison = self._by_element(ref)
            if comparison.fits(comparison.expected):
                return comparison, True
        except FAILURES:
            comparison = None
        slopes, incoming = self._slopes(ref), self._tape.incoming
        if comparison:
            confirmation = slopes.compare(self._derived[id(incoming.values)][1][ref.storage], incoming, FLOAT32)
            if confirmation.fits(confirmation.expected):
                return comparison, True
        return slopes.compare(self._actual[ref.storage], incoming, self._unit, smallest(DTYPES[ref.dtype])), False
