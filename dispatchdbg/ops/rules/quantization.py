"""Fake quantization, as in quantization-aware training. Each stage is judged on what the stage before it gave."""

import torch

from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.precision import roundings, roundoff
from dispatchdbg.ops.registry import Claim, Claims, provides

_TIE = roundings(roundoff(torch.float32)) * roundoff(torch.float32)  # kernels multiply by the reciprocal, in float32
_LEAST_SCALE = 6.1e-5  # only the CPU's kernel raises a smaller one to this
_SCALE_OF_ZEROS = 0.1


def _nearest(value: torch.Tensor, size: torch.Tensor) -> list[torch.Tensor]:
    """The integers that a value may round to, if it is a sum of terms of that size."""
    return [(value + side * _TIE * size.nan_to_num(0.0, 0.0)).round() for side in (-1, 1)]


def _either(actual: torch.Tensor, one: torch.Tensor, other: torch.Tensor) -> Claim:
    return Claim(actual, torch.where((actual - other).abs() < (actual - one).abs(), other, one))


def _quantized(call: Call, outputs: Outputs, scale: torch.Tensor, zero_point: torch.Tensor, axis: int) -> Claims:
    values, (result, mask) = call.first, call.result_names()
    if not call.get("fake_quant_on", call.get("fake_quant_enabled", True)):
        return {result: Claim(outputs[result], values), mask: Claim(outputs[mask], torch.ones_like(outputs[mask]))}
    along = [-1 if dim == axis else 1 for dim in range(values.dim())]
    scale, zero_point = (one.to(values).reshape(along) for one in (scale, zero_point))
    levels = _nearest(values / scale + zero_point, (values / scale).abs() + zero_point.abs())
    kept = [level.clamp(call["quant_min"], call["quant_max"]) for level in levels]
    below, above = (level == clamped for level, clamped in zip(levels, kept, strict=True))
    claim = _either(outputs[result], *((level - zero_point) * scale for level in kept))
    # Kernels convert the level to an integer, which is undefined for these.
    undefined = ~(levels[0].abs() < 2**31)
    return {
        result: claim._replace(expected=torch.where(undefined, claim.actual, claim.expected)),
        mask: Claim(outputs[mask], torch.where((below == above) & ~undefined, below, outputs[mask])),
    }


@provides(
    "claims",
    """fake_quantize_per_tensor_affine_cachemask _fake_quantize_per_tensor_affine_cachemask_tensor_qparams
    fake_quantize_per_channel_affine_cachemask""",
)
def _with_given_grid(call: Call, outputs: Outputs) -> Claims:
    scale, zero_point = (torch.as_tensor(call[name], dtype=torch.float64) for name in ("scale", "zero_point"))
    return _quantized(call, outputs, scale, zero_point, call.get("axis", 0))


def _observed_range(call: Call, outputs: Outputs) -> Claims:
    rows = call.first.movedim(call["ch_axis"], 0) if call["per_row_fake_quant"] else call.first[None]
    claims = {}
    for name, seen in zip(("running_min", "running_max"), rows.reshape(len(rows), -1).aminmax(dim=1), strict=True):
        seen, before = seen.reshape(outputs[name].shape), call[name]
        if before.numel() != seen.numel():  # the first call sizes a per-channel observer
            before = torch.full_like(seen, torch.inf if name == "running_min" else -torch.inf)
        moved = torch.where(before.isinf(), seen, before + call["averaging_const"] * (seen - before))
        claims[name] = Claim(outputs[name], moved if call["observer_on"] else before, before.abs())
    return claims


def _grid(call: Call, outputs: Outputs) -> Claims:
    """The scale and the zero point that cover the running range, and zero."""
    least, most = call["quant_min"], call["quant_max"]
    scale, zero_point = outputs["scale"], outputs["zero_point"].double()
    low, high = outputs["running_min"].clamp_max(0).view_as(scale), outputs["running_max"].clamp_min(0).view_as(scale)
    half = (most - least) // 2
    is_centred = (low < 0) & (high > 0) & call["symmetric_quant"]
    widest = torch.maximum(-low / (half + 1), high / half) * (2 * half + 1)
    step = torch.where(is_centred, widest, high - low) / (most - least)
    is_empty = (1 / step.float()).isinf()  # then any zero point will do
    step = torch.where(is_empty, _SCALE_OF_ZEROS, step)
    zero = torch.where(is_centred, (least + most) / 2, least - low / step).clamp(least, most)
    point = _either(zero_point, *_nearest(zero, torch.full_like(zero, abs(least) + abs(most)))).expected
    is_defined = step.isfinite()
    return {
        "scale": _either(scale, *(torch.where(is_defined, one, scale) for one in (step, step.clamp_min(_LEAST_SCALE)))),
        "zero_point": Claim(outputs["zero_point"], torch.where(is_defined & ~is_empty, point, zero_point).int()),
    }


@provides("claims", "_fused_moving_avg_obs_fq_helper")
def _with_observed_grid(call: Call, outputs: Outputs) -> Claims:
    claims = _observed_range(call, outputs) | _quantized(call, outputs, outputs["scale"], outputs["zero_point"], 0)
    if call["fake_quant_on"]:
        return claims | _grid(call, outputs)
    untouched = (name for name in ("scale", "zero_point") if call[name].shape == outputs[name].shape)
    return claims | {name: Claim(outputs[name], call[name]) for name in untouched}
