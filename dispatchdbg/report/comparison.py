"""The answer that a diff gives."""

from typing import Any

from dispatchdbg.model.comparison import Comparison
from dispatchdbg.report import text
from dispatchdbg.report.console import Line, labelled, note_line
from dispatchdbg.report.report import VERDICT_STYLES, Report
from dispatchdbg.store.paths import shown
from dispatchdbg.store.reader import Trace


class DiffReport(Report):
    """Where two runs part, why, and what differs in their environments."""

    def __init__(self, a: Trace, b: Trace, found: Comparison) -> None:
        super().__init__(a, found, replayed=True)
        self._paths, self._found = {"a": shown(a.path), "b": shown(b.path)}, found
        self.environment = found.environment

    def to_json(self) -> dict[str, Any]:
        return {**super().to_json(), "environment": self.environment}

    def source(self, file: str | None, line: int | None) -> str | None:
        return self._found.sources.get((file, line))

    def lines(self) -> list[Line]:
        """The set-up comes first, since it is the likeliest cause of whatever follows."""
        heading = f"A is {self._paths['a']}, B is {self._paths['b']}{'; their set-ups differ' * bool(self.environment)}"
        lines, width = [labelled("runs", "bold", heading)], max(map(len, self.environment), default=0)
        for name, (left, right) in self.environment.items():
            lines.append([(f"   {name:<{width}}  ", ""), ("A: ", "dim"), (left, ""), ("  B: ", "dim"), (right, "")])
        lines.append([])
        for finding in self.findings:
            lines += [*text.finding_lines(finding, self.source), []]
        return [*lines, *(note_line(note) for note in self.notes), *self._closing_lines()]

    def summary(self) -> str:
        coverage, how = self.coverage, "bit for bit" if self._found.bitwise else "by their sums"
        summary = (
            f"compared {text.counted(coverage.checked, 'pair')} of ops {how}; {coverage.matched:,} have the same bits"
        )
        if reasons := [f"{count:,} {reason}" for reason, count in coverage.unchecked.most_common()]:
            summary += f"; not compared: {', '.join(reasons)}"
        return summary

    def _closing_lines(self) -> list[Line]:
        summary = f"{text.counted(len(self.findings), 'finding')}; {self.summary()}"
        lines = [labelled(f"dispatchdbg: {self.verdict}", VERDICT_STYLES[self._verdict], summary)]
        for finding in self.findings[-1:]:
            command = text.command("show", self._paths[finding.evidence["run"]], "--op", finding.index)
            lines.append(labelled("next", "bold", command))
        return lines
