"""A forward's derivative along a few random directions, by central differences. It serves where autograd cannot."""

from collections.abc import Callable

import torch

from dispatchdbg.gradients.judge import FLOAT32, Comparison, Incoming
from dispatchdbg.model.derivatives import Agreement, Outcome
from dispatchdbg.ops.call import Outputs

_DIRECTIONS = 6
_STEP = 2.0**-9  # of each element's own size, so that none crosses zero, where most kinks and domains end
_MOST_NOISE = 0.25


class Slopes:
    """`forward` gets what to add to one input, and gives the outputs in float64. It computes in float32 at least.

    `confine` turns a direction into one that the input may move in.
    """

    def __init__(
        self,
        forward: Callable[[torch.Tensor], Outputs],
        point: torch.Tensor,
        confine: Callable[[torch.Tensor], torch.Tensor],
    ) -> None:
        size = point.abs().nan_to_num(0.0, 0.0) if point.any() else torch.ones(point.shape, dtype=torch.float64)
        generator = torch.Generator().manual_seed(0)
        draws = (
            torch.randn(point.shape, generator=generator, dtype=point.dtype, device="cpu") for _ in range(_DIRECTIONS)
        )
        self.directions = [confine(size * draw) for draw in draws]
        self.middle = forward(torch.zeros_like(point))
        self.ends = [(forward(_STEP * one), forward(-_STEP * one)) for one in self.directions]

    def along(self, gradient: torch.Tensor) -> torch.Tensor:
        return torch.stack([(gradient.conj() * one).real.sum() for one in self.directions])

    def _weighted(self, incoming: Outputs, change: Callable[..., torch.Tensor]) -> torch.Tensor:
        """An element that is not finite, such as a mask's, does not move."""
        rows = [
            sum(
                (incoming[name].conj() * change(up[name], self.middle[name], down[name])).real.nansum()
                for name in incoming
            )
            for up, down in self.ends
        ]
        return torch.tensor(rows, dtype=torch.float64) / _STEP

    def derive(self, incoming: Outputs) -> torch.Tensor:
        return self._weighted(incoming, lambda up, _, down: (up - down) / 2)

    def compare(self, gradient: torch.Tensor, incoming: Incoming, unit: float, underflow: float = 0.0) -> Comparison:
        """The slopes on the two sides differ by the curvature, by any kink between them, and by the forward's noise."""
        values = incoming.values
        bend = self._weighted(values, lambda up, middle, down: up + down - 2 * middle)
        terms = torch.stack(
            [(values[name] * self.middle[name]).abs().nan_to_num(0.0, 0.0).norm() for name in values]
        ).norm()
        noise = 4 * FLOAT32 * terms / _STEP + 8 * unit * (gradient * self.directions[0]).abs().norm()
        noise = noise + 4 * underflow * self.directions[0].abs().norm()
        allowed = (bend.square().mean().sqrt() + noise).expand(_DIRECTIONS)
        return Comparison(self.along(gradient), self.derive, incoming, allowed, unit)

    @staticmethod
    def agreement(name: str, comparison: Comparison) -> Outcome:
        """For one that fits, which says little if the differences are mostly noise."""
        if float(comparison.allowed[0]) > _MOST_NOISE * float(comparison.expected.square().mean().sqrt()) > 0:
            return Outcome(name, Agreement.UNCHECKED, "its forward is too rough for directional differences")
        return Outcome(name, Agreement.RIGHT)
