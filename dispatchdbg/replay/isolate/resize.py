"""Making a call smaller while its tensors keep their kind of layout."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from dispatchdbg.devices.base import as_bytes
from dispatchdbg.model.events import extent
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.operator import leaves
from dispatchdbg.ops.registry import rule_for
from dispatchdbg.replay.isolate.case import map_named, placed, with_bits
from dispatchdbg.replay.isolate.messages import Axis, Window

_STATES_A_SIZE = re.compile(r"(?!kernel_)(\w+_)?(sizes?|shape)|[NCnm]|HxW|num_weights|groups")
_ALIGNMENT = 256  # bytes; kernels choose their code path by an address's remainder


def axes_of(call: Call) -> list[Axis]:
    axes = []
    for name, value in call.arguments.items():
        if isinstance(value, list) and (call.op.base.startswith("_foreach_") or any(map(torch.is_tensor, value))):
            axes.append(Axis(name, len(value), is_list=True))
        for leaf, item in leaves(name, value):
            if isinstance(item, torch.Tensor):
                axes += [Axis(leaf, size, dim, item.dim()) for dim, size in enumerate(item.shape)]
            elif type(item) is int and _STATES_A_SIZE.fullmatch(name):
                axes.append(Axis(leaf, item))
    return [axis for axis in axes if axis.size > 1]


def narrowed(call: Call, axes: Sequence[Axis], windows: Sequence[Window]) -> Call:
    """Views of the call's own tensors."""
    cuts = defaultdict(list)
    for axis, (start, stop) in zip(axes, windows, strict=True):
        cuts[axis.owner].append((axis, start, stop))

    def cut(name: str, value: Any) -> Any:
        for axis, start, stop in cuts.get(name, ()):
            if axis.is_list:
                value = value[start:stop]
            else:
                value = stop - start if axis.dim is None else value.narrow(axis.dim, start, stop - start)
        return value

    return map_named(call, cut)


def compacted(call: Call, original: Call, axes: Sequence[Axis], windows: Sequence[Window]) -> Call:
    """Move narrowed tensors to storages of their own size. Overlap, order, gaps, broadcasts and alignment stay."""
    if rule_for(call.op).own_layout:
        return call
    whole = [(0, axis.size) if not axis.is_list else window for axis, window in zip(axes, windows, strict=True)]
    before = dict(narrowed(original, axes, whole).tensors())
    sharing: dict[torch.UntypedStorage, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, tensor in call.tensors():
        sharing[tensor.untyped_storage()][name] = tensor
    moved: dict[str, torch.Tensor] = {}
    for views in sharing.values():
        name, tensor = next(iter(views.items()))
        alone = len({(view.dtype, view.shape, view.stride(), view.storage_offset()) for view in views.values()}) == 1
        stride = _tightened(before[name], tensor.shape) if alone and tensor.numel() else None
        moved |= _trimmed(views) if stride is None else _repacked(views, stride, int(before[name].storage_offset()))
    return map_named(call, lambda name, value: moved.get(name, value))


def _tightened(before: torch.Tensor, shape: torch.Size) -> tuple[int, ...] | None:
    """Strides for a smaller shape, with the same order and the same gaps. None if elements overlap."""
    stride, old_span, new_span = [0] * len(shape), 1, 1
    for dim in sorted(range(len(shape)), key=lambda dim: (before.stride(dim), before.shape[dim] > 1, -dim)):
        step, size = before.stride(dim), before.shape[dim]
        if step and size == 1:
            stride[dim] = new_span if step == old_span else step
        elif step:
            if step < old_span:
                return None
            stride[dim] = new_span + step - old_span
            old_span, new_span = step * size, stride[dim] * shape[dim]
    return tuple(stride)


def _repacked(views: Mapping[str, torch.Tensor], stride: tuple[int, ...], offset: int) -> dict[str, torch.Tensor]:
    tensor = next(iter(views.values()))
    offset %= _ALIGNMENT // tensor.itemsize
    size = extent(tuple(tensor.shape), stride, offset, tensor.itemsize)[1]
    storage = torch.zeros(size, dtype=torch.uint8, device=tensor.device).untyped_storage()
    source = placed(tensor, tensor.untyped_storage(), int(tensor.storage_offset()))
    target = placed(tensor, storage, offset, stride)
    distinct = tuple(slice(None) if step else slice(1) for step in stride)
    with_bits(target, False, False)[distinct].copy_(with_bits(source, False, False)[distinct])
    return {name: placed(view, storage, offset, stride) for name, view in views.items()}


def _trimmed(views: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Views that may overlap keep their strides and their distances."""
    spans = [
        extent(tuple(view.shape), view.stride(), int(view.storage_offset()), view.itemsize)
        for view in views.values()
        if view.numel()
    ]
    start = min((first for first, _ in spans), default=0) // _ALIGNMENT * _ALIGNMENT
    stop = max((last for _, last in spans), default=0)
    storage = as_bytes(next(iter(views.values())).untyped_storage())[start:stop].clone().untyped_storage()
    return {
        name: placed(view, storage, max(int(view.storage_offset()) - start // view.itemsize, 0))
        for name, view in views.items()
    }


def shapes_fit(call: Call) -> bool:
    """Whether the op's meta kernel accepts the call. Real kernels may trust their caller, and crash in a new way."""
    meta = torch.device("meta")
    empty = call.map(
        lambda _, tensor: torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=meta)
    )
    try:
        empty.map(lambda *_: meta, torch.device).run()
    except Exception:
        return False
    return True
