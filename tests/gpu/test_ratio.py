"""The kernel that compares a result with its reference, against the same arithmetic on the CPU."""

import math

import pytest
import torch

from dispatchdbg.devices.cuda import ratio
from dispatchdbg.ops.arithmetic import worst_exact_ratio, worst_ratio


def on_both(actual, expected, terms):
    assert ratio.kernel_for(0)
    moved = [(term.cuda() if torch.is_tensor(term) and term.dim() else term, weight) for term, weight in terms]
    on_the_gpu = worst_ratio(actual.cuda(), expected.cuda(), 0.01, moved)
    return float(on_the_gpu), float(worst_ratio(actual, expected, 0.01, terms))


@pytest.mark.parametrize("dtype", ratio.DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (3, 341), (32, 32), (5, 205), (2100, 2051)], ids=str)
def test_it_finds_the_worst_element_wherever_that_is(dtype, shape):
    torch.manual_seed(0)
    expected = torch.randn(shape, dtype=torch.float64)
    by_row, each = torch.rand(shape[0], 1, dtype=torch.float64), torch.rand(shape[::-1]).T
    terms = [(1e-3, 1.0), (None, 1.0), (torch.tensor(0.5), 1e-3), (by_row, 0.02), (each, 0.03)]
    for at in (None, 0, expected.numel() // 2, -1):
        actual = expected.to(dtype, copy=True)
        if at is not None:
            actual.view(-1)[at] -= 7
        ours, right = on_both(actual.T.contiguous().T, expected, terms)
        assert ours == pytest.approx(right, rel=1e-12) and (right > 10) == (at is not None)


@pytest.mark.parametrize("wrong", [math.nan, -math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("side", [0, 1])
def test_a_value_that_is_not_finite_is_never_cleared(wrong, side):
    sides = [torch.ones(100_000, dtype=dtype) for dtype in (torch.bfloat16, torch.float64)]
    assert on_both(*sides, [(1e-30, 1.0)]) == (0, 0)
    sides[side][54_321] = wrong
    assert not any(worst < math.inf for worst in on_both(*sides, [(1e-30, 1.0)]))


@pytest.mark.parametrize("dtype", ratio.DTYPES, ids=str)
def test_an_exact_result_is_cleared_only_if_it_is_equal(dtype):
    tiniest = torch.nextafter(torch.zeros(1, dtype=dtype), torch.ones(1, dtype=dtype)).item()
    expected = torch.tensor([0.0, -math.inf, math.inf, 1.5, tiniest], dtype=dtype).repeat(1000).cuda()
    assert worst_exact_ratio(expected.clone(), expected) == 0
    for at, wrong in enumerate([tiniest, math.inf, 3.0, math.nan, 0.0], 3000):
        actual = expected.clone()
        actual[at] = wrong
        assert not worst_exact_ratio(actual, expected) < math.inf, wrong
