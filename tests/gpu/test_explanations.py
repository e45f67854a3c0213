"""Rebuilt values and explained errors, on CUDA. DEV=cpu runs those that need no GPU."""

import gc

import pytest
import torch

import dispatchdbg
from tests import mistakes, support, witnessing
from tests.gpu.anywhere import DEVICE, _needs_a_gpu  # noqa: F401
from tests.unit.test_errors import line_of

on_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA device")


def test_every_tensor_is_the_one_that_the_program_saw(path):
    assert witnessing.assert_values_are_the_programs(path, lambda: witnessing.training(DEVICE), reversed) > 700


def test_a_compiled_region_gives_its_tensors_and_those_inside(path):
    _, region = witnessing.assert_compiled_values_are_the_programs(path, DEVICE)
    assert "aten.tanh" in support.in_process("show", path, "--op", region.index, "--values")[1]


@on_cuda
def test_a_cuda_graph_gives_the_tensors_of_each_replay_and_of_its_ops(path):
    x, graph, seen = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph(), []
    (x.sin() * 2).sum().item()
    with dispatchdbg.trace(path):
        with torch.cuda.graph(graph):
            y = x.sin() * 2
        for _ in range(3):
            x.normal_()
            graph.replay()
            seen.append(witnessing.copies([x, y]))
    trace = dispatchdbg.load(path)
    replays = [event for event in trace.events() if event.op == "cuda.graph_replay" and event.kind == "launch"]
    for replay, (given, result) in zip(replays, seen, strict=True):
        assert witnessing.is_among(given, trace.inputs(replay.index).values())
        assert witnessing.is_among(result, trace.outputs(replay.index).values())
    captured = next(event for event in trace.events() if event.name == "aten.sin")
    assert torch.equal(trace.outputs(captured.index)["0"] * 2, seen[0][1])


@pytest.mark.parametrize(("work", "says"), mistakes.MISTAKES)
def test_the_report_names_the_lines_behind_the_error(path, work, says):
    mistakes.check(path, work, says, DEVICE)


@on_cuda
def test_a_kept_graph_runs_the_gpu_out_of_memory(path):
    mistakes.keep_graphs("cuda", False, 1)  # cuBLAS takes its workspaces
    gc.collect()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + (512 << 20)
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties(0).total_memory)
    try:
        with dispatchdbg.trace(path) as healthy:
            mistakes.keep_graphs("cuda", False, 60, 1 << 14)
        with pytest.raises(torch.OutOfMemoryError), dispatchdbg.trace(path) as recording:
            mistakes.keep_graphs("cuda", True, 2000, 1 << 14)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert not any(finding.kind == "op-error" for finding in healthy.report.findings)
    (finding,) = (finding for finding in recording.report.findings if finding.kind == "op-error")
    print(recording.report)
    assert "ran out of memory on cuda:0" in finding.message
    grew = next(place for place in finding.related if place.role == "grew")
    assert (grew.line, finding.evidence["kept_by"]) == (line_of(mistakes.keep_graphs, "grows"), "losses")
    assert "grew by 16.0 MiB in each of" in grew.message
    assert finding.evidence["held_bytes"] > 300 << 20
    assert "when it ran out" in support.in_process("show", path, "--memory")[1]
