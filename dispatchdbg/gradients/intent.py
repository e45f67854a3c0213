"""The ways in which a backward differs from the derivative on purpose. Each gives the words for a note, or None."""

from collections.abc import Iterable

import torch

from dispatchdbg.ops.call import Outputs

ROUNDS = frozenset({
    "round", "floor", "ceil", "trunc", "floor_divide", "bucketize", "searchsorted", "bernoulli", "multinomial",
    "heaviside", "fake_quantize_per_tensor_affine_cachemask", "fake_quantize_per_channel_affine_cachemask",
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams", "_fused_moving_avg_obs_fq_helper",
})  # fmt: skip
CLAMPS = frozenset({"clamp", "clamp_min", "clamp_max", "hardtanh"})
DECIDES = frozenset({"sign", "sgn", "gt", "ge", "lt", "le", "argmax", "argmin", "max", "min", "topk", "kthvalue"})
# With these, a backward is not linear in the gradient that they are applied to.
CLIPS = CLAMPS | ROUNDS | DECIDES | {"minimum", "maximum", "relu", "linalg_vector_norm"}
LEAST_ITERATIONS = 4  # of one op on one line, for a forward to count as an iterative solver

QUANTIZES = "its forward rounds or quantizes, so the derivative is of no use"
CLIPS_GRADIENT = "it clips, masks or quantizes the gradient by its own values"
SURROGATE = "the derivative is zero, as that of a step function is, and it gives a surrogate"
STRAIGHT_THROUGH = "it passes the gradient straight through"


def of_the_gradient(gradient: torch.Tensor | None) -> str | None:
    return "it gives that input no gradient" if gradient is None or not gradient.any() else None


def of_the_forward(
    inputs: Iterable[torch.Tensor], outputs: Outputs, unit: float, *, scaled: bool = False
) -> str | None:
    """A function that only passes on its inputs, perhaps scaled, has no other purpose than its backward."""
    inputs = list(inputs)
    if all(any(_is_passed_on(output, one, unit, scaled) for one in inputs) for output in outputs.values()):
        return "its forward only passes its input on, as in gradient reversal, scaling and clipping"
    return None


def _is_passed_on(output: torch.Tensor, value: torch.Tensor, unit: float, scaled: bool) -> bool:
    if output.numel() != value.numel() or output.dtype != value.dtype:
        return False
    output, value = output.reshape(-1), value.reshape(-1)
    if scaled and value.any():
        at = value.abs().argmax()
        value = value * (output[at] / value[at])
    return torch.allclose(output, value, rtol=8 * unit, atol=0, equal_nan=True)


def has_few_levels(outputs: Outputs) -> bool:
    """For outputs at a point where no two inputs are equal."""
    sizes = torch.cat([output.abs().reshape(-1) for output in outputs.values()])
    sizes = sizes[sizes > 0]
    return 2 * len(sizes.unique()) <= len(sizes)


def is_straight_through(gradient: torch.Tensor, incoming: Outputs, *, masked: bool = False) -> bool:
    alike = (one for one in incoming.values() if one.shape == gradient.shape)
    return any(bool(((one == gradient) | ((gradient == 0) & masked)).all()) for one in alike)


def of_the_slopes(
    nearby: Outputs, slopes: torch.Tensor, gradient: torch.Tensor, incoming: Outputs, *, has_pattern: bool
) -> str | None:
    """For a forward whose ops are not known, so that only values can tell."""
    if not slopes.any():
        return SURROGATE
    if has_pattern:
        return None
    if has_few_levels(nearby):
        return QUANTIZES
    return STRAIGHT_THROUGH if is_straight_through(gradient, incoming, masked=True) else None
