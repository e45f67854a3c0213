"""Tensors that no op of the trace computed. They have no digest, so their stored bytes are read when it matters."""

import bisect
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from dispatchdbg.analysis.selection import touching
from dispatchdbg.analysis.stored_values import READABLE, Layout, array_of, widened
from dispatchdbg.model.errors import TraceError
from dispatchdbg.model.events import Source, is_dense
from dispatchdbg.store.reader import Trace
from dispatchdbg.store.values import ValueSource

_CHUNK = 1 << 20  # elements


class Contents(NamedTuple):
    """The range and the sums are of the finite elements."""

    nan: int
    inf: int
    low: float
    high: float
    total: float = 0
    abs_total: float = 0
    numel: int = 1


class Stored(NamedTuple):
    event: int
    source: str
    contents: Contents | None  # None if the bytes are not to be had


class StoredValues:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._events: dict[int, list[tuple[int, str]]] = defaultdict(list)  # by storage: index and detail
        self._earlier_writes: dict[int, int] = {}  # by storage, the last one before the current batch
        self._writes = (np.zeros(0, np.int64), np.zeros(0, np.int64))  # of the current batch: indices and storages
        self._indexed: dict[int, list[tuple[int, int]]] = {}  # by storage: each such write, and the elements so far
        self._contents: dict[tuple[int, int, Layout], Contents | None] = {}
        self._overwritten: dict[tuple[int, int, int], bool] = {}

    def __contains__(self, storage: int) -> bool:
        return storage in self._events

    def has_between(self, storage: int, after: int, before: int) -> bool:
        return any(after < index < before for index, _ in self._events.get(storage, ()))

    def add(self, indices: npt.NDArray[np.int64], storages: npt.NDArray[np.int64], details: pa.Array) -> None:
        # A stored result is a copy of what an op computed, and that has a digest.
        kept = pc.invert(pc.match_substring(details, f'"{Source.RESULT}"')).fill_null(False)
        rows = kept.to_numpy(zero_copy_only=False)
        columns = (indices[rows].tolist(), storages[rows].tolist(), details.filter(kept).to_pylist())
        for index, storage, detail in zip(*columns, strict=True):
            self._events[storage].append((index, detail))

    def add_writes(self, indices: npt.NDArray[np.int64], storages: npt.NDArray[np.int64]) -> None:
        self._earlier_writes.update(zip(self._writes[1].tolist(), self._writes[0].tolist(), strict=True))
        self._writes = indices, storages

    def add_indexed(self, index: int, storage: int, count: int) -> None:
        """A write whose digest covers only this many elements."""
        writes = self._indexed.setdefault(storage, [(-1, 0)])
        writes.append((index, writes[-1][1] + count))

    def indexed_between(self, storage: int, after: int, before: int) -> int:
        """How many elements such writes have reached, at most."""
        writes = self._indexed.get(storage, [(-1, 0)])
        earlier, later = (writes[bisect.bisect_left(writes, (index,)) - 1][1] for index in (after, before))
        return later - earlier

    def find(self, storage: int, start: int, stop: int, layout: Layout, before: int) -> Stored | None:
        """The latest stored value that holds these bytes."""
        events = self._events.get(storage, [])
        for position in reversed(range(bisect.bisect_left(events, (before,)))):
            index, text = events[position]
            detail = json.loads(text)
            if detail["start"] <= start and stop <= detail["stop"]:
                key = (index, start, layout)
                if key not in self._contents:
                    self._contents[key] = self._read(index, detail, start, layout)
                return Stored(index, detail["source"], self._contents[key])
        return None

    def is_stale(self, stored: Stored, storage: int, start: int, stop: int, before: int) -> bool:
        """Whether an op has written all of these bytes since they were stored."""
        indices, storages = self._writes
        recent = indices[(storages == storage) & (indices < before)]
        latest = int(recent.max(initial=self._earlier_writes.get(storage, -1)))
        if latest < stored.event:
            return False
        key = (stored.event, start, stop)
        if not self._overwritten.get(key) and (latest, start, stop) not in self._overwritten:
            written = self._is_written(storage, start, stop, stored.event, latest + 1)
            self._overwritten[key] = self._overwritten[latest, start, stop] = written
        return self._overwritten.get(key, False)

    def _is_written(self, storage: int, start: int, stop: int, after: int, before: int) -> bool:
        for event in touching(self._trace, storage, before=before):
            if event.index <= after:
                break
            for ref in event.outputs:
                whole = ref.extent == (start, stop) or is_dense(ref.shape, ref.stride)
                if ref.storage == storage and ref.digest and whole and ref.extent[0] <= start and stop <= ref.extent[1]:
                    return True
        return False

    @cached_property
    def _values(self) -> ValueSource | None:
        try:
            return self._trace.value_source()
        except TraceError:  # whoever needs the file reports that; here the values are just unknown
            return None

    def _read(self, index: int, detail: dict[str, Any], start: int, layout: Layout) -> Contents | None:
        if self._values is None or layout.dtype not in READABLE:
            return None
        dimensions = [pair for pair in zip(layout.shape, layout.stride, strict=True) if pair[0] != 1 and pair[1]]
        dimensions.sort(key=lambda pair: -pair[1])
        distinct = Layout(layout.dtype, tuple(size for size, _ in dimensions), tuple(step for _, step in dimensions))
        try:
            array = array_of(self._values, index, detail, start, distinct)
        except TraceError:
            self._values = array = None
        if array is None:
            return None
        nan, inf, low, high, total, abs_total = 0, 0, math.inf, -math.inf, 0.0, 0.0
        for chunk in _real_chunks(array.ravel()):
            finite, nans = np.isfinite(chunk), int(np.isnan(chunk).sum())
            nan, inf = nan + nans, inf + len(chunk) - int(finite.sum()) - nans
            low = min(low, float(chunk.min(where=finite, initial=math.inf)))
            high = max(high, float(chunk.max(where=finite, initial=-math.inf)))
            with np.errstate(over="ignore", invalid="ignore"):
                total += float(chunk.sum(where=finite, dtype=np.float64))
                abs_total += float(np.abs(chunk).sum(where=finite, dtype=np.float64))
        repeats = math.prod(layout.shape) // array.size  # along expanded dimensions
        return Contents(nan * repeats, inf * repeats, low, high, total, abs_total, array.size)


def _real_chunks(flat: npt.NDArray[Any]) -> Iterator[npt.NDArray[Any]]:
    for start in range(0, len(flat), _CHUNK):
        chunk = widened(flat[start : start + _CHUNK])
        yield chunk.view(chunk.real.dtype) if chunk.dtype.kind in "fc" else chunk.astype(np.float64)
