"""Ranges of a plane or volume that is too large to hold, in pooling, interpolation and padding's gradient.

Each of these works on one dimension after another. A range of its result needs only a slab of its first argument.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from dispatchdbg.model.events import Access
from dispatchdbg.ops import reference
from dispatchdbg.ops.arithmetic import same
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.registry import Axis, Claim, Claims
from dispatchdbg.ops.rules import ranges, taps
from dispatchdbg.ops.rules.taps import Taps


@dataclass(frozen=True)
class _Side:
    """One dimension of a piece."""

    dim: int  # from the end
    taps: Taps
    positions: range  # of the forward op's output
    indices: range  # of its input

    def tap_batches(self, device: torch.device) -> Iterator[list[torch.Tensor]]:
        return self.taps.between(self.positions, self.indices, device)

    def aligned(self, vector: torch.Tensor) -> torch.Tensor:
        return vector.view(-1, *[1] * (-1 - self.dim))

    def filled(self, like: torch.Tensor, length: int, value: float) -> torch.Tensor:
        shape = list(like.shape)
        shape[self.dim] = length
        return like.new_full(shape, value)


@dataclass(frozen=True)
class _Slab:
    """The part of a plane that one piece reads. Calling it gives that piece's claims."""

    sides: tuple[_Side, ...]

    def __call__(self, call: Call, outputs: Outputs) -> Claims:
        name, is_backward = call.result_names()[0], _is_backward(call)
        actual = outputs[name]
        if "max" not in call.op.base:
            # A kernel may multiply an Inf by a weight of 0.
            is_finite = call.first.isfinite().all([side.dim for side in self.sides], keepdim=True)
            slack = torch.where(is_finite | actual.isfinite(), 0.0, math.inf)
            return {name: Claim(actual, self._weighted(call.first, is_backward), slack=slack)}
        if is_backward:
            return {name: Claim(actual, self._scattered(call.first, call["indices"]))}
        return self._of_maxima(call, outputs)

    def _weighted(self, source: torch.Tensor, is_backward: bool) -> torch.Tensor:
        for side in self.sides:
            result = side.filled(source, len(side.indices if is_backward else side.positions), 0)
            for position, index, weight in side.tap_batches(source.device):
                read, written = (position, index) if is_backward else (index, position)
                terms = source.index_select(side.dim, read) * side.aligned(weight).to(source.dtype)
                result.index_add_(side.dim, written, terms)
            source = result
        return source

    def _coordinates(self, flat: torch.Tensor) -> Iterator[tuple[_Side, torch.Tensor]]:
        """Within the slab, of indices into the whole plane. The first is not wrapped, so that an excess shows."""
        for at, side in enumerate(self.sides):
            coordinate = flat // math.prod(later.taps.inputs for later in self.sides[at + 1 :])
            yield side, (coordinate % side.taps.inputs if at else coordinate) - side.indices.start

    def _places(self, flat: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """For each index into the whole plane, one into the slab's, and whether it lies in the slab at all."""
        places, inside = torch.zeros_like(flat), torch.ones_like(flat, dtype=torch.bool)
        for side, coordinate in self._coordinates(flat):
            nearest = coordinate.clamp(0, len(side.indices) - 1)
            places, inside = places * len(side.indices) + nearest, inside & (nearest == coordinate)
        return places.flatten(-len(self.sides)), inside

    def _scattered(self, gradient: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        (places, inside), lengths = self._places(indices), [len(side.indices) for side in self.sides]
        result = gradient.new_zeros(*places.shape[:-1], math.prod(lengths))
        result.scatter_add_(-1, places, gradient.where(inside, 0).flatten(-len(lengths)))
        return result.view(*places.shape[:-1], *lengths)

    def _maxima(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """With the index, into the whole plane, of one element that has each."""
        indices = values.new_zeros((), dtype=torch.int64)
        for side in self.sides:
            own = torch.arange(side.indices.start, side.indices.stop, device=values.device)
            indices = indices * side.taps.inputs + side.aligned(own)
        indices = indices.expand(values.shape)
        for side in self.sides:
            best = side.filled(values, len(side.positions), -math.inf)
            chosen = side.filled(indices, len(side.positions), -1)
            for position, index, _ in side.tap_batches(values.device):
                read = values.index_select(side.dim, index)
                best.scatter_reduce_(side.dim, side.aligned(position).expand(read.shape), read, "amax")
            for position, index, _ in side.tap_batches(values.device):
                is_best = same(values.index_select(side.dim, index), best.index_select(side.dim, position))
                read = indices.index_select(side.dim, index).where(is_best, -1)
                chosen.scatter_reduce_(side.dim, side.aligned(position).expand(read.shape), read, "amax")
            values, indices = best, chosen
        return values, indices

    def _of_maxima(self, call: Call, outputs: Outputs) -> Claims:
        """Any index is right that selects the maximum from its own window. One of nothing but -inf has no index."""
        x, (values, indices) = call.first, call.result_names()
        (best, expected), given = self._maxima(x), outputs[indices]
        if given.shape == expected.shape and not torch.equal(given, expected):
            selected = x.flatten(-len(self.sides)).gather(-1, self._places(given)[0]).view(given.shape)
            is_right = same(selected, best)
            for side, coordinate in self._coordinates(given):
                hits = torch.zeros_like(given)
                for position, index, _ in side.tap_batches(x.device):
                    is_hit = coordinate.index_select(side.dim, position) == side.aligned(index)
                    hits.index_add_(side.dim, position, is_hit.long())
                is_right &= hits > 0
            expected = given.where(is_right | (best == -math.inf), expected)
        return {values: Claim(outputs[values], best), indices: Claim(given, expected)}


def _is_backward(call: Call) -> bool:
    return call.op.base.endswith("_backward")


def _taps(call: Call, at: int, inputs: int, spatial: int) -> Taps:
    if "upsample" in call.op.base:
        return taps.of_interpolation(call, at, inputs)
    if "adaptive" in call.op.base:
        outputs = call.first.shape[at - spatial] if _is_backward(call) else call["output_size"][at]
        return taps.of_adaptive_window(inputs, outputs)
    if "pool" in call.op.base:
        return taps.of_window(call, at, inputs)
    before, after = call["padding"][2 * (spatial - 1 - at) :][:2]
    return taps.of_padding(inputs, before, after, reflects="reflection" in call.op.base)


def _cut(whole: Callable[[], _Slab], at: int, piece: Call, run: range) -> Call:
    assert piece.part
    sides = list((piece.part.claims if isinstance(piece.part.claims, _Slab) else whole()).sides)
    side = sides[at]
    if _is_backward(piece):
        side = replace(side, positions=side.taps.readers_of(run), indices=run)
    else:
        side = replace(side, positions=run, indices=side.taps.read_by(run))
    sides[at] = side
    kept = {"self": side.indices, "grad_output": side.positions, "indices": side.positions}
    narrowed = {
        name: tensor.detach().narrow(side.dim, kept[name].start, len(kept[name]))
        for name, tensor in piece.tensors(Access.READ)
    }
    return ranges.told(piece.with_arguments(**narrowed), claims=_Slab(tuple(sides)))


def axes(call: Call, spatial: int) -> list[Axis]:
    """Empty unless a plane is too large to hold. Padding only moves values, and so is left to `ops/chunks.py`."""
    if call.op.is_composite or ("_pad" in call.op.base and not _is_backward(call)):
        return []
    inputs = list(call["input_size"] if "input_size" in call.op.parameters else call["self"].shape)[-spatial:]
    outputs = call.first.shape[-spatial:] if _is_backward(call) else call.get("output_size", inputs)
    can_weigh = call.first.is_floating_point() or "nearest" in call.op.base  # integers have no fractions
    if max(math.prod(inputs), math.prod(outputs)) <= reference.MOST_WHOLE or not can_weigh:
        return []
    if "upsample" in call.op.base and not taps.kernels_interpolate_alike(call, inputs):
        return []

    @cache
    def whole() -> _Slab:
        each = (_taps(call, at, size, spatial) for at, size in enumerate(inputs))
        return _Slab(
            tuple(_Side(at - spatial, one, range(one.outputs), range(one.inputs)) for at, one in enumerate(each))
        )

    lengths = inputs if _is_backward(call) else call.get("output_size") or [side.taps.outputs for side in whole().sides]
    names = [*(name for name, _ in call.tensors()), *call.result_names()]
    return [
        Axis(length, dict.fromkeys(names, at - spatial), cut=partial(_cut, whole, at))
        for at, length in enumerate(lengths)
    ]
