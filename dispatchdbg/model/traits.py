"""What is known of operators by name, for the code that must work without torch too.

Each table lists whole names, without namespace or overload. An in-place form shares the entry of the plain one.
"""

from functools import lru_cache


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


COLLECTIVE_NAMESPACES = _names("c10d _c10d_functional _c10d_functional_autograd c10d_functional symm_mem _dtensor")
_EXCHANGES = ("cuda.nccl_", "cuda.broadcast")  # collectives among the GPUs of one process, as in DataParallel
TOUCHES_FILES = _names("from_file save _print warn")
MEDIA_NAMESPACES = _names("image video_reader torchcodec_ns torio")  # they read, write, encode and decode files
PACKED_NAMESPACES = _names("quantized _quantized onednn mkldnn mkl sparse prepacked")  # torch's, with opaque weights

_MATRIX_PRODUCTS = _names(
    """mm bmm addmm baddbmm addbmm mv addmv dot vdot _addmm_activation _foreach_mm _int_mm _grouped_mm _scaled_mm
    _scaled_mm_v2 _scaled_grouped_mm _sparse_addmm _sparse_sparse_matmul sparse_sampled_addmm linear _trilinear
    _euclidean_dist _cdist_forward affine_grid_generator cudnn_affine_grid_generator
    cudnn_affine_grid_generator_backward _native_multi_head_attention _transformer_encoder_layer_fwd conv_tbc
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward _flash_attention_forward
    _flash_attention_backward _efficient_attention_forward _efficient_attention_backward"""
)
LINEAR_ALGEBRA = _names(
    """linalg_inv_ex _linalg_solve_ex linalg_cholesky_ex cholesky cholesky_solve cholesky_inverse linalg_lu
    linalg_solve_triangular triangular_solve linalg_lu_solve linalg_lu_factor_ex linalg_ldl_factor_ex linalg_ldl_solve
    linalg_pinv linalg_matrix_exp linalg_matrix_sqrth linalg_polar linalg_householder_product ormqr geqrf linalg_qr
    linalg_lstsq _linalg_eigh _linalg_svd linalg_eig linalg_eigvals _linalg_eigvals _linalg_det _linalg_slogdet"""
)
_CONVOLUTIONS = _names(
    """convolution _convolution convolution_backward cudnn_convolution cudnn_convolution_transpose
    cudnn_convolution_relu cudnn_convolution_add_relu _conv_depthwise2d conv_depthwise3d mkldnn_convolution
    _nnpack_spatial_convolution _slow_conv2d_forward _slow_conv2d_backward slow_conv3d_forward slow_conv_dilated2d
    slow_conv_dilated3d slow_conv_transpose2d slow_conv_transpose3d"""
)
_RECURRENT = _names("_cudnn_rnn _cudnn_rnn_backward mkldnn_rnn_layer mkldnn_rnn_layer_backward")
# The fp32_precision settings that let an op round its float32 operands. Each family falls back on matrix products.
_PRECISION_SETTINGS = {
    **dict.fromkeys(_MATRIX_PRODUCTS | LINEAR_ALGEBRA, ("matmul",)),
    **dict.fromkeys(_CONVOLUTIONS, ("conv", "matmul")),
    **dict.fromkeys(_RECURRENT, ("rnn", "matmul")),
}
# Ops whose kernel comes from oneDNN, cuDNN or a BLAS, so that settings choose among several.
USES_LIBRARIES = _names(
    """gelu gelu_backward _ctc_loss _ctc_loss_backward _cudnn_ctc_loss cudnn_batch_norm cudnn_batch_norm_backward
    _batch_norm_with_update _batch_norm_no_update batch_norm_backward cudnn_grid_sampler cudnn_grid_sampler_backward"""
).union(_PRECISION_SETTINGS)
# On a GPU, their libraries choose an algorithm by timing it, or by the memory that happens to be free.
CHOOSES_ALGORITHM = _CONVOLUTIONS | _RECURRENT | LINEAR_ALGEBRA
CALLS_ATTENTION = _names("_native_multi_head_attention _transformer_encoder_layer_fwd")  # and picks its back end
# Autocast passes these by, and then applies to the ops that their kernels call.
AUTOCAST_INSIDE = CALLS_ATTENTION | _names(
    "affine_grid_generator _trilinear _euclidean_dist linalg_pinv linalg_matrix_exp linalg_householder_product"
)
FOURIER_TRANSFORMS = _names("_fft_r2c _fft_c2c _fft_c2r")
# Their results are running totals, which can stall in a narrow type and cancel late.
LONG_SUMS = (
    _CONVOLUTIONS
    | _names(
        """sum nansum mean cumsum logcumsumexp logsumexp var_mean std_mean mm bmm addmm baddbmm addbmm mv addmv dot vdot
        _foreach_mm _grouped_mm _scaled_mm _scaled_grouped_mm sparse_sampled_addmm _sparse_addmm _sparse_sparse_matmul
        _sparse_sum avg_pool2d avg_pool3d avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d
        _adaptive_avg_pool3d _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward index_add scatter_add
        index_put _index_put_impl _unsafe_index_put _unsafe_masked_index_put_accumulate embedding_dense_backward
        _embedding_bag _embedding_bag_forward_only _embedding_bag_backward _embedding_bag_dense_backward
        _embedding_bag_per_sample_weights_backward norm renorm linalg_vector_norm linalg__powsum _foreach_norm
        _foreach_powsum native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward
        _fused_rms_norm _fused_rms_norm_backward _weight_norm_interface _weight_norm_interface_backward
        native_batch_norm native_batch_norm_backward _native_batch_norm_legit _native_batch_norm_legit_no_training
        _batch_norm_with_update _batch_norm_no_update batch_norm_backward cudnn_batch_norm cudnn_batch_norm_backward
        miopen_batch_norm miopen_batch_norm_backward batch_norm_stats batch_norm_update_stats
        batch_norm_backward_reduce"""
    )
)  # fmt: skip

Outputs = tuple[int | str, ...]  # results by position, and mutated arguments by name


def _by_op(table: dict[str, Outputs]) -> dict[str, Outputs]:
    return {name: outputs for names, outputs in table.items() for name in names.split()}


ATTENTION = """_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu _flash_attention_forward
    _scaled_dot_product_efficient_attention _efficient_attention_forward _scaled_dot_product_cudnn_attention"""
ATTENTION_BACKWARD = """_scaled_dot_product_flash_attention_backward _flash_attention_backward
    _scaled_dot_product_flash_attention_for_cpu_backward _scaled_dot_product_efficient_attention_backward
    _efficient_attention_backward _scaled_dot_product_cudnn_attention_backward"""
_ANY_ATTENTION = f"{ATTENTION} _cudnn_attention_forward _scaled_dot_product_fused_attention_overrideable"
# Scratch: workspace, padding or a back end's own bookkeeping, whose contents are unspecified.
_SCRATCH = _by_op(
    {
        _ANY_ATTENTION: (2, 3, 6, 7, 8),
        "_embedding_bag _embedding_bag_forward_only": (1, 2, 3),
        "log_sigmoid_forward _ctc_loss": (1,),
        "_linalg_solve_ex _linalg_det": (1, 2),
        "_linalg_slogdet": (2, 3),
        "cudnn_batch_norm _batch_norm_with_update _batch_norm_no_update mkldnn_rnn_layer": (3,),
        "_cudnn_rnn miopen_rnn": (3, 4, "dropout_state"),
        "_cudnn_rnn_backward": ("reserve",),
        "_cudnn_init_dropout_state": (0,),
        "rrelu_with_noise": ("noise",),
    }
)
SCRATCH_ARGUMENTS = {name for outputs in _SCRATCH.values() for name in outputs if isinstance(name, str)}
# Results that are defined, at least in part, but that only the op's own backward reads. They may hold -inf or padding.
_SAVED_FOR_BACKWARD = _by_op(
    {
        _ANY_ATTENTION: (1, 4, 5),
        "_cudnn_ctc_loss miopen_ctc_loss nll_loss2d_forward _thnn_fused_gru_cell": (1,),
        "_thnn_fused_lstm_cell": (2,),
    }
)
# These keep their trailing underscore, since the functional `copy` returns a tensor on the device of `self`.
TRANSFERS = _names("_to_copy copy_ _foreach_copy_ _copy_from _copy_from_and_resize")  # they can change the device
_COPIES = _names("clone _pin_memory lift_fresh_copy") | {name.removesuffix("_") for name in TRANSFERS}


@lru_cache(4096)
def base_name(op: str) -> str:
    """`add` for `aten.add_.Tensor`. Outside aten it keeps its namespace, so that it is in no table by chance."""
    namespace, _, rest = op.partition(".")
    name = rest.partition(".")[0]
    if namespace != "aten":
        return f"{namespace}.{name}"
    return name if name.endswith("__") else name.removesuffix("_")


def is_in_place(op: str) -> bool:
    """By its name. `__irshift__` is, and `__rshift__` is not."""
    name = op.partition(".")[2].partition(".")[0]
    return name.startswith("__i") if name.startswith("__") else name.endswith("_")


def scratch(op: str) -> Outputs:
    """Outputs that no check may look at."""
    return _SCRATCH.get(base_name(op), ())


def internal_outputs(op: str) -> Outputs:
    """Outputs that the program never sees: scratch, and what is saved for backward."""
    return scratch(op) + _SAVED_FOR_BACKWARD.get(base_name(op), ())


def is_copy(op: str) -> bool:
    """Whether it returns the values of one input, perhaps in another dtype, layout or device."""
    return base_name(op) in _COPIES


def is_collective(op: str) -> bool:
    return op.partition(".")[0] in COLLECTIVE_NAMESPACES or op.startswith(_EXCHANGES)


def precision_settings(op: str) -> tuple[str, ...]:
    """The names, in an event's `flags`, of the settings that can make this op's float32 arithmetic coarser."""
    return settings_named(_PRECISION_SETTINGS.get(base_name(op), ()))


def settings_named(families: tuple[str, ...] = ("matmul", "conv", "rnn")) -> tuple[str, ...]:
    return tuple(f"{backend}{family}_precision" for backend in ("", "mkldnn_") for family in families)
