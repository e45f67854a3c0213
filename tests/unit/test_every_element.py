"""Every element of a large call. The CPU stands in for the accelerator, and 64 elements for a piece."""

import gc
import math
import random
import weakref
from unittest import mock

import pytest
import torch

import dispatchdbg
from dispatchdbg.ops import reference, stock
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.comparison import Comparison
from dispatchdbg.ops.operator import operator_of
from dispatchdbg.ops.reference_devices import ReferenceDevices
from dispatchdbg.ops.subject import Subject
from dispatchdbg.ops.tolerance import Tolerance
from tests.indivisible import assert_judged_in_full, assert_long_indexed_sums_are_judged, calls, only_on_a_gpu
from tests.judging import StandInDevices, assert_right, held_up_to, judge, planted, sliced_above

aten = torch.ops.aten


@pytest.mark.parametrize(
    "make", [lambda: StandInDevices(256), lambda: ReferenceDevices(math.inf)], ids=["accelerator", "cpu"]
)
def test_one_wrong_element_is_found_in_calls_that_have_no_independent_axis(make):
    chooser = random.Random(0)
    with sliced_above(128):
        for func, args, kwargs in calls("cpu"):
            assert_judged_in_full(func, args, kwargs, make(), chooser)


@pytest.mark.parametrize(
    "make", [lambda: StandInDevices(256), lambda: ReferenceDevices(math.inf)], ids=["accelerator", "cpu"]
)
def test_indexed_sums_that_are_too_long_to_hold_are_divided(make):
    assert_long_indexed_sums_are_judged("cpu", make)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_lost_sum_of_very_many_terms_is_found(dtype):
    torch.manual_seed(0)
    table, places, terms = torch.zeros(2, dtype=dtype), torch.randint(2, (400_000,)), torch.randn(400_000).to(dtype)
    right = table.double().index_add(0, places, terms.double()).to(dtype)
    with sliced_above(4096), held_up_to(300_000):
        healthy, lost = (
            judge(aten.index_add.default, table, 0, places, terms, gives=gives, devices=ReferenceDevices(math.inf))
            for gives in (right, table)
        )
    assert_right(healthy)
    assert lost.mismatch


def test_the_ranges_of_a_softmax_get_the_total_of_their_own_row():
    torch.manual_seed(0)
    x = torch.randn(2, 3000)
    shared_gradient, weights, x[1, 5] = torch.randn(3000).expand(2, -1), x.softmax(1), math.inf
    with sliced_above(128):
        for devices in (StandInDevices(256), ReferenceDevices(math.inf)):
            backward = aten._softmax_backward_data.default
            assert_right(judge(backward, shared_gradient, weights, 1, torch.float32, devices=devices))
            for func in (aten._softmax.default, aten._log_softmax.default):
                assert_right(judge(func, x, 1, False, devices=devices))


def test_ops_with_no_cpu_kernel_are_divided_too():
    for func, *args in only_on_a_gpu(torch.randn):
        call = Call(op := operator_of(func), op.bind(args, {}))
        wide = reference.widen(call, {})
        claims = reference.claims_for(wide, {name: torch.zeros(()) for name in call.result_names()})
        results = [claim.expected.to(call.get("out_dtype", torch.float32)) for claim in claims.values()]
        gives = tuple(results) if len(results) > 1 else results[0]
        with sliced_above(128), held_up_to(1000):
            assert_right(judge(func, *args, gives=gives, devices=StandInDevices(256)))
            results[-1].view(-1)[-1] += 100
            assert judge(func, *args, gives=gives, devices=StandInDevices(256)).mismatch, func


def test_the_host_does_not_retrace_a_long_scan_that_rounding_explains():
    terms = torch.randn(5000, generator=torch.Generator().manual_seed(0))
    with sliced_above(128), mock.patch.object(Tolerance, "_measure_slow_scale", return_value=False) as measure:
        assert_right(judge(aten.cumsum.default, terms, 0, devices=StandInDevices(256)))
    measure.assert_not_called()


def test_a_sample_of_them_raises_no_alarm():
    with sliced_above(128):
        judgements = [judge(func, *args, **kwargs) for func, args, kwargs in calls("cpu")]
    for judgement in judgements:
        assert_right(judgement)
    assert sum(judgement.sampled for judgement in judgements) > len(judgements) / 2


def test_the_finding_names_the_element_and_its_place_in_a_list():
    tensors = [torch.ones(size) for size in (10, 900, 900, 10)]
    with sliced_above(64):
        found = judge(
            aten._foreach_mul_.Scalar,
            tensors,
            2.0,
            spoil=lambda out: out["self[2]"][555].zero_(),
            devices=StandInDevices(256),
        )
    assert (found.mismatch.evidence["output"], found.mismatch.evidence["position"]) == ("self[2]", [555])


def test_the_accelerator_gets_an_optimizers_list_as_a_few_long_tensors():
    def lengths_of_lists(scalars):
        tensors, first_look = [torch.ones(40) for _ in scalars], Comparison.first_look
        with sliced_above(64), mock.patch.object(Comparison, "first_look", autospec=True) as spy:
            spy.side_effect = first_look
            assert_right(judge(aten._foreach_mul_.ScalarList, tensors, scalars, devices=StandInDevices(256)))
        return [len(made.args[0].call.first) for made in spy.call_args_list]

    assert lengths_of_lists([2.0] * 50) == [1] * 5
    assert lengths_of_lists([2.0] * 49 + [3.0]) == [12, 12, 12, 12, 2]


def test_the_shadow_sees_a_kernel_that_is_replaced_as_another_is_withdrawn(path):
    x = torch.ones(3)
    with dispatchdbg.trace(path, shadow=True) as recording:
        with torch.library._scoped_library("withdrawn", "FRAGMENT") as library:
            library.define("twice(Tensor x) -> Tensor")
            library.impl("twice", lambda x: x * 2, "CPU")
            x.tanh()
        with planted(aten.tanh.default, lambda result, _: result + 1):
            x.tanh()
    assert [finding.op for finding in recording.report.findings] == ["aten.tanh.default"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [(1, 3, 224, 224), (2, 1, 225, 31), (1, 1, 9, 40, 101)], ids=str)
def test_the_grid_of_the_identity_is_right_near_its_centre(dtype, size):
    theta = torch.eye(len(size) - 2, len(size) - 1, dtype=dtype).repeat(size[0], 1, 1)
    for corners in (True, False):
        assert_right(judge(aten.affine_grid_generator.default, theta, size, corners))
    assert judge(
        aten.affine_grid_generator.default, theta, size, True, gives=aten.affine_grid_generator(theta * 1.2, size, True)
    ).mismatch


def test_a_claim_about_each_element_names_its_place_in_the_whole_output():
    pooled = aten.max_pool2d_with_indices(torch.randn(6, 8, 8, 8), 2)
    with sliced_above(64):
        spoiled = {"spoil": lambda out: out["0"][4, 5, 2, 3].add_(9), "devices": StandInDevices(256)}
        found = judge(aten.max_unpool2d.default, *pooled, [8, 8], **spoiled)
    assert found.mismatch.evidence["position"] == [4, 5, 2, 3]


def test_a_factory_does_not_hold_the_tensor_that_gives_its_dtype():
    like = torch.zeros(()).expand(1 << 20, 1 << 20)
    assert_right(judge(aten.new_ones.default, like, [3, 4]))
    assert judge(aten.new_ones.default, like, [3, 4], spoil=lambda out: out["0"][1].zero_()).mismatch


@pytest.mark.parametrize("norm_first", [True, False])
def test_a_fused_layer_may_use_either_form_of_gelu_and_no_other(norm_first):
    torch.manual_seed(0)
    x, layer = (
        torch.randn(3, 9, 32),
        torch.nn.TransformerEncoderLayer(32, 4, 64, 0, batch_first=True, norm_first=norm_first),
    )
    names = ["self_attn", "norm1", "norm2", "linear1", "linear2"]
    weights = [one.detach() for name in names for one in layer.get_submodule(name).parameters()]
    arguments = (x, 32, 4, *weights[:4], True, norm_first, 1e-5, *weights[4:])
    for activation, is_right in [
        (torch.nn.functional.gelu, True),
        (lambda hidden: torch.nn.functional.gelu(hidden, approximate="tanh"), True),
        (lambda hidden: hidden * torch.sigmoid(1.702 * hidden), False),
    ]:
        layer.activation = activation
        judgement = judge(aten._transformer_encoder_layer_fwd.default, *arguments, gives=layer(x).detach())
        assert (judgement.unchecked, judgement.note, not judgement.mismatch) == (None, None, is_right)


def test_the_cpu_counts_what_each_piece_reads_again():
    image, grid = torch.randn(1, 1, 30, 30), torch.randn(1, 50, 50, 2)
    with sliced_above(64):
        small, large = (
            judge(aten.grid_sampler_2d.default, one, grid, 0, 0, False, devices=ReferenceDevices(allowance=10_000))
            for one in (image[..., :5, :5], image)
        )
    assert (small.sampled, large.sampled) == (False, True)


def test_the_cpu_checks_in_full_only_while_its_allowance_lasts():
    devices, x = ReferenceDevices(allowance=2500), torch.ones(1000)
    with sliced_above(64):
        assert [judge(aten.neg.default, x, devices=devices).sampled for _ in range(3)] == [False, False, True]


def test_an_inf_in_one_piece_explains_found_inf_for_all():
    def unscale(overflowed, **how):
        gradients = [torch.ones(1000), torch.ones(1000)]
        gradients[1][333] = math.inf if overflowed else 1
        func = aten._amp_foreach_non_finite_check_and_unscale_.default
        return judge(func, gradients, torch.zeros(1), torch.tensor([0.5]), **how)

    with sliced_above(64):
        for devices in (None, StandInDevices(256)):
            assert_right(unscale(True, devices=devices))
            assert_right(unscale(False, devices=devices))
        assert unscale(True, devices=devices, spoil=lambda outputs: outputs["found_inf"].zero_()).mismatch


class Faulty(StandInDevices):
    """Its float64 `neg` fails in some way, which the CPU's does not."""

    def __init__(self, fault):
        super().__init__(1 << 20)
        working = self.accelerator.working

        def planting():
            return planted(aten.neg.default, fault) if fault else working()

        self.accelerator.working = planting


def test_a_suspicion_that_the_cpu_does_not_confirm_is_no_finding():
    with sliced_above(64):
        judgement = judge(aten.neg.default, torch.ones(1000), devices=Faulty(lambda result, x: result + 1))
    assert_right(judgement)
    assert judgement.sampled and "the CPU did not confirm" in judgement.note


def test_the_cpu_finds_a_fault_that_the_accelerator_shares():
    def shared(result, *_):
        return result + 1

    x = torch.ones(1000)
    with sliced_above(64):
        assert judge(aten.neg.default, x, gives=shared(-x), devices=Faulty(shared)).mismatch


@pytest.mark.parametrize(("room", "sampled"), [(1 << 18, False), (1000, True)])
def test_short_memory_makes_pieces_smaller_and_then_a_sample(room, sampled):
    def run_out(result, x):
        if x.numel() > room:
            raise torch.OutOfMemoryError("out of memory")
        return result

    with sliced_above(1 << 16):
        judgement = judge(aten.neg.default, torch.ones(1 << 20), devices=Faulty(run_out))
    assert_right(judgement)
    assert judgement.sampled == sampled == ("its memory is short" in (judgement.note or ""))


def test_slow_float64_leaves_large_products_to_a_sample():
    devices, x = StandInDevices(1 << 12), torch.randn(100, 100)
    devices.accelerator.slowdown, devices.accelerator._multiplications_a_second = 64, 1e6
    with sliced_above(64):
        product, plain = judge(aten.mm.default, x, x, devices=devices), judge(aten.neg.default, x, devices=devices)
    assert product.sampled and "64 times slower" in product.note and not plain.sampled


def test_a_replaced_kernel_is_not_its_own_reference():
    def spoil(result, *_):
        result[result == -777] = 0
        return result

    stock.remember()
    with sliced_above(64), planted(aten.neg.default, spoil):
        found = judge(aten.neg.default, torch.arange(1000.0), devices=ReferenceDevices(math.inf))
    assert found.mismatch.evidence["position"] == [777]


@pytest.mark.parametrize("wrong", [3.0, math.nan, math.inf])
@pytest.mark.parametrize("func", [aten.mul.Tensor, aten.mm.default, aten.maximum.default], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_first_look_clears_no_wrong_element(func, wrong, dtype):
    torch.manual_seed(0)
    devices, (left, right) = StandInDevices(512), torch.randn(2, 64, 64, dtype=dtype)
    with sliced_above(64):
        assert_right(judge(func, left, right, devices=devices))
        assert not devices.accelerator.needing_noise
        found = judge(func, left, right, spoil=lambda out: out["0"][37, 21].add_(wrong), devices=devices)
    assert found.mismatch.evidence["position"] == [37, 21]


@pytest.mark.parametrize("size", [1e15, 1e-15])
def test_products_whose_squares_float32_cannot_hold_are_still_judged(size):
    torch.manual_seed(0)
    left, right = torch.randn(2, 64, 64, dtype=torch.bfloat16) * size
    with sliced_above(64):
        healthy = judge(aten.mm.default, left, right, devices=(devices := StandInDevices(512)))
        devices.accelerator.needing_noise.clear()
        faulty = judge(
            aten.mm.default, left, right, spoil=lambda out: out["0"][37, 21].add_(3 * size**2), devices=devices
        )
    assert not (healthy.mismatch or healthy.sampled) and faulty.mismatch.evidence["position"] == [37, 21]


def test_a_weight_gradient_is_cleared_in_partial_sums_and_blamed_in_pieces():
    def gradient(**how):
        geometry = ([1, 1], [1, 1], [1, 1], False, [0, 0], 1, [False, True, False])
        return judge(aten.convolution_backward.default, upstream, x, weight, None, *geometry, devices=devices, **how)

    (upstream, x), weight, devices = torch.randn(2, 16, 6, 8, 8), torch.randn(6, 6, 3, 3), StandInDevices(1024)
    with sliced_above(128), mock.patch.object(Subject, "take", autospec=True, side_effect=Subject.take) as take:
        assert_right(gradient())
        take.reset_mock()  # of the glance at a first call
        assert_right(gradient())
        assert not take.called
        found = gradient(spoil=lambda out: out["1"][4, 2, 1, 1].add_(0.01))
    assert found.mismatch.evidence["position"] == [4, 2, 1, 1]


def test_partial_sums_allow_for_a_running_total_that_cancels_late():
    left, right = torch.full((1 << 18,), 0.1), torch.tensor([3.0, -1.0, -1.0, -1.0]).repeat_interleave(1 << 16)
    in_order = torch.tensor((left * right).numpy().cumsum()[-1])  # numpy keeps its total in float32
    with sliced_above(512):
        assert not judge(aten.dot.default, left, right, gives=in_order).mismatch
        assert judge(aten.dot.default, left, right, gives=in_order + 2000).mismatch


@pytest.mark.parametrize(
    ("func", "lists", "rest"), [(aten._foreach_lerp_.Scalar, 2, (0.1,)), (aten._foreach_addcdiv_.Scalar, 3, (-0.3,))]
)
def test_an_update_that_cancels_is_cleared_at_first_look_unless_it_is_wrong(func, lists, rest):
    def update(**how):
        torch.manual_seed(0)
        return judge(func, *(list(torch.randn(2, 4000)) for _ in range(lists)), *rest, devices=devices, **how)

    devices = StandInDevices(512)
    with sliced_above(64):
        assert_right(update())
        assert not devices.accelerator.needing_noise
        assert update(spoil=lambda out: out["self[1]"][77].add_(1e-4)).mismatch.evidence["position"] == [77]


def test_a_long_product_whose_sampled_terms_are_zero_is_still_judged():
    torch.manual_seed(0)
    left, right = torch.randn(16, 1024, dtype=torch.bfloat16), torch.randn(1024, 16, dtype=torch.bfloat16)
    left[:, ::4] = 0
    with sliced_above(64):
        assert_right(judge(aten.mm.default, left, right, devices=StandInDevices(1 << 14)))
        spoiled = judge(
            aten.mm.default, left, right, spoil=lambda out: out["0"][7, 5].add_(20), devices=StandInDevices(1 << 14)
        )
    assert spoiled.mismatch.evidence["position"] == [7, 5]


def test_a_piece_that_needed_noise_is_freed_at_once():
    def watched(*args):
        claims = claims_for(*args)
        storages.extend(weakref.ref(claim.expected.untyped_storage()) for claim in claims.values())
        return claims

    storages, claims_for = [], reference.claims_for
    devices, x = StandInDevices(512), torch.randn(64, 64) + 100
    gc.disable()
    try:
        with sliced_above(256), mock.patch.object(reference, "claims_for", watched):
            assert_right(judge(aten.native_group_norm.default, x, None, None, 64, 64, 1, 1, 1e-5, devices=devices))
        assert devices.accelerator.needing_noise and not any(storage() is not None for storage in storages)
    finally:
        gc.enable()


@pytest.mark.parametrize("devices", [None, StandInDevices(512)], ids=["cpu", "accelerator"])
@pytest.mark.parametrize("func", [aten.mm.default, aten.add_.Tensor], ids=str)
def test_a_check_keeps_no_tensor_alive(func, devices):
    """Otherwise a shadowed program would hold its activations until Python's next collection."""
    left = torch.rand(64, 64)
    storage = weakref.ref(left.untyped_storage())
    gc.disable()
    try:
        with sliced_above(256):
            assert_right(judge(func, left, torch.rand(64, 64), devices=devices))
        del left
        assert storage() is None
    finally:
        gc.enable()
