import pytest
import torch

import dispatchdbg
from tests import lookups, small_ops


@pytest.mark.parametrize("autocast", [False, True])
def test_small_ops_are_checked_with_few_waits(path, autocast):
    small_ops.assert_training_is_screened(path, "cuda", autocast=autocast)


def test_one_wrong_call_among_many(path):
    small_ops.assert_one_wrong_call_is_found(path, "cuda")


def test_a_lookup_is_checked_on_its_rows(path):
    lookups.assert_only_the_rows_are_widened(path, "cuda")


@pytest.mark.parametrize("name", ["embedding", "embedding_dense_backward"])
def test_a_wrong_lookup_is_placed(path, name):
    lookups.assert_faults_are_placed(path, "cuda", name, elsewhere=False)


def test_with_no_gpu_the_digests_clear_a_run_that_draws_no_numbers_there(path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 4)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with dispatchdbg.trace(path):
        for _ in range(5):
            optimizer.zero_grad()
            model(torch.randn(8, 16).cuda()).square().mean().backward()
            optimizer.step()
    report = dispatchdbg.bisect(path, device="cpu")
    assert report.verdict == "clean" and report.coverage.close, report
