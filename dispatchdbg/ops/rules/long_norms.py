"""Ranges of a batch, layer, RMS or group norm in which one channel, row or sample is too large to hold.

The statistics and the other sums are taken once, for the whole call. Given those, each element stands alone. Every
range is held to its own elements of the large result (the output, or the input's gradient), and to all the small
results (the statistics, or the gradients of the weight and bias).
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import torch

from dispatchdbg.model.events import Access
from dispatchdbg.ops import reference
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.precision import roundoff
from dispatchdbg.ops.registry import Axis, Claim, Claims, Split
from dispatchdbg.ops.rules import normalization, ranges
from dispatchdbg.ops.rules.totals import Total, in_float64, total

_GRADIENTS = ("grad_out", "grad_output")
_Formula = Callable[..., Claim]  # gets a range of the large result, of the input, of any gradient, and the operands


def _output(
    actual: torch.Tensor, x: torch.Tensor, *, mean: torch.Tensor, mean_size: torch.Tensor, **operands: torch.Tensor
) -> Claim:
    factor, bias = operands["inverse"] * operands["weight"], operands["bias"]
    return Claim(actual, (x - mean) * factor + bias, (x.abs() + mean_size) * factor.abs() + bias.abs())


def _input_gradient(actual: torch.Tensor, x: torch.Tensor, gradient: torch.Tensor, **operands: torch.Tensor) -> Claim:
    mean, inverse, scaled = operands["mean"], operands["inverse"], gradient * operands["weight"]
    normal, slope = (x - mean) * inverse, operands["slope"]
    size = scaled.abs() + operands["offset_size"] + normal.abs() * operands["slope_size"]
    size += (x.abs() + mean.abs()) * (inverse * slope).abs()
    return Claim(actual, (scaled - operands["offset"] - normal * slope) * inverse, size * inverse.abs())


@dataclass(frozen=True)
class _PieceClaims:
    formula: _Formula | None  # None if no large result is asked for
    operands: Mapping[str, torch.Tensor]  # of the formula. They broadcast to the piece's input
    small: Mapping[str, Total]  # the other results, by name
    rounding: float  # of the partial sums, which a backward kernel may pass on in the input's dtype

    def __call__(self, call: Call, outputs: Outputs) -> Claims:
        x, claims, large = call["input"], {}, call.result_names()[0]
        if self.formula:
            given = [call[name] for name in _GRADIENTS if name in call.arguments]
            operands = {name: in_float64(tensor, x.device) for name, tensor in self.operands.items()}
            claims[large] = self.formula(outputs[large], x, *given, **operands)
        for name in (name for name in self.small if name in outputs):
            value, size = (in_float64(tensor, x.device) for tensor in self.small[name])
            claims[name] = Claim(outputs[name], value, size, size.nan_to_num(0.0, 0.0) * self.rounding)
        return claims

    def narrowed(self, back: int, run: range) -> "_PieceClaims":
        varying = {name: tensor for name, tensor in self.operands.items() if _varies_along(tensor, back)}
        narrowed = {name: tensor.narrow(back, run.start, len(run)) for name, tensor in varying.items()}
        return replace(self, operands={**self.operands, **narrowed})


def _varies_along(tensor: torch.Tensor, back: int) -> bool:
    return tensor.dim() >= -back and tensor.shape[back] > 1


class _Norm:
    """One whole call. Its statistics broadcast to its input, so a group's are repeated for each of its channels."""

    def __init__(self, call: Call) -> None:
        self._call, self._x = call, call["input"].detach()
        self._gradient = next((call[name] for name in _GRADIENTS if name in call.arguments), None)
        self._is_centred, self._is_by_row = "rms" not in call.op.base, "normalized_shape" in call.op.parameters
        rank = self._x.dim()
        self._per_group = call["C"] // call["group"] if "group" in call.op.parameters else 0
        if self._is_by_row:
            self._weighted = self._summed = list(range(rank - len(call["normalized_shape"]), rank))
        else:
            self._weighted, self._summed = [1], [0] * (not self._per_group) + list(range(2, rank))
        self._count = math.prod(self._x.shape[dim] for dim in self._summed)

    def split(self, outputs: frozenset[str] | None = None) -> Split:
        """Every axis is a cut, since each piece needs the sums of the whole."""
        read, axes = dict(self._call.tensors(Access.READ)), []
        for back, size in enumerate(self._x.shape, -self._x.dim()):
            names = [name for name, tensor in read.items() if _varies_along(tensor, back)]
            names += self._call.result_names()[:1] * self._has_large_result
            axes.append(Axis(size, dict.fromkeys(names, back), cut=partial(self._cut, back)))
        return Split(axes, outputs)

    @property
    def _has_large_result(self) -> bool:
        return not self._call.op.base.endswith(("stats", "reduce")) and bool(self._call.get("output_mask", [True])[0])

    def _cut(self, back: int, piece: Call, run: range) -> Call:
        assert piece.part
        so_far = piece.part.claims if isinstance(piece.part.claims, _PieceClaims) else self._whole
        changed = {  # the claims hold what is needed of the other tensors
            name: tensor.detach().narrow(back, run.start, len(run)) if name in ("input", *_GRADIENTS) else None
            for name, tensor in piece.tensors(Access.READ)
        }
        return ranges.told(piece.with_arguments(**changed), claims=so_far.narrowed(back, run), terms=self._terms)

    @property
    def _terms(self) -> int:
        """Of its longest sum."""
        by_weight = self._x.numel() // math.prod(self._x.shape[dim] for dim in self._weighted)
        sums_by_weight = self._gradient is not None and any(self._call.get("output_mask", [True] * 3)[1:])
        return max(self._count * max(self._per_group, 1), by_weight * sums_by_weight)

    @cached_property
    def _whole(self) -> _PieceClaims:
        formula, operands, small = self._forward() if self._gradient is None else self._backward(self._gradient)
        rounding = 0.0 if self._gradient is None else 2 * roundoff(self._x.dtype)
        return _PieceClaims(formula if self._has_large_result else None, operands, small, rounding)

    def _number(self, value: float) -> torch.Tensor:
        return torch.full((), value, dtype=torch.float64, device=self._x.device)

    def _parameter(self, name: str, default: float) -> torch.Tensor:
        """A view, since that of a layer norm is as large as the row."""
        tensor: torch.Tensor | None = self._call.get(name)
        if tensor is None or not tensor.numel():
            return self._number(default)
        return tensor.detach() if self._is_by_row else tensor.detach().reshape(-1, *[1] * (self._x.dim() - 2))

    def _saved(self, *names: str) -> torch.Tensor:
        """Statistics that the call was given, under the first of these names that it has."""
        tensor: torch.Tensor = next(self._call[name] for name in names if name in self._call.op.parameters).detach()
        tensor = tensor.repeat_interleave(self._per_group) if self._per_group else tensor
        return tensor.reshape([1 if dim in self._summed else size for dim, size in enumerate(self._x.shape)])

    def _as_returned(self, statistics: torch.Tensor) -> torch.Tensor:
        if self._per_group:
            return statistics.flatten(1)[:, :: self._per_group]
        return statistics if self._is_by_row else statistics.flatten()

    def _mean(self, sums: Total) -> Total:
        """Of each channel, row or group, from its sums over the summed dimensions."""

        def averaged(tensor: torch.Tensor) -> torch.Tensor:
            if self._per_group:
                tensor = tensor.unflatten(1, (-1, self._per_group)).mean(2).repeat_interleave(self._per_group, 1)
            return tensor / self._count

        return Total(*map(averaged, sums))

    @property
    def _eps(self) -> float:
        return float(self._call.get("eps", self._call.get("epsilon", normalization.default_eps(self._call))))

    def _forward(self) -> tuple[_Formula, dict[str, torch.Tensor], dict[str, Total]]:
        call, zero = self._call, self._number(0.0)
        mean = self._mean(total(lambda x: x, self._summed, self._x)) if self._is_centred else Total(zero, zero)
        variance = self._mean(total(lambda x, mean: (x - mean).square_(), self._summed, self._x, mean.value)).value
        inverse = (variance + self._eps).rsqrt()
        if "batch" in call.op.base:
            inverse = inverse.masked_fill(inverse.isinf(), 0)
        # Each term of the variance is a difference, which is rounded as the mean is.
        variance_size = 2 * mean.value.abs() * variance.sqrt()
        results = [mean] * self._is_centred + [Total(inverse, variance_size / 2 * inverse**3)]
        small = dict(zip(call.result_names()[self._has_large_result :], results, strict=False))
        share = call.get("momentum", call.get("exponential_average_factor"))
        unbiased = Total(variance * self._count / (self._count - 1), variance_size)
        for name, new in (("running_mean", mean), ("running_var", unbiased)):
            if call.get(name) is not None:
                kept = (1 - share) * in_float64(self._saved(name), self._x.device)
                small[name] = Total(kept + share * new.value, kept.abs() + abs(share) * new.size)
        operands = {"mean": mean.value, "mean_size": mean.size, "inverse": inverse}
        operands |= {"weight": self._parameter("weight", 1.0), "bias": self._parameter("bias", 0.0)}
        return _output, operands, {name: Total(*map(self._as_returned, one)) for name, one in small.items()}

    def _backward(self, gradient: torch.Tensor) -> tuple[_Formula, dict[str, torch.Tensor], dict[str, Total]]:
        call, weight, zero = self._call, self._parameter("weight", 1.0), self._number(0.0)
        if is_training := call.get("train", call.get("update", True)):
            mean = self._saved("save_mean", "mean") if self._is_centred else zero
            inverse = self._saved("save_invstd", "save_var", "invstd", "rstd")
        else:
            mean = self._saved("running_mean")
            inverse = (in_float64(self._saved("running_var"), self._x.device) + self._eps).rsqrt()
        offset = slope = Total(zero, zero)
        if is_training and self._has_large_result:
            offset = self._mean(total(torch.mul, self._summed, gradient, weight)) if self._is_centred else offset
            slope = self._mean(_total_with_normalized(self._summed, gradient, weight, self._x, mean, inverse))
        operands = {"mean": mean, "inverse": inverse, "weight": weight}
        operands |= {"offset": offset.value, "offset_size": offset.size, "slope": slope.value, "slope_size": slope.size}
        return _input_gradient, operands, self._other_gradients(gradient, mean, inverse)

    def _other_gradients(self, gradient: torch.Tensor, mean: torch.Tensor, inverse: torch.Tensor) -> dict[str, Total]:
        call, one = self._call, self._number(1.0)
        others = [dim for dim in range(self._x.dim()) if dim not in self._weighted]
        with_normalized = partial(_total_with_normalized, others, gradient, one, self._x, mean)
        of_weight, of_bias = partial(with_normalized, inverse), cache(partial(total, lambda g: g, others, gradient))
        sums, wanted = [None, of_weight, of_bias], call.get("output_mask", [True] * 3)
        if call.op.base.endswith("reduce"):
            sums = [of_bias, partial(with_normalized, one), of_weight, of_bias]
            wanted = [call[name] for name in ("input_g", "input_g", "weight_g", "bias_g")]
        shape = [self._x.shape[dim] for dim in self._weighted]
        return {
            name: Total(*(tensor.reshape(shape) for tensor in compute()))
            for name, compute, is_wanted in zip(call.result_names(), sums, wanted, strict=False)
            if compute and is_wanted
        }


def _total_with_normalized(dims: list[int], *tensors: torch.Tensor) -> Total:
    """The total of `gradient * weight * (x - mean) * inverse`.

    A kernel may add up the shares of `x` and `mean` apart, so the size also counts the mean's share.
    """

    def terms(gradient: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        weight, x, mean, inverse = others
        return torch.stack([x - mean, mean.expand_as(x)]).mul_(gradient * weight * inverse)

    value, size = total(terms, dims, *tensors)
    return Total(value[0], size.sum(0))


def is_too_large(elements: int) -> bool:
    return elements > reference.MOST_WHOLE


def split(call: Call, like: Split | None = None) -> Split:
    """A split into ranges that checks every output, or only those that `like` checks."""
    if like is None:
        return _Norm(call).split()
    return replace(_Norm(call.with_arguments(**like.arguments)).split(like.outputs), arguments=like.arguments)
