"""An eager run against a compiled one. One process records all traces, since a first compile is slow."""

import json
import shutil

import pytest
import torch

import dispatchdbg
from dispatchdbg.model.version import OLDEST_TORCH
from tests.support import line_of, python, script

pytestmark = pytest.mark.skipif(torch.__version__ < OLDEST_TORCH, reason="this torch cannot compile while recorded")

PROGRAM = """
import numpy as np
import torch
import torch._inductor.config as config
from torch import nn

import dispatchdbg

aten = torch.ops.aten


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.shared = nn.Linear(8, 16), nn.Linear(16, 16, bias=False)
        self.register_buffer("seen", torch.ones(32, 16))

    def forward(self, x):
        hidden = self.first(x).tanh()
        self.seen.add_(hidden.detach(), alpha=0.5)  # buffer
        hidden = self.shared(hidden)  # first half
        torch._dynamo.graph_break()
        return self.shared(self.shared(hidden)).t()


def train(wrap, rate=0.1, data=0):
    model, batches = Net(), np.random.default_rng(data).normal(size=(3, 2, 32, 8)).astype("float32")
    optimizer, forward = torch.optim.SGD(model.parameters(), rate, momentum=0.9), wrap(model)
    for batch in batches:
        for part in batch:
            forward(torch.from_numpy(part)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def fused(x, weight):
    return ((x @ weight).tanh() * 3 + 1) @ weight  # fused


def half(wrap):
    x, weight = torch.randn(64, 32), torch.randn(32, 32) / 6
    with torch.autocast("cpu", torch.bfloat16):
        wrap(fused)(x, weight).float().exp().sum()


def double(wrap):
    wrap(fused)(torch.randn(64, 32).double(), torch.randn(32, 32).double())


def dropout(wrap):
    wrap(nn.Dropout(0.01))(torch.randn(64, 32)).sum() + torch.rand(3)


def last_row(x):
    return x.tanh()[-1]


def part(wrap, then=torch.exp):
    then(wrap(last_row)(torch.randn(4, 16)))


def store(cache, x):
    cache[1] = x.tanh()
    return cache.sum(0)


def cached(wrap):
    cache, step = torch.ones(4, 16), wrap(store)
    for x in torch.randn(3, 16).tolist():
        step(cache, torch.tensor(x))


def swap(old, new):
    def change(graph):
        for node in graph.find_nodes(op="call_function", target=old):
            node.target = new

    return change


def scale(old, factor, wanted=lambda node: True):
    def change(graph):
        for node in filter(wanted, graph.find_nodes(op="call_function", target=old)):
            with graph.inserting_after(node):
                scaled = graph.call_function(aten.mul.Tensor, (node, factor))
            scaled.meta = dict(node.meta)
            node.replace_all_uses_with(scaled, lambda user: user is not scaled)

    return change


def in_first_half(node):
    names = [one.target for one in node.graph.nodes]
    return aten.tanh.default in names


def record(name, work, *, compiled=True, fault=None, fallback=False, **arguments):
    torch.compiler.reset()
    torch.manual_seed(0)
    with config.patch(post_grad_custom_post_pass=fault, fallback_random=fallback), dispatchdbg.trace(f"{name}.arrow"):
        work(torch.compile if compiled else lambda function: function, **arguments)


for work in (train, half, double, dropout, part, cached):
    record(f"{work.__name__}_eager", work, compiled=False)
    record(work.__name__, work)
record("train_again", train)
record("train_rate", train, compiled=False, rate=0.2)
record("train_data", train, compiled=False, data=1)
record("train_result", train, fault=scale(aten.mm.default, 1.01, in_first_half))
record("train_buffer", train, fault=scale(aten.add.Tensor, 1.01, in_first_half))
record("train_gradient", train, fault=swap(aten.sub.Tensor, aten.add.Tensor))
record("half_wrong", half, fault=swap(aten.tanh.default, aten.sigmoid.default))
record("part_wrong", part, fault=swap(aten.tanh.default, aten.sigmoid.default))
record("dropout_fallback", dropout, fallback=True)
record("unread_eager", part, compiled=False, then=id)
record("unread", part, then=id)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    done = python(script(folder, PROGRAM), cwd=folder)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture(params=["eager first", "compiled first"])
def diff(request, folder):
    def both(compiled, eager=None, folder=folder):
        paths = [folder / f"{name}.arrow" for name in (eager or compiled.partition("_")[0] + "_eager", compiled)]
        return dispatchdbg.diff(*(paths if request.param == "eager first" else paths[::-1]))

    return both


def only(report, kind="different-result", op="inductor.compiled_region"):
    assert [(finding.kind, finding.op) for finding in report.findings] == [(kind, op)], report
    return report.findings[0]


@pytest.mark.parametrize("name", ["train", "half", "double", "part", "cached", "dropout_fallback"])
def test_a_healthy_compile_is_clean(diff, name):
    report = diff(name)
    assert (report.verdict, report.exit_status) == ("clean", 0), report
    assert not [reason for reason in report.coverage.unchecked if reason.startswith("only in")]
    assert name not in ("train", "half") or "drift only" in report.notes[0]


@pytest.mark.parametrize(
    ("name", "marker", "what"),
    [("train_result", "first half", "result 0"), ("train_buffer", "buffer", "mutated"), ("half_wrong", "fused", "0")],
)
def test_a_miscompile_is_found_on_the_line_that_makes_the_output(diff, folder, name, marker, what):
    finding = only(diff(name))
    assert (finding.line, finding.step) == (line_of(folder / "program.py", marker), 0)
    assert what in finding.message
    assert f"{name}.arrow" in finding.help[0]
    assert "bisect" in finding.help[0]


def test_a_wrong_gradient_is_found_in_the_backward(diff):
    finding = only(diff("train_gradient"))
    assert (finding.phase, finding.step) == ("backward", 0)
    assert "gradient" in finding.message


def test_a_result_that_eager_mode_never_writes_is_judged_by_its_reader(diff):
    assert only(diff("part_wrong")).evidence["confidence"] == "medium"
    report = diff("unread")
    assert report.verdict == "inconclusive"
    assert "was not compared" in report.notes[0]


def test_dropout_is_inconclusive_for_one_reason(diff):
    report = diff("dropout")
    assert (report.verdict, len(report.notes)) == ("inconclusive", 1), report
    assert "fallback_random = True" in report.notes[0]


def test_the_region_is_not_blamed_for_other_data_or_arguments(diff):
    only(diff("train", "train_data"), "different-data")
    only(diff("train", "train_rate"), "different-arguments", "aten.add_.Tensor")


def test_with_no_values_file(diff, folder, tmp_path):
    for path in folder.glob("*.arrow"):
        if not path.name.endswith(".values.arrow"):
            shutil.copy(path, tmp_path)
    names = ("train", "half", "half_wrong", "train_result", "dropout")
    verdicts = [diff(name, folder=tmp_path).verdict for name in names]
    assert verdicts == ["clean", "clean", "found", "inconclusive", "inconclusive"]


def test_with_a_damaged_graph(diff, folder, tmp_path):
    for path in folder.glob("half*.arrow"):
        (tmp_path / path.name).write_bytes(path.read_bytes().replace(b'"nodes"', b'"nodez"'))
    assert [diff(name, folder=tmp_path).verdict for name in ("half", "half_wrong")] == ["clean", "found"]


def test_two_compiled_runs_are_compared_bit_for_bit(diff):
    report = diff("train", "train_again")
    assert (report.verdict, report.notes) == ("clean", []), report
    assert report.coverage.matched == report.coverage.total
    assert "bit for bit" in str(report)
    only(diff("train_buffer", "train"))


def test_the_command_needs_no_torch(folder):
    without = "import sys; sys.modules['torch'] = None; from dispatchdbg.cli.main import main; main()"
    done = python("-c", without, "diff", "half_eager.arrow", "half_wrong.arrow", "--json", cwd=folder)
    assert (done.returncode, json.loads(done.stdout)["findings"][0]["evidence"]["output"]) == (1, "0[0]")
