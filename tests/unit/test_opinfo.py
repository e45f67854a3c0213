import pytest
import torch

import dispatchdbg
from tests import opinfo
from tests.judging import planted, sliced_above
from tests.sweep import describe, sweep

# docs/wrong-result.md has a repro of each.
DEFECTS = {
    "aten.linalg_matrix_exp.default",
    "aten._segment_reduce_backward.default",
    "aten.soft_margin_loss.default",
    "aten.soft_margin_loss_backward.default",
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_no_false_alarm_on_a_seeded_slice(path, dtype):
    cases = list(opinfo.samples("cpu", dtype, share=0.15, each=2))
    found = sweep(path, cases)
    alarms = [finding for finding in found.findings if dtype == torch.float32 or finding.op not in DEFECTS]
    assert [describe(dispatchdbg.load(path), cases, finding) for finding in alarms] == []
    assert found.inconclusive_reasons == []
    assert found.coverage.checked >= 0.98 * found.coverage.total > 500


def test_none_either_when_they_are_checked_as_large_tensors_are(path):
    cases = list(opinfo.samples("cpu", torch.float32, share=0.15, each=2))
    with sliced_above(2):
        found = sweep(path, cases)
    assert [describe(dispatchdbg.load(path), cases, finding) for finding in found.findings] == []
    assert found.coverage.checked >= 0.98 * found.coverage.total
    assert found.coverage.sampled > 100


def test_an_alarm_is_printed_with_its_sample_and_values(path):
    cases = list(opinfo.samples("cpu", torch.float32, each=1, only=["cos", "logspace", "tanh"]))
    with planted(torch.ops.aten.tanh.default, lambda result, x: result + (x.dtype == torch.float32)):
        (finding,) = sweep(path, cases).findings
        text = describe(dispatchdbg.load(path), cases, finding)
    assert text.startswith("[tanh] x1 wrong-result") and "self torch.float32[" in text and "result 0 " in text
