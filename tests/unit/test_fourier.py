"""The tolerance of an FFT."""

import math
from unittest import mock

import pytest
import torch

from dispatchdbg.ops import sensitivity
from dispatchdbg.ops.reference_devices import ReferenceDevices
from tests.fourier import assert_uneven_batches_are_judged, uneven_batch
from tests.judging import StandInDevices, judge, sliced_above

aten = torch.ops.aten


def test_a_wrong_fft_is_found_with_no_noise():
    with mock.patch.object(sensitivity, "by_noise") as by_noise:
        found = judge(aten._fft_r2c.default, torch.randn(1009), [0], 0, True, spoil=lambda out: out["0"][7].add_(0.1))
    assert found.mismatch.evidence["position"] == [7] and not by_noise.called


def test_signals_of_very_different_sizes_are_judged():
    assert_uneven_batches_are_judged("cpu", lambda: StandInDevices(1 << 12))


@pytest.mark.parametrize(("length", "is_right"), [(421, True), (420, False)])
@pytest.mark.parametrize("most", [128, 1 << 20], ids=["in pieces", "whole"])
def test_two_signals_may_share_their_roundings_only_where_a_length_has_a_large_prime_factor(length, is_right, most):
    x = uneven_batch((8, length), "cpu")
    both = torch.fft.rfft(x[:, None])
    both[1::2] += both[::2].abs().amax() * 2.0**-24  # one rounding of the large signals, in the small ones

    def judged(result):
        with sliced_above(most):
            return judge(
                aten._fft_r2c.default, x[:, None], [1, 2], 0, True, gives=result, devices=ReferenceDevices(math.inf)
            )

    assert (not judged(both).mismatch) == is_right
    both[3, 0, 100] += 1
    assert judged(both).mismatch


@pytest.mark.parametrize(
    ("shape", "mean"), [((2, 60, 50, 70), 0), ((4, 3, 100, 100), 100), ((3, 224, 224), 0)], ids=str
)
def test_a_large_mean_is_rounded_along_every_transformed_dimension(shape, mean):
    x, dims = torch.rand(shape) + mean, list(range(len(shape)))
    assert judge(aten._fft_r2c.default, x, dims, 0, True).divergence < 1
    error = float(x.sum()) / 1000
    assert judge(aten._fft_r2c.default, x, dims, 0, True, spoil=lambda out: out["0"][1, 2, 3].add_(error)).mismatch
