"""The dispatch mode. It decides which calls the recorder sees, and undoes what a mode changes by being there."""

import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.model.events import Access, Source
from dispatchdbg.ops import dispatch
from dispatchdbg.ops.operator import OPERATORS, leaves, operator_of
from dispatchdbg.record.recorder import Recorder
from dispatchdbg.torch_compat import TorchDispatchMode, hide_from_dynamo

_NO_KEYWORDS: dict[str, Any] = {}
_WRITE_NOTHING = ("flex_attention", "flex_attention_backward")
_mode_stack = torch_compat.mode_stack
_modes_below = torch_compat.mode_count


class RecordingMode(TorchDispatchMode):
    supports_higher_order_operators = True  # or cond and flex_attention raise

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = False  # a thread that outlives the recording keeps the mode, which then only passes calls on
        self.threaded = False  # whether another Python thread has it too
        self.threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # that were given it
        self._drawing = threading.RLock()

    def bind(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.session = recorder.session

    def is_recording_here(self) -> bool:
        return self.live and self.session.recording and self in _mode_stack()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile silently runs eager, even after the mode is gone

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's wrapper imports dynamo and costs time per op; see the end of this file

    def __torch_dispatch__(
        self, func: Any, types: tuple[type, ...], args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or _NO_KEYWORDS
        op = OPERATORS.get(id(func))
        if op is None:
            if not isinstance(func, torch_compat.OpOverload):
                return self._higher_order(func, args, kwargs)
            op = operator_of(func)
        if not (self.live and self.session.recording) or (_modes_below() and torch_compat.is_tracing()):
            return dispatch.call_faithfully(op, *args, **kwargs)
        if types and _subclass_goes_first(types):
            return NotImplemented  # we then see the plain ops that it is made of
        if op.is_composite and dispatch.runs_as_parts(op, args):
            return dispatch.call_parts(self, op, args, kwargs)
        if op.random and self.threaded:  # no other thread may draw between our copy of the generator and the op
            with self._drawing:
                return self.recorder.record(op, args, kwargs, sys._getframe().f_back)
        return self.recorder.record(op, args, kwargs, sys._getframe().f_back)

    def _higher_order(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (self.live and self.session.recording) or torch_compat.is_tracing():
            return func(*args, **kwargs)
        if func.name() == "cond" and len(args) == 4 and not _modes_below():
            return self._branch(*args)
        named = {name: (value, Access.READ) for name, value in leaves("args", args) if torch.is_tensor(value)}
        device = next((tensor.device for tensor, _ in named.values() if not tensor.is_cpu), torch.device("cpu"))
        try:
            return self.recorder.launch(f"higher_order.{func.name()}", device, named, lambda: func(*args, **kwargs))
        finally:
            if func.name() not in _WRITE_NOTHING:  # its body may write any tensor that it closes over
                self.recorder.storages.place(device).forget(Source.OPAQUE)

    def _branch(self, chosen: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
        """What `cond` does with no mode, but with ours on, so that the branch's ops are checked."""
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
            if self in _mode_stack():
                self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def _modes_above(self) -> int:
        stack = _mode_stack()
        return len(stack) - stack.index(self) - 1 if self in stack else 0

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """For work that is recorded as a whole. Other modes stay, such as torch's own on a compiled first call."""
        if self not in _mode_stack():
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


@contextmanager
def _without_top(count: int) -> Iterator[None]:
    popped = [torch_compat.pop_mode() for _ in range(count)]
    try:
        yield
    finally:
        for mode in reversed(popped):
            torch_compat.push_mode(mode)


def _subclass_goes_first(types: tuple[type, ...]) -> bool:
    """Not where that would skip a mode below ours, or for the tensors that only their own mode can handle."""
    if _modes_below():
        return False
    return any(
        torch_compat.has_own_dispatch(kind) and not issubclass(kind, torch_compat.TRACING_TENSORS) for kind in types
    )


hide_from_dynamo(RecordingMode.__torch_dispatch__)
