"""Picking the allocations that may be read before they are written. Most traces have none."""

from collections.abc import Collection
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from dispatchdbg.analysis.selection import is_one_of
from dispatchdbg.model import traits
from dispatchdbg.model.events import Event, Kind, Phase, Role, Source, TensorRef
from dispatchdbg.replay.runtime.setup import Setup
from dispatchdbg.store.reader import Trace

_RESIZES = ("aten.resize_.default", "aten.resize_as_.default")
# In other dtypes, such as a library's byte workspace, a fill pattern cannot be told from data.
_CHECKABLE_DTYPES = ("float", "bfloat", "complex", "int64")


@dataclass(frozen=True)
class Allocation:
    """Memory that an op returned without writing all of it."""

    event: Event
    ref: TensorRef  # the output that holds the memory
    kept: int = 0  # bytes at its start that a resize carried over


def find(trace: Trace, setup: Setup) -> list[Allocation]:
    resized = _resized(trace)
    carried = {allocation.event.inputs[0].storage for allocation in resized if allocation.kept}
    # C++ code fills what it allocates through a pointer, which no op shows.
    allocations = [one for one in (*_allocated(trace, carried), *resized) if one.event.details.get("direct")]
    allocations += _left_by_contract(trace, setup)
    return sorted(allocations, key=lambda allocation: allocation.event.index)


def _having(batch: pa.RecordBatch, column: str, storages: Collection[int]) -> pa.Array:
    held = batch[column].flatten().field("storage")
    rows = pc.list_parent_indices(batch[column]).filter(pc.is_in(held, pa.array(list(storages), held.type)))
    return pc.is_in(batch["index"], batch["index"].take(rows))


def _allocated(trace: Trace, carried: set[int]) -> list[Allocation]:
    """Allocations that were read before ops had fully written them. The recorder stored a value for each such read."""

    def is_unwritten(batch: pa.RecordBatch) -> pa.Array:
        return pc.and_(
            is_one_of(batch["kind"], Kind.VALUE), pc.match_substring(batch["detail"], Source.UNWRITTEN.value)
        )

    def allocates(batch: pa.RecordBatch) -> pa.Array:
        return pc.and_(is_one_of(batch["role"], Role.ALLOCATE), _having(batch, "outputs", storages))

    storages = carried | {event.inputs[0].storage for event in trace.where(["kind", "detail"], is_unwritten)}
    events = trace.where(["role", "outputs"], allocates) if storages else ()
    return [Allocation(event, event.outputs[0]) for event in events]


def _resized(trace: Trace) -> list[Allocation]:
    """Resizes whose new memory is read. A storage that grew gets a new id in the trace."""
    grown = [
        Allocation(event, event.outputs[0], event.inputs[0].nbytes)
        for event in trace.where(["op"], lambda batch: is_one_of(batch["op"], *_RESIZES))
        if event.outputs and event.outputs[0].storage and event.outputs[0].nbytes > event.inputs[0].nbytes
    ]
    read = {allocation.ref.storage for allocation in _mentioned(trace, grown, "kind", Kind.VALUE)}
    for allocation in reversed(grown):
        if allocation.ref.storage in read:
            read.add(allocation.event.inputs[0].storage)
    return [allocation for allocation in grown if allocation.ref.storage in read]


def _left_by_contract(trace: Trace, setup: Setup) -> list[Allocation]:
    """Scratch outputs, which are meant for the backward op, that the forward pass reads."""
    names = {name for batch in trace.batches(["op"]) for name in batch["op"].unique().drop_null().to_pylist()}
    scratch = {name: traits.scratch(name) for name in names if traits.scratch(name) and setup.operator(name)}
    if not scratch:
        return []
    outputs = [
        Allocation(event, ref)
        for event in trace.where(["op"], lambda batch: is_one_of(batch["op"], *scratch))
        for ref in event.outputs
        if ref.name.isdigit() and int(ref.name) in scratch[event.op]
        if ref.storage and ref.numel and ref.dtype.startswith(_CHECKABLE_DTYPES)
    ]
    return _mentioned(trace, outputs, "phase", Phase.FORWARD)


def _mentioned(trace: Trace, allocations: list[Allocation], column: str, value: str) -> list[Allocation]:
    """The allocations that are an input of some event, other than a view, whose `column` holds `value`."""

    def test(batch: pa.RecordBatch) -> pa.Array:
        wanted = pc.and_not(is_one_of(batch[column], value), is_one_of(batch["role"], Role.VIEW))
        return pc.and_(wanted, _having(batch, "inputs", storages))

    storages = {allocation.ref.storage for allocation in allocations}
    events = trace.where([column, "role", "inputs"], test) if storages else ()
    found = {ref.storage for event in events for ref in event.inputs}
    return [allocation for allocation in allocations if allocation.ref.storage in found]
