"""torch's own kernels, kept from before a program replaces them.

A replaced kernel serves float64 too, so it would be its own reference, and would do the comparison's arithmetic.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, ClassVar, Self

import torch

from dispatchdbg import torch_compat
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.dispatch import call_parts, lazy_bits
from dispatchdbg.ops.operator import Operator, operator_of, replacement_key
from dispatchdbg.torch_compat import DispatchKey, DispatchKeySet, TorchDispatchMode

_BACKENDS = ("CPU", "CUDA") if torch.version.cuda else ("CPU",)
_KERNELS: dict[str, Any] = {}
# The keys of _KERNELS. Each check intersects them with torch's, and a set does that faster than a dict's keys.
_KEYS: set[str] = set()


def remember() -> None:
    """Call it before the program's code is imported. What is replaced by then is out of reach."""
    for name in torch_compat.registered_op_names():
        for backend in _BACKENDS if name.startswith("aten::") else ():
            key = replacement_key(name, backend)
            if key not in _KERNELS and key not in torch_compat.python_kernels():
                with contextlib.suppress(RuntimeError):  # it has none
                    _KERNELS[key] = torch_compat.computed_kernel(name, getattr(DispatchKey, backend))
    _KEYS.update(_KERNELS)


def restores(op: Operator, backend: str = "CPU") -> bool:
    """Whether another kernel has taken the place of torch's, and `in_use` puts that back."""
    return _is_restored(replacement_key(op.func.name(), backend))


def _is_restored(key: str) -> bool:
    return key in _KERNELS and key in torch_compat.python_kernels()


def is_lost(op: Operator, backend: str) -> bool:
    """Whether a kernel of the op, in any of its forms, was replaced before it could be remembered."""
    return not (_keys_of(op.family, backend) & torch_compat.python_kernels()) <= _KEYS


def is_any_replaced(families: str, backend: str) -> bool:
    """Whether a kernel of one of these ops, in any of its forms, is not torch's own."""
    return not _keys_of(families, backend, "CompositeExplicitAutograd").isdisjoint(torch_compat.python_kernels())


@cache
def _keys_of(families: str, *dispatch_keys: str) -> frozenset[str]:
    names = [f"aten::{family}{ending}" for family in families.split() for ending in _forms(family)]
    return frozenset(replacement_key(name, key) for name in names for key in dispatch_keys)


@cache
def _forms(family: str) -> list[str]:
    """What follows the family's name in the names of its overloads, in place or not."""
    packets = {ending: getattr(torch.ops.aten, family + ending, None) for ending in ("", "_")}
    overloads = ((ending, name) for ending, packet in packets.items() if packet for name in packet.overloads())
    return [f"{ending}.{name}".removesuffix(".default") for ending, name in overloads]


class RegistrationWatch:
    """While entered, it lets `in_use` skip scanning the registered kernels, which is as slow as checking a small op.

    The caller must hook `torch.library.Library.impl` with `kernel_registered`, so that a new kernel forces a scan.
    """

    current: ClassVar["RegistrationWatch | None"] = None

    def __init__(self) -> None:
        self.harmless_count: int | None = None  # of the registered kernels, when none of them replaced a stock one

    def __enter__(self) -> Self:
        RegistrationWatch.current = self
        return self

    def __exit__(self, *_: object) -> None:
        RegistrationWatch.current = None

    def kernel_registered(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            self.harmless_count = None


def in_use() -> contextlib.AbstractContextManager[Any]:
    registered, watch = torch_compat.python_kernels(), RegistrationWatch.current
    if not (watch and watch.harmless_count == len(registered)):
        if not _KEYS.isdisjoint(registered):
            return _restoring()
        if watch:
            watch.harmless_count = len(registered)
    return contextlib.nullcontext()


@contextlib.contextmanager
def _restoring() -> Iterator[None]:
    """The native front end has turned modes off, to hide the recorder's calls from the program's."""
    with (
        torch_compat.key_excluded(DispatchKey.Python, False),
        torch_compat.key_excluded(DispatchKey.PythonTLSSnapshot, False),
        _Restoring(),  # type: ignore[no-untyped-call]
    ):
        yield


class _Restoring(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # importing it takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = operator_of(func), kwargs or {}
        with lazy_bits():
            call = Call(op, op.bind(args, kwargs))
            backend = call.device.type.upper()
            if not ((restores(op, backend) or _may_call_replaced(op, backend)) and _is_plain(call)):
                return func(*args, **kwargs)
            if not restores(op, backend):
                return call_parts(self, op, args, kwargs, DispatchKey.CompositeExplicitAutograd)
            kernel = _KERNELS[replacement_key(func.name(), backend)]
            keys = DispatchKeySet(getattr(DispatchKey, backend))
            return kernel.call_boxed(keys, *_with_tensors(op, args), **kwargs)


def _may_call_replaced(op: Operator, backend: str) -> bool:
    """An op with no kernel of its own, such as nan_to_num or arange, often has an `out=` form do the work."""
    if backend not in _BACKENDS or not op.has_kernel(DispatchKey.CompositeExplicitAutograd):
        return False
    outs = (f"aten::{op.family}{ending}" for ending in _forms(op.family) if ending.endswith("out"))
    is_replaced = any(_is_restored(replacement_key(name, backend)) for name in outs)
    return is_replaced and not op.has_kernel(getattr(DispatchKey, backend))


def _is_plain(call: Call) -> bool:
    return all(tensor.layout == torch.strided for _, tensor in call.tensors())


def _with_tensors(op: Operator, args: tuple[Any, ...]) -> list[Any]:
    """Unlike an op, a kernel takes no Python number for a tensor."""
    like = next((value for value in args if torch.is_tensor(value)), 0)
    return [
        torch.tensor(value, dtype=torch.result_type(like, value), device="cpu")
        if isinstance(value, int | float | complex) and isinstance(parameter.type, torch.TensorType)
        else value
        for value, parameter in zip(args, op.parameters.values(), strict=False)
    ]
