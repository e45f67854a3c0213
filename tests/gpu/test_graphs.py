"""CUDA graphs: a replay is checked through the ops of its capture."""

import pytest
import torch

import dispatchdbg
from tests import support


def captured(function):
    """The graph, and what the function returned."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def verdict_of(path):
    report = dispatchdbg.bisect(path)
    print(report)
    return report


def line_here(marker):
    return support.line_of(__file__, marker)


def test_a_graph_that_draws_is_checked_and_its_weights_are_stored_once(path):
    def work():
        torch.manual_seed(0)
        layer, x = torch.nn.Linear(256, 256).cuda(), torch.ones(4, 256, device="cuda")
        with torch.no_grad():
            layer(x)
            graph, y = captured(
                lambda: torch.dropout(torch.dropout(layer(x), 0.5, True) * torch.tensor(2.0), 0.5, True)
            )
            return [(x.add_(1), graph.replay(), layer(y).sum().item())[2] for _ in range(20)]

    with dispatchdbg.trace(path):
        recorded = work()
    assert recorded == work()
    trace, report = dispatchdbg.load(path), verdict_of(path)
    assert trace.table["op"].to_pylist().count("cuda.graph_replay") == 20
    assert trace.files.values.stat().st_size < 256 * 256 * 4
    assert (report.verdict, report.coverage.unchecked, report.coverage.close) == ("clean", {}, 0)
    assert report.coverage.graph_nodes_checked == 20 * 4


@pytest.mark.parametrize("healthy", [False, True])
def test_a_nan_is_placed_on_the_captured_op_that_made_it(path, healthy):
    def loss():
        shifted = x - 1
        roots = shifted.sqrt()  # the root
        return (roots * 2).sum()

    with dispatchdbg.trace(path):
        x = torch.full((8,), 4.0, device="cuda")
        graph, total = captured(loss)
        for value in (3.0, 2.0 if healthy else 0.0):
            x.fill_(value)
            graph.replay()
            total.item()
    found = [(one.kind, one.op, one.line) for one in verdict_of(path).findings]
    assert found == ([] if healthy else [("non-finite", "aten.sqrt.default", line_here("the root"))])


BAD_INDEX = """
    import os, torch
    table, tokens = torch.randn(10, 4, device="cuda"), torch.zeros(3, dtype=torch.long, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rows = table[tokens + 1]  # culprit
        total = rows.sum()
    for token in (3, 8 if os.environ["HEALTHY"] else 9):
        tokens.fill_(token)
        graph.replay()
        print(total.item())
"""


@pytest.mark.parametrize("healthy", [False, True])
def test_a_device_assert_is_placed_on_the_captured_op(tmp_path, healthy):
    program = support.script(tmp_path, BAD_INDEX)
    report = verdict_of(support.record(tmp_path, program, device="cuda", healthy=healthy)[0])
    found = [(one.kind, one.op, one.line) for one in report.findings]
    assert found == ([] if healthy else [("bad-input", "aten.index.Tensor", support.line_of(program))])
    assert report.verdict == ("clean" if healthy else "found")


@pytest.mark.parametrize("healthy", [False, True])
def test_state_that_is_rebound_during_the_capture_is_freed_under_the_graph(path, healthy):
    with dispatchdbg.trace(path):
        state, graph = torch.zeros(64, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            state = state.add_(1) if healthy else state + 1  # rebinds
        for _ in range(2):
            graph.replay()
        state.sum().item()
    report = verdict_of(path)
    assert report.verdict == ("clean" if healthy else "found")
    for finding in report.findings:
        assert (finding.kind, finding.op) == ("bad-input", "cuda.graph_replay")
        assert [one.line for one in finding.related if one.role == "freed"] == [line_here("rebinds")]


KEEPING = {
    "a clone": (lambda result: result.clone(), torch.cat, False),
    "a view": (lambda result: result[:2], torch.cat, True),
    "a view that is read alone": (
        lambda result: result.detach(),
        lambda kept: [one.sum().item() for one in kept],
        True,
    ),
    "the tensor itself": (lambda result: result, torch.stack, True),
    "a view of which only the last is read": (lambda result: result[:2], lambda kept: kept[-1] * kept[-1], False),
    "the tensor, doubled after warm-up": (lambda result: result, lambda kept: torch.cat(kept[-2:]), False),
}


@pytest.mark.parametrize("name", KEEPING)
def test_results_that_a_later_replay_overwrites(path, name):
    keep, use, is_faulty = KEEPING[name]
    with dispatchdbg.trace(path) as recording:
        x, kept = torch.zeros(4, device="cuda"), []
        graph, result = captured(lambda: x.exp())
        for step in range(3):
            x.fill_(step)
            graph.replay()  # overwrites
            kept.append(keep(result))
        use(kept)
    found = [(one.kind, one.line) for one in recording.report.findings]
    assert found == [("corrupted-tensor", line_here("overwrites"))] * is_faulty


@pytest.mark.parametrize("healthy", [False, True])
def test_a_download_inside_a_graph_must_be_waited_for(path, healthy):
    with dispatchdbg.trace(path) as recording:
        x, host = torch.ones(64, device="cuda"), torch.zeros(64).pin_memory()
        graph, _ = captured(lambda: host.copy_(x * 2, non_blocking=True))
        graph.replay()
        if healthy:
            torch.cuda.current_stream().synchronize()
        host.sum()
    assert [one.kind for one in recording.report.findings] == ["race"] * (not healthy), str(recording.report)


@pytest.mark.parametrize("healthy", [False, True])
def test_an_external_event_orders_only_what_comes_before_it_in_the_graph(path, healthy):
    def work():
        early.mul_(2)
        reached.record()
        late.add_(1)

    with dispatchdbg.trace(path) as recording:
        early, late = torch.ones(64, device="cuda"), torch.ones(64, device="cuda")
        reached, side = torch.cuda.Event(external=True), torch.cuda.Stream()
        graph, _ = captured(work)
        graph.replay()
        side.wait_event(reached)
        with torch.cuda.stream(side):
            (early if healthy else late).sum().item()
        torch.cuda.synchronize()
    assert [one.kind for one in recording.report.findings] == ["race"] * (not healthy), str(recording.report)


def test_a_compiled_function_inside_a_graph(path):
    with dispatchdbg.trace(path), torch.no_grad():
        x, function = torch.randn(8, 8, device="cuda"), torch.compile(lambda x: (x @ x).softmax(1))
        function(x)
        graph, y = captured(lambda: function(x * 2) + 1)
        for _ in range(2):
            x.normal_()
            graph.replay()
            y.sum().item()
    report = verdict_of(path)
    assert (report.verdict, report.coverage.unchecked) == ("clean", {})


def test_a_graph_that_was_captured_before_the_trace_is_not_checked(path):
    x = torch.ones(4, device="cuda")
    graph, y = captured(lambda: x * 2)
    with dispatchdbg.trace(path):
        graph.replay()
        y.sum().item()
    report = verdict_of(path)
    assert (report.verdict, [one.reason.slug for one in report.coverage.unchecked_ops]) == (
        "inconclusive",
        ["graph-replay"],
    )
