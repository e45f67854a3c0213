"""What sparse optimizers do to a table that is large enough not to be checked as a dense one."""

from unittest import mock

import torch

from dispatchdbg.ops import sparse
from dispatchdbg.ops.reference_devices import ReferenceDevices
from tests.judging import assert_right, judge

aten = torch.ops.aten
_SHAPE = (70_000, 16)


def assert_a_table_is_judged_without_a_dense_gradient(device, dtype):
    torch.manual_seed(0)
    table, values = torch.randn(_SHAPE).to(device, dtype), torch.randn(300, _SHAPE[1]).to(device, dtype)
    rows = (torch.rand(1, 300) ** 8 * (_SHAPE[0] - 1)).long().to(device)  # a quarter of them are row 0
    gradient = torch.sparse_coo_tensor(rows, values, _SHAPE, check_invariants=True)
    calls = [
        (aten.add_.Tensor, (table, gradient), {"alpha": -0.1}),
        (aten.add.Tensor, (table, gradient.coalesce()), {}),
        (aten.sparse_mask.default, (table, gradient.coalesce()), {}),
        (aten.sparse_mask.default, (table, gradient), {}),
        (aten._coalesce.default, (gradient,), {}),
    ]

    def run(func, args, kwargs, row):
        def spoil(outputs):
            sparse.values_of(*outputs.values())[row, 5] += 30

        copies = [tensor.clone() for tensor in args]
        with mock.patch.object(torch.Tensor, "to_dense", side_effect=AssertionError):
            return judge(func, *copies, spoil=None if row is None else spoil, devices=ReferenceDevices(), **kwargs)

    for func, args, kwargs in calls:
        assert_right(run(func, args, kwargs, None))
        assert run(func, args, kwargs, -1).mismatch, func
    assert run(*calls[0], -1).mismatch.evidence["position"] == [_SHAPE[0] - 1, 5]  # which the gradient leaves alone
