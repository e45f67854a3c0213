"""Running a plan, and knowing for each storage whether it holds the recorded bits."""

import contextlib
from collections.abc import Callable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from dispatchdbg.devices.base import as_bytes
from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.events import Access, Event, Source, TensorRef
from dispatchdbg.replay.runtime.cuda_graphs import Captures
from dispatchdbg.replay.runtime.digests import are_close
from dispatchdbg.replay.runtime.indexed import IndexedPart
from dispatchdbg.replay.runtime.memory import Trust
from dispatchdbg.replay.runtime.replayer import Replayer
from dispatchdbg.replay.runtime.setup import Setup
from dispatchdbg.replay.values.plan import Action, Planner, Row, Step
from dispatchdbg.replay.values.versions import Flaw, Kept, Versions
from dispatchdbg.store import schema
from dispatchdbg.store.reader import Trace

# A neighbour of the op may need any weight of its step, and so all of the step before, and that one's optimizer state.
_RECENT_STEPS = 2
_LAST_EVENTS = 64  # of a plan, before each of which a storage of any size is copied
_SMALL = 1 << 20


class Rebuilder:
    """Owns one Replayer, whose memory is empty between questions, and the versions that are kept."""

    def __init__(self, trace: Trace, setup: Setup) -> None:
        self._trace, self._setup, self._values = trace, setup, trace.values()
        self.replayer, self._captures = Replayer(trace, setup), Captures(trace)
        self._memory, self._versions = self.replayer.memory, Versions(set(setup.devices.values()))
        self._planner = Planner(trace, self.has_value, self._host_inputs)
        self._held: dict[int, tuple[Row, TensorRef]] = {}  # by storage: its last write
        self._flaws: dict[int, Flaw] = {}
        self._touched: set[int] = set()
        self.replayed = 0  # ops, in all

    def has_value(self, index: int, length: int) -> bool:
        return self._values is not None and self._values.pieces(index, length) is not None

    def _host_inputs(self, index: int) -> set[int]:
        """A CUDA graph keeps a host scalar as it was during the capture, so its replay does not list that."""
        captured = self._captures.ops_of(self._trace.event(index))
        return {ref.storage for event in captured for ref in event.inputs if ref.is_read and ref.device == "cpu"}

    def flaw_of(self, ref: TensorRef) -> Flaw | None:
        return self._flaws.get(ref.storage)

    def has(self, ref: TensorRef) -> bool:
        return self._memory.slot(ref).storage is not None

    @contextlib.contextmanager
    def at(self, moment: int, refs: list[TensorRef], visit: Callable[[Event], None] | None = None) -> Iterator[None]:
        """Inside, the replayer's memory has the tensors as they were once the event at `moment` had run.

        `visit` runs that event, or each op of that CUDA graph, in the usual way's place.
        """
        steps = self._planner.plan({ref.storage for ref in refs}, moment, self._versions, run=visit is not None)
        self._touched = {ref.storage for ref in refs}
        recent = max((step.row.step for step in steps), default=0) - _RECENT_STEPS
        try:
            self._run(steps, recent, moment, visit)
            yield
            self._release(list(self._held), recent)
        finally:
            self._memory.free([*self._touched])
            self._held, self._flaws = {}, {}

    def _run(self, steps: list[Step], recent: int, moment: int, visit: Callable[[Event], None] | None) -> None:
        # The copies that this plan makes could push these out.
        restores = (step.row for step in steps if step.row.action is Action.RESTORE)
        at_hand = {row.event: [self._versions[one, row.event] for one in row.writes] for row in restores}
        events = self._events([step.row.event for step in steps if step.row.action is not Action.RESTORE])
        for left, (row, frees) in zip(range(len(steps), 0, -1), steps, strict=True):
            self._touched.update(row.reads, row.writes)
            if row.action is Action.RESTORE:
                for kept in at_hand.pop(row.event):
                    self._restore(row, kept)
            else:
                event = next(events)
                for storage in row.writes if row.step >= recent else ():
                    self._copy_before_write(storage, row, is_late=left <= _LAST_EVENTS)
                if row.action is Action.RUN:
                    self.replayer.step(event, visit if visit and row.event == moment else self.run, self._skipped)
                else:
                    self._load(event)
                written = {ref.storage: ref for ref in (*event.inputs, *event.outputs)}
                self._held.update({storage: (row, written[storage]) for storage in row.writes})
                for storage in row.writes if visit and row.event == moment else ():
                    self._held.pop(storage, None)  # `visit` need not leave the event's results there
            self._release(frees, recent if row.step >= recent else None)

    def _events(self, indices: list[int]) -> Iterator[Event]:
        wanted = pa.array(indices, schema.EVENTS.field("index").type)
        after, before = (indices[0] - 1, indices[-1] + 1) if indices else (-1, -1)
        return self._trace.where(["index"], lambda batch: pc.is_in(batch["index"], wanted), after=after, before=before)

    def _copy_before_write(self, storage: int, row: Row, *, is_late: bool) -> None:
        """A large storage that each op updates, such as a KV cache, is copied once in a step."""
        if (last := self._held.get(storage)) is None or (storage, last[0].event) in self._versions:
            return
        written, ref = last
        if (is_late or written.step < row.step or ref.nbytes <= _SMALL) and self._versions.fits(ref.nbytes):
            data = self._memory.slot(ref).storage
            copy = None if data is None else data.clone()
            self._versions.put((storage, written.event), Kept(ref, copy, self._flaws.get(storage)))

    def _release(self, storages: list[int], recent: int | None) -> None:
        for storage in storages:
            flaw = self._flaws.pop(storage, None)
            if (last := self._held.pop(storage, None)) and recent is not None and self._versions.fits(last[1].nbytes):
                self._versions.put((storage, last[0].event), Kept(last[1], self._memory.slot(last[1]).storage, flaw))
        self._memory.free(storages)

    def _restore(self, row: Row, kept: Kept) -> None:
        ref = kept.ref
        self._memory.free([ref.storage])
        if kept.data is not None:
            target = as_bytes(self._memory.tensor(ref).untyped_storage())
            target[: ref.nbytes].copy_(as_bytes(kept.data)[: ref.nbytes])
        self._mark(ref, kept.flaw)
        self._held[ref.storage] = row, ref

    def _mark(self, ref: TensorRef, flaw: Flaw | None) -> None:
        self._memory.slot(ref).trust = flaw.trust if flaw else Trust.EXACT
        if flaw:
            self._flaws[ref.storage] = flaw
        else:
            self._flaws.pop(ref.storage, None)

    def _load(self, event: Event) -> None:
        self.replayer.load(event)
        for ref in event.inputs:
            details = event.details
            if self._memory.slot(ref).trust == Trust.EXACT:
                self._mark(ref, None)
            elif details["source"] != Source.RESULT and not self.has_value(
                event.index, details["stop"] - details["start"]
            ):
                self._mark(ref, Flaw(Trust.LOST, event, Reason.NOT_STORED))

    def _inherited(self, event: Event) -> Flaw | None:
        """The worst among its inputs, and of those the earliest."""
        flaws = (self._flaws.get(ref.storage) for ref in event.inputs if ref.is_read) if self._flaws else ()
        return min(filter(None, flaws), key=lambda flaw: (-flaw.trust, flaw.event.index), default=None)

    def _skipped(self, reason: Reason, event: Event) -> None:
        inherited = self._inherited(event)
        flaw = inherited if inherited and inherited.trust == Trust.LOST else Flaw(Trust.LOST, event, reason)
        for ref in (*event.inputs, *event.outputs):
            if ref.storage and ref.access in (Access.WRITE, Access.UPDATE):
                self._touched.add(ref.storage)
                self._mark(ref, flaw)

    def run(self, event: Event) -> None:
        """Raises Skipped."""
        inherited = self._inherited(event)
        part = IndexedPart.of(self.replayer.prepare(event)) if any(ref.part for ref in event.outputs) else None
        self.replayer.run_unchecked(event)
        self.replayed += 1
        for ref in event.outputs:
            if ref.storage and ref.numel and ref.access != Access.NONE:
                self._touched.add(ref.storage)
                is_whole = (ref.fills_storage or ref.name[0].isdigit()) and not ref.part
                flaw = self._judge(event, ref, inherited, part)
                before = None if is_whole else self._flaws.get(ref.storage)
                self._mark(ref, max(filter(None, (before, flaw)), key=lambda one: one.trust, default=None))

    def _judge(self, event: Event, ref: TensorRef, inherited: Flaw | None, part: IndexedPart | None) -> Flaw | None:
        """With no digest to compare, an output is as good as its inputs."""
        if not self.has(ref):
            return Flaw(
                Trust.LOST, event, Reason.NOT_ON_CPU if event.device in self._setup.cpu_fallback else Reason.MALFORMED
            )
        if (recorded := ref.any_digest if part else ref.digest) is None:
            return inherited
        replayed = part.digest() if part else self._setup.digest(self._memory.view(ref), recorded)
        if replayed.hash == recorded.hash:
            return None
        is_far = not are_close(recorded, replayed, ref.digested_numel)
        return (inherited or Flaw(Trust.DRIFTED, event))._replace(trust=Trust.DRIFTED, is_far=is_far)
