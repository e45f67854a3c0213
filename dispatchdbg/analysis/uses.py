"""Every tensor of a batch's events as plain arrays, for questions about storages that need no Python objects."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from dispatchdbg.analysis.passes import Summary
from dispatchdbg.model.events import Event
from dispatchdbg.store.reader import Trace

Numbers = npt.NDArray[np.int64]
Mask = npt.NDArray[np.bool_]
RowsAndStorages = tuple[Numbers, Numbers]


def field_of(batch: pa.RecordBatch, name: str) -> pa.Array:
    """Of all inputs, and then of all outputs."""
    return pa.concat_arrays([batch[side].flatten().field(name) for side in ("inputs", "outputs")])


class Uses(NamedTuple):
    """One entry for each input, and then one for each output."""

    row: Numbers
    event: Numbers
    storage: Numbers
    is_output: Mask
    newest: int  # the highest id of a storage

    @classmethod
    def of(cls, batch: pa.RecordBatch) -> "Uses":
        inputs, outputs = (pc.list_parent_indices(batch[side]).to_numpy() for side in ("inputs", "outputs"))
        row = np.concatenate([inputs, outputs])
        is_output = np.arange(len(row)) >= len(inputs)
        storage = field_of(batch, "storage").to_numpy()
        return cls(row, batch["index"].to_numpy()[row], storage, is_output, int(storage.max(initial=0)))

    def where(self, mask: Mask) -> RowsAndStorages:
        return self.row[mask], self.storage[mask]

    def by_row(self, mask: Mask, count: int) -> list[list[int]]:
        """For each of the batch's `count` rows, the storages that the mask picks."""
        lists: list[list[int]] = [[] for _ in range(count)]
        for row, storage in zip(self.row[mask].tolist(), self.storage[mask].tolist(), strict=True):
            lists[row].append(storage)
        return lists


USES = Summary(["index", "inputs", "outputs"], Uses.of)


def events_on(
    trace: Trace, storage: int, *, after: int = -1, before: int = 2**62, backward: bool = False, outputs: bool = False
) -> Iterator[Event]:
    """The events between two indices that have a storage among their tensors, or among their outputs."""
    numbers = trace.batches_between(after, before)
    for number in reversed(numbers) if backward else numbers:
        if (uses := USES.at(trace, number)).newest < storage:
            continue
        is_wanted = (uses.storage == storage) & (after < uses.event) & (uses.event < before)
        indices = np.unique(uses.event[is_wanted & uses.is_output if outputs else is_wanted]).tolist()
        yield from map(trace.event, reversed(indices) if backward else indices)
