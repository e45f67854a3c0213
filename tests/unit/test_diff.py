import contextlib
import itertools
import json
import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import dispatchdbg
from dispatchdbg.analysis.diff import Differ
from dispatchdbg.analysis.diff.alignment import _longest_rising
from tests import diffing
from tests.support import ROOT, cli, python


@pytest.fixture
def compare(tmp_path):
    """Records `work` with each of two arguments."""

    def both(work, left, right, **options):
        for name, argument in (("a", left), ("b", right)):
            torch.manual_seed(0)
            with dispatchdbg.trace(tmp_path / f"{name}.arrow", **options), contextlib.suppress(StopIteration):
                work(argument)
        return dispatchdbg.diff(tmp_path / "a.arrow", tmp_path / "b.arrow")

    return both


def only(report, kind, op):
    assert [(finding.kind, finding.op.split(".")[1]) for finding in report.findings] == [(kind, op)], report
    assert (report.verdict, report.exit_status) == ("found", 1)
    return report.findings[0]


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.Dropout(), nn.Linear(16, 4))


def test_identical_runs_are_clean_and_every_op_is_compared(compare):
    def work(_):
        model, lstm = network(), nn.LSTM(4, 4)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            lstm(model(torch.randn(5, 8)))[0].sum().backward()
            optimizer.step()
        torch.tensor([0.0, -1.0]).log() * 0

    report = compare(work, None, None)
    assert (report.verdict, report.notes, report.environment) == ("clean", [], {}), report
    assert report.coverage.matched == report.coverage.total > 200


def test_another_seed_and_an_extra_draw(compare):
    model, x = network(), torch.randn(5, 8)
    finding = only(
        compare(lambda seed: (torch.manual_seed(seed), model(x)), 1, 2), "different-random-state", "bernoulli_"
    )
    assert (finding.module, finding.evidence["seeds"]) == ("3", [1, 2])
    finding = only(
        compare(lambda more: (more and torch.rand(3), model(x)), 0, 1), "different-random-state", "bernoulli_"
    )
    assert [place.op for place in finding.related] == ["aten.rand.default"]


def test_one_changed_weight_with_and_without_the_values_file(compare, tmp_path):
    models, x = (network(), network()), torch.randn(5, 8)
    models[1][2].weight.data[3, 5] += 1e-3
    finding = only(compare(lambda model: model(x), *models), "different-data", "addmm")
    assert (finding.module, finding.evidence["differing"], finding.evidence["position"]) == ("2", 1, [5, 3])
    (tmp_path / "b.values.arrow").unlink()
    finding = only(dispatchdbg.diff(tmp_path / "a.arrow", tmp_path / "b.arrow"), "different-result", "addmm")
    assert finding.evidence["confidence"] == "low"
    assert "b.values.arrow cannot be found" in finding.notes[0]


def test_swapped_rows_among_a_hundred_extra_ops(compare):
    model, x, late = network().eval(), torch.randn(5, 8), torch.randn(5, 4)

    def work(case):
        extra, offsets = case
        for step in range(4):
            for _ in range(5 * extra):
                model(x + 1)
            out = model(x)
            if step == 2:
                out - offsets

    report = compare(work, (False, late), (True, late[[0, 3, 2, 1, 4]]))
    finding = only(report, "different-data", "sub")
    assert finding.evidence["reordered"]
    assert dict(report.coverage.unchecked) == {"only in B": 100}
    assert compare(work, (False, late), (True, late)).verdict == "clean"


def test_an_extra_turn_of_the_same_loop_does_not_shift_the_pairs(compare):
    model, batches = network().eval(), list(torch.randn(4, 5, 8))

    def work(inputs):
        for batch in inputs:
            model(batch)

    assert compare(work, batches[1:], batches).verdict == "clean"
    only(compare(work, batches, batches[::-1]), "different-data", "addmm")


def test_an_edited_and_moved_script_still_aligns(tmp_path):
    before = "y = x.sin()\nz = y * 2\nw = z.cos()\nv = w * 2\n"
    after = "# a remark\n\ny = x.sin()\nprint_me = (y * 2).sum()\nz = y * 2\nw = torch.cos(z)\nv = w * 3\n"
    x = torch.rand(4)
    for name, source in (("a", before), ("b", after)):
        (script := tmp_path / f"{name}.py").write_text(source)
        with dispatchdbg.trace(tmp_path / f"{name}.arrow"):
            exec(compile(source, script, "exec"), {"x": x, "torch": torch})
    report = dispatchdbg.diff(tmp_path / "a.arrow", tmp_path / "b.arrow")
    finding = only(report, "different-arguments", "mul")
    assert (finding.line, finding.related[0].line, finding.evidence["arguments"]) == (4, 7, {"other": [2, 3]})
    assert "v = w * 2" in str(report)
    assert "v = w * 3" in str(report)


def test_nans_are_equal_and_signs_are_not(compare):
    nans = torch.tensor([0x7FC00000, -1], dtype=torch.int32).view(torch.float32)
    assert compare(lambda x: x + 1, nans, nans.flip(0)).verdict == "clean"
    only(
        compare(lambda x: x * 2, torch.tensor([0.0, math.nan]), torch.tensor([-0.0, math.nan])), "different-data", "mul"
    )
    only(compare(lambda x: x.item(), torch.tensor(1.0), torch.tensor(2.0)), "different-data", "_local_scalar_dense")
    only(compare(lambda x: x.exp(), torch.ones(3), torch.ones(4)), "different-data", "exp")


def test_control_flow(compare):
    x = torch.randn(6)
    finding = only(compare(lambda f: f(x + 1).sum(), torch.relu, torch.tanh), "different-control-flow", "relu")
    assert "B runs aten.tanh" in finding.message
    only(compare(lambda f: f(x + 1), torch.relu, torch.tanh), "different-control-flow", "relu")

    def clipped(clip, then=torch.sum):
        y = x + 1
        if clip:
            y[2:4].clamp_(max=-5)
        then(y)

    finding = only(compare(clipped, False, True), "different-control-flow", "clamp_")
    assert (finding.evidence["run"], finding.related[0].op) == ("b", "aten.sum.default")
    only(compare(lambda clip: clipped(clip, id), True, False), "different-control-flow", "clamp_")
    only(compare(lambda which: (x + 1, x + 2)[which].sum(), 0, 1), "different-control-flow", "sum")
    only(compare(lambda row: (x + 1)[row].exp(), 0, 1), "different-arguments", "exp")


def test_a_run_that_fails_alone_is_not_the_same(tmp_path):
    x = torch.ones(3)
    for name in "ab":
        with contextlib.suppress(KeyError), dispatchdbg.trace(tmp_path / f"{name}.arrow"):
            x.exp() + {"a": 1}[name]
    assert (
        "only B ends early: KeyError"
        in dispatchdbg.diff(tmp_path / "a.arrow", tmp_path / "b.arrow").findings[0].message
    )


def test_a_random_start_that_a_checkpoint_overwrites_does_not_count(compare):
    weights, x = network().state_dict(), torch.randn(5, 8)

    def work(seed):
        model = network(seed).eval()
        model[0].weight.data.normal_().mul_(0.02).clamp_(-1, 1)
        model.load_state_dict(weights)
        model(x)

    report = compare(work, 1, 2)
    assert report.verdict == "clean", report
    assert any("overwritten before" in note for note in report.notes)


class Atomics(TorchDispatchMode):
    """index_add_ as a GPU does it: in an order of its own each time."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.index_add_.default:
            order = torch.from_numpy(np.random.default_rng(next(self.seeds)).permutation(len(args[2])))
            args = (*args[:2], args[2][order], args[3][order])
        return func(*args, **(kwargs or {}))

    seeds = itertools.count()


def test_a_nondeterministic_kernel_does_not_hide_a_later_difference(compare):
    def work(scale):
        merged = torch.zeros(16, 32).index_add_(0, torch.arange(256) % 16, torch.randn(256, 32))
        merged.tanh() * scale

    with Atomics():
        finding = only(compare(work, 2, 2), "nondeterministic-kernel", "index_add_")
        assert 0 < finding.evidence["error"] < 1e-5
        kinds = [finding.kind for finding in compare(work, 2, 3).findings]
    assert kinds == ["nondeterministic-kernel", "different-arguments"]


def test_flags_and_other_kernels(tmp_path, monkeypatch):
    torch.manual_seed(0)
    job = diffing.resnet18(8)
    a = diffing.train(tmp_path / "a.arrow", job)
    with monkeypatch.context() as patch:
        patch.setattr(torch.backends.mkldnn, "enabled", False)
        b = diffing.train(tmp_path / "b.arrow", job, foreach=True)
    report = dispatchdbg.diff(a, b)
    assert only(report, "different-flags", "convolution").evidence["flags"] == {"mkldnn": [True, False]}
    assert report.environment == {"mkldnn": ["True", "False"]}
    elsewhere = dispatchdbg.load(b)
    elsewhere.info.devices["cpu"]["name"] = "another processor"
    found = Differ(dispatchdbg.load(a), elsewhere).compare()
    assert (found.verdict, found.bitwise, found.environment["cpu"][1][:7]) == ("clean", False, "another")


@pytest.mark.parametrize("setup", [{"dtype": torch.float64, "foreach": True}, {"autocast": True}], ids=["f64", "bf16"])
def test_drift_is_told_from_a_jump(tmp_path, setup):
    torch.manual_seed(0)
    job, a, b = diffing.resnet18(8), tmp_path / "a.arrow", tmp_path / "b.arrow"
    diffing.assert_drift_only(diffing.train(a, job, steps=2), diffing.train(b, job, steps=2, **setup))
    diffing.train(a, job)
    faults = [("convolution.", 3)] + [("convolution_backward", 3), ("_foreach_add_", 0)] * ("dtype" in setup)
    for op, call in faults:
        diffing.assert_fault_is_named(a, diffing.train(b, job, fault=diffing.Fault(op, call), **setup), op, call)


def test_causes_across_precisions(compare):
    x = torch.randn(64, 8)
    only(
        compare(lambda dtype: torch.rand(64, dtype=dtype), torch.float32, torch.float64),
        "different-random-state",
        "rand",
    )
    assert compare(lambda data: data.exp().sum(), x, x.double()).verdict == "clean"
    only(compare(lambda data: data.exp().sum(), x, x.double() * 1.001), "different-data", "exp")
    only(compare(lambda data: data.double().exp(), x, x.double() * 1.001), "different-data", "exp")
    only(compare(lambda data: (data * 4).exp(), x, x.half()), "different-result", "exp")  # it overflows in one

    def feeds_back(dtype):
        y = x.to(dtype)
        x * y.square().mean().item()
        torch.zeros(8, dtype=dtype).masked_fill(x[0] > 0, torch.finfo(dtype).min).softmax(0)

    report = compare(feeds_back, torch.float32, torch.float16)
    assert report.verdict == "clean", report


def test_outside_data_that_one_run_copies_first(compare):
    """As a GPU run uploads the weights that a CPU run reads where they lie."""
    x = torch.randn(4, 6)

    def work(case):
        data, copies = case
        (data.clone() if copies else data).t().exp()

    assert compare(work, (x, False), (x, True)).verdict == "clean"
    only(compare(work, (x, False), (x.flip(0), True)), "different-data", "exp")


def test_a_cpu_run_against_a_real_gpu_trace(tmp_path):
    """The script is the one that the GPU ran, less its moves. Only dropout, which draws on the device, parts them."""
    source = (ROOT / "traces/healthy_training.py").read_text()
    lines = [line for line in source.splitlines() if "current_stream" not in line]
    source = "\n".join(lines).replace('.pin_memory().to("cuda", non_blocking=True)', "").replace(".cuda()", "")
    source = source.replace("torch.cuda.Stream()", "None").replace("torch.cuda.stream(side)", "torch.no_grad()")
    (script := tmp_path / "on_cpu.py").write_text(source)
    with dispatchdbg.trace(tmp_path / "cpu.arrow"):
        exec(compile(source, script, "exec"), {})
    report = dispatchdbg.diff(tmp_path / "cpu.arrow", ROOT / "traces/healthy_training.arrow")
    assert [(finding.kind, finding.module) for finding in report.findings] == [("different-random-state", "4")], report
    assert "H200" in report.environment["cuda:0"][1]


def test_light_and_empty_traces_are_inconclusive(compare):
    assert compare(lambda n: torch.ones(3) * n, 1, 2, light=True).verdict == "inconclusive"
    assert compare(lambda n: n and torch.ones(3), 0, 1).verdict == "inconclusive"
    assert compare(lambda n: None, 0, 1).verdict == "inconclusive"


def test_the_longest_rising_subsequence_is_the_longest():
    for seed in range(100):
        values = random.Random(seed).sample(range(12), seed % 12)
        best = []
        for at, value in enumerate(values):
            best.append(1 + max((best[n] for n in range(at) if values[n] < value), default=0))
        kept = [values[at] for at in _longest_rising(np.array(values, int))]
        assert (kept, len(kept)) == (sorted(kept), max(best, default=0))


def test_the_command_needs_no_torch(compare, tmp_path):
    compare(lambda n: torch.ones(3) * n, 1, 2)
    without = "import sys; sys.modules['torch'] = None; from dispatchdbg.cli.main import main; main()"
    done = python("-c", without, "diff", "a.arrow", "b.arrow", "--json", cwd=tmp_path)
    report = json.loads(done.stdout)
    assert (done.returncode, report["verdict"], report["findings"][0]["op"]) == (1, "found", "aten.mul.Tensor")
    assert set(report) == {"version", "verdict", "findings", "notes", "coverage", "environment"}
    assert cli("diff", "a.arrow", "a.arrow", cwd=tmp_path).returncode == 0
    done = cli("diff", "a.arrow", "c.arrow", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (2, "dispatchdbg: error: c.arrow does not exist\n")
