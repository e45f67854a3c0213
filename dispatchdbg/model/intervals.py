"""Half-open intervals of bytes, events or indices, as pairs of start and stop."""

from collections.abc import Iterable, Sequence

Interval = tuple[int, int]


def joined(intervals: Iterable[Sequence[int]]) -> list[Interval]:
    """Each one that starts where the one before it stops is merged into that."""
    merged: list[Interval] = []
    for start, stop in intervals:
        merged.append((merged.pop()[0] if merged and merged[-1][1] == start else start, stop))
    return merged


def consecutive_runs(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """The first and the last number of each run, for sorted numbers."""
    return [(start, stop - 1) for start, stop in joined((number, number + 1) for number in numbers)]


def is_within(inner: Interval, outer: Interval) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]
