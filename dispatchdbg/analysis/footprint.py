"""What held a device's memory, by the line that made each storage, and what grew.

No row says when a storage dies. It is known to be alive from its first event until its last, or until a later census
that lists it. So a footprint is exact at a census, and a lower bound anywhere else.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dispatchdbg.analysis.selection import plain_values
from dispatchdbg.analysis.uses import Numbers, Uses, field_of
from dispatchdbg.model.errors import is_out_of_memory
from dispatchdbg.model.events import Kind, Phase, short_name
from dispatchdbg.model.run import OUT_OF_MEMORY, Census
from dispatchdbg.model.sizes import in_units
from dispatchdbg.store.reader import Trace

_LEAST_STEPS = 3  # from which a line's tensors must be alive, for it to count as growing
_LEAST_SHARE = 0.001  # of all bytes. A list of losses grows too, and does no harm
_LEAST_CALLS = 4  # the same, where no optimizer counts steps
_PHASES: dict[str | None, str] = {Phase.BACKWARD: ", in backward", Phase.OPTIMIZER: ", in the optimizer"}


class Birth(NamedTuple):
    """A storage, and its first event."""

    event: int
    nbytes: int
    is_made: bool  # by that event
    op: str | None
    file: str | None
    line: int | None
    module: str | None
    phase: str | None
    step: int


class Growth(NamedTuple):
    nbytes: int  # in all
    times: int
    unit: str  # step or call
    since: int  # an event

    def __str__(self) -> str:
        return f"grew by {in_units(self.nbytes / self.times)} in each of {self.times:,} {self.unit}s"


@dataclass
class Holding:
    """The storages that one line made in one phase, or that it was the first to use, largest first."""

    births: list[Birth] = field(default_factory=list)
    growth: Growth | None = None

    @property
    def nbytes(self) -> int:
        return sum(birth.nbytes for birth in self.births)

    @property
    def makers(self) -> str:
        """Its ops and its modules, those with the most bytes first."""
        first = self.births[0]
        ops = _some([short_name(op) for op, _ in bytes_by("op", self.births)])
        modules = _some([f"`{module}`" for module, _ in bytes_by("module", self.births)])
        words = [f"made by {ops}" if first.is_made else "made by no recorded op, and first used here"]
        words += [f"in {modules}"] if modules else []
        return " ".join(words) + _PHASES.get(first.phase, "")


def _some(names: list[str]) -> str:
    return f"{', '.join(names[:2])} and {len(names) - 2:,} more" if len(names) > 2 else " and ".join(names)


def bytes_by(column: str, births: list[Birth]) -> list[tuple[str, int]]:
    sizes: Counter[str] = Counter()
    for birth in births:
        sizes[getattr(birth, column)] += birth.nbytes
    return [(name, size) for name, size in sizes.most_common() if name]


@dataclass
class Footprint:
    """One device at one moment."""

    device: str
    event: int
    nbytes: int
    is_exact: bool
    holdings: list[Holding]  # largest first

    @property
    def births(self) -> list[Birth]:
        return [birth for holding in self.holdings for birth in holding.births]

    @property
    def unattributed(self) -> int:
        """The bytes of storages that have no event: those were dropped, or no op used the storage."""
        return self.nbytes - sum(holding.nbytes for holding in self.holdings)


class _Lives(NamedTuple):
    """Of one device's storages, sorted by id."""

    storage: Numbers
    first: Numbers  # twice the index of the event, plus one if the storage is its output alone
    last: Numbers
    nbytes: Numbers

    def merged(self) -> "_Lives":
        order = np.argsort(self.storage, kind="stable")
        storage, starts = np.unique(self.storage[order], return_index=True)
        first, last = np.minimum.reduceat(self.first[order], starts), np.maximum.reduceat(self.last[order], starts)
        return _Lives(storage, first, last, self.nbytes[order][starts])


def _lives(trace: Trace) -> dict[str, _Lives]:
    parts = defaultdict(list)
    for batch in trace.batches(["index", "inputs", "outputs"]):
        uses, nbytes = Uses.of(batch), field_of(batch, "nbytes").to_numpy()
        words = field_of(batch, "device").dictionary_encode()
        devices, is_memory = words.indices.to_numpy(), (uses.storage > 0) & (nbytes > 0)
        for number in np.unique(devices[is_memory]).tolist():
            here = is_memory & (devices == number)
            part = _Lives(uses.storage[here], (2 * uses.event + uses.is_output)[here], uses.event[here], nbytes[here])
            parts[words.dictionary[number].as_py()].append(part.merged())
    return {device: _Lives(*map(np.concatenate, zip(*some, strict=True))).merged() for device, some in parts.items()}


def _peak(lives: _Lives) -> tuple[int, int]:
    """The last event at which the most bytes are alive, and those bytes."""
    moments = np.concatenate([lives.last + 1, lives.first // 2])  # a death comes before a birth at the same moment
    order = np.argsort(moments, kind="stable")
    totals = np.concatenate([-lives.nbytes, lives.nbytes])[order].cumsum()
    at = len(totals) - 1 - int(totals[::-1].argmax())
    return int(moments[order][at]), int(totals[at])


def peaks(trace: Trace) -> list[Footprint]:
    """Of each device: when its memory ran out, if that ended the program, and otherwise at its peak."""
    found = []
    for device, lives in sorted(_lives(trace).items(), key=lambda item: (item[0] == "cpu", item[0])):
        censuses = [census for census in trace.info.censuses.values() if census.device == device]
        last = lives.last.copy()
        for census in censuses:
            listed = np.isin(lives.storage, census.storages)
            last[listed] = np.maximum(last[listed], census.event)
        moment, peak = _peak(lives._replace(last=last))
        fullest = max(censuses, key=lambda census: census.nbytes, default=None)
        if census_then := ran_out_on(trace, device) or (fullest if fullest and fullest.nbytes > peak else None):
            found.append(_at_census(trace, lives, census_then))
        else:
            alive = (lives.first // 2 <= moment) & (moment <= last)
            found.append(Footprint(device, moment, peak, False, _holdings(trace, lives, np.flatnonzero(alive), moment)))
    return found


def ran_out_on(trace: Trace, device: str) -> Census | None:
    """Unless the program recovered."""
    failure, census = trace.info.failure, trace.info.censuses.get(f"{OUT_OF_MEMORY} {device}")
    if not (failure and census):
        return None
    return (
        census if failure.index == census.event or (failure.index is None and is_out_of_memory(failure.error)) else None
    )


def _at_census(trace: Trace, lives: _Lives, census: Census) -> Footprint:
    alive = np.flatnonzero(np.isin(lives.storage, census.storages))
    return Footprint(census.device, census.event, census.nbytes, True, _holdings(trace, lives, alive, census.event))


def _births(trace: Trace, lives: _Lives, alive: Numbers) -> list[Birth]:
    alive = alive[np.argsort(lives.first[alive], kind="stable")]
    indices, births = lives.first[alive] // 2, []
    names = ["kind", *Birth._fields[3:]]
    for number in trace.batches_between(int(indices[0]), int(indices[-1])) if len(indices) else ():
        rows = pc.index_in(pa.array(indices), trace.decode(number, ["index"])["index"])
        if rows.null_count == len(rows):
            continue
        here, batch = alive[rows.is_valid().to_numpy(zero_copy_only=False)], trace.decode(number, names)
        columns = (plain_values(batch[name].take(rows.drop_null())) for name in names)
        sizes = zip(lives.first[here].tolist(), lives.nbytes[here].tolist(), strict=True)
        for (first, nbytes), (kind, op, *place) in zip(sizes, zip(*columns, strict=True), strict=True):
            is_made = bool(first % 2) or op == "aten.lift_fresh.default"
            births.append(Birth(first // 2, nbytes, is_made, op if is_made and kind != Kind.VALUE else None, *place))
    return births


def _holdings(trace: Trace, lives: _Lives, alive: Numbers, moment: int) -> list[Holding]:
    by_line: dict[tuple[object, ...], Holding] = defaultdict(Holding)
    for birth in _births(trace, lives, alive):
        by_line[birth.file, birth.line, birth.phase, birth.is_made].births.append(birth)
    total = sum(holding.nbytes for holding in by_line.values())
    for holding in by_line.values():
        growth = _growth(holding.births, moment)
        holding.growth = growth if growth and growth.nbytes >= _LEAST_SHARE * total else None
        holding.births.sort(key=lambda birth: -birth.nbytes)
    return sorted(by_line.values(), key=lambda holding: -holding.nbytes)


def _growth(births: list[Birth], moment: int) -> Growth | None:
    """Where the results of many calls of one op in one module are all alive, and the calls went on until lately."""
    calls = defaultdict(list)
    for birth in births:
        calls[birth.op, birth.module].append(birth)
    grown = []
    for some in calls.values():
        steps, events = len({birth.step for birth in some}), len({birth.event for birth in some})
        span, idle = some[-1].event - some[0].event, moment - some[-1].event
        # One line allocates all of a model's layers, so allocations count only if they have not stopped.
        has_stopped = some[0].op in (None, "aten.empty.memory_format") and idle * events > 2 * span
        is_loop = events >= _LEAST_CALLS and some[0].phase == Phase.FORWARD and not has_stopped
        if idle <= span and (steps >= _LEAST_STEPS or is_loop):
            times, unit = (steps, "step") if steps >= _LEAST_STEPS else (events, "call")
            grown.append(Growth(sum(birth.nbytes for birth in some), times, unit, some[0].event))
    if not grown:
        return None
    return max(grown)._replace(nbytes=sum(one.nbytes for one in grown), since=min(one.since for one in grown))


def in_replay(trace: Trace) -> dict[str, tuple[int, int]]:
    """By device: the most bytes that a replay's storages take at once, and the bytes of the largest one."""
    return {device: (_peak(lives)[1], int(lives.nbytes.max())) for device, lives in _lives(trace).items()}
