"""An elementwise op on lists, as the same op on one long tensor for each list.

An optimizer's lists have hundreds of tensors, and a reference would launch a dozen kernels for each. Joined, they also
give the reference no way to share a fault in how the kernel goes through a list.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from dispatchdbg.ops import reference
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.registry import is_elementwise


def can_join(call: Call, outputs: Outputs) -> bool:
    """Whether all the positions are treated alike: each list has one dtype, or one number, and nothing broadcasts."""
    if not (call.op.base.startswith("_foreach_") and is_elementwise(call.op) and _is_list_of_tensors(call.first)):
        return False
    shapes = [tensor.shape for tensor in call.first]

    def is_uniform(value: Any) -> bool:
        if _is_list_of_tensors(value):
            return [tensor.shape for tensor in value] == shapes and len({tensor.dtype for tensor in value}) == 1
        if isinstance(value, list | tuple):
            return len({(type(number), number) for number in value}) == 1
        return not (torch.is_tensor(value) and value.dim())

    return all(map(is_uniform, (*call.arguments.values(), *_by_list(outputs).values())))


def joined_call(call: Call, device: torch.device) -> Call:
    listed = {name: value for name, value in call.arguments.items() if isinstance(value, list | tuple)}
    return call.with_arguments(
        **{name: [_joined(one, device) if _is_list_of_tensors(one) else one[0]] for name, one in listed.items()}
    )


def joined_outputs(outputs: Outputs, device: torch.device) -> Outputs:
    return {f"{name}[0]": _joined(tensors, device) for name, tensors in _by_list(outputs).items()}


def _is_list_of_tensors(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and torch.is_tensor(value[0])


def _by_list(outputs: Outputs) -> dict[str, list[torch.Tensor]]:
    lists = defaultdict(list)
    for name, tensor in outputs.items():
        lists[name.partition("[")[0]].append(tensor)
    return lists


def _joined(tensors: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    flat = [reference.moved(tensor.detach().reshape(-1), device) for tensor in tensors]
    return torch.cat(flat) if len(flat) > 1 else flat[0]
