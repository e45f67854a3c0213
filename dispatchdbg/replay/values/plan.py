"""Which events a tensor depends on: a walk backward over the rows, following storages."""

import json
from collections.abc import Callable, Container, Iterable, Iterator
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dispatchdbg.analysis.passes import Summary
from dispatchdbg.analysis.selection import as_mask, is_one_of, plain_values
from dispatchdbg.analysis.uses import Uses, field_of
from dispatchdbg.model.events import CAPTURE, GRAPH, Access, Kind, Role, Source
from dispatchdbg.store.reader import Trace

Version = tuple[int, int]  # a storage, and the event that last wrote it


class Action(Enum):
    RUN = auto()
    LOAD = auto()  # a stored value
    SEED = auto()  # a stored random state
    ALLOCATE = auto()
    RESTORE = auto()  # what it wrote is at hand from an earlier question


class Row(NamedTuple):
    """An event that changes what a replay holds."""

    event: int
    action: Action
    step: int
    thread: str | None
    forward: int | None
    detail: str | None
    reads: list[int]
    writes: list[int]
    keeps: list[int]  # those of `writes` that it covers only in part


def _rows(batch: pa.RecordBatch) -> list[Row]:
    uses, access, shapes = Uses.of(batch), field_of(batch, "access"), field_of(batch, "shape")
    size = field_of(batch, "itemsize").to_numpy().astype(np.int64)
    np.multiply.at(size, pc.list_parent_indices(shapes).to_numpy(), shapes.flatten().to_numpy())
    is_value, is_memory = as_mask(is_one_of(batch["kind"], Kind.VALUE)), (uses.storage > 0) & (size > 0)
    # A replay runs a region's forward again, in place of what that saved.
    is_saved = as_mask(pc.starts_with(field_of(batch, "name").cast(pa.string()), "saved["))
    is_read = as_mask(is_one_of(access, Access.READ, Access.UPDATE)) & ~uses.is_output & ~is_saved & is_memory
    is_written = as_mask(is_one_of(access, Access.WRITE, Access.UPDATE)) | is_value[uses.row]
    is_written = (
        is_written | (uses.is_output & as_mask(is_one_of(batch["role"], Role.ALLOCATE))[uses.row])
    ) & is_memory
    in_part = is_written & (size < field_of(batch, "nbytes").to_numpy())
    storages = (uses.by_row(mask, len(batch)) for mask in (is_read, is_written, in_part))
    names = ("index", "kind", "role", "step", "thread", "forward", "detail")
    rows = []
    for index, kind, role, *rest in zip(*(plain_values(batch[name]) for name in names), *storages, strict=True):
        detail = rest[3] or ""
        if kind == Kind.VALUE:
            action = Action.SEED if f'"{Source.GENERATOR}"' in detail else Action.LOAD
        elif role in (Role.COMPUTE, Role.OPAQUE, Role.ALLOCATE) and not is_part_of_another(detail):
            action = Action.ALLOCATE if role == Role.ALLOCATE else Action.RUN
        else:
            continue
        rows.append(Row(index, action, *rest))
    return rows


def is_part_of_another(detail: str | None) -> bool:
    """Whether it runs inside a region or a CUDA graph, whose own event stands for it."""
    return bool(detail and ('"within"' in detail or '"captured"' in detail))


_ROWS = Summary(["index", "kind", "role", "step", "thread", "forward", "detail", "inputs", "outputs"], _rows)


class Step(NamedTuple):
    row: Row
    frees: list[int]  # the storages that no later step of the plan uses


class Planner:
    """`has_value` says whether a value's bytes are in the file. `graph_reads` gives a CUDA graph's host inputs."""

    def __init__(
        self, trace: Trace, has_value: Callable[[int, int], bool], graph_reads: Callable[[int], Iterable[int]]
    ) -> None:
        self._trace, self._has_value, self._graph_reads = trace, has_value, graph_reads

    def _backward(self, start: int) -> Iterator[Row]:
        for number in reversed(self._trace.batches_between(-1, start)):
            yield from (row for row in reversed(_ROWS.at(self._trace, number)) if row.event <= start)

    def plan(self, storages: Iterable[int], moment: int, at_hand: Container[Version], *, run: bool) -> list[Step]:
        """What gives the storages their contents as of the event at `moment`. With `run`, that event runs too."""
        needed, forced, seeds = set(storages), {moment} if run else set(), set[str | None]()
        used, steps, floor = set(needed), list[Step](), self._trace.info.segment_start(moment)
        for row in self._backward(moment):
            if row.event < floor or not (needed or forced or seeds):
                break
            if row.action is Action.SEED:
                steps += [Step(row, [])] if row.thread in seeds else []
            if row.action in (Action.SEED, Action.RUN):  # a random state directly precedes its op
                seeds.discard(row.thread)
            if row.event not in forced and needed.isdisjoint(row.writes):
                continue
            wanted = needed.intersection(row.writes)
            needed -= wanted
            if row.action is Action.ALLOCATE:
                continue
            # A graph's backward needs its forward's graph to have run, and no row links the two.
            is_graph = CAPTURE in (row.detail or "") and CAPTURE in json.loads(row.detail or "")
            if row.event not in forced and not is_graph and all((one, row.event) in at_hand for one in wanted):
                row = row._replace(action=Action.RESTORE, reads=[], writes=list(wanted))
            elif row.action is Action.LOAD:
                needed.update(() if self._starts_anew(row) else row.writes)
            else:
                row = row._replace(reads=[*row.reads, *self._graph_reads(row.event)]) if is_graph else row
                needed.update(row.reads, row.keeps)
                seeds.add(row.thread)
                if row.forward is not None and f'"{GRAPH}"' in (row.detail or "") and self._is_held(row.forward):
                    forced.add(row.forward)
                    floor = min(floor, self._trace.info.segment_start(row.forward))
            forced.discard(row.event)
            steps.append(Step(row, list({*row.reads, *row.writes} - used)))
            used.update(steps[-1].frees)
        return steps[::-1]

    def _is_held(self, index: int) -> bool:
        return any(segment["first"] <= index <= segment["last"] for segment in self._trace.info.segments)

    def _starts_anew(self, row: Row) -> bool:
        """Whether a stored value makes all earlier contents of its storage irrelevant."""
        details = json.loads(row.detail or "{}")
        is_there = details["source"] != Source.RESULT or self._has_value(row.event, details["stop"] - details["start"])
        return bool(details["first"]) and is_there
