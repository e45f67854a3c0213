"""Pairing the ops of two runs, in order.

As in a patience diff, sure pairs are made first, and cut both runs into gaps; weaker keys then pair ops only within a
gap. Each pass handles all gaps at once with a few sorts, so the cost does not depend on how the runs differ.
"""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dispatchdbg.analysis.arrays import Array, inverse, join, mix, positions
from dispatchdbg.analysis.diff.columns import Run
from dispatchdbg.analysis.diff.regions import Regions


class _Pass(NamedTuple):
    keys: tuple[str, ...]  # columns of `Run.ops`
    evenly: bool  # only keys that occur as often in one run's gap as in the other's


def _passes() -> Iterator[_Pass]:
    for place in (("stack", "call"), ("line", "call"), ("call",)):
        # Contents only settle which repeat is which: if they came first, batches in another order would pair up.
        yield from (_Pass((*place, *more), True) for more in ((), ("content",), ("step",)))
        yield from (_Pass((*place, *more), False) for more in (("content",), ()))
    for keys in (("line", "family"), ("family",), ("line", "shapeless")):
        yield from (_Pass(keys, True), _Pass(keys, False))


class Alignment:
    """`a[n]` and `b[n]` are the rows of the nth pair of ops. Both rise."""

    def __init__(self, left: Run, right: Run, regions: Regions | None, windows: tuple[range, range]) -> None:
        """Only the ops in `windows` are paired."""
        self.a = self.b = np.zeros(0, np.int32)
        rest = [np.arange(window.start, window.stop, dtype=np.int32) for window in windows]
        shuffled = _shuffled(left, right)
        for keys, evenly in _passes():
            if regions:
                by_line = keys[0] in ("stack", "line")
                free = [regions.may_pair(side, by_line) for side in (0, 1)]
                free[0][self.a] = free[1][self.b] = False
                rest = [np.flatnonzero(flags).astype(np.int32) for flags in free]
            gaps = [np.searchsorted(done, rows) for done, rows in zip((self.a, self.b), rest, strict=True)]
            shared = [np.isin(gaps[0], gaps[1]), np.isin(gaps[1], gaps[0])]
            tried = [
                kept & ~(own[rows] & ("content" not in keys))
                for kept, own, rows in zip(shared, shuffled, rest, strict=True)
            ]
            if tried[0].any() and tried[1].any():
                hashes = (
                    mix(gap[kept], *(getattr(run.ops, key)[rows[kept]] for key in keys))
                    for run, rows, gap, kept in zip((left, right), rest, gaps, tried, strict=True)
                )
                a, b = join(*(_numbered(column, evenly) for column in hashes))
                rising = _longest_rising(b)
                a, b = np.flatnonzero(tried[0])[a[rising]], np.flatnonzero(tried[1])[b[rising]]
                self.a, self.b = np.sort(np.append(self.a, rest[0][a])), np.sort(np.append(self.b, rest[1][b]))
                shared[0][a] = shared[1][b] = False
            rest = [rows[kept] for rows, kept in zip(rest, shared, strict=True)]
        numbers = np.arange(len(self.a))
        self.pair_of = (inverse(self.a, numbers, left.ops.size), inverse(self.b, numbers, right.ops.size))


def _shuffled(*runs: Run) -> list[Array]:
    """The ops of a pool of threads that the other run has with the same result. Only that can tell which is which."""
    keys = [mix(run.ops.call, run.ops.content) for run in runs]
    return [
        run.ops.in_pool & np.isin(keys[side], keys[1 - side][runs[1 - side].ops.in_pool])
        for side, run in enumerate(runs)
    ]


def _numbered(keys: Array, with_count: bool) -> Array:
    """Makes keys unique, by which occurrence each is."""
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    counts = np.diff(np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1], [True]])))
    result = np.empty_like(keys)
    result[order] = mix(ordered, positions(counts), np.repeat(counts * with_count, counts))
    return result


def _longest_rising(values: Array) -> Array:
    """The positions of a longest rising subsequence."""
    kept = np.ones(len(values), bool)
    if len(values):  # what is above all before it and below all after it is in every one
        kept = (values == np.maximum.accumulate(values)) & (values == np.minimum.accumulate(values[::-1])[::-1])
    tangled = np.flatnonzero(~kept)
    tails: list[int] = []
    lengths = np.zeros(len(tangled), np.int32)
    for at, value in enumerate(values[tangled].tolist()):
        lengths[at] = length = bisect.bisect_left(tails, value)
        tails[length : length + 1] = [value]
    wanted = len(tails) - 1
    for at in range(len(tangled) - 1, -1, -1):
        if lengths[at] == wanted:
            kept[tangled[at]], wanted = True, wanted - 1
    return np.flatnonzero(kept)
