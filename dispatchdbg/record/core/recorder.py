"""The lifecycle of an event: `begin`, and then `end` or `fail`. Every microsecond here is paid for each op."""

import threading
import time
from collections.abc import Callable, Sequence
from operator import call
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.devices import select
from dispatchdbg.devices.base import NO_STREAM, Backend
from dispatchdbg.model.counter import Counter
from dispatchdbg.model.errors import describe
from dispatchdbg.model.events import Access, Kind, Role, Source, Status, Sync
from dispatchdbg.ops import dispatch, flags
from dispatchdbg.ops.operator import Operator
from dispatchdbg.record.core import outputs as output_specs
from dispatchdbg.record.core.census import CensusTaker
from dispatchdbg.record.core.devices import Devices
from dispatchdbg.record.core.events import Observer, OpenEvent
from dispatchdbg.record.core.indexed import IndexedDigest
from dispatchdbg.record.core.memory import MemoryTracker
from dispatchdbg.record.core.plans import CallPlan, Launch, OutputSpec, plan_launch, plan_op
from dispatchdbg.record.core.position import FORWARD, NOWHERE, Position
from dispatchdbg.record.core.segments import Segments
from dispatchdbg.record.core.storages import Storages, StorageState
from dispatchdbg.record.core.tensors import is_pinned, scan
from dispatchdbg.record.core.writer import this_thread
from dispatchdbg.record.session import Session
from dispatchdbg.store.journal import keep_segment

PATIENCE_S = 10.0  # for other threads' events, when the recording ends
_MOST_PLANS = 20_000  # dynamic shapes make plans without end
_MOST_OUTPUT_SPECS = 64  # of one plan, whose shapes depend on its data
_NUMBERS = (int, float, complex)
_get_ident = threading.get_ident


class Recorder:
    """Owns all the state of a recording: plans, storages, devices, segments, and the event that each thread is in."""

    autocast_inside = staticmethod(dispatch.autocast_inside)

    def __init__(
        self, session: Session, storages: Storages | None = None, counter: Counter | None = None,
        open_backend: Callable[..., Backend] = select.open_backend,
    ) -> None:  # fmt: skip
        """The native front end passes parts that it shares with C++."""
        self.session, self.step = session, 0
        self.optimizer_step: int | None = None  # identifies the call of `step` that is running
        self._light, self._waits = session.options.light, session.options.waits_after_ops
        self._storages = storages or Storages()
        self._devices = Devices(session, open_backend, self.note_wait, self._device_opened)
        self._segments = Segments(session, self._storages, self._devices, counter or Counter())
        self._plans: dict[tuple[Any, ...], CallPlan] = {}
        self._current: dict[int, OpenEvent | None] = {}  # by thread
        self._closed = False
        self._observers: list[Observer] = []
        self._before: list[Callable[..., None]] = []
        self._begun: list[Callable[..., None]] = []
        self._ended: list[Callable[..., None]] = []
        self.memory = MemoryTracker(self._storages, self._devices, self._segments)
        self.census = CensusTaker(session, self._storages, self._segments)

    def add_observer(self, observer: Observer) -> None:
        self._observers.append(observer)
        for name, callbacks in (("before", self._before), ("begun", self._begun), ("ended", self._ended)):
            if getattr(type(observer), name) is not getattr(Observer, name):
                callbacks.append(getattr(observer, name))

    @property
    def current(self) -> OpenEvent | None:
        """The innermost event whose work this thread is doing."""
        event = self._current.get(_get_ident())
        return event.outer if event and event.index < 0 else event

    @property
    def current_index(self) -> int | None:
        """The index of `current`."""
        return event.index if (event := self.current) else None

    @property
    def has_recorded_this_thread(self) -> bool:
        return any(thread == this_thread.key for _, thread, *_ in list(self._plans))

    def record(
        self, work: Operator | Launch, args: Any, kwargs: dict[str, Any], at: Position, run: Callable[[OpenEvent], Any]
    ) -> Any:
        """Run an op or a launch as one event, and return or raise what `run` does, even if the recording fails.

        A launch's `args` are a list of its tensors. It is emptied, since a compiled region frees its inputs as it runs.
        """
        thread, current = _get_ident(), self._current
        event = OpenEvent(work, args, kwargs, at, current.get(thread))
        try:
            current[thread] = event
            if not self._begin(event):
                return run(event)
            try:
                result = run(event)
                if self._waits and event.runs:
                    event.backend.synchronize()  # type: ignore[union-attr]
            except BaseException as error:
                self._fail(event, error)
                raise
            self._end(event, result)
        finally:
            current[thread] = event.outer
        if event.index >= self._segments.check_at:
            self.check_size(between_steps=False)
        return result

    def _begin(self, event: OpenEvent) -> bool:
        """False if the recording is over, or fails here."""
        try:
            if self._closed or not self.session.active:
                return False
            event.writer = self._segments.writer
            tensors: list[torch.Tensor] = []
            floats: list[str] = []
            refs: list[int] = []
            plan = event.plan = self._plan(event, tensors, floats, refs)
            backend = event.backend = self._devices.backends.get(plan.device) or self._devices.backend_of(plan.device)
            event.stream = backend.stream() if backend else NO_STREAM
            event.needs_keys, event.newest_storage = plan.needs_keys, self._storages.newest
            event.mutated = [tensors[number] for number in plan.written] if plan.written else []
            if plan.computes and backend:
                self._begin_computing(event, backend, tensors, floats, refs)
            else:  # a view or an allocation, as half of all ops are
                event.runs = event.is_marked = False
                self._write_begin(event, floats, -1, refs)
            return True
        except Exception as error:
            self.session.abandon(error)
            return False
        finally:
            if type(event.work) is Launch:
                event.args.clear()

    def _begin_computing(
        self, event: OpenEvent, backend: Backend, tensors: list[torch.Tensor], floats: list[str], refs: list[int]
    ) -> None:
        """During stream capture, work does not run. Queue no marks or digests, or they become part of the graph."""
        plan = event.plan
        runs = not (event.stream > 0 and backend.is_capturing(event.stream))
        if peers := plan.other_devices and self._devices.peers(plan.other_devices):
            runs = runs and not peers.is_capturing()
        event.runs, event.is_marked = runs, runs and backend.marks
        if not self._light:
            self._store_for_replay(event, tensors)
        for before in self._before if runs else ():
            before(event, tensors)
        event.newest_storage = self._storages.newest  # an observer may have met more
        if plan.is_async_download:
            event.source = tensors[-1]
        self._write_begin(event, floats, self._settings(event) if plan.op else -1, refs)
        if not runs:
            for observer in self._observers:
                observer.captured(event, tensors)
        elif peers:
            peers.begin(event.writer.segment, event.index)
        if event.is_marked:
            backend.begin(event.index, event.stream)

    def _plan(self, event: OpenEvent, tensors: list[torch.Tensor], floats: list[str], refs: list[int]) -> CallPlan:
        """Find the call's plan, and collect what a plan leaves out: its tensors, floats and storages."""
        work, kwargs = event.work, event.kwargs
        key: list[Any] = [work, this_thread.key]
        scan(event.args, key, tensors, floats)
        if kwargs:
            key += kwargs
            scan(kwargs.values(), key, tensors, floats)
        states = event.states = self._storages.observe(tensors, key, refs, False)
        if work.is_transfer:
            key += map(is_pinned, tensors)
        if (plan := self._plans.get(whole_key := tuple(key))) is None:
            if len(self._plans) > _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[whole_key] = (
                plan_launch(work, event.args, kwargs, tensors, states)
                if isinstance(work, Launch)
                else plan_op(work, work.bind(event.args, kwargs), tensors, states)
            )
        return plan

    def _store_for_replay(self, event: OpenEvent, tensors: list[torch.Tensor]) -> None:
        plan, op = event.plan, event.plan.op
        self._segments.store_inputs(event, tensors, on_host=not event.runs)  # a graph keeps a host scalar as it is now
        if event.runs and (op.random if op else event.work.draws):  # type: ignore[union-attr]
            generator = op.bind(event.args, event.kwargs).get("generator") if op else None
            event.writer.store_generator(plan.device, generator, event.at)

    def _settings(self, event: OpenEvent) -> int:
        """The entry of those that an op runs under."""
        plan, writer = event.plan, event.writer
        if (readers := plan.readers) is None:
            readers = plan.readers = flags.readers_of(plan.device_type, plan.op, self.autocast_inside)
        key = (readers, *map(call, readers.getters))
        settings = writer.entries.get(key)
        return writer.define_settings(key, readers.names, key[1:]) if settings is None else settings

    def _write_begin(self, event: OpenEvent, floats: list[str], settings: int, refs: list[int]) -> None:
        plan, writer, at, arguments = event.plan, event.writer, event.at, None
        key = (plan, *floats) if floats else plan
        if (entry := writer.entries.get(key)) is None:
            entry, arguments = writer.define_plan(key, plan, floats)
        if (site := writer.entries.get(at.site)) is None:
            site = writer.define_site(at.site)
        index, head = writer.counter.take(), plan.head
        writer.segment.put(plan.record.pack(
            head, index, entry, site, settings, at.forward, event.stream, at.step, at.phase, event.is_marked,
            *refs, head,
        ))  # fmt: skip
        event.index = index
        if arguments:
            writer.segment.amend(index, args=arguments)
        if event.outer and not plan.op:
            writer.segment.amend(index, within=event.outer.index)
        for begun in self._begun:
            begun(event)

    def _end(self, event: OpenEvent, result: Any) -> None:
        try:
            plan, writer, index = event.plan, event.writer, event.index
            if (view := plan.view) and not self._ended and (entry := writer.entries.get(view)) is not None:
                same = event.states[0].ref * len(view.tensors)
                return writer.segment.put(view.record.pack(view.head, index, entry, *same, view.head))
            refs: list[int] = []
            spec, outputs, states = self._outputs(event, result, refs)
            if event.runs:
                if spec.digests or plan.other_devices:
                    self._queue_end(event, spec, outputs, refs)
                elif event.is_marked:
                    event.backend.end(index, event.stream)  # type: ignore[union-attr]
            if (entry := writer.entries.get(spec)) is None:
                entry = writer.define_outputs(spec)
            writer.segment.put(spec.record.pack(spec.head, index, entry, *refs, spec.head))
            if not (plan.is_view or self._light):
                self._update_storages(event, spec, outputs, states)
            if plan.computes:
                if not event.runs:
                    writer.segment.amend(index, captured=True)
                if not outputs and plan.op and isinstance(result, _NUMBERS):
                    writer.store_number(index, result)
            for ended in self._ended:
                ended(event, result, outputs)
            if self.session.has_found:
                self._segments.check_at = 0
        except Exception as error:
            self.session.abandon(error)

    def _outputs(
        self, event: OpenEvent, result: Any, refs: list[int]
    ) -> tuple[OutputSpec, list[torch.Tensor], Sequence[StorageState]]:
        plan, work, storages = event.plan, event.work, self._storages
        if plan.keeps_layouts and plan.outputs:  # an optimizer's lists are long, so they are not looked at twice
            states: Sequence[StorageState] = [event.states[number] for number in plan.written]
            for state in states:
                refs += state.ref
            return next(iter(plan.outputs.values())), event.mutated, states
        if type(work) is Launch:
            named = output_specs.outputs_of_launch(event, work, result, storages)
            outputs, key = list(named.values()), list[Any](named)
        else:
            outputs, key = event.mutated + work.result_tensors(result), []  # type: ignore[union-attr]
        states = storages.observe(outputs, key, refs, not plan.is_view)
        if (spec := plan.outputs.get(whole_key := tuple(key))) is None:
            if len(plan.outputs) > _MOST_OUTPUT_SPECS:
                plan.outputs.clear()
            labels = output_specs.labels_of_op(plan, result, outputs) if plan.op else key[: len(outputs)]
            spec = plan.outputs[whole_key] = output_specs.specify(plan, labels, outputs, states, self._devices)
            if plan.op and plan.op.only_views and event.states and all(one is event.states[0] for one in states):
                plan.view = spec
        return spec, outputs, states

    def _queue_end(self, event: OpenEvent, spec: OutputSpec, outputs: list[torch.Tensor], refs: list[int]) -> None:
        """Queue the digests and the end mark. A digest on the event's own device is its end mark too."""
        own, index, is_ended = event.backend, event.index, False
        assert own is not None
        if not event.plan.op:  # the parts of an exchange end apart; a copy is over when it is over on its target
            self._devices.peers(event.plan.other_devices).end(index)
        for device, prepared, members in spec.digests:
            backend = self._devices.backends[device]
            if members is None:
                if type(prepared) is IndexedDigest:  # it is the op's only digest
                    prepared.queue(event)
                    return
                tensors, addresses = [event.source], [event.states[-1].address]
            else:
                tensors, addresses = [outputs[at] for at in members], [refs[3 * at + 1] for at in members]
            stream = event.stream if backend is own else backend.stream()
            backend.digest(prepared, event.writer.segment, index, stream, tensors, addresses)
            is_ended = is_ended or backend is own
        if not is_ended:
            own.end(index, event.stream)
        elif event.plan.blocks:  # the program may count on an idle stream, so the digest must not outlive the op's wait
            own.settle(event.stream)

    def _update_storages(
        self, event: OpenEvent, spec: OutputSpec, outputs: list[torch.Tensor], states: Sequence[StorageState]
    ) -> None:
        """Note which bytes a replay will get by running this event, and which it will not."""
        if event.runs and event.plan.is_replayed and event.writer is self._segments.writer:
            self._storages.computed(states, event.newest_storage, spec.replayable, spec.small_results)
            return
        why = Source.UNWRITTEN if event.plan.role == Role.ALLOCATE else Source.OPAQUE
        for number in event.plan.written:
            event.states[number].invalidate(why)
        if not event.plan.op:  # a view of what it only read is as it was
            written = [at for at, item in enumerate(spec.tensors) if item.access != Access.NONE]
            self._storages.written_unseen(
                [outputs[at] for at in written], [states[at] for at in written], event.newest_storage, why
            )
        else:
            self._storages.written_unseen(outputs, states, event.newest_storage, why)
        if event.runs and not event.plan.op:
            for number in (number for digests in spec.digests for number in digests.outputs or ()):
                states[number].is_digested = True

    def _fail(self, event: OpenEvent, error: BaseException) -> None:
        try:
            if event.runs and not event.plan.op:
                self._devices.peers(event.plan.other_devices).end(event.index)
            if event.is_marked and (backend := event.backend):  # it may have queued work before it raised
                backend.end(event.index, event.stream)
                if fault := backend.fault(event.stream):
                    self.session.device_died(backend.name, fault)
            for number in event.plan.written:
                event.states[number].invalidate(Source.OPAQUE)
            self.annotate(event, error=describe(error))
            event.writer.end(event.index, Status.RAISED)
            for observer in self._observers:
                observer.failed(event, error)
        except Exception as failure:
            self.session.abandon(failure)

    def annotate(self, event: OpenEvent, **detail: object) -> None:
        """Add to the `detail` of an event that has begun."""
        event.writer.segment.amend(event.index, **detail)

    def store_graph(self, region: object, data: bytes, at: Position) -> int:
        """Once in each segment. Gives the index of its event."""
        writer = self._segments.writer
        if region not in writer.entries:
            writer.entries[region] = writer.store_bytes(data, Source.GRAPH, "cpu", at)
        return writer.entries[region]

    @property
    def next_index(self) -> int:
        return self._segments.next_index

    def keep_segment(self) -> None:
        """Later events cannot be replayed without the current one."""
        keep_segment(self._segments.writer.segment.folder)

    @property
    def segment(self) -> object:
        """For `is_in_segment`."""
        return self._segments.writer

    def note_names(self, numbers: str) -> None:
        """As `model.names.NAMES` has them, each after a comma."""
        self._segments.writer.note_names(numbers)

    def is_in_segment(self, writer: object) -> bool:
        """Whether an event's writer is still the current one, so that a replay from here has that event too."""
        return writer is self._segments.writer

    def note_sync(self, what: Sync, device: str, stream: int, at: Position, **detail: int) -> None:
        """The program ordered one thing after another."""
        within = {} if (index := self.current_index) is None else {"within": index}
        columns = {"kind": Kind.SYNC, "op": what, "device": device}
        self._segments.writer.instant(columns, at, stream, [], [], **detail, **within)
        for observer in self._observers:
            observer.synced(what, detail.get("event"))

    def note_wait(self, device: str, reason: str) -> None:
        """A wait of the tool's own, which orders nothing."""
        at = Position(NOWHERE, FORWARD, -1, self.step)
        self._segments.writer.instant({"kind": Kind.WAIT, "device": device}, at, NO_STREAM, [], [], reason=reason)

    @property
    def gpus(self) -> list[torch.device]:
        """Those that the recording has met."""
        return [device for device in list(self._devices.backends) if device.type == "cuda"]

    def open_devices(self, devices: Sequence[torch.device]) -> None:
        """When the recording begins, for those that are in use. Any other is opened by its first event."""
        if self._devices.is_capturing():
            self.session.pause(True)
        for device in devices:
            self._devices.backend_of(device)

    def _device_opened(self, backend: Backend) -> None:
        for observer in self._observers:
            observer.device_opened(backend)

    @property
    def is_capturing_a_graph(self) -> bool:
        return bool(self._devices.graphs_in_capture)

    def capture_began(self, graph: object) -> None:
        self._devices.graphs_in_capture.add(id(graph))
        self.state_changed()

    def capture_ended(self, graph: object) -> None:
        self._devices.graphs_in_capture.discard(id(graph))
        self._pause_or_resume()

    def optimizer_began(self, call: int) -> None:
        self.optimizer_step = call
        self.state_changed()

    def state_changed(self) -> None:
        """The step, the phase, or whether a graph is being captured. The native front end keeps a copy."""

    def observe_from(self, index: int) -> None:
        """Observers are to hear of each new call, and of each op that computes from this index on."""

    def next_step(self) -> None:
        self.step += 1
        self._pause_or_resume()
        self.check_size(between_steps=True)

    def _pause_or_resume(self) -> None:
        """As the option `steps` asks. Recording resumes only once a capture is over; captured ops do not run anyway."""
        session = self.session
        with session.guarded():
            was_paused = not session.recording
            session.pause(not session.options.records(self.step) or (was_paused and self._devices.is_capturing()))
            if session.recording and was_paused:
                self._storages.invalidate_all()
                self._devices.drain()
        self.state_changed()

    def check_size(self, *, between_steps: bool) -> None:
        with self.session.guarded():
            writer = self._segments.writer
            self._segments.rotate_if_full(self._others_have_begun, between_steps=between_steps)
            for observer in self._observers if not between_steps or writer is not self._segments.writer else ():
                observer.time_passed()
            if not between_steps:
                self.census.sample()
        if torch_compat.current_autograd_node() is None:
            self.session.stop_if_asked()

    def _others_have_begun(self) -> bool:
        """A thread that holds the old writer, and has no index yet, would put a later event in the older segment."""
        return all(event.index >= 0 for event in self._others())

    def _others(self) -> list[OpenEvent]:
        """The events that other threads are in."""
        return [event for thread, event in self._current.copy().items() if event and thread != _get_ident()]

    def close(self) -> None:
        """Wait for the events that other threads are in, since each will still use the journal and the back ends."""
        self._closed, deadline = True, time.monotonic() + PATIENCE_S
        pending = set(self._others())
        while pending and time.monotonic() < deadline:
            time.sleep(0.002)
            pending &= set(self._others())
        if pending:
            with self.session.guarded():
                self.session.warn("another thread was still inside an op when the recording ended")
        self._devices.close(in_use=bool(pending))
        with self.session.guarded():
            self.census.close()
        for observer in self._observers:
            with self.session.guarded():
                observer.close()
