"""Opening a trace, whether its process lives, ended or died."""

import bisect
import os
import shutil
import tempfile
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dispatchdbg.model.conformance import conforms
from dispatchdbg.model.errors import DispatchdbgError, TraceError, UsageError
from dispatchdbg.model.events import Event
from dispatchdbg.model.run import RunInfo, State
from dispatchdbg.store import foreign, lifecycle, limits, liveness, objects, rows, schema
from dispatchdbg.store.container import CheckedFile, refusing
from dispatchdbg.store.names import Names
from dispatchdbg.store.paths import TracePaths, shown
from dispatchdbg.store.values import Values, ValueSource

_ROWS_AT_ONCE = 512  # that become Python objects


@dataclass
class Bookmark:
    """A reader of the batches in their order, and how far it has come."""

    reader: Any
    key: int = -1  # of the last batch that it read
    count: int = 0  # of the batches that it read, some of which a growing trace may have dropped since
    last_sign: int = -1  # the key of the last batch in which it met something of note


class Trace:
    """A recorded run. `table` has one row per event."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = TracePaths.of(path).trace
        self.files = TracePaths(self.path)  # where the rows really are: for a live trace, a snapshot
        self._open()
        if self.info.state == State.LIVE and not self.info.rows:
            with refusing(self.files.journal):
                foreign.check_journal(self.files.journal)
            self._read_journal()
        self._checked: dict[int, set[str]] = defaultdict(set)  # the columns of each batch that have passed
        self._memos: dict[int, dict[object, Any]] = defaultdict(dict)
        self.bookmarks: dict[type, Bookmark] = {}
        self._batch = lru_cache(maxsize=2)(self._decode_whole)
        self._check_length()

    def _check_length(self) -> None:
        if len(self) != self.info.rows and not self.truncated:
            raise TraceError(f"{shown(self.path)} is corrupt: it has {len(self):,} of its {self.info.rows:,} events")

    def _open(self) -> None:
        self._file = CheckedFile(self.files.trace, "events", schema.EVENTS)
        self.truncated = self._file.truncated
        try:
            self.info = RunInfo.from_json(self._file.info)
            sound = conforms(self.info, RunInfo) and self.info.state in list(State)
        except (AttributeError, LookupError, TypeError, ValueError):
            sound = False
        if not sound:
            raise TraceError(f"{shown(self.path)} is corrupt: its description of the run is malformed")
        with refusing(self.path):
            limits.at_most(limits.EVENTS, self.info.rows, "events")
            limits.at_most(limits.DEVICES, len(self.info.devices), "devices")

    @contextmanager
    def on_trust(self, *others: "Trace") -> Iterator[None]:
        """For work that takes the rows at their word. Each may be well formed, and yet not be what any op does."""
        try:
            yield
        except (DispatchdbgError, OSError):
            raise
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[-1]
            names = " or ".join(shown(trace.path) for trace in (self, *others))
            raise TraceError(
                f"{names} holds something that makes no sense ({type(error).__name__} at "
                f"{Path(where.filename).name}:{where.lineno}): it is damaged, or this is a bug in dispatchdbg"
            ) from error

    def _read_journal(self) -> None:
        paths, run = self.files, self.info.run
        try:
            if lifecycle.read_metadata(paths.journal).run != run:
                raise TraceError(f"{shown(paths.journal)} is from another run than {shown(self.path)}")
            if is_recording := lifecycle.is_recording(paths):
                self._snapshot(State.LIVE)
            elif is_recording is None:
                self._snapshot_from_afar()
            else:
                try:
                    lifecycle.finish(paths, run)
                except OSError:  # the folder is read-only or full, or someone's file is in the way
                    self._snapshot(State.DIED)
        except FileNotFoundError:  # either it was finished this instant, or the journal was left behind
            self.files = paths
        except OSError as error:
            raise TraceError(f"cannot read {shown(paths.journal)}: {error.strerror}") from None
        except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise TraceError(f"{shown(paths.journal)} is corrupt: its records cannot be read") from error
        except (MemoryError, pa.ArrowException) as error:
            raise TraceError(f"{shown(paths.journal)} is corrupt, or too large to read here") from error
        self._open()
        if self.files == paths and self.info.state == State.LIVE:
            raise TraceError(
                f"{shown(self.path)} is unfinished, and its events are in {shown(paths.journal)}, which is missing"
            )

    def _snapshot_from_afar(self) -> None:
        environment, journal = self.info.environment, self.files.journal
        writer = f"process {environment.get('pid')} on {environment.get('host')}"
        if liveness.has_heartbeat(journal):
            self._snapshot(State.LIVE, f"{writer} is recording: its latest ops and marks may not be visible from here")
        else:
            self._snapshot(
                State.DIED,
                f"{writer} shows no sign of life, so it is read as dead, but that cannot be proven from here: it may "
                f"be suspended, or {shown(journal)} may be a copy made while it ran. The journal is left as it is",
            )

    def _snapshot(self, state: State, *notes: str) -> None:
        folder = tempfile.mkdtemp(prefix="dispatchdbg-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        journal, self.files = self.files.journal, TracePaths(Path(folder, self.path.name))
        lifecycle.write_trace(journal, self.files, state, notes)
        (journal / "facts").stat()  # it goes first, so no segment was removed under the snapshot by a finisher

    @cached_property
    def _bounds(self) -> list[tuple[int, int]]:
        """For each batch, the index of its first row and how many rows it has."""
        bounds, last, segment = [], -1, -1
        for batch in self.batches(["index", "segment"]):
            first = batch["index"][0].as_py()
            # Another thread's op may end one segment after the next has begun.
            if (batch["segment"][0].as_py(), first) <= (segment, last):
                raise TraceError(f"{shown(self.path)} is corrupt: its rows are out of order")
            bounds.append((first, len(batch)))
            last, segment = batch["index"][-1].as_py(), batch["segment"][-1].as_py()
        return bounds

    @cached_property
    def keys(self) -> Sequence[int]:
        """For each batch, a number that rises, and that stays the same if earlier batches are dropped."""
        return range(len(self._file.batches))

    @cached_property
    def names(self) -> Names:
        """What the program called its tensors. A tensor of an event has its own as `named`."""
        return Names(self, [first for first, _ in self._bounds])

    def memo(self, number: int) -> dict[object, Any]:
        """Where readers keep what they have worked out from one batch alone."""
        return self._memos[number]

    def __len__(self) -> int:
        return sum(count for _, count in self._bounds)

    def __repr__(self) -> str:
        return f"<Trace {shown(self.path)}: {len(self):,} events>"

    def _decode_whole(self, number: int) -> pa.RecordBatch:
        return self.decode(number, schema.EVENTS.names)

    def _unchecked(self, number: int, columns: Collection[str]) -> list[str]:
        return sorted(set(columns) - self._checked[number])

    def decode(self, number: int, columns: Collection[str]) -> pa.RecordBatch:
        """Some columns of one batch."""
        positions = sorted(map(schema.EVENTS.get_field_index, columns))
        new = self._unchecked(number, columns)
        batch = self._file.decode(self._file.batches[number], positions, validated=not new)
        with refusing(self.path):
            for name in new:
                rows.check_column(name, batch[name])
        self._checked[number].update(new)
        return batch

    def _events(self, batch: pa.RecordBatch) -> list[Event]:
        events = objects.events_in(batch)
        with refusing(self.path):
            for event in events:
                rows.check_event(event)
        for event in events if self.info.names else ():
            lookup = partial(self.names.of, event.index)
            for ref in (*event.inputs, *event.outputs):
                ref.name_through(lookup)
        return events

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Some columns, a few thousand rows at a time. The rest stay compressed."""
        return (self.decode(number, columns) for number in range(len(self.keys)))

    def columns(self, *names: str) -> pa.Table:
        fields = pa.schema([field for field in schema.EVENTS if field.name in names])
        return pa.Table.from_batches(self.batches(names), fields)

    @cached_property
    def table(self) -> pa.Table:
        """Every event, as a pyarrow.Table."""
        return self.columns(*schema.EVENTS.names)

    def events(self, start: int = 0) -> Iterator[Event]:
        return self.picked(None, start)

    def picked(self, test: Callable[[pa.RecordBatch], pa.Array] | None, start: int = 0) -> Iterator[Event]:
        """Like `where`, for a reader that goes through most events. The test gets every column."""
        for number in range(max(self._batch_of(start), 0), len(self._bounds)):
            batch = self._decode_whole(number)
            batch = batch.filter(test(batch)) if test else batch
            for row in range(0, len(batch), _ROWS_AT_ONCE):
                yield from (event for event in self._events(batch.slice(row, _ROWS_AT_ONCE)) if event.index >= start)

    def _batch_of(self, index: int) -> int:
        return bisect.bisect_right(self._bounds, index, key=lambda bound: bound[0]) - 1

    def batches_between(self, after: int, before: int) -> range:
        """The numbers of those that may hold an event between two indices."""
        return range(max(self._batch_of(after), 0), self._batch_of(before) + 1)

    def where(
        self,
        columns: Sequence[str],
        test: Callable[[pa.RecordBatch], pa.Array],
        *,
        backward: bool = False,
        after: int = -1,
        before: int = 2**62,
        storage: int | None = None,
        among: Callable[[int], bool] | None = None,
    ) -> Iterator[Event]:
        """The events between two indices that a test on some columns picks. Only those become Python objects.

        A test that picks only events with some `storage` among their inputs or outputs may say so, and is quicker.
        So is one with `among`, which says of a batch's number whether that can have any such event.
        """
        numbers = self.batches_between(after, before)
        for number in filter(among or (lambda _: True), reversed(numbers) if backward else numbers):
            memo = self.memo(number)
            if storage is not None and "storages" in memo and storage not in memo["storages"]:
                continue
            batch = self.decode(number, {"index", *columns})
            if storage is not None and "storages" not in memo:
                both = [batch[name].flatten().field("storage") for name in ("inputs", "outputs")]
                memo["storages"] = pc.unique(pa.concat_arrays(both)).to_numpy()
            between = pc.and_(pc.greater(batch["index"], after), pc.less(batch["index"], before))
            picked = pc.indices_nonzero(pc.fill_null(pc.and_(test(batch), between), False)).to_pylist()
            picked, count = picked[::-1] if backward else picked, 1
            while picked:  # most callers want only the first few
                whole = self._batch(number)
                yield from self._events(whole.take(picked[:count]) if count > 1 else whole.slice(picked[0], 1))
                picked, count = picked[count:], min(2 * count, _ROWS_AT_ONCE)

    def event(self, index: int) -> Event:
        number = self._batch_of(index)
        if number >= 0 and index < 2**63:
            batch = self._batch(number)
            if (row := batch["index"].index(index).as_py()) >= 0:
                return self._events(batch.slice(row, 1))[0]
        raise UsageError(f"{shown(self.path)} has no op {index}: it holds {len(self):,} events")

    def values(self) -> Values | None:
        """The values file, if it is there."""
        return Values(self.files.values, self.info.run, self.path) if self.files.values.exists() else None

    def value_source(self) -> ValueSource | None:
        """For the analyses, which also run before there is a values file."""
        return self.values()


class OwnTrace(Trace):
    """One that this process has just written. Its checksums are verified, but its columns need no checks."""

    def _check_length(self) -> None:
        """That would read the whole file."""

    def _unchecked(self, number: int, columns: Collection[str]) -> list[str]:
        return []
