"""One account of several processes' traces: where a fault began, and not where it spread to."""

import copy
from collections.abc import Callable

from dispatchdbg.analysis import muting
from dispatchdbg.analysis.ranks import agreement, dry_runs, endings, replicas, results, spread
from dispatchdbg.analysis.ranks.members import Member, jobs_among, named
from dispatchdbg.model.findings import Conclusions, Finding, FindingKind
from dispatchdbg.store.paths import shown
from dispatchdbg.store.reader import Trace

__all__ = ["Member", "combine", "place"]

_MOST_NAMES = 3


def place(trace: Trace, found: Conclusions) -> None:
    """Say of one trace's findings which rank they are on, and which of them came from another."""
    member = Member(trace, found)
    if member.identity.has_peers:
        dry_runs.excuse(member)
    for finding in found.findings:
        finding.rank = member.rank
        if member.identity.has_peers:
            advice = "bisect the traces of all ranks together to see where it began"
            spread.say_it_was_received(member, finding, "so another rank may have made it", advice)


def combine(members: list[Member], *, compare_values: bool = True) -> Conclusions:
    """Each member's conclusions have been through `place`. They are used up.

    `compare_values` checks the collectives' results and the replicas, which reads every trace again.
    """
    found, jobs = Conclusions(), jobs_among(members)
    for job in jobs:
        disagree = False
        if (world_size := job[0].identity.world_size or 1) > 1:
            if missing := set(range(world_size)) - {member.rank for member in job}:
                found.inconclusive_reasons.append(
                    f"no trace of {named(missing)}, of {world_size:,}{_attempt(job, jobs)}"
                )
            disagree = agreement.examine(job, found)
            spread.Spread(job).trace_back()
            endings.examine(job, found, disagree=disagree)
        if compare_values and not disagree and job[0].rank is not None:
            results.examine(job, found)
            replicas.examine(job, found)
    for member in members:
        muting.apply(member.found, member.trace.info)
    if (count := sum(job[0].identity.has_peers for job in jobs)) > 1:
        found.notes.append(f"these traces are from {count} jobs or restarts, which were examined apart")
    found.findings = _merge_repeats(jobs)
    found.inconclusive_reasons += _once_each(members, len(jobs) > 1, lambda own: own.all_inconclusive_reasons)
    found.notes += _once_each(members, len(jobs) > 1, lambda own: own.notes)
    found.left_out = list(dict.fromkeys(what for member in members for what in member.found.left_out))
    for member in members:
        found.coverage.include(member.found.coverage)
    return found


def _attempt(job: list[Member], jobs: list[list[Member]]) -> str:
    return f", in the job of {shown(job[0].trace.path)}" if len(jobs) > 1 else ""


def _position(finding: Finding) -> tuple[bool, int, int]:
    return finding.index is None, finding.step or 0, finding.index or 0


def _merge_repeats(jobs: list[list[Member]]) -> list[Finding]:
    merged: dict[tuple[object, ...], list[tuple[Member, Finding]]] = {}
    for job in jobs:
        own = [(member, finding) for member in job for finding in member.found.findings]
        for member, finding in sorted(own, key=lambda pair: _position(pair[1])):
            is_kernel = finding.kind == FindingKind.WRONG_RESULT and not finding.spans_ops
            where = () if is_kernel else (finding.file, finding.line)
            key = (finding.kind, finding.op or finding.message, *where)
            merged.setdefault(key, []).append((member, finding))
    findings = []
    for alike in merged.values():
        member, finding = alike[0][0], copy.deepcopy(alike[0][1])
        finding.count = sum(one.count for _, one in alike)
        finding.evidence["trace"] = str(member.trace.path)
        finding.evidence["ranks"] = sorted({one.rank for one, _ in alike if one.rank is not None})
        if others := [one for one in dict.fromkeys(one for one, _ in alike) if one is not member]:
            finding.notes.append(f"the same happened in {_names(others, len(jobs) > 1)}")
        if len(jobs) > 1:
            finding.notes.append(f"this is in {shown(member.trace.path)}")
        findings.append(finding)
    return findings


def _names(members: list[Member], by_file: bool) -> str:
    if not by_file and all(member.rank is not None for member in members):
        return named(member.rank for member in members)
    rest = [f"{len(members) - _MOST_NAMES:,} more"] * (len(members) > _MOST_NAMES)
    return ", ".join([shown(member.trace.path) for member in members[:_MOST_NAMES]] + rest)


def _once_each(members: list[Member], by_file: bool, texts: Callable[[Conclusions], list[str]]) -> list[str]:
    sayers: dict[str, list[Member]] = {}
    for member in members:
        for text in texts(member.found):
            sayers.setdefault(text, []).append(member)
    return [f"{_names(who, by_file)}: {text}" for text, who in sayers.items()]
