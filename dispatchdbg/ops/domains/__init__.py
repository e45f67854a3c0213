"""Checking a call's arguments against its op's domain, which `model.domains` describes."""

from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.model import overlap
from dispatchdbg.model.domains import Domain, Operand, domain_of
from dispatchdbg.model.events import Access
from dispatchdbg.model.violation import Violation
from dispatchdbg.ops.arguments import dtype_name
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.domains.values import breach

__all__ = ["Violation", "out_of_range", "violation"]


def violation(call: Call) -> Violation | None:
    """Values are read on the host, so this launches nothing that could assert."""
    return out_of_range(call) or (_overlap(call) if call.op.schema.is_mutable else None)


def out_of_range(call: Call) -> Violation | None:
    """The part of `violation` that is a fault in compiled code too, where arguments may overlap."""
    domain = domain_of(call.op.name)
    return _outside(domain, call) if domain else None


def _is_plain(tensor: torch.Tensor) -> bool:
    if torch_compat.keys_of(tensor).has(torch_compat.DispatchKey.Python):
        return False
    unusual = tensor.is_meta or tensor.is_nested or tensor.is_quantized or torch_compat.is_zero_tensor(tensor)
    return tensor.layout == torch.strided and not unusual


def _outside(domain: Domain, call: Call) -> Violation | None:
    # Kernels for other layouts have other rules: a sparse index_select counts from the end.
    if not all(_is_plain(tensor) for _, tensor in call.tensors()):
        return None
    read = dict(call.tensors(Access.READ, Access.UPDATE))
    for constraint in domain.constraints({name: _described(name, value) for name, value in call.arguments.items()}):
        if found := breach(constraint, read):
            return found
    return None


def _described(name: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return Operand(name, tuple(value.shape), dtype_name(value.dtype))
    if isinstance(value, list | tuple):
        return [_described(f"{name}[{position}]", item) for position, item in enumerate(value)]
    return str(value).removeprefix("torch.") if isinstance(value, torch.layout) else value


def _overlap(call: Call) -> Violation | None:
    views = [
        overlap.View(
            name,
            call.access(name.partition("[")[0]),
            dtype_name(tensor.dtype),
            tensor.itemsize,
            str(tensor.device),
            tuple(tensor.shape),
            tensor.stride(),
            tensor.untyped_storage().data_ptr() + int(tensor.storage_offset()) * tensor.itemsize,
        )
        for name, tensor in call.tensors()
        if _is_plain(tensor)
    ]
    return overlap.violation(call.op.name, views)
