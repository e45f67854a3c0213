import ctypes

import pytest
import torch
from torch import nn

import dispatchdbg
from dispatchdbg.ops import dispatch
from dispatchdbg.store.journal import keep_segment
from tests import opinfo, support, workloads
from tests.replaying import replay_here


def scribble(tensor):
    """A stray write, as an overrun in some other kernel makes."""
    with dispatch.unobserved():
        ctypes.memset(tensor.untyped_storage().data_ptr() + 8, 0x40, 4)


@pytest.fixture
def overrun():
    with torch.library._scoped_library("aten", "IMPL") as library:
        real, victims = torch.library.get_kernel("aten::cumprod", "CPU"), []

        def cumprod(keys, *args, **kwargs):
            for victim in victims:
                scribble(victim)
            return real.call_boxed(keys, *args, **kwargs)

        library.impl("cumprod", cumprod, "CPU", with_keyset=True)
        yield victims


@pytest.mark.parametrize("read", [lambda x: x, lambda x: x.T, lambda x: x[2:, ::2]], ids=["whole", "turned", "apart"])
@pytest.mark.parametrize("healthy", [False, True])
def test_a_change_between_ops_is_found(path, overrun, read, healthy):
    source = torch.ones(4)
    with dispatchdbg.trace(path, check_inputs=True) as recording:
        victim = torch.ones(4, 6).T.mul(3)  # intact
        overrun += [] if healthy else [victim]
        source.cumprod(0)  # culprit
        read(victim).sum()  # changed
    findings = recording.report.findings
    assert [(finding.kind, finding.line) for finding in findings] == [
        ("corrupted-tensor", support.line_of(__file__))
    ] * (not healthy)
    for finding in findings:
        lines = [support.line_of(__file__, marker) for marker in ("intact", "changed")]
        assert [place.line for place in finding.related] == lines
    overrun.clear()
    replayed = replay_here(path)
    assert (replayed.findings, replayed.inconclusive_reasons) == ([], [])  # the op that read it is not blamed


def test_the_nearest_neighbour_comes_first(path, overrun):
    blocks = [torch.ones(64) for _ in range(6)]
    blocks.sort(key=torch.Tensor.data_ptr)
    victim, *others = blocks
    with dispatchdbg.trace(path, check_inputs=True) as recording:
        victim.neg_()
        for number in (3, 0, 4, 1):
            others[number].fill_(number)
        scribble(victim)
        victim.sum()
    (finding,) = recording.report.findings
    indices = [finding.index, *(place.index for place in finding.related if place.role == "candidate")]
    assert [dispatchdbg.load(path).event(index).arguments["value"] for index in indices] == [0, 1, 3, 4]


def test_with_nothing_in_between_it_lies_between_two_lines(path):
    with dispatchdbg.trace(path, check_inputs=True) as recording:
        victim = torch.ones(8)
        scribble(victim)
        victim.sum()
    (finding,) = recording.report.findings
    assert (finding.op, [place.role for place in finding.related]) == (None, ["after", "before"])


def test_writes_that_the_program_means_are_not_corruption(path, tmp_path):
    torch.save(torch.arange(6.0), tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    with dispatchdbg.trace(path, check_inputs=True) as recording:
        through_numpy, by_address, in_parts = (torch.ones(4, 4) for _ in range(3))
        for _ in range(2):
            through_numpy.numpy()[0] += 1
            ctypes.memset(by_address.data_ptr(), 0, 4)
            in_parts[:, 1].add_(1)
            in_parts.data[2] = 5
            (through_numpy + by_address + in_parts.T).sum() + torch.load(tmp_path / "old.pt").sum()
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.RReLU())
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        for _ in range(2):
            model(torch.randn(2, 3, 8, 8)).sum().backward()
            optimizer.step()
        for work, *_ in workloads.ON_CPU.values():
            work("cpu")
    assert "corrupted-tensor" not in [finding.kind for finding in recording.report.findings]


def test_writes_in_steps_that_were_not_recorded_are_not_corruption(path):
    weight = torch.ones(4)
    with dispatchdbg.trace(path, check_inputs=True, steps="1,3") as recording:
        for _ in range(4):
            weight.add_(1)
            recording.step()
    assert not recording.report.findings


def test_writes_in_dropped_segments_are_not_corruption(path):
    weight, batch = torch.ones(4), torch.zeros(50_000)
    with dispatchdbg.trace(path, check_inputs=True, max_size="16MB") as recording:
        weight.sum()
        keep_segment(min(path.with_suffix(".journal").glob("0*")))
        for number in range(50):
            batch.numpy()[:] = number
            batch.sum()
            if number == 15:
                weight.add_(1)
        weight.sum()
    assert "aten.add_.Tensor" not in dispatchdbg.load(path).table["op"].to_pylist()
    assert dispatchdbg.load(path).info.segments[0]["first"] == 0
    assert not recording.report.findings


def test_no_op_writes_what_its_schema_says_it_reads(path):
    cases = list(opinfo.samples("cpu", torch.float32, share=0.1, each=1))
    with dispatchdbg.trace(path, check_inputs=True) as recording:
        for _, run in cases:
            run()
    assert [finding.message for finding in recording.report.findings if finding.kind == "corrupted-tensor"] == []
