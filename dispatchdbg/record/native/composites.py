"""Composite ops that compute through a pointer, so that their parts show only an allocation.

A dispatch mode never meets this, since torch then builds them of other ops. Here each gets a kernel of its own, which
makes the native front end record it whole.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.torch_compat import DispatchKey, DispatchKeySet

_OPS = ("max_pool1d",)  # on the CPU, if no gradient is needed
_PLAIN = DispatchKeySet(DispatchKey.CPU).add(DispatchKey.BackendSelect)
_installed = ExitStack()  # one in a process, since the kernels may outlast a recording


def _as_parts(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    return torch_compat.call_kernel(op, DispatchKey.CompositeImplicitAutograd, args, kwargs)


def _under_autograd(op: Any, keys: DispatchKeySet, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    below = keys & torch_compat.keys_below(DispatchKey.ADInplaceOrView)
    is_dual = torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
    if below.raw_repr() != _PLAIN.raw_repr() or is_dual or (tensor.requires_grad and torch.is_grad_enabled()):
        return _as_parts(op, tensor, *args, **kwargs)
    return op.redispatch(below, tensor, *args, **kwargs)


def install() -> None:
    for op in (getattr(torch.ops.aten, name).default for name in _OPS):
        if not torch_compat.has_kernel(op.name(), DispatchKey.CPU):  # the program's, or an earlier recording's
            library = _installed.enter_context(torch_compat.scoped_library("aten", "IMPL"))
            library.impl(op, partial(_as_parts, op), "CPU")
            library.impl(op, partial(_under_autograd, op), "AutogradCPU", with_keyset=True)


def uninstall() -> None:
    _installed.close()


torch_compat.hide_from_dynamo(_as_parts)
torch_compat.hide_from_dynamo(_under_autograd)
