"""A tensor's values in a few lines: their range, and where the extremes, NaNs and Infs lie."""

import itertools

import numpy as np
import torch

_MOST_RUNS = 6  # of indices along one dimension
_MOST_PREVIEW_LINES = 8


def _position(flat: torch.Tensor, shape: torch.Size) -> list[int]:
    return [int(one) for one in torch.unravel_index(flat, shape)] if shape else []


def _as_numbers(tensor: torch.Tensor) -> torch.Tensor:
    """In a dtype that every reduction takes. A complex number counts by its magnitude."""
    if tensor.is_complex():
        return tensor.resolve_conj().to(torch.complex128).abs()
    if tensor.is_floating_point():
        return tensor.resolve_neg() if tensor.itemsize >= 4 else tensor.float()
    return tensor.double() if tensor.dtype == torch.uint64 else tensor.long()


def _number(value: torch.Tensor) -> str:
    return f"{value.item():.6g}" if value.is_floating_point() else str(value.item())


def _runs(indices: list[int]) -> str:
    groups = itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
    runs = [[index for _, index in group] for _, group in itertools.islice(groups, _MOST_RUNS + 1)]
    texts = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:_MOST_RUNS]]
    return ", ".join(texts) + (f", ... ({len(indices):,} in all)" if runs[_MOST_RUNS:] else "")


def _where(word: str, mask: torch.Tensor) -> list[str]:
    if not (count := int(mask.sum())):
        return []
    if count == mask.numel():
        return [f"every element is {word}"]
    first = _position(mask.flatten().byte().argmax(), mask.shape)
    if count == 1:
        return [f"1 {word}, at {first}"]
    lines = [f"{count:,} {word} of {mask.numel():,}, the first at {first}"]
    for dim, size in enumerate(mask.shape):
        indices = mask.movedim(dim, 0).reshape(size, -1).any(1).nonzero().flatten().tolist()
        if len(indices) < size:
            is_full = mask.dim() > 1 and count * size == mask.numel() * len(indices)
            lines.append(f"  {'they fill' if is_full else 'only in'} dim {dim} at {_runs(indices)}")
    return lines


def rows_beyond(tensor: torch.Tensor, limit: float | None) -> list[int]:
    values = _as_numbers(tensor)
    beyond = ~values.isfinite() if limit is None else values.abs() > limit
    return beyond.reshape(len(beyond), -1).any(1).nonzero().flatten().tolist()


def brief(tensor: torch.Tensor) -> str:
    values = _as_numbers(tensor)
    finite = values[values.isfinite()]
    parts = [f"min {_number(finite.min())}, max {_number(finite.max())}"] if finite.numel() else []
    counts = ((int(values.isnan().sum()), "NaN"), (int(values.isinf().sum()), "Inf"))
    return ", ".join(parts + [f"{count:,} {word}" for count, word in counts if count]) or "empty"


def of(tensor: torch.Tensor) -> list[str]:
    try:
        values = _as_numbers(tensor)
    except RuntimeError:  # such as a packed float4
        return ["torch cannot compute with its dtype"]
    if values.numel() <= 1:
        return (
            [f"{tensor.resolve_conj().item():.9g}" if values.is_floating_point() else str(tensor.item())]
            if values.numel()
            else ["empty"]
        )
    lines, is_finite = [], values.isfinite()
    if (finite := values[is_finite]).numel():
        low, high = finite.min(), finite.max()
        at = [_position((values == one).flatten().byte().argmax(), values.shape) for one in (low, high)]
        lines.append(
            f"{'magnitudes: ' * tensor.is_complex()}min {_number(low)} at {at[0]}, max {_number(high)} at {at[1]}"
        )
        wide = finite.double()
        zeros = finite.numel() - int(finite.count_nonzero())
        lines.append(
            f"mean {wide.mean():.6g}, std {wide.std(correction=0):.6g}"
            + f", {zeros:,} of {values.numel():,} are 0" * bool(zeros)
        )
    lines += _where("NaN", values.isnan()) + _where("+Inf", values.isposinf()) + _where("-Inf", values.isneginf())
    return lines + _preview(tensor if tensor.is_complex() or tensor.dtype == torch.bool else values)


def _preview(tensor: torch.Tensor) -> list[str]:
    """Of a tensor with more than two dimensions, its first matrix."""
    leading = [0] * max(tensor.dim() - 2, 0)
    matrix = tensor[tuple(leading)].resolve_conj()
    array = (matrix.to(torch.complex128) if matrix.is_complex() else matrix).numpy()
    text = np.array2string(array, 100, threshold=64, edgeitems=3, formatter={"float_kind": "{:10.4g}".format})
    lines = text.splitlines()
    heading = [f"at [{', '.join([*map(str, leading), ':', ':'])}]:"] if leading else []
    return heading + lines[:_MOST_PREVIEW_LINES] + [" ..."] * (len(lines) > _MOST_PREVIEW_LINES)
