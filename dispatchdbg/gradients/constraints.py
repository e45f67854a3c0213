"""What an input evidently obeys, such as symmetry, or rows that sum to one.

Whatever made such an input cannot move it off the constraint. So a backward is free in that direction, and many use
this: torch's own `ctc_loss` takes its input for the result of a `log_softmax`.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

_Projection = Callable[[torch.Tensor], torch.Tensor]
_ROUNDINGS, _LEAST_SLACK = 8, 1e-4  # a softmax of large logits is off by many roundings


class _Constraint(NamedTuple):
    text: str
    of_direction: _Projection
    of_gradient: _Projection


class Constraints:
    """Those of one input, in float64. `unit` is one rounding of the precision in which it was made."""

    def __init__(self, point: torch.Tensor, unit: float) -> None:
        self._found = list(_obeyed_by(point, max(_ROUNDINGS * unit, _LEAST_SLACK))) if _is_varied(point) else []
        self.text = " and ".join(dict.fromkeys(one.text for one in self._found))

    def direction(self, direction: torch.Tensor) -> torch.Tensor:
        """One like it, along which they go on holding."""
        for one in self._found:
            direction = one.of_direction(direction)
        return direction

    def gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        """Its part that acts along such directions."""
        for one in self._found:
            gradient = one.of_gradient(gradient)
        return gradient


def _is_varied(point: torch.Tensor) -> bool:
    """A constant or an identity matrix obeys them all, and is only where training begins."""
    sizes = point.abs()
    return bool(sizes.numel() and ((sizes != sizes.min()) & (sizes != sizes.max())).any())


def _obeyed_by(point: torch.Tensor, slack: float) -> Iterator[_Constraint]:
    if (point == 0).any():
        masked = partial(torch.mul, point != 0)
        yield _Constraint("has zeros", masked, masked)
    if point.dim() > 1 and point.shape[-1] == point.shape[-2] and (point - point.mH).norm() <= slack * point.norm():
        yield _Constraint("is symmetric", _symmetric, _symmetric)
    if point.is_complex():
        return
    # Each has a normal, and a way back to the constraint that leaves small elements small. Their product sums to one.
    one = point.new_ones(())
    for text, normal, back in (("sums to one", one, point), ("holds log-probabilities", point.exp(), one),
                               ("has unit norm", point, point)):  # fmt: skip
        for dim in (dim for dim, size in enumerate(point.shape) if size > 1):
            if (((normal * back).sum(dim) - 1).abs() <= slack).all():
                yield _Constraint(text, partial(_without, normal, back, dim), partial(_without, back, normal, dim))


def _symmetric(matrix: torch.Tensor) -> torch.Tensor:
    return (matrix + matrix.mH) / 2


def _without(measure: torch.Tensor, part: torch.Tensor, dim: int, tensor: torch.Tensor) -> torch.Tensor:
    return tensor - part * (measure * tensor).sum(dim, keepdim=True)
