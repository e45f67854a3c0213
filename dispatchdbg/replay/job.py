"""Bisecting several processes: each trace is replayed alone, and the findings are then put together."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from dispatchdbg.analysis import ranks
from dispatchdbg.model.errors import TraceError, UsageError
from dispatchdbg.report.job import JobReport
from dispatchdbg.report.report import Report
from dispatchdbg.store.naming import traces_in
from dispatchdbg.store.paths import TracePaths
from dispatchdbg.store.reader import Trace


def bisect_each(given: Sequence[str | os.PathLike[str]], bisect: Callable[[Path], Report]) -> Report:
    if not given:
        raise UsageError("there is nothing to bisect: name a trace, several, or their folder")
    paths = traces_in(given)
    if len(paths) == 1 and paths[0] in (TracePaths.of(one).trace for one in given):
        return bisect(paths[0])
    named = {TracePaths.of(one).trace for one in given}
    parts, members, unreadable = [], [], []
    for path in paths:
        try:
            part = bisect(path)
            members.append(ranks.Member(Trace(path), part._conclusions))
            parts.append(part)
        except TraceError as error:
            # One rank's damaged file, or another program's in the folder, must not hide what the rest show.
            if path in named or (path == paths[-1] and not parts):
                raise
            unreadable.append(str(error))
    with members[0].trace.on_trust(*(member.trace for member in members[1:])):
        found = ranks.combine(members)
    found.inconclusive_reasons += unreadable
    return JobReport(parts, found)
