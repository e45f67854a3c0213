"""A stretch of a run in at most a thousand columns: error, magnitude, and what each stream did."""

import math
from collections import Counter
from enum import IntFlag
from typing import Any

import numpy as np
import pyarrow as pa

from dispatchdbg.analysis.arrays import Array, Texts, numbers
from dispatchdbg.analysis.nonfinite import deliberate
from dispatchdbg.analysis.selection import is_computing, is_one_of
from dispatchdbg.export.subject import Subject
from dispatchdbg.model.events import Kind, Sync

_COLUMNS = 1000
_MOST_LANES = 12
_MOST_LINKS = 300
_LANE_COLUMNS = ("index", "kind", "op", "role", "device", "stream", "direction", "step")
_HOST = ("cpu", -1)
FINITE_MASKS = (-65504.0, -1e9, -3.39e38, -3.403e38)  # `finfo.min`, and the usual stand-in. They are no magnitudes


class Activity(IntFlag):
    """The page has the same numbers."""

    COMPUTE = 1
    UPLOAD = 2
    DOWNLOAD = 4
    WAIT = 8
    RECORD = 16


_DIRECTIONS = {"host_to_device": Activity.UPLOAD, "device_to_host": Activity.DOWNLOAD}


def rounded(value: float, digits: int = 3) -> float | str | None:
    """For strict JSON."""
    short = float(f"{value:.{digits}g}")
    return None if math.isnan(short) else "inf" if math.isinf(short) else short


class Timeline:
    def __init__(self, subject: Subject) -> None:
        self._subject, self._trace = subject, subject.run.trace
        self._lanes, self._deliberate = {_HOST: 0}, np.array(deliberate.ops_in(self._trace), np.int64)
        parts = [self._activities(batch) for batch in self._trace.batches(_LANE_COLUMNS)]
        self._index, self._lane, self._activity, self._step = (
            np.concatenate([np.zeros(0, np.int64), *(part[n] for part in parts)]) for n in range(4)
        )
        self.span = (int(self._index[0]), int(self._index[-1])) if len(self._index) else (0, 0)

    def _activities(self, batch: pa.RecordBatch) -> tuple[Array, ...]:
        computes = numbers(is_computing(batch))
        syncs, reads = (numbers(is_one_of(batch["kind"], kind)) for kind in (Kind.SYNC, Kind.ACCESS))
        activity = Texts(batch["direction"]).map(lambda way: _DIRECTIONS.get(way, Activity.COMPUTE), np.int64)
        activity *= computes | reads
        records = numbers(is_one_of(batch["op"], Sync.EVENT_RECORD))
        activity[syncs] = np.where(records, Activity.RECORD, Activity.WAIT)[syncs]
        # Every other wait holds up the host, whichever stream it waits for.
        on_host = reads | (syncs & ~records & ~numbers(is_one_of(batch["op"], Sync.EVENT_WAIT)))
        devices = Texts(batch["device"].fill_null(_HOST[0]))
        places = np.stack([devices.codes, numbers(batch["stream"].fill_null(-1))], 1)
        lane, busy = np.zeros(len(batch), np.int64), (activity > 0) & ~on_host
        found, which = np.unique(places[busy], axis=0, return_inverse=True)
        names = devices.distinct
        keys = [_HOST if names[device] == _HOST[0] else (names[device], stream) for device, stream in found.tolist()]
        lanes = np.array([self._lanes.setdefault(key, len(self._lanes)) for key in keys], np.int64)
        lane[busy] = lanes[which.reshape(-1)]
        return numbers(batch["index"]), lane, activity, numbers(batch["step"])

    def lane_of(self, index: int) -> int:
        at = int(np.searchsorted(self._index, index))
        return int(self._lane[at]) if at < len(self._lane) else 0

    def view(self, title: str, first: int, last: int) -> dict[str, Any]:
        first, last = max(first, self.span[0]), min(last, self.span[1])
        count = max(min(_COLUMNS, last - first + 1), 1)

        def place(indices: Array) -> tuple[Array, Array]:
            inside = np.flatnonzero((indices >= first) & (indices <= last))
            return inside, (indices[inside] - first) * count // max(last - first + 1, 1)

        inside, column = place(self._index)
        steps = inside[1:][np.diff(self._step[inside]) > 0]
        view = {"title": title, "first": first, "last": last, "columns": count}
        view |= {"steps": [[int(self._index[at]), int(self._step[at])] for at in steps[:: len(steps) // 12 + 1]]}
        view |= {"lanes": self._lane_rows(inside, column, count), "waits": self._waits(first, last)}
        run, magnitude, error, ticks = self._subject.run, list[Any](), list[Any](), [list[int](), list[int]()]
        if run.ops.size:
            inside, column = place(run.ops.index)
            error = _largest(run.ops.index[inside], column, self._subject.errors[inside])
            writes = run.writes
            inside, column = place(writes.index)
            kept = writes.digested[inside] & ~writes.scratch[inside] & (writes.rounding[inside] > 0)
            inside, column = inside[kept], column[kept]
            ends = np.stack([writes.min[inside], writes.max[inside]], dtype=np.float64)
            is_mask = np.any([np.isclose(ends, mask, rtol=1e-3) for mask in FINITE_MASKS], axis=0)
            peak = np.where(is_mask | (ends[0] > ends[1]), 0, abs(ends)).max(0)
            magnitude = _largest(writes.index[inside], column, peak)
            indices, is_finite = writes.index[inside], writes.nonfinite[inside] == 0
            is_meant = np.isin(indices, self._deliberate)
            kinds = (~is_finite & ~is_meant, ~is_finite & is_meant)
            ticks = [indices[kind][np.unique(column[kind], return_index=True)[1]].tolist() for kind in kinds]
        return view | {"error": error, "magnitude": magnitude, "nonfinite": ticks[0], "masked": ticks[1]}

    def _lane_rows(self, inside: Array, column: Array, count: int) -> list[dict[str, Any]]:
        lane, activity = self._lane[inside], self._activity[inside]
        busiest = Counter(dict(enumerate(np.bincount(lane[activity > 0]).tolist())))
        shown = {0, *(number for number, events in busiest.most_common(_MOST_LANES) if events)}
        rows = []
        for (device, stream), number in sorted(self._lanes.items(), key=lambda item: (item[1] > 0, item[0])):
            if number in shown:
                cells = np.zeros(count, np.int64)
                np.bitwise_or.at(cells, column[lane == number], activity[lane == number])
                name = "" if stream < 0 else f"stream {stream:#x}" if stream else "default stream"
                rows.append({"id": number, "device": device, "stream": name, "cells": cells.tolist()})
        return rows

    def _waits(self, first: int, last: int) -> list[list[int]]:
        """From where each event was recorded to where it was waited for: index and lane of both."""
        if last - first > 4 * _COLUMNS:
            return []
        recorded: dict[str, int] = {}
        links = []
        for event in self._trace.where(["kind"], _is_sync, after=first - 1, before=last + 1):
            name = str(event.details.get("event"))
            if event.op == Sync.EVENT_RECORD:
                recorded[name] = event.index
            elif name in recorded and event.details.get("event") is not None:
                links.append([recorded[name], self.lane_of(recorded[name]), event.index, self.lane_of(event.index)])
        return links[:_MOST_LINKS]


def _is_sync(batch: pa.RecordBatch) -> pa.Array:
    return is_one_of(batch["kind"], Kind.SYNC)


def _largest(indices: Array, columns: Array, values: Array) -> list[list[Any]]:
    """For each column that has a positive value, the largest and its event."""
    kept = np.flatnonzero(values > 0)
    order = kept[np.lexsort((values[kept], columns[kept]))]
    best = order[np.append(np.diff(columns[order]) != 0, True)[: len(order)]]
    return [[index, rounded(value)] for index, value in zip(indices[best].tolist(), values[best].tolist(), strict=True)]
