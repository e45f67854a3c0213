"""Real FFTs of a batch whose signals differ greatly in size."""

import random

import torch

from tests.indivisible import assert_judged_in_full
from tests.judging import sliced_above

aten = torch.ops.aten


def uneven_batch(shape, device):
    """Nearly constant, as the planes of a neural operator are. Every other signal is a thousand times as large."""
    x = 1 + torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device) / 100
    x[::2] *= 1000
    return x


def assert_uneven_batches_are_judged(device, make_devices):
    for shape in [(16, 421), (16, 128), (6, 1, 1009), (4, 20, 211), (4, 211, 20)]:
        x, dims = uneven_batch(shape, device), list(range(1, len(shape)))
        for func, *args in [
            (aten._fft_r2c.default, x, dims, 1, True),
            (aten._fft_c2r.default, torch.fft.rfftn(x, dim=dims), dims, 2, shape[-1]),
        ]:
            for most in (128, 1 << 20):
                with sliced_above(most):
                    assert_judged_in_full(func, args, {}, make_devices(), random.Random(0))
