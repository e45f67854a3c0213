"""Exact ops with one huge row, or with no pieces at all. 100 elements stand for the most that float64 holds."""

import contextlib
import math
import random
from unittest import mock

import pytest
import torch

import dispatchdbg
from dispatchdbg.model import machine
from dispatchdbg.model.coverage import Reason
from dispatchdbg.ops import chunks
from tests.indivisible import judge_twins
from tests.judging import StandInDevices, assert_right, held_up_to, judge, planted, sliced_above
from tests.replaying import replay_here

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def _small_limits():
    with sliced_above(16), held_up_to(100):
        yield


def rows_with_ties(dtype, nans):
    x = (torch.randn(2, 500, generator=torch.Generator().manual_seed(0)) * 20).round().to(dtype)
    if nans:
        x[0, 77] = x[0, 300] = math.nan
    return x


def selections(x):
    row, out = x[0], {"values": x.new_empty(0), "indices": x.new_empty(0, dtype=torch.long)}
    yield aten.sort.default, (x,), {}
    yield aten.sort.stable, (x.T,), {"stable": True, "dim": 0, "descending": True}
    yield aten.sort.values, (row,), out
    for k in (1, 40, 500):
        yield aten.topk.default, (x, k), {}
        yield aten.topk.default, (row, k, 0, False, False), {}
        yield aten.kthvalue.default, (x.T, k, 0, True), {}
    for func in (aten.argmax.default, aten.argmin.default, aten.median.default):
        yield func, (x.T,), {}
    for func in (aten.argmin.default, aten.max.dim, aten.min.dim, aten.median.dim):
        yield func, (x, 1), {}


def movements(x):
    row, mask = x[0], x > 3
    index = torch.randint(500, (300,), generator=torch.Generator().manual_seed(0)).to(x.device)
    yield aten.nonzero.default, (x.T,), {}
    yield aten.nonzero.default, (mask.view(5, 10, 20),), {}
    yield aten.masked_select.default, (x, mask[0]), {}
    yield aten.index.Tensor, (x.T, [mask.T]), {}
    yield aten.index.Tensor, (row, [index]), {}
    yield aten.take.default, (x, index), {}
    yield aten.masked_scatter_.default, (x, mask, x.flip(0)), {}
    yield aten.index_put_.default, (row, [index], x[1, :300]), {}
    yield aten.scatter.value, (row, 0, index, 2), {}
    yield aten.roll.default, (row, [7]), {}
    yield aten.split_with_sizes_copy.default, (row, [100, 400]), {}
    yield aten._chunk_cat.default, ([x, row], 0, 2), {}
    yield aten.bincount.default, (index,), {}
    yield aten.count_nonzero.dim_IntList, (x, [0, 1]), {}
    yield aten.randperm.default, (500,), {"device": x.device}


@pytest.mark.parametrize("devices", [None, StandInDevices(16)], ids=["cpu", "accelerator"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32], ids=str)
def test_one_wrong_element_is_found(dtype, devices):
    x, chooser = rows_with_ties(dtype, nans=False), random.Random(0)
    for func, args, kwargs in (*selections(x), *movements(x)):
        with mock.patch.object(chunks, "judge", wraps=chunks.judge) as by_chunks:
            *healthy, faulty = judge_twins(func, args, kwargs, devices, chooser)
        assert by_chunks.called, func
        for judgement in healthy:
            assert (judgement.unchecked, judgement.mismatch, judgement.sampled) == (None, None, False), func
        assert faulty.mismatch, func


def test_nans_raise_no_alarm_and_must_be_chosen():
    x = rows_with_ties(torch.float32, nans=True)
    for func, args, kwargs in (*selections(x), *movements(x)):
        assert_right(judge(func, *args, **kwargs))
    assert judge(aten.argmin.default, x[0], gives=x[0].nan_to_num().argmin()).mismatch


def test_results_that_agree_with_each_other_can_still_be_wrong():
    x = rows_with_ties(torch.float32, nans=False)[0]
    order = x.argsort(stable=True)
    tie = int((x[order].diff() == 0).nonzero()[0])

    def swapped(first, second):
        changed = order.clone()
        changed[[first, second]] = order[[second, first]]
        return changed

    def given(func, *args, indices, **kwargs):
        return judge(func, x, *args, gives=(x[indices], indices), **kwargs)

    assert_right(given(aten.sort.default, indices=swapped(tie, tie + 1)))
    assert given(aten.sort.stable, stable=True, indices=swapped(tie, tie + 1)).mismatch
    assert given(aten.sort.default, indices=swapped(15, 400)).mismatch
    assert given(aten.sort.default, indices=order.index_fill(0, torch.tensor(tie), order[tie + 1])).mismatch
    assert given(aten.topk.default, 40, 0, False, indices=order[1:41]).mismatch
    assert given(aten.kthvalue.default, 200, indices=order[260]).mismatch
    assert judge(aten.argmax.default, x, gives=x[: x.argmax()].argmax()).mismatch
    assert judge(aten.median.default, x, gives=x.median() + 0.5).mismatch
    assert judge(aten.nonzero.default, x, gives=x[:-9].nonzero()).mismatch


def test_any_of_the_values_written_to_one_place_may_stay():
    x, index, values = torch.zeros(500), torch.tensor([7, 7]), torch.tensor([1.0, 2.0])
    for stays, is_right in ((1.0, True), (2.0, True), (3.0, False)):
        judgement = judge(aten.index_put.default, x, [index], values, gives=x.index_fill(0, index, stays))
        assert (judgement.unchecked, not judgement.mismatch) == (None, is_right)


def test_a_host_that_is_short_of_memory_leaves_it_unchecked():
    with mock.patch.object(machine, "free_memory", lambda: 1000):
        assert judge(aten.roll.default, torch.ones(500), [1]).unchecked == Reason.TOO_LARGE
        assert_right(judge(aten.nonzero.default, torch.ones(500)))


@pytest.mark.parametrize("healthy", [False, True])
def test_bisect_names_the_first_wrong_result(path, healthy):
    def wraps_around(result, _):
        return result % 256

    with contextlib.nullcontext() if healthy else planted(aten.nonzero.default, wraps_around):
        with dispatchdbg.trace(path):
            torch.ones(500).nonzero()
        found = replay_here(path)
    assert found.verdict == ("clean" if healthy else "found")
    assert [finding.evidence["region"][0][0] for finding in found.findings] == [256] * (not healthy)
