"""Calls in which elements lie exactly on a step, each with a result that no rounding could give."""

import torch

from tests.judging import assert_right, judge

aten = torch.ops.aten
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def flip(result):
    return result.logical_not_()


def shift(amount):
    return lambda result: result.add_(amount)


def calls(device, dtype):
    """(op, arguments, how to spoil its result)"""
    x, whole = (torch.rand(64) + 1).to(device, dtype), torch.arange(1, 17).to(device, dtype)
    tenths = torch.full((64,), 0.1, dtype=torch.float64).to(device, dtype)
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        op = getattr(aten, name)
        yield op.Tensor, (x, x.clone()), flip
        yield op.Scalar, (tenths, 0.1), flip
        yield op.Tensor, (tenths, torch.tensor(0.1, dtype=torch.float64)), flip
        yield op.Tensor, (torch.arange(2**24, 2**24 + 8, device=device), torch.full((8,), 2.0**24, device=device)), flip
    for amount in (-1, 1, 10):
        for op in (aten.floor, aten.ceil, aten.trunc):
            yield op.default, (whole,), shift(amount)
        yield aten.round.default, (whole + 0.5,), shift(amount)
        yield aten.bucketize.Tensor, (whole, whole), shift(amount)
        yield aten.searchsorted.Tensor, (whole, whole), shift(amount)
    yield aten.frac.default, (whole,), shift(1)
    yield aten.hardtanh_backward.default, (x, torch.full_like(x, 6), 0, 6), shift(1)
    yield aten.threshold_backward.default, (x, tenths, 0.1), shift(5)
    for amount in (-10, -1, 1, 10):
        yield aten.fmod.Tensor, (whole * 4, torch.tensor(4.0)), shift(4 * amount)
        yield aten.floor_divide.default, (whole * 0.25, torch.full_like(whole, 0.25)), shift(amount)
        yield aten.remainder.Scalar, (whole, 1.0), shift(amount)
    for pool, size in ((aten.max_pool2d_with_indices, [2, 2]), (aten.adaptive_max_pool2d, [2, 2])):
        yield pool.default, (torch.ones_like(whole).view(1, 1, 4, 4), size), lambda both: (both[0], both[1] * 0)
    between_pixels = (whole.view(1, 1, 4, 4), whole.new_zeros(1, 1, 1, 2), 1, 0, False)
    yield aten.grid_sampler_2d.default, between_pixels, lambda result: result.fill_(8.5)
    if dtype.itemsize > 2:
        yield aten.floor_divide.default, (whole, torch.ones_like(whole)), shift(-0.5)
        yield aten.histc.default, (whole, 15, 1, 16), shift(10)


def assert_only_possible_values_pass(device, dtype):
    torch.manual_seed(0)
    for op, arguments, spoil in calls(device, dtype):
        healthy = judge(op, *arguments)
        assert_right(healthy)
        assert healthy.note is None, (op, healthy)
        assert judge(op, *arguments, gives=spoil(op(*arguments))).mismatch, (op, arguments)


def assert_divisions_pass(op, device, dtype):
    counts = torch.arange(-300, 3000, device=device)
    overload = op.default if op is aten.floor_divide else op.Tensor
    for step in (0.1, 0.25, 7.0, 49.0, 1 / 3, 777.0):
        multiples = (counts.double() * step).clamp(max=6e4).to(dtype)
        assert_right(judge(op.Scalar, multiples, step))
        assert_right(judge(overload, multiples, torch.tensor(step, dtype=torch.float64)))
        assert_right(judge(overload, multiples, torch.full_like(multiples, step)))
        assert_right(judge(overload, counts, torch.full_like(multiples, step)))


def assert_any_mode_passes(device):
    votes = torch.tensor([[1, 2, 3, 3, 2], [4, 4, 4, 5, 5]], device=device)

    def answer(values, indices):
        return judge(aten.mode.default, votes, gives=(votes.new_tensor(values), votes.new_tensor(indices)))

    assert_right(judge(aten.mode.default, torch.randint(3, (6, 4096), device=device), 0))
    assert_right(answer([2, 4], [1, 0]))
    assert_right(answer([3, 4], [3, 2]))
    assert answer([1, 4], [0, 0]).mismatch and answer([2, 5], [1, 3]).mismatch and answer([2, 4], [0, 0]).mismatch
