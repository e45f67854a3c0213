"""Arrays that grow at their end, at a cost that does not depend on how long they are."""

import numpy as np
import numpy.typing as npt
import pyarrow as pa

Ints = npt.NDArray[np.int64]

_ALWAYS_JOINED = 1 << 14  # rows


def nullable(values: Ints) -> pa.Array:
    absent = values == -1
    return pa.array(values, mask=absent if absent.any() else None)


def find(keys: Ints, wanted: Ints) -> Ints:
    """Where each wanted value is in sorted keys, or -1."""
    if not len(keys):
        return np.full(len(wanted), -1)
    at = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    return np.where(keys[at] == wanted, at, -1)


class Numbers:
    def __init__(self) -> None:
        self._room = self.all = np.empty(0, np.int64)

    def extend(self, more: Ints) -> None:
        old, new = len(self.all), len(self.all) + len(more)
        if new > len(self._room):
            self._room = np.empty(4 * new if old else new, np.int64)  # pages cost nothing until they are written
            self._room[:old] = self.all
        self._room[old:new] = more
        self.all = self._room[:new]


class Lookup:
    """Numbers by key, sorted. Keys come nearly in order, so only the last few are sorted again."""

    def __init__(self) -> None:
        self.keys, self.values = Numbers(), Numbers()

    def extend(self, keys: Ints, values: Ints) -> None:
        if len(keys):
            start = self.keys.all.searchsorted(keys.min(), "right")
            self.keys.extend(keys)
            self.values.extend(values)
            order = np.argsort(self.keys.all[start:], kind="stable")
            for numbers in (self.keys.all[start:], self.values.all[start:]):
                numbers[:] = numbers[order]

    def get(self, keys: Ints) -> Ints:
        """The first value of each key, or -1."""
        at = find(self.keys.all, keys)
        return np.where(at >= 0, self.values.all[at], -1) if len(self.values.all) else at


class Chunks:
    """An Arrow array. Arrow's own chunked array is joined anew for each `take`."""

    def __init__(self) -> None:
        self._chunks: list[pa.Array] = []

    def extend(self, more: pa.Array) -> None:
        chunks = self._chunks
        chunks.append(more)
        while len(chunks) > 1 and len(chunks[-2]) < max(2 * len(chunks[-1]), _ALWAYS_JOINED):
            chunks[-2:] = [pa.concat_arrays(chunks[-2:])]

    def take(self, positions: Ints) -> pa.Array:
        """Null for -1."""
        if len(self._chunks) == 1:
            return self._chunks[0].take(nullable(positions))
        distinct, inverse = np.unique(positions, return_inverse=True)
        starts = np.cumsum([0, *map(len, self._chunks[:-1])])
        groups = np.split(distinct, distinct.searchsorted(starts[1:]))
        parts = zip(self._chunks, groups, starts, strict=True)
        return pa.concat_arrays([chunk.take(nullable(group - start)) for chunk, group, start in parts]).take(inverse)
