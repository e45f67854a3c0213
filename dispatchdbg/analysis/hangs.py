"""An op that did not finish. The watcher times it, and the trace says whether it finished in the end."""

from dispatchdbg.analysis.progress import describe_inputs, enclosing, neighbours
from dispatchdbg.analysis.selection import matching
from dispatchdbg.model.events import WAITS_FOR, Event, Progress, Status
from dispatchdbg.model.findings import Conclusions, Finding, FindingKind, Related
from dispatchdbg.store.reader import Trace


def examine(trace: Trace, found: Conclusions) -> bool:
    """Whether the trace ends in a hang."""
    index, seconds = trace.info.hang.get("index"), trace.info.hang.get("seconds")
    event = next(matching(trace, index=index), None) if isinstance(index, int) else None
    if event is None or trace.info.is_dead(event.device):
        return False
    # An op that was interrupted, and so ended the recording, never did finish.
    interrupted = trace.info.failure is not None and trace.info.failure.index == event.index
    if event.progress not in (Progress.STARTED, Progress.QUEUED) and event.status != Status.RUNNING and not interrupted:
        found.notes.append(f"{event.name} ({event.place}) stalled for over {seconds:g} s, and then finished")
        return False
    finding = _finding(trace, event, f"did not finish in {seconds:g} s")
    finding.evidence["seconds"] = seconds
    finding.related += [
        Related.at(other, "surfaced", f"thread {other.thread} is waiting in {other.name}")
        for other in matching(trace, status=Status.RUNNING, after=event.index)
        if other.computes
    ]
    found.findings.append(finding)
    return True


def _finding(trace: Trace, event: Event, late: str) -> Finding:
    if event.progress == Progress.QUEUED:
        where, places = neighbours(trace, event.details.get(WAITS_FOR) or [event.device or ""])
        message = f"a launch outside the dispatcher, or a wait for one, {late}{where}"
        finding = Finding(FindingKind.HANG.value, message, step=event.step, related=places)
        finding.help.append("look for a collective that another rank never joined, or a kernel launched directly")
        return finding
    # Until an op returns its end mark is not queued, so it may as well be stuck on the host.
    place = f" on {event.device}" if event.progress == Progress.STARTED and event.status == Status.RETURNED else ""
    finding = Finding.at(event, FindingKind.HANG, f"{event.name} {late}{place}", details=describe_inputs(event))
    finding.related += enclosing(trace, event)
    return finding
