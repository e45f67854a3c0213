"""`Trace.inputs`, `Trace.outputs` and `show --values`."""

import gc
import random
import re
import warnings
from pathlib import Path

import pytest
import torch

import dispatchdbg
from dispatchdbg import TraceError, UsageError
from dispatchdbg.replay.values import summary
from tests import support, witnessing
from tests.compiling import needs_the_compiler
from tests.replaying import Spoiler

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def last(trace, name):
    return [event.index for event in trace.events() if event.name == name][-1]


def shuffled(pairs):
    return random.Random(0).sample(pairs, len(pairs))


def test_every_tensor_is_the_one_that_the_program_saw(path):
    def work():
        witnessing.training("cpu")
        torch.sparse.mm(torch.eye(3).to_sparse(), torch.randn(3, 2))
        lent = torch.randn(4, 6)
        lent.unfold(0, 2, 1).sum(), lent.t()
        lent.numpy()[:] += 1
        lent.sum()
        cache = torch.zeros(1 << 12, 1 << 7)
        cache.index_copy_(0, torch.tensor([5]), torch.ones(1, 1 << 7)).sum(0)

    assert witnessing.assert_values_are_the_programs(path, work, shuffled) > 800


@needs_the_compiler
def test_a_compiled_region_gives_its_tensors_and_those_inside(path):
    _, region = witnessing.assert_compiled_values_are_the_programs(path, "cpu")
    status, out, _ = support.in_process("show", path, "--op", region.index, "--values")
    assert status == 0
    assert re.search(r"aten\.tanh +float32\[5, 4\] +witnessing\.py:\d+ +min -?\d", out)


def test_only_what_a_tensor_depends_on_is_replayed_and_only_once(path):
    with dispatchdbg.trace(path) as recording:
        weight, other = torch.ones(4), torch.ones(4)
        for _ in range(200):
            weight.mul_(1.01).add_(1)
            other.sin_()
            recording.step()
        weight.exp()
    trace = dispatchdbg.load(path)
    assert torch.equal(trace.inputs(last(trace, "aten.exp"))["self"], weight)
    assert trace._client.replayed == 401
    before = trace.inputs(last(trace, "aten.mul_.Tensor"))["self"]
    assert torch.equal(before * 1.01 + 1, weight)
    before.zero_()  # it is the caller's own
    assert trace.inputs(last(trace, "aten.mul_.Tensor"))["self"].all()
    assert trace._client.replayed == 401
    child = Path("/proc", str(trace._client._worker._process.pid))
    del trace
    gc.collect()
    assert not child.exists()


@torch.library.custom_op("values_test::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def test_what_differs_is_a_warning_and_what_is_missing_an_error(path):
    outside = torch.arange(6.0)
    with Spoiler("aten.sin.default"), dispatchdbg.trace(path):
        outside.sin().exp()
        used = twice(outside)
        used.neg()
        twice(used)
        torch.ones(7).view(7, 1)
        torch.empty(3)
    trace = dispatchdbg.load(path)
    with pytest.warns(UserWarning, match=r"`self` .* not the recorded ones, and are far .* first differs at aten.sin"):
        assert torch.equal(trace.inputs(last(trace, "aten.exp"))["self"], outside.sin())
    read, unread = (event.index for event in trace.events() if event.name == "values_test.twice")
    assert torch.equal(trace.outputs(read)["0"], used)
    with pytest.raises(TraceError, match=r"a custom op.*load\(imports"):
        trace.outputs(unread)
    with pytest.warns(UserWarning, match="no op had written"):
        assert trace.outputs(last(trace, "aten.empty.memory_format"))["0"].shape == (3,)
    for wrong, says in ((10**6, "has no op"), (None, "goes by its index"), ("3", "goes by its index")):
        with pytest.raises(UsageError, match=says):
            trace.inputs(wrong)
    path.with_suffix(".values.arrow").unlink()
    status, _, err = support.in_process("show", path, "--op", last(trace, "aten.exp"), "--values")
    assert (status, "trace.values.arrow is missing" in err) == (2, True)


def test_traces_that_cannot_answer_name_the_remedy(path):
    with dispatchdbg.trace(path, light=True):
        torch.ones(3).sum()
    with pytest.raises(TraceError, match="without --light"):
        dispatchdbg.load(path).outputs(0)
    with dispatchdbg.trace(path, max_size="16MB") as recording:
        for _ in range(40):
            torch.from_numpy(torch.ones(1 << 17).numpy()).sum()
            recording.step()
    trace = dispatchdbg.load(path)
    with pytest.raises(TraceError, match=r"was dropped.*--max-size"):
        trace.outputs(0)
    index = last(trace, "aten.sum")
    with dispatchdbg.trace(path):
        torch.ones(3).sum()
    with pytest.raises(TraceError, match="another run has replaced"):
        trace.inputs(index)


def test_steps_that_were_not_recorded_leave_no_stale_values(path):
    weight = torch.ones(2, 3)
    with dispatchdbg.trace(path, steps="0,5") as recording:
        for _ in range(6):
            weight.t().sum(0)
            weight += 1
            recording.step()
    trace = dispatchdbg.load(path)
    assert trace.outputs(last(trace, "aten.t"))["0"].tolist() == [[6, 6]] * 3


def test_a_trace_of_format_1_gives_its_values():
    trace = dispatchdbg.load(support.ROOT / "traces" / "formats" / "1" / "shadow.arrow")
    assert trace.inputs(last(trace, "aten.sum"))["self"].tolist() == [2, 2, 2]


def test_the_cpu_stands_in_for_a_gpu():
    trace = dispatchdbg.load(support.ROOT / "traces" / "bad_label.arrow", device="cpu")
    event = next(event for event in trace.events() if event.name == "aten.addmm")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*close to them.* there, .* here")
        given, result = trace.inputs(event.index), trace.outputs(event.index)["0"]
    torch.testing.assert_close(torch.addmm(given["self"], given["mat1"], given["mat2"]), result)
    assert float(result.max()) == pytest.approx(event.outputs[0].digest.max)


def test_the_summary_says_where_nans_and_extremes_lie():
    tensor = torch.zeros(6, 4, 3, dtype=torch.bfloat16)
    tensor[[1, 2, 5]], tensor[0, 3, 1], tensor[3, 0, 2], tensor[4, 1, 1] = torch.nan, 8, -2, -torch.inf
    lines = summary.of(tensor)
    assert lines[0] == "min -2 at [3, 0, 2], max 8 at [0, 3, 1]"
    assert lines[2:5] == ["36 NaN of 72, the first at [1, 0, 0]", "  they fill dim 0 at 1-2, 5", "1 -Inf, at [4, 1, 1]"]
    assert summary.of(torch.tensor([2**60 + 1, 0]))[0] == f"min 0 at [1], max {2**60 + 1} at [0]"
    for dtype in (torch.bool, torch.uint16, torch.uint64, torch.float8_e4m3fn, torch.complex64):
        assert all(summary.of(torch.ones(shape).to(dtype)) for shape in ((), (0, 2), (1,), (2, 90)))


@pytest.mark.parametrize("words", ["--values", "--op mm --values", "--op 3 --device cpu", "--memory --step 1"])
def test_options_that_do_not_go_together(words):
    status, _, err = support.in_process("show", support.ROOT / "traces" / "bad_label.arrow", *words.split())
    assert (status, "--values" in err or "--memory" in err) == (2, True)
