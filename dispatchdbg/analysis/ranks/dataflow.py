"""Where the values of one rank's tensors came from: a collective, or that rank's own backward pass."""

import bisect
import heapq
import re
from collections import defaultdict
from collections.abc import Container, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dispatchdbg.analysis.arrays import Array, Texts, numbers
from dispatchdbg.analysis.diff.columns import Table, Tensors
from dispatchdbg.analysis.ranks.members import Call, Channel, Member
from dispatchdbg.analysis.selection import is_computing, is_one_of
from dispatchdbg.model import traits
from dispatchdbg.model.collectives import PASSES_ON
from dispatchdbg.model.events import Access, Phase

_MOST_STEPS = 4096  # of one search, and writes to one storage that it looks back over
# What moves, scales and sums gradients on their way to a parameter. An optimizer's step may use any op.
_CARRIES = re.compile(
    r"(_foreach_)?(copy|clone|_to_copy|cat|stack|_chunk_cat|split_with_sizes_copy|mul|div|add|r?sub|neg|lerp|sign|sqrt"
    r"|addc(mul|div)|clamp(_min|_max)?|nan_to_num|mean)|_amp_foreach_non_finite_check_and_unscale|_fused_\w+"
)


class Source(NamedTuple):
    """Of a tensor's newest ingredient."""

    call: Call | None  # None for a gradient that the rank computed itself
    offset: int  # of the tensor in what the collective delivered, in elements


def _slot_of(name: str) -> int:
    """A tensor's position in a list argument, or -1."""
    return int(found[1]) if (found := re.search(r"\[([0-9]{1,9})\]$", name)) else -1


def _sparse_shapes(tensors: Tensors) -> Array:
    """For the indices and the values of a sparse tensor, which follow it, the hash of its shape. Otherwise 0."""
    is_part = tensors.names.map(lambda name: name.endswith((".indices", ".values")), bool)
    whole = np.maximum.accumulate(np.where(is_part, 0, np.arange(len(is_part))))
    return np.where(is_part, tensors.shape[whole], np.uint64(0))


@cache
def _carries(op: str) -> bool:
    return bool(_CARRIES.fullmatch(traits.base_name(op)))


class Dataflow:
    """`reads` and `writes` have a row for each tensor of each op that computes.

    In `calls`, an all_gather that completes a reduce_scatter is the all_reduce that the two amount to.
    """

    def __init__(self, member: Member) -> None:
        self.member, self.reads, self.writes = member, Table(), Table()
        self.calls = {call.event.index: call for calls in member.calls.values() for call in calls.values()}
        for batch in member.trace.batches(["index", "op", "role", "phase", "inputs", "outputs"]):
            computes = is_computing(batch)
            self._add(batch.filter(pc.and_not(computes, is_one_of(batch["op"], *PASSES_ON))))
        self._by_storage = np.argsort(self.writes.storage, kind="stable")
        self._storages = self.writes.storage[self._by_storage]
        self._sparse_reductions = self._find_sparse_reductions()
        self.two_step_reductions = {
            index: call._replace(family="all_reduce") for index, call in self.calls.items() if self._completes(call)
        }
        self.calls |= self.two_step_reductions

    def _add(self, batch: pa.RecordBatch) -> None:
        is_read = is_one_of(batch["inputs"].flatten().field("access"), Access.READ, Access.UPDATE)
        reads, writes = Tensors(batch["inputs"], is_read), Tensors(batch["outputs"])
        index, ops, phases = numbers(batch["index"]), Texts(batch["op"]), Texts(batch["phase"])
        carries = ops.map(_carries, bool) | phases.map(Phase.OPTIMIZER.__eq__, bool)
        is_over_lists = ops.map(lambda op: "_foreach_" in op or "_fused_" in op, bool)
        more = {
            "carries": carries[writes.row],
            "is_gradient": (phases.map(Phase.BACKWARD.__eq__, bool) & ~carries)[writes.row],
            "hash": numbers(writes.flat.field("digest").field("hash")),
        }
        # The sparse gradients of several tables may share their indices, which are the batch itself.
        is_index = reads.names.map(lambda name: name.endswith(".indices"), bool)
        for table, tensors, columns in ((self.reads, reads, {"is_index": is_index}), (self.writes, writes, more)):
            table.add(
                **columns,
                **{name: getattr(tensors, name) for name in ("storage", "start", "stop", "itemsize", "numel")},
                slot=np.where(is_over_lists[tensors.row], tensors.names.map(_slot_of, np.int32), -1),
                index=index[tensors.row],
                sparse_shape=_sparse_shapes(tensors),
            )

    def _find_sparse_reductions(self) -> dict[int, list[int]]:
        """Rows of `writes`, by `sparse_shape`. A shape that several groups reduce could be mixed up, and has none."""
        found, channels = defaultdict[int, list[int]](list), defaultdict[int, set[Channel]](set)
        for write in np.flatnonzero(self.writes.sparse_shape).tolist():
            if (call := self.calls.get(self.writes.index[write])) and call.family == "all_reduce":
                found[shape := self.writes.sparse_shape[write]].append(write)
                channels[shape].add(call.channel)
        return {shape: writes for shape, writes in found.items() if len(channels[shape]) == 1}

    def _completes(self, call: Call) -> bool:
        """Whether it gathers what a reduce_scatter left, at most scaled or cast. ZeRO mixes in a shard's weights."""
        if call.family != "all_gather":
            return False
        reads = self.reads_at(call.event.index)
        while len(large := reads[self.reads.numel[reads] > 1]) == 1 and len(writes := self.writers(large[0])) == 1:
            if earlier := self.calls.get(self.writes.index[writes[0]]):
                return earlier.family == "reduce_scatter" and earlier.channel == call.channel
            if not self.writes.carries[writes[0]]:
                break
            reads = self.inputs_of(writes[0])
        return False

    def write_at(self, index: int, storage: int, start: int) -> int:
        """The row of an op's write to a byte."""
        first, stop = np.searchsorted(self.writes.index, [index, index + 1])
        writes, rows = self.writes, np.arange(first, stop)
        hits = (writes.storage[rows] == storage) & (writes.start[rows] <= start) & (start < writes.stop[rows])
        return int(rows[hits.argmax()])

    def reads_at(self, index: int, slot: int = -1) -> Array:
        """Of an op over lists, only those that go into the output at one position."""
        rows = np.arange(*np.searchsorted(self.reads.index, [index, index + 1]))
        return rows if slot < 0 else rows[np.isin(self.reads.slot[rows], (slot, -1), kind="sort")]

    def writers(self, read: int) -> list[int]:
        """The writes that a read's bytes come from, latest first. None for data from outside."""
        reads, writes = self.reads, self.writes
        if not (storage := reads.storage[read]):
            return []
        rows = self._by_storage[slice(*np.searchsorted(self._storages, [storage, storage + 1]))]
        rows = rows[: np.searchsorted(rows, np.searchsorted(writes.index, reads.index[read]))][::-1][:_MOST_STEPS]
        start, stop = reads.start[read], reads.stop[read]
        rows = rows[(writes.start[rows] < stop) & (start < writes.stop[rows])]
        covers = (writes.start[rows] <= start) & (stop <= writes.stop[rows])
        rows = rows[: covers.argmax() + 1 if covers.any() else None]
        # A bucket is written piece by piece, and each write to a piece hides the earlier ones.
        pieces = zip(*(one[rows].tolist() for one in (writes.start, writes.stop, writes.numel)), strict=True)
        latest: dict[object, int] = {}
        for piece, row in zip(pieces, rows.tolist(), strict=True):
            latest.setdefault(piece, row)
        return list(latest.values()) or self._sparse_reduction_before(read)

    def _sparse_reduction_before(self, read: int) -> list[int]:
        """Gloo gives a sparse tensor new indices and values, which no op writes, so only its shape links the two."""
        writes = self._sparse_reductions.get(self.reads.sparse_shape[read], [])
        count = bisect.bisect_left(writes, self.reads.index[read], key=self.writes.index.__getitem__)
        return writes[count - 1 : count] if count else []

    def _ancestors(self, reads: Array, skipped: Container[int] = ()) -> Iterator[tuple[int, int]]:
        """Latest first, the writes that some reads carry element by element, each with the offset into it."""
        pending: list[tuple[int, int]] = []
        seen: set[int] = set()

        def follow(rows: Array, offset: int, numel: float) -> None:
            for read in rows[~self.reads.is_index[rows]].tolist():
                if self.reads.storage[read] not in skipped and (self.reads.numel[read] > 1 or numel == 1):  # no factor
                    for write in set(self.writers(read)) - seen:
                        seen.add(write)
                        into = (self.reads.start[read] - self.writes.start[write]) // self.reads.itemsize[read]
                        heapq.heappush(pending, (-write, offset + int(into)))

        follow(reads, 0, self.reads.numel[reads].max(initial=1))
        while pending and len(seen) < _MOST_STEPS:
            negated, offset = heapq.heappop(pending)
            yield (write := -negated), offset
            if self.writes.carries[write] and self.writes.index[write] not in self.calls:
                follow(self.inputs_of(write), offset, self.writes.numel[write])

    def inputs_of(self, write: int) -> Array:
        return self.reads_at(self.writes.index[write], self.writes.slot[write])

    def source(self, write: int, start: int | None = None) -> Source | None:
        """What a write brings into a tensor, apart from its own earlier value. `start` is the tensor's first byte."""
        if call := self.calls.get(self.writes.index[write]):
            offset = 0 if start is None else int(start - self.writes.start[write]) // self.writes.itemsize[write]
            return Source(call, self._delivered_before(write) + offset)
        return self.source_of(self.inputs_of(write), [self.writes.storage[write]])

    def source_of(self, reads: Array, skipped: Container[int] = ()) -> Source | None:
        for write, offset in self._ancestors(reads, skipped):
            if (call := self.calls.get(self.writes.index[write])) or self.writes.is_gradient[write]:
                return Source(call, self._delivered_before(write) + offset)
        return None

    def _delivered_before(self, write: int) -> int:
        """The pieces that an all_gather puts in a list are different elements of one result."""
        if (index := self.writes.index[write]) not in self.two_step_reductions:
            return 0
        return int(self.writes.numel[np.searchsorted(self.writes.index, index) : write].sum())

    def sent_storages(self, call: Call) -> set[int]:
        """Those whose values a collective is given, whether as they are, or flattened, cast or scaled."""
        reads = self.reads_at(call.event.index)
        writes = np.array([write for write, _ in self._ancestors(reads)], np.int64)
        writes = writes[self.writes.numel[writes] <= self.reads.numel[reads].sum()]  # a mean does not carry its terms
        return {*self.reads.storage[reads].tolist(), *self.writes.storage[writes].tolist()}
