"""The report that ends every recording: what the trace shows with no replay."""

from collections.abc import Sequence
from pathlib import Path

from dispatchdbg.analysis import capturing, muting, ranks
from dispatchdbg.analysis.evidence import examine
from dispatchdbg.model.findings import Conclusions
from dispatchdbg.report.job import JobReport
from dispatchdbg.report.report import Report
from dispatchdbg.store.reader import Trace


def report_of(trace: Trace, run: str, found: Conclusions | None = None, *, is_last: bool = True) -> Report | None:
    """None if another run has taken the path since. `found` is what `conclude` gave, if the watcher has run that."""
    return _report(trace, found, is_last=is_last) if trace.info.run == run else None


def report_of_all(paths: Sequence[Path]) -> Report:
    """Of the processes that one command started."""
    traces = [Trace(path) for path in paths]
    parts = [_report(trace) for trace in traces]
    if len(parts) == 1:
        return parts[0]
    members = [ranks.Member(trace, part._conclusions) for trace, part in zip(traces, parts, strict=True)]
    return JobReport(parts, ranks.combine(members, compare_values=False))


def conclude(trace: Trace) -> Conclusions:
    found = examine(trace)
    capturing.advise(trace, muting.apply(found, trace.info))
    found.notes += muting.unmatched(trace)
    ranks.place(trace, found)
    return found


def _report(trace: Trace, found: Conclusions | None = None, *, is_last: bool = True) -> Report:
    return Report(trace, found or conclude(trace), replayed=False, just_recorded=True, is_last=is_last)
