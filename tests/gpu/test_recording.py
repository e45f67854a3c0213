from pathlib import Path

import pytest
import torch

import dispatchdbg
from dispatchdbg.devices.cuda import capture, driver, kernel
from tests import support


def waits(path):
    return [event.details["reason"] for event in dispatchdbg.load(path).events() if event.kind == "wait"]


def assert_replays_exactly(path):
    report = dispatchdbg.bisect(path)
    assert (report.verdict, report.coverage.matched) == ("clean", report.coverage.total), report


def test_recording_does_not_wait_for_the_device(path):
    """The stream is held shut until the host opens it, so any wait would never end."""
    model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.Dropout(), torch.nn.Linear(512, 8)).cuda()
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(64, 256).pin_memory()

    def step():
        model(batch.to("cuda", non_blocking=True)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(2):  # loading kernels waits for the device, with or without us
        step()
    gate, context = torch.zeros(1, dtype=torch.int32).pin_memory(), driver.Context(0)
    shut = context.driver.cuStreamWaitValue32_v2
    shut.argtypes = context.driver.cuStreamWriteValue32_v2.argtypes
    opener = gate.numpy()
    with dispatchdbg.trace(path):
        context.call(shut, 0, gate.data_ptr(), 1, 0)
        step()
        still_shut = not torch.cuda.current_stream().query()
        opener[0] = 1
    assert still_shut
    assert waits(path) == ["at the start", "at the end"]
    assert_replays_exactly(path)


def test_a_full_ring_waits_and_loses_nothing(path, monkeypatch):
    monkeypatch.setattr(capture, "RING_BYTES", 1 << 20)
    weights = [torch.randn(700_001, device="cuda") for _ in range(4)]
    with dispatchdbg.trace(path):
        torch.cuda._sleep(100_000_000)
        sum(weights).sum()
    assert "for room for values" in waits(path)
    assert_replays_exactly(path)


def test_more_digests_than_the_ring_holds(path):
    tensors = [torch.zeros(3, device="cuda") for _ in range(500)]
    with dispatchdbg.trace(path):
        for _ in range(150):
            torch._foreach_add_(tensors, 1)
    events = [event for event in dispatchdbg.load(path).events() if event.computes]
    assert [{ref.digest.sum for ref in event.outputs} for event in events] == [{3.0 * n} for n in range(1, 151)]


def test_torchs_allocator_is_left_alone(path):
    def work():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        (weights.T[::2] * 2).sum()
        return torch.cuda.memory_stats()["allocation.all.allocated"] - before, torch.cuda.max_memory_allocated()

    weights = torch.randn(512, 512, device="cuda")
    plain = work()
    with dispatchdbg.trace(path):
        assert work() == plain


def test_streams_copies_and_the_backward_thread(path):
    side, weights = torch.cuda.Stream(), torch.ones(8, device="cuda", requires_grad=True)
    pinned = torch.ones(8).pin_memory()
    with dispatchdbg.trace(path):
        with torch.cuda.stream(side):
            batch = pinned.to("cuda", non_blocking=True)
        torch.cuda.current_stream().wait_stream(side)
        scaled = (weights * batch + torch.ones(8).cuda()).sin()  # forward
        scaled.sum().backward()
    events = list(dispatchdbg.load(path).events())
    copies = [(event.stream, event.non_blocking, event.direction, event.pinned) for event in events if event.direction]
    assert copies == [(side.cuda_stream, True, "host_to_device", True), (0, False, "host_to_device", False)]
    cosine = next(event for event in events if event.op == "aten.cos.default")
    assert (cosine.phase, cosine.line) == ("backward", support.line_of(__file__, "forward"))
    assert cosine.thread != events[0].thread
    assert_replays_exactly(path)


def test_without_nvrtc_it_says_so_and_still_marks(path, monkeypatch, capsys):
    def refuse(index):
        raise driver.DriverError("NVRTC is not available")

    monkeypatch.setattr(kernel, "load", refuse)
    with dispatchdbg.trace(path):
        torch.ones(4, device="cuda").exp()
    assert "no digests on cuda:0" in capsys.readouterr().err
    assert {event.progress for event in dispatchdbg.load(path).events() if event.computes} == {"finished"}
    assert "no digests on cuda:0" in str(dispatchdbg.bisect(path))


def test_without_the_driver_it_says_so_and_still_replays(path, monkeypatch, capsys):
    def refuse():
        raise driver.DriverError("libcuda.so.1 cannot be opened")

    monkeypatch.setattr(driver, "library", refuse)
    weights = torch.randn(40, 30, device="cuda")
    with dispatchdbg.trace(path, sync=True):
        weights.T[3:].exp().sum()
    assert "refused progress marks" in capsys.readouterr().err
    assert_replays_exactly(path)


def test_graph_capture_takes_nothing_of_ours(path):
    x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with dispatchdbg.trace(path):
        with torch.cuda.graph(graph):
            y = x * 2
        for _ in range(3):
            x += 1
            graph.replay()
            total = y.sum().item()
    assert total == 64
    assert dispatchdbg.bisect(path, ignore="graph_replay").verdict == "clean"


def test_marks_outlive_sigkill(tmp_path):
    program = support.script(tmp_path, """
        import os, torch
        torch.ones(4, device="cuda").exp().sum().item()
        os.kill(os.getpid(), 9)
    """)  # fmt: skip
    trace, done = support.record(tmp_path, program)
    assert "died outside any op" in done.stderr
    loaded = dispatchdbg.load(trace)
    assert [event.progress for event in loaded.events() if event.computes][:3] == ["finished"] * 3
    assert next(event for event in loaded.events() if event.op == "aten.sum.default").outputs[0].digest.min > 10
    assert not list(Path("/dev/shm").glob(f"dispatchdbg-{loaded.info.run}*"))
    assert sorted(file.name for file in tmp_path.iterdir()) == ["program.py", "trace.arrow", "trace.values.arrow"]


@pytest.mark.parametrize("flag", ["--shadow", "--light"])
def test_other_modes(tmp_path, flag):
    name, kind = ("wrong_gradient", "wrong-result") if flag == "--shadow" else ("label_past_end", "device-fault")
    program = support.PROGRAMS / f"{name}.py"
    trace, done = support.record(tmp_path, program, flag, device="cuda")
    assert f"error[{kind}]" in done.stderr
    (finding,) = support.bisect(trace, "--no-replay")["findings"]
    assert (finding["kind"], finding["line"]) == (kind, support.line_of(program))


def test_doctor():
    done = support.cli("doctor")
    assert (done.returncode, done.stdout.count("ok ")) == (0, 9), done.stdout
