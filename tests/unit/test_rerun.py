"""The shadow holds random ops and sums to a second run, and blames none for numbers that are merely other ones."""

import threading

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from dispatchdbg.ops import rerun
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.check import Check
from dispatchdbg.ops.operator import operator_of
from tests import reruns
from tests.judging import assert_right, judge, planted
from tests.reruns import shadow_findings, swap_two

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", reruns.DRAWS)
def test_a_draw_that_the_op_could_have_made_but_did_not(name, dtype):
    reruns.assert_draw_is_held(name, "cpu", dtype)


def test_a_sum_that_is_all_rounding():
    reruns.assert_cancelling_sum_is_held("cpu")


def test_a_normal_number_that_the_generator_kept_from_an_earlier_draw():
    torch.randn(1)
    assert_right(judge(aten.normal_.default, torch.empty(5), reruns=True))


@pytest.mark.parametrize("meddle", [lambda: torch.rand(1), lambda: torch.manual_seed(7)], ids=["draws", "seeds"])
def test_another_thread_comes_between_the_check_and_the_op(meddle):
    call = Call(operator_of(aten.uniform_.default), {"self": torch.empty(99)})
    check = Check(call, {}, "cpu", reruns=True)
    meddle()
    outputs, state = call.run(), torch.get_rng_state()
    assert_right(check.judge(outputs))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("share", [0.5, 0.99])
def test_other_numbers_from_as_many_draws_are_not_blamed(share):
    def draw_others(outputs):
        outputs["self"].bernoulli_(share, generator=torch.Generator().manual_seed(5))

    assert_right(judge(aten.bernoulli_.float, torch.empty(9999), share, spoil=draw_others, reruns=True))


def test_a_replaced_kernel_is_not_run_again_even_inside_another_op():
    calls = []
    with planted(aten.uniform_.default, lambda result, *_: calls.append(1) or result):
        assert_right(judge(aten.rand.default, [99], spoil=swap_two, reruns=True))
    assert len(calls) == 1


def test_an_op_that_overwrites_its_input():
    shares = torch.rand(99)
    assert_right(judge(aten.bernoulli_.Tensor, shares, shares, reruns=True))


def test_a_result_with_no_room_for_a_second(monkeypatch):
    monkeypatch.setattr(rerun, "_MOST_BYTES", 99)
    assert_right(judge(aten.rand.default, [99], spoil=swap_two, reruns=True))


def test_an_op_that_adds_in_no_fixed_order_may_differ_by_rounding():
    x = torch.randn(2, 2, 16, 8)
    func = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    call = Call(
        op := operator_of(func),
        op.bind((x, x, x, x, *aten._scaled_dot_product_flash_attention_for_cpu(x, x, x), 0.0, False), {}),
    )
    second, outputs = rerun.Rerun(call, ["0"]), call.run()
    outputs["0"].mul_(1 + 2.0**-8)
    assert second.mismatch(outputs) is None
    outputs["0"][1, 0, 3] = 0
    assert second.mismatch(outputs).evidence["region"][:3] == [[1, 2], [0, 1], [3, 4]]


def drop_out():
    return functional.dropout(torch.ones(64, 64), 0.5)


def with_a_stray_write(*args, **kwargs):
    swap_two({"self": (mask := aten.bernoulli_.float(*args, **kwargs))})
    return mask


def test_the_shadow_finds_a_mask_that_was_spoiled_once(path, monkeypatch):
    assert not shadow_findings(path, drop_out)[0]
    monkeypatch.setattr(operator_of(aten.bernoulli_.float), "call", with_a_stray_write)  # the recorder's own call
    (finding,), _ = shadow_findings(path, drop_out)
    assert "on cpu is wrong in 2 of 4,096 elements" in finding.message


def test_a_mode_below_the_recorder_may_change_a_draw(path):
    class Changing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return (with_a_stray_write if func is aten.bernoulli_.float else func)(*args, **(kwargs or {}))

    with Changing():
        assert not shadow_findings(path, drop_out)[0]


def test_the_last_bits_of_a_sum_are_not_blamed():
    def nudge(outputs):
        outputs["0"].mul_(1 + 2.0**-22)

    assert_right(judge(aten.sum.dim_IntList, torch.randn(99, 9), [0], spoil=nudge, reruns=True))


def test_the_shadow_leaves_a_programs_numbers_as_they_are(path):
    def work():
        torch.manual_seed(0)
        x, own = torch.randn(8, 8, requires_grad=True), torch.Generator().manual_seed(1)
        checkpoint(lambda y: torch.native_dropout(y, 0.5, True)[0].square(), x, use_reentrant=False).sum().backward()
        return x.grad, torch.rand(3, generator=own), torch.rand(3), own.get_state(), torch.get_rng_state()

    findings, traced = shadow_findings(path, work)
    assert not findings
    assert all(map(torch.equal, traced, work()))


def test_threads_that_draw_at_once_get_distinct_numbers_and_no_finding(path):
    masks, ones = [], torch.ones(256)

    def draw():
        masks.extend(torch.native_dropout(ones, 0.5, True)[1] for _ in range(40))

    def work():
        threads = [threading.Thread(target=draw) for _ in range(3)]
        for act in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                act(thread)

    assert not shadow_findings(path, work)[0]
    assert len(torch.stack(masks).unique(dim=0)) == 120
