"""Sums whose terms cancel, and sums that are added up in no fixed order."""

import numpy as np
import torch

from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.operator import leaves
from dispatchdbg.ops.precision import is_inexact, roundings, roundoff
from dispatchdbg.ops.registry import declare, provides
from dispatchdbg.ops.rules.axes import reduced
from dispatchdbg.ops.sensitivity import REACH

_KNOWN = ("cpu", "cuda")  # their reductions add in a fixed order, and keep float32 totals of half types

declare("linspace arange range", normwise=True)
declare("_log_softmax logsumexp logcumsumexp", scale=lambda call: 1.0)  # the log of a sum that is near 1
declare("_embedding_bag _embedding_bag_forward_only", gathers=("indices",))
declare("sum nansum mean", pairwise=True)
# Where terms cancel, as in the gradient of attention's key bias, the result is all rounding and any small value passes.
declare(
    "sum mean",
    rerun=lambda call: call.result_names() if call.first.is_floating_point() and call.device.type in _KNOWN else [],
)
declare("_softmax _safe_softmax _log_softmax", summands=lambda call: call.first.double().softmax(call["dim"]))
declare(
    """var std var_mean std_mean native_layer_norm native_layer_norm_backward native_group_norm
    native_group_norm_backward native_batch_norm _native_batch_norm_legit _batch_norm_with_update cudnn_batch_norm
    miopen_batch_norm batch_norm_stats native_batch_norm_backward batch_norm_backward cudnn_batch_norm_backward
    miopen_batch_norm_backward batch_norm_backward_reduce""",
    centres=True,
)
declare("nll_loss2d_forward", unwritten=lambda call: () if call["reduction"] else (1,))  # the sum of the weights
declare(
    """index_add index_put _index_put_impl scatter_add scatter_reduce index_reduce put cumsum bincount histc
    linalg_lstsq convolution_backward embedding_dense_backward _embedding_bag_backward
    _embedding_bag_dense_backward nll_loss2d_forward _ctc_loss_backward grid_sampler_2d_backward
    grid_sampler_3d_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward
    adaptive_max_pool2d_backward adaptive_max_pool3d_backward avg_pool3d_backward
    max_pool3d_with_indices_backward fractional_max_pool2d_backward fractional_max_pool3d_backward
    reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward replication_pad1d_backward
    replication_pad2d_backward replication_pad3d_backward upsample_linear1d_backward
    upsample_bilinear2d_backward upsample_bicubic2d_backward upsample_trilinear3d_backward
    _upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa_backward _upsample_lanczos2d_aa_backward""",
    unrepeatable=True,
)


@provides(
    "longest",
    """embedding_dense_backward put index_put _index_put_impl _unsafe_index_put index_add index_reduce scatter_add
    scatter_reduce bincount _embedding_bag_backward _embedding_bag_dense_backward""",
)
def _busiest_position(call: Call) -> int:
    """From one term, if the indices all differ, to most of them, if they are a padding token's."""
    given = call.get("indices", call.get("index", call.first))
    listed = given if isinstance(given, list | tuple) else [given]
    numbers = [one for one in listed if one is not None and one.dtype not in (torch.bool, torch.uint8)]
    indices = [one for one in torch.broadcast_tensors(*numbers) if one.numel()]
    busiest = min((int(one.unique(return_counts=True)[1].max()) for one in indices), default=1)
    return min(busiest, given.shape[call["dim"]]) if "dim" in call.op.parameters and given.dim() > 1 else busiest


@provides("rounds_once", "sum mean")
def _keeps_float32_totals(call: Call, device_type: str) -> bool:
    """The terms are first cast to the result's dtype. For a lone result, the CPU rounds each thread's total to it."""
    x, out = call.first, call.get("out")
    if x.dtype not in (torch.bfloat16, torch.float16) or x.layout != torch.strided or x.is_nested:
        return False
    dtypes = {call.get("dtype", x.dtype), x.dtype if out is None else out.dtype}
    if device_type not in _KNOWN or not dtypes <= {x.dtype, torch.float32, torch.float64}:
        return False
    summed = {dim % max(x.dim(), 1) for dim in reduced(call)}
    return device_type != "cpu" or any(size > 1 for dim, size in enumerate(x.shape) if dim not in summed)


_LONGEST_RUNNING_MEAN = 512  # a GPU shares longer ones among threads


@provides("wide_scale", "var std var_mean std_mean")
def _running_mean(call: Call) -> Outputs:
    """Welford's method adds equal steps to the mean of a ramp, and each can lose half a rounding the same way."""
    if not call.first.numel():
        return {}
    spread, mean = torch.std_mean(call.first, call.get("dim"), correction=0, keepdim=call["keepdim"])
    drift = mean.abs() * min(call.first.numel() // mean.numel(), _LONGEST_RUNNING_MEAN) / 32
    moved = drift * spread if call.op.base.startswith("var") else drift / 2
    return dict(zip(call.result_names(), (moved, drift / 2), strict=False))


@provides("slow_scale", "cumsum")
def _running_total(call: Call) -> torch.Tensor:
    """A GPU adds along an outer dimension term by term, and a ramp's terms can all round one way. Measure that."""
    terms = torch.atleast_1d(call.first).numpy(force=True)
    narrow, unit = np.complex64 if call.first.is_complex() else np.float32, roundoff(torch.float32)
    with np.errstate(all="ignore"):  # torch's CPU kernel keeps its total in float64, so numpy has to do it
        drift = abs(terms.cumsum(call["dim"], narrow) - terms.cumsum(call["dim"]))
    return torch.from_numpy(drift).to(call.device).reshape(call.first.shape) / (roundings(unit) * unit)


@provides("norms", "addcmul addcdiv lerp _foreach_addcmul _foreach_addcdiv _foreach_lerp")
def _first_terms(call: Call) -> Outputs:
    """The part of a result that comes from `self`. Where an optimizer's update cancels that, the two are as large."""
    weight, results = call.get("weight", call.get("weights", 0.0)), call.result_names()
    if not (isinstance(weight, int | float) and results):
        return {}
    share = abs(1 - weight) / REACH  # an elementwise op's inputs are nudged by exactly one rounding
    return {
        name: tensor.abs().mul_(share) for name, tensor in leaves(results[0], call.first) if is_inexact(tensor.dtype)
    }


@provides("wide_scale", "_log_softmax_backward_data")
def _gradient_terms(call: Call) -> torch.Tensor:
    sizes: torch.Tensor = call["grad_output"].abs()
    return sizes + call["output"].exp() * sizes.sum(call["dim"], keepdim=True)  # type: ignore[no-any-return]


@provides(
    "wide_scale",
    """upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d _upsample_bilinear2d_aa
    _upsample_bicubic2d_aa upsample_linear1d_backward upsample_bilinear2d_backward upsample_bicubic2d_backward
    upsample_trilinear3d_backward _upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa_backward
    _upsample_lanczos2d_aa _upsample_lanczos2d_aa_backward""",
)
def _interpolation_weights(call: Call) -> torch.Tensor | float:
    """A weight is the fraction of a coordinate, and is only as precise as that is."""
    planes: torch.Tensor = call.first.abs().double().nan_to_num_(0.0, 0.0)
    shape = call.part.shapes[next(iter(call.op.parameters))] if call.part else planes.shape
    lengths = [*shape[2:], *call["output_size"], *call.get("input_size", [])[2:]]
    return planes.amax(tuple(range(2, planes.dim())), keepdim=True) * max(lengths) / 4 if planes.numel() else 0.0


@provides("reference", "log_sigmoid_backward")
def _log_sigmoid_backward(call: Call) -> Outputs:
    """The CPU's kernel reads a buffer that other devices leave empty."""
    return {call.result_names()[0]: call["grad_output"] * torch.sigmoid(-call["self"])}
