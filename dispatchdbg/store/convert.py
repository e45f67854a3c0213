"""Turns a segment's records into Arrow batches. Work per event is done in numpy and Arrow, not in Python."""

import json
from collections.abc import Container, Iterable
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from dispatchdbg.model.digest import POSITION_BITS
from dispatchdbg.model.events import OTHER_STREAMS, WAITS_FOR, Kind, Phase, Progress, Status
from dispatchdbg.store import schema
from dispatchdbg.store.arrays import Ints, find, nullable
from dispatchdbg.store.entries import Entries, column_of
from dispatchdbg.store.journal import Begin, Table
from dispatchdbg.store.log import DIGEST_WORDS, SegmentLog
from dispatchdbg.store.markers import marks_reached, published_digests

MarkerBuffers = dict[str, npt.NDArray[np.uint8]]

BATCH_ROWS = 4096


def _list_of(offsets: Ints, fields: list[pa.Array], kind: pa.StructType) -> pa.Array:
    return pa.LargeListArray.from_arrays(offsets, pa.StructArray.from_arrays(fields, fields=list(kind)))


def _details(amendments: list[dict[str, Any]], columns: Container[str]) -> pa.Array:
    """The fields that have no column. Each distinct row is encoded once, since Adam repeats its step count."""
    keys = list(map(repr, amendments))
    distinct = dict(zip(keys, amendments, strict=True))
    details = ({key: value for key, value in row.items() if key not in columns} for row in distinct.values())
    positions = {key: at for at, key in enumerate(distinct)}
    encoded = column_of("detail", [json.dumps(row) if row else None for row in details])
    return encoded.take(pa.array(map(positions.get, keys), pa.int64(), size=len(keys)))


class Devices:
    """What the marker buffers said at one moment: the marks, and the digests that were not yet in the journal."""

    def __init__(self, marker_buffers: MarkerBuffers) -> None:
        self.marker_buffers = marker_buffers
        records = b"".join(map(published_digests, marker_buffers.values()))
        digests = np.frombuffer(records, "<i8").reshape(-1, DIGEST_WORDS)
        self.digests = digests[np.argsort(digests[:, 0], kind="stable")]
        self.digested: Ints = self.digests[:, 0] >> POSITION_BITS  # events

    def have_finished(self, log: SegmentLog, rows: slice) -> bool:
        """Whether each event that was marked has its end mark, on any device."""
        marked = log.indices[rows][log.words.all[log.begins.values.all[rows] + Begin.MARKED] != 0]
        ended = [marks_reached(marker_buffer, marked)[:, 1] for marker_buffer in self.marker_buffers.values()]
        return bool(not len(marked) or np.any(ended, 0).all())


def batch_of(log: SegmentLog, rows: slice, devices: Devices) -> pa.RecordBatch:
    """Joins some of a segment's events with its tables, its digests and the devices' marks."""
    words, begins, index = log.words.all, log.begins.values.all[rows], log.indices[rows].copy()
    plans, output_specs, sites, flags = (log.tables[table] for table in Table)
    plan, site, ends = words[begins + Begin.PLAN], words[begins + Begin.SITE], log.ends.get(index)
    output_spec = np.where(ends >= 0, words[ends + 2], -1)
    if plan.min() < 0:
        raise ValueError("an event has no plan")
    columns = plans.columns(plan) | sites.columns(site) | flags.columns(words[begins + Begin.FLAGS])
    settled = output_specs.columns(output_spec)
    input_offsets, _, inputs = _tensors(plans, plan, begins + Begin.REFS, words)
    offsets, positions, outputs = _tensors(output_specs, output_spec, ends + 3, words)
    outputs.append(_digests(log, devices, np.repeat(index, np.diff(offsets)) << POSITION_BITS | positions))
    frame_offsets, _, frames = sites.members(site, sites.counts(site))
    stack = pa.StructArray.from_arrays(frames, fields=list(schema.FRAME))
    columns |= {
        "index": pa.array(index),
        "stream": nullable(words[begins + Begin.STREAM]),
        "pinned": pc.coalesce(settled["pinned"], columns["pinned"]),
        "stack": pa.LargeListArray.from_arrays(frame_offsets, stack, mask=pa.array(site < 0)),
        "phase": column_of("phase", [phase.value for phase in Phase]).take(words[begins + Begin.PHASE]),
        "forward": nullable(words[begins + Begin.FORWARD]),
        "step": pa.array(words[begins + Begin.STEP]),
        "segment": pa.array(np.full(len(index), log.number, np.int32)),
        "inputs": _list_of(input_offsets, inputs, schema.INPUT),
        "outputs": _list_of(offsets, outputs, schema.OUTPUT),
        "status": settled["status"].fill_null(Status.RUNNING.value),
    }
    amended = np.fromiter(map(log.amendments.__contains__, index.tolist()), np.bool_, len(index))
    amendments = list(map(log.amendments.__getitem__, index[amended].tolist()))
    progress = _progress(devices, index, words[begins + Begin.MARKED] != 0, columns["device"])
    for at, row in enumerate(np.flatnonzero(amended).tolist()):
        if (others := amendments[at].get(OTHER_STREAMS)) and progress[row] >= 0:
            device, kind = (columns[name][row].as_py() for name in ("device", "kind"))
            progress[row], behind = _on_all_gpus(devices, index[[row]], progress[row], device, kind, others)
            amendments[at] = amendments[at] | ({WAITS_FOR: behind} if behind else {})
    columns["progress"] = column_of("progress", [state.value for state in Progress]).take(nullable(progress))
    picks = nullable(np.where(amended, np.cumsum(amended) - 1, -1))
    columns["divergence"] = column_of("divergence", [row.get("divergence") for row in amendments]).take(picks)
    if any(arguments := [row.get("args") for row in amendments]):
        columns["args"] = pc.coalesce(column_of("args", arguments).take(picks), columns["args"])
    columns["detail"] = _details(amendments, columns).take(picks)
    return pa.record_batch([columns[name] for name in schema.EVENTS.names], schema=schema.EVENTS)


def _tensors(table: Entries, entries: Ints, refs: Ints, words: Ints) -> tuple[Ints, Ints, list[pa.Array]]:
    counts = table.counts(entries)
    if 3 * counts.sum() > len(words):
        raise ValueError("the records are too short for the tensors that they claim")
    offsets, positions, fields = table.members(entries, counts)
    at = np.repeat(refs, counts) + 3 * positions
    return offsets, positions, [*fields, *(pa.array(words[at + word]) for word in range(3))]


def _digests(log: SegmentLog, devices: Devices, tags: Ints) -> pa.StructArray:
    records, absent = np.zeros((DIGEST_WORDS, len(tags)), np.int64), np.ones(len(tags), np.bool_)
    for source, found in (
        (devices.digests, find(devices.digests[:, 0], tags)),
        (log.digest_words.all.reshape(-1, DIGEST_WORDS), log.digests.get(tags)),
    ):
        records[:, found >= 0] = source[found[found >= 0]].T
        absent &= found < 0
    parts = [pa.array(row).view(field.type) for row, field in zip(records[1:], schema.DIGEST, strict=True)]
    return pa.StructArray.from_arrays(parts, fields=list(schema.DIGEST), mask=pa.array(absent))


def _progress(devices: Devices, index: Ints, marked: npt.NDArray[np.bool_], device: pa.Array) -> Ints:
    """Positions in Progress, or -1."""
    progress = np.full(len(index), -1)
    for name, marker_buffer in devices.marker_buffers.items():
        here = marked & pc.equal(device, name).fill_null(False).to_numpy(zero_copy_only=False)
        reached = marks_reached(marker_buffer, index[here])
        progress[here] = np.where(reached[:, 1], 2, reached[:, 0])
    return progress


def _on_all_gpus(
    devices: Devices, index: Ints, own: int, device: str, kind: str, others: Iterable[str]
) -> tuple[int, list[str]]:
    """Work that spans GPUs is as far as its slowest. Gives its progress, and the GPUs that have not reached it."""
    buffers = devices.marker_buffers
    marks = {name: marks_reached(buffers[name], index)[0] for name in others if name in buffers}
    behind = ([] if own else [device]) + [name for name, (began, _) in marks.items() if not began]
    lingers = kind == Kind.LAUNCH and not all(ended for _, ended in marks.values())
    return 0 if behind else 1 if lingers else own, behind


def has_final_marks(log: SegmentLog, rows: slice, batch: pa.RecordBatch) -> bool:
    """Whether the `progress` of a batch can no longer change."""
    marked = np.count_nonzero(log.words.all[log.begins.values.all[rows] + Begin.MARKED])
    return bool(marked == (pc.sum(pc.equal(batch["progress"], Progress.FINISHED.value)).as_py() or 0))
