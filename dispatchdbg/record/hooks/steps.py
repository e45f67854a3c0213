"""Counting steps by the optimizer, and taking the front end off in those that are not recorded."""

import sys
import threading
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from dispatchdbg import torch_compat
from dispatchdbg.record.hooks.front_end import FrontEnd
from dispatchdbg.record.hooks.names import NameHooks
from dispatchdbg.torch_compat import hide_from_dynamo


class StepHooks:
    """Ends a step after each call of an optimizer's `step`, through torch's public hooks."""

    def __init__(self, front_end: FrontEnd, names: NameHooks) -> None:
        self._names = names
        self._front_end, self._recorder, self._session = front_end, front_end.recorder, front_end.session
        self._thread, self._is_off = threading.get_ident(), False

    def install(self, undo: ExitStack) -> None:
        undo.enter_context(register_optimizer_step_pre_hook(self._before_step))
        undo.enter_context(register_optimizer_step_post_hook(self._after_step))

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._enter_step(sys._getframe(1))
            self._names.step_began(optimizer)

    def _enter_step(self, frame: Any) -> None:
        # Only the outermost counts, since one optimizer may wrap others. A step that raised never reached its end.
        outer = frame.f_back
        while outer is not None and outer.f_code is not frame.f_code:
            outer = outer.f_back
        if outer is None:
            self._recorder.optimizer_began(id(frame))

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        self._names.step_ended(optimizer)
        if self._recorder.optimizer_step == id(sys._getframe(1)) and self._session.active:
            self._recorder.optimizer_step = None
            self.next_step()

    def next_step(self) -> None:
        self._recorder.next_step()
        self.switch_front_end()

    def switch_front_end(self) -> None:
        # A front end that records nothing still costs time. It belongs to the thread, and backward works on a copy.
        at_home = threading.get_ident() == self._thread and torch_compat.current_autograd_node() is None
        if at_home and self._session.active and self._session.recording == self._is_off:
            self._is_off = not self._is_off
            (self._front_end.remove if self._is_off else self._front_end.insert)()


hide_from_dynamo(StepHooks._before_step)
hide_from_dynamo(StepHooks._after_step)
