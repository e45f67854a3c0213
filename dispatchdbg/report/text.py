"""Findings and coverage as lines, in the shape of rustc's errors."""

import shlex
from collections.abc import Callable
from pathlib import PurePath

from dispatchdbg.model.coverage import Coverage, Reason, Unchecked
from dispatchdbg.model.events import Phase, short_name
from dispatchdbg.model.findings import Finding
from dispatchdbg.report.console import Line, help_line, note_line
from dispatchdbg.store.paths import shown

SourceOf = Callable[[str | None, int | None], str | None]
_GUTTER = "bold blue"
_MOST_NAMED = 5  # unchecked ops for each reason; the JSON has them all


def command(*words: object) -> str:
    return shlex.join(["dispatchdbg", *map(str, words)])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def arrow(file: str | None, line: int | None, after: str) -> Line:
    where = f"{shown(file)}:{line}" if file else "an unknown line"
    return [("  --> ", _GUTTER), (where, ""), (f"  {after}", "dim")]


def finding_lines(finding: Finding, source: SourceOf) -> list[Line]:
    lines: list[Line] = [[(f"error[{finding.kind}]", "bold red"), (f": {finding.message}", "bold")]]
    if finding.index is not None:
        parts = [f"step {finding.step}", f"op {finding.index}", short_name(finding.op or "")]
        parts = [f"rank {finding.rank}"] * (finding.rank is not None) + parts
        parts += [f"in {finding.module}"] if finding.module else []
        is_own_line = finding.evidence.get("stage") in ("backward", "recomputation")  # the line itself ran in backward
        where = "in backward" if is_own_line else "in the backward of this line"
        parts += [where] if finding.phase == Phase.BACKWARD else []
        lines.append(arrow(finding.file, finding.line, f"({', '.join(parts)})"))
    elif finding.file:
        lines.append(arrow(finding.file, finding.line, ""))
    if text := source(finding.file, finding.line):
        lines.append([(f"{finding.line} | ", _GUTTER), (text, "")])
    lines += [[(f"   {detail}", "")] for detail in finding.details]
    for place in finding.related:
        lines.append(note_line(place.message))
        if place.file:
            lines.append(arrow(place.file, place.line, (source(place.file, place.line) or "").strip()))
    repeats = [f"this happened {finding.count:,} times; the first is shown"] if finding.count > 1 else []
    lines += [note_line(note) for note in (*finding.notes, *repeats)]
    return lines + [help_line(advice) for advice in finding.help]


def unchecked_notes(unchecked: list[Unchecked]) -> list[str]:
    """For each reason: the ops that have it, and the remedy."""
    by_reason: dict[Reason, list[Unchecked]] = {}
    for one in unchecked:
        by_reason.setdefault(one.reason, []).append(one)
    notes = []
    for reason, ops in by_reason.items():
        names = [_calls(one) for one in ops[:_MOST_NAMED]]
        if rest := sum(one.count for one in ops[_MOST_NAMED:]):
            names.append(f"and {rest:,} more")
        notes.append(f"not checked: {', '.join(names)}: {reason.value.what}; {reason.value.remedy}")
    return notes


def _calls(ops: Unchecked) -> str:
    if ops.op is None:
        return counted(ops.count, "op")
    text = short_name(ops.op)
    for word, file, line in (("at", ops.file, ops.line), ("from", ops.caller_file, ops.caller_line)):
        text += f" {word} {PurePath(file).name}:{line}" if file else ""
    return f"{text} ({counted(ops.count, 'call')})"


def coverage_text(coverage: Coverage) -> str:
    text = f"checked {coverage.checked:,} of {counted(coverage.total, 'computing op')} against the reference"
    if coverage.sampled:
        text += f" ({coverage.sampled:,} on slices)"
    if coverage.graph_nodes:
        text += f", with {coverage.graph_nodes_checked:,} of {counted(coverage.graph_nodes, 'node')} in graphs"
    if coverage.matched or coverage.close:
        text += f"; {coverage.matched:,} replayed to the recorded bits"
        text += f", {coverage.close:,} more to within rounding" if coverage.close else ""
    if reasons := [f"{count:,} {reason}" for reason, count in coverage.unchecked.most_common() if count]:
        text += f"; not checked: {', '.join(reasons)}"
    return text
