"""A collective's tensor that is used between the call and the wait for it."""

import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dispatchdbg.analysis import gaps, selection
from dispatchdbg.analysis.flow import view_of
from dispatchdbg.analysis.passes import Pass
from dispatchdbg.analysis.races.steps import BY_VALUES
from dispatchdbg.analysis.races.survey import works
from dispatchdbg.analysis.selection import as_mask, is_one_of
from dispatchdbg.analysis.uses import Uses
from dispatchdbg.model import collectives
from dispatchdbg.model.collectives import OF, WAITER, Waiter
from dispatchdbg.model.events import COMPILED_REGION, Access, Event, Kind, Phase, Role, Status, Sync, TensorRef
from dispatchdbg.model.findings import Conclusions, Finding, FindingKind, Related
from dispatchdbg.model.identity import Identity
from dispatchdbg.model.intervals import is_within
from dispatchdbg.model.overlap import share_bytes
from dispatchdbg.store.reader import Trace

_MOST_FINDINGS = 10
_MOST_KEPT = 2048  # collectives in flight, and suspects
_WAITS = (Sync.WORK_WAIT, Sync.WORK_FUTURE, Sync.DEVICE_SYNCHRONIZE, collectives.WAIT_TENSOR)
_HAS_HANDLES = selection.mentions(WAITER)


@dataclass(eq=False)
class _Flight:
    index: int
    call: dict[str, Any]  # its detail
    storages: list[int]
    is_watched: bool  # every wait for it is in the trace
    has_future: bool = False
    event: Event | None = None  # once an op has come near it

    @property
    def is_in_order(self) -> bool:
        """Whether the group runs its calls one after another on the GPU. Gloo's threads run several at once."""
        return self.call.get("backend") != "gloo"


@dataclass
class _Use:
    collective: int
    index: int
    names: tuple[str, str]  # of the tensor, in the collective and in the use
    waited_at: int | None = None


class InFlight(Pass):
    """It looks at an op only while a collective with a handle is in flight, and only if they share a storage."""

    columns = ("index", "kind", "op", "role", "status", "detail", "step")

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.races: dict[int, _Use] = {}  # by the collective's index
        self._flights: dict[int, _Flight] = {}
        self._suspects: dict[int, _Use] = {}  # a race if the program turns out to wait later, and so C++ did not
        self._last, self._step = -1, 0

    @property
    def signs(self) -> int:
        return len(self.races)

    def add(self, batch: pa.RecordBatch, number: int) -> None:
        index, steps = batch["index"].to_numpy(), batch["step"].to_numpy()
        if any(self._last < start <= index[0] for start in gaps.resumptions(self.trace)):  # a wait may be gone
            self._flights.clear()
        self._last = int(index[-1])
        if not (self._flights or self._suspects or _HAS_HANDLES.at(self.trace, number)):
            return
        uses = Uses.of(self.trace.decode(number, ("index", "inputs", "outputs")))
        rows, storages = uses.where(~uses.is_output & works(batch)[uses.row])
        result_rows, results = uses.where(uses.is_output)
        stops = as_mask(pc.match_substring(batch["detail"], '"collective"')) | as_mask(is_one_of(batch["op"], *_WAITS))
        if self.trace.info.options.get("steps"):  # the wait may be in a step that was not recorded
            stops |= np.diff(steps, prepend=self._step) > 1
        table = batch.select(["op", "status", "detail"]).filter(stops).to_pylist()
        start = 0
        for row, columns in zip([*np.flatnonzero(stops).tolist(), len(batch)], [*table, None], strict=True):
            first, stop = np.searchsorted(rows, [row, row + 1]).tolist()
            self._look_for_uses(index[rows[start:first]], storages[start:first])
            if columns is None:
                break
            if self.trace.info.options.get("steps") and steps[row] > (steps[row - 1] if row else self._step) + 1:
                self._flights.clear()
            own = storages[first:stop]
            if columns["op"] != collectives.WAIT_TENSOR:
                self._look_for_uses(index[rows[first:stop]], own)
            made = results[slice(*np.searchsorted(result_rows, [row, row + 1]))]
            if columns["status"] == Status.RETURNED:
                detail = json.loads(columns["detail"] or "{}")
                self._take(int(index[row]), columns["op"], detail, [*own.tolist(), *made.tolist()])
            start = stop
        self._step = int(steps[-1])

    def _take(self, index: int, op: str, detail: dict[str, Any], storages: list[int]) -> None:
        flights, of = self._flights, detail.get(OF) if type(detail.get(OF)) is int else None
        if op == Sync.WORK_FUTURE:
            if of is not None and (flight := flights.get(of)):
                flight.is_watched, flight.has_future = False, True
        elif op == Sync.WORK_WAIT and of is not None:
            if use := self._suspects.pop(of, None) or self.races.get(of):
                use.waited_at = index
                self.races[of] = use
            if flight := flights.pop(of, None):
                self._land_those_before(flight)
        elif op == Sync.WORK_WAIT:
            flights.clear()
        elif op == Sync.DEVICE_SYNCHRONIZE:
            self._flights = {at: flight for at, flight in flights.items() if not flight.is_in_order}
        elif op == collectives.WAIT_TENSOR:
            for flight in [flight for flight in flights.values() if set(storages) & set(flight.storages)]:
                flights.pop(flight.index, None)
                self._land_those_before(flight)
        elif "collective" in detail:
            flight = _Flight(index, detail, storages, detail.get(WAITER) == Waiter.PROGRAM)
            if WAITER in detail:
                flights[index] = flight
                if len(flights) > _MOST_KEPT:  # a program may send at each step, and never wait
                    del flights[next(iter(flights))]
            else:  # it is waited for out of sight
                self._land_those_before(flight)

    def _land_those_before(self, done: _Flight) -> None:
        """Gloo's barrier, too, waits for the group's earlier calls."""
        if done.is_in_order or done.call.get("collective") == "barrier":
            for flight in list(self._flights.values()):
                if flight.index < done.index and flight.call.get("group") == done.call.get("group"):
                    del self._flights[flight.index]

    def _look_for_uses(self, indices: Any, storages: Any) -> None:
        if not (self._flights and len(storages)):
            return
        busy = [storage for flight in self._flights.values() for storage in flight.storages if storage]
        for index in np.unique(indices[np.isin(storages, busy)]).tolist():
            touched = set(storages[indices == index].tolist())
            for flight in [flight for flight in self._flights.values() if not touched.isdisjoint(flight.storages)]:
                self._judge(flight, self.trace.event(index))

    def _judge(self, flight: _Flight, event: Event) -> None:
        if flight.is_in_order and event.details.get("group") == flight.call.get("group"):
            return
        collective = flight.event = flight.event or self.trace.event(flight.index)
        if not (names := _conflict(collective, event, Identity.of(self.trace.info.environment).rank)):
            return
        del self._flights[flight.index]  # one missing wait is one fault
        if event.op == COMPILED_REGION:  # it may do the waiting itself
            return
        # A comm hook leaves the wait to DDP, which waits only after the hook has returned.
        in_hook = flight.has_future and event.phase == Phase.BACKWARD and _function(event) == _function(collective)
        if flight.is_watched or in_hook:
            self.races[flight.index] = _Use(flight.index, event.index, names)
        else:
            self._suspects[flight.index] = _Use(flight.index, event.index, names)
            if len(self._suspects) > _MOST_KEPT:
                del self._suspects[next(iter(self._suspects))]


def _function(event: Event) -> tuple[str, str] | int:
    return (event.stack[0].file, event.stack[0].function) if event.stack else event.index


def _accesses(event: Event, rank: int | None) -> list[tuple[TensorRef, bool]]:
    """Each tensor that an event uses, and whether it writes it."""
    call = event.details
    if "collective" in call and not (event.op or "").startswith("c10d.") and all(map(_is_only_read, event.inputs)):
        return [(ref, True) for ref in event.outputs]  # a functional collective may have copied its input
    family, is_root = call.get("collective"), call.get("root") == rank
    only_sends = is_root if family == "broadcast" else family == "reduce" and not is_root
    may_update = not only_sends and event.kind != Kind.LAUNCH  # a kernel has "update" for whatever it might write
    return [
        (ref, ref.access == Access.WRITE or (ref.access == Access.UPDATE and may_update))
        for ref in event.inputs
        if ref.access != Access.NONE and ref.storage and ref.numel
    ]


def _is_only_read(ref: TensorRef) -> bool:
    return ref.access == Access.READ


def _conflict(collective: Event, event: Event, rank: int | None) -> tuple[str, str] | None:
    theirs = _accesses(collective, rank)
    for ref, writes in _accesses(event, rank):
        near = [(other, is_written) for other, is_written in theirs if other.storage == ref.storage]
        # An all_gather in place leaves the rank's own piece as it is.
        if not writes and any(not is_written and is_within(ref.extent, other.extent) for other, is_written in near):
            continue
        for other, is_written in near:
            if (writes or is_written) and _is_certain(event, ref, other) and share_bytes(view_of(ref), view_of(other)):
                return other.name, ref.name
    return None


def _is_certain(event: Event, ref: TensorRef, other: TensorRef) -> bool:
    """An op that indexes, or a kernel, may touch only the part of its tensor that is not in flight."""
    is_opaque = event.role == Role.OPAQUE and "collective" not in event.details
    return is_within(ref.extent, other.extent) or not (is_opaque or re.match(BY_VALUES, event.op or ""))


def read_ahead(trace: Trace) -> bool:
    return InFlight.read_ahead(trace) if any(_HAS_HANDLES.all(trace)) else True


def examine(trace: Trace, found: Conclusions) -> None:
    if not any(_HAS_HANDLES.all(trace)):
        return
    races = sorted(InFlight.over(trace).races.values(), key=lambda use: use.index)
    by_line: dict[tuple[object, ...], list[_Use]] = {}
    if races:
        table = trace.columns("index", "file", "line")
        rows = table["index"].to_numpy().searchsorted([use.collective for use in races])
        for use, place in zip(races, table.take(rows).to_pylist(), strict=True):
            by_line.setdefault((place["file"], place["line"]), []).append(use)
    found.findings += [_finding(trace, uses[0], len(uses)) for uses in list(by_line.values())[:_MOST_FINDINGS]]


def _finding(trace: Trace, use: _Use, count: int) -> Finding:
    collective, event = trace.event(use.collective), trace.event(use.index)
    family, name = collective.details["collective"], event.details.get("collective", event.name)
    ref = next(ref for ref in (*event.inputs, *event.outputs) if ref.name == use.names[1])
    sent = next(ref for ref in (*collective.inputs, *collective.outputs) if ref.name == use.names[0])
    verb, does = "reads" if _is_only_read(ref) else "writes", "sending" if _is_only_read(sent) else "using"
    message = f"{name} {verb} a tensor that an asynchronous {family} may still be {does}: nothing has waited for it"
    finding = Finding.at(event, FindingKind.RACE, message, count=count, details=[f"{ref.name}  {ref} on {ref.device}"])
    finding.related.append(Related.at(collective, "conflict", f"the {family} began here"))
    if use.waited_at is not None:
        finding.related.append(Related.at(trace.event(use.waited_at), "wait", "the wait comes only here"))
    wait = "wait() on the handle" if (collective.op or "").startswith("c10d.") else "wait_tensor on the result"
    finding.help.append(f"before {event.location}, call {wait} that {collective.location} returns")
    finding.evidence = {
        "first": collective.index,
        "then": event.index,
        "collective": {key: collective.details.get(key) for key in ("group", "sequence")},
    }
    return finding
