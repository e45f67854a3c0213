"""Which elements of its input each position of a pooling, an interpolation or a padding reads, along one dimension."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from dispatchdbg.ops.call import CPU, Call

_LONGEST_INTERPOLATED = 1 << 20  # beyond this, float32 keeps too little of a coordinate's fraction
_NEGLIGIBLE = 1e-12  # what is left of weights that cancel, as the cubic ones of a border pixel can


class Taps(NamedTuple):
    """Inputs and outputs are the forward op's."""

    inputs: int
    outputs: int
    most: int  # the most taps of one position
    step: float  # from one position's taps to the next one's
    reach: tuple[float, float]  # each tap's index lies between these, counted from `step` times its position
    # From a column of positions and a row of tap numbers to indices and weights. A tap may lie outside the input.
    at: Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]

    def read_by(self, positions: range) -> range:
        first, last = positions[0] * self.step + self.reach[0], positions[-1] * self.step + self.reach[1]
        return _clipped(first, last, self.inputs)

    def readers_of(self, indices: range) -> range:
        first, last = (indices[0] - self.reach[1]) / self.step, (indices[-1] - self.reach[0]) / self.step
        return _clipped(first, last, self.outputs)

    def between(self, positions: range, indices: range, device: torch.device) -> Iterator[list[torch.Tensor]]:
        """Batches of the taps that join two ranges: places within the one, places within the other, and weights."""
        places = torch.arange(len(positions), device=device)[:, None]
        for numbers in torch.arange(self.most, device=device).split(max(len(indices) // len(positions), 1)):
            index, weight = self.at(places + positions.start, numbers)
            columns = torch.broadcast_tensors(places, index - indices.start, weight)
            kept = (columns[1] >= 0) & (columns[1] < len(indices)) & (columns[2] != 0)
            yield [column[kept] for column in columns]


def _clipped(first: float, last: float, size: int) -> range:
    """Never empty."""
    start = min(max(math.floor(first), 0), size - 1)
    return range(start, min(max(math.ceil(last), start), size - 1) + 1)


def _along(call: Call, name: str, at: int, default: int) -> int:
    """One number stands for all the dimensions."""
    values = call.get(name, [])
    return values if isinstance(values, int) else int(values[at % len(values)]) if values else default


def of_window(call: Call, at: int, inputs: int) -> Taps:
    size = _along(call, "kernel_size", at, 1)
    stride, padding, dilation = (
        _along(call, *one) for one in (("stride", at, size), ("padding", at, 0), ("dilation", at, 1))
    )
    span = dilation * (size - 1)
    outputs = (inputs + 2 * padding - span - 1 + (stride - 1) * call["ceil_mode"]) // stride + 1
    outputs -= call["ceil_mode"] and (outputs - 1) * stride >= inputs + padding  # a window cannot start in the padding

    def taps(positions: torch.Tensor, numbers: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        start, counted = positions * stride - padding, padding * call.get("count_include_pad", True)
        divisor = (start + size).clamp_max(inputs + counted) - start.clamp_min(-counted)
        if override := call.get("divisor_override"):
            divisor = torch.full_like(divisor, 1 if at else override)
        return start + numbers * dilation, 1 / divisor.double()

    return Taps(inputs, outputs, size, stride, (-padding, span - padding), taps)


def of_adaptive_window(inputs: int, outputs: int) -> Taps:
    def taps(positions: torch.Tensor, numbers: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        start = positions * inputs // outputs
        size = ((positions + 1) * inputs + outputs - 1) // outputs - start
        return start + numbers, (numbers < size) / size.double()

    return Taps(inputs, outputs, inputs // outputs + 2, inputs / outputs, (-1, inputs / outputs + 1), taps)


def of_padding(inputs: int, before: int, after: int, *, reflects: bool) -> Taps:
    def taps(positions: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        index = positions - before
        nearest = index.clamp(0, inputs - 1)
        return 2 * nearest - index if reflects else nearest, torch.ones_like(index, dtype=torch.float64)

    reach = -before - 2 * max(after, 0), -before + 2 * max(before, 0)
    return Taps(inputs, inputs + before + after, 1, 1, reach, taps)


def given_scales(call: Call) -> list[float | None]:
    """Of an interpolation, for each dimension."""
    listed = [call[name] for name in call.op.parameters if name.startswith("scales")]
    return listed or call["scale_factors"] or [None] * len(call["output_size"])


def kernels_interpolate_alike(call: Call, inputs: list[int]) -> bool:
    """Whether one set of taps holds for each of torch's kernels, but for the rounding of a weight."""
    outputs = call["output_size"]
    sides = list(zip(inputs, outputs, given_scales(call), strict=True))
    if any(out in (size, 2 * size) and scale not in (None, out / size) for size, out, scale in sides):
        return False  # some kernels ignore the scale where a side is kept or doubled
    roundings_differ = "nearest" in call.op.base and ("exact" in call.op.base or call.first.dtype == torch.float64)
    # A coordinate in eighths fits in float32.
    is_rounded = not all((8 / (scale or out / size)).is_integer() for size, out, scale in sides)
    return max(*inputs, *outputs) <= _LONGEST_INTERPOLATED and not (roundings_differ and is_rounded)


def of_interpolation(call: Call, at: int, inputs: int) -> Taps:
    """Read off torch's CPU kernel on one line, so that its conventions for corners and scales need no copy here.

    A position's taps are neighbours. A comb with teeth further apart than those gives one weight, and the same comb
    times a ramp gives that weight times its index.
    """
    func, sizes = getattr(torch.ops.aten, call.op.base.removesuffix("_backward")).default, call["output_size"]
    outputs, scales = sizes[at], [name for name in call.op.parameters if name.startswith("scales")]
    # The line lies along the last dimension: with a width of 1, torch's antialiasing is wrong.
    is_nearest, others = "nearest" in call.op.base, [1] * (len(sizes) - 1)
    options = {scales[-1]: call[scales[at]]} | ({} if is_nearest else {"align_corners": call["align_corners"]})
    widening = math.ceil(inputs / max(outputs - 1, 1)) if "_aa" in call.op.base else 1
    count = 1 if is_nearest else min(4 * widening + 3, inputs)
    # Which pixel is the nearest depends on the kernel's own rounding.
    ramp = torch.arange(inputs, dtype=torch.float32 if is_nearest else torch.float64, device=CPU)
    combs = ((ramp % count == number).to(ramp.dtype) for number in range(count))
    lines = [
        func(torch.stack([comb, comb * ramp]).view(2, 1, *others, -1), [*others, outputs], **options) for comb in combs
    ]
    weights, products = torch.stack(lines, -1).double().reshape(2, outputs, count)
    is_tap, step = weights.abs() > _NEGLIGIBLE, inputs / outputs
    weights, indices = weights.where(is_tap, 0), (products / weights).where(is_tap, -1).round().long()
    offsets = (indices - step * torch.arange(outputs, dtype=torch.float64, device=CPU)[:, None])[is_tap]

    def taps(positions: torch.Tensor, numbers: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        chosen = positions.cpu(), numbers.cpu()
        return indices[chosen].to(positions.device), weights[chosen].to(positions.device)

    # A kernel also reads taps whose weight is 0 here: two of a cubic's, and one more where it rounds a coordinate.
    return Taps(inputs, outputs, count, step, (float(offsets.min()) - 3, float(offsets.max()) + 3), taps)
