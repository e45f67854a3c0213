"""The answer that a recording or a bisect gives."""

import html
import re
from collections.abc import Sequence
from typing import Any

from dispatchdbg.model.coverage import DOES_NOT_FIT, Coverage
from dispatchdbg.model.events import GRAPH_REPLAY
from dispatchdbg.model.findings import Conclusions, Finding, FindingKind, Verdict
from dispatchdbg.report import console, names, text
from dispatchdbg.report.console import Line, labelled, note_line
from dispatchdbg.store.paths import shown
from dispatchdbg.store.reader import Trace

JSON_VERSION = 1
_EXIT_STATUS = {Verdict.CLEAN: 0, Verdict.FOUND: 1, Verdict.INCONCLUSIVE: 125}
VERDICT_STYLES = {Verdict.CLEAN: "bold green", Verdict.FOUND: "bold red", Verdict.INCONCLUSIVE: "bold yellow"}


def _shows_alone(finding: Finding) -> bool:
    """Whether running the op by itself, on this machine, can be expected to show the fault."""
    if finding.op == GRAPH_REPLAY or finding.spans_ops:
        return False
    if finding.kind in (FindingKind.DEVICE_FAULT, FindingKind.CRASH, FindingKind.OP_ERROR):
        return bool(finding.evidence.get("reproduced"))
    if finding.kind == FindingKind.WRONG_RESULT:
        return "recorded" not in finding.evidence  # known only by its digest, from another machine
    return finding.kind in (FindingKind.BAD_INPUT, FindingKind.NON_FINITE)


class Report:
    """Findings, cause first, with what was and was not checked. It renders itself in a terminal or a notebook."""

    def __init__(
        self,
        trace: Trace,
        conclusions: Conclusions,
        *,
        replayed: bool,
        just_recorded: bool = False,
        is_last: bool = True,
        replay_flags: Sequence[str] = (),
    ) -> None:
        self._replay_flags = replay_flags  # the next command needs the same device and imports
        self._has_values = trace.files.values.exists() and not trace.info.options.get("light")
        self._path, self._info = trace.path, trace.info
        self._replayed, self._just_recorded = replayed, just_recorded
        self._is_last = is_last  # if another report follows, that one gives the next command
        self._divergences: dict[int, float] = {}  # by op, from the replay; `export` plots them
        for finding in conclusions.findings:
            names.add_to(finding, trace)
        self._conclude(conclusions)

    def _conclude(self, conclusions: Conclusions) -> None:
        self._conclusions, self._verdict = conclusions, conclusions.verdict
        self.verdict: str = self._verdict.value
        self.findings: list[Finding] = conclusions.findings
        # Beside a finding, or before the replay, the last line says enough of the ops that are unchecked wholesale.
        wholesale = self._replayed and not self.findings
        unchecked = [one for one in conclusions.coverage.unchecked_ops if one.prevents_clean and (one.op or wholesale)]
        self.notes: list[str] = [
            *conclusions.all_inconclusive_reasons,
            *text.unchecked_notes(unchecked),
            *conclusions.notes,
        ]
        self.coverage: Coverage = conclusions.coverage

    @property
    def exit_status(self) -> int:
        return _EXIT_STATUS[self._verdict]

    def to_json(self) -> dict[str, Any]:
        return {
            "version": JSON_VERSION,
            "verdict": self.verdict,
            "findings": [finding.to_json() for finding in self.findings],
            "notes": self.notes,
            "coverage": self.coverage.to_json(),
        }

    def lines(self) -> list[Line]:
        lines: list[Line] = []
        for finding in self.findings:
            lines += [*text.finding_lines(finding, self._info.source), []]
        # A recording has just printed its own warnings.
        notes = [note for note in self.notes if not (self._just_recorded and note in self._info.notes)]
        return [*lines, *(note_line(note) for note in notes), *self._closing_lines()]

    def brief_lines(self) -> list[Line]:
        return [
            *(text.finding_lines(finding, self._info.source)[0] for finding in self.findings),
            *self._closing_lines(),
        ]

    def _closing_lines(self) -> list[Line]:
        found = text.counted(len(self.findings), "finding")
        if self._just_recorded and not self._info.shadow:
            summary = f"recorded {text.counted(self.coverage.total, 'computing op')} in {self._where()}; "
            summary += f"{found} with no replay; results are not yet checked against the reference"
            if any(DOES_NOT_FIT in note for note in self._info.notes):  # the warning may be far up the log
                summary += "; some tensors did not fit in the trace, so check their ops with --spot-check or --shadow"
            closing = labelled("dispatchdbg", "bold", summary)
        else:
            summary = f"{found}; {text.coverage_text(self.coverage)}"
            if left_out := self._conclusions.left_out:
                summary += f"; left out at your request: {'; '.join(left_out)}"
            closing = labelled(f"dispatchdbg: {self.verdict}", VERDICT_STYLES[self._verdict], summary)
        following = self._next_command() if self._is_last else None
        return [closing, *([labelled("next", "bold", following)] if following else [])]

    def _where(self) -> str:
        return shown(self._path)

    def _next_command(self) -> str | None:
        path = shown(self._path)
        if not self._replayed and not self._info.options.get("light"):
            every_rank = re.sub(r"\.rank\d+(?=(\.restart\d+)?\.arrow$)", ".rank*", path)
            return text.command("bisect", every_rank, *self._replay_flags)
        if self.findings and "held_bytes" in self.findings[0].evidence:
            return text.command("show", path, "--memory")
        if self.findings and (first := self.findings[0]).index is not None:
            if self._has_values and _shows_alone(first):
                return text.command("repro", path, "--op", first.index, "-o", "repro", *self._replay_flags)
            return text.command("show", path, "--op", first.index)
        return None if self._verdict == Verdict.CLEAN else text.command("show", path)

    def __str__(self) -> str:
        return console.plain(self.lines())

    __repr__ = __str__

    def __rich__(self) -> object:
        return console.styled(self.lines())

    def _repr_html_(self) -> str:
        colours = {"red": "#d73a49", "green": "#22863a", "yellow": "#b08800", "blue": "#0366d6", "cyan": "#1b7c83"}

        def span(content: str, style: str) -> str:
            rules = [
                f"color:{colours[word]}" if word in colours else "font-weight:bold"
                for word in style.split()
                if word != "dim"
            ]
            return f'<span style="{";".join(rules)}">{html.escape(console.escaped(content))}</span>'

        return "<pre>" + "\n".join("".join(span(*part) for part in line) for line in self.lines()) + "</pre>"
