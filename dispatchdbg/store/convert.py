"""Turns a journal's segments into Arrow batches. Work per event is done in numpy and Arrow, not in Python."""

import contextlib
import json
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from dispatchdbg.model.digest import POSITION_BITS, RECORD
from dispatchdbg.model.events import OTHER_STREAMS, WAITS_FOR, Kind, Phase, Progress, Status
from dispatchdbg.model.run import RunInfo
from dispatchdbg.store import schema
from dispatchdbg.store.journal import PIECE, PIECE_BYTES, Begin, Record, Table
from dispatchdbg.store.markers import marks_reached, published_digests
from dispatchdbg.store.words import Vocabulary, clean

Ints = npt.NDArray[np.int64]
MarkerBuffers = dict[str, npt.NDArray[np.uint8]]

FIRST_BATCH_ROWS = 16  # small at first, so that even a short file that was cut holds something
BATCH_ROWS = 4096
_DIGEST_WORDS = RECORD.size // 8
_PLAN_COLUMNS = ("kind", "op", "role", "device", "thread", "non_blocking", "direction", "pinned", "args")
_OUTPUT_SPEC_COLUMNS = ("status", "pinned")
_LISTS = {"inputs": Table.PLAN, "outputs": Table.OUTPUTS, "stack": Table.SITE}


class SegmentLog:
    """A segment's log, split into its kinds of record. A growing one can be read again, from where that stopped."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.number = folder, int(folder.name)
        self.tables: list[list[Any]] = [[] for _ in Table]
        self.amendments: dict[int, dict[str, Any]] = {}
        self._host_digests = bytearray()
        self._starts: dict[int, list[Ints]] = {Record.BEGIN: [], Record.END: []}
        self._scanned = 0  # words
        self.read()

    def read(self) -> None:
        # A live log is read newest file first, so that no record is seen without those before it.
        files = [path.read_bytes() for path in sorted(self.folder.glob("log-*"), reverse=True)][::-1]
        data = b"".join(file[: len(file) // 8 * 8] for file in files)
        self.words: Ints = np.frombuffer(data, "<i8")
        position = 0
        for file in files:
            self._scan(data, max(position, self._scanned), position + len(file) // 8)
            position += len(file) // 8
        digests = self.folder / "digests"
        arrived = digests.read_bytes() if digests.exists() else b""
        self.digests = bytes(self._host_digests) + arrived[: len(arrived) // RECORD.size * RECORD.size]
        self.begins, self.ends = (self._by_index(self._starts[kind]) for kind in (Record.BEGIN, Record.END))
        self.indices: Ints = self.words[self.begins + Begin.INDEX]

    def members(self, column: str) -> list[list[Any]]:
        """Those of a list column, for every entry of its table, end to end."""
        return [member for entry in self.tables[_LISTS[column]] for member in entry[column]]

    def add_to(self, info: RunInfo, vocabulary: Vocabulary, start: int = 0) -> None:
        """Give what a file needs ahead of its rows: its words, and the count of its events from an index on."""
        for column in _LISTS:
            vocabulary.learn(column, self.members(column))
        if len(indices := self.indices[self.indices >= start]):
            info.segments.append({"segment": self.number, "first": int(indices[0]), "last": int(indices[-1])})
            info.rows += len(indices)

    def _scan(self, data: bytes, position: int, stop: int) -> None:
        bounds = _whole_records(self.words[:stop], position)
        if len(bounds) == 1:
            return
        starts, kinds = bounds[:-1], self.words[bounds[:-1]] & 0xFF

        def payloads(kind: Record) -> list[bytes]:
            spans = zip(
                (8 * starts[kinds == kind] + 8).tolist(), (8 * bounds[1:][kinds == kind] - 8).tolist(), strict=True
            )
            return [data[start:end] for start, end in spans]

        if not np.isin(kinds, list(Record)).all():
            raise ValueError("a record is of an unknown type")
        for table, entry in json.loads(b"[%b]" % b",".join(payloads(Record.DEFINE))):
            self.tables[table].append(entry)
        for index, columns in json.loads(b"[%b]" % b",".join(payloads(Record.AMEND))):
            self.amendments.setdefault(index, {}).update(columns)
        self._host_digests += b"".join(payloads(Record.DIGESTS))
        for kind, found in self._starts.items():
            found.append(starts[kinds == kind])
        self._scanned = int(bounds[-1])

    def _by_index(self, starts: list[Ints]) -> Ints:
        """Threads may write out of order."""
        found = np.concatenate([np.empty(0, np.int64), *starts])
        return found[np.argsort(self.words[found + Begin.INDEX], kind="stable")]


def _whole_records(words: Ints, position: int) -> Ints:
    """Where each record begins, and where the last ends. Only the hop from head to head is done in Python."""
    hops, lengths = [position], (words[position:] >> 8).data
    at = 0
    with contextlib.suppress(IndexError):
        while (length := lengths[at]) > 0:
            hops.append(position + (at := at + length))
    bounds = np.array(hops if hops[-1] <= len(words) else hops[:-1] or hops, np.int64)
    torn = np.flatnonzero(words[bounds[:-1]] != words[bounds[1:] - 1])
    return bounds[: torn[0] + 1] if len(torn) else bounds


def _find(keys: Ints, wanted: Ints) -> Ints:
    """Where each wanted value is in sorted keys, or -1."""
    if not len(keys):
        return np.full(len(wanted), -1)
    at = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    return np.where(keys[at] == wanted, at, -1)


def _nullable(values: Ints) -> pa.Array:
    return pa.array(values, mask=values == -1)


class _Members:
    """The tensor layouts, or the frames, of every entry of a table."""

    def __init__(self, log: SegmentLog, column: str, vocabulary: Vocabulary) -> None:
        self.array = vocabulary.encode(column, log.members(column))
        sizes = [len(entry[column]) for entry in log.tables[_LISTS[column]]]
        self.counts = np.array([*sizes, 0], np.int64)  # entry -1 has none
        self.starts = np.cumsum(self.counts) - self.counts

    def expand(self, entries: Ints, refs: Ints, words: Ints) -> tuple[Ints, Ints, list[pa.Array]]:
        """Each row's offset among all tensors, each tensor's position in its row, and the tensors' fields."""
        counts = self.counts[entries]
        offsets = np.concatenate([[0], np.cumsum(counts)])
        if 3 * offsets[-1] > len(words):
            raise ValueError("the records are too short for the tensors that they claim")
        positions = np.arange(offsets[-1]) - np.repeat(offsets[:-1], counts)
        fields = self.array.take(np.repeat(self.starts[entries], counts) + positions).flatten()
        at = np.repeat(refs, counts) + 3 * positions
        return offsets, positions, [*fields, *(pa.array(words[at + word]) for word in range(3))]


def _list_of(offsets: Ints, fields: list[pa.Array], kind: pa.StructType) -> pa.Array:
    return pa.LargeListArray.from_arrays(offsets, pa.StructArray.from_arrays(fields, fields=list(kind)))


def _column(name: str, values: list[Any]) -> pa.Array:
    kind = schema.EVENTS.field(name).type
    return pa.array(list(map(clean, values)) if kind == schema.TEXT else values, kind)


def _details(amendments: list[dict[str, Any]], columns: Container[str]) -> pa.Array:
    """The fields that have no column. Each distinct row is encoded once, since Adam repeats its step count."""
    keys = list(map(repr, amendments))
    distinct = dict(zip(keys, amendments, strict=True))
    details = ({key: value for key, value in row.items() if key not in columns} for row in distinct.values())
    positions = {key: at for at, key in enumerate(distinct)}
    encoded = _column("detail", [json.dumps(row) if row else None for row in details])
    return encoded.take(pa.array(map(positions.get, keys), pa.int64(), size=len(keys)))


class SegmentRows:
    """Joins a segment's records with its tables, its digests and the devices' marks."""

    def __init__(self, log: SegmentLog, marker_buffers: MarkerBuffers, vocabulary: Vocabulary) -> None:
        self._log, self._marker_buffers = log, marker_buffers
        plans, output_specs, sites, flags = log.tables
        self._plans = {name: _column(name, [row.get(name) for row in plans]) for name in _PLAN_COLUMNS}
        self._output_specs = {
            name: _column(name, [row.get(name) for row in output_specs]) for name in _OUTPUT_SPEC_COLUMNS
        }
        self._inputs, self._outputs, frames = (_Members(log, column, vocabulary) for column in _LISTS)
        self._flags = _column("flags", flags)
        innermost = [site["stack"][0] if site["stack"] else (None, None) for site in sites]
        self._sites = {
            "file": _column("file", [frame[0] for frame in innermost]),
            "line": _column("line", [frame[1] for frame in innermost]),
            "stack": pa.LargeListArray.from_arrays(frames.starts, frames.array),
            "module": _column("module", [site["module"] for site in sites]),
        }
        records = log.digests + b"".join(map(published_digests, marker_buffers.values()))
        digests = np.frombuffer(records, "<i8").reshape(-1, _DIGEST_WORDS)
        self._digest_order = np.argsort(digests[:, 0], kind="stable")
        self._digests, self._tags = digests, digests[self._digest_order, 0]
        self._ended = log.words[log.ends + 1]
        self._amended = np.array(sorted(log.amendments), np.int64)

    def batches(self, rows: int, first: int = 0) -> Iterator[pa.RecordBatch]:
        start = int(self._log.indices.searchsorted(first))
        while start < len(self._log.begins):
            yield self._batch(self._log.begins[start : start + rows])
            start += rows
            rows = min(2 * rows, BATCH_ROWS)

    def _batch(self, begins: Ints) -> pa.RecordBatch:
        words = self._log.words
        index, plan = words[begins + Begin.INDEX], words[begins + Begin.PLAN]
        ended = _find(self._ended, index)
        ends = np.append(self._log.ends, 0)[ended]
        output_spec = np.where(ended >= 0, words[ends + 2], -1)
        columns = {name: table.take(plan) for name, table in self._plans.items()}
        columns |= {name: table.take(_nullable(words[begins + Begin.SITE])) for name, table in self._sites.items()}
        settled = {name: table.take(_nullable(output_spec)) for name, table in self._output_specs.items()}
        offsets, _, fields = self._inputs.expand(plan, begins + Begin.REFS, words)
        columns |= {
            "index": pa.array(index),
            "stream": _nullable(words[begins + Begin.STREAM]),
            "pinned": pc.coalesce(settled["pinned"], columns["pinned"]),
            "phase": _column("phase", [phase.value for phase in Phase]).take(words[begins + Begin.PHASE]),
            "forward": _nullable(words[begins + Begin.FORWARD]),
            "step": pa.array(words[begins + Begin.STEP]),
            "segment": pa.array(np.full(len(index), self._log.number, np.int32)),
            "flags": self._flags.take(_nullable(words[begins + Begin.FLAGS])),
            "inputs": _list_of(offsets, fields, schema.INPUT),
            "outputs": self._output_column(index, output_spec, ends + 3),
            "status": settled["status"].fill_null(Status.RUNNING.value),
        }
        amended = _find(self._amended, index)
        amendments = [self._log.amendments[int(event)] for event in index[amended >= 0]]
        progress = self._progress(index, words[begins + Begin.MARKED] != 0, columns["device"])
        for at, row in enumerate(np.flatnonzero(amended >= 0).tolist()):
            if (others := amendments[at].get(OTHER_STREAMS)) and progress[row] >= 0:
                device, kind = (columns[name][row].as_py() for name in ("device", "kind"))
                progress[row], behind = self._on_all_gpus(index[[row]], progress[row], device, kind, others)
                amendments[at] = amendments[at] | ({WAITS_FOR: behind} if behind else {})
        columns["progress"] = _column("progress", [state.value for state in Progress]).take(_nullable(progress))
        rows = _nullable(np.where(amended >= 0, np.cumsum(amended >= 0) - 1, -1))
        columns["divergence"] = _column("divergence", [row.get("divergence") for row in amendments]).take(rows)
        columns["args"] = pc.coalesce(
            _column("args", [row.get("args") for row in amendments]).take(rows), columns["args"]
        )
        columns["detail"] = _details(amendments, columns).take(rows)
        return pa.record_batch([columns[name] for name in schema.EVENTS.names], schema=schema.EVENTS)

    def _output_column(self, index: Ints, output_spec: Ints, refs: Ints) -> pa.Array:
        offsets, positions, fields = self._outputs.expand(output_spec, refs, self._log.words)
        found = _find(self._tags, np.repeat(index, np.diff(offsets)) << POSITION_BITS | positions)
        records = np.zeros((_DIGEST_WORDS, len(found)), np.int64)
        records[:, found >= 0] = self._digests[self._digest_order[found[found >= 0]]].T
        parts = [pa.array(row).view(field.type) for row, field in zip(records[1:], schema.DIGEST, strict=True)]
        digests = pa.StructArray.from_arrays(parts, fields=list(schema.DIGEST), mask=pa.array(found < 0))
        return _list_of(offsets, [*fields, digests], schema.OUTPUT)

    def _progress(self, index: Ints, marked: npt.NDArray[np.bool_], device: pa.Array) -> Ints:
        """Positions in Progress, or -1."""
        progress = np.full(len(index), -1)
        for name, marker_buffer in self._marker_buffers.items():
            here = marked & pc.equal(device, name).fill_null(False).to_numpy(zero_copy_only=False)
            reached = marks_reached(marker_buffer, index[here])
            progress[here] = np.where(reached[:, 1], 2, reached[:, 0])
        return progress

    def _on_all_gpus(
        self, index: Ints, own: int, device: str, kind: str, others: Iterable[str]
    ) -> tuple[int, list[str]]:
        """Work that spans GPUs is as far as its slowest. Gives its progress, and the GPUs that have not reached it."""
        marks = {
            name: marks_reached(self._marker_buffers[name], index)[0] for name in others if name in self._marker_buffers
        }
        behind = ([] if own else [device]) + [name for name, (began, _) in marks.items() if not began]
        lingers = kind == Kind.LAUNCH and not all(ended for _, ended in marks.values())
        return 0 if behind else 1 if lingers else own, behind


def is_settled(log: SegmentLog, marker_buffers: MarkerBuffers) -> bool:
    """Whether the devices have finished its latest events."""
    marked = log.indices[-BATCH_ROWS:][log.words[log.begins[-BATCH_ROWS:] + Begin.MARKED] != 0]
    return bool(
        np.any([marks_reached(marker_buffer, marked)[:, 1] for marker_buffer in marker_buffers.values()], 0).all()
        or not len(marked)
    )


def value_batches(folder: Path, largest: int = PIECE_BYTES) -> Iterator[pa.RecordBatch]:
    """A segment's pieces, gathered into batches of about one large piece. A torn last piece is left out."""
    if not (folder / "values").exists():
        return
    rows: list[tuple[int, int, bytes]] = []
    held = 0
    with (folder / "values").open("rb") as file:
        while len(head := file.read(PIECE.size)) == PIECE.size:
            index, offset, length = PIECE.unpack(head)
            if length > largest:
                file.seek(length, 1)
                continue
            data = file.read(length)
            if len(data) < length:
                break
            rows.append((index, offset, data))
            held += length + PIECE.size
            if held >= PIECE_BYTES // 4:
                yield _value_batch(rows)
                rows, held = [], 0
    if rows:
        yield _value_batch(rows)


def _value_batch(rows: list[tuple[int, int, bytes]]) -> pa.RecordBatch:
    indices, offsets, pieces = zip(*rows, strict=True)
    bounds = np.cumsum([0, *map(len, pieces)], dtype=np.int64)
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(b"".join(pieces))]
    data = pa.Array.from_buffers(pa.large_binary(), len(rows), buffers)
    return pa.record_batch([pa.array(indices), pa.array(offsets), data], schema=schema.VALUES)
