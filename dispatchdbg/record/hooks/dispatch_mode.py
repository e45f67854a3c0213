"""The dispatch mode. It decides which calls become events, and undoes what a mode changes by being there."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.model.events import Access
from dispatchdbg.ops import dispatch
from dispatchdbg.ops.operator import OPERATORS, Operator, leaves, operator_of
from dispatchdbg.record.callsite import allocations
from dispatchdbg.record.callsite.locator import Locator
from dispatchdbg.record.core import Launch, OpenEvent, Position, Recorder, Results
from dispatchdbg.torch_compat import TorchDispatchMode, hide_from_dynamo, mode_count, mode_stack

Inputs = dict[str, tuple[torch.Tensor, Access]]  # of a launch, by name

_NO_KEYWORDS: dict[str, Any] = {}
_WRITE_NOTHING = ("flex_attention", "flex_attention_backward")


class RecordingMode(TorchDispatchMode):
    """The front end that turns ops into events. Other hooks hold it, to ask whether their thread is recorded."""

    supports_higher_order_operators = True  # or cond and flex_attention raise
    recorder: Recorder
    locator: Locator
    collective_begun: Callable[[Operator, OpenEvent], None]
    region_called: Callable[..., Any]

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = False  # a thread that outlives the recording keeps the mode, which then only passes calls on
        self.before_start: Callable[[FrameType | None], None] | None = None  # hears of ops until it is live
        self.threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # that were given it
        self.has_other_threads = False
        self._drawing = threading.RLock()

    def bind(self, recorder: Recorder, locator: Locator) -> None:
        self.recorder, self.session, self.locator = recorder, recorder.session, locator

    def is_recording_here(self) -> bool:
        return self.live and self.session.recording and self in mode_stack()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile silently runs eager, even after the mode is gone

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's wrapper imports dynamo and costs time per op; see the end of this file

    def __torch_dispatch__(
        self, func: Any, types: tuple[type, ...], args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, caller = kwargs or _NO_KEYWORDS, sys._getframe().f_back
        if not self.live and self.before_start:
            self.before_start(caller)
        op = OPERATORS.get(id(func))
        if op is None:
            if not isinstance(func, torch_compat.OpOverload):
                return self._higher_order(func, args, kwargs)
            op = operator_of(func)
        if not (self.live and self.session.recording) or (mode_count() and torch_compat.is_tracing()):
            return dispatch.call_faithfully(op, *args, **kwargs)
        if types and _subclass_goes_first(types):
            return NotImplemented  # the mode then sees the plain ops that the subclass's op is made of
        if op.is_composite and dispatch.runs_as_parts(op, args):
            return dispatch.call_parts(self, op, args, kwargs)
        run, at = _run_op, self.locator.position(caller)
        if op.is_collective:
            run = partial(self._run_collective, op)
        elif op.leaves_unwritten and not self.session.options.light and allocations.is_direct(caller):
            run = self._allocate_directly
        if op.random and self.has_other_threads:  # no other may draw between the copy of the generator and the op
            with self._drawing:
                return self.recorder.record(op, args, kwargs, at, run)
        return self.recorder.record(op, args, kwargs, at, run)

    def _allocate_directly(self, event: OpenEvent) -> Any:
        result = _run_op(event)
        if event.index >= 0:  # or the recording has ended
            with self.session.guarded():
                self.recorder.annotate(event, direct=True)
        return result

    def _run_collective(self, op: Operator, event: OpenEvent) -> Any:
        if event.index >= 0:
            with self.session.guarded():
                self.collective_begun(op, event)
        return _run_op(event)

    def launch(
        self, name: str, device: torch.device, inputs: Inputs, work: Callable[[], Any], *,
        results: Results = Results.UNKNOWN, others: tuple[torch.device, ...] = (), at: Position | None = None,
    ) -> Any:  # fmt: skip
        """Record work outside the dispatcher as one event. `inputs` is emptied, so that it keeps no tensor alive."""
        launch = Launch(name, device, tuple((label, access) for label, (_, access) in inputs.items()), results, others)
        tensors = [tensor for tensor, _ in inputs.values()]
        inputs.clear()
        at = at or self.locator.position(sys._getframe())
        return self.recorder.record(launch, tensors, _NO_KEYWORDS, at, lambda _: work())

    def _higher_order(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (self.live and self.session.recording) or torch_compat.is_tracing():
            return func(*args, **kwargs)
        if func.name() == "cond" and len(args) == 4 and not mode_count():
            return self._branch(*args)
        inputs = {name: (value, Access.READ) for name, value in leaves("args", args) if torch.is_tensor(value)}
        device = device_of(inputs)
        try:
            return self.launch(f"higher_order.{func.name()}", device, inputs, lambda: func(*args, **kwargs))
        finally:
            if func.name() not in _WRITE_NOTHING:  # its body may write any tensor that it closes over
                self.recorder.memory.invalidate_device(device)

    def _branch(self, chosen: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
        """What `cond` does with no mode, but with this one on, so that the branch's ops are checked."""
        torch_compat.push_mode(self)
        try:
            return (if_true if chosen else if_false)(*operands)
        finally:
            torch_compat.pop_mode()

    def insert(self) -> None:
        self.threads.add(threading.current_thread())
        self.__enter__()  # type: ignore[no-untyped-call]

    def remove(self) -> None:
        """Leave the stack, even if modes that were entered later are still on it."""
        with _without_top(self._modes_above()):
            if self in mode_stack():
                self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def _modes_above(self) -> int:
        stack = mode_stack()
        return len(stack) - stack.index(self) - 1 if self in stack else 0

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """For work that is recorded as a whole. Other modes stay, such as torch's own on a compiled first call."""
        if self not in mode_stack():
            yield
            return
        above = self._modes_above()
        with _without_top(above):
            torch_compat.pop_mode()
        try:
            yield
        finally:
            with _without_top(above):
                torch_compat.push_mode(self)


def _run_op(event: OpenEvent) -> Any:
    op: Any = event.work
    if event.needs_keys:
        return dispatch.call_faithfully(op, *event.args, **event.kwargs)
    if op.bumps_inside:
        return dispatch.call_bumping(op, *event.args, **event.kwargs)
    return op.call(*event.args, **event.kwargs)


def device_of(inputs: Mapping[str, tuple[torch.Tensor, Access]]) -> torch.device:
    """Where a launch with these inputs runs."""
    return next((tensor.device for tensor, _ in inputs.values() if not tensor.is_cpu), torch.device("cpu"))


@contextmanager
def _without_top(count: int) -> Iterator[None]:
    popped = [torch_compat.pop_mode() for _ in range(count)]
    try:
        yield
    finally:
        for mode in reversed(popped):
            torch_compat.push_mode(mode)


def _subclass_goes_first(types: tuple[type, ...]) -> bool:
    """Not where that would skip a mode below this one, or for the tensors that only their own mode can handle."""
    if mode_count():
        return False
    return any(
        torch_compat.has_own_dispatch(kind) and not issubclass(kind, torch_compat.TRACING_TENSORS) for kind in types
    )


hide_from_dynamo(RecordingMode.__torch_dispatch__)
