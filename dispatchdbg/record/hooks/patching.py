"""Putting a wrapper around one of torch's functions for as long as a recording lasts."""

import ctypes
import functools
import gc
import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from threading import get_ident
from types import CellType, ClassMethodDescriptorType, MethodType, ModuleType
from typing import Any

import torch

from dispatchdbg.torch_compat import hide_from_dynamo

_MISSING = object()
_IMMUTABLE = 1 << 8  # among a type's flags


class _TensorMethod:
    """It equals the method that it replaces, since a subclass's `__torch_function__` looks methods up in tables."""

    def __init__(self, name: str, around: Callable[..., Any], exempt: Collection[int]) -> None:
        self._name, self._original, self._around, self._exempt = name, getattr(torch.Tensor, name), around, exempt
        functools.update_wrapper(self, self._original)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if type(args[0]) is torch.Tensor:  # dynamo knows these methods by name
                return getattr(args[0], self._name)(*args[1:], **kwargs)
            return self._original(*args, **kwargs)
        return self._around(self._original, *args, **kwargs)

    def __get__(self, tensor: object, _kind: object = None) -> Any:
        if tensor is None:
            return self
        return MethodType(self._original if self._exempt and get_ident() in self._exempt else self, tensor)

    def __eq__(self, other: object) -> bool:
        return self._original is (other._original if isinstance(other, _TensorMethod) else other)

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (torch.Tensor, self._name)


for _method in (_TensorMethod.__call__, _TensorMethod.__get__, _TensorMethod.__eq__, _TensorMethod.__hash__):
    hide_from_dynamo(_method)


@contextmanager
def replaced(owner: Any, name: str, around: Callable[..., Any], exempt: Collection[int] = ()) -> Iterator[None]:
    """`around` gets the original function, then its arguments. Threads that are in `exempt` at the time skip it."""
    original = getattr(owner, name)
    own = original if isinstance(owner, CellType) else vars(owner).get(name, _MISSING)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if exempt and get_ident() in exempt else around(original, *args, **kwargs)

    if isinstance(owner, ModuleType):  # pickle looks a function up by these, and the original's may lead elsewhere
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
    hide_from_dynamo(wrapper)
    if isinstance(method := inspect.getattr_static(owner, name, None), ClassMethodDescriptorType):
        _assign(owner, name, _class_method(method, around))
    else:
        _assign(owner, name, _TensorMethod(name, around, exempt) if owner is torch.Tensor else wrapper)
    try:
        yield
    finally:
        if own is _MISSING:
            delattr(owner, name)
        else:
            _assign(owner, name, own)


def _class_method(method: ClassMethodDescriptorType, around: Callable[..., Any]) -> Any:
    """`around` gets the original, bound to the class that was called, and then that class."""

    def wrapper(kind: type, /, *args: Any, **kwargs: Any) -> Any:
        return around(method.__get__(None, kind), kind, *args, **kwargs)

    hide_from_dynamo(wrapper, with_callees=False)
    return classmethod(functools.wraps(method)(wrapper))


def _assign(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, type) and owner.__flags__ & _IMMUTABLE:
        # Python refuses setattr on a type written in C, but its dict is an ordinary one.
        gc.get_referents(vars(owner))[0][name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
    else:
        setattr(owner, name, value)
