"""A run's parameters, buffers and optimizer state: where each is, and what it holds at some point."""

from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dispatchdbg.analysis.arrays import Array
from dispatchdbg.analysis.diff.columns import Run
from dispatchdbg.analysis.diff.stored import Stored
from dispatchdbg.devices.host import digest_memory
from dispatchdbg.devices.layout import layout_of
from dispatchdbg.model.names import Name, TensorRole
from dispatchdbg.store.names import SYMBOL

_KEPT = (TensorRole.PARAMETER, TensorRole.BUFFER, TensorRole.STATE)
_ITEMSIZES = {"float64": 8, "int64": 8, "float32": 4, "int32": 4, "float16": 2, "bfloat16": 2}


class Value(NamedTuple):
    write: int
    read: int  # the first that sees it, or -1
    dtype: str
    hash: int | None  # None if the trace cannot say
    is_row_major: bool


class State:
    def __init__(self, run: Run) -> None:
        self.run, self._stored, names = run, Stored(run), run.trace.names
        self.spans: dict[Name, list[tuple[int, int, int]]] = defaultdict(list)  # storage, start, stop
        is_kept = np.array([one.role in _KEPT for one in names.all], bool)
        batches = [names.bindings(number) for number in range(len(run.trace.keys) * bool(len(is_kept)))]
        if batches:
            rows = np.concatenate([batch[is_kept[batch[:, SYMBOL]], SYMBOL:] for batch in batches])
            for symbol, storage, start, stop in np.unique(rows, axis=0).tolist():
                name = names.all[symbol]
                name = name if name.role == TensorRole.STATE else name._replace(key="")
                self.spans[name] += {(storage, start, stop)} - set(self.spans[name])

    def dtypes(self, role: TensorRole) -> list[str]:
        """The floating ones, as ops last read them."""
        run, reads = self.run, self.run.reads
        storages = [max(spans)[0] for name, spans in self.spans.items() if name.role == role and name.key != "step"]
        rows = np.flatnonzero(np.isin(reads.storage, storages))
        last = rows[::-1][np.unique(reads.storage[rows[::-1]], return_index=True)[1]]
        return [name for name, code in run.dtypes.items() if "float" in name and code in reads.dtype[last]]

    @cached_property
    def _reads(self) -> tuple[Array, Array]:
        """Those of these tensors, by storage and then in order, and their storages."""
        storages = self.run.reads.storage
        rows = np.flatnonzero(np.isin(storages, [span[0] for spans in self.spans.values() for span in spans]))
        rows = rows[np.argsort(storages[rows], kind="stable")]
        return rows, storages[rows]

    def writes(self, name: Name) -> Array:
        """Those of the whole tensor, in order."""
        run, found = self.run, [np.zeros(0, np.int32)]
        for storage, start, stop in self.spans.get(name, ()):
            rows = run.by_storage[slice(*np.searchsorted(run.storages, [storage, storage + 1]))]
            found.append(rows[(run.writes.start[rows] == start) & (run.writes.stop[rows] == stop)])
        return np.sort(np.concatenate(found))

    def value(self, name: Name, op: int) -> Value | None:
        """What the first op from this one on reads of a tensor, or else what it holds at the end."""
        run, (rows, storages), writes = self.run, self._reads, self.writes(name)
        reads = [np.zeros(0, np.int64)]
        for storage, start, stop in self.spans.get(name, ()):
            own = rows[slice(*np.searchsorted(storages, [storage, storage + 1]))]
            reads.append(own[(run.reads.start[own] == start) & (run.reads.stop[own] == stop)])
        every = np.sort(np.concatenate(reads))
        later = every[run.reads.op[every] >= op]
        read = int(later[0]) if len(later) else -1
        write = int(run.producer[read]) if read >= 0 else int(writes[-1]) if len(writes) else -1
        if write not in writes or not len(every):
            return None
        dtype = list(run.dtypes)[run.reads.dtype[read if read >= 0 else every[-1]]]
        if run.writes.op[write] < 0:
            return Value(write, read, dtype, self._stored_hash(write, dtype), True)
        size = run.writes.stop[write] - run.writes.start[write]
        # A copy of a whole storage is digested as bytes.
        is_known = run.writes.digested[write] and run.writes.numel[write] == np.float32(size / _ITEMSIZES.get(dtype, 1))
        bits = int(run.writes.hash[write]) if is_known else None
        return Value(write, read, dtype, bits, bool(run.writes.row_major[write]))

    def _stored_hash(self, write: int, dtype: str) -> int | None:
        """With its elements in the order of memory."""
        if (data := self._stored.of_write(write)) is None or not (itemsize := _ITEMSIZES.get(dtype)):
            return None
        return digest_memory(data.ctypes.data, layout_of(0, dtype, itemsize, (len(data) // itemsize,), (1,), 0)).hash
