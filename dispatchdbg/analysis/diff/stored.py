"""Comparing what two runs stored: tensors from outside the trace, and generator states."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dispatchdbg.analysis.arrays import Array
from dispatchdbg.analysis.diff.columns import Run, rounding_of
from dispatchdbg.devices.host import as_numbers, digest_memory
from dispatchdbg.devices.layout import layout_of
from dispatchdbg.model.digest import Digest
from dispatchdbg.model.events import TensorRef, extent
from dispatchdbg.store.values import Values

_CHUNK = 1 << 20


class Tensor(NamedTuple):
    bits: Array  # a complex number is two elements
    element: str


class Difference(NamedTuple):
    count: int  # type: ignore[assignment]
    total: int
    position: list[int]  # of the first
    values: tuple[float, float]  # there
    error: float  # the 2-norm of the difference, over that of the larger tensor
    reordered: bool  # the same values in other places


class Stored:
    def __init__(self, run: Run) -> None:
        self._run = run

    @cached_property
    def values(self) -> Values | None:
        return self._run.trace.values()

    def raw(self, index: int, length: int) -> Array | None:
        pieces = self.values.pieces(index, length) if self.values else None
        if not pieces:
            return None
        return np.frombuffer(pieces[0], np.uint8) if len(pieces) == 1 else np.concatenate(pieces)

    def of_write(self, write: int) -> Array | None:
        writes = self._run.writes
        return self.raw(int(writes.index[write]), int(writes.stop[write] - writes.start[write]))

    def generator(self, index: int) -> bytes | None:
        state = self.raw(index, self._run.trace.event(index).details.get("stop", 0))
        return None if state is None else state.tobytes()

    def tensor(self, write: int, ref: TensorRef) -> Tensor | None:
        """A tensor that lies within a stored value, with expanded dimensions cut to one element."""
        data, start = self.of_write(write), int(self._run.writes.start[write])
        shape = tuple(size if step else min(size, 1) for size, step in zip(ref.shape, ref.stride, strict=True))
        layout = layout_of(0, ref.dtype, ref.itemsize, shape, ref.stride, ref.offset)
        if data is None or math.prod(shape) > 16 * len(data):
            return None
        steps = [step * layout.itemsize for step in layout.stride]
        try:
            bits = np.ndarray(layout.shape, f"<u{layout.itemsize}", data, layout.offset - start, steps)
        except (TypeError, ValueError):  # it reaches outside the value
            return None
        return Tensor(bits, layout.element)

    def digest(self, write: int, ref: TensorRef, like: TensorRef) -> Digest | None:
        """Of a stored value with the dtype of `ref`, laid out as an op's output in the other run is."""
        data = self.of_write(write)
        if data is None or min(like.stride, default=0) < 0 or like.numel * ref.itemsize != len(data):
            return None
        if extent(like.shape, like.stride, 0, ref.itemsize) != (0, len(data)):
            return None
        return digest_memory(data.ctypes.data, layout_of(0, ref.dtype, ref.itemsize, like.shape, like.stride, 0))


def difference(a: Tensor, b: Tensor) -> Difference | None:
    """Of two tensors of one shape. All NaNs are equal, and across dtypes so is what one rounding makes of a value."""
    left, right = a.bits.reshape(-1), b.bits.reshape(-1)
    coarse = max(rounding_of(a.element), rounding_of(b.element))
    count, first, squares, sums = 0, (0, 0.0, 0.0), np.zeros(3), np.zeros((2, 2), np.uint64)
    with np.errstate(all="ignore"):
        for start in range(0, len(left), _CHUNK):
            bits = left[start : start + _CHUNK], right[start : start + _CHUNK]
            x, y = as_numbers(bits[0], a.element), as_numbers(bits[1], b.element)
            if a.element == b.element:
                unequal = bits[0] != bits[1]
            else:
                smallest = 2.0**-24 if "float16" in (a.element, b.element) else 2.0**-126
                unequal = (x != y) & ~(np.abs(x - y) <= 2 * coarse * np.minimum(np.abs(x), np.abs(y)) + smallest)
            unequal &= ~(np.isnan(x) & np.isnan(y))
            if not count and unequal.any():
                at = int(unequal.argmax())
                first = start + at, float(x[at]), float(y[at])
            count += int(unequal.sum())
            squares += [np.square(part[np.isfinite(part)]).sum() for part in (x - y, x, y)]
            for side, part in enumerate(bits):
                words = part[unequal].astype(np.uint64)
                sums[side] += np.array([words.sum(), (words * (words ^ words >> np.uint64(7))).sum()], np.uint64)
        error = math.sqrt(squares[0] / max(squares[1:])) if squares[0] else math.inf
    if not count:
        return None
    position = [int(part) for part in np.unravel_index(first[0], a.bits.shape)]
    return Difference(count, len(left), position, first[1:], error, bool((sums[0] == sums[1]).all()))
