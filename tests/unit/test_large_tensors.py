"""Expanded tensors have billions of elements and cost no memory, and each of their rows can still be wrong alone."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dispatchdbg
from dispatchdbg.model.coverage import Reason
from dispatchdbg.ops.reference_devices import ReferenceDevices
from dispatchdbg.replay.numerics.checker import Checker
from dispatchdbg.replay.runtime.setup import Setup
from tests.judging import assert_right, held_up_to, judge, planted
from tests.replaying import replay_here

aten = torch.ops.aten


class Widest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        wide = [leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf) and leaf.dtype == torch.float64]
        self.elements = max([self.elements, *wide])
        return result


def spoiling(rows, value=0):
    def spoil(result, *_):
        if result.dtype == torch.float32 and len(result) > 2**16:
            result[rows] = value
        return result

    return spoil


def test_slices_find_a_fault_past_a_boundary_and_a_full_check_finds_what_they_miss(path):
    def record():
        with dispatchdbg.trace(path):
            torch.ones(70_000, 64).relu()

    with planted(aten.relu.default, spoiling(slice(2**16, None))):
        record()
        (finding,) = replay_here(path).findings
    assert finding.details[0].endswith(
        "in the slices checked, output[:65536] agrees, output[65536:] differs: the error starts at index 2**16"
    )

    def replay_with_no_allowance(exhaustive):
        setup = Setup((trace := dispatchdbg.load(path)).info, None, [], exhaustive=exhaustive)
        setup.reference_devices = ReferenceDevices(allowance=0)
        (checker := Checker(trace, setup, lambda *_: None)).run()
        return checker.conclusions

    with planted(aten.relu.default, spoiling(20_001)):
        record()
        sampled, *in_full = replay_with_no_allowance(False), replay_with_no_allowance(True), replay_here(path)
    assert (sampled.findings, sampled.coverage.checked, sampled.coverage.sampled) == ([], 2, 2)
    for found in in_full:
        (finding,) = found.findings
        assert (finding.evidence["region"], found.coverage.sampled) == ([[20_001, 20_002], [0, 64]], 0)


@pytest.mark.parametrize("exhaustive", [False, True])
def test_no_float64_copy_of_the_whole(exhaustive):
    x = torch.rand(4200, 1024)
    for func, *args in [(aten.sqrt.default, x), (aten.sqrt_.default, x), (aten.sum.default, x)]:
        with Widest() as widest:
            assert_right(judge(func, *args, exhaustive=exhaustive))
        assert 0 < widest.elements < x.numel() / 3


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("shape", [(2**22 + 5,), (2100, 2100)])
def test_a_lone_nan_or_inf_is_found_wherever_it_is(shape, value):
    def spoil(outputs):
        outputs["0"].view(-1)[1_234_567] = value

    found = judge(aten.neg.default, torch.ones(shape), spoil=spoil)
    assert found.sampled and found.mismatch.evidence["position"] == list(divmod(1_234_567, shape[-1]))[-len(shape) :]


@pytest.mark.parametrize(("rows", "power"), [(slice(2**20, None), 32), (2**19, 31), (2**19 - 1, None), (0, None)])
def test_both_sides_of_each_boundary_are_looked_at(rows, power):
    ones = torch.ones(2**20 + 64, 1, dtype=torch.int8)
    result = -ones
    result[rows] = 0
    found = judge(aten.neg.default, ones.expand(-1, 4096), gives=result.expand(-1, 4096))
    assert found.sampled
    assert power is None or found.mismatch.details[0].endswith(f"the error starts at element 2**{power}")
    assert found.mismatch.evidence["region"][0][0] == getattr(rows, "start", rows)


def test_huge_slices_are_checked_one_at_a_time_or_not_at_all():
    def flip(wrong, width):
        ones = torch.ones(1030, 1, dtype=torch.int8)
        result = ones.index_fill(0, torch.tensor(wrong, dtype=torch.long), 0)
        return judge(aten.flip.default, ones.expand(-1, width), [1], gives=result.expand(-1, width))

    assert_right(flip([], 2**21))
    for row in (0, 1023, 1024, 1029):  # row 1024 starts at element 2**31
        assert flip([row], 2**21).mismatch.evidence["position"][0] == row
    huge = torch.ones(2, 1, dtype=torch.int8).expand(-1, 2**31)
    with held_up_to(2**27):
        assert judge(aten.cummax.default, huge, 1, gives=(huge, huge)).unchecked == Reason.TOO_LARGE


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_reduction_of_everything_is_checked_through_partial_results(dtype):
    x = torch.rand(2**22 + 9).to(dtype)
    for func in (aten.mean.default, aten.linalg_vector_norm.default, aten.max.default):
        judgement = judge(func, x)
        assert_right(judgement)
        assert not judgement.sampled
        assert judge(func, x, gives=func(x) * 1.1).mismatch


@pytest.mark.parametrize("func", [aten.sum.default, aten.mean.default], ids=str)
def test_terms_that_cancel_within_a_partial_result_still_count(func):
    x = torch.nn.functional.layer_norm(torch.randn(2**14 + 1, 256), [256])
    assert_right(judge(func, x))
    spoiled = x.clone()
    spoiled[5] += 1
    assert judge(func, x, gives=func(spoiled)).mismatch


def test_a_large_transposed_convolution_may_have_two_outputs_for_each_group():
    tensors = torch.randn(16, 32, 128, 128), torch.randn(16, 16, 64, 64), torch.randn(16, 2, 4, 4)
    settings = [32], [2, 2], [1, 1], [1, 1], True, [0, 0], 16, [True] * 3
    assert_right(judge(aten.convolution_backward.default, *tensors, *settings))


@pytest.mark.parametrize(("large", "sampled"), [(2**18, False), (2**22, True)])
def test_a_list_is_sampled_by_its_total_size(large, sampled):
    weights = [torch.ones(large), *(torch.ones(8) for _ in range(30))]
    judgement = judge(aten._foreach_mul_.Scalar, weights, 0.5, spoil=lambda outputs: outputs["self[0]"][-1].zero_())
    assert judgement.mismatch and judgement.sampled == sampled
