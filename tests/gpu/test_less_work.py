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


@pytest.mark.parametrize("fault", [None, 20_000, 99_999], ids=["healthy", "in an updated row", "in another row"])
def test_the_shadow_of_a_sparse_update(path, fault):
    lookups.assert_the_shadow_widens_only_the_rows(path, "cuda", fault)


def test_a_sparse_update_whose_sums_differ_from_run_to_run_is_clean(path):
    torch.manual_seed(0)
    table = torch.nn.Embedding(140_000, 32, sparse=True, device="cuda")
    optimizer = torch.optim.SGD(table.parameters(), 0.1)
    with dispatchdbg.trace(path):
        for _ in range(8):
            optimizer.zero_grad()
            table((torch.rand(600, device="cuda") ** 3 * 2000).long()).sin().sum().backward()
            optimizer.step()
    assert dispatchdbg.bisect(path).verdict == "clean"
