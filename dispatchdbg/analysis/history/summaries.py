"""Summarizing a segment's steps before it is dropped. The watcher does that, or the recorder if the watcher is late."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dispatchdbg.analysis.history.series import STATISTICS, History
from dispatchdbg.store import step_summaries
from dispatchdbg.store.reader import Trace
from dispatchdbg.store.segment_trace import SegmentTrace


def summarize(folder: Path, trace: Trace | None = None, batches: Sequence[int] | None = None) -> None:
    """`trace` holds the segment's events as those `batches`. With none, they are read from the folder."""
    trace = SegmentTrace(folder) if trace is None else trace
    history = History(trace, batches)
    # Counted within a segment, backward passes would get the numbers of those in another.
    totals = history.totals[: 0 if history.counts_backward_passes else None]
    rows = np.empty(len(totals), step_summaries.ROW)
    rows["role"] = totals["series"]
    with np.errstate(over="ignore"):
        for name in ("step", *STATISTICS):
            rows[name] = totals[name]
    step_summaries.add(folder, rows, trace.info.options["max_size"])
