import dataclasses

import pytest
import torch

import dispatchdbg
from dispatchdbg.model.findings import Finding
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.operator import operator_of
from dispatchdbg.replay import workarounds
from dispatchdbg.replay.ipc.client import OutOfTime, Worker
from dispatchdbg.replay.isolate import variants
from dispatchdbg.replay.isolate.case import Case
from dispatchdbg.replay.isolate.client import IsolatedOp
from tests import support

aten = torch.ops.aten

# It fails on a transposed input in any dtype, as FAULT says. Each process that imports it leaves a mark.
KERNEL = """
    import os, time, torch
    library, real = torch.library.Library("aten", "IMPL"), torch.library.get_kernel("aten::tanh", "CPU")
    print(file=open(__file__ + ".imports", "a"))

    def tanh(keys, values):
        faults = {"wrong": lambda: -values, "crash": os.abort, "hang": lambda: time.sleep(500)}
        if values.is_contiguous() or not os.environ["FAULT"]:
            return real.call_boxed(keys, values)
        return faults[os.environ["FAULT"]]()

    library.impl("tanh", tanh, "CPU", with_keyset=True)
"""


@pytest.fixture
def kernel(tmp_path):
    return support.script(tmp_path, KERNEL, "kernel.py")


def results(finding):
    return {way: outcome["result"] for way, outcome in finding.evidence["ways_out"].items()}


def record_tanh(path):
    values = torch.rand(5, 6)
    with dispatchdbg.trace(path):
        values.T.tanh()


def test_workarounds_for_a_wrong_result_take_no_second_process(path, kernel, monkeypatch):
    record_tanh(path)
    monkeypatch.setenv("FAULT", "wrong")
    report = dispatchdbg.bisect(path, imports=[kernel])
    (finding,) = report.findings
    assert results(finding) == {"float64": "fails", "contiguous inputs": "works"}
    assert "help: this op is right on contiguous inputs" in str(report)
    assert "help: tried, and no way out: float64" in str(report)
    assert str(report).endswith(f"next: dispatchdbg repro {path} --op {finding.index} -o repro --import {kernel}")
    assert kernel.with_suffix(".py.imports").read_text() == "\n"
    monkeypatch.setenv("FAULT", "")
    assert dispatchdbg.bisect(path, imports=[kernel]).verdict == "clean"


def test_a_workaround_that_also_crashes_does_not_hide_the_next(tmp_path, kernel, monkeypatch):
    monkeypatch.setenv("FAULT", "crash")
    trace, _ = support.record(tmp_path, support.script(tmp_path, "import kernel, torch\ntorch.rand(5, 6).T.tanh()"))
    (finding,) = dispatchdbg.bisect(trace, imports=[kernel]).findings
    assert (finding.kind, results(finding)) == ("crash", {"float64": "fails", "contiguous inputs": "works"})


def test_an_op_that_raises_gets_only_the_workarounds_that_apply(path):
    values = torch.rand(4, 4).half()
    with pytest.raises(RuntimeError), dispatchdbg.trace(path):
        torch.linalg.cholesky_ex(values @ values.T + torch.eye(4).half())
    (finding,) = dispatchdbg.bisect(path).findings
    assert (finding.kind, results(finding)) == ("op-error", {"float64": "works"})


def test_a_program_that_mixes_dtypes_is_not_told_to_widen_them(tmp_path):
    trace, _ = support.record(tmp_path, support.ROOT / "examples" / "promoted.py")
    report = dispatchdbg.bisect(trace)
    (finding,) = report.findings
    assert (finding.evidence["mismatch"], finding.evidence["reproduced"]) == ("dtype", True)
    assert "`mat1` is float64 because of this line" in str(report)
    assert (finding.help, "ways_out" in finding.evidence) == ([], False)


@pytest.mark.parametrize(
    "mistake",
    [
        pytest.param(lambda x: x.half() @ x.T, id="half and float"),
        pytest.param(lambda x: x.T @ x.T, id="shapes"),
        pytest.param(lambda x: x + x.to("meta"), id="devices"),
        pytest.param(lambda x: x.topk(9), id="a message that names no shape"),
    ],
)
def test_an_error_in_the_arguments_gets_no_workarounds(path, mistake):
    with pytest.raises(RuntimeError), dispatchdbg.trace(path):
        mistake(torch.rand(3, 4))
    report = dispatchdbg.bisect(path)
    assert [(finding.kind, finding.help) for finding in report.findings] == [("op-error", [])]
    assert "way out" not in str(report)


def test_an_attempt_that_hangs_is_stopped(path, kernel, monkeypatch):
    record_tanh(path)
    monkeypatch.setenv("FAULT", "hang")
    index = len(dispatchdbg.load(path)) - 1
    with Worker(path, None, [str(kernel)]) as worker, IsolatedOp(worker, index, may_be_fatal=False) as isolated:
        isolated.load()
        with pytest.raises(OutOfTime):
            isolated.attempt(seconds=0.2)
        assert not worker.alive


def test_some_findings_need_no_workaround_and_time_can_run_out(path):
    findings = [Finding(kind, "", 0) for kind in ("bad-input", "non-finite", "unstable-result", "wrong-result")]
    with Worker(path, None, []) as worker:
        workarounds.add_to(findings, worker, seconds=0)
        assert not worker.alive
    assert [finding.notes for finding in findings] == [
        [],
        [],
        [],
        ["no way out was tried: the time for that was spent"],
    ]


def test_huge_tensors_are_not_widened_and_cudnn_is_tried_only_on_cuda():
    huge = torch.empty(2**31, 1, 1, device="meta")
    case = Case(Call(operator_of(aten.convolution.default), {"input": huge}), torch.device("cuda:0"), {"cudnn": True})
    reason = "the op's tensors have 2,147,483,648 elements"
    assert variants.applicable(case, 0) == {"float64": reason, "the CPU": reason, "cuDNN off": None}
    assert variants.applicable(dataclasses.replace(case, device=torch.device("cpu")), 0) == {"float64": reason}
