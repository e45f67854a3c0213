"""Each read and write of a storage, as arrays, so that only suspect ops become Python objects."""

from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from dispatchdbg.analysis.backward.spans import Span, Spans
from dispatchdbg.analysis.selection import as_mask, is_computing, is_one_of
from dispatchdbg.model.events import (
    COMPILED_REGION,
    GRAPH_REPLAY,
    Access,
    Boundary,
    Kind,
    Phase,
    Role,
    Source,
    TensorRef,
)
from dispatchdbg.store.reader import Trace

Array = npt.NDArray[Any]
Columns = dict[str, Array]
_COLUMNS = ["index", "kind", "op", "role", "phase", "forward", "line", "thread", "inputs", "outputs", "detail"]
# Batch norm's backward takes these, and in training ignores them. Each forward updates them.
RUNNING_STATISTICS = ("running_mean", "running_var")


class Accesses:
    """`rows` has every event. `reads` and `writes` are those of computing ops, and name their rows by position."""

    def __init__(self, trace: Trace, spans: Spans) -> None:
        self._spans, self._threads, self._count = spans, dict[str | None, int](), 0
        parts = [self._read(batch) for batch in trace.batches(_COLUMNS)]
        self.rows, self.reads, self.writes = (
            {name: np.concatenate([part[name] for part in table]) for name in table[0]}
            for table in zip(*parts, strict=True)
        )
        self._write_order = np.lexsort((self.writes["row"], self.writes["storage"]))
        self._write_keys = self.key(self.writes["storage"], self.writes["row"])[self._write_order]

    def _read(self, batch: pa.RecordBatch) -> tuple[Columns, Columns, Columns]:
        threads = batch["thread"].fill_null("").dictionary_encode()
        numbers = [self._threads.setdefault(name, len(self._threads)) for name in threads.dictionary.to_pylist()]
        rows = {name: batch[name].fill_null(-1).to_numpy() for name in ("index", "forward", "line")}
        rows["thread"] = np.array(numbers)[threads.indices.to_numpy()]
        rows["backward"] = as_mask(is_one_of(batch["phase"], Phase.BACKWARD))
        rows["is_view"] = as_mask(is_one_of(batch["role"], Role.VIEW))
        rows["is_graph"] = as_mask(is_one_of(batch["op"], COMPILED_REGION, GRAPH_REPLAY))
        computes = as_mask(is_computing(batch))
        inputs, outputs = batch["inputs"].flatten(), batch["outputs"].flatten()
        readers, writers = (pc.list_parent_indices(batch[name]).to_numpy() for name in ("inputs", "outputs"))
        read, written = inputs.field("storage").to_numpy(), outputs.field("storage").to_numpy()

        is_read = as_mask(is_one_of(inputs.field("access"), Access.READ, Access.UPDATE)) & computes[readers]
        is_statistic = as_mask(is_one_of(inputs.field("name"), *RUNNING_STATISTICS))
        reads = {"row": readers + self._count, "storage": read, "is_statistic": is_statistic}
        reads = {name: column[is_read & (read > 0)] for name, column in reads.items()}

        digests = outputs.field("digest")
        writes = {name: pc.struct_field(digests, name).fill_null(0).to_numpy() for name in ("hash", "min", "max")}
        mutated = is_one_of(inputs.field("access"), Access.WRITE, Access.UPDATE)
        in_place = np.isin(self.key(written, writers), self.key(read, readers)[as_mask(mutated)])
        writes |= {"row": writers + self._count, "storage": written, "in_place": in_place}
        writes = {name: column[computes[writers] & (written > 0)] for name, column in writes.items()}
        # Memory that numpy or an extension holds is stored again when it may have changed.
        shared = as_mask(is_one_of(batch["kind"], Kind.VALUE))
        shared = (shared & as_mask(pc.match_substring(batch["detail"], f'"{Source.SHARED}"')))[readers]
        unseen = {name: np.zeros(shared.sum(), column.dtype) for name, column in writes.items()}
        unseen |= {"row": readers[shared] + self._count, "storage": read[shared], "in_place": shared[shared]}
        order = np.argsort(np.concatenate([writes["row"], unseen["row"]]), kind="stable")
        self._count += len(batch)
        return rows, reads, {name: np.concatenate([writes[name], unseen[name]])[order] for name in writes}

    @staticmethod
    def key(storages: Any, rows: Any) -> Array:
        """One number that sorts by storage, and then by time."""
        return np.asarray(np.asarray(storages, np.int64) << 32 | rows)

    def row_of(self, index: Any) -> Any:
        return np.searchsorted(self.rows["index"], index)

    def last_writes(self, storages: Any, rows: Any) -> Array:
        """For each storage, the position in `writes` of the last one before a row, or -1."""
        if not len(self._write_order):
            return np.full(np.shape(storages), -1)
        at = np.searchsorted(self._write_keys, self.key(storages, rows)) - 1
        found = self._write_order[at]
        return np.where((at >= 0) & (self.writes["storage"][found] == storages), found, -1)

    def constant_of(self, ref: TensorRef, before: int) -> float | None:
        """The one value that its storage was last filled with."""
        at = int(self.last_writes(ref.storage, self.row_of(before)))
        return float(self.writes["min"][at]) if at >= 0 and self.writes["min"][at] == self.writes["max"][at] else None

    def within(self, table: Columns, begin: int, end: int) -> Array:
        """Positions in `reads` or `writes` between two events, on the thread of the first."""
        bounds = self.row_of([begin, end])
        positions = np.arange(*np.searchsorted(table["row"], bounds))
        return np.asarray(positions[self.rows["thread"][table["row"][positions]] == self.rows["thread"][bounds[0]]])

    def forward_readers(self, storage: int) -> set[int]:
        """The threads that read a storage outside backward passes."""
        start, stop = np.searchsorted(self._forward_reads, self.key([storage, storage + 1], 0))
        return set((self._forward_reads[start:stop] - self.key(storage, 0)).tolist())

    @cached_property
    def _forward_reads(self) -> Array:
        rows = self.reads["row"]
        return np.unique(self.key(self.reads["storage"], self.rows["thread"][rows])[~self.rows["backward"][rows]])

    def needed_for(self, spans: list[Span], others: list[int], start: int) -> list[int]:
        """The indices of the events in some spans, of some others, and of the ops since `start` that they need."""
        rows, reads, writes = self.rows, self.reads, self.writes
        needed = self._covered([(begin.index, end.index) for begin, end in spans])
        needed[self.row_of([*others, *(end.index for _, end in spans)])] = True
        first, last = self.row_of(start), int(np.flatnonzero(needed)[-1]) + 1
        if rows["is_graph"][first:last].any():  # a graph reads more than its row lists
            needed[first:last] = True
        else:
            wanted = {ref.storage for span in spans for boundary in span for ref in boundary.inputs}
            # Latest first, and a row's writes before its reads.
            times = np.concatenate([2 * reads["row"], 2 * writes["row"] + 1])
            order = np.flatnonzero((times >= 2 * first) & (times < 2 * last))
            order = order[np.argsort(-times[order], kind="stable")]
            storages, chosen = (
                np.concatenate([reads["storage"], writes["storage"]]),
                set(np.flatnonzero(needed).tolist()),
            )
            for time, storage in zip(times[order].tolist(), storages[order].tolist(), strict=True):
                if time % 2 and storage in wanted:
                    chosen.add(time // 2)
                elif not time % 2 and time // 2 in chosen:
                    wanted.add(storage)
            needed[list(chosen)] = True
        return list(rows["index"][needed & ~rows["is_view"]].tolist())

    def nested_backward(self, span: Span) -> int | None:
        """The index at which a custom backward begins to run autograd on ops of its own."""
        start, stop = self.row_of([span.begin.index, span.end.index])
        own = np.flatnonzero(self.rows["forward"][start:stop] > span.begin.index)
        return int(self.rows["index"][start + own[0]]) if len(own) else None

    def _covered(self, bounds: list[tuple[int, int]]) -> Array:
        covered = np.zeros(len(self.rows["index"]), bool)
        for start, stop in self.row_of(bounds).reshape(-1, 2).tolist():
            covered[start:stop] |= self.rows["thread"][start:stop] == self.rows["thread"][start]
        return covered

    @cached_property
    def in_recomputation(self) -> Array:
        spans = self._spans.of_kind(Boundary.RECOMPUTATION)
        by_hand = [(span.begin.index, self.nested_backward(span)) for span in self._spans.of_kind(Boundary.BACKWARD)]
        bounds = [(span.begin.index, span.end.index) for span in spans]
        return self._covered(bounds + [(begin, end) for begin, end in by_hand if end])

    @cached_property
    def in_custom_backward(self) -> Array:
        spans = self._spans.of_kind(Boundary.BACKWARD)
        return self._covered([(span.begin.index, self.nested_backward(span) or span.end.index) for span in spans])

    @cached_property
    def in_hook(self) -> Array:
        """An op of a built-in backward has the line of its forward. One with another line is the program's own."""
        rows = self.rows
        forward = np.minimum(self.row_of(rows["forward"]), len(rows["index"]) - 1)
        is_own = (rows["index"][forward] == rows["forward"]) & (rows["line"][forward] != rows["line"])
        return np.asarray(is_own & ~self.in_recomputation & ~self.in_custom_backward)

    @cached_property
    def in_built_in_backward(self) -> Array:
        return np.asarray(
            (self.rows["forward"] >= 0) & ~(self.in_recomputation | self.in_custom_backward | self.in_hook)
        )
