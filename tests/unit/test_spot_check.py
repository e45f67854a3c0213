import numpy as np
import pytest
import torch

import dispatchdbg
from dispatchdbg.record.observers import spot_check
from dispatchdbg.torch_compat import COMPILES_UNDER_A_MODE
from tests.judging import planted

aten = torch.ops.aten


def train(path, batches, **options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with dispatchdbg.trace(path, **options) as recording:
        for size in batches:
            model(torch.ones(size, 8)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return recording.report


def checked_rows(path):
    rows = dispatchdbg.load(path).columns("index", "step", "op", "divergence").to_pylist()
    return [row for row in rows if row["divergence"] is not None]


@pytest.mark.parametrize("recorder", ["native", "python"])
def test_it_checks_each_distinct_call_once_and_a_seeded_sample_of_the_rest(path, recorder):
    report = train(path, [4] * 400 + [3], spot_check=True, recorder=recorder)
    rows = checked_rows(path)
    assert {row["step"] for row in rows if row["op"] == "aten.tanh.default"} >= {0, 400}
    assert 2 <= sum(0 < row["step"] < 400 for row in rows) <= 20
    assert (report.verdict, report.findings, report.coverage.checked) == ("inconclusive", [], len(rows))
    assert "outside the spot check's sample" in str(report)
    train(path, [4] * 400 + [3], spot_check=True, recorder=recorder)
    assert checked_rows(path) == rows


@pytest.mark.parametrize("wrong_batch", [3, None])
def test_a_kernel_that_is_wrong_for_the_last_batch_alone_is_found(path, wrong_batch):
    def spoil(result, x):
        return result * 1.01 if len(x) == wrong_batch and x.dtype == torch.float32 else result

    with planted(aten.tanh.default, spoil):
        report = train(path, [4] * 5 + [3], spot_check=True)
    found = [(finding.kind, finding.op, finding.step) for finding in report.findings]
    assert found == [("wrong-result", "aten.tanh.default", 5)] * bool(wrong_batch)


def test_shapes_without_end_are_checked_as_their_size_doubles(path):
    with dispatchdbg.trace(path, spot_check=True, light=True):
        for length in range(1, 300):
            torch.empty(length).fill_(1)
    assert spot_check._MOST_SHAPES + 3 <= len(checked_rows(path)) <= spot_check._MOST_SHAPES + 6


@pytest.mark.skipif(not COMPILES_UNDER_A_MODE, reason="this torch runs it eager")
def test_a_region_whose_input_is_lent_by_numpy_is_checked_once(path):
    given, doubled = torch.from_numpy(np.ones(4, np.float32)), torch.compile(lambda x: x * 2)
    with dispatchdbg.trace(path, spot_check=True) as recording:
        for _ in range(3):
            doubled(given)
    assert recording.report.coverage.graph_nodes_checked == 1


def test_bisect_checks_the_rest(path):
    train(path, [4] * 3, spot_check=True)
    assert dispatchdbg.bisect(path).verdict == "clean"
