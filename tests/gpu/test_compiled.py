"""torch.compile and flex attention."""

import pytest
import torch

import dispatchdbg
from tests import support
from tests.gpu.anywhere import DEVICE, _needs_a_gpu  # noqa: F401
from tests.long_sums import LONG_SUMS, verdict_on
from tests.unit.test_backwards_in_regions import check_functions

only_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA device")

BAD_INDEX = """
    import os, torch
    device = os.environ["DEV"]
    table = torch.nn.Embedding(10, 8).to(device)
    model = torch.compile(lambda tokens: table(tokens).sin().sum())
    for last in (9, 9 if os.environ["HEALTHY"] else 1000):
        tokens = torch.tensor([1, 2, last], device=device)
        total = model(tokens)
        (total + 1).item()
"""


def regions(path):
    return [event for event in dispatchdbg.load(path).events() if event.op == "inductor.compiled_region"]


def assert_clean(path, ignore=()):
    report = dispatchdbg.bisect(path, ignore=ignore)
    assert report.verdict == "clean", str(report)


@pytest.mark.parametrize("flags", [[], ["--eager"]])
def test_a_bad_index_inside_a_compiled_model_is_located(tmp_path, flags):
    program = support.script(tmp_path, BAD_INDEX)
    trace, done = support.record(tmp_path, program, *flags, device=DEVICE)
    report = dispatchdbg.bisect(trace)
    print(done.stderr[-3000:], report, sep="\n")
    (finding,) = report.findings
    assert (finding.kind, finding.op, finding.line) == ("bad-input", "aten.embedding.default", 4)


def training(mode=None, shift=1.0):
    torch.manual_seed(0)
    first, second = torch.nn.Linear(8, 16).to(DEVICE), torch.nn.Linear(16, 1).to(DEVICE)
    model = torch.compile(lambda x, shift: second((first(x).abs() + shift).log()).square().mean(), mode=mode)
    optimizer, losses = torch.optim.SGD([*first.parameters(), *second.parameters()], 0.01), []
    for step in range(4):
        loss = model(torch.randn(4, 8, device=DEVICE), torch.full((), shift if step == 2 else 1.0, device=DEVICE))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("mode", [None, pytest.param("reduce-overhead", marks=only_cuda)])
def test_compiled_training_is_the_same_and_a_nan_is_placed_on_its_op(path, mode):
    torch.compiler.reset()
    with dispatchdbg.trace(path):
        recorded = training(mode)
    assert recorded == training(mode)
    events = regions(path)
    assert [event.phase for event in events] == ["forward", "backward"] * 4
    assert (events[1].forward, events[1].line) == (events[0].index, events[0].line)
    assert all(ref.digest for event in events for ref in event.outputs if ref.device != "cpu" or DEVICE == "cpu")
    assert_clean(path)
    with dispatchdbg.trace(path) as recording:
        training(mode, shift=-1.0)
    assert [(one.op, one.phase, one.step) for one in recording.report.findings] == [
        ("inductor.compiled_region", "forward", 2)
    ], str(recording.report)
    assert [(one.kind, one.op, one.step) for one in dispatchdbg.bisect(path).findings] == [
        ("non-finite", "aten.log.default", 2)
    ]


@only_cuda
def test_flex_attention(path):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def work(attend):
        torch.manual_seed(0)
        query = torch.randn(1, 2, 128, 16, device="cuda", requires_grad=True)
        mask = create_block_mask(lambda batch, head, row, column: row >= column, None, None, 128, 128)
        attend(query * 1, query * 2, query * 3, block_mask=mask).square().sum().backward()
        return query.grad * 1

    for attend, ignore in (
        (flex_attention, "flex_attention,flex_attention_backward"),
        (torch.compile(flex_attention), ()),
    ):
        with dispatchdbg.trace(path):
            recorded = work(attend)
        torch.testing.assert_close(recorded, work(attend))
        assert_clean(path, ignore)


def test_custom_backwards_inside_a_region(tmp_path):
    check_functions(tmp_path, DEVICE)


@pytest.mark.parametrize("name", LONG_SUMS)
def test_the_drift_of_a_long_sum_is_no_finding(path, name):
    assert verdict_on(name, path, DEVICE) == "clean"
