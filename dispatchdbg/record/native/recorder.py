"""The core under the native front end. It shares its state with C++, and makes the plans that C++ runs."""

import contextlib
import copy
import threading
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch

from dispatchdbg.ops import dispatch, flags
from dispatchdbg.ops.operator import Operator
from dispatchdbg.record.core import FORWARD, NOWHERE, OpenEvent, Position, Recorder, TensorMetadata, outputs
from dispatchdbg.record.core.plans import CallPlan
from dispatchdbg.record.core.writer import this_thread
from dispatchdbg.record.native import plans
from dispatchdbg.record.native.devices import NativeBackends
from dispatchdbg.record.native.origins import site_from_native
from dispatchdbg.record.native.storages import NativeStorages
from dispatchdbg.record.session import Session

_RECENT_SEGMENTS = 8  # in which an event that is still open may have begun


class Begun(NamedTuple):
    """An event that C++ has begun."""

    plan: CallPlan
    log: object
    number: int
    site: Any
    stream: int
    newest_storage: int
    mutated: list[torch.Tensor]


class NativeRecorder(Recorder):
    """C++ records the usual ops itself. Every other event comes through `record`, as it does under the mode."""

    autocast_inside = staticmethod(dispatch.autocast_here)

    def __init__(self, session: Session, module: Any, native: Any) -> None:
        self._module, self._native, self._backends = module, native, NativeBackends(module)
        self._publishing = threading.RLock()
        self._threads: set[str] = set()
        self._in_native_op = OpenEvent(None, (), {}, Position(NOWHERE, FORWARD, -1, 0), None)  # type: ignore[arg-type]
        session.journal.open_log = lambda folder: module.Log(bytes(folder))
        super().__init__(session, NativeStorages(native), native.events, self._backends.open)
        self._writers = deque([self._segments.writer], _RECENT_SEGMENTS)
        self._segments.switching, self._in_native_op.index = self._switching, 0
        native.is_light = session.options.light
        native.check_at, native.check_every = self._segments.check_at, self._segments.check_every
        session.abandoned = lambda: native.set_route(module.Route.UNRECORDED)

    def state_changed(self) -> None:
        """Tell C++ which ops it may record."""
        native, routes = self._native, self._module.Route
        with self._publishing:
            native.log = self._segments.writer.segment.log
            native.step, native.in_optimizer_step = self.step, self.optimizer_step is not None
            if self._closed or not self.session.recording:
                native.set_route(routes.UNRECORDED)
            elif self._devices.graphs_in_capture or any(one.needs_every_op(self.step) for one in self._observers):
                native.set_route(routes.PYTHON)
            else:
                native.set_route(routes.NATIVE)

    def observe_from(self, index: int) -> None:
        self._native.observe_from(index)

    @contextlib.contextmanager
    def _switching(self) -> Iterator[None]:
        with self._publishing:
            self._native.set_route(self._module.Route.PYTHON)
            self._native.log = None  # so that an event which ends meanwhile counts as one of the old segment
            try:
                yield
            finally:
                self._writers.append(self._segments.writer)
                self.state_changed()

    @property
    def current(self) -> OpenEvent | None:
        if (begun := self._module.current_event()) is None:
            return super().current
        return self._event(Begun(*begun))

    @property
    def current_index(self) -> int | None:
        """Each `item()` asks, and `current` would build a whole event for it."""
        return super().current_index if (index := self._module.current_index()) is None else int(index)

    @property
    def has_recorded_this_thread(self) -> bool:
        return this_thread.key in self._threads or super().has_recorded_this_thread

    def _others(self) -> list[OpenEvent]:
        own = self._module.current_index() is not None
        return super()._others() + [self._in_native_op] * (self._native.open_events > own)

    def check_size(self, *, between_steps: bool) -> None:
        self._native.sweep()
        super().check_size(between_steps=between_steps)
        if not between_steps:
            self._native.check_at = self._segments.check_at

    def close(self) -> None:
        super().close()
        self._backends.gpus.clear()  # each holds its back end, and Python's collector cannot see that

    def thread_name(self) -> str:
        self._threads.add(this_thread.key)
        return this_thread.name

    def plan_call(self, op: Operator, args: Any, kwargs: dict[str, Any], with_holes: Collection[str]) -> Any:
        routes = self._module.Route
        if op.is_composite and dispatch.runs_as_parts(op, args):
            native = self._module.CallPlan(None)
            native.route = routes.UNRECORDED
            return native
        plan = self._plan(OpenEvent(op, args, kwargs, self._in_native_op.at, None), [], [], [])
        native = self._module.CallPlan(plan)
        if not plans.needs_python(plan) and self._devices.backend_of(plan.device):
            native.gpu = self._backends.gpus.get(plan.device)
            if native.gpu or plan.device_type == "cpu":
                plans.fill_in(native, plan, op.bind(args, kwargs), with_holes, light=self._light)
                native.route = routes.NATIVE
        return native

    def plan_outputs(self, begun: Begun, result: Any) -> Any:
        plan = begun.plan
        assert plan.op
        tensors = begun.mutated + plan.op.result_tensors(result)
        states = self._storages.observe(tensors, [], [], True)
        described = TensorMetadata.of_each(outputs.labels_of_op(plan, result, tensors), tensors, states)
        return plans.output_spec(self._module, plan, described, tensors, self._devices)

    def read_settings(self, plan: CallPlan) -> str:
        return flags.to_json(flags.readers_of(plan.device_type, plan.op, self.autocast_inside).read())

    def end(self, begun: Begun, result: Any) -> None:
        """For outputs that C++ cannot describe, or has no room to digest."""
        self._end(self._event(begun), result)

    def fail(self, begun: Begun, error: BaseException) -> None:
        self._fail(self._event(begun), error)

    def _event(self, begun: Begun) -> OpenEvent:
        """Enough of it to end it. Its arguments are gone, and its plan is that of a call with other sizes."""
        plan = copy.copy(begun.plan)
        plan.outputs = {}
        assert plan.op
        event = OpenEvent(plan.op, (), {}, Position(site_from_native(begun.site.entry), FORWARD, -1, self.step), None)
        event.plan, event.index, event.stream, event.mutated = plan, begun.number, begun.stream, begun.mutated
        event.writer = next((one for one in list(self._writers) if one.segment.log is begun.log), self._writers[-1])
        event.backend, event.newest_storage = self._devices.backends[plan.device], begun.newest_storage
        event.runs, event.is_marked = plan.computes, plan.computes and event.backend.marks
        event.states = dict(zip(plan.written, map(self._storages.state_of, begun.mutated), strict=True))  # type: ignore[assignment]
        return event
