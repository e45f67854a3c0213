"""A huge call that has no pieces is held whole, if the host's memory allows."""

import math
import random

import pytest
import torch

import dispatchdbg
from dispatchdbg.model import machine
from dispatchdbg.model.coverage import Reason
from dispatchdbg.ops import reference, subject
from dispatchdbg.ops.reference_devices import ReferenceDevices
from tests.indivisible import assert_undivided_calls_are_judged, judge_twins, undivided_calls
from tests.judging import StandInDevices, assert_right, judge, planted, sliced_above
from tests.replaying import replay_here

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def _low_limit(monkeypatch):
    monkeypatch.setattr(reference, "MOST_WHOLE", 500)
    monkeypatch.setattr(subject, "_MOST_WITH_HALO", 500)


@pytest.mark.parametrize("make", [ReferenceDevices, lambda: StandInDevices(256)], ids=["cpu", "accelerator"])
def test_every_element_is_checked(make):
    assert_undivided_calls_are_judged("cpu", make)


def test_a_piece_whose_halo_is_huge_is_held(monkeypatch):
    call = aten.avg_pool2d.default, (torch.randn(1, 1, 30, 30), [25, 25], [1, 1], [12, 12]), {}
    with sliced_above(120):
        healthy, _, faulty = judge_twins(*call, ReferenceDevices(math.inf), random.Random(0))
        monkeypatch.setattr(machine, "free_memory", lambda: 10_000)
        unchecked, *_ = judge_twins(*call, ReferenceDevices(math.inf), random.Random(0))
    assert_right(healthy)
    assert faulty.mismatch
    assert unchecked.unchecked == Reason.TOO_LARGE


def test_a_sparse_update_of_a_huge_table_is_checked():
    gradient = torch.randn(100, 8).index_fill(0, torch.arange(3, 100), 0).to_sparse(1)
    call = aten.add_.Tensor, (torch.randn(100, 8), gradient), {"alpha": -0.1}
    healthy, _, faulty = judge_twins(*call, ReferenceDevices(), random.Random(0))
    assert_right(healthy)
    assert faulty.mismatch


def test_a_host_that_is_short_of_memory_clears_nothing(monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 10_000)
    for func, *args in undivided_calls("cpu"):
        judgements = judge_twins(func, args, {}, ReferenceDevices(), random.Random(0))
        assert {one.unchecked for one in judgements} == {Reason.TOO_LARGE}, func


def test_memory_is_needed_for_the_copies_and_for_each_rank(monkeypatch):
    signal = torch.randn(1000, dtype=torch.complex64)
    in_float64 = 2 * 2 * signal.nbytes
    monkeypatch.setattr(machine, "free_memory", lambda: 8 * in_float64)
    assert judge(aten._fft_c2c.default, signal, [0], 0, True).unchecked == Reason.TOO_LARGE
    monkeypatch.setattr(machine, "free_memory", lambda: 20 * in_float64)
    assert_right(judge(aten._fft_c2c.default, signal, [0], 0, True))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert judge(aten._fft_c2c.default, signal, [0], 0, True).unchecked == Reason.TOO_LARGE


@pytest.mark.parametrize("healthy", [False, True])
def test_an_lstm_with_a_large_workspace_is_bisected(path, healthy):
    def spoil(results, x, *_):
        results[0][3, 1, 2] += 0 if healthy else 0.5
        return results

    lstm = torch.nn.LSTM(4, 4)
    with planted(aten.mkldnn_rnn_layer.default, spoil):
        with dispatchdbg.trace(path):
            lstm(torch.randn(6, 3, 4))[0].sum().backward()
        report = replay_here(path)
    assert report.verdict == ("clean" if healthy else "found")
    assert [one.op for one in report.findings[:1]] == ["aten.mkldnn_rnn_layer.default"] * (not healthy)


@pytest.mark.parametrize(("option", "left_out"), [("shadow", []), ("spot_check", [Reason.TOO_LARGE])])
def test_a_spot_check_does_not_stall_for_it(path, option, left_out):
    signal = torch.randn(1000, dtype=torch.complex64)
    with dispatchdbg.trace(path, **{option: True}) as recording:
        torch.fft.fft(signal)
    assert [one.reason for one in recording.report.coverage.unchecked_ops] == left_out
    assert recording.report.coverage.checked == 1 - len(left_out)
