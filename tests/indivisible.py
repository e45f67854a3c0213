"""Calls that are awkward to divide into pieces, and planting one wrong element in them."""

import random
from unittest import mock

import torch

from dispatchdbg.ops import reference
from dispatchdbg.ops.operator import operator_of
from tests.judging import held_up_to, judge, sliced_above

aten = torch.ops.aten


def _convolutions(chooser, randn):
    """Of one image with one or two channels, forward and backward."""
    for number in range(8):
        dims, transposed, groups = 1 + number % 2, number % 4 > 1, chooser.choice([1, 1, 2])
        stride, dilation, taps = ([chooser.randint(1, most) for _ in range(dims)] for most in (3, 2, 4))
        padding = [chooser.randint(0, 3) for _ in range(dims)]
        extra = [chooser.randrange(step) * transposed for step in stride]
        x, weight = randn(1, groups, *([2000] if dims == 1 else [9, 300])), randn(groups, 1, *taps)
        geometry = (stride, padding, dilation, transposed, extra, groups)
        yield aten.convolution.default, x, weight, randn(groups), *geometry
        gradient = randn(*aten.convolution(x, weight, None, *geometry).shape)
        yield aten.convolution_backward.default, gradient, x, weight, [groups], *geometry, [True] * 3


def _attention(randn):
    forward = aten._scaled_dot_product_flash_attention_for_cpu.default
    for heads, causal, masked in [(1, True, False), (1, False, True), (2, True, False)]:
        query, key, value = randn(1, heads, 50, 4), randn(1, 1, 60, 4), randn(1, 1, 60, 4)
        options = {"is_causal": causal, "attn_mask": randn(50, 60) if masked else None}
        yield forward, query, key, value, options
        out, total = forward(query, key, value, **options)
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        yield (
            backward,
            randn(*out.shape),
            query,
            key,
            value,
            out,
            total,
            0.0,
            causal,
            {"attn_mask": options["attn_mask"]},
        )


def _group_norm_backward(randn):
    x, weight, sizes = randn(8, 12, 20), randn(12), (8, 12, 20, 3)
    _, mean, inverse = aten.native_group_norm(x, weight, weight, *sizes, 1e-5)
    return aten.native_group_norm_backward.default, randn(*x.shape), x, mean, inverse, weight, *sizes, [True] * 3


def _losses(randn, device):
    x, target, probabilities = randn(50, 60), randn(50, 60), randn(2, 3000).sigmoid()
    for reduction in (1, 2):
        yield aten.mse_loss.default, x, target, reduction
        yield aten.binary_cross_entropy_with_logits.default, x, target.sigmoid(), randn(60).abs(), None, reduction
    yield aten.smooth_l1_loss.default, x, target, 1, 0.5
    yield aten.soft_margin_loss_backward.default, randn(1)[0], x, target.sign(), 1
    if device == "cpu":  # a GPU's kernel asserts, so only the CPU computes their references
        yield aten.binary_cross_entropy.default, *probabilities
    scores, labels = randn(2, 40, 6, 7).log_softmax(1), (randn(2, 6, 7).abs() * 9).long()
    for weight, reduction in ((None, 1), (randn(40).abs(), 1), (randn(40).abs(), 2)):
        yield aten.nll_loss2d_forward.default, scores, labels, weight, reduction, 3
    yield aten.nll_loss2d_backward.default, randn(2, 6, 7), scores, labels, None, 0, 3, randn(1)[0]
    yield aten.nll_loss_forward.default, randn(84, 40), labels.flatten(), randn(40).abs(), 1, 3


def _grouped_products(randn, device):
    def half(*shape):
        return randn(*shape).bfloat16()

    offsets = torch.tensor([16, 24, 64], dtype=torch.int32, device=device)
    yield aten._grouped_mm.default, half(64, 16), half(3, 32, 16).mT, offsets
    yield aten._grouped_mm.default, half(16, 64), half(32, 64).mT, offsets
    yield aten._grouped_mm.default, half(3, 32, 16), half(64, 16).mT, offsets


def _grid_samples(randn, device):
    """Of one sample, with far more points than pixels."""
    image, volume, grid, points = randn(1, 3, 7, 8), randn(1, 2, 4, 5, 6), randn(1, 4, 100, 2), randn(1, 5, 6, 9, 3)
    for mode in range(3):
        yield aten.grid_sampler_2d.default, image, grid / 2, mode, mode, False
    yield aten.grid_sampler_3d.default, volume, points / 2, 0, 0, True
    yield aten.grid_sampler_2d_backward.default, randn(1, 3, 4, 100), image, grid / 2, 0, 0, False, [True, True]
    yield aten.grid_sampler_3d_backward.default, randn(1, 2, 5, 6, 9), volume, points / 2, 0, 1, False, [False, True]
    for corners in (True, False):
        yield aten.affine_grid_generator.default, randn(2, 2, 3), [2, 1, 3, 500], corners
        yield aten.affine_grid_generator.default, randn(1, 3, 4), [1, 1, 7, 20, 11], corners
    if device == "cuda":
        yield aten.cudnn_grid_sampler.default, image, grid / 2
        yield aten.cudnn_grid_sampler_backward.default, image, grid / 2, randn(1, 3, 4, 100)


def _fused_layers(randn):
    """With each type of mask, and as many samples as positions, so that only the type tells them apart."""
    x, (bias, *norms), hidden = randn(12, 12, 8), randn(5, 8), (randn(16, 8) / 3, randn(16), randn(8, 16) / 4)
    attention = (8, 2, randn(24, 8) / 3, randn(24), randn(8, 8) / 3, bias)
    for kind, shape in [(None, None), (0, (12, 12)), (1, (12, 12)), (2, (12, 2, 12, 12))]:
        mask = shape and (randn(*shape) > 0.5).index_fill(-1, torch.zeros(1, dtype=int, device=x.device), False)
        yield aten._native_multi_head_attention.default, x, x, x, *attention, mask, kind == 1, True, kind
        layer = (*attention, True, False, 1e-5, *norms, *hidden, bias)
        yield aten._transformer_encoder_layer_fwd.default, x, *layer, mask, kind


def only_on_a_gpu(randn):
    """Synchronized batch norm, and a product in float8 with a scale for each row and column."""
    x, gradient, (weight, bias, mean) = randn(6, 16, 20), randn(6, 16, 20), randn(3, 16)
    inverse, counts = weight.abs(), torch.full((16,), 120, dtype=torch.int32, device=x.device)
    yield aten.batch_norm_stats.default, x, 1e-5
    yield aten.batch_norm_elemt.default, x, weight, bias, mean, inverse, 1e-5
    yield aten.batch_norm_backward_reduce.default, gradient, x, mean, inverse, weight, True, True, True
    yield aten.batch_norm_backward_elemt.default, gradient, x, mean, inverse, weight, bias, mean, counts
    left, right = (randn(rows, 16).to(torch.float8_e4m3fn) for rows in (48, 32))
    yield aten._scaled_mm.default, left, right.T, randn(48, 1).abs(), randn(1, 32).abs(), None, None, torch.bfloat16


def calls(device):
    """Each is an op, its arguments and its keywords. All are large next to 64 elements."""
    chooser, generator = random.Random(0), torch.Generator().manual_seed(0)

    def randn(*shape):
        return torch.randn(shape, generator=generator).to(device)

    def lists(count):
        return [[randn(size).abs() for size in (3, 700, 20, 30, 0, 900, 5)] for _ in range(count)]

    long, here = randn(3000), {"device": torch.device(device)}
    listed = [
        (aten.arange.default, 3000, here),
        (aten.arange.start_step, -70.5, 231.0, 0.1, here),
        (aten.arange.start_step, 9000, 1, -3, {"dtype": torch.float32, **here}),
        (aten.arange.start_out, 5, 3005, {"out": torch.empty(3000, dtype=torch.int32, **here)}),
        (aten.linspace.default, -3, 2.5, 3001, here),
        (aten.eye.m, 70, 50, here),
        (aten.cumsum.default, long, 0),
        (aten.cumsum_.default, randn(2, 1500), -1),
        (aten.cumsum.default, long > 0, 0),
        (aten.cumprod.default, 1 + long / 100, 0),
        (aten.logcumsumexp.default, long, 0),
        (aten._softmax.default, long * 3, 0, False),
        (aten._safe_softmax.default, torch.stack([long, torch.full_like(long, -torch.inf)]), 1),
        (aten._log_softmax.default, randn(1500, 2).bfloat16(), 0, False),
        (aten._softmax_backward_data.default, randn(2, 1500), randn(2, 1500).softmax(1), -1, torch.float32),
        (aten._log_softmax_backward_data.default, randn(3000), long.log_softmax(0), 0, torch.float32),
        (aten.cat.default, [long, randn(0), randn(7), randn(500)]),
        (aten.flip.default, randn(3, 1000), [0, 1]),
        (aten.tril.default, randn(50, 60), 3),
        (aten.triu_.default, randn(4, 700), -1),
        (aten.sum.dim_IntList, randn(3000, 3), [0]),
        (aten.mean.dim, randn(40, 2, 50), [0, 2], True),
        (aten.amax.default, randn(2, 2000), [1]),
        (aten.linalg_vector_norm.default, randn(2, 2000), 2, [-1]),
        (aten.var.correction, long + 5),
        (aten.std.correction, randn(2, 2000), [1], {"correction": 7, "keepdim": True}),
        (aten.var_mean.correction, randn(40, 2, 50), [0, 2], {"correction": 0}),
        (aten.logsumexp.default, randn(2000, 2), [0]),
        (aten.aminmax.default, randn(50, 60)),
        (aten.aminmax.default, randn(2, 2000), {"dim": -1}),
        (aten.addmm.default, randn(2), randn(3, 1000), randn(1000, 2), {"beta": 0.5}),
        (aten.dot.default, long, randn(3000)),
        (aten._foreach_addcdiv_.ScalarList, *lists(3), [0.1 * n for n in range(7)]),
        (aten._foreach_addcdiv_.ScalarList, *lists(3), [0.1] * 7),
        (aten._foreach_add.List, *([randn(9, 8).T, randn(40, 30), randn(1)[0], randn(5, 7)] for _ in range(2))),
        (aten._foreach_mul_.Tensor, *lists(1), randn(1)[0]),
        (aten._foreach_mul.List, [randn(30, 40), randn(9, 5)], [randn(40), randn(9, 5)]),
        (aten._foreach_neg.default, [randn(700), randn(40).half(), randn(9).long()]),
        (aten._foreach_sqrt.default, *lists(1)),
        (aten._foreach_norm.Scalar, *lists(1)),
        (aten.native_layer_norm.default, randn(100, 30), [30], randn(30), randn(30), 1e-5),
        (aten.__rshift__.Scalar, (long * 1000).long(), 3),
        (aten.__ilshift__.Scalar, (long * 1000).long(), 3),
        (aten._fft_r2c.default, randn(40, 64), [1], 0, True),
        (aten._fft_c2r.default, torch.fft.rfft2(randn(30, 8, 16)), [1, 2], 2, 16),
        (aten.repeat.default, randn(3, 500), [2, 2, 1]),
        (aten.select_backward.default, randn(30, 40), [30, 3, 40], -2, 1),
        (aten.index.Tensor, randn(5, 600), [torch.tensor([4, 0, 0], **here)]),
        (aten.index_put.default, randn(3, 2, 500), [randn(3, 2) > 0], randn(500), True),
        (aten.mse_loss.default, randn(50, 60), randn(50, 60), 0),
        (aten.huber_loss_backward.default, randn(1)[0], randn(3, 1000), randn(3, 1000), 1, 0.5),
        (aten._prelu_kernel_backward.default, randn(20, 3, 50), randn(20, 3, 50), randn(1, 3, 1)),
        (aten._upsample_bilinear2d_aa.default, randn(4, 8, 9, 9), [5, 5], False),
        _group_norm_backward(randn),
        (aten.topk.default, randn(100, 30), 5),
        (aten.native_dropout.default, long, 0.3, True),
        (aten.bucketize.Tensor, randn(50, 60), randn(9).sort().values),
        (aten.searchsorted.Tensor, randn(9).sort().values, long),
        (aten.fake_quantize_per_tensor_affine_cachemask.default, long, 0.1, 0, -8, 7),
        (aten._euclidean_dist.default, randn(60, 4), randn(50, 4)),
        (aten._cdist_forward.default, randn(2, 30, 4), randn(2, 50, 4), 1.0, None),
        (aten.multinomial.default, randn(100, 30).abs(), 2),
        (aten._int_mm.default, (randn(40, 16) * 30).char(), (randn(48, 16) * 30).char().T),
        (aten.linalg_cross.default, randn(500, 3), randn(1, 3)),
        (aten._fft_c2c.default, torch.view_as_complex(randn(30, 64, 2)), [1], 1, False),
        (aten.max_unpool2d.default, *aten.max_pool2d_with_indices(randn(6, 8, 8, 8), 2), [8, 8]),
        *_fused_layers(randn),
        *_grid_samples(randn, device),
        *_losses(randn, device),
        *_grouped_products(randn, device),
        *_convolutions(chooser, randn),
        *(_attention(randn) if device == "cpu" else only_on_a_gpu(randn)),
    ]
    return [(func, rest[:-1], rest[-1]) if isinstance(rest[-1], dict) else (func, rest, {}) for func, *rest in listed]


def judge_twins(func, args, kwargs, devices, chooser):
    """The judgements of a call as it is, twice, and then with one element of one output wrong."""
    op = operator_of(func)

    def spoil(outputs):
        names = [name for name, one in outputs.items() if one.numel()]
        if "dot_product" in op.base:  # the others are padded, or are seeds and sizes
            names = names[: 3 if "backward" in op.base else 1]
        if op.bind(args, kwargs).get("training") is False:  # a GPU fills saved statistics that nothing specifies
            names = names[:1]
        tensor = outputs[chooser.choice(names)]
        at = tuple(map(chooser.randrange, tensor.shape))
        tensor[at] = ~tensor[at] if tensor.dtype == torch.bool else tensor[at] + 1 + tensor.abs().max()

    def run(how):
        copies = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        return judge(func, *copies[0], spoil=how, devices=devices, **copies[1])

    return run(None), run(None), run(spoil)


def assert_judged_in_full(func, args, kwargs, devices, chooser, must_find=True):
    *healthy, faulty = judge_twins(func, args, kwargs, devices, chooser)
    for judgement in healthy:
        assert (judgement.unchecked, judgement.mismatch, judgement.sampled) == (None, None, False), func
    assert faulty.mismatch or not must_find, func


def assert_long_indexed_sums_are_judged(device, make_devices):
    torch.manual_seed(0)
    few, many = (torch.randint(size, (3000,), device=device) for size in (40, 5000))
    terms, table = torch.randn(3000, 2, device=device), torch.randn(5000, 2, device=device)
    for func, *args in [
        (aten.index_add.default, table[:40, 0], 0, few, terms[:, 0]),
        (aten.index_add.default, table[:40, 0], 0, few, torch.full_like(terms[:, 0], 0.1)),
        (aten.index_add_.default, table, 0, many, terms),
        (aten.index_add.default, table.T.half(), -1, many.int(), terms.T.half()),
        (aten.scatter_add.default, table[:, 0], 0, many[:2000], terms[:, 1]),
    ]:
        options = {"alpha": -2.0} if func == aten.index_add_.default else {}
        with sliced_above(128), held_up_to(1000):
            assert_judged_in_full(func, args, options, make_devices(), random.Random(0))


def undivided_calls(device):
    """Each has a tensor of more than 500 elements that no rule divides."""
    generator = torch.Generator().manual_seed(0)

    def randn(*shape):
        return torch.randn(shape, generator=generator).to(device)

    matrix, places = randn(30, 30), (randn(900).abs() * 99).long()
    return [
        (aten._fft_r2c.default, randn(1009), [0], 0, True),
        (aten.linalg_cholesky_ex.default, matrix @ matrix.T + 30 * torch.eye(30, device=device)),
        (aten._linalg_eigh.default, matrix),
        (aten.glu.default, randn(2000), 0),
        (aten.cummax.default, randn(1000), 0),
        (aten.grid_sampler_2d.default, randn(1, 1, 30, 30), randn(1, 9, 9, 2) / 2, 0, 0, False),
        (aten.col2im.default, randn(1, 4, 225), [30, 30], [2, 2], [1, 1], [0, 0], [2, 2]),
        (aten._upsample_nearest_exact2d.default, randn(1, 1, 30, 30), [47, 47]),
        (aten.adaptive_max_pool2d.default, randn(1, 1, 30, 30), [1, 1]),
        (aten.put_.default, randn(1000), places, randn(900), True),
    ]


def assert_undivided_calls_are_judged(device, make_devices):
    for func, *args in undivided_calls(device):
        with mock.patch.object(reference, "MOST_WHOLE", 500):
            assert_judged_in_full(func, args, {}, make_devices(), random.Random(1))
