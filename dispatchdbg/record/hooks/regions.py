"""Calls of compiled regions, each as one event that names its stored graph."""

import sys
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from dispatchdbg import torch_compat
from dispatchdbg.model.events import COMPILED_REGION, GRAPH, NO_GRAPH, Access
from dispatchdbg.model.graph import OF_BASE, OF_INPUT, OF_OUTPUT, input_name
from dispatchdbg.record.core import BACKWARD, Launch, OpenEvent, Position, Results, Stores
from dispatchdbg.record.hooks.front_end import FrontEnd, device_of
from dispatchdbg.record.hooks.table import threads_in_regions
from dispatchdbg.regions.region import Region

_COMPILED_EARLIER = "it was compiled before the recording began: call torch.compiler.reset() first"
_UNTRACED_GRADIENTS = "its gradients could not be matched to the tensors of its graph"


class _Forward(NamedTuple):
    """Rides on the autograd node of a region's call, for its backward to find."""

    region: Region
    event: int
    at: Position
    recording: object
    segment: object


class _Calling(threading.local):
    refusal = _COMPILED_EARLIER  # why the forward that this thread is calling has no stored graph


class RegionHooks:
    """A forward is recorded as dynamo calls it, and a backward as AOT autograd calls Inductor's code for it."""

    def __init__(self, front_end: FrontEnd) -> None:
        self._front_end, self._recorder, self._session = front_end, front_end.recorder, front_end.session
        self._calling = _Calling()
        self._described: set[Region] = set()  # whose source lines the trace has
        self._token = object()  # an autograd node may outlive the recording, and must not keep it alive

    def forward_called(self, region: Region, compiled: Callable[..., Any], args: Sequence[Any]) -> Any:
        if region.graph is None:
            return self._without_graph(region, compiled, args)
        values, mutated = [*args, *region.captured], set(region.graph.mutated)
        inputs = {
            input_name(at): (value, Access.UPDATE if at in mutated else Access.READ)
            for at, value in enumerate(values)
            if isinstance(value, torch.Tensor)
        }
        numbers = {input_name(at): value for at, value in enumerate(args) if not isinstance(value, torch.Tensor)}
        launch = Launch(
            COMPILED_REGION, region.device, tuple((name, access) for name, (_, access) in inputs.items()),
            Results.ALL, stores=Stores.ALL, is_replayed=region.is_built_in, draws=region.draws, subject=region,
        )  # fmt: skip

        def run(event: OpenEvent) -> Any:
            first_node = torch_compat.next_sequence_number()
            try:
                results = compiled(*args)
            except torch_compat.RecomputationEnds as signal:
                return signal  # that is how checkpointing ends a recomputation, and no failure
            if event.index >= 0 and torch_compat.next_sequence_number() > first_node:
                with self._session.guarded():
                    self._link(region, event, values, results, first_node)
            return results

        at = self._front_end.locator.position(sys._getframe())
        results = self._record(launch, [tensor for tensor, _ in inputs.values()], numbers, at, run)
        if isinstance(results, torch_compat.RecomputationEnds):
            raise results
        return results

    def _without_graph(self, region: Region, compiled: Callable[..., Any], args: Sequence[Any]) -> Any:
        """`graph_called` records it."""
        self._calling.refusal = region.refusal
        try:
            return compiled(*args)
        finally:
            self._calling.refusal = _COMPILED_EARLIER

    def _record(
        self, launch: Launch, tensors: list[torch.Tensor], numbers: dict[str, Any], at: Position,
        run: Callable[[OpenEvent], Any],
    ) -> Any:  # fmt: skip
        graph = None
        with self._session.guarded():
            if (region := launch.subject) not in self._described:
                self._described.add(region)
                self._session.add_sources(region.sources)
            graph = self._recorder.store_graph(region, region.data, at)

        def run_with_graph(event: OpenEvent) -> Any:
            if event.index >= 0 and graph is not None:
                with self._session.guarded():
                    self._recorder.annotate(event, **{GRAPH: graph})
            threads_in_regions.add(thread := threading.get_ident())
            try:
                return run(event)
            finally:  # the rest of an enclosing region then runs with the hooks, which only costs time
                threads_in_regions.discard(thread)

        with self._front_end.suspended():
            return self._recorder.record(launch, tensors, numbers, at, run_with_graph)

    def _link(self, region: Region, event: OpenEvent, inputs: list[Any], results: Any, first_node: int) -> None:
        self._front_end.locator.nodes_made(event, first_node)
        assert region.graph is not None
        candidates = [(f"{OF_OUTPUT}[{at}]", _edge(value)) for at, value in enumerate(results)]
        candidates += [(f"{OF_BASE}[{at}]", _edge(torch_compat.base_of(value))) for at, value in enumerate(results)]
        for at in region.graph.mutated:  # AOT autograd copies the new value in
            copy = inputs[at].grad_fn
            candidates += [(f"{OF_INPUT}[{at}]", edge) for edge in (copy.next_functions[1:] if copy else ())]
        slots: dict[int, str] = {}
        for name, (node, output) in candidates:
            is_new = node is not None and first_node <= torch_compat.sequence_number_of(node) < 2**63
            if is_new and isinstance(node, torch.autograd.function.BackwardCFunction):
                slots.setdefault(output, name)
                node._dispatchdbg = _Forward(region, event.index, event.at, self._token, event.writer)  # type: ignore[attr-defined]
                found = node
        if slots and region.tangents is None:
            wanted = [item.requires_grad for item in region.graph.inputs]
            region.tangents = sorted(slots.items()) if list(found.needs_input_grad) == wanted else []

    def graph_called(self, original: Callable[..., Any], graph: Any, arguments: list[Any]) -> Any:
        """Inductor's code: of a backward, or of a forward that has no stored graph."""
        if not self._front_end.is_recording_here():
            return original(graph, arguments)
        is_backward, node = (
            getattr(graph, "fx_kwargs", {}).get("is_backward", True),
            torch_compat.current_autograd_node(),
        )
        forward: _Forward | None = getattr(node, "_dispatchdbg", None) if is_backward else None
        mutated = getattr(graph, "mutated_input_idxs", range(len(arguments)))
        is_ours = forward is not None and forward.recording is self._token
        if forward and is_ours and not mutated and _ends_with_tangents(arguments, forward.region, node):
            return self._backward(forward, arguments, lambda _: original(graph, arguments))
        inputs = {
            input_name(at): (value, Access.UPDATE if at in mutated else Access.READ)
            for at, value in enumerate(arguments)
            if torch.is_tensor(value)
        }

        def work() -> Any:
            with self._session.guarded():
                if (event := self._recorder.current) and not self._session.options.light:
                    of_backward = _UNTRACED_GRADIENTS if forward else "its forward has none"
                    self._recorder.annotate(event, **{NO_GRAPH: of_backward if is_backward else self._calling.refusal})
            return original(graph, arguments)

        results = Results.ANYWHERE if is_backward else Results.NEW
        with self._front_end.suspended():
            return self._front_end.launch(COMPILED_REGION, device_of(inputs), inputs, work, results=results)

    def _backward(self, forward: _Forward, arguments: list[Any], run: Callable[[OpenEvent], Any]) -> Any:
        """A replay runs the forward again, so it needs none of the tensors that were saved."""
        region, tensors = forward.region, list(filter(torch.is_tensor, arguments))
        tangents = [name for _, name in region.tangents or ()]
        saved = len(tensors) - len(tangents)
        launch = Launch(
            COMPILED_REGION, region.device, _backward_inputs(saved, *tangents), Results.ANYWHERE,
            stores=Stores.ALL, unneeded=saved,
            is_replayed=region.is_built_in and self._recorder.is_in_segment(forward.segment), subject=region,
        )  # fmt: skip
        at = Position(forward.at.site, BACKWARD, forward.event, self._recorder.step)
        return self._record(launch, tensors, {}, at, run)


@lru_cache
def _backward_inputs(saved: int, *tangents: str) -> tuple[tuple[str, Access], ...]:
    return tuple((name, Access.READ) for name in (*(f"saved[{at}]" for at in range(saved)), *tangents))


def _edge(value: Any) -> tuple[Any, int]:
    return (value.grad_fn, value.output_nr) if isinstance(value, torch.Tensor) else (None, 0)


def _ends_with_tangents(arguments: list[Any], region: Region, node: Any) -> bool:
    if not region.tangents:
        return False
    shapes, last = torch_compat.gradient_shapes(node), arguments[-len(region.tangents) :]
    return [list(getattr(value, "shape", [None])) for value in last] == [shapes[at] for at, _ in region.tangents]
