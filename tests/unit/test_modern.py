"""Transforms, higher-order ops and unusual tensors give the same results, and what is not checked is counted."""

import functools

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import dispatchdbg
from dispatchdbg.torch_compat import COMPILES_UNDER_A_MODE
from tests.replaying import replay_here


def cond():
    x, weight = torch.randn(4), torch.randn(4, requires_grad=True)
    torch.cond(x.sum() > 0, lambda a: (a * weight).sin(), lambda a: (a * weight).cos(), (x,)).sum().backward()
    return weight.grad


def flex():
    query = torch.randn(1, 2, 16, 16)
    return flex_attention(query, query, query, lambda score, batch, head, row, column: score + row - column) + query


def vmap():
    gradient = torch.func.grad(lambda weight, x: (weight * x).sin().sum())
    return torch.vmap(gradient, in_dims=(None, 0))(torch.randn(4), torch.randn(5, 4))


def selective_checkpoint():
    x = torch.randn(4, 4, requires_grad=True)
    saving = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    checkpoint(lambda a: torch.dropout(a @ a, 0.5, True), x, use_reentrant=False, context_fn=saving).sum().backward()
    return x.grad


def jagged():
    rows = torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)], layout=torch.jagged, requires_grad=True)
    torch.nn.functional.linear(rows, torch.randn(3, 4)).relu().values().sum().backward()
    return rows.grad.values()


def meta():
    with torch.device("meta"):
        layer = torch.nn.Linear(3, 3)
        layer(torch.ones(3))
    layer.to_empty(device="cpu").reset_parameters()
    return layer(torch.ones(3))


def fake():
    with torch._subclasses.FakeTensorMode():
        shape = torch.ones(3).sin().shape
    return torch.ones(shape)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    ("work", "eager"),
    [(cond, True), *((work, False) for work in (cond, flex, vmap, selective_checkpoint, jagged, meta, fake))],
)
def test_same_results_and_a_clean_replay(path, work, eager):
    if work in (cond, flex) and not COMPILES_UNDER_A_MODE:
        pytest.skip("in this torch, a higher-order op raises under any mode")
    torch.manual_seed(0)
    with dispatchdbg.trace(path, eager=eager) as recording:
        recorded = work()
    torch.manual_seed(0)
    assert torch.equal(recorded, work())
    found = replay_here(path)
    is_opaque = work is flex and dispatchdbg.load(path).info.environment["recorder"] == "python"
    assert (recording.report.findings, found.verdict) == ([], "inconclusive" if is_opaque else "clean")
    assert found.coverage.unchecked == ({"opaque": 1} if is_opaque else {})


def test_eager_shows_the_line_inside_a_compiled_function_and_ends_with_the_trace(path):
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
    def root(x):
        return x.sqrt()

    with dispatchdbg.trace(path, eager=True) as recording:
        root(-torch.ones(2)).sum().item()
    (finding,) = recording.report.findings
    assert (finding.op, finding.line, graphs) == ("aten.sqrt.default", root.__wrapped__.__code__.co_firstlineno + 2, [])
    root(torch.ones(2))
    assert len(graphs) == 1


@pytest.mark.skipif(not COMPILES_UNDER_A_MODE, reason="in this torch, a higher-order op raises under any mode")
def test_the_shadow_counts_a_launch_as_opaque(path):
    flex()
    with dispatchdbg.trace(path, shadow=True) as recording:
        flex()
    assert set(recording.report.coverage.unchecked) == {"opaque"}
