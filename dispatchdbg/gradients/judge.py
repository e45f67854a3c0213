"""Whether a gradient is the derivative, and if it is not, what it is instead."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from dispatchdbg.model.derivatives import APPROXIMATION, Agreement, Outcome
from dispatchdbg.ops import mismatch
from dispatchdbg.ops.call import Outputs
from dispatchdbg.ops.precision import roundoff
from dispatchdbg.ops.reference import to_host

# Backwards approximate on purpose, as with the tanh form of GELU. A difference with no pattern must be larger.
APPROXIMATE, _APPROXIMATE_PEAK = 0.02, 0.1  # of the gradient's norm, and of its largest element
_LEAST_FACTOR = 1e-3  # a constant that was typed with four digits is off by less
_ROUNDINGS = 16
FLOAT32 = roundoff(torch.float32)


@dataclass
class Incoming:
    """A backward's incoming gradients in float64, by the name of the output."""

    values: Outputs
    misread: Outputs  # of those that are strided: what a kernel reads if it takes them for contiguous

    @classmethod
    def of(cls, tensors: Outputs) -> Self:
        misread = {}
        for name, tensor in tensors.items():
            room = tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset()
            if not tensor.is_contiguous() and tensor.numel() <= room:
                misread[name] = wide(tensor.as_strided((tensor.numel(),), (1,))).view(tensor.shape)
        return cls({name: wide(tensor) for name, tensor in tensors.items()}, misread)


def wide(tensor: torch.Tensor) -> torch.Tensor:
    """A copy on the CPU, in float64."""
    return to_host(tensor).to(torch.complex128 if tensor.is_complex() else torch.float64, copy=True)


def smallest(dtype: torch.dtype) -> float:
    """The error of an underflow, which gradients in float16 often meet."""
    return max(torch.finfo(dtype).tiny * torch.finfo(dtype).eps, 1e-300)


def signs(like: torch.Tensor, seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, like.shape, generator=generator, device="cpu").double() * 2 - 1


class Pattern(NamedTuple):
    name: str
    text: str
    help: str | None = None


@dataclass
class Comparison:
    """Both sides are either the gradient's elements, or its products with some directions."""

    actual: torch.Tensor
    derive: Callable[[Outputs], torch.Tensor]  # the derivative, for some incoming gradients
    incoming: Incoming
    allowed: torch.Tensor  # for rounding
    unit: float  # one rounding, in the coarsest precision that the function uses

    def __post_init__(self) -> None:
        self.expected = self.derive(self.incoming.values)

    def _excess(self, expected: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
        """Where either side is not finite, nothing is claimed."""
        return ((self.actual - expected).abs() - scale * self.allowed).clamp(min=0).nan_to_num(0.0, 0.0)

    def fits(self, expected: torch.Tensor, scale: float = 1.0) -> bool:
        """Rounding was estimated from samples, so a few elements may exceed it a little."""
        return _norm(self._excess(expected, scale)) <= scale * _norm(self.allowed) / 4

    @property
    def share(self) -> float:
        """The error beyond rounding, as a part of the gradient."""
        return _norm(self._excess(self.expected)) / max(_norm(self.expected), _norm(self.actual), 1e-300)

    @property
    def is_small(self) -> bool:
        peak = float(self._excess(self.expected).max()) / max(_peak(self.expected), 1e-300)
        return self.share <= APPROXIMATE and peak <= _APPROXIMATE_PEAK

    def _is(self, other: torch.Tensor) -> bool:
        scale = _norm(other) / max(_norm(self.expected), 1e-300)
        return self.fits(other, scale) and _norm(self.actual - other) < _norm(self.actual - self.expected) / 4

    def pattern(self) -> Pattern | None:
        for pattern, incoming in self._other_incoming():
            if self._is(self.derive(incoming)):
                return pattern
        finite = self.actual.isfinite() & self.expected.isfinite()
        ours, theirs = self.actual[finite], self.expected[finite]
        if int(theirs.count_nonzero()) < 4:  # any two numbers differ by a factor
            return None
        factor = float((ours * theirs.conj()).real.sum()) / max(_norm(theirs) ** 2, 1e-300)
        if abs(factor - 1) > max(_LEAST_FACTOR, _ROUNDINGS * self.unit) and self._is(factor * self.expected):
            if abs(factor + 1) <= max(_LEAST_FACTOR, _ROUNDINGS * self.unit):
                return Pattern("sign", "has the wrong sign")
            inverse = f" (1/{1 / factor:.4g})" if 0 < abs(factor) < 0.5 else ""
            return Pattern("factor", f"is {factor:.4g}{inverse} times what it should be")
        return None

    def _other_incoming(self) -> Iterator[tuple[Pattern, Outputs]]:
        values, misread = self.incoming.values, self.incoming.misread
        if misread:
            text = "is wrong only because the incoming gradient is strided: it is read as if it were contiguous"
            yield (
                Pattern("strided", text, "call .contiguous() on the incoming gradient, or pass its strides"),
                values | misread,
            )
        advice = "multiply by the incoming gradient, which holds the loss's weight, and the scale of a GradScaler"
        ones = {name: torch.ones_like(value) for name, value in values.items()}
        yield Pattern("ignored", "ignores the incoming gradient, and is what an incoming 1 would give", advice), ones
        for name in values if len(values) > 1 else ():
            advice = "add that output's part, or pass it to ctx.mark_non_differentiable"
            without = values | {name: torch.zeros_like(values[name])}
            yield Pattern("ignored", f"ignores the incoming gradient of output {name}", advice), without

    def outcome(self, name: str, pattern: Pattern | None, *, by_element: bool) -> Outcome:
        """For one that does not fit, and that nothing excuses."""
        if not pattern and self.is_small:
            text = f"it is an approximation, off by {self.share:.2g} of its norm"
            return Outcome(name, Agreement.DELIBERATE, text, evidence={APPROXIMATION: self.share})
        outcome = Outcome(name, Agreement.WRONG, pattern.text if pattern else f"is off by {self.share:.0%} of its norm")
        if by_element:
            ratio = ((self.actual - self.expected).abs() / self.allowed).nan_to_num(0.0, torch.inf)
            found = mismatch.of_values(f"{name}.grad", self.actual, self.expected, self.allowed, ratio, None)
            outcome.details, outcome.evidence = found.details, found.evidence
        else:
            at = int(self._excess(self.expected).argmax())
            outcome.details = [
                f"along one direction, the backward gives a slope of {float(self.actual[at]):.6g}",
                f"differences give {float(self.expected[at]):.6g}, to within {float(self.allowed[at]):.2g}",
            ]
        outcome.evidence["pattern"] = pattern.name if pattern else None
        outcome.help = [pattern.help] if pattern and pattern.help else []
        return outcome


def _norm(tensor: torch.Tensor) -> float:
    return float(tensor.abs().nan_to_num(0.0, 0.0).norm())


def _peak(tensor: torch.Tensor) -> float:
    return float(tensor.abs().nan_to_num(0.0, 0.0).max())
