"""Comparing the custom backwards inside a compiled region with their forwards, by directional differences.

Each function is cut out of the graph, and runs alone on the inputs and the incoming gradient that the region gives it.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.compiler_compat import tree_leaves, tree_map_only
from dispatchdbg.gradients import intent
from dispatchdbg.gradients.constraints import Constraints
from dispatchdbg.gradients.judge import FLOAT32, Incoming, wide
from dispatchdbg.gradients.slopes import Slopes
from dispatchdbg.model.derivatives import Agreement, Outcome
from dispatchdbg.model.errors import describe
from dispatchdbg.model.events import Event, Role, is_floating
from dispatchdbg.model.findings import Finding, FindingKind, Related
from dispatchdbg.model.graph import FUNCTION, OF_OUTPUT, Graph, Node, result_name, tagged
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.precision import is_inexact, roundoff, widened
from dispatchdbg.regions import cut, settings
from dispatchdbg.regions.call import RegionCall
from dispatchdbg.regions.eager import EagerRun, OpFailed, Place
from dispatchdbg.regions.findings import event_at, part_of
from dispatchdbg.regions.interpreter import Interpreter, Mode

_MOST_CHECKS = 3  # of each function
_MOST_ELEMENTS = 1 << 24  # of its inputs, or of its outputs. A score of copies are held in float64
_SELECTS = intent.CLIPS | {"threshold", "amax", "amin", "sort"}
_NOTES: dict[str, str] = {
    Agreement.DELIBERATE: "does not give the derivative, which may be on purpose: {}",
    Agreement.UNCHECKED: "was not compared with its forward: {}; record with --eager",
}
_FAILURES = (OpFailed, RuntimeError, ValueError, TypeError, IndexError, AssertionError)


class CustomBackwards:
    """It counts how often each function has been compared."""

    def __init__(self) -> None:
        self._checks = Counter[object]()

    def examine(self, event: Event, call: RegionCall, notes: list[str]) -> Finding | None:
        """For the backward of a region. An event has one finding, so a second fault is left to the next call."""
        graph, chosen = call.graph, dict[object, int]()
        for at, node in enumerate(graph.nodes):
            if (key := _identity(call, node)) and self._checks[key] < _MOST_CHECKS:
                chosen.setdefault(key, at)
        if not chosen:
            return None
        with contextlib.suppress(OpFailed):  # it draws other numbers than the run did, and one may be a bad index
            (run := _IncomingGradients(call, [graph.nodes[at] for at in chosen.values()])).evaluate()
        for key, at in chosen.items():
            self._checks[key] += 1
            node = graph.nodes[at]
            if not (incoming := {value: run.gradients[value] for value in node.results if value in run.gradients}):
                continue
            applied = event_at(event, graph, Place(node, node.op, False))
            subject = f"the custom backward of the call at {applied.location}"
            try:
                outcomes = list(_Function(call, at, incoming).outcomes())
            except _FAILURES as error:
                outcomes = [(0, Outcome("", Agreement.UNCHECKED, f"by itself it raised {describe(error)}"))]
            for value, outcome in outcomes:
                if outcome.agreement == Agreement.WRONG:
                    self._checks[key] = _MOST_CHECKS
                    return _finding(event, graph, node, value, outcome, applied)
                if outcome.agreement != Agreement.RIGHT:
                    note = f"{subject} {_NOTES[outcome.agreement].format(outcome.text)}"
                    notes += [note] * (note not in notes)
        return None


def _bodies(graph: Graph, node: Node) -> list[Graph]:
    """The forward and the backward of an autograd.Function. A custom op has none."""
    return [graph.bodies[number] for number in tagged(node.args, "graph")]


def _identity(call: RegionCall, node: Node) -> object:
    """Equal for the calls of one function. Nothing for one of torch's own, whose ops have their caller's line."""
    if node.op != FUNCTION:
        op = call.program.operator(node.op)
        return op and op.role == Role.OPAQUE and node.op
    sites, backward = call.graph.sites, _bodies(call.graph, node)[-1]
    lines = {frame for inner in backward.nodes for frame in sites[inner.site].stack[:1]}
    return frozenset(lines - {*sites[node.site].stack})


def _finding(event: Event, graph: Graph, node: Node, value: int, outcome: Outcome, applied: Event) -> Finding:
    """On the last op that computes the wrong gradient."""
    last = node
    for backward in _bodies(graph, node)[1:]:
        returned = backward.outputs.get("tuple", []) if isinstance(backward.outputs, dict) else backward.outputs or []
        pairs = zip(node.args[2:], returned, strict=True) if len(returned) == len(node.args) - 2 else ()
        gradients = [gradient for given, gradient in pairs if given == {"tensor": value}]
        last = backward.nodes[(backward.leading_to(gradients) or [-1])[-1]]
    message = f"a custom backward is not the derivative of its forward: the gradient of {outcome.input} {outcome.text}"
    finding = Finding.at(event_at(event, graph, Place(last, last.op, True)), FindingKind.WRONG_RESULT, message)
    finding.details, finding.help = outcome.details, outcome.help
    finding.evidence = outcome.evidence | {"stage": "backward", "input": outcome.input}
    finding.related += [Related.at(applied, "forward", "the function is applied here")] * (last is not node)
    finding.related.append(part_of(event))
    return finding


class _IncomingGradients(EagerRun):
    """Keeps the gradients of some nodes' results, by value, where Python code takes them."""

    def __init__(self, call: RegionCall, nodes: list[Node]) -> None:
        super().__init__(call, None)
        self._wanted, self.gradients = set(map(id, nodes)), dict[int, torch.Tensor]()

    def call_node(self, node: Node, target: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        result = super().call_node(node, target, args, kwargs)
        for value, one in zip(node.results, tree_leaves(result), strict=True) if id(node) in self._wanted else ():
            if isinstance(getattr(one, "grad_fn", None), torch.autograd.function.BackwardCFunction):
                one.register_hook(partial(self._keep, value))
        return result

    def _keep(self, value: int, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self.gradients[value] = gradient.clone()


class _InFloat64(Interpreter):
    def node_settings(self, node: Node) -> dict[str, Any]:
        return settings.without_autocast(node.settings)

    def call(self, node: Node, target: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        args, kwargs = tree_map_only(torch.dtype, widened, (args, kwargs))
        return target(*args, **kwargs)


class _Traits(Mode):
    """What the ops of a forward and its backward show of a difference on purpose."""

    def __init__(self) -> None:
        super().__init__()
        self.rounds = self.selects = self.estimates = False

    def handle(self, call: Call, run: Callable[[], Any]) -> Any:
        result, is_backward = run(), torch_compat.current_autograd_node() is not None
        is_cast = call.op.family in ("_to_copy", "copy") and any(one.is_floating_point() for _, one in call.tensors())
        to_integers = is_cast and not is_inexact(result.dtype) and result.dtype != torch.bool
        on_bits = call.op.name == "aten.view.dtype"
        rounds = bool(to_integers or on_bits or call.op.family in intent.ROUNDS or call.get("rounding_mode"))
        self.rounds |= rounds and not is_backward
        self.selects |= rounds or call.op.family in _SELECTS
        self.estimates |= call.draws and is_backward
        return result


class _Function:
    """One call, alone. It runs in float64, or with a custom op in its own dtypes, since a kernel may take no other."""

    def __init__(self, call: RegionCall, at: int, incoming: dict[int, torch.Tensor]) -> None:
        self._graph, self._node = call.graph, call.graph.nodes[at]
        self._alone = cut.cut(replace(call, tangents=None), [at], list(incoming), dynamic=False)
        self._gradients = list(incoming.values())
        inner = [self._node, *(node for body in _bodies(self._graph, self._node) for node in body.all_nodes())]
        self._is_built_in = Graph(nodes=inner).is_built_in
        self._tensors = list(filter(torch.is_tensor, self._alone.inputs))
        self._unit = max(FLOAT32, *(roundoff(one.dtype) for one in (*self._tensors, *self._gradients)))
        self._traits = _Traits()

    def _run(self, **changes: Any) -> Outputs:
        call = replace(self._alone, **changes)
        if not self._is_built_in:
            return call.run(Interpreter(call.program).run)
        return call.run(_InFloat64(call.program).run, widened, settings.without_autocast(call.graph.settings))

    def _forward(self, at: int, shift: torch.Tensor) -> Outputs:
        inputs, given = list(self._alone.inputs), self._alone.inputs[at]
        inputs[at] = (wide(given) + shift).to(given.device, widened(given.dtype) if self._is_built_in else given.dtype)
        outputs = self._run(inputs=inputs)
        return {str(number): wide(outputs[result_name(number)]) for number in range(len(self._gradients))}

    def outcomes(self) -> Iterator[tuple[int, Outcome]]:
        """For each input that needs a gradient, with its value in the graph."""
        if max(sum(map(torch.numel, tensors)) for tensors in (self._tensors, self._gradients)) > _MOST_ELEMENTS:
            yield 0, Outcome("", Agreement.UNCHECKED, "its tensors are too large for directional differences")
            return
        if not self._is_built_in and self._unit > FLOAT32:
            yield 0, Outcome("", Agreement.UNCHECKED, "its custom op computes in half precision")
            return
        with self._traits:
            returned = self._run(tangents={f"{OF_OUTPUT}[{at}]": one for at, one in enumerate(self._gradients)})
        for at, item in enumerate(self._alone.graph.inputs):
            if item.requires_grad and self._alone.inputs[at].numel():
                name = f"its input {item.dtype}{item.shape}"  # dynamo keeps neither their names nor their order
                yield item.value, self._outcome(name, at, wide(returned[result_name(at)]))

    def _outcome(self, name: str, at: int, gradient: torch.Tensor) -> Outcome:
        point = wide(self._alone.inputs[at])
        incoming = Incoming.of({str(number): one for number, one in enumerate(self._gradients)})
        slopes = Slopes(partial(self._forward, at), point, Constraints(point, self._unit).direction)
        comparison = slopes.compare(gradient, incoming, FLOAT32)
        if self._traits.rounds and not comparison.fits(comparison.expected):
            return Outcome(name, Agreement.DELIBERATE, intent.QUANTIZES)
        if (outcome := slopes.agreement(name, comparison)).text or comparison.fits(comparison.expected):
            return outcome
        pattern = comparison.pattern()
        reason = (
            intent.of_the_gradient(gradient)
            or intent.of_the_forward(map(wide, self._tensors), slopes.middle, FLOAT32, scaled=True)
            or intent.of_the_slopes(
                slopes.ends[0][0], comparison.expected, gradient, incoming.values, has_pattern=bool(pattern)
            )
            or (None if pattern else self._excuse())
        )
        return (
            Outcome(name, Agreement.DELIBERATE, reason)
            if reason
            else comparison.outcome(name, pattern, by_element=False)
        )

    def _excuse(self) -> str | None:
        """Reasons that hold only for a difference with no pattern."""
        if self._traits.selects or self._traits.estimates:
            return "it selects, clips or samples values; record with --eager for a closer look"
        bodies, sites = _bodies(self._graph, self._node), self._graph.sites
        nodes = [node for body in bodies for node in body.nodes] or [self._node]
        if all(frame.library for node in nodes for frame in sites[node.site].stack[:1]):
            return "it is a library's, and its difference has no pattern"
        for forward in bodies[:1]:
            read = {value for node in forward.nodes for value in node.reads}
            if any(is_floating(item.dtype or "") and item.value not in read for item in forward.inputs):
                return "it takes an argument that its forward ignores, as feedback alignment does"
            counts = Counter((node.site, node.op) for node in forward.nodes)
            outside_loops = {site for (site, _), count in counts.items() if count < intent.LEAST_ITERATIONS}
            if any(node.site not in outside_loops for node in forward.nodes):
                return "its forward iterates, and it may differentiate the solution and not the steps"
        return None
