"""What is said when the trace does not settle it, and what the analysis costs."""

import contextlib
import math

import pyarrow as pa
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dispatchdbg
from dispatchdbg.analysis import evidence, nonfinite
from dispatchdbg.analysis.nonfinite import rows, sweep
from dispatchdbg.model.findings import Conclusions


def examined(path):
    found = Conclusions()
    nonfinite.examine(dispatchdbg.load(path), found)
    return found


def test_a_repeated_fault_is_counted(path):
    with dispatchdbg.trace(path):
        for _ in range(5):
            (torch.zeros(2) / 0).sum().item()
    assert [finding.count for finding in examined(path).findings] == [5]


def test_two_faults_are_two_findings(path):
    with dispatchdbg.trace(path):
        torch.full((2,), -1.0).sqrt().sum().item()
        torch.full((2,), 2.0).acos().sum().item()
    assert [finding.op for finding in examined(path).findings] == ["aten.sqrt.default", "aten.acos.default"]


def test_a_final_nan_on_the_cpu_keeps_the_run_from_being_clean(path):
    with dispatchdbg.trace(path):
        torch.full((2,), -1.0).sqrt().mul(2).numpy()
    found = examined(path)
    assert not found.findings
    assert "goes back to aten.sqrt" in found.inconclusive_reasons[0]


@pytest.mark.parametrize("read", [repr, lambda tensor: tensor.tolist()], ids=["repr", "tolist"])
def test_a_nan_that_is_printed_or_listed_reached_the_host(path, read):
    with dispatchdbg.trace(path):
        roots = torch.tensor([-1.0, 1.0, 4.0]).sqrt()
        for harmless in (roots[1:], torch.zeros(2).log(), torch.full((2,), math.nan)):
            read(harmless)
    assert not examined(path).findings
    with dispatchdbg.trace(path):
        read(torch.tensor([-1.0, 1.0]).sqrt() * 2)
    (finding,) = examined(path).findings
    assert (finding.op, finding.evidence["reached"]) == ("aten.sqrt.default", ["host"])


def test_an_unused_nan_is_a_note(path):
    with dispatchdbg.trace(path):
        torch.full((2,), -1.0).sqrt().isnan().any().item()
    found = examined(path)
    assert not found.findings + found.inconclusive_reasons
    assert "aten.sqrt" in found.notes[0]


@pytest.mark.parametrize(
    ("fails", "kinds"),
    [
        (lambda x: torch.multinomial(x, 1), ["non-finite"]),
        (lambda x: torch.nn.functional.binary_cross_entropy(x, torch.ones(2)), ["non-finite"]),
        (lambda x: torch.ones(4)[x.long().abs() + 5], ["non-finite"]),
        (lambda x: x + torch.ones(3), ["op-error"]),
    ],
)
def test_a_failure_is_absorbed_only_if_the_nan_explains_it(path, fails, kinds):
    with pytest.raises((RuntimeError, IndexError)), dispatchdbg.trace(path):
        fails(torch.full((2,), -1.0).sqrt())
    assert [finding.kind for finding in evidence.examine(dispatchdbg.load(path)).findings] == kinds


def test_log_probabilities_are_a_bad_input_whether_or_not_one_is_infinite(path):
    with pytest.raises(RuntimeError), dispatchdbg.trace(path):
        torch.multinomial((torch.arange(3.0) / 3).log(), 1)
    assert [finding.kind for finding in evidence.examine(dispatchdbg.load(path)).findings] == ["bad-input"]


def killed_at(path, op):
    """The trace as a device assert leaves it: the op returns but never finishes, and the last op raises."""
    trace = dispatchdbg.load(path)
    rows = trace.table.to_pylist()
    at = next(row["index"] for row in rows if row["op"] == op)
    for row in (row for row in rows if row["role"] == "compute"):
        row["progress"] = "finished" if row["index"] < at else "started" if row["index"] == at else "queued"
        row["outputs"] = [ref if row["index"] < at else {**ref, "digest": None} for ref in row["outputs"]]
        row["status"], row["detail"], last = "returned", None, row
    last["status"], last["detail"] = "raised", '{"error": "AcceleratorError: CUDA error: device-side assert triggered"}'
    batch = pa.RecordBatch.from_pylist(rows, trace.table.schema)
    trace._file.decode = lambda _, columns=None, **__: batch if columns is None else batch.select(columns)
    trace.info.device_errors, trace.info.devices = {"cpu": "device-side assert triggered"}, {"cpu": {"marks": True}}
    return trace


@pytest.mark.parametrize(
    ("op", "fails", "kind"),
    [
        ("aten.multinomial.default", lambda x: torch.multinomial(x, 1), "non-finite"),
        ("aten.index.Tensor", lambda x: torch.ones(4)[x.long().abs() + 5], "non-finite"),
        ("aten.cumsum.default", lambda x: x.cumsum(0), "device-fault"),
    ],
)
def test_a_dead_context_is_absorbed_only_if_the_nan_explains_it(path, op, fails, kind):
    with dispatchdbg.trace(path):
        with contextlib.suppress(RuntimeError, IndexError):
            fails(torch.full((2,), -1.0).sqrt())
        torch.ones(2).sum().item()
    (finding,) = evidence.examine(killed_at(path, op)).findings
    assert finding.kind == kind
    assert "surfaced" in {place.role for place in finding.related}


def test_a_choice_that_may_have_been_sliced_away_is_a_note(path):
    with dispatchdbg.trace(path):
        torch.tensor([[-1.0, 1.0], [1.0, 4.0]]).sqrt().argmax(1)[0].item()
    found = examined(path)
    assert not found.findings + found.inconclusive_reasons
    assert "aten.argmax" in found.notes[0]


def test_small_inputs_are_not_said_to_overflow(path):
    class Faulty(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result.fill_(math.nan) if func is torch.ops.aten.mm.default else result

    with Faulty(), dispatchdbg.trace(path):
        (torch.ones(2, 2) @ torch.ones(2, 2)).sum().item()
    (finding,) = examined(path).findings
    assert "too small to overflow" in finding.message


def test_a_failing_op_may_be_the_first_to_read_it(path):
    weights = torch.tensor([1.0, math.nan])
    with pytest.raises(RuntimeError), dispatchdbg.trace(path):
        torch.multinomial(weights, 1)
    assert [finding.evidence["cause"] for finding in examined(path).findings] == ["outside"]


def test_without_the_values_file_the_reader_is_not_blamed(path):
    data = torch.tensor([1.0, math.nan])
    with dispatchdbg.trace(path):
        data.sqrt().sum().item()
    path.with_name("trace.values.arrow").unlink()
    (finding,) = examined(path).findings
    assert "may have held it already" in finding.message


def test_uninitialized_memory_is_no_origin(path):
    torch.use_deterministic_algorithms(True)  # empty() is then full of NaN
    try:
        with dispatchdbg.trace(path):
            torch.empty(4).index_copy_(0, torch.arange(2), torch.ones(2)).sum().item()
    finally:
        torch.use_deterministic_algorithms(False)
    assert not examined(path).findings


def test_a_finite_trace_is_read_once(path, monkeypatch):
    with dispatchdbg.trace(path):
        torch.ones(3).sum().item()
    monkeypatch.delattr(rows.Scanner, "pick")
    assert examined(path) == Conclusions()


def test_the_walk_stops_once_everything_is_nan(path, monkeypatch):
    monkeypatch.setattr(sweep, "_ENOUGH_SYMPTOMS", 20)
    with pytest.raises(RuntimeError), dispatchdbg.trace(path):
        x = torch.full((2,), -1.0).sqrt()
        x.sum().item()
        for _ in range(300):
            x = x + 1
        torch.multinomial(x, 1)
    found = evidence.examine(dispatchdbg.load(path))
    assert [finding.op for finding in found.findings] == ["aten.sqrt.default"]
    assert any("followed no further" in note for note in found.notes)
