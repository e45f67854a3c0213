"""What is being exported: a report, and the run that its page shows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dispatchdbg.analysis.arrays import Array, inverse
from dispatchdbg.analysis.diff import Differ
from dispatchdbg.analysis.diff.columns import Run
from dispatchdbg.model.events import Event
from dispatchdbg.model.findings import Finding, Related
from dispatchdbg.replay.bisect import bisect
from dispatchdbg.report import text
from dispatchdbg.report.comparison import DiffReport
from dispatchdbg.report.progress import progress_bar
from dispatchdbg.report.report import Report
from dispatchdbg.store.reader import Trace


@dataclass
class Subject:
    report: Report
    summary: str  # of what was and was not checked
    source: text.SourceOf
    run: Run
    errors: Array  # for each of the run's ops; NaN where none was measured
    other: Run | None = None  # of a diff
    partners: Array | None = None  # each op's row in the other run, or -1

    @property
    def runs(self) -> list[Run]:
        return sorted(filter(None, (self.run, self.other)), key=lambda run: run.label)

    def index_in(self, run: Run, finding: Finding, place: Related | None = None) -> int | None:
        """Where a finding, or a place that belongs to it, is among a run's events."""
        if self.other is None:
            return (place or finding).index
        if place is None:
            return finding.evidence.get(run.label)
        owner = finding.evidence.get("related_runs", {}).get(place.role, finding.evidence["run"])
        return place.index if owner == run.label else None

    def indices_in(self, run: Run, finding: Finding) -> list[int]:
        found = (self.index_in(run, finding, place) for place in (None, *finding.related))
        return list(dict.fromkeys(index for index in found if index is not None))

    def row_of(self, index: int) -> int | None:
        """Among the ops that compute."""
        ops = self.run.ops
        row = int(np.searchsorted(ops.index, index)) if ops.size else 0
        return row if row < ops.size and ops.index[row] == index else None

    def partner(self, row: int) -> Event | None:
        if self.other is None or self.partners is None or self.partners[row] < 0:
            return None
        return self.other.event(int(self.partners[row]))


def of_trace(trace: Trace, device: str | None, replay: bool, imports: Sequence[str]) -> Subject:
    report = bisect(trace.path, device, replay, imports, exhaustive=False)
    with progress_bar("reading", len(trace)) as progress:
        run = Run(trace, "a", progress)
    errors = np.full(run.ops.size, np.nan, np.float32)
    shadowed = trace.columns("index", "divergence").drop_null()
    replayed = np.array(list(report._divergences), np.int64), np.array(list(report._divergences.values()))
    for indices, ratios in ((shadowed["index"].to_numpy(), shadowed["divergence"].to_numpy()), replayed):
        if run.ops.size:
            rows = np.minimum(np.searchsorted(run.ops.index, indices), run.ops.size - 1)
            with np.errstate(over="ignore"):
                errors[rows] = np.fmax(errors[rows], ratios)
    return Subject(report, text.coverage_text(report.coverage), trace.info.source, run, errors)


def of_diff(a: Trace, b: Trace) -> Subject:
    with progress_bar("comparing", len(a) + len(b)) as progress:
        differ = Differ(a, b, progress)
        report = DiffReport(a, b, differ.compare())
    side = int(any("a" not in finding.evidence for finding in report.findings))
    run, other = differ.runs[side], differ.runs[1 - side]
    errors, partners = np.full(run.ops.size, np.nan, np.float32), None
    if run.writes.size and other.writes.size:
        pairs, drift = differ.pairs, differ.drift
        partners = inverse(pairs.ops[side], pairs.ops[1 - side], run.ops.size)
        np.fmax.at(errors, drift.ops[side], drift.error)
    return Subject(report, report.summary(), report.source, run, errors, other, partners)
