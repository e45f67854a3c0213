"""Known defects of torch's kernels, so that a finding can name one. docs/wrong-result.md has a repro of each."""

from collections.abc import Collection
from typing import NamedTuple

import torch

from dispatchdbg.ops.arguments import dtype_name
from dispatchdbg.ops.operator import Operator

_BFLOAT16, _FLOAT16, _FLOAT32 = (torch.bfloat16,), (torch.float16,), (torch.float32,)
_HALVES = _BFLOAT16 + _FLOAT16
_IN_FLOAT32 = "call .float() on this op's inputs, outside autocast"
_SEEN_IN = {"cpu": "2.13", "cuda": "2.11"}


class Defect(NamedTuple):
    ops: str
    devices: str
    dtypes: tuple[torch.dtype, ...]
    what: str
    workaround: str = _IN_FLOAT32


_DEFECTS = [
    Defect("_fused_sgd", "cpu", _HALVES, "it leaves most of each parameter unchanged", "pass fused=False to SGD"),
    Defect("linalg_matrix_exp", "cpu", _HALVES, "it gives NaN or garbage in half precision"),
    Defect("_adaptive_avg_pool3d", "cpu", _HALVES, "it sums in half precision"),
    Defect("native_layer_norm_backward", "cpu", _HALVES, "it sums the gradients of weight and bias in half precision"),
    Defect("embedding_dense_backward", "cpu", _HALVES, "it sums in half precision", "keep the table in float32"),
    Defect("grid_sampler_2d_backward", "cpu cuda", _HALVES, "it sums in half precision"),
    Defect("soft_margin_loss soft_margin_loss_backward", "cpu", _FLOAT16, "it overflows float16 inside"),
    Defect("nll_loss_forward nll_loss2d_forward", "cpu", _FLOAT16, "it overflows float16 before it takes the mean"),
    Defect("_euclidean_dist _cdist_forward", "cpu cuda", _FLOAT16, "it overflows float16 in its squares"),
    Defect("_segment_reduce_backward", "cpu", _FLOAT16, "the gradient of a product overflows float16 inside"),
    Defect("logit", "cpu", _HALVES, "it rounds 1 - eps to 1"),
    Defect("erf", "cpu", _BFLOAT16, "it loses tiny values"),
    Defect("i0 special_i1", "cpu", _FLOAT32 + _BFLOAT16, "it overflows inside", "use torch.special.i0e or i1e"),
    Defect("fmod", "cpu", _FLOAT32, "it gives NaN for a huge quotient", "call .double() on this op's inputs"),
    Defect("cumsum logcumsumexp", "cuda", _HALVES, "along an outer dimension, it sums in half precision"),
    Defect("_dirichlet_grad", "cuda", _FLOAT32, "it cancels at high concentrations", "sample in float64"),
    Defect("native_batch_norm_backward", "cuda", _FLOAT16, "it rounds each product to float16, and loses small ones"),
]


def known(op: Operator, device_type: str, dtypes: Collection[torch.dtype]) -> tuple[str, str] | None:
    """A note and a workaround, if this op has a defect on this device in one of these dtypes."""
    for defect in _DEFECTS if not op.is_replaced else ():
        narrow = next((dtype for dtype in defect.dtypes if dtype in dtypes), None)
        if narrow and op.family in defect.ops.split() and device_type in defect.devices.split():
            where = f"on {device_type} in {dtype_name(narrow)}"
            note = f"this op has a known defect {where}, seen in torch {_SEEN_IN[device_type]}: {defect.what}"
            return note, defect.workaround
    return None
