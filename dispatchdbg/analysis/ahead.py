"""Reading the rows of a trace that still grows, so that `evidence.examine` has little left to read at its end."""

import bisect

from dispatchdbg.analysis import evidence, inputs, muting, nonfinite, races, selection
from dispatchdbg.analysis.passes import forgotten
from dispatchdbg.model.derivatives import DERIVATIVES
from dispatchdbg.model.events import FREED, OVERWRITTEN, TRIAL
from dispatchdbg.store.draft_trace import DraftTrace

_MOST_FORGOTTEN = 3  # times the batches that the trace holds


def read(trace: DraftTrace) -> bool:
    """Read a few more batches. Whether that was all for now."""
    evidence.COMPUTING.read_ahead(trace)
    selection.STATUSES.read_ahead(trace)
    for key in (DERIVATIVES, FREED, OVERWRITTEN, TRIAL):
        selection.mentions(key).read_ahead(trace)
    muting.read_ahead(trace)
    if not _advance_passes(trace):
        return False
    if not (trace.next_bookmarks or _needs_renewal(trace)):
        return True
    # The old passes go on until the new ones have caught up, since the program may end at any time.
    old, trace.bookmarks = trace.bookmarks, trace.next_bookmarks
    if has_caught_up := _advance_passes(trace):
        trace.next_bookmarks = {}
    else:
        trace.bookmarks = old
    return has_caught_up


def _advance_passes(trace: DraftTrace) -> bool:
    return all([analysis.read_ahead(trace) for analysis in (races, inputs, nonfinite)])  # noqa: C419  each must run


def _needs_renewal(trace: DraftTrace) -> bool:
    """A pass remembers something of each row, dropped or not. And a new one would not meet the signs that are gone."""
    return any(
        forgotten(trace, bookmark) > _MOST_FORGOTTEN * len(trace.keys)
        or (bookmark.reader.signs and trace.keys and bookmark.last_sign < trace.keys[0])
        for bookmark in trace.bookmarks.values()
    )


def cleared(trace: DraftTrace) -> tuple[int, int]:
    """The index before which every pass has read the rows, and how many signs of a finding the passes have met."""
    bookmarks = trace.bookmarks.values()
    count = min((bisect.bisect_right(trace.keys, bookmark.key) for bookmark in bookmarks), default=0)
    if not count or trace.info.options.get("check_inputs"):  # no pass looks for corruption
        return 0, 0
    return trace.last_index(count - 1) + 1, sum(bookmark.reader.signs for bookmark in bookmarks)
