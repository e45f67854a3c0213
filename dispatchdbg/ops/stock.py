"""torch's own CPU kernels, kept from before a program replaces them.

A replaced kernel serves float64 too, so it would be its own reference, and would do the comparison's arithmetic.
"""

import contextlib
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.dispatch import call_parts, lazy_bits
from dispatchdbg.ops.operator import Operator, operator_of, replacement_key
from dispatchdbg.torch_compat import DispatchKey, DispatchKeySet, TorchDispatchMode

_KERNELS: dict[str, Any] = {}


def remember() -> None:
    """Call it before the program's code is imported. What is replaced by then is out of reach."""
    for name in torch_compat.registered_op_names():
        key = replacement_key(name)
        if name.startswith("aten::") and key not in _KERNELS and key not in torch_compat.python_kernels():
            with contextlib.suppress(RuntimeError):  # it has none
                _KERNELS[key] = torch_compat.computed_kernel(name, DispatchKey.CPU)


def restores(op: Operator) -> bool:
    """Whether another kernel has taken the place of torch's, and `in_use` puts that back."""
    return op.is_replaced and replacement_key(op.func.name()) in _KERNELS


def in_use() -> contextlib.AbstractContextManager[Any]:
    if not _KERNELS or _KERNELS.keys().isdisjoint(torch_compat.python_kernels()):
        return contextlib.nullcontext()
    return _Restoring()  # type: ignore[no-untyped-call]


class _Restoring(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # importing it takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = operator_of(func), kwargs or {}
        with lazy_bits():
            if not ((restores(op) or _may_call_replaced(op)) and _is_plain(Call(op, op.bind(args, kwargs)))):
                return func(*args, **kwargs)
            if not restores(op):
                return call_parts(self, op, args, kwargs, DispatchKey.CompositeExplicitAutograd)
            kernel = _KERNELS[replacement_key(func.name())]
            return kernel.call_boxed(DispatchKeySet(DispatchKey.CPU), *_with_tensors(op, args), **kwargs)


def _may_call_replaced(op: Operator) -> bool:
    """An op with no CPU kernel of its own, such as nan_to_num, often has its `out=` form do the work."""
    name = op.func.name().partition(".")[0].removesuffix("_")
    if not op.has_kernel(DispatchKey.CompositeExplicitAutograd) or op.has_kernel(DispatchKey.CPU) or op.is_replaced:
        return False
    key = replacement_key(f"{name}.out")
    return key in _KERNELS and key in torch_compat.python_kernels()


def _is_plain(call: Call) -> bool:
    return all(tensor.is_cpu and tensor.layout == torch.strided for _, tensor in call.tensors())


def _with_tensors(op: Operator, args: tuple[Any, ...]) -> list[Any]:
    """Unlike an op, a kernel takes no Python number for a tensor."""
    like = next((value for value in args if torch.is_tensor(value)), 0)
    return [
        torch.tensor(value, dtype=torch.result_type(like, value), device="cpu")
        if isinstance(value, int | float | complex) and isinstance(parameter.type, torch.TensorType)
        else value
        for value, parameter in zip(args, op.parameters.values(), strict=False)
    ]
