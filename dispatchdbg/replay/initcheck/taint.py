"""Tracking uninitialized memory through a replay, until a result depends on it or it is freed or overwritten.

Reading such memory is no fault by itself: programs copy half-filled buffers, and compute on padding that they drop.
"""

import re
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from dispatchdbg.analysis import flow
from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.events import Access, Event, Kind, Phase, Progress, Role, Source, Status, TensorRef
from dispatchdbg.ops import domains, reference
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.registry import is_elementwise
from dispatchdbg.replay.initcheck import allocations, differential
from dispatchdbg.replay.initcheck.allocations import Allocation
from dispatchdbg.replay.initcheck.collector import Collector, Provenance, Read
from dispatchdbg.replay.runtime.replayer import Replayer, Skipped
from dispatchdbg.replay.runtime.setup import Setup
from dispatchdbg.store.reader import Trace

# These carry unwritten memory along, or overwrite a part of it, and compute nothing from it.
_CARRIES = re.compile(
    r"clone|_pin_memory|cat|stack|repeat|flip|roll|constant_pad_nd|\w+_copy|\w+_scatter|where|tril|triu"
    r"|_?(unsafe_)?index_put(_impl)?|put|scatter|index_fill|masked_fill"
)
_SHOWS = re.compile(r"tolist|repr")  # of the reads that go around the dispatcher
_EXPORTS = re.compile(r"numpy|reduce_ex")

_Layout = tuple[str, tuple[int, ...], tuple[int, ...], int]


def _layout(ref: TensorRef) -> _Layout:
    return ref.dtype, ref.shape, ref.stride, ref.offset


@dataclass
class _Taint:
    """The state of a storage on which the two replays may differ."""

    provenance: Provenance
    fresh: Allocation | None = None  # set if this is the allocation itself, and not derived from it
    # Results in it that no op has read, each with the op that made it. A view takes the place of its base.
    unread: dict[_Layout, tuple[Event, TensorRef]] = field(default_factory=dict)


def track(trace: Trace, setup: Setup, collector: Collector, stop: int) -> None:
    if found := [allocation for allocation in allocations.find(trace, setup) if allocation.event.index < stop]:
        _TaintTracker(trace, setup, collector, found).run(stop)


class _TaintTracker:
    def __init__(self, trace: Trace, setup: Setup, collector: Collector, found: list[Allocation]) -> None:
        self._trace, self._collector, self._pending = trace, collector, deque(found)
        self._replayer = Replayer(trace, setup)
        self._replays = differential.DifferentialReplay(self._replayer, setup)
        self._taints: dict[int, _Taint] = {}
        self._freed_after = flow.last_uses(trace)
        self._last_use = {storage: index for index, some in self._freed_after.items() for storage in some}

    def run(self, stop: int) -> None:
        first = self._pending[0].event.index
        start = self._trace.info.segment_start(first)
        for event in self._trace.events(start):
            if event.index >= stop or not (self._pending or self._taints):
                return
            self._step(event)
            self._replayer.free(self._freed_after.get(event.index, []))

    def _step(self, event: Event) -> None:
        allocated = []
        while self._pending and (
            self._pending[0].event.index <= event.index or self._collector.is_settled(self._pending[0].event, event)
        ):
            allocation = self._pending.popleft()
            allocated += [allocation] * (allocation.event.index == event.index)
        if event.kind == Kind.VALUE:
            self._load(event)
        elif event.computes:
            self._untrack(event, self._aliased(event))
            self._compute(event, allocated)
        elif allocated:
            self._allocate(event, allocated[0])
        elif event.role == Role.VIEW:
            self._view(event)
        elif event.kind == "access":
            self._access(event)
        for ref in (*event.inputs, *event.outputs):
            if taint := self._taints.get(ref.storage):
                if self._last_use[ref.storage] == event.index:
                    self._after_last_use(taint)
                    self._drop(ref)
                elif self._collector.is_settled(taint.provenance.origin, event):
                    self._drop(ref)

    def _tainted(self, refs: Collection[TensorRef]) -> list[tuple[TensorRef, _Taint]]:
        return [(ref, self._taints[ref.storage]) for ref in refs if ref.storage in self._taints]

    def _aliased(self, event: Event) -> list[TensorRef]:
        """Unwritten memory that an op writes through another storage, such as one from a DLPack capsule."""
        written = [ref for ref in event.inputs if ref.access in (Access.WRITE, Access.UPDATE)]
        fresh = (taint.fresh.ref for taint in self._taints.values() if taint.fresh) if written else ()
        return [
            own
            for own in fresh
            for ref in written
            if ref.storage != own.storage and ref.device == own.device
            if flow.overlaps((ref.address, ref.address + ref.nbytes), (own.address, own.address + own.nbytes))
        ]

    def _drop(self, ref: TensorRef) -> None:
        self._taints.pop(ref.storage, None)
        self._replays.second.free([ref.storage])

    def _untrack(self, event: Event, refs: Collection[TensorRef]) -> None:
        """Stop tracking storages that go to work which cannot be replayed twice, since that work may write them."""
        for ref, taint in self._tainted(refs):
            if taint.provenance.read and self._replays.differs(ref):
                self._collector.lost(taint.provenance, event)
            self._drop(ref)

    def _allocate(self, event: Event, allocation: Allocation) -> None:
        before = self._taints.get(event.inputs[0].storage) if allocation.kept else None
        self._replays.fill(allocation, event.inputs[0] if before else None)
        if before and before.fresh:  # an earlier resize already left the rest uninitialized
            allocation = Allocation(event, allocation.ref, before.fresh.kept)
        self._taints[allocation.ref.storage] = _Taint(Provenance(event), allocation)

    def _load(self, event: Event) -> None:
        for _, taint in self._tainted(event.inputs):
            source, fresh = event.details["source"], taint.fresh
            if source in (Source.UNWRITTEN, Source.RESULT):  # the run's own garbage, which would hide the patterns
                return
            if (
                source == Source.OUTSIDE
                and fresh
                and (fresh.event.role, fresh.event.segment) == (Role.VIEW, event.segment)
            ):
                self._replays.load_kept(event, fresh.kept)
                return
        self._untrack(event, event.inputs)
        self._replayer.load(event)

    def _view(self, event: Event) -> None:
        for ref, taint in self._tainted(event.inputs):
            if result := taint.unread.pop(_layout(ref), None) or next(iter(taint.unread.values()), None):
                views = [view for view in event.outputs if view.storage == ref.storage] or [ref]
                taint.unread |= {_layout(view): (result[0], view) for view in views}

    def _access(self, event: Event) -> None:
        for ref, taint in self._tainted(event.inputs):
            if _SHOWS.search(event.op or "") or (taint.provenance.read and _EXPORTS.search(event.op or "")):
                taint.unread.clear()
                if self._replays.differs(ref):
                    self._collector.depends(
                        self._read(taint.provenance, event, ref), event, "what the program read here"
                    )
            else:
                self._untrack(event, [ref])

    def _read(self, provenance: Provenance, event: Event, ref: TensorRef) -> Provenance:
        if provenance.read:
            return provenance
        difference = self._replays.difference(ref)
        position = tuple(map(int, np.unravel_index(int(difference.flatten().byte().argmax()), ref.shape)))
        return Provenance(provenance.origin, Read(event, ref, int(difference.sum()), position))

    def _compute(self, event: Event, allocated: list[Allocation]) -> None:
        try:
            if event.role == Role.OPAQUE:
                raise Skipped(Reason.OPAQUE)
            call = self._replayer.prepare(event)
            parts = [
                (allocation, self._replays.left_unwritten(event, call, allocation.ref.name)) for allocation in allocated
            ]
            if self._tainted(event.inputs):
                self._compute_twice(event, call)
            elif event.status != Status.RETURNED or event.progress == Progress.STARTED or domains.violation(call):
                raise Skipped(Reason.FAILED)
            else:
                self._replayer.keep(event, self._replayer.execute_with_fallback(event, call))
        except Skipped:
            self._untrack(event, event.inputs)
            self._replayer.pass_over(event)
            return
        for allocation, unwritten in parts:
            if unwritten is not None and unwritten.shape == allocation.ref.shape and unwritten.any():
                self._replays.fill_part(allocation.ref, unwritten)
                self._taints.setdefault(allocation.ref.storage, _Taint(Provenance(event)))

    def _compute_twice(self, event: Event, call: Call) -> None:
        sources = self._tainted([ref for ref in event.inputs if ref.is_read])
        for _, taint in sources:
            taint.unread.clear()
        sources = [(ref, taint) for ref, taint in sources if self._replays.differs(ref)]
        first = self._replays.run(event, call)
        second, changed = self._vary(event, call, first, sources)
        provenance = None
        if changed:
            ref, taint = self._responsible_input(event, call, first, sources)
            carries = call.op.is_transfer or _CARRIES.fullmatch(call.op.base.removesuffix("_"))
            combines = call.get("accumulate") or call.get("reduce") or ref.name.startswith(("ind", "mask", "cond"))
            decided = self._decides(event, first, second, changed)
            provenance = (
                taint.provenance if carries and not (combines or decided) else self._read(taint.provenance, event, ref)
            )
            self._collector.reached(provenance, event)
            if decided:
                self._collector.depends(provenance, event, decided)
        if isinstance(first, str) or isinstance(second, str):
            raise Skipped(Reason.RAISED_IN_REPLAY)
        self._keep(event, call, first, second, changed, provenance)

    def _vary(
        self, event: Event, call: Call, first: Outputs | str, sources: list[tuple[TensorRef, _Taint]]
    ) -> tuple[Outputs | str, set[str]]:
        """The op's outputs with `sources` from the second replay, and the names of the outputs that then change."""
        if not sources:
            return first, set()
        second = self._replays.run(event, call, {ref.storage for ref, _ in sources})
        if isinstance(first, str) or isinstance(second, str):
            # If it ran on what the memory held in the run, failing on both patterns is a difference too.
            differs = type(first) is not type(second) or first != second or event.status == Status.RETURNED
            return second, {"failure"} if differs else set()
        if not (is_elementwise(call.op) or call.op.is_transfer):
            second = differential.without_noise(first, second)
        changed = differential.differing(first, second) - reference.scratch_names(call)
        return second if changed else first, changed

    def _responsible_input(
        self, event: Event, call: Call, first: Outputs | str, sources: list[tuple[TensorRef, _Taint]]
    ) -> tuple[TensorRef, _Taint]:
        """The tainted input that changes the result. Values that were computed with come before mere copies."""
        sources = sorted(
            sources, key=lambda source: (source[1].provenance.read is None, source[1].provenance.origin.index)
        )
        by_origin: dict[int, list[tuple[TensorRef, _Taint]]] = {}
        for source in sources:
            by_origin.setdefault(source[1].provenance.origin.index, []).append(source)
        *early, last = by_origin.values()
        return next((group for group in early if self._vary(event, call, first, group)[1]), last)[0]

    @staticmethod
    def _decides(event: Event, first: Outputs | str, second: Outputs | str, changed: set[str]) -> str | None:
        """A difference that the program sees with no further op: an error, a shape or a Python number."""
        if isinstance(first, str) or isinstance(second, str):
            return f"whether {event.name} accepts its input"
        if any(first[name].shape != second[name].shape for name in changed):
            return f"the shape of the result of {event.name}"
        return None if event.outputs else "the number that the program got here"

    def _keep(
        self,
        event: Event,
        call: Call,
        first: Outputs,
        second: Outputs,
        changed: set[str],
        provenance: Provenance | None,
    ) -> None:
        self._replayer.keep(event, first)
        scratch = reference.scratch_names(call)
        for ref in (ref for ref in event.outputs if ref.storage):
            name, taint = ref.name.partition(".")[0], self._taints.get(ref.storage)
            if taint:
                taint.unread.pop(_layout(ref), None)
            if provenance and (name in changed or name in scratch):
                taint = self._taints.setdefault(ref.storage, _Taint(provenance))
                if provenance.read or not taint.provenance.read:
                    taint.provenance = provenance
                if name in changed and (provenance.read or event.direction == "device_to_host"):
                    taint.unread[_layout(ref)] = event, ref
            elif ref.fills_storage or taint is None:
                self._drop(ref)
                continue
            self._replays.fork(ref)
            if self._replays.second.bind(ref, second) is None:
                self._untrack(event, [ref])

    def _after_last_use(self, taint: _Taint) -> None:
        """No later event uses this storage. Its unread results may have been printed, returned or dropped."""
        for made, ref in taint.unread.values():
            is_by_product = self._last_use[ref.storage] == made.index and any(
                self._last_use[other.storage] > made.index for other in made.outputs if other.name[0].isdigit()
            )
            if is_by_product or not self._replays.differs(ref):
                continue
            if taint.provenance.read and made.direction == "device_to_host":
                self._collector.depends(taint.provenance, made, "what was copied to the host here")
            elif taint.provenance.read and (made.phase != Phase.FORWARD or self._collector.is_last(made)):
                self._collector.depends(taint.provenance, made, f"the result of {made.name}")
            else:
                self._collector.unused(taint.provenance, made)
