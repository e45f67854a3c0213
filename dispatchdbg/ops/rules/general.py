"""Ops for which the general rule, the CPU's kernel in float64, was seen to hold on healthy kernels.

An op that is named in no file of this package is not blamed on that rule alone. It may be random, have several right
answers, or work in fewer bits inside. `tests/unit/unclassified_ops.txt` lists such ops.
"""

from dispatchdbg.ops.registry import declare

_ALSO_ON_LISTS = """abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1
    floor frac lerp lgamma log log10 log1p log2 maximum minimum mul neg pow reciprocal round rsqrt sigmoid sign sin sinh
    sqrt sub tan tanh trunc"""
declare(_ALSO_ON_LISTS)
declare(" ".join(f"_foreach_{name}" for name in f"{_ALSO_ON_LISTS} copy zero clone".split()), elementwise=True)
declare("_foreach_norm _foreach_powsum _foreach_max")

declare(
    """_conj_physical conj_physical acosh angle asinh atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor __lshift__ __rshift__ __ilshift__ __irshift__ clamp copysign deg2rad rad2deg digamma
    erfinv exp2 fmax fmin gcd lcm hypot i0 igamma igammac ldexp logaddexp logaddexp2 logit_backward mvlgamma polygamma
    rsub sgn sigmoid_backward sinc tanh_backward xlogy special_airy_ai special_bessel_j0 special_bessel_j1
    special_bessel_y0 special_bessel_y1 special_chebyshev_polynomial_t special_chebyshev_polynomial_u
    special_chebyshev_polynomial_v special_chebyshev_polynomial_w special_entr special_erfcx
    special_hermite_polynomial_h special_hermite_polynomial_he special_i0e special_i1 special_i1e
    special_laguerre_polynomial_l special_legendre_polynomial_p special_log_ndtr special_modified_bessel_i0
    special_modified_bessel_i1 special_modified_bessel_k0 special_modified_bessel_k1 special_ndtri
    special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1 special_shifted_chebyshev_polynomial_t
    special_shifted_chebyshev_polynomial_u special_shifted_chebyshev_polynomial_v
    special_shifted_chebyshev_polynomial_w special_spherical_bessel_j0 special_xlog1py special_zeta"""
)
declare(
    """binary_cross_entropy_backward huber_loss huber_loss_backward mse_loss mse_loss_backward multi_margin_loss
    multi_margin_loss_backward multilabel_margin_loss_backward multilabel_margin_loss_forward smooth_l1_loss
    smooth_l1_loss_backward soft_margin_loss soft_margin_loss_backward _prelu_kernel _prelu_kernel_backward
    rrelu_with_noise_backward _weight_norm_interface _weight_norm_interface_backward affine_grid_generator _trilinear
    _native_multi_head_attention _transformer_encoder_layer_fwd _masked_softmax _masked_softmax_backward
    _embedding_bag_per_sample_weights_backward embedding_renorm _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d _upsample_nearest_exact1d_backward _upsample_nearest_exact2d_backward
    _upsample_nearest_exact3d_backward log_sigmoid_forward rrelu_with_noise cudnn_batch_norm _batch_norm_with_update
    _batch_norm_no_update _linalg_solve_ex _linalg_det"""
)
declare(
    """norm renorm dist trace allclose _pdist_forward linalg_cross linalg_ldl_factor_ex linalg_ldl_solve lu_unpack
    _linalg_check_errors _assert_async _is_all_true _is_any_true _histogramdd_bin_edges _histogramdd_from_bin_tensors
    segment_reduce _segment_reduce_backward _unsafe_masked_index _unsafe_masked_index_put_accumulate
    unfold_backward repeat_interleave nonzero_static tril_indices triu_indices
    _pack_padded_sequence fft_fftfreq fft_rfftfreq _to_sparse _to_dense _sparse_mm_reduce_impl
    _sparse_mm_reduce_impl_backward sparse_sampled_addmm _sparse_addmm _sparse_sparse_matmul _sparse_sum _coalesce"""
)
