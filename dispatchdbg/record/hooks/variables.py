"""The modules and tensors that the program's variables hold, so that a report can call them what the program does."""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from dispatchdbg.record.callsite import frames

_MOST_ITEMS = 64  # of a list or a dict that may hold models or parameters


def on_stack() -> list[tuple[str, Any]]:
    """Of this thread. The best name for a thing comes first: a variable before an item, and outer frames first."""
    scopes: dict[int, dict[str, Any]] = {}
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not frames.is_internal(frame.f_code.co_filename):
            if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
                scopes[id(frame)] = _locals_of(frame)
            if frames.is_users_own(frame.f_code):
                scopes.pop(id(frame.f_globals), None)
                scopes[id(frame.f_globals)] = frame.f_globals.copy()
        frame = frame.f_back
    # A notebook keeps its outputs in `_`, `_3` and so on.
    variables = [item for scope in reversed(scopes.values()) for item in scope.items() if str(item[0])[:1] != "_"]
    held = [*variables, *(item for name, value in variables for item in items_of(name, value))]
    # By exact type, since isinstance would wake lazy proxies.
    return [(str(name), value) for name, value in held if issubclass(type(value), torch.nn.Module | torch.Tensor)]


def _locals_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, the frame keeps the dict that it gives, which would keep its tensors alive."""
    snapshot = frame.f_locals
    variables = dict(snapshot)
    if type(snapshot) is dict and sys.getrefcount(snapshot) <= 3:  # the program has not kept `locals()`
        for name in frame.f_code.co_varnames + frame.f_code.co_cellvars + frame.f_code.co_freevars:
            snapshot.pop(name, None)
    return variables


def items_of(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if kind in (list, tuple) and len(value) <= _MOST_ITEMS and name != "args":
        yield from ((f"{name}[{at}]", item) for at, item in enumerate(value[:]))
    elif kind is dict and len(value) <= _MOST_ITEMS and name != "kwargs":
        yield from ((f"{name}[{key!r}]", item) for key, item in list(value.items()) if type(key) in (str, int))
    elif kind.__dictoffset__ and not issubclass(kind, torch.nn.Module | torch.Tensor | type | type(sys)):
        try:  # such as a trainer, or an agent
            attributes = list(object.__getattribute__(value, "__dict__").items())
        except (AttributeError, TypeError):
            return
        yield from ((key if name == "self" else f"{name}.{key}", item) for key, item in attributes)
