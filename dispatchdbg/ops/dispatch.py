"""Calling an op from inside a dispatch mode so that it behaves as it would with no mode."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial, reduce
from operator import or_
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.model import traits
from dispatchdbg.ops.operator import Operator, leaves, operator_of
from dispatchdbg.torch_compat import DispatchKey, DispatchKeySet

_AUTOCAST = [key for name, key in DispatchKey.__members__.items() if name.startswith("Autocast")]
_AUTOGRAD = (DispatchKey.AutogradFunctionality, DispatchKey.AutogradOther, DispatchKey.AutogradNestedTensor)
_BELOW_PYTHON = torch_compat.keys_below(DispatchKey.Python)
_EXPLICIT = (DispatchKey.CompositeExplicitAutograd, DispatchKey.CompositeExplicitAutogradNonFunctional)


@contextmanager
def lazy_bits() -> Iterator[None]:
    """A handler runs with these keys excluded, and kernels that make conjugate views inside then go wrong."""
    excluded, key = torch_compat.key_excluded, DispatchKey
    with excluded(key.Conjugate, False), excluded(key.Negative, False), excluded(key.ZeroTensor, False):
        yield


class _Reached(threading.local):
    op: Operator | None = None  # that is in the kernel below


_under_autocast = _Reached()


def _note_autocast(op: Operator, key: DispatchKey, keys: DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
    outer, _under_autocast.op = _under_autocast.op, op
    try:
        return op.func.redispatch(keys & torch_compat.keys_below(key), *args, **kwargs)
    finally:
        _under_autocast.op = outer


@contextmanager
def watching_autocast() -> Iterator[None]:
    """torch's snapshot is of the outermost op, and `pinverse` turns autocast off before it calls `linalg_pinv`.

    So each aten op that autocast acts inside gets a kernel on autocast's own key, which runs only while that is on.
    """
    with torch_compat.scoped_library("aten", "IMPL") as library:
        for packet in (getattr(torch.ops.aten, name) for name in traits.AUTOCAST_INSIDE):
            for op in (operator_of(getattr(packet, overload)) for overload in packet.overloads()):
                for key in (DispatchKey.AutocastCPU, DispatchKey.AutocastCUDA):
                    if not (op.is_composite or op.has_kernel(key)):
                        library.impl(op.func, partial(_note_autocast, op, key), key.name, with_keyset=True)
        yield


@cache
def _spent_keys(op: Operator, is_under_autocast: bool) -> DispatchKeySet:
    """The keys that the op's own kernels exclude on their way down, and those that must not handle it twice."""
    spent = [torch_compat.TRACER_KEY, DispatchKey.Functionalize, DispatchKey.PreDispatch]
    spent += filter(op.has_kernel, [DispatchKey.ADInplaceOrView])
    if op.family not in traits.AUTOCAST_INSIDE or op.is_composite:
        spent += filter(op.has_kernel, _AUTOCAST)
    elif not is_under_autocast:
        spent += _AUTOCAST
    autograd = (DispatchKey.Autograd, DispatchKey.AutogradCPU, DispatchKey.AutogradCUDA)
    if op.is_composite or any(map(op.has_kernel, autograd)):
        spent += _AUTOGRAD
    return reduce(or_, map(DispatchKeySet, spent))


@contextmanager
def callers_keys(op: Operator) -> Iterator[None]:
    """For an op that calls other ops. torch turns autocast, autograd and torch.func off while a handler runs."""
    if _is_below_another_handler():  # they are off without us too, and torch's snapshot is from before that one
        with lazy_bits():
            yield
        return
    included = torch_compat.included_keys()
    with torch_compat.keys_of_outermost_call():
        excluded = torch_compat.excluded_keys() | _spent_keys(op, _under_autocast.op is op)
        with torch_compat.keys_forced(included, excluded):
            yield


def _is_below_another_handler() -> bool:
    """That of a tensor subclass, or of a mode above ours. Only the Python stack shows it."""
    frame = sys._getframe().f_back
    while frame is not None:
        if frame.f_code.co_name == "__torch_dispatch__" and not frame.f_globals["__name__"].startswith("dispatchdbg."):
            return True
        frame = frame.f_back
    return False


def autocast_inside(op: Operator, device_type: str) -> torch.dtype | None:
    """From a handler: the dtype that autocast gives to the ops that this op calls."""
    if not op.calls_ops:
        return None
    with callers_keys(op):
        return autocast_here(op, device_type)


def autocast_here(op: Operator, device_type: str) -> torch.dtype | None:
    """The same, from just above the op's kernel."""
    is_on = op.calls_ops and torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None


def call_faithfully(op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    with callers_keys(op) if op.calls_ops or op.is_composite else lazy_bits():
        return call_bumping(op, *args, **kwargs) if op.bumps_inside else op.call(*args, **kwargs)


def call_bumping(op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    """Without this, a CPU `_foreach_add_` leaves version counters alone and hides autograd's in-place error."""
    with torch_compat.key_excluded(DispatchKey.ADInplaceOrView, False):
        return op.call(*args, **kwargs)


def runs_as_parts(op: Operator, args: tuple[Any, ...]) -> bool:
    """Whether a composite op that arrived whole, as under inference mode, has no kernel for these tensors."""
    tensors = [value for _, value in leaves("", args) if isinstance(value, torch.Tensor)]
    keys = reduce(or_, map(torch_compat.keys_of, tensors), DispatchKeySet(DispatchKey.CPU)) & _BELOW_PYTHON
    nested = [DispatchKey.CompositeImplicitAutogradNestedTensor] * any(tensor.is_nested for tensor in tensors)
    return not any(map(op.has_kernel, (keys.highestPriorityTypeId(), *nested, *_EXPLICIT)))


def call_parts(
    mode: Any,
    op: Operator,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    key: DispatchKey = DispatchKey.CompositeImplicitAutograd,
) -> Any:
    """Run a composite op so that the mode sees the ops it is made of."""
    torch_compat.push_mode(mode)
    try:
        with callers_keys(op):
            return torch_compat.call_kernel(op.func, key, args, kwargs)
    finally:
        torch_compat.pop_mode()


@contextmanager
def unobserved() -> Iterator[None]:
    """The tool's own torch calls: no mode of the user's sees them, and they leave no mark on autograd or autocast."""
    with (
        torch_compat.no_modes(),
        torch_compat.no_torch_function(),
        torch_compat.no_autocast(),
        torch.no_grad(),
        lazy_bits(),
    ):
        yield
