"""Finding the op inside a compiled region or a CUDA graph that fails by itself."""

from typing import TYPE_CHECKING, Any

import torch

from dispatchdbg.model.errors import UsageError
from dispatchdbg.model.events import GRAPH, Event
from dispatchdbg.ops.call import Call
from dispatchdbg.regions.nonfinite import NonFiniteTracker, Origin
from dispatchdbg.replay.runtime.replayer import Replayer

if TYPE_CHECKING:
    from dispatchdbg.replay.runtime.regions import Prepared

Located = tuple[Event, str | None]  # an op as an event, and the forward op that it is the backward of


def failing_op(replayer: Replayer, event: Event) -> tuple[Event, Call]:
    """The first that has a bad input or a wrong kernel, or else the one that made a NaN or an Inf."""
    prepared = replayer.prepare_region(event) if GRAPH in event.details else None
    if prepared:
        from dispatchdbg.regions.eager import OpFailed
        from dispatchdbg.regions.findings import event_at
        from dispatchdbg.regions.single_ops import first_faulty_op

        try:
            replayer.regions.run_op_by_op(event, prepared.call)
        except OpFailed as failure:
            if failure.call:
                return event_at(event, prepared.call.graph, failure.place), failure.call
        if found := first_faulty_op(prepared.call, None):
            return event_at(event, prepared.call.graph, found.place), found.call
    if origin := origin_in(replayer, event, prepared=prepared):
        return origin.place[0], origin.call
    raise UsageError(f"run again by itself, nothing in {event.name} ({event.place}) fails")


def origin_in(
    replayer: Replayer, event: Event, tensor: str | None = None, prepared: "Prepared | None" = None
) -> Origin[Located] | None:
    """Of one output, or of the first that has one. The replayer has reached the event."""
    tracker = NonFiniteTracker[Located]()
    if GRAPH in event.details:
        outputs = _run_region(replayer, event, prepared or replayer.prepare_region(event), tracker)
    else:
        _run_graph(replayer, event, tracker)
        outputs = {ref.name: replayer.memory.tensor(ref) for ref in event.outputs}
    origins = (tracker.origin_of(output) for name, output in outputs.items() if tensor in (name, None))
    return next(filter(None, origins), None)


def _run_region(
    replayer: Replayer, event: Event, prepared: "Prepared", tracker: NonFiniteTracker[Located]
) -> dict[str, torch.Tensor]:
    from dispatchdbg.regions.eager import EagerRun, Place
    from dispatchdbg.regions.findings import event_at

    log = replayer.run_region(event, prepared).log if prepared.call.graph.draws else None

    def watch(place: Place, call: Call, run: Any) -> Any:
        inner = event_at(event, prepared.call.graph, place)
        return tracker.watch((inner, place.node.op if place.is_backward else None), call, run)

    return EagerRun(prepared.call, log, watch).evaluate()


def _run_graph(replayer: Replayer, event: Event, tracker: NonFiniteTracker[Located]) -> None:
    def visit(captured: Event) -> None:
        if GRAPH in captured.details:
            outputs = _run_region(replayer, captured, replayer.prepare_region(captured), tracker)
        else:
            call = replayer.prepare(captured)
            outputs = tracker.watch(
                (captured, None), call, lambda: replayer.execute_with_fallback(captured, call), dict
            )
        replayer.keep(captured, outputs)
        for ref in captured.outputs:
            if ref.storage and ref.name in outputs:
                tracker.moved(outputs[ref.name], replayer.memory.tensor(ref))

    replayer.step(event, visit, lambda *_: None)
