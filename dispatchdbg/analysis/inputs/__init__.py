"""Arguments outside an op's domain, as far as a trace shows them with no replay."""

from dispatchdbg.analysis.inputs import provenance, recorded, suspects
from dispatchdbg.analysis.selection import matching
from dispatchdbg.model.events import Event, Progress, Status
from dispatchdbg.model.findings import Finding, FindingKind, Related
from dispatchdbg.model.run import State
from dispatchdbg.model.violation import Violation, is_echo
from dispatchdbg.store.reader import Trace

_MOST_TRIES = 3  # for one op on one line: each follows the data back through the trace
_MOST_FINDINGS = 20


def read_ahead(trace: Trace) -> bool:
    return suspects.Sieve.read_ahead(trace)


def examine(trace: Trace) -> list[Finding]:
    findings: list[Finding] = []
    for group in suspects.find(trace):
        if len(findings) < _MOST_FINDINGS and (finding := _first_proven(trace, group)):
            findings.append(finding)
    for event in _failed(trace):
        if not any(finding.index == event.index for finding in findings):
            violation = recorded.violation(trace, event, read_values=True)
            findings += [finding_for(trace, event, violation)] if violation else []
    return _forward_first(findings)


def finding_for(trace: Trace, event: Event, violation: Violation) -> Finding:
    finding = violation.finding_at(event)
    finding.related += provenance.trail(trace, event, violation.evidence)
    if event.status == Status.RETURNED and _finished(trace, event):
        finding.notes.append("PyTorch raised no error here, and went on with a result that cannot be relied on")
    return finding


def from_shadow(trace: Trace, findings: list[Finding]) -> list[Finding]:
    """The shadow speaks before an op runs. Only the trace knows where a value came from, and what happened next."""
    kept = []
    for finding in findings:
        if finding.kind == FindingKind.BAD_INPUT and (event := next(matching(trace, index=finding.index), None)):
            if _survived(trace, event):
                continue
            finding.related += provenance.trail(trace, event, finding.evidence)
        kept.append(finding)
    return kept


def _first_proven(trace: Trace, group: list[int]) -> Finding | None:
    for tried, index in enumerate(group[:_MOST_TRIES]):
        event = trace.event(index)
        if violation := recorded.violation(trace, event):
            finding = finding_for(trace, event, violation)
            finding.count = len(group) - tried
            return finding
    return None


def _failed(trace: Trace) -> list[Event]:
    info = trace.info
    events: list[Event] = []
    if info.failure and info.failure.index is not None:
        events += matching(trace, index=info.failure.index)
    if info.device_errors:
        events += matching(trace, progress=Progress.STARTED)
    if info.state == State.DIED:
        events += matching(trace, status=Status.RUNNING)
    return [event for event in events if event.progress != Progress.QUEUED]


def _finished(trace: Trace, event: Event) -> bool:
    unmarked = event.progress is None and event.device not in trace.info.device_errors
    return unmarked or event.progress == Progress.FINISHED


def _survived(trace: Trace, event: Event) -> bool:
    fatal = trace.info.failure is not None and trace.info.failure.index == event.index
    return event.status == Status.RAISED and not fatal and _finished(trace, event)


def _forward_first(findings: list[Finding]) -> list[Finding]:
    kept: list[Finding] = []
    for finding in sorted(findings, key=lambda one: one.index or 0):
        if forward := next((earlier for earlier in kept if is_echo(finding, earlier)), None):
            place = (finding.index, finding.op, finding.file, finding.line)
            forward.related.append(Related("symptom", "the backward op was given the same value", *place))
        else:
            kept.append(finding)
    return kept
