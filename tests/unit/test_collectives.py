"""Collectives against their definitions, and their tensors while they are in flight."""

import numpy as np
import pytest
import torch

from dispatchdbg.analysis.ranks import definitions
from dispatchdbg.devices.host import digest_memory
from dispatchdbg.devices.layout import layout_of
from tests import jobs

RACES = [
    "never_waited", "bucket_reused", "sent_buffer_refilled", "future_waited_late", "only_the_last", "polled",
    "raw_functional", "comm_hook",
]  # fmt: skip
# Messages come later, since gloo counts them among the collectives that a trace has missed.
KINDS = {"transposed": "wrong-result", "other_dtype": "bad-input"} | dict.fromkeys(RACES, "race")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    names = [*jobs.with_twins(KINDS), "every_form"]
    return jobs.record_each("tests.jobs.collectives", tmp_path_factory.mktemp("collectives"), 3, names, DEV="cpu")


@pytest.mark.parametrize("name", KINDS)
def test_a_fault_is_found_and_its_twin_is_not(folder, name):
    jobs.assert_found_and_twin_is_not(folder, "collectives", name, KINDS[name])


@pytest.mark.parametrize("name", ["every_form", "comm_hook"])
def test_with_all_ranks_no_collective_is_left_unchecked(folder, name):
    found = jobs.bisect_here(folder / name)
    assert (found.verdict, found.coverage.unchecked_ops) == ("clean", []), found


def payload(tensor):
    dtype = str(tensor.dtype).removeprefix("torch.")
    digest = digest_memory(tensor.data_ptr(), layout_of(0, dtype, tensor.itemsize, tensor.shape, tensor.stride(), 0))
    return definitions.Payload(dtype, tensor.numel(), True, tensor.stride(), digest)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int32])
def test_a_sum_may_round_in_any_order_but_not_lose_a_rank_or_move_elements(dtype):
    random = np.random.default_rng(0)
    for _ in range(20):
        size, numel, mean = int(random.integers(2, 5)), int(random.integers(500, 20_000)), random.choice([0, 20])
        terms = [torch.tensor(random.normal(mean, 30, numel)).to(dtype) for _ in range(size)]
        expected = definitions.reduced("sum", list(map(payload, terms)))
        for order in (terms, terms[::-1]):
            assert expected.violation(payload(sum(order)).digest) is None
        if dtype.itemsize > 2:  # in half precision, the roundings can hide as much
            assert expected.violation(payload(sum(terms[1:])).digest)
            assert expected.violation(payload(sum(terms).roll(1)).digest)


def test_a_sum_that_may_overflow_is_not_judged():
    assert definitions.reduced("sum", [payload(torch.full((3,), 40_000, dtype=torch.float16))] * 2) is None
