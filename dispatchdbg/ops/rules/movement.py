"""Ops that move values without arithmetic."""

import torch

from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.precision import is_inexact
from dispatchdbg.ops.reference import direct_claims
from dispatchdbg.ops.registry import Claim, Claims, declare, provides

declare(
    """clone cat stack _chunk_cat index _unsafe_index index_select gather take embedding masked_select where masked_fill
    masked_scatter index_fill fill zero zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full eye
    scalar_tensor flip roll rot90 repeat tril triu diag_embed block_diag constant_pad_nd slice_backward select_backward
    diagonal_backward slice_scatter select_scatter diagonal_scatter pixel_shuffle pixel_unshuffle channel_shuffle im2col
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
    alias_copy diagonal_copy expand_copy narrow_copy permute_copy split_with_sizes_copy squeeze_copy t_copy
    transpose_copy unbind_copy unfold_copy unsqueeze_copy masked_scatter_backward amax amin aminmax count_nonzero
    neg relu _local_scalar_dense _pin_memory _foreach_zero _foreach_copy lift_fresh_copy nonzero""",
    exact=True,
)
declare("as_strided_copy as_strided_scatter _reshape_alias_copy", exact=True, own_dtype=True, own_layout=True)
declare("nan_to_num nextafter view_copy frexp hash_tensor equal isin", own_dtype=True)


@provides("claims", "_to_copy copy", exact=True)
def _copy(call: Call, outputs: Outputs) -> Claims:
    """A float that an integer type cannot hold converts to anything."""
    source = call.get("src", call.first)
    claims = direct_claims(call, outputs)
    for name, (actual, expected, *_) in claims.items():
        if (
            torch.is_tensor(source)
            and is_inexact(source.dtype)
            and not is_inexact(actual.dtype)
            and actual.dtype != torch.bool
        ):
            limits, whole = torch.iinfo(actual.dtype), source.to(torch.complex128).real.trunc()
            fits = (whole >= limits.min) & (whole < limits.max + 1.0)
            claims[name] = Claim(actual, expected, slack=torch.where(fits, 0.0, torch.inf))
    return claims
