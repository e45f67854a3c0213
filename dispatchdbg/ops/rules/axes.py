"""Along which dimensions each family of ops can be checked on slices. Elementwise ops need no entry."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import torch

from dispatchdbg.model.events import Access
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.operator import leaves
from dispatchdbg.ops.registry import Axis, Split, declare, provides
from dispatchdbg.ops.rules import long_norms, long_planes, long_rows, ranges
from dispatchdbg.ops.slices import GLANCE, elementwise_axes, largest_slice

declare(
    """clone copy _to_copy fill zero where masked_fill zeros_like ones_like full_like rand_like randn_like randint_like
    uniform bernoulli exponential random native_dropout native_dropout_backward _masked_scale nan_to_num _pin_memory
    gelu gelu_backward silu silu_backward mish mish_backward elu elu_backward celu leaky_relu leaky_relu_backward
    hardtanh hardtanh_backward hardswish hardswish_backward hardsigmoid hardsigmoid_backward softplus softplus_backward
    threshold threshold_backward softshrink softshrink_backward hardshrink hardshrink_backward log_sigmoid_backward
    floor_divide polar complex lift_fresh_copy normal __irshift__""",
    elementwise=True,
)
# torch tags only some overloads of these as pointwise.
declare(
    """abs add sub rsub mul div remainder eq ne lt le gt ge copysign gcd lcm heaviside xlogy relu isinf isnan
    bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift __lshift__ __rshift__ _conj_physical""",
    elementwise=True,
)


def _shared(call: Call, like: torch.Tensor, dims: Iterable[int], results: Iterable[str] | None = None) -> list[Axis]:
    """Axes at the same place in the results and in every argument of that rank."""
    names = [name for name, tensor in call.tensors() if tensor.dim() == like.dim()]
    names += call.result_names() if results is None else results
    return [Axis(like.shape[dim], dict.fromkeys(names, dim), _resizing(dim)) for dim in dims]


def _resizing(
    dim: int, arguments: tuple[str, ...] = ("size", "input_size", "input_sizes")
) -> Callable[[Call, int], Call]:
    def resize(call: Call, count: int) -> Call:
        names = [name for name in arguments if call.arguments.get(name) is not None]
        return call.with_arguments(**{name: [*call[name][:dim], count, *call[name][dim + 1 :]] for name in names})

    return resize


def _except(like: torch.Tensor, dims: Iterable[int]) -> list[int]:
    return sorted(set(range(like.dim())) - {dim % max(like.dim(), 1) for dim in dims})


@provides("splits", "zeros ones full rand randn randint new_zeros new_ones new_full")
def _factory(call: Call) -> list[Split]:
    return [
        Split(
            [
                Axis(size, dict.fromkeys(call.result_names(), dim), _resizing(dim))
                for dim, size in enumerate(call["size"])
            ]
        )
    ]


@provides("equivalent", "new_zeros new_ones new_full")
def _without_its_template(call: Call) -> Call | None:
    """`self` gives only a dtype and a device. No axis divides it, so a large one would make every piece large."""
    like = call["self"]
    is_large = like.layout == torch.strided and not like.is_nested and like.numel() > GLANCE
    return call.with_arguments(self=like.detach()[(slice(0),) * like.dim()]) if is_large else None


@provides(
    "splits",
    """cummax cummin sort topk glu glu_backward slice_backward slice_scatter index_select index_copy
    index_fill linalg_cross""",
)
def _along_a_dimension(call: Call) -> list[Split]:
    like = next(tensor for _, tensor in call.tensors() if tensor.numel())
    return [Split(_shared(call, like, _except(like, [call["dim"]])))]


@provides("splits", "cumsum cumprod logcumsumexp")
def _scan(call: Call) -> list[Split]:
    return [Split([*_along_a_dimension(call)[0].axes, *ranges.of_scan(call)])]


@provides("splits", "_softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data")
def _softmax(call: Call) -> list[Split]:
    return [Split([*_along_a_dimension(call)[0].axes, *long_rows.of_softmax(call)])]


@provides("splits", "index_add")
def _indexed_sum(call: Call) -> list[Split]:
    return [Split([*_along_a_dimension(call)[0].axes, *long_rows.of_indexed_sum(call)])]


@provides("splits", "cat")
def _concatenation(call: Call) -> list[Split]:
    return [Split([*_along_a_dimension(call)[0].axes, ranges.of_concatenation(call)])]


@provides("splits", "_foreach_norm _foreach_max")
def _per_member(call: Call) -> list[Split]:
    return [Split([], members=len(call.first))]


@provides("splits", "gather scatter scatter_add scatter_reduce")
def _by_index(call: Call) -> list[Split]:
    like = call["index"]
    same = [
        dim
        for dim in _except(like, [call["dim"]])
        if all(tensor.shape[dim] == like.shape[dim] for _, tensor in call.tensors())
    ]
    ranges_of_sums = long_rows.of_indexed_sum(call) if call.op.family == "scatter_add" else []
    return [Split([*_shared(call, like, same), *ranges_of_sums])]


@provides("splits", "flip roll")
def _rearranging(call: Call) -> list[Split]:
    mirrored = ranges.of_flip(call) if call.op.base == "flip" else []
    return [Split([*_shared(call, call.first, _except(call.first, call["dims"])), *mirrored])] if call["dims"] else []


@provides("splits", "repeat")
def _not_repeated(call: Call) -> list[Split]:
    x = call.first
    return [Split(_shared(call, x, [back for back in range(-x.dim(), 0) if call["repeats"][back] == 1]))]


@provides("splits", "select_backward")
def _around_a_selection(call: Call) -> list[Split]:
    gradient, selected = call.first, call["dim"] % len(call["input_sizes"])
    places = ((size, dim, dim + (dim >= selected)) for dim, size in enumerate(gradient.shape))
    return [Split([Axis(size, {"grad_output": dim, "0": at}, _resizing(at)) for size, dim, at in places])]


@provides("splits", "index _unsafe_index index_put _index_put_impl _unsafe_index_put")
def _after_the_indices(call: Call) -> list[Split]:
    indices, names = call["indices"], ["self", "values", *call.result_names()]
    is_mask = [one is not None and one.dtype in (torch.bool, torch.uint8) for one in indices]
    taken = sum(one.dim() if masks else 1 for one, masks in zip(indices, is_mask, strict=True))
    backs = range(taken - call.first.dim(), 0)
    return [Split([Axis(call.first.shape[back], dict.fromkeys(names, back)) for back in backs])]


@provides(
    "splits",
    """_prelu_kernel _prelu_kernel_backward log_sigmoid_forward fake_quantize_per_tensor_affine_cachemask
    _fake_quantize_per_tensor_affine_cachemask_tensor_qparams""",
)
def _by_element(call: Call) -> list[Split]:
    return [Split(elementwise_axes(call))]


@provides("splits", "bucketize searchsorted")
def _by_query(call: Call) -> list[Split]:
    if call.get("boundaries", call.get("sorted_sequence")).dim() > 1 or not torch.is_tensor(call["self"]):
        return []
    names = ["self", *call.result_names()]
    return [Split([Axis(size, dict.fromkeys(names, dim)) for dim, size in enumerate(call["self"].shape)])]


@provides("splits", "multinomial")
def _per_distribution(call: Call) -> list[Split]:
    return [Split(_shared(call, call.first, range(call.first.dim() - 1)))]


NONE, MEAN = 0, 1  # reductions of a loss


@provides(
    "splits",
    """mse_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits mse_loss_backward smooth_l1_loss_backward
    huber_loss_backward binary_cross_entropy binary_cross_entropy_backward soft_margin_loss
    soft_margin_loss_backward""",
)
def _loss_by_element(call: Call) -> list[Split]:
    """The gradient of a mean is divided by the number of elements, which a piece has fewer of."""

    def rescaled(size: int, piece: Call, count: int) -> Call:
        return piece.with_arguments(grad_output=piece.first.double() * (count / size))

    if call["reduction"] == NONE:
        return _by_element(call)
    if "grad_output" not in call.op.parameters:
        return []
    axes = elementwise_axes(call)
    if call["reduction"] == MEAN:
        axes = [replace(axis, resize=partial(rescaled, axis.size)) for axis in axes]
    return [Split(axes)]


@provides("splits", "constant_pad_nd")
def _padding(call: Call) -> list[Split]:
    return [Split(_shared(call, call.first, range(call.first.dim() - len(call["pad"]) // 2)))]


@provides("splits", "tril triu")
def _per_matrix(call: Call) -> list[Split]:
    return [Split([*_shared(call, call.first, range(call.first.dim() - 2)), *ranges.of_triangle(call)])]


def reduced(call: Call) -> list[int]:
    dims = call.get("dim", [])
    return [dims] if isinstance(dims, int) else list(dims) or list(range(call.first.dim()))


@provides(
    "splits",
    """sum nansum mean prod amax amin aminmax max min argmax argmin any all var std var_mean std_mean logsumexp
    linalg_vector_norm kthvalue median count_nonzero""",
)
def _reduction(call: Call) -> list[Split]:
    kept = _except(call.first, reduced(call))
    places = kept if call.get("keepdim") else range(len(kept))
    return [
        Split(
            [
                Axis(call.first.shape[dim], {"self": dim} | dict.fromkeys(call.result_names(), place))
                for dim, place in zip(kept, places, strict=True)
            ]
        )
    ]


@provides("splits", "mm addmm bmm baddbmm _int_mm")
def _matrix_product(call: Call) -> list[Split]:
    *bias, (first, left), (second, right) = call.tensors(Access.READ, Access.UPDATE)
    results = call.result_names()

    def axis(size: int, dim: int, *operands: str) -> Axis:
        return Axis(
            size, dict.fromkeys([*operands, *results, *(name for name, tensor in bias if tensor.dim() >= -dim)], dim)
        )

    batch = [axis(len(left), -3, first, second)] if left.dim() == 3 else []
    return [Split([*batch, axis(left.shape[-2], -2, first), axis(right.shape[-1], -1, second)])]


@provides("splits", "_scaled_mm")
def _scaled_product(call: Call) -> list[Split]:
    """With one scale for a tensor, a row or a column. Blocks of scales have layouts of their own."""
    rows, columns, result = len(call["self"]), call["mat2"].shape[1], call.result_names()[0]
    for name, shape in (("scale_a", (rows, 1)), ("scale_b", (1, columns))):
        if call[name].numel() != 1 and call[name].shape != shape:
            return []
    by_row = Axis(rows, dict.fromkeys(("self", "scale_a", result), -2))
    return [Split([by_row, Axis(columns, dict.fromkeys(("mat2", "scale_b", "bias", result), -1))])]


@provides("splits", "_grouped_mm")
def _grouped_product(call: Call) -> list[Split]:
    """The offsets cut the rows of a 2-D left operand, if the right one is 3-D, and the other way round."""

    def axis(name: str, dim: int, other: str) -> Axis:
        def cut(piece: Call, run: range) -> Call:
            narrowed = piece[name].detach().narrow(dim, run.start, len(run))
            return piece.with_arguments(**{name: narrowed}, offs=(piece["offs"] - run.start).clamp(0, len(run)))

        is_jagged = call[name].dim() < call[other].dim()
        return Axis(call[name].shape[dim], {name: dim, "0": dim}, cut=cut if is_jagged else None)

    return [Split([axis("self", -2, "mat2"), axis("mat2", -1, "self")])]


@provides("splits", "_euclidean_dist _cdist_forward")
def _pairs_of_points(call: Call) -> list[Split]:
    return [Split([Axis(call[name].shape[-2], {name: -2, "0": dim}) for name, dim in (("x1", -2), ("x2", -1))])]


@provides("splits", "mv addmv")
def _matrix_by_vector(call: Call) -> list[Split]:
    *bias, (name, matrix), _ = call.tensors(Access.READ, Access.UPDATE)
    rows = [name, *call.result_names(), *(name for name, tensor in bias if tensor.dim())]
    return [Split([Axis(len(matrix), dict.fromkeys(rows, 0))])]


def _channels(call: Call, side: int, *names: str) -> list[Axis]:
    """The output's channels (side 0) or the input's (side 1). Groups tie the two together."""
    weight, dim = call["weight"], side ^ call["transposed"]
    dims = {"weight": dim} | {name: dim if name == "1" else 0 if name in ("bias", "2") else 1 for name in names}
    return (
        [Axis(weight.shape[dim], dims, _resizing(0, ("bias_sizes",) if not side else ()))]
        if call["groups"] == 1
        else []
    )


@provides("splits", "convolution _convolution")
def _convolution(call: Call) -> list[Split]:
    batch = Axis(len(call["input"]), {"input": 0, "0": 0})
    return [Split([batch, *_channels(call, 0, "bias", "0"), *ranges.of_convolution(call)])]


@provides("splits", "convolution_backward")
def _convolution_backward(call: Call) -> list[Split]:
    wanted, batch = call["output_mask"], Axis(len(call["input"]), {"grad_output": 0, "input": 0, "0": 0})
    by_input = Split([batch, *ranges.of_input_gradient(call)], frozenset("0"), {"output_mask": [True, False, False]})
    channels = [*_channels(call, 0, "grad_output", "1", "2"), *_channels(call, 1, "input", "1")]
    if call["groups"] == len(call["weight"]) == call["input"].shape[1] == call["grad_output"].shape[1]:
        dims = {"grad_output": 1, "input": 1, "weight": 0, "1": 0, "2": 0}
        channels = [
            Axis(call["groups"], dims, lambda part, count: part.with_arguments(groups=count, bias_sizes=[count]))
        ]
    # Where the least slice is huge, each gradient is added up from partial results, and so needs a call of its own.
    least = (call[name].numel() // (call[name].shape[1] if channels else 1) for name in ("input", "grad_output"))
    is_huge = max(least) > largest_slice()
    groups = [names for names in (("1", "2") if is_huge else ("12",)) if any(wanted[int(name)] for name in names)]
    masks = ([wanted[at] and str(at) in names for at in range(3)] for names in groups)
    by_weight = [
        Split(channels, frozenset(names), {"output_mask": mask}) for names, mask in zip(groups, masks, strict=True)
    ]
    return [by_input] * wanted[0] + by_weight


@provides(
    "splits",
    """avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d
    max_pool1d max_pool2d_with_indices max_pool3d_with_indices avg_pool2d_backward avg_pool3d_backward
    _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward adaptive_max_pool2d_backward
    adaptive_max_pool3d_backward max_pool2d_with_indices_backward max_pool3d_with_indices_backward
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_bicubic2d upsample_trilinear3d upsample_nearest1d_backward upsample_nearest2d_backward
    upsample_nearest3d_backward upsample_linear1d_backward upsample_bilinear2d_backward
    upsample_bicubic2d_backward upsample_trilinear3d_backward reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d reflection_pad1d_backward reflection_pad2d_backward
    reflection_pad3d_backward replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d _upsample_nearest_exact1d_backward
    _upsample_nearest_exact2d_backward _upsample_nearest_exact3d_backward _upsample_bilinear2d_aa
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa_backward""",
)
def _per_plane(call: Call) -> list[Split]:
    spatial = next(int(digit) for digit in call.op.base if digit.isdigit())
    return [Split([*_shared(call, call.first, range(call.first.dim() - spatial)), *long_planes.axes(call, spatial)])]


@provides("splits", "max_unpool2d max_unpool3d")
def _unpooling(call: Call) -> list[Split]:
    return [Split(_shared(call, call.first, range(call.first.dim() - len(call["output_size"]))))]


@provides("splits", "im2col col2im pixel_shuffle pixel_unshuffle channel_shuffle")
def _per_sample(call: Call) -> list[Split]:
    return [Split(_shared(call, call.first, [0]))] if call.first.dim() >= 3 + (call.op.base != "col2im") else []


@provides(
    "splits",
    """native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training cudnn_batch_norm
    _batch_norm_with_update _batch_norm_no_update native_batch_norm_backward cudnn_batch_norm_backward
    batch_norm_backward batch_norm_stats batch_norm_elemt batch_norm_backward_reduce batch_norm_backward_elemt""",
)
def _per_channel(call: Call) -> list[Split]:
    dims = {name: min(one.dim() - 1, 1) for name, one in call.tensors() if not name.startswith(("reserve", "count"))}
    results = (0, 0, 0, 0) if call.op.base.endswith(("stats", "reduce")) else (1, 0, 0)
    x = call["input"]
    axes = [Axis(x.shape[1], dims | dict(zip(call.result_names(), results, strict=False)))]
    if not long_norms.is_too_large(x.numel() // x.shape[1]):
        return [Split(axes)]
    if call.op.base.endswith(("elemt", "no_training", "no_update")) or not call.get("training", True):
        return [Split([*axes, *_shared(call, x, _except(x, [1]), call.result_names()[:1])])]  # it sums nothing
    return [long_norms.split(call)]


@provides("splits", "native_layer_norm _fused_rms_norm native_layer_norm_backward _fused_rms_norm_backward")
def _per_row(call: Call) -> list[Split]:
    x, mask, rank = call["input"], call.get("output_mask"), len(call["normalized_shape"])
    rows = range(x.dim() - rank)
    is_long = long_norms.is_too_large(math.prod(call["normalized_shape"]))
    if mask is None:
        return [long_norms.split(call) if is_long else Split(_shared(call, x, rows))]
    # Given the saved statistics, the gradients of the weight and bias are independent by column.
    columns = ("grad_out", "input", "weight", "bias", "1", "2")
    by_column = [
        Axis(x.shape[back], dict.fromkeys(columns, back), _resizing(rank + back, ("normalized_shape",)))
        for back in range(-rank if is_long else -1, 0)
    ]
    by_input = Split(_shared(call, x, rows, "0"), frozenset("0"), {"output_mask": [True] + [False] * (len(mask) - 1)})
    by_weight = Split(by_column, frozenset("12"), {"output_mask": [False, *mask[1:]]})
    if is_long:
        by_input = long_norms.split(call, by_input)
    elif long_norms.is_too_large(x.numel() // x.shape[-1]):
        by_weight = long_norms.split(call, by_weight)
    return [by_input] * mask[0] + [by_weight] * any(mask[1:])


@provides("splits", "native_group_norm native_group_norm_backward")
def _group_norm(call: Call) -> list[Split]:
    def samples(*names: str) -> Axis:
        return Axis(call["N"], dict.fromkeys(names, 0), lambda part, count: part.with_arguments(N=count))

    def cut(piece: Call, run: range) -> Call:
        """Given the saved statistics, each channel can be a group of its own."""
        each = {name: piece[name].repeat_interleave(piece["C"] // piece["group"], 1) for name in ("mean", "rstd")}
        each |= {name: piece[name] for name in ("grad_out", "input")}
        narrowed = {name: tensor.detach().narrow(1, run.start, len(run)) for name, tensor in each.items()}
        weight = None if piece["weight"] is None else piece["weight"].detach()[run.start : run.stop]
        return piece.with_arguments(**narrowed, weight=weight, C=len(run), group=len(run))

    x, mask = call["input"], call.get("output_mask")
    undivided = call["HxW"] * max(call["C"], call["N"] if mask and any(mask[1:]) else 0)  # a sample, or a channel
    if long_norms.is_too_large(undivided) and x.dim() > 2 and x.shape[:2] == (call["N"], call["C"]):
        return [long_norms.split(call)]
    if mask is None:
        return [Split([samples("input", "0", "1", "2")])]
    by_sample = samples("grad_out", "input", "mean", "rstd", "0")
    by_input = Split([by_sample], frozenset("0"), {"output_mask": [True, False, False]})
    by_channel = Axis(call["C"], {"grad_out": 1, "input": 1, "1": 0, "2": 0}, cut=cut)
    by_weight = Split([by_channel], frozenset("12"), {"output_mask": [False, *mask[1:]]})
    return [by_input] * mask[0] + [by_weight] * any(mask[1:])


@provides("splits", "embedding")
def _embedding(call: Call) -> list[Split]:
    rows = [Axis(size, {"indices": dim, "0": dim}) for dim, size in enumerate(call["indices"].shape)]
    return [Split([Axis(call["weight"].shape[1], {"weight": 1, "0": -1}), *rows])]


@provides("splits", "embedding_dense_backward")
def _embedding_backward(call: Call) -> list[Split]:
    return [Split([Axis(call["grad_output"].shape[-1], {"grad_output": -1, "0": 1})])]


@provides("splits", "_embedding_bag _embedding_bag_forward_only _embedding_bag_backward")
def _bag_by_column(call: Call) -> list[Split]:
    if call["sparse"] and call.op.base.endswith("backward"):
        return []
    return [Split([Axis(call.first.shape[1], dict.fromkeys(("weight", "grad", "maximum_indices", "0", "3"), 1))])]


@provides("splits", "nll_loss_backward nll_loss2d_backward")
def _nll_backward(call: Call) -> list[Split]:
    """Given the total weight, the samples and pixels are independent."""
    scores, labelled = call["self"], [name for name in ("grad_output", "target") if call[name].dim()]
    places = enumerate(_except(scores, [1]) if scores.dim() > 1 else [])
    return [
        Split([Axis(scores.shape[dim], {"self": dim, "0": dim} | dict.fromkeys(labelled, at)) for at, dim in places])
    ]


@provides("splits", "stack")
def _stack(call: Call) -> list[Split]:
    like, names = call.first[0], [name for name, _ in leaves("tensors", call.first)]
    new = call["dim"] % (like.dim() + 1)
    results = call.result_names()
    return [
        Split(
            [
                Axis(size, dict.fromkeys(names, dim) | dict.fromkeys(results, dim + (dim >= new)))
                for dim, size in enumerate(like.shape)
            ]
        )
    ]
