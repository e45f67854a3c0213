"""Small ops that have run and are not yet judged.

Judging one small op costs far more than running it, and on a GPU it takes several waits. So such ops run back to back,
with snapshots of their tensors, and are judged later, in their order. Until then the trust in their outputs is out of
date. So whatever reads it or sets it must either queue behind them, or `settle` them first.
"""

import json
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
import torch

from dispatchdbg.model.digest import Digest
from dispatchdbg.model.domains import domain_of
from dispatchdbg.model.events import Access, Event, Kind, Progress, Role, Source, Status, TensorRef
from dispatchdbg.ops import domains, flags, reference, stock
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.precision import widened
from dispatchdbg.ops.registry import is_classified, rule_for
from dispatchdbg.ops.screen import Screen
from dispatchdbg.replay.numerics.snapshots import Arena, Snapshot
from dispatchdbg.replay.runtime.memory import Memory, Trust
from dispatchdbg.replay.runtime.replayer import DeviceDied, OnProgress, Replayer
from dispatchdbg.replay.runtime.setup import Setup
from dispatchdbg.replay.runtime.templates import Form, Template, form_of
from dispatchdbg.store.reader import Trace

SMALL = 1 << 17  # elements of one tensor
_ROOM = 1 << 21  # elements of all snapshots
_MOST_QUEUED = 2048
_MOST_PLANS = 1 << 12
_NUMBER = re.compile(r"(?<=[ \[])-?(?!0(?:\.0)?[,}\]])[0-9][0-9.e+-]*")  # 0 often turns something off, as with dropout
_READ_BY_REFERENCES = ("default_dtype", "flush_denormal")
_READ, _WRITTEN = (Access.READ, Access.UPDATE), (Access.WRITE, Access.UPDATE)
_OF_NO_STORAGE = (Source.GENERATOR, Source.GRAPH)
_USUAL = {(Kind.OP, Role.COMPUTE, Status.RETURNED, progress) for progress in (None, Progress.FINISHED)}
_LOST = Trust.LOST  # Python 3.11 is slow to look up an enum's member
_place = attrgetter("storage", "shape", "stride", "offset")
_T = TypeVar("_T")

OnBacklog = Callable[[int, bool], None]  # gets the first op to be queued and False, then the last one and True


@dataclass(eq=False)
class Family:
    """Calls that differ only in shapes and numbers. It has a screen once one of them has passed the whole check."""

    screen: Screen | None = None
    scratch: set[str] = field(default_factory=set)


class Plan:
    """What is worked out once for calls with the same arguments and settings."""

    def __init__(self, event: Event, call: Call, device: torch.device) -> None:
        rule = rule_for(call.op)
        self.template, self.device, self.settings = Template(event, call), device, event.settings
        self.has_domain = domain_of(call.op.name) is not None
        self.is_asynchronous = bool(call.get("non_blocking"))
        self.keeps_dtypes = rule.own_dtype
        self.only_widens = not (rule.prepare or rule.narrow or rule.own_dtype)
        self.kind = (event.op, event.device, event.flags, _NUMBER.sub("", event.args or ""))
        self.wide_constants: dict[torch.dtype | None, Call] = {}  # by the dtype of the first output


@dataclass(slots=True)
class Queued:
    """An op that has run."""

    event: Event
    plan: Plan
    inputs: list[Snapshot | Form]  # a Form where the op does not read the tensor
    generator: list[memoryview] | None
    family: Family
    is_wanted: bool  # if not, it ran only because later ops need its outputs
    outputs: dict[str, Snapshot] = field(default_factory=dict)
    live: Outputs = field(default_factory=dict)  # Python numbers, and outputs that are not laid out as recorded
    replayed: dict[str, Digest] = field(default_factory=dict)  # the outputs' digests, once they are on the host
    is_screened: bool = False
    divergence: float | None = None  # if the screen has cleared it: its worst error over the tolerance

    def call(self) -> Call:
        """On the host, as it was before it ran."""
        tensors = [one.native() if isinstance(one, Snapshot) else _zeros(one, one.dtype) for one in self.inputs]
        return Call(self.plan.template.op, self.plan.template.fill(tensors).arguments)

    def results(self) -> Outputs:
        return {name: one.native() for name, one in self.outputs.items()} | self.live

    def digest(self) -> None:
        for ref in self.event.outputs:
            if (one := self.outputs.get(ref.name)) is not None:
                self.replayed[ref.name] = one.digest(ref.digest)

    def screen(self) -> None:
        """It does nothing until the family has a screen."""
        if (screen := self.family.screen) and self.is_wanted:
            wide, intact = (self._wide, self._intact) if self.plan.only_widens else (self._prepared, self._prepared)
            self.is_screened, self.divergence = True, screen.clear(wide, self._wide_results(), intact)

    def _wide_results(self) -> Outputs:
        if self.plan.keeps_dtypes:
            return self.results()
        results = {name: one.wide() for name, one in self.outputs.items()}
        for name, tensor in self.live.items():
            results[name] = tensor.to(widened(tensor.dtype))
        return results

    def _wide(self) -> Call:
        return self._filled([one.wide() if isinstance(one, Snapshot) else _zeros(one) for one in self.inputs])

    def _intact(self) -> Call:
        def copy(one: Snapshot) -> torch.Tensor:
            return one.native().to(widened(one.form.dtype), copy=True, memory_format=torch.contiguous_format)

        return self._filled([copy(one) if isinstance(one, Snapshot) else _zeros(one) for one in self.inputs])

    def _filled(self, tensors: list[torch.Tensor]) -> Call:
        template, known = self.plan.template, self.plan.wide_constants
        dtype = next(iter(self.outputs.values())).form.dtype if self.outputs else None
        if dtype not in known:
            known[dtype] = reference.widen(reference.snapshot(template.constants), self.results())
        return template.fill(tensors, known[dtype])

    def _prepared(self) -> Call:
        own = reference.snapshot(self.call())
        return own if rule_for(own.op).own_dtype else reference.widen(own, self.results())


def _zeros(form: Form, dtype: torch.dtype | None = None) -> torch.Tensor:
    return torch.zeros(form.shape, dtype=dtype or widened(form.dtype), device="cpu")


class Backlog(Replayer):
    """A Replayer that can queue ops. It owns their snapshots, and calls `conclude` for each when it settles them."""

    def __init__(
        self,
        trace: Trace,
        setup: Setup,
        on_progress: OnProgress,
        conclude: Callable[[Queued], None],
        on_backlog: OnBacklog,
    ) -> None:
        super().__init__(trace, setup, on_progress)
        self._conclude, self._on_backlog = conclude, on_backlog
        self._queue: list[Queued | Callable[[], None]] = []
        self._arenas: dict[tuple[str, torch.dtype], Arena] = {}
        self._plans: dict[tuple[str | None, ...], Plan | None] = {}
        self._families: dict[tuple[object, ...], Family] = defaultdict(Family)
        self._applied: dict[str, Any] = {}  # the settings in force, as far as they are known
        self._used, self._latest, self._is_queueing = 0, 0, False

    def admit(self, event: Event) -> tuple[Plan, list[Form]] | None:
        """For a small, ordinary op: its plan, and the forms of its inputs and outputs. Raises Skipped."""
        if (event.kind, event.role, event.status, event.progress) not in _USUAL:
            return None
        if event.device in self._setup.cpu_fallback or (event.detail and not _is_plain_detail(event.detail)):
            return None
        forms, size = [], 0
        for ref in (*event.inputs, *event.outputs):
            form = form_of(ref)
            if form is None or form.size > SMALL or (ref.offset + form.span) * ref.itemsize > ref.nbytes:
                return None
            if self.memory.slot(ref).trust == _LOST or ref.device not in self._setup.devices:
                return None
            forms.append(form)
            size += form.span
        if size > _ROOM or not (plan := self._plan(event)) or not _keeps_its_layouts(event):
            return None
        if plan.template.op.random and not self._generators.get(event.thread):
            return None
        self.use_flags(event)
        if self._used + size > _ROOM or len(self._queue) >= _MOST_QUEUED:
            self.settle()
        self._used += size
        return plan, forms

    def _plan(self, event: Event) -> Plan | None:
        key = (event.op, event.args, event.flags, event.device)
        if key not in self._plans:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            call = self.prepare(event)
            is_plain = is_classified(call.op) and not (call.through or call.autocast or rule_for(call.op).own_layout)
            self._plans[key] = Plan(event, call, self.device_of(event)) if is_plain else None
        return self._plans[key]

    def queue(
        self, event: Event, plan: Plan, forms: list[Form], run: Callable[[Event, Call], Outputs], *, is_wanted: bool
    ) -> bool:
        """Run an admitted op through `run`. False, with nothing done, if an input is invalid. Raises Skipped."""
        tensors = [self.memory.view(ref) for ref in event.inputs]
        call = plan.template.fill(tensors)
        if (plan.has_domain or _may_overlap(event)) and domains.violation(call):
            return False
        inputs = [
            self._snapshot(ref, form) if is_wanted and ref.access in _READ else form
            for ref, form in zip(event.inputs, forms, strict=False)
        ]
        key = (plan.kind, *[(ref.dtype, not ref.shape) for ref in (*event.inputs, *event.outputs)])
        queued = Queued(event, plan, inputs, self._generators.get(event.thread), self._families[key], is_wanted)
        if not self._queue:
            self._on_backlog(event.index, False)
        self._latest = event.index
        self._queue.append(_nothing)  # if the op raises, settling must still say that nothing is left
        self._is_queueing = not (plan.is_asynchronous or _spans_host_and_device(event))
        try:
            outputs = run(event, call)
        finally:
            self._is_queueing = False
        for ref, form in zip(event.outputs, forms[len(inputs) :], strict=True):
            if (placed := self.memory.bind(ref, outputs)) is not None:
                queued.outputs[ref.name] = self._snapshot(ref, form)
                self.memory.keep_view(ref, placed)
                if placed is outputs[ref.name]:
                    del outputs[ref.name]
        queued.live, self._queue[-1] = outputs, queued
        if len(queued.outputs) < len(event.outputs) or (
            outputs and (event.outputs or plan.template.op.schema.is_mutable)
        ):
            self.settle()  # a later op might change what has no snapshot, or need what is lost
        return True

    def _snapshot(self, ref: TensorRef, form: Form) -> Snapshot:
        if (arena := self._arenas.get(key := (ref.device, form.dtype))) is None:
            arena = self._arenas[key] = Arena(self.memory.device(ref.device), form.dtype, _ROOM)
        return Snapshot(arena, arena.take(self.memory.storage(ref), ref.offset, form.span), form)

    def use_flags(self, event: Event) -> None:
        """It sets only those that change."""
        if event.flags != self._flags:
            wanted = _settings(event.flags) | self._setup.forced_flags
            changed = {name: value for name, value in wanted.items() if self._applied.get(name, self) != value}
            if not changed.keys().isdisjoint(_READ_BY_REFERENCES):
                self.settle()
            flags.apply(changed)
            self._flags, self._applied = event.flags, self._applied | changed

    def settle(self) -> None:
        """Judge all that is queued. Raises DeviceDied."""
        if not self._queue:
            return
        queue, self._queue, self._used = self._queue, [], 0
        arenas = [arena for arena in self._arenas.values() if arena.used]
        for device in set(self._setup.devices.values()):
            if error := self._setup.backend(device).error():
                raise DeviceDied(error)
        with stock.in_use():
            for arena in arenas:
                arena.land()
                arena.widen()
        with self._setup.spare_threads(), np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            _examine([item for item in queue if isinstance(item, Queued)])
            for item in queue:
                if isinstance(item, Queued):
                    self._judge(item)
                else:
                    item()
        for arena in arenas:
            arena.used = 0
        queue.clear()  # before `on_backlog` lets the garbage collector run again
        self._on_backlog(self._latest, True)

    def _judge(self, queued: Queued) -> None:
        if not queued.is_screened:  # an op before it in this queue may have given its family a screen
            with stock.in_use():
                queued.screen()
        self._conclude(queued)

    @contextmanager
    def rebuilt(self, queued: Queued) -> Iterator[Call]:
        """While it is concluded: the op's call on its own device, on tensors of its own, ready to run again."""
        event, memory = queued.event, Memory(self._setup.devices)
        for ref, one in zip(event.inputs, queued.inputs, strict=True):
            if isinstance(one, Snapshot):
                one.restore(memory.storage(ref), ref.offset)
        before, generator = flags.current(queued.plan.device.type), self._generators.get(event.thread)
        flags.apply(queued.plan.settings | self._setup.forced_flags)
        self._generators[event.thread] = queued.generator
        try:
            yield queued.plan.template.fill([memory.tensor(ref) for ref in event.inputs])
        finally:
            flags.apply({name: before[name] for name in queued.plan.settings.keys() & before.keys()})
            self._generators[event.thread] = generator

    def leave(self) -> None:
        """Before work that is not queued, which may change any setting."""
        self.settle()
        self._flags, self._applied = None, {}

    def guarded(self, event: Event, work: Callable[[], _T]) -> _T:
        if not self._is_queueing:
            return super().guarded(event, work)
        try:
            return work()
        except Exception:
            self.settle()
            raise

    def load(self, event: Event) -> None:
        if not self._queue or event.status != Status.RETURNED or event.details["source"] in _OF_NO_STORAGE:
            return super().load(event)
        if (pieces := self.stored(event)) is None:
            self.settle()
            return super().load(event)
        self.memory.write(event, pieces)
        return self._queue.append(partial(self.memory.mark_loaded, event))

    def free(self, storages: list[int]) -> None:
        if self._queue:
            self.memory.release([storage for storage in storages if storage not in self._captures.storages])
            self._queue.append(partial(super().free, storages))
        else:
            super().free(storages)


@lru_cache(256)
def _settings(text: str | None) -> dict[str, Any]:
    return dict(json.loads(text or "{}"))


@lru_cache(256)
def _is_plain_detail(text: str) -> bool:
    return bool(json.loads(text).keys() <= {"result", "direct"})


def _examine(ops: list[Queued]) -> None:
    """Digest and screen them. That needs no order, and one family after another keeps its code in the CPU's caches."""
    families = defaultdict(list)
    for queued in ops:
        queued.digest()
        families[queued.family].append(queued)
    with stock.in_use():
        for members in families.values():
            for queued in members:
                queued.screen()


def _nothing() -> None:
    pass


def _keeps_its_layouts(event: Event) -> bool:
    """An `out=` op may resize its argument. Outputs begin with the mutated arguments."""
    outputs = iter(event.outputs)
    for ref in event.inputs:
        if ref.access in _WRITTEN and not ((output := next(outputs, None)) and _place(ref) == _place(output)):
            return False
    return True


def _may_overlap(event: Event) -> bool:
    written = {ref.storage for ref in event.inputs if ref.access in _WRITTEN}
    return bool(written) and any(ref.storage in written for ref in event.inputs if ref.access == Access.READ)


def _spans_host_and_device(event: Event) -> bool:
    """Such an op may use the host's tensor after it has returned. A scalar is passed by value."""
    return event.device != "cpu" and any(ref.device == "cpu" and ref.shape for ref in (*event.inputs, *event.outputs))
