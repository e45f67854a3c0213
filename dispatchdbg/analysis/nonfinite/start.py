"""The start of a failure: the jump that came before an overflow, often by some steps."""

from dispatchdbg.analysis.history import jumps, sources
from dispatchdbg.analysis.history.series import History
from dispatchdbg.analysis.nonfinite.reasons import DIVERGED
from dispatchdbg.model.findings import Finding
from dispatchdbg.store.reader import Trace

_MOST_EVENTS = 1_000_000  # that are read, so that the report's cost does not grow with the job


def add_to(trace: Trace, finding: Finding) -> None:
    """The finding stays on the op that made the NaN or Inf, which is proven. What led there is only likely."""
    if finding.index is None or finding.evidence["cause"] != "computed":
        return
    history = History(trace, trace.batches_between(finding.index - _MOST_EVENTS, finding.index))
    step = history.step_at(finding.index, finding.phase)
    jump = jumps.lasting_until(history, step, finding.index)
    origin = None
    if jump and jump.at >= 0:
        origin = sources.origin_of(history, jump.step, trace.event(jump.at))
    elif not jump and (history.steps < step).sum() >= jumps.LEAST_STEPS:  # it may have failed in the same step
        origin = sources.origin_of(history, step, trace.event(finding.index))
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
