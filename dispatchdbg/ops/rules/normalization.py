"""Batch norm under its many names, its synchronized pieces, layer norm and RMS norm."""

import math

import torch

from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.precision import roundings, roundoff
from dispatchdbg.ops.reference import named
from dispatchdbg.ops.registry import provides
from dispatchdbg.ops.tolerance import MOST_DRIFT

aten = torch.ops.aten
_BATCH_NORMS = """native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training cudnn_batch_norm
    miopen_batch_norm _batch_norm_with_update _batch_norm_no_update"""
_LONG_ROW = 64  # in a shorter one, an element also moves its own mean and variance, which takes much of its error back


def _others(tensor: torch.Tensor) -> list[int]:
    return [dim for dim in range(tensor.dim()) if dim != 1]


def _by_channel(vector: torch.Tensor | None, like: torch.Tensor, default: float = 0.0) -> torch.Tensor | float:
    return default if vector is None or not vector.numel() else vector.reshape(-1, *[1] * (like.dim() - 2))


def _momentum(call: Call) -> float:
    return float(call.get("momentum", call.get("exponential_average_factor")))


def _updated(call: Call, mean: torch.Tensor, unbiased: torch.Tensor) -> Outputs:
    share, news = _momentum(call), {"running_mean": mean, "running_var": unbiased}
    return {name: (1 - share) * call[name] + share * new for name, new in news.items() if call.get(name) is not None}


def _is_training(call: Call) -> bool:
    return bool(call.get("training", call.op.base == "_batch_norm_with_update"))


def _statistics(call: Call) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The mean, the variance and the inverse deviation that a batch norm uses."""
    x, training = call["input"], _is_training(call)
    variance, mean = (
        torch.var_mean(x, _others(x), correction=0) if training else (call["running_var"], call["running_mean"])
    )
    inverse = (variance + call.get("eps", call.get("epsilon"))).rsqrt()
    return mean, variance, inverse.masked_fill(inverse.isinf(), 0) if training else inverse


@provides("reference", _BATCH_NORMS)
def _batch_norm(call: Call) -> Outputs:
    """Out of training the saved statistics are whatever the back end likes."""
    x, (mean, variance, inverse) = call["input"], _statistics(call)
    factor = _by_channel(inverse, x) * _by_channel(call["weight"], x, 1)
    result = (x - _by_channel(mean, x)).mul_(factor).add_(_by_channel(call["bias"], x))
    if not _is_training(call):
        return named(call, result)
    count = x.numel() / max(x.shape[1], 1)
    return named(call, result, mean, inverse) | _updated(
        call, mean, variance * count / torch.tensor(count - 1, device="cpu")
    )


@provides("norms", _BATCH_NORMS)
def _batch_terms(call: Call) -> Outputs:
    """The result is `(x - mean) * invstd * weight + bias`."""
    x, training = call["input"], _is_training(call)
    if not x.numel() or (training and x.numel() < _LONG_ROW * x.shape[1]):
        return {}
    mean, variance, inverse = _statistics(call)
    of_mean = ((variance + mean.square()) * x.shape[1] / x.numel()).sqrt() if training else mean
    factor = inverse * call.get("weight", 1)
    of_shift = (of_mean * factor).hypot(call.get("bias", x.new_zeros(())))
    of_result = (x * _by_channel(factor, x)).hypot_(torch.as_tensor(_by_channel(of_shift, x)))
    if not training:
        return named(call, of_result)
    terms, running, share = named(call, of_result, of_mean), call.get("running_mean"), _momentum(call)
    return terms if running is None else terms | {"running_mean": (share * of_mean).hypot((1 - share) * running)}


@provides("slow_scale", _BATCH_NORMS)
def _constant_channels(call: Call) -> Outputs:
    """The running total of a channel's equal values drifts, and its variance is then the square of the mean's error."""
    x, unit = call["input"], roundoff(torch.float32)
    if not (_is_training(call) and x.numel()) or (call.part and call.part.claims):  # a range lacks the statistics
        return {}
    mean, variance, inverse = _statistics(call)
    spurious = (mean * min(x.numel() / x.shape[1] * unit / 2, MOST_DRIFT)).square()
    spurious = spurious.where(variance <= 4 * spurious, 0)
    errors = named(call, None, None, inverse - (inverse**-2 + spurious).rsqrt())
    errors["running_var"] = _momentum(call) * spurious
    return {name: error / (roundings(unit) * unit) for name, error in errors.items()}


@provides("reference", "cudnn_batch_norm_backward miopen_batch_norm_backward batch_norm_backward")
def _batch_norm_backward(call: Call) -> Outputs:
    statistics = (call[name] for name in ("weight", "running_mean", "running_var", "save_mean", "save_var"))
    gradient, eps = call.get("grad_output", call.get("grad_out")), call.get("epsilon", call.get("eps"))
    return named(
        call,
        *aten.native_batch_norm_backward(
            gradient, call["input"], *statistics, call.get("update", True), eps, [True] * 3
        ),
    )


@provides("blocks", "native_batch_norm_backward batch_norm_backward batch_norm_backward_reduce")
def _partial_sums(call: Call) -> list[list[int]]:
    """CUDA's threads pass their totals on in the input's dtype. Each has some samples, rows, columns or positions."""
    shape = call.first.shape
    if len(shape) < 3:  # another kernel, which keeps float32
        return []
    kept = dict.fromkeys([*((dim,) for dim in _others(call.first)), tuple(range(2, len(shape)))])
    blocks = ([size if dim in dims else 1 for dim, size in enumerate(shape)] for dims in kept)
    return [block for block in blocks if math.prod(block) > 1]


@provides("rounds_once", "native_batch_norm_backward")
def _is_vectorized(call: Call, device_type: str) -> bool:
    """The CPU's kernel for two tensors of one dense layout keeps float32. Its other one rounds a channel's sum."""
    tensors, mean = (call["input"], call["grad_out"]), call["save_mean"]
    if device_type != "cpu" or not call["train"] or mean is None or mean.dtype != torch.float32:
        return False
    # Where a size is 1, both layouts may hold, and torch chooses by the strides.
    is_dense = tensors[0].is_contiguous() or (tensors[0].dim() > 3 and tensors[0].movedim(1, -1).is_contiguous())
    return bool(is_dense and tensors[0].stride() == tensors[1].stride())


@provides("norms", "native_batch_norm_backward cudnn_batch_norm_backward")
def _gradient_terms(call: Call) -> Outputs:
    """The input's gradient is `weight * invstd * (g - mean(g) - normal * mean(g * normal))`."""
    x, gradient = call["input"], call.get("grad_out", call.get("grad_output"))
    if not call.get("train", True) or not x.numel():
        return {}
    inverse, others = call.get("save_invstd", call.get("save_var")), _others(x)
    centred, count = x - _by_channel(call["save_mean"], x), x.numel() // x.shape[1]
    products = gradient * centred
    total = products.sum(others)
    of_weight, of_bias = (torch.linalg.vector_norm(terms, dim=others) for terms in (products, gradient))
    slope = _by_channel(total.hypot(of_weight) * inverse.square() / count, x)
    of_input = centred.mul_(slope).hypot_(torch.as_tensor(_by_channel(of_bias / count, x))).hypot_(gradient)
    factor = abs(_by_channel(inverse, x) * _by_channel(call["weight"], x, 1))
    return named(call, of_input.mul_(factor), of_weight * inverse.abs(), of_bias)


@provides("reference", "batch_norm_stats")
def _stats(call: Call) -> Outputs:
    variance, mean = torch.var_mean(call["input"], _others(call["input"]), correction=0)
    return named(call, mean, (variance + call["eps"]).rsqrt())


@provides("reference", "batch_norm_elemt")
def _apply(call: Call) -> Outputs:
    x = call["input"]
    normal = (x - _by_channel(call["mean"], x)) * _by_channel(call["invstd"], x)
    return named(call, normal * _by_channel(call["weight"], x, 1) + _by_channel(call["bias"], x))


@provides("reference", "batch_norm_gather_stats batch_norm_gather_stats_with_counts")
def _gather(call: Call) -> Outputs:
    means = call["mean"]
    counts = (
        torch.as_tensor(call.get("counts", call.get("count")), device="cpu").double().reshape(-1, 1).expand(means.shape)
    )
    total = counts.sum(0)
    mean = (means * counts).sum(0) / total
    variance = ((call["invstd"] ** -2 - call["eps"] + (means - mean) ** 2) * counts).sum(0) / total
    return named(call, mean, (variance + call["eps"]).rsqrt()) | _updated(call, mean, variance * total / (total - 1))


@provides("reference", "batch_norm_backward_reduce")
def _reduce(call: Call) -> Outputs:
    x, gradient = call["input"], call["grad_out"]
    plain, centred = gradient.sum(_others(x)), (gradient * (x - _by_channel(call["mean"], x))).sum(_others(x))
    wanted = (call["input_g"], call["input_g"], call["weight_g"], call["bias_g"])
    return named(
        call,
        *(
            one if want else None
            for one, want in zip((plain, centred, centred * call["invstd"], plain), wanted, strict=True)
        ),
    )


@provides("reference", "batch_norm_backward_elemt")
def _apply_backward(call: Call) -> Outputs:
    x, total = call["input"], call["count"].sum()
    mean, inverse, plain, centred = (_by_channel(call[name], x) for name in ("mean", "invstd", "sum_dy", "sum_dy_xmu"))
    inner = call["grad_out"] - plain / total - (x - mean) * inverse * inverse * centred / total
    return named(call, inner * inverse * _by_channel(call["weight"], x, 1))


@provides("wide_scale", "native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward")
def _lone_element(call: Call) -> Outputs:
    """A kernel may scale a value and the mean before it subtracts. Where they are one number, no nudge parts them."""
    by_row = call.get("normalized_shape")
    if (math.prod(by_row) if by_row else call["HxW"] * call["C"] / call["group"]) != 1 or not call.first.numel():
        return {}
    values, weight, inverse = call.first.reshape(-1, 1 if by_row else call["C"]), call.get("weight"), call.get("rstd")
    if inverse is None and call.get("eps", 0) <= 0:
        return {}
    terms = values * (call["eps"] ** -0.5 if inverse is None else inverse.reshape(values.shape))
    return named(call, (terms if weight is None else terms * weight.flatten()).abs().reshape(call.first.shape))


def _norm_by_row(terms: torch.Tensor, dims: list[int]) -> torch.Tensor:
    """The 2-norm of the terms of each row's mean."""
    norm: torch.Tensor = torch.linalg.vector_norm(terms, dim=dims, keepdim=True)
    return norm / math.prod(terms.shape[dim] for dim in dims)


@provides("norms", "native_layer_norm")
def _layer_terms(call: Call) -> Outputs:
    """The result is `(x - mean(x)) * rstd * weight + bias`."""
    x, dims = call["input"], _normalized(call)
    if not x.numel() or x.shape[dims[0] :].numel() < _LONG_ROW:
        return {}
    of_mean, inverse = _norm_by_row(x, dims), (x.var(dims, correction=0, keepdim=True) + call["eps"]).rsqrt()
    of_result = x.hypot(of_mean).mul_(inverse).mul_(call.get("weight", 1))
    return named(call, of_result.hypot_(call.get("bias", x.new_zeros(()))), of_mean)


@provides("norms", "native_layer_norm_backward")
def _layer_gradient_terms(call: Call) -> Outputs:
    """As for batch norm, but along each row, where the weight differs from term to term."""
    x, gradient, dims = call["input"], call["grad_out"], _normalized(call)
    if not x.numel() or (count := x.shape[dims[0] :].numel()) < _LONG_ROW:
        return {}
    mean, inverse = (call[name].reshape(*x.shape[: dims[0]], *[1] * len(dims)) for name in ("mean", "rstd"))
    normal, (for_input, for_weight, for_bias) = (x - mean).mul_(inverse), call["output_mask"]

    def by_column(terms: torch.Tensor) -> torch.Tensor:
        return torch.linalg.vector_norm(terms.reshape(-1, *x.shape[dims[0] :]), dim=0)  # type: ignore[no-any-return]

    sums = [by_column(gradient * normal) if for_weight else None, by_column(gradient) if for_bias else None]
    if not for_input:
        return named(call, None, *sums)
    scaled = gradient * call.get("weight", 1)
    products = scaled * normal
    slope = _norm_by_row(products, dims).hypot(products.sum(dims, keepdim=True) / count)
    return named(call, normal.mul_(slope).hypot_(_norm_by_row(scaled, dims)).hypot_(scaled).mul_(inverse.abs()), *sums)


def default_eps(call: Call) -> float:
    """Of RMS norm."""
    return torch.finfo(torch.float64 if call["input"].dtype == torch.float64 else torch.float32).eps


@provides("prepare", "_fused_rms_norm")
def _pin_eps(call: Call) -> Call:
    return call.with_arguments(eps=call.get("eps", default_eps(call)))


def _normalized(call: Call) -> list[int]:
    return list(range(-len(call["normalized_shape"]), 0))


@provides("reference", "_fused_rms_norm")
def _rms_norm(call: Call) -> Outputs:
    inverse = (call["input"].square().mean(_normalized(call), keepdim=True) + call["eps"]).rsqrt()
    return named(call, call["input"] * inverse * call.get("weight", 1), inverse)


@provides("reference", "_fused_rms_norm_backward")
def _rms_norm_backward(call: Call) -> Outputs:
    x, dims = call["input"], _normalized(call)
    inverse = call["rstd"].reshape(*x.shape[: dims[0]], *[1] * len(dims))
    normal, scaled = x * inverse, call["grad_out"] * call.get("weight", 1)
    by_weight = (call["grad_out"] * normal).reshape(-1, *x.shape[dims[0] :]).sum(0)
    return named(call, (scaled - normal * (scaled * normal).mean(dims, keepdim=True)) * inverse, by_weight)
