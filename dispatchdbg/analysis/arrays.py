"""Hashing, joining and grouping whole columns."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

Array = npt.NDArray[Any]
_ODD = np.uint64(0x9E3779B97F4A7C15)


def numbers(column: pa.Array) -> Array:
    if column.null_count:
        column = column.fill_null(pa.scalar(0).cast(column.type))
    return np.asarray(column.to_numpy(zero_copy_only=False))


class Texts:
    """A column of strings, of which few are distinct. A null is the empty string."""

    def __init__(self, column: pa.Array) -> None:
        encoded = column if pa.types.is_dictionary(column.type) else column.dictionary_encode(null_encoding="encode")
        self.distinct = [text or "" for text in encoded.dictionary.to_pylist()]
        self.codes = numbers(encoded.indices).astype(np.intp)

    def map(self, function: Callable[[str], Any], dtype: npt.DTypeLike) -> Array:
        return np.array([function(text) for text in self.distinct], dtype)[self.codes]

    def hashes(self) -> Array:
        return self.map(text_hash, np.uint64)


@lru_cache(1 << 14)
def text_hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="replace"))


def mix(*columns: Array) -> Array:
    """One hash for each row of some integer columns."""
    result = np.ones(len(columns[0]), np.uint64)
    for column in columns:
        result += column.astype(np.uint64)
        result *= _ODD
        result ^= result >> np.uint64(29)
        result *= _ODD
    return result


def group_sums(values: Array, counts: Array) -> Array:
    """Of consecutive groups with these sizes. Integers wrap around."""
    running = np.concatenate([np.zeros(1, values.dtype), np.cumsum(values, dtype=values.dtype)])
    ends = np.cumsum(counts)
    return running[ends] - running[ends - counts]  # type: ignore[no-any-return]


def positions(counts: Array) -> Array:
    """Each member's place within its group."""
    starts: Array = np.repeat(np.cumsum(counts) - counts, counts)
    return np.arange(len(starts)) - starts


def group_hashes(values: Array, counts: Array) -> Array:
    return group_sums(mix(values, positions(counts)), counts)


def group_max(values: Array, groups: Array, size: int) -> Array:
    """For sorted group numbers below `size`. An empty group gives 0."""
    result = np.zeros(size, values.dtype)
    if len(groups):
        starts = np.flatnonzero(np.concatenate([[True], groups[1:] != groups[:-1]]))
        result[groups[starts]] = np.maximum.reduceat(values, starts)
    return result


def join(left: Array, right: Array) -> tuple[Array, Array]:
    """The rows of each side that have equal keys, in the order of the left. Keys are unique within a side."""
    if not len(right):
        return np.zeros(0, np.int32), np.zeros(0, np.int32)
    if np.array_equal(left, right):
        return (np.arange(len(left), dtype=np.int32),) * 2
    order = np.argsort(right, kind="stable").astype(np.int32)
    found = order[np.minimum(np.searchsorted(right[order], left), len(right) - 1)]
    rows = np.flatnonzero(right[found] == left).astype(np.int32)
    return rows, found[rows]


def inverse(rows: Array, partners: Array, size: int) -> Array:
    """For each of `size` rows its partner, or -1."""
    result = np.full(size, -1, np.int32)
    result[rows] = partners
    return result
