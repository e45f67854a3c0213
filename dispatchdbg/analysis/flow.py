"""Data flow between events, followed through the bytes of storages."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dispatchdbg.model.events import Access, Event, Kind, Role, Source, TensorRef
from dispatchdbg.model.overlap import View
from dispatchdbg.store.reader import Trace

_SOURCES = {
    Source.OUTSIDE: "made before the trace, or outside the dispatcher; first read",
    Source.SHARED: "memory shared with numpy or other outside code; stored when read",
    Source.OPAQUE: "written by opaque work; first read",
}


def overlaps(left: tuple[int, int], right: tuple[int, int]) -> bool:
    return max(left[0], right[0]) < min(left[1], right[1])


def view_of(ref: TensorRef) -> View:
    start = ref.address + ref.offset * ref.itemsize
    return View(ref.name, ref.access, ref.dtype, ref.itemsize, ref.device, ref.shape, ref.stride, start)


def changes(trace: Trace, ref: TensorRef, before: int) -> Iterator[tuple[Event, TensorRef | None]]:
    """Latest first, each event that wrote or allocated within a tensor's extent, with the tensor that it wrote.

    A stored value counts, with None: it stands for whatever happened to those bytes unseen.
    """

    def test(batch: pa.RecordBatch) -> pa.Array:
        is_op, rows = pc.equal(batch["kind"], Kind.OP.value), []
        for name, wanted in (("inputs", pc.invert(is_op)), ("outputs", pc.not_equal(batch["role"], Role.VIEW.value))):
            here = pc.equal(batch[name].flatten().field("storage"), ref.storage)
            parents = pc.list_parent_indices(batch[name]).filter(here)
            rows.append(parents.filter(wanted.take(parents)))
        return pc.is_in(batch["index"], batch["index"].take(pa.concat_arrays(rows)))

    if not ref.storage:
        return
    columns = ["kind", "role", "inputs", "outputs"]
    for earlier in trace.where(columns, test, backward=True, before=before, storage=ref.storage):
        if earlier.kind == Kind.VALUE:
            details = earlier.details
            if overlaps((details["start"], details["stop"]), ref.extent):
                yield earlier, None
            continue
        is_op = earlier.kind == Kind.OP
        for item in earlier.outputs or (
            [] if is_op else [item for item in earlier.inputs if item.access != Access.READ]
        ):
            if item.storage == ref.storage and overlaps(item.extent, ref.extent):
                yield earlier, item


def producer(trace: Trace, event: Event, ref: TensorRef) -> Event | None:
    """The latest event that gave an input its bytes: an op that wrote or allocated them, or a stored value."""
    stored = None
    for earlier, written in changes(trace, ref, event.index):
        if written or earlier.details["source"] == Source.SHARED:
            return earlier
        stored = earlier  # an op may have made what was stored
    return stored


def origin_of(trace: Trace, event: Event, ref: TensorRef) -> str:
    made = producer(trace, event, ref)
    if made is None:
        return "from outside the trace"
    if made.kind == Kind.VALUE:
        return f"{_SOURCES.get(made.details['source'], 'stored')} at {made.location}"
    summary = next((item.summary() for item in made.outputs if item.storage == ref.storage), None)
    verb = "allocated, and not written, by" if made.role == Role.ALLOCATE else "from"
    return f"{verb} {made.name}, {made.place}" + (f": {summary}" if summary else "")


def last_uses(trace: Trace) -> dict[int, list[int]]:
    """By event index, the storages that nothing after it touches."""
    last: dict[int, int] = {}
    for batch in trace.batches(["index", "inputs", "outputs"]):
        columns = (batch["inputs"], batch["outputs"])
        storages = np.concatenate([column.flatten().field("storage").to_numpy() for column in columns])
        indices = np.concatenate([batch["index"].take(pc.list_parent_indices(column)).to_numpy() for column in columns])
        order = np.argsort(indices, kind="stable")
        last.update(zip(storages[order].tolist(), indices[order].tolist(), strict=True))
    by_event = defaultdict(list)
    for storage, index in last.items():
        by_event[index].append(storage)
    return by_event
