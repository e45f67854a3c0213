"""Lookups in a large table and writes to a few of its rows, on any device."""

from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dispatchdbg
from dispatchdbg.ops import reference, sparse, stock
from tests import small_ops
from tests.judging import planted

ROWS = [5, 6, 20_000, 5, 32_767]
WAYS = {
    "embedding": lambda table, rows: torch.nn.functional.embedding(rows, table, padding_idx=6),
    "index_select": lambda table, rows: table.t().index_select(1, rows),
    "index": lambda table, rows: table[rows - len(table)],
    "gather": lambda table, rows: table.gather(0, rows[:, None].expand(-1, 32)),
}
BACKWARDS = ["embedding_dense_backward", "index_add", "index_put", "scatter_add"]


def record(path, device):
    table, rows = torch.rand(32_768, 32, device=device, requires_grad=True), torch.tensor(ROWS, device=device)
    with dispatchdbg.trace(path, recorder="python"):
        for way in WAYS.values():
            torch.autograd.grad(way(table, rows).square().sum(), table)


class Spoils(TorchDispatchMode):
    """Changes one element of an op's result: the last, or one in a row that nothing indexed."""

    def __init__(self, name, device, *, elsewhere=False):
        super().__init__()
        self.name, self.device, self.elsewhere, self.position = name, device, elsewhere, None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func._opname.strip("_").removesuffix("_impl") == self.name and small_ops.is_under_test(result, self.device):
            self.position = [size // 3 if self.elsewhere else size - 1 for size in result.shape]
            result[tuple(self.position)] += 0.01
        return result


def assert_only_the_rows_are_widened(path, device):
    record(path, device)
    with mock.patch.object(reference, "widen", wraps=reference.widen) as widen:
        found = small_ops.replayed(path)[0].conclusions
    assert (found.findings, dict(found.coverage.unchecked), found.coverage.sampled) == ([], {}, 0)
    indexing = [call.args[0] for call in widen.call_args_list if not call.args[0].op.base.endswith("zeros")]
    assert max(tensor.numel() for call in indexing for _, tensor in call.tensors()) < reference.LARGE_TABLE / 100


def assert_the_shadow_widens_only_the_rows(path, device, fault):
    """A sparse update with a row that many samples share, as a recommender's. `fault` is a row to spoil, or None."""

    def spoil(table, _, other, **__):
        if fault is not None and other.is_sparse:
            table[fault, 3] += 0.01
        return table

    torch.manual_seed(0)
    table = torch.nn.Embedding(140_000, 32, sparse=True, device=device)
    table.weight.data[77] = torch.nan
    optimizer, rows = torch.optim.SGD(table.parameters(), 0.1), torch.tensor(ROWS * 9, device=device)
    stock.remember()
    with (
        planted(torch.ops.aten.add_.Tensor, spoil, f"Sparse{device.upper()}"),
        mock.patch.object(reference, "widen", wraps=reference.widen) as widen,
        dispatchdbg.trace(path, shadow=True) as recording,
    ):
        (table(rows) * torch.randn(len(rows), 32, device=device)).sum().backward()
        optimizer.step()
    wrong = [one.evidence["position"] for one in recording.report.findings if one.kind != "non-finite"]
    assert wrong == ([] if fault is None else [[fault, 3]])
    assert (dict(recording.report.coverage.unchecked), recording.report.coverage.sampled) == ({}, 0)
    if device == "cpu" and fault is None:
        held = (sparse.values_of(tensor) for call in widen.call_args_list for _, tensor in call.args[0].tensors())
        assert max(tensor.numel() for tensor in held) < reference.LARGE_TABLE / 100


def assert_faults_are_placed(path, device, name, *, elsewhere):
    record(path, device)
    mode = Spoils(name, device, elsewhere=elsewhere)
    (finding,) = small_ops.replayed(path, mode=mode)[0].conclusions.findings
    assert name in finding.op and finding.evidence["position"] == mode.position
