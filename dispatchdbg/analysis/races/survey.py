"""What the race detector must know of the whole trace before it walks the rows."""

import json
from collections import Counter, defaultdict
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from dispatchdbg.analysis.passes import Pass, Summary
from dispatchdbg.analysis.races.clocks import Timeline
from dispatchdbg.analysis.selection import as_mask, is_computing, is_one_of
from dispatchdbg.model.events import OTHER_STREAMS, Kind, Sync
from dispatchdbg.model.run import RunInfo
from dispatchdbg.store import schema
from dispatchdbg.store.reader import Trace

_Ints = npt.NDArray[np.int64]
_Flags = npt.NDArray[np.bool_]
_Ranges = tuple[_Ints, _Ints]  # starts and stops

_NONE: _Ranges = (np.empty(0, np.int64), np.empty(0, np.int64))


def works(batch: pa.RecordBatch) -> _Flags:
    return as_mask(is_computing(batch)) | as_mask(is_one_of(batch["kind"], Kind.ACCESS))


def spans_gpus(batch: pa.RecordBatch) -> _Flags:
    return as_mask(pc.match_substring(batch["detail"], f'"{OTHER_STREAMS}"'))


def _streams_in(batch: pa.RecordBatch) -> set[tuple[str, int]]:
    streams: set[tuple[str, int]] = set()
    batch = batch.filter(works(batch) & as_mask(batch["stream"].is_valid()))
    for detail in pc.unique(batch["detail"].filter(spans_gpus(batch))).to_pylist():
        streams.update(json.loads(detail).get(OTHER_STREAMS, {}).items())
    for device in pc.unique(batch["device"]).to_pylist():
        here = batch.filter(pc.equal(batch["device"], device))
        streams.update((device, stream) for stream in pc.unique(here["stream"]).to_pylist())
        if pc.any(pc.and_(here["non_blocking"], here["pinned"])).as_py():
            streams.add((device, -1))
    return streams


_STREAMS = Summary(["kind", "role", "device", "stream", "non_blocking", "pinned", "detail"], _streams_in)


def concurrent_devices(trace: Trace) -> set[str]:
    """Those with more than one stream, or with a copy that the host did not wait for."""
    counts = Counter(device for device, _ in set().union(*_STREAMS.all(trace)))
    return {device for device, count in counts.items() if count > 1}


def _bounds(refs: pa.StructArray) -> _Ranges:
    start = refs.field("address").to_numpy()
    return start, start + refs.field("nbytes").to_numpy()


def _covered(parts: list[_Ranges], times: int) -> _Ranges:
    """The addresses that are in at least so many of the ranges."""
    starts, stops = (np.sort(np.concatenate([part[end] for part in (_NONE, *parts)])) for end in (0, 1))
    starts, stops = starts[times - 1 :], stops[: len(stops) - times + 1]
    starts, stops = starts[starts < stops], stops[starts < stops]
    apart = starts[1:] > stops[:-1]
    return np.concatenate([starts[:1], starts[1:][apart]]), np.concatenate([stops[:-1][apart], stops[-1:]])


def _devices_of(info: RunInfo) -> dict[str, list[int]]:
    return {name: list(device.get("blocking_streams", ())) for name, device in info.devices.items()}


class Survey(Pass):
    """It counts the changes in `version`, since what was worked out from an earlier version is void."""

    columns = ("index", "kind", "op", "role", "device", "stream", "pinned", "detail", "inputs", "outputs")

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.version = 0
        self.used_to = -1  # the last event that has been walked
        self._devices = _devices_of(trace.info)
        self._blocking = {Timeline(name, stream) for name, streams in self._devices.items() for stream in streams}
        self._touched: dict[int, _Ranges] = defaultdict(lambda: _NONE)  # by stream
        # The addresses that more than one timeline touches. One address space serves the host and all CUDA devices.
        self._contested = _NONE
        self.last_inner: dict[int, int] = {}  # an op that waits inside touches its tensors after that
        # The engine calls record_stream only for a stream that it also makes wait, for an event of its own.
        self.engine_streams: set[Timeline] = set()
        self.spanning: set[int] = set()  # work on several GPUs

    def is_stale(self) -> bool:
        return self._devices != _devices_of(self.trace.info)

    def add(self, batch: pa.RecordBatch, number: int) -> None:
        self._add_ranges(batch)
        self.spanning.update(batch["index"].filter(spans_gpus(batch)).to_pylist())
        syncs = batch.select(["index", "op", "device", "stream", "detail"]).filter(is_one_of(batch["kind"], Kind.SYNC))
        for row in syncs.to_pylist():
            detail = json.loads(row["detail"] or "{}")
            if self.is_meeting(row, detail):
                continue
            if (within := detail.get("within")) is not None:
                self.last_inner[within] = row["index"]
                self.version += isinstance(within, int) and within <= self.used_to
            if row["op"] == Sync.EVENT_WAIT and detail.get("event") is None:
                self.version += (timeline := self.timeline(row["device"], row["stream"])) not in self.engine_streams
                self.engine_streams.add(timeline)

    def _add_ranges(self, batch: pa.RecordBatch) -> None:
        working, stream = works(batch), batch["stream"].fill_null(-1).to_numpy()
        # Each GPU calls its default stream 0. Other handles are addresses.
        gpus = pa.array(self.trace.info.gpus, schema.TEXT)
        stream = np.where(stream == 0, -2 - pc.index_in(batch["device"], gpus).fill_null(0).to_numpy(), stream)
        for name in ("inputs", "outputs"):
            refs, rows = batch[name].flatten(), pc.list_parent_indices(batch[name]).to_numpy()
            by_host = as_mask(is_one_of(refs.field("device"), "cpu")) & ~as_mask(batch["pinned"])[rows]
            start, stop = _bounds(refs)
            owners, counts = np.where(by_host, -1, stream[rows]), working[rows] & (start < stop)
            for one in np.unique(owners[counts]).tolist():
                picked = counts & (owners == one)
                self._touched[one] = _covered([self._touched[one], (start[picked], stop[picked])], 1)
        contested = _covered(list(self._touched.values()), 2)
        self.version += not np.array_equal(contested, self._contested)
        self._contested = contested

    def is_contested(self, refs: pa.StructArray) -> _Flags:
        (start, stop), (starts, stops) = _bounds(refs), self._contested
        return np.searchsorted(starts, stop) > np.searchsorted(stops, start, "right")

    def is_meeting(self, row: dict[str, Any], detail: dict[str, Any]) -> bool:
        """Such a wait has an unseen event, but what it stands for is known."""
        return bool(row["op"] == Sync.EVENT_WAIT and detail.get("within") in self.spanning)

    def timeline(self, device: str, stream: int | None) -> Timeline:
        timeline = Timeline(device, stream)
        return Timeline(device, 0) if timeline in self._blocking else timeline
