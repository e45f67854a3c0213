"""A float32 sum of equal terms drifts. That is rounding, and it must not hide a fault."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import dispatchdbg
from tests.algorithms import running_totals
from tests.bench.alarms import opposed
from tests.judging import assert_right, judge
from tests.replaying import replay_here

aten = torch.ops.aten


def padded():
    tokens = torch.randint(1, 50, (30, 300))
    tokens[:, 100:] = 0
    return tokens


def with_a_constant_column(rows, columns):
    return torch.randn(rows, columns).index_fill_(1, torch.tensor([7]), 0.3)


def into_one(terms):
    return aten.index_add.default, torch.zeros(1), 0, torch.zeros(len(terms), dtype=torch.long), terms


STEPS = {
    "bias of a convolution": lambda: nn.Conv2d(3, 5, 3)(torch.randn(16, 3, 96, 96)).mean().backward(),
    "bias of a layer norm": lambda: nn.LayerNorm(24)(torch.randn(9000, 24)).mean().backward(),
    "padding in an embedding": lambda: nn.Linear(24, 1)(nn.Embedding(50, 24)(padded())).mean().backward(),
    "padding in an index": lambda: nn.Parameter(torch.randn(50, 24))[padded()].mean().backward(),
    "zeros in a batch norm": lambda: nn.BatchNorm1d(4)(torch.randn(50_000, 4).relu()),
    "one constant feature": lambda: nn.BatchNorm1d(1000)(with_a_constant_column(2000, 1000)),
    "one row in a bag": lambda: nn.EmbeddingBag(9, 16, mode="sum")(torch.randint(3, (2, 30_000))),
    "constant factors": lambda: nn.Linear(8, 3)(torch.full((9000, 8), 0.3)).mean().backward(),
    "flat image": lambda: functional.avg_pool2d(torch.full((1, 3, 128, 128), 0.1), 128),
    "ramp": lambda: functional.adaptive_avg_pool2d(torch.linspace(0, 1, 2**17).view(8, 4, 64, 64), 3),
    "one pixel sampled often": lambda: (
        functional.grid_sample(
            nn.Parameter(torch.randn(1, 2, 64, 64)), torch.full((1, 64, 64, 2), 0.1), align_corners=False
        )
        .mean()
        .backward()
    ),
    "nearly equal terms": lambda: torch.index_add(*into_one(0.1 + 1e-6 * torch.randn(30_000))[1:]),
    "terms too small to count": lambda: torch.index_add(*into_one((4 * torch.randn(300_000)).exp())[1:]),
    "a peaked softmax": lambda: (3 * torch.randn(250_000, 4)).softmax(0),
    "the norm of a large gradient": lambda: torch.randn(20_000_000).norm(),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", STEPS)
def test_a_healthy_step_is_clean(path, name):
    with dispatchdbg.trace(path):
        STEPS[name]()
    found = replay_here(path)
    assert (found.findings, found.inconclusive_reasons, dict(found.coverage.unchecked)) == ([], [], {})


def test_drift_gets_a_note_and_more_than_drift_a_finding():
    call = into_one(torch.full((10_000,), 0.1))
    judgement = judge(*call)
    assert_right(judgement)
    assert "is off by 9.7e-05 of its largest value. Many of its terms are alike" in judgement.note
    assert judge(*call, gives=torch.tensor([1000.0])).note is None
    assert judge(*call, gives=torch.tensor([1000.5])).mismatch.notes == []


def test_distinct_terms_get_no_such_tolerance():
    call = into_one(torch.rand(10_000))
    assert_right(judge(*call))
    assert judge(*call, spoil=lambda outputs: outputs["0"].mul_(1 + 5e-5)).mismatch


@pytest.mark.parametrize("func", [aten.mm.default, aten.addmm.default], ids=str)
def test_one_constant_factor_gets_none_either(func):
    added = [torch.full((4, 4), 0.1)] * (func == aten.addmm.default)
    call = (func, *added, torch.full((4, 10_000), 0.1), torch.rand(10_000, 4))
    assert_right(judge(*call))
    assert judge(*call, spoil=lambda outputs: outputs["0"].mul_(1 + 5e-5)).mismatch


@pytest.mark.parametrize("func", [aten.mm.default, aten.mv.default], ids=str)
def test_one_constant_column_may_drift_and_its_neighbours_may_not(func):
    matrix, weights = with_a_constant_column(4000, 1000), torch.full((4000,), 0.1)
    call = (func, matrix.T, weights[:, None] if func == aten.mm.default else weights)
    right = func(call[1].double(), call[2].double()).float()

    def off(column):
        result = right.clone()
        result[column] += 5e-5 * right[7]
        return judge(*call, gives=result)

    assert_right(off(7))
    assert "terms are alike" in off(7).note
    assert off(8).mismatch


def test_equal_terms_that_go_to_different_totals_get_none_either():
    call = (aten.index_add.default, torch.zeros(10_000), 0, torch.randperm(10_000), torch.full((10_000,), 0.1))
    assert_right(judge(*call))
    assert judge(*call, spoil=lambda outputs: outputs["0"].mul_(1 + 1e-4)).mismatch


def test_a_pairwise_sum_of_many_distinct_terms_gets_none_either():
    call = (aten.sum.default, torch.rand(4_000_000))
    assert_right(judge(*call))
    assert judge(*call, spoil=lambda outputs: outputs["0"].mul_(1.001)).mismatch


def test_a_total_that_drifts_by_percents_is_reported_with_its_likely_cause():
    (note,) = judge(*into_one(torch.full((4_000_000,), 0.1))).mismatch.notes
    assert "terms are alike" in note


def sorted_by_sign(*shape):
    return opposed(shape) * 0.01


def test_sorted_terms_that_cancel_may_round_their_running_total():
    terms = sorted_by_sign(8192, 32)
    total, shuffled = running_totals(terms)[-1:], terms[torch.randperm(len(terms))]
    for call in (
        lambda rows: (aten.mm.default, torch.ones(1, len(rows)), rows),
        lambda rows: (aten.index_add.default, torch.zeros(1, 32), 0, torch.zeros(len(rows), dtype=torch.long), rows),
    ):
        right = judge(*call(terms), gives=total)
        assert_right(right)
        assert right.note is None
        assert judge(*call(terms), gives=total - terms[-1]).mismatch
        assert judge(*call(shuffled), gives=total + 1e-4).mismatch


def test_a_product_in_half_precision_may_round_the_halves_of_such_a_sum():
    rows = sorted_by_sign(8192, 32).half()
    call = (aten.mm.default, torch.ones(1, len(rows)).half(), rows)
    total = sum(half.float().sum(0, keepdim=True).half() for half in rows.chunk(2))
    assert_right(judge(*call, gives=total))
    assert judge(*call, gives=total - rows[-16:].sum(0)).mismatch


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_constant_channel_has_the_variance_of_its_drifted_mean(channels_last):
    def normalized(**how):
        x = (
            torch.full((50, 3, 10, 10), 3.3).to(memory_format=torch.channels_last)
            if channels_last
            else torch.full((5000, 3), 3.3)
        )
        x[:, 1] = torch.randn(x[:, 1].shape)
        return judge(
            aten.native_batch_norm.default, x, None, None, torch.zeros(3), torch.zeros(3), True, 0.1, 1e-5, **how
        )

    assert_right(normalized())
    assert normalized(spoil=lambda outputs: outputs["2"][1].mul_(1.002)).mismatch
    assert normalized(spoil=lambda outputs: outputs["2"][0].mul_(1.1)).mismatch
