"""The start of a failure: the jump that came before an overflow, often by some steps."""

import itertools

from dispatchdbg.analysis.history import jumps, sources
from dispatchdbg.analysis.history.series import History
from dispatchdbg.analysis.history.window import Window
from dispatchdbg.analysis.nonfinite.reasons import DIVERGED
from dispatchdbg.model.events import Event
from dispatchdbg.model.findings import Finding
from dispatchdbg.store.reader import Trace

_MOST_EVENTS = 1_000_000  # that are read, so that the report's cost does not grow with the job
_MOST_JUMPS = 8  # that are tried


def _first_jump(history: History, step: int, failed: Event) -> tuple[jumps.Jump | None, sources.Origin | None]:
    for jump in itertools.islice(jumps.lasting_until(history, step, failed.index), _MOST_JUMPS):
        if jump.at < 0:
            return jump, None
        event = history.trace.event(jump.at)
        origin = sources.origin_of(history, jump.step, event)
        if _may_have_led_to(history, jump.step, origin.event if origin else event, step, failed):
            return jump, origin
    return None, None


def _may_have_led_to(history: History, first: int, start: Event, step: int, failed: Event) -> bool:
    """The op that failed must depend on the jump, and on something abnormal that its own step read or computed.

    So an evaluation on odd data is not blamed, nor a spike that the optimizer absorbed.
    """
    window = Window(history, first, failed.index)
    if not window.is_earlier.any():  # too much lies between them to tell
        return True
    indices = window.writes["index"]
    # No op reads a loss, but its backward reads what it read.
    if not any(start.index in (indices[at], forward) for at, forward in window.ancestors(failed)):
        return False
    links = window.has_jumped | (indices >= history.span_of(step)[0])
    return first == step or any(window.has_jumped[at] for at, _ in window.ancestors(failed, links))


def add_to(trace: Trace, finding: Finding) -> None:
    """The finding stays on the op that made the NaN or Inf, which is proven. What led there is only likely."""
    if finding.index is None or finding.evidence["cause"] != "computed":
        return
    history = History(trace, trace.batches_between(finding.index - _MOST_EVENTS, finding.index))
    step = history.step_at(finding.index, finding.phase)
    failed = trace.event(finding.index)
    jump, origin = _first_jump(history, step, failed)
    if not jump and (history.steps < step).sum() >= jumps.LEAST_STEPS:  # it may have failed in the same step
        origin = sources.origin_of(history, step, failed)
        is_itself = origin and origin.event.index == finding.index
        if origin and not origin.held and (is_itself or abs(origin.value) < jumps.FACTOR * origin.usual):
            return
        origin = origin._replace(output=None) if origin and is_itself else origin
    if not (jump or origin):
        return
    first = jump.step if jump else step
    if origin:
        places, first = origin.places(trace), min(first, history.step_at(origin.event.index, origin.event.phase))
        places[0].message = f"the first abnormal jump is in step {first}: {places[0].message}"
        at = sum(place.role == "caller" for place in finding.related)
        finding.related[at:at] = places
    held = origin.held[0] if origin and origin.held else None
    finding.evidence["start"] = {"step": first, "value": held and held.value, "rows": held and held.rows}
    if origin and origin.output:  # for the replay, which can tell the rows
        finding.evidence["start"] |= {
            "index": origin.event.index,
            "output": origin.output.name,
            "limit": abs(origin.value) / jumps.FACTOR,
        }
    finding.message += f"; it started in step {first}" * (first != step)
    finding.notes += [f"{jump}{', whose events were dropped' * (jump.at < 0)}"] if jump else []
    if origin and origin.is_data:
        finding.help = [advice for advice in finding.help if advice != DIVERGED]
        finding.help.insert(0, f"look at the data of step {first}: that value does not come from the model")
