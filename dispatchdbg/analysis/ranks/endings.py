"""When one rank stops, the others fail in their next collective, or their launcher kills them. That is one fault."""

import math
import re

from dispatchdbg.analysis.ranks import agreement
from dispatchdbg.analysis.ranks.members import Call, Member, named
from dispatchdbg.analysis.selection import matching
from dispatchdbg.model.events import Kind
from dispatchdbg.model.findings import Conclusions, Finding, FindingKind, Related
from dispatchdbg.model.run import State

_LOST_PEER = re.compile(r"^Dist\w*Error|gloo|NCCL|Connection (closed|reset)|[Tt]imed out")
_ENDINGS = (FindingKind.CRASH, FindingKind.HANG, FindingKind.OP_ERROR)


def _in_collective(finding: Finding) -> bool:
    namespace = (finding.op or "").partition(".")[0]
    return finding.kind in _ENDINGS and "c10d" in namespace and "absent" not in finding.evidence


def _lost_a_peer(member: Member) -> bool:
    failure = member.trace.info.failure
    if failure:
        return bool(_LOST_PEER.search(failure.error))
    return any(map(_in_collective, member.found.findings))


def _ended_badly(member: Member) -> bool:
    info = member.trace.info
    return bool(info.failure or info.device_errors or info.state == State.DIED)


def _ended_at(member: Member) -> float:
    ended = member.trace.info.environment.get("ended")
    return ended if isinstance(ended, float) else math.inf


def examine(job: list[Member], found: Conclusions, *, disagree: bool) -> None:
    if disagree:
        _excuse(job, None, "after the ranks disagreed", found)
        return
    failed = [member for member in job if _ended_badly(member) and not _lost_a_peer(member)]
    first = min(failed, key=lambda member: (_ended_at(member), member.trace.info.state == State.DIED), default=None)
    absent = _find_absent(job, found)
    if absent:
        _excuse(job, absent, f"after {absent.name} left", found)
    elif first and (first.trace.info.state != State.DIED or _ended_at(first) < math.inf or len(failed) == 1):
        _excuse(job, first, f"after {first.name} did", found)


def _excuse(job: list[Member], culprit: Member | None, when: str, found: Conclusions) -> None:
    stopped = [
        member
        for member in job
        if member is not culprit and (_lost_a_peer(member) or member.trace.info.state == State.DIED)
    ]
    for member in stopped:
        own = member.found
        own.findings[:] = [one for one in own.findings if not (_in_collective(one) or one.kind == FindingKind.CRASH)]
        own.ending = None
    if stopped:
        # Whatever ended the job is a finding, or else keeps it from being called clean.
        text = f"{named(member.rank for member in stopped)} stopped {when}"
        (found.notes if any(member.found.findings for member in job) else found.inconclusive_reasons).append(text)


def _find_absent(job: list[Member], found: Conclusions) -> Member | None:
    """A rank that ended in good order, and left others waiting for it. Any other that is behind gets a note."""
    culprit = None
    for collectives in agreement.aligned(job):
        latest = {member: call for calls in collectives for member, call in calls}
        channel = collectives[0][0][1].channel
        inside = [member for member in job if member.rank in channel.ranks]
        reached = min((latest[member].sequence if member in latest else 0 for member in inside), default=math.inf)
        calls = next((calls for calls in collectives if calls[0][1].sequence > reached), [])
        waiting = [member for member, _ in calls]
        stuck = [member for member in waiting if _ended_badly(member) or member.trace.info.state == State.LIVE]
        if not stuck or not agreement.numbers_alike(list(latest.items())):
            continue
        behind, call = [member for member in inside if member not in waiting], calls[0][1]
        left = [member for member in behind if member.trace.info.state == State.ENDED and not _ended_badly(member)]
        if left and any(map(_lost_a_peer, stuck)):
            culprit = left[0]
            waiting[0].add(_never_joined(left, waiting, call))
        else:
            found.notes.append(
                f"{named(member.rank for member in behind)} did not reach {call.title} ({call.family} at "
                f"{call.event.location}), which {named(member.rank for member in waiting)} had called"
            )
    return culprit


def _never_joined(left: list[Member], waiting: list[Member], call: Call) -> Finding:
    message = (
        f"{named(member.rank for member in left)} ended without joining {call.title}, "
        f"the {call.family} that {named(member.rank for member in waiting)} called"
    )
    finding = Finding.at(call.event, FindingKind.HANG, message)
    finding.evidence = {
        "collective": {"group": call.channel.group, "sequence": call.sequence},
        "absent": [member.rank for member in left],
    }
    if last := next(matching(left[0].trace, kind=Kind.OP, backward=True), None):
        finding.related.append(Related.at(last, "peer", f"the last op of {left[0].name} was {last.name}"))
    finding.help.append("look for ranks with different numbers of batches, or a collective inside a branch")
    return finding
