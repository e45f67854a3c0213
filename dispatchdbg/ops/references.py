"""Definitions that users give for their own ops and kernels, with `dispatchdbg.reference`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from dispatchdbg import torch_compat
from dispatchdbg.model.errors import UsageError
from dispatchdbg.ops import kernels, registry
from dispatchdbg.ops.call import Call, Outputs

_Function = TypeVar("_Function", bound=Callable[..., Any])


def reference(target: Any) -> Callable[[_Function], _Function]:
    kernel = kernels.jit_function(target)
    name = "" if kernel else _op_name(target)

    def register(function: _Function) -> _Function:
        if not callable(function):
            raise UsageError(f"dispatchdbg.reference decorates a function, and was given a {type(function).__name__}")

        def expected(call: Call) -> Outputs:
            return replace(call, through=function).run_on_copies()

        if kernel:
            kernels.define(kernel, function)
        else:
            registry.define(name, expected)
        return function

    return register


def _op_name(target: Any) -> str:
    """As `traits.base_name` has it. Every overload shares the definition."""
    qualified = target if isinstance(target, str) else torch_compat.qualified_name(target)
    parts = (qualified or "").replace("::", ".").split(".")
    if len(parts) not in (2, 3) or not all(map(str.isidentifier, parts)):
        given = repr(target) if isinstance(target, str) else f"an object of type {type(target).__name__}"
        raise UsageError(
            "dispatchdbg.reference takes a custom op, its name such as 'mylib::rmsnorm', "
            f"or a Triton kernel, and not {given}"
        )
    if parts[0] in ("aten", "prims"):
        raise UsageError(f"{qualified} is one of torch's own ops, which have their references already")
    return ".".join(parts[:2])
