"""The tolerances that are made for an algorithm admit it, and still catch a small fault."""

import pytest
import torch

from dispatchdbg.ops.call import Call
from dispatchdbg.ops.check import Check
from dispatchdbg.ops.operator import operator_of
from tests.algorithms import (
    SMOOTH_GRADIENTS,
    batch_norm_backward,
    batch_norm_call,
    jacobi_svd,
    running_totals,
    welford,
    winograd,
)
from tests.bench.alarms import opposed
from tests.judging import assert_right, judge, planted
from tests.reruns import cancelling

aten = torch.ops.aten


def to_tf32(tensor):
    return ((tensor.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)


@pytest.mark.parametrize("channels", [3, 64, 256])
def test_winograd_passes_and_tf32_in_place_of_float32_does_not(channels):
    torch.manual_seed(0)
    images, weight = torch.randn(2, channels, 18, 18).relu(), torch.randn(16, channels, 3, 3)
    rest = (None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)

    def given(result):
        return judge(aten.convolution.default, images, weight, *rest, gives=result)

    assert_right(given(winograd(images, weight)))
    assert given(aten.convolution(to_tf32(images), to_tf32(weight), *rest)).mismatch
    assert given(aten.convolution(images, weight, *rest) * 1.0002).mismatch


@pytest.mark.parametrize("size", [8, 96])
@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
def test_jacobi_passes_and_a_fault_of_a_thousandth_does_not(draw, size):
    torch.manual_seed(0)
    matrix = draw(size, size)
    left, values, right = jacobi_svd(matrix)
    assert_right(judge(aten._linalg_svd.default, matrix, gives=(left, values, right)))
    assert judge(aten._linalg_svd.default, matrix, gives=(left, values * 1.001, right)).mismatch
    left[3, 5] += 0.01
    assert judge(aten._linalg_svd.default, matrix, gives=(left, values, right)).mismatch


def test_attention_with_large_scores():
    torch.manual_seed(0)
    query, key, value = (torch.rand(2, 2, 32, 8) * 18 - 9 for _ in range(3))
    out, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, scale=1.0)
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    arguments = (torch.randn_like(out), query, key, value, out, logsumexp, 0.0, False)
    # Another kernel's forward would have rounded the logsumexp the other way.
    nudged = backward(*arguments[:5], logsumexp.nextafter(logsumexp + 1), 0.0, False, scale=1.0)
    assert_right(judge(backward, *arguments, scale=1.0, gives=nudged))
    assert judge(backward, *arguments, scale=1.0, spoil=lambda outputs: outputs["2"].mul_(1.001)).mismatch


def test_log_sigmoid_backward_needs_no_buffer():
    x, gradient = torch.tensor(-6.7), torch.tensor(0.9)
    right = gradient * torch.sigmoid(-x)
    assert_right(judge(aten.log_sigmoid_backward.default, gradient, x, torch.empty(0), gives=right))


@pytest.mark.parametrize(("reduction", "matters"), [(0, False), (1, True)])
def test_the_total_weight_of_a_loss_matters_only_if_it_is_reduced(reduction, matters):
    arguments = (torch.randn(2, 3, 2, 2), torch.ones(2, 2, 2, dtype=torch.long), None, reduction, -100)
    judgement = judge(aten.nll_loss2d_forward.default, *arguments, spoil=lambda outputs: outputs["1"].fill_(torch.nan))
    assert bool(judgement.mismatch) == matters


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("offset", [0, 10])
@pytest.mark.parametrize("call", [(aten._euclidean_dist.default,), (aten._cdist_forward.default, 2.0, None)], ids=str)
def test_distances_through_a_matrix_product(call, offset, dtype):
    torch.manual_seed(0)
    points = offset + torch.randn(100, 16, dtype=dtype)
    arguments = (call[0], points, points, *call[1:])
    assert_right(judge(*arguments))
    assert judge(*arguments, spoil=lambda outputs: outputs["0"].mul_(1.001)).mismatch
    assert judge(*arguments, spoil=lambda outputs: outputs["0"][3, 5].neg_()).mismatch


def test_distances_taken_directly_get_no_tolerance_for_the_product():
    torch.manual_seed(0)
    points = torch.randn(100, 16)
    arguments = (aten._cdist_forward.default, points, points, 2.0, 2)
    assert_right(judge(*arguments))
    assert judge(*arguments, gives=aten._euclidean_dist(points, points)).mismatch


@pytest.mark.parametrize("offset", [10, 30, 100])
def test_an_lstm_whose_gates_saturate(offset):
    torch.manual_seed(0)
    lstm, x = torch.nn.LSTM(16, 16), offset + torch.randn(32, 8, 16)
    state, weights = torch.zeros(8, 16), [weight.detach() for weight in lstm.parameters()]
    inputs, options = (x, *weights, state, state), (False, 2, 16, 1, True)
    *results, workspace = aten.mkldnn_rnn_layer(*inputs, False, [], *options[1:], False, False, True)
    rest = (torch.randn(32, 8, 16), None, None, *options, True, False, [], False, workspace)
    arguments = (aten.mkldnn_rnn_layer_backward.default, *inputs, *results, *rest)
    assert_right(judge(*arguments))
    if offset == 10:  # beyond that, little is left of the gradient but rounding
        assert judge(*arguments, spoil=lambda outputs: outputs["1"].mul_(1.001)).divergence > 1
        assert judge(*arguments, spoil=lambda outputs: outputs["1"].mul_(1.002)).mismatch


@pytest.mark.parametrize("seed", range(4))
def test_attention_on_rows_that_are_alike_and_large(seed):
    torch.manual_seed(seed)
    query, key, value = (100 * torch.randn(8) + torch.randn(2, 2, 256, 8) for _ in range(3))
    out, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    arguments = (backward, torch.full_like(out, 0.3), query, key, value, out, logsumexp, 0.0, False)
    assert_right(judge(*arguments))
    assert judge(*arguments, spoil=lambda outputs: outputs["2"].mul_(1.05)).mismatch


@pytest.mark.parametrize(("length", "highest"), [(256, 4), (512, 0.5)])
@pytest.mark.parametrize("name", ["var", "std", "var_mean", "std_mean"])
def test_a_running_mean_may_drift_on_a_ramp(name, length, highest):
    ramps = torch.linspace(0, 1, length)[:, None] + torch.linspace(0, highest, 999)
    variance, mean = welford(ramps)
    right = [variance if "var" in name else variance.sqrt(), mean][: 1 + ("mean" in name)]

    def given(results):
        return judge(getattr(aten, name).correction, ramps, [0], gives=results if "mean" in name else results[0])

    assert_right(given(right))
    for spoiled in right:
        assert given([one * 1.001 if one is spoiled else one for one in right]).mismatch


def test_a_running_total_may_drift_on_a_ramp():
    ramp = torch.linspace(0, 1, 2**17)[-8192::16]
    totals = running_totals(ramp)
    right = judge(aten.cumsum.default, ramp, 0, gives=totals)
    assert_right(right)
    assert right.note is None
    assert judge(aten.cumsum.default, ramp, 0, gives=totals * 1.00002).mismatch


@pytest.mark.parametrize("name", SMOOTH_GRADIENTS)
def test_batch_norm_may_round_the_partial_sums_of_a_smooth_gradient(name):
    call = batch_norm_call(*SMOOTH_GRADIENTS[name])
    by_input, by_weight, by_bias = batch_norm_backward(*call[1:3], *call[6:8])
    assert_right(judge(*call, gives=(by_input, by_weight, by_bias), claimed="cuda"))
    wrong = by_bias + call[1].float().abs().sum((0, 2, 3)) / 100
    assert judge(*call, gives=(by_input, by_weight, wrong), claimed="cuda").mismatch


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_the_cpus_batch_norm_keeps_its_sums_in_float32(layout):
    func, gradient, x, *rest = batch_norm_call((4, 64, 4, 4), (0, 2, 3))
    call = (func, gradient.contiguous(memory_format=layout), x.contiguous(memory_format=layout), *rest)
    assert_right(judge(*call))
    assert judge(*call, spoil=lambda outputs: outputs["1"].mul_(1.0001)).mismatch
    assert_right(judge(func, gradient.mT.contiguous().mT, x, *rest))  # its other kernel


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("func", [aten.sum.dim_IntList, aten.mean.dim], ids=str)
def test_a_half_sum_that_cancels_is_held_to_its_own_size(func, dtype):
    torch.manual_seed(0)
    terms = cancelling("cpu", dtype) * 64
    for x, dims in [(terms, [0]), (terms.T, [1]), (terms.view(4, 65, 256).transpose(0, 1)[..., ::2], [0, 1])]:
        assert_right(judge(func, x, dims))
        assert judge(func, x, dims, spoil=lambda outputs: outputs["0"].mul_(1.1)).mismatch


def test_a_half_sum_that_rounds_more_than_its_result():
    torch.manual_seed(0)
    assert_right(judge(aten.sum.dim_IntList, cancelling("cpu"), [0], dtype=torch.bfloat16))
    terms = opposed((1 << 17,)).bfloat16()
    by_two_threads = terms.view(2, -1).sum(1).sum()
    assert_right(judge(aten.sum.default, terms, gives=by_two_threads))


def test_a_kernel_of_the_programs_own_may_round_its_partial_sums():
    def in_halves(result, x, *_):
        return x[:130].cumsum(0)[-1] + x[130:].cumsum(0)[-1] if x.dtype == torch.bfloat16 else result

    torch.manual_seed(0)
    with planted(aten.sum.dim_IntList, in_halves):
        assert_right(judge(aten.sum.dim_IntList, cancelling("cpu", torch.bfloat16), [0]))


def test_the_cpu_that_stands_in_for_a_gpu_allows_what_the_gpu_needs():
    func, *args = batch_norm_call(*next(iter(SMOOTH_GRADIENTS.values())))
    call = Call(op := operator_of(func), op.bind(tuple(args), {}))
    outputs = call.outputs(batch_norm_backward(*args[:2], *args[5:7]))
    assert Check(call, {}, "cpu").judge(outputs).mismatch
    assert_right(Check(call, {"stand_in": True}, "cpu").judge(outputs))


def test_a_gamma_draws_gradient():
    torch.manual_seed(0)
    shape = torch.logspace(-1, 2, 999)
    arguments = (aten._standard_gamma_grad.default, shape, torch._standard_gamma(shape))
    assert_right(judge(*arguments))
    assert judge(*arguments, spoil=lambda outputs: outputs["0"].mul_(1.001)).mismatch


def dirichlet(classes, most):
    alpha = torch.rand(200, classes) * most + 0.1
    return aten._dirichlet_grad.default, torch._sample_dirichlet(alpha), alpha, alpha.sum(-1, True).expand_as(alpha)


CANCELLING = {
    "hann": lambda: (aten.hann_window.default, 400),
    "blackman": lambda: (aten.blackman_window.default, 400),
    "silu": lambda: (aten.silu.default, torch.linspace(-120, 10, 999)),
    "glu": lambda: (aten.glu.default, torch.stack([torch.full((999,), 30.0), torch.linspace(-120, 10, 999)], 1)),
    "glu_backward": lambda: (aten.glu_backward.default, torch.randn(64, 8), 10 * torch.randn(64, 16), -1),
    "logit": lambda: (aten.logit.default, torch.linspace(0, 1, 99), 1e-6),
    "beta": lambda: dirichlet(2, 10),
    "dirichlet": lambda: dirichlet(64, 30),
    "sparse dirichlet": lambda: dirichlet(64, 0),
}


@pytest.mark.parametrize("name", CANCELLING)
def test_formulas_that_cancel_or_underflow_inside(name):
    torch.manual_seed(0)
    arguments = CANCELLING[name]()
    assert_right(judge(*arguments))
    assert judge(*arguments, spoil=lambda outputs: outputs["0"].mul_(1.0001)).mismatch


@pytest.mark.parametrize("op", [aten.remainder.Scalar, aten.fmod.Scalar])
def test_a_rounded_divisor_passes_and_a_wrong_remainder_does_not(op):
    torch.manual_seed(0)
    assert_right(judge(op, (30 * torch.randn(4096)).bfloat16(), 0.1))
    for small in (torch.rand(64).bfloat16(), 30 * torch.rand(64)):
        assert judge(op, small, 0.7, gives=op(small, 0.7) * 0.75).mismatch


def test_one_stalled_row_is_explained_and_a_short_sum_that_is_halved_is_not():
    def notes(tokens, spoil):
        gradient = torch.ones(len(tokens), 4).bfloat16()
        result = torch.zeros(512, 4).index_add(0, tokens, gradient.float()).bfloat16()
        result[0] = spoil(result[0])
        found = judge(aten.embedding_dense_backward.default, gradient, tokens, 512, -1, False, gives=result)
        return " ".join(found.mismatch.notes)

    padded = torch.cat([torch.arange(512), torch.zeros(2000, dtype=torch.long)])
    assert "accumulated in bfloat16" in notes(padded, lambda row: row.clamp(max=256))
    assert "accumulated" not in notes(torch.arange(512).repeat(2), lambda row: row / 2)


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
@pytest.mark.parametrize("threshold", [1e-12, -1e-12, 1e-7, 100_000, torch.tensor(1e-12)])
def test_a_threshold_is_rounded_like_the_values_and_a_flipped_answer_is_found(name, threshold):
    op = getattr(getattr(aten, name), "Tensor" if torch.is_tensor(threshold) else "Scalar")
    values = torch.tensor([0, 1e-7, 3, torch.inf]).half()
    assert_right(judge(op, values, threshold))
    assert judge(op, values, threshold, gives=op(values, threshold) ^ (values == 3)).mismatch


def test_an_infinite_pixel_leaves_the_others_their_tolerance():
    signal, arguments = torch.randn(1, 1, 900), ([1129], True)
    signal[0, 0, 5] = -torch.inf
    assert_right(judge(aten.upsample_linear1d.default, signal, *arguments))
    assert judge(aten.upsample_linear1d.default, signal, *arguments, spoil=lambda out: out["0"].add_(0.01)).mismatch


def test_norms_of_one_element():
    (x, gradient), weight, sizes = torch.randn(2, 300, 2), torch.randn(2), (300, 2, 1, 2)
    _, mean, inverse = aten.native_group_norm(x, weight, weight, *sizes, 1e-5)
    column = [tensor.reshape(600, 1) for tensor in (gradient, x, mean, inverse)]
    for call in [
        (aten.native_group_norm.default, x, weight, weight, *sizes, 1e-5),
        (aten.native_group_norm_backward.default, gradient, x, mean, inverse, weight, *sizes, [True] * 3),
        (aten.native_layer_norm_backward.default, *column[:2], [1], *column[2:], weight[:1], weight[:1], [True] * 3),
    ]:
        assert_right(judge(*call))
        assert judge(*call, spoil=lambda out: out["0"][7].add_(0.01)).mismatch
