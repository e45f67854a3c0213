"""One channel, row or plane that is too large to hold in float64."""

import math
import random

import pytest
import torch
from torch.nn import functional

from dispatchdbg.model.coverage import Reason
from dispatchdbg.ops import reference, subject
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.operator import operator_of
from dispatchdbg.ops.reference_devices import ReferenceDevices
from tests.judging import StandInDevices, assert_right, judge
from tests.oversized import KINDS, assert_twins, calls_of, draw, low_limit

aten = torch.ops.aten


def in_full():
    return ReferenceDevices(math.inf)


def divided(func, *args, **options):
    with low_limit():
        return judge(func, *args, devices=in_full(), **options)


@pytest.mark.parametrize("kind", KINDS)
def test_one_wrong_element_is_found(kind):
    for seed, make in enumerate([in_full, lambda: StandInDevices(256)]):
        assert_twins(calls_of(*draw(kind, seed, "cpu")), make, random.Random(seed))


@pytest.mark.parametrize("kind", KINDS)
def test_other_dtypes_ties_and_infinities_are_no_finding(kind):
    # The CPU lacks two of these kernels. In torch 2.9 the third gives indices that make its backward corrupt the heap.
    narrow = torch.float32 if kind in ("avg_pool", "antialiased", "adaptive_max_pool") else torch.bfloat16
    for seed, dtype in enumerate([narrow, torch.float32 if kind == "nearest" else torch.float64], 2):
        layer, x = draw(kind, seed, "cpu", dtype)
        x = x.round()
        x[tuple(size // 2 for size in x.shape)] = [math.inf, -math.inf, math.nan][len(kind) % 3]
        for func, args, kwargs in calls_of(layer, x):
            judgement = divided(func, *args, **kwargs)
            assert not judgement.unchecked, func
            assert not judgement.mismatch or judgement.mismatch.evidence.get("known_defect"), func


def norms_of_a_gpu():
    (x, gradient), (weight, bias, mean) = torch.randn(2, 2, 3, 400), torch.randn(3, 3)
    inverse, none, counts = weight.abs(), torch.empty(0, dtype=torch.uint8), torch.tensor([500, 300], dtype=torch.int32)
    running, row = (bias.clone(), inverse.clone()), torch.randn(3, 400)
    yield aten.cudnn_batch_norm.default, x, weight, bias, *running, True, 0.1, 1e-5
    yield aten.cudnn_batch_norm.default, x, weight, bias, *running, False, 0.1, 1e-5
    yield aten.cudnn_batch_norm_backward.default, x, gradient, weight, *running, mean, inverse, 1e-5, none
    yield aten.batch_norm_backward.default, gradient, x, weight, *running, mean, inverse, True, 1e-5, [True] * 3, none
    yield aten.batch_norm_stats.default, x, 1e-5
    yield aten.batch_norm_elemt.default, x, weight, bias, mean, inverse, 1e-5
    yield aten.batch_norm_backward_reduce.default, gradient, x, mean, inverse, weight, True, True, True
    yield aten.batch_norm_backward_elemt.default, gradient, x, mean, inverse, weight, bias, mean, counts
    yield aten._fused_rms_norm.default, x, [3, 400], row, 1e-6
    yield aten._fused_rms_norm_backward.default, gradient, x, [3, 400], torch.rand(2, 1, 1), row, [True] * 2


@pytest.mark.parametrize("number", range(10))
def test_each_output_of_a_gpus_norm_is_held_to_the_undivided_reference(number):
    func, *args = list(norms_of_a_gpu())[number]
    op = operator_of(func)
    call = Call(op, op.bind(tuple(args), {}))
    right = {name: one.float() for name, one in reference.expected_outputs(reference.widen(call, {})).items()}

    def judged(wrong):
        def as_the_kernel(outputs):
            for name, one in outputs.items():
                one.copy_(right[name])
            if wrong:
                outputs[wrong].view(-1)[-1] += 1

        results = tuple(torch.empty_like(right[name]) if name in right else None for name in call.result_names())
        copies = [one.clone() if torch.is_tensor(one) else one for one in args]
        return divided(func, *copies, gives=results if len(results) > 1 else results[0], spoil=as_the_kernel)

    assert_right(judged(None))
    assert [name for name in right if not judged(name).mismatch] == []


def test_results_that_go_to_given_tensors():
    x, statistics = torch.randn(1, 2, 30, 30), [torch.rand(2) for _ in range(4)]
    pooled = {"out": torch.empty(1, 2, 15, 15), "indices": torch.empty(1, 2, 15, 15, dtype=torch.int64)}
    normal = {"out": torch.empty_like(x), "save_mean": torch.empty(2), "save_invstd": torch.empty(2)}
    calls = [
        (aten.max_pool2d_with_indices.out, (x, [2]), pooled),
        (aten.native_batch_norm.out, (x, *statistics, True, 0.1, 1e-5), normal),
        (aten._native_batch_norm_legit.no_stats, (x, None, None, True, 0.1, 1e-5), {}),
        (aten._batch_norm_with_update.default, (x, *statistics, 0.1, 1e-5), {}),
    ]
    assert_twins(calls, in_full, random.Random(0))


def test_a_norm_that_uses_the_statistics_of_half_its_channel_is_found():
    x = torch.randn(2, 1, 2000) + torch.tensor([0.0, 0.1]).view(2, 1, 1)
    _, mean, inverse = aten.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)
    halves = functional.instance_norm(x)
    found = divided(aten.native_batch_norm.default, x, *[None] * 4, True, 0.1, 1e-5, gives=(halves, mean, inverse))
    assert found.mismatch.evidence["output"] == "output 0"


def test_a_half_types_saved_statistics_are_held_to_float32():
    x, (weight, bias) = (torch.randn(2, 2, 600) + 30).bfloat16(), torch.randn(2, 2)
    call = aten.native_batch_norm.default, x, weight, bias, None, None, True, 0.1, 1e-5
    assert_right(divided(*call))
    assert divided(*call, spoil=lambda out: out["2"].mul_(1.02)).mismatch


def test_torchs_own_error_is_what_a_bad_call_raises():
    with low_limit(), pytest.raises((ValueError, RuntimeError), match="running_mean and running_var"):
        judge(aten.native_batch_norm.default, torch.randn(2, 2, 600), None, None, torch.ones(2), None, True, 0.1, 1e-5)


def test_gradients_that_go_to_given_tensors_are_not_passed_over():
    (x, gradient), weight = torch.randn(2, 20, 20), torch.randn(20)
    _, mean, inverse = aten.native_layer_norm(x, [20], weight, weight, 1e-5)
    outs = {"out0": torch.empty_like(x), "out1": torch.empty(20), "out2": torch.empty(20)}
    call = aten.native_layer_norm_backward.out, gradient, x, [20], mean, inverse, weight, weight, [True] * 3
    assert_right(divided(*call, **outs))
    assert divided(*call, spoil=lambda out: out["out1"].add_(1), **outs).mismatch


def test_an_index_may_be_any_of_its_own_windows_maxima():
    x, func = torch.ones(1, 1, 30, 30), aten.max_pool2d_with_indices.default
    values, indices = func(x, [2])
    assert_right(divided(func, x, [2], gives=(values, indices + 31)))
    indices[0, 0, 11, 7] += 2
    assert divided(func, x, [2], gives=(values, indices)).mismatch.evidence["position"] == [0, 0, 11, 7]


def test_a_mask_of_bytes_is_resized():
    mask = torch.randint(100, (1, 1, 30, 30), dtype=torch.uint8)
    assert_twins([(aten.upsample_nearest2d.default, (mask, [47, 41]), {})], in_full, random.Random(0))


def test_unique_is_compared_in_its_own_dtype():
    x = torch.randn(2000).round(decimals=1)
    assert_twins([(aten._unique2.default, (x, True, True, True), {})], in_full, random.Random(0))


@pytest.mark.parametrize(
    ("func", "arguments"),
    [
        (aten._upsample_nearest_exact2d.default, ([47, 47],)),
        (aten.upsample_bilinear2d.default, ([30, 60], False, 1.01, 2.0)),
        (aten.adaptive_max_pool2d.default, ([1, 1],)),
    ],
    ids=["a coordinate that kernels round differently", "a scale that some ignore", "one window"],
)
def test_what_cannot_be_divided_is_not_cleared(func, arguments):
    assert divided(func, torch.randn(1, 1, 30, 30), *arguments).unchecked == Reason.TOO_LARGE


def test_a_window_whose_halo_is_too_large_is_not_cleared(monkeypatch):
    call = aten.avg_pool2d.default, torch.randn(1, 1, 30, 30), [25, 25], [1, 1], [12, 12]
    assert_right(divided(*call))
    monkeypatch.setattr(subject, "_MOST_WITH_HALO", 500)
    assert divided(*call).unchecked == Reason.TOO_LARGE
