"""Healthy compiled regions: what is stored, and that they are `clean`."""

import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import dispatchdbg
from tests import support
from tests.compiling import assert_clean, needs_the_compiler, regions

pytestmark = needs_the_compiler
compiles_training = pytest.mark.skipif(torch.__version__ < "2.11", reason="Inductor raises on it, recorded or not")


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()
    torch.manual_seed(0)


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x * 8).round() / 8

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def training():
    """bfloat16, two kinds of dropout, a buffer that is written, checkpointing, a graph break and sizes that change."""
    first = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(0.2))
    second = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.1), nn.Tanh())

    @torch.compile(dynamic=True)
    def loss_of(x):
        with torch.autocast("cpu", torch.bfloat16):
            hidden = first(x)
        torch._dynamo.graph_break()
        return checkpoint(second, Rounded.apply(hidden.float()), use_reentrant=False).square().mean()

    for rows in (6, 9):
        loss_of(torch.randn(rows, 8)).backward()


@compiles_training
def test_training_is_clean_and_each_graph_is_stored_once(path):
    with dispatchdbg.trace(path):
        training()
    calls = regions(path)
    assert [event.phase for event in calls] == ["forward", "forward", "backward", "backward"] * 2
    assert len({event.details["graph"] for event in calls}) == 2
    coverage = assert_clean(path).coverage
    assert coverage.close == 0, "the replay has the bits of the run"


@compiles_training
def test_the_shadow_finds_it_clean_too(path):
    with dispatchdbg.trace(path, shadow=True) as recording:
        training()
    assert recording.report.verdict == "clean", str(recording.report)
    assert recording.report.coverage.graph_nodes_checked == recording.report.coverage.graph_nodes > 0


def small(x):
    return (x.sin() + 1).softmax(-1)


def test_ignore_looks_for_its_ops_in_the_stored_graphs(path):
    with dispatchdbg.trace(path, ignore="softmax,sofmax") as recording:
        torch.compile(small)(torch.ones(3, 5))

    def warnings(report):
        return [note for note in report.notes if note.startswith("`ignore`")]

    for report in (recording.report, dispatchdbg.bisect(path, replay=False)):
        (warning,) = warnings(report)
        assert warning.startswith("`ignore` has sofmax") and warning.endswith("did you mean softmax?")
    path.with_suffix(".values.arrow").unlink()
    assert not warnings(dispatchdbg.bisect(path, replay=False)), "a lost graph may hold any op"


@pytest.mark.parametrize("back_end", ["aot_eager", "eager"])
def test_a_back_end_that_makes_no_region_gets_a_note(path, back_end):
    with dispatchdbg.trace(path) as recording:
        for function in (lambda x: x.sin(), lambda x: x.cos()):
            torch.compile(function, backend=back_end)(torch.ones(3))
    assert [back_end in note for note in recording.report.notes] == [True] * (back_end != "eager")
    assert {event.file for event in dispatchdbg.load(path).events() if event.op == "aten.sin.default"} == {__file__}


def test_results_are_not_stored(path):
    x = torch.randn(256, 256)
    with dispatchdbg.trace(path):
        compiled, y = torch.compile(small), x
        for _ in range(8):
            y = compiled(y) * 2
    assert path.with_suffix(".values.arrow").stat().st_size < 1.5 * x.nbytes


def test_recording_changes_no_generated_code_and_a_warm_cache_loses_no_graph(path):
    def kernels():
        torch.compiler.reset()
        _, sources = run_and_get_code(torch.compile(small), torch.ones(3, 5))
        return [line for source in sources for line in source.splitlines() if not line.lstrip().startswith("#")]

    with torch._inductor.config.patch(fx_graph_cache=False):
        untraced = kernels()
        with dispatchdbg.trace(path):
            assert kernels() == untraced != []
    for _ in range(2):
        torch.compiler.reset()
        hits = torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]
        with dispatchdbg.trace(path):
            torch.compile(small)(torch.ones(3, 5))
    assert torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"] == hits + 1
    assert "graph" in regions(path)[0].details


def test_a_function_that_was_compiled_before_the_trace_is_checked_or_the_report_says_why_not(path):
    compiled = torch.compile(small)
    compiled(torch.ones(3, 5))
    with dispatchdbg.trace(path):
        compiled(torch.ones(3, 5))
    report = dispatchdbg.bisect(path)
    if "graph" in regions(path)[0].details:  # this torch compiles it again under a mode
        assert report.verdict == "clean"
    else:
        assert report.verdict == "inconclusive"
        assert "compiled before the recording began" in str(report)


STEPS = """
    import torch

    weight = torch.ones(5, requires_grad=True)
    optimizer, loss_of = torch.optim.SGD([weight], 0.1), torch.compile(lambda x: (x * weight).sin().sum())
    for _ in range(5):
        loss_of(torch.randn(3, 5)).backward()
        optimizer.step()
"""


def test_a_window_of_steps_has_the_graphs_that_were_compiled_before_it(tmp_path):
    trace, _ = support.record(tmp_path, support.script(tmp_path, STEPS), "--steps", "2-3")
    assert len(regions(trace)) == 4
    assert_clean(trace)
    assert support.bisect(trace, "--memory")["verdict"] == "clean"
    status, shown, _ = support.in_process("show", trace, "--op", regions(trace)[0].index)
    assert (status, "compiled_region" in shown) == (0, True)
    assert support.in_process("export", trace, "-o", tmp_path / "page.html")[0] == 0


BUCKETS = """
    import torch
    import torch.distributed as dist

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Linear(600, 600), torch.nn.Linear(600, 600)

        def forward(self, x):
            return self.second(self.first(x).relu()).tanh()

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = torch.compile(torch.nn.parallel.DistributedDataParallel(Net(), bucket_cap_mb=1))
    model(torch.randn(2, 600)).sum().backward()
    dist.destroy_process_group()
"""


def test_the_parts_that_ddp_splits_a_graph_into_are_checked(tmp_path):
    program = support.script(tmp_path, BUCKETS)
    trace, _ = support.record(tmp_path, program, "--shadow", env={"GLOO_SOCKET_IFNAME": "lo"})
    assert [event.phase for event in regions(trace)] == ["forward", "forward", "backward", "backward"]
    report = support.bisect(trace, "--no-replay")
    assert (report["verdict"], any("was split" in note for note in report["notes"])) == ("clean", True), report


def test_an_address_counts_as_taken_after_a_region_but_not_inside_it(path):
    @torch.library.custom_op("regions::by_address", mutates_args=())
    def by_address(x: torch.Tensor) -> torch.Tensor:
        return x + bool(x.data_ptr())

    by_address.register_fake(torch.empty_like)
    x, compiled = torch.ones(4), torch.compile(lambda x: by_address(x) * 2)
    with dispatchdbg.trace(path):
        compiled(x).add(x)
        x.data_ptr()
        x.sub(1)
    *_, add, sub = (event for event in dispatchdbg.load(path).events() if event.kind == "op")
    assert (add.inputs[1].traits, sub.inputs[0].traits) == ("", "shared")


def test_any_of_many_near_ties_may_be_the_maximum(path):
    """Eager mode's bfloat16, Inductor's float32 and the reference's float64 each choose another element."""
    x = torch.randn(64, 3000, dtype=torch.bfloat16, requires_grad=True)
    with dispatchdbg.trace(path, shadow=True) as recording:
        torch.compile(lambda x: (x * 1e-7 + 1).max(1).values.sum())(x).backward()
    assert recording.report.verdict == "clean", str(recording.report)
