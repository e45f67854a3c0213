import pytest
import torch

from tests import ties
from tests.judging import assert_right, judge


@pytest.mark.parametrize("dtype", ties.DTYPES, ids=str)
def test_at_a_step_only_values_that_the_reference_can_give_pass(dtype):
    ties.assert_only_possible_values_pass("cpu", dtype)


def test_a_quotient_may_round_to_either_side_of_a_whole_number():
    arguments = (torch.ops.aten.div.Tensor_mode, torch.tensor([0.3, 0.6]), torch.tensor([0.1, 0.1]))
    for result in ([3.0, 6.0], [2.0, 5.0]):
        assert_right(judge(*arguments, rounding_mode="floor", gives=torch.tensor(result)))
    assert judge(*arguments, rounding_mode="floor", gives=torch.tensor([4.0, 6.0])).mismatch


@pytest.mark.parametrize("op", [torch.ops.aten.remainder, torch.ops.aten.fmod, torch.ops.aten.floor_divide], ids=str)
@pytest.mark.parametrize("dtype", ties.DTYPES, ids=str)
def test_a_scalar_divisor_may_be_rounded(op, dtype):
    ties.assert_divisions_pass(op, "cpu", dtype)


def test_any_of_the_most_frequent_values_is_a_mode():
    ties.assert_any_mode_passes("cpu")


@pytest.mark.parametrize(
    ("func", "rows", "resized"),
    [
        (torch.ops.aten.upsample_nearest2d.default, 100, 358),
        (torch.ops.aten._upsample_nearest_exact2d.default, 40, 235),
    ],
)
def test_a_coordinate_on_the_border_of_two_pixels_may_take_either(func, rows, resized):
    image = torch.randn(1, 1, rows, 4)
    right = func(image, [resized, 8])
    assert not torch.equal(right.double(), func(image.double(), [resized, 8]))
    assert_right(judge(func, image, [resized, 8]))
    assert judge(func, image, [resized, 8], gives=right.roll(1, 2)).mismatch
    assert judge(func, image, [resized, 8], gives=right.roll(1, 3)).mismatch


@pytest.mark.parametrize(("size", "resized"), [(30, 10), (30, 90)])
def test_a_whole_coordinate_is_no_tie(size, resized):
    func, signal = torch.ops.aten.upsample_nearest1d.default, torch.randn(1, 1, size)
    early = (torch.arange(resized) * size - 1).clamp_min(0) // resized
    assert judge(func, signal, [resized], gives=signal[..., early]).mismatch


def test_nearest_resizes_of_a_long_signal_and_by_scale_factors():
    for func in (torch.ops.aten.upsample_nearest1d, torch.ops.aten._upsample_nearest_exact1d):
        assert_right(judge(func.default, torch.randn(1, 1, 3_000_000), [3_265_306]))
        assert_right(judge(func.vec, torch.randn(1, 2, 100), None, [3.58]))
        assert judge(func.vec, torch.randn(1, 2, 100), [358], None, spoil=lambda out: out["0"].add_(1)).mismatch
