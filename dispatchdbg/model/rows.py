"""Wording which rows of a batch something is in."""

from collections.abc import Sequence

from dispatchdbg.model.intervals import consecutive_runs

_MOST_RUNS = 6


def rows_text(rows: Sequence[int], noun: str = "row") -> str:
    """For sorted indices along dimension 0: `row 3`, or `rows 0-2, 7 and 9`."""
    runs = consecutive_runs(rows)
    words = [str(first) if first == last else f"{first}-{last}" for first, last in runs[:_MOST_RUNS]]
    if rest := sum(last - first + 1 for first, last in runs[_MOST_RUNS:]):
        words.append(f"{rest:,} more")
    return f"{noun}{'s' * (len(rows) > 1)} {' and '.join(filter(None, [', '.join(words[:-1]), words[-1]]))}"


def rows_of(rows: Sequence[int], shape: Sequence[int]) -> str:
    """A vector's rows are its elements."""
    return rows_text(rows, "row" if shape[1:] else "element")
