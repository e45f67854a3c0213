"""A pipeline stage learns its shapes by running on unwritten memory, and drops the results."""

from dispatchdbg.analysis import flow
from dispatchdbg.analysis.ranks.members import Member
from dispatchdbg.analysis.selection import matching
from dispatchdbg.model.events import Kind, Source
from dispatchdbg.model.findings import Finding, FindingKind


def excuse(member: Member) -> None:
    """Leftover bytes may be NaN, or so large that a kernel overflows on them. That is no fault of the run."""
    found = member.found
    for finding in [finding for finding in found.findings if _overflows_in_a_dry_run(member, finding)]:
        found.findings.remove(finding)
        found.notes.append(f"{finding.message}, but on unwritten memory with which a pipeline stage finds its shapes")


def _overflows_in_a_dry_run(member: Member, finding: Finding) -> bool:
    """Such a run lies between two of the stage's messages."""
    trace, index = member.trace, finding.index
    if finding.kind not in (FindingKind.WRONG_RESULT, FindingKind.NON_FINITE) or index is None:
        return False
    sent = [call.event.index for channel, calls in member.calls.items() if channel.route for call in calls.values()]
    stop = min((one for one in sent if one > index), default=-1)
    if max(index, *(place.index or 0 for place in finding.related), 0) > stop:
        return False  # it reached the real run, as through a running statistic
    if not any(ref.shows_non_finite for ref in trace.event(index).outputs):
        return False
    after = max((one for one in sent if one < index), default=-1)
    for value in matching(trace, kind=Kind.VALUE, after=after, before=index):
        if value.details.get("source") == Source.UNWRITTEN:
            allocation, _ = next(flow.changes(trace, value.inputs[0], value.index), (None, None))
            if allocation and allocation.op == "aten.empty_strided.default" and not allocation.details.get("direct"):
                return True
    return False
