"""The dispatch mode. It decides which calls become events, and undoes what a mode changes by being there."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.devices.cuda import waits
from dispatchdbg.model.events import Access
from dispatchdbg.ops import dispatch
from dispatchdbg.ops.operator import OPERATORS, leaves, operator_of
from dispatchdbg.record.callsite.locator import Locator
from dispatchdbg.record.callsite.origins import Origins
from dispatchdbg.record.core import OpenEvent, Recorder
from dispatchdbg.record.hooks.front_end import FrontEnd, Run, device_of
from dispatchdbg.record.session import Session
from dispatchdbg.torch_compat import TorchDispatchMode, hide_from_dynamo, mode_count, mode_stack

_NO_KEYWORDS: dict[str, Any] = {}
_WRITE_NOTHING = ("flex_attention", "flex_attention_backward")


class RecordingMode(FrontEnd, TorchDispatchMode):
    """The reference front end. It needs no compiler, and takes every op through Python."""

    name = "python"
    supports_higher_order_operators = True  # or cond and flex_attention raise

    def __init__(self) -> None:
        super().__init__()
        self._drawing = threading.RLock()

    def bind(self, session: Session) -> None:
        self.session, self.recorder = session, Recorder(session)
        self.locator = Locator(self.recorder, Origins())

    def sync_callbacks(self) -> waits.WaitSource:
        return waits.sync_callbacks()

    def is_on_here(self) -> bool:
        return self in mode_stack()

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
        run: Run = self.runner(op, caller, _run_op) if op.is_collective or op.leaves_unwritten else _run_op
        at = self.locator.position(caller)
        if op.random and self.has_other_threads:  # no other may draw between the copy of the generator and the op
            with self._drawing:
                return self.recorder.record(op, args, kwargs, at, run)
        return self.recorder.record(op, args, kwargs, at, run)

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

    def switch_on(self) -> None:
        torch_compat.push_mode(self)

    def switch_off(self) -> None:
        if mode_stack()[-1:] == [self]:
            torch_compat.pop_mode()

    def insert(self) -> None:
        """Entering also sets flags of torch's that are not per thread."""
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
        """Other modes stay, such as torch's own on a compiled first call."""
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
