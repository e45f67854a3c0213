"""The native front end as the hooks see it, and the methods that C++ calls back."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.devices.cuda.waits import WaitSource
from dispatchdbg.ops import dispatch
from dispatchdbg.ops.operator import Operator, operator_of
from dispatchdbg.record.callsite import allocations
from dispatchdbg.record.callsite.locator import Locator
from dispatchdbg.record.core.plans import CallPlan
from dispatchdbg.record.hooks import table, threads
from dispatchdbg.record.hooks.front_end import FrontEnd
from dispatchdbg.record.native import composites
from dispatchdbg.record.native.devices import NativeSyncCallbacks
from dispatchdbg.record.native.origins import NativeOrigins, site_to_native
from dispatchdbg.record.native.recorder import Begun, NativeRecorder
from dispatchdbg.record.session import Session

_Call = tuple[str, str, tuple[Any, ...], dict[str, Any]]  # an op's name and overload, and its arguments


class NativeFrontEnd(FrontEnd):
    """Owns the kernels in the dispatcher, and the native state of one recording."""

    name = "native"
    recorder: NativeRecorder

    def __init__(self, module: Any) -> None:
        super().__init__()
        self._module, self._native, self._undo = module, module.Recording(torch_compat.MODULE_CALL), ExitStack()
        self._missing: list[tuple[str, str]] = []
        for group in [table.Group.DISPATCHER] + [table.Group.STORAGE_OBJECTS] * torch_compat.STORAGES_LINGER:
            table.install(group, self, self._undo, lambda *loss: self._missing.append(loss))
        module.install()
        composites.install()
        self._process = os.getpid()

    def bind(self, session: Session) -> None:
        self.session, self.recorder = session, NativeRecorder(session, self._module, self._native)
        self.locator = Locator(self.recorder, NativeOrigins(self._module, self._native), self._native.forget_sites)
        for name, loss in self._missing:
            session.note_missing_hook(name, loss)

    def sync_callbacks(self) -> WaitSource:
        return NativeSyncCallbacks(self._module)

    def is_on_here(self) -> bool:
        return self._native.is_subscribed() and not self._module.is_inside()

    def switch_on(self) -> None:
        self._native.subscribe(self)

    def switch_off(self) -> None:
        if self._native.is_subscribed():
            self._native.unsubscribe()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        was_on = self._native.is_subscribed()
        self.switch_off()
        try:
            yield
        finally:
            if was_on:
                self.switch_on()

    def close(self) -> None:
        """A thread would fail if an op's kernel went while it dispatched that op. So with others, they stay, idle.

        They stay in a forked child too, where removing them would copy the pages of the whole dispatcher.
        """
        super().close()
        self._native.set_route(self._module.Route.UNRECORDED)
        self._native.forget_plans()
        self._undo.close()
        if os.getpid() == self._process and not (threads.others_may_run_ops() or self._module.others_ran_ops()):
            composites.uninstall()
            self._module.uninstall()

    # The hooks of the table's groups
    def op_looked_up(self, original: Callable[..., Any], /, *args: Any) -> Any:
        """Python looks an op up before it first calls it, however the op was defined."""
        self._module.claim_pending()
        return original(*args)

    def kernel_registered(self, original: Callable[..., Any], library: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The new kernel may make a composite op one of its own, or need the key that ours is on."""
        given = dict(zip(("op_name", "fn", "dispatch_key"), args, strict=False)) | kwargs
        name = op.name() if isinstance(op := given.get("op_name"), torch_compat.OpOverload) else str(op)
        base, _, overload = (name if "::" in name else f"{library.ns}::{name}").partition(".")
        if (given.get("dispatch_key") or library.dispatch_key) == "BackendSelect":
            self._module.release(base, overload)
        try:
            return original(library, *args, **kwargs)
        finally:
            self._module.claim(base, overload)

    def modes_disabled(self, original: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """torch hides some work from dispatch modes, such as printing and compiling. That is not the program's."""
        with self.suspended():
            yield from original()

    def storage_taken(self, original: Callable[..., Any], tensor: torch.Tensor) -> Any:
        storage = original(tensor)
        if isinstance(storage, torch.UntypedStorage) and (
            watch := self._native.hand_over(torch_compat.identity_of(storage))
        ):
            storage._dispatchdbg_watch = watch  # type: ignore[attr-defined]
        return storage

    # C++ calls these, with the GIL, in the thread of the op
    def record(self, call: _Call, run: Callable[[], Any]) -> None:
        """For a call that C++ leaves to Python. If this returns without `run`, the op runs unrecorded."""
        caller = sys._getframe().f_back
        if not self.live and self.before_start:
            self.before_start(caller)
        if not (self.live and self.session.recording):
            return
        try:
            op, (args, kwargs) = _operator(call), call[2:]
            if op.is_composite and dispatch.runs_as_parts(op, args):
                return
        except Exception as error:
            self.session.abandon(error)
            return
        self.recorder.record(op, args, kwargs, self.locator.position(caller), self.runner(op, caller, lambda _: run()))

    def plan_call(self, call: _Call, with_holes: list[str]) -> Any:
        return self.recorder.plan_call(_operator(call), *call[2:], with_holes)

    def plan_outputs(self, begun: tuple[Any, ...], result: Any) -> Any:
        return self.recorder.plan_outputs(Begun(*begun), result)

    def read_settings(self, plan: CallPlan) -> Any:
        return self._module.Entry(json.dumps(self.recorder.read_settings(plan)))

    def thread_name(self) -> str:
        return json.dumps(self.recorder.thread_name())

    def locate(self, may_be_direct: bool) -> Any:
        caller = sys._getframe().f_back
        site = self.locator.sites.locate(caller)[0]
        return site_to_native(self._module, site, may_be_direct and allocations.is_direct(caller))

    def backward_call(self) -> Any:
        return site_to_native(self._module, self.locator.sites.backward_call())

    def end(self, begun: tuple[Any, ...], result: Any) -> None:
        self.recorder.end(Begun(*begun), result)

    def fail(self, begun: tuple[Any, ...], error: BaseException) -> None:
        self.recorder.fail(Begun(*begun), error)

    def check_size(self) -> None:
        self.recorder.check_size(between_steps=False)

    def abandon(self, error: BaseException) -> None:
        if not isinstance(error, Exception):
            raise error
        self.session.abandon(error)


def _operator(call: _Call) -> Operator:
    namespace, _, name = call[0].partition("::")
    return operator_of(getattr(getattr(getattr(torch.ops, namespace), name), call[1] or "default"))


for _method in vars(NativeFrontEnd).values():  # dynamo would compile them when an op of a compiled function calls them
    if hasattr(_method, "__code__") and not hasattr(_method, "__wrapped__"):
        torch_compat.hide_from_dynamo(_method)
