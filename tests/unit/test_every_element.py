"""Every element of a large call. The CPU stands in for the accelerator, and 64 elements for a piece."""

import gc
import math
import random
import weakref

import pytest
import torch

from dispatchdbg.ops import stock
from dispatchdbg.ops.reference_devices import ReferenceDevices
from tests.indivisible import calls, judge_twins
from tests.judging import StandInDevices, assert_right, judge, planted, sliced_above

aten = torch.ops.aten


@pytest.mark.parametrize(
    "make", [lambda: StandInDevices(256), lambda: ReferenceDevices(math.inf)], ids=["accelerator", "cpu"]
)
def test_one_wrong_element_is_found_in_calls_that_have_no_independent_axis(make):
    chooser = random.Random(0)
    with sliced_above(128):
        for func, args, kwargs in calls("cpu"):
            *healthy, faulty = judge_twins(func, args, kwargs, make(), chooser)
            for judgement in healthy:
                assert (judgement.unchecked, judgement.mismatch, judgement.sampled) == (None, None, False), func
            assert faulty.mismatch, func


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
