"""Ops whose result is a sparse tensor."""

from unittest import mock

import pytest
import torch

from dispatchdbg.ops import reference, sparse
from tests.judging import assert_right, judge
from tests.sparse_tables import assert_a_table_is_judged_without_a_dense_gradient

aten = torch.ops.aten


def sparse_calls():
    def graph():  # with some edges twice
        edges = torch.randint(30, (2, 300))
        return torch.sparse_coo_tensor(edges, torch.randn(300), (30, 30), check_invariants=True)

    return [
        (aten.mul.Tensor, graph(), 0.3),
        (aten.mul_.Tensor, graph().coalesce(), 0.3),
        (aten.add.Tensor, graph(), graph()),
        (aten._coalesce.default, graph()),
        (aten.clone.default, graph()),
        (aten._to_sparse_csr.default, graph().to_dense()),
        (aten._to_sparse.sparse_dim, graph().to_dense(), 1),
        (aten._sparse_sparse_matmul.default, graph(), graph()),
    ]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("spoiled", ["nothing", "a value", "an index"])
@pytest.mark.parametrize("most_dense", [500, 1000], ids=["by stored values", "as dense"])
def test_a_sparse_result_is_judged(spoiled, most_dense):
    def spoil(outputs):
        *_, indices, values = sparse.parts(*outputs.values()).values()
        if spoiled == "a value":
            values[3] += 0.1
        elif spoiled == "an index":
            indices[..., 3] = (indices[..., 3] + 1) % 30

    for func, *args in sparse_calls():
        with mock.patch.object(reference, "MOST_WHOLE", most_dense):
            judgement = judge(func, *args, spoil=spoil)
        assert (judgement.unchecked, not judgement.mismatch) == (None, spoiled == "nothing"), func


def test_a_cast_rounds_each_duplicate_by_itself():
    twice = torch.sparse_coo_tensor([[1, 1]], [1.0003, 0.0003], (3,), check_invariants=True)
    assert_right(judge(aten._to_copy.default, twice, dtype=torch.float16))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_large_table_is_judged_without_a_dense_gradient(dtype):
    assert_a_table_is_judged_without_a_dense_gradient("cpu", dtype)


@pytest.mark.parametrize("func", [aten.add.Tensor, aten.sub.Tensor, aten.sub_.Tensor], ids=str)
@pytest.mark.parametrize("sparse_dims", [1, 2])
def test_a_position_that_is_stored_many_times_gets_the_tolerance_of_a_sum(func, sparse_dims):
    table, positions = torch.randn(100, 4, 16), torch.randint(3, (sparse_dims, 4000))
    other = torch.sparse_coo_tensor(
        positions, torch.randn(4000, *table.shape[sparse_dims:]), table.shape, check_invariants=True
    )
    assert_right(judge(func, table.clone(), other, alpha=0.3))
    spoiled = judge(
        func, table, other, alpha=0.3, spoil=lambda outputs: next(iter(outputs.values()))[1, 2, 3].add_(0.1)
    )
    assert spoiled.mismatch.evidence["position"] == [1, 2, 3]
