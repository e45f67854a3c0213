"""Ops between a sparse tensor and a dense one, restated so that their check follows the stored positions."""

from dataclasses import replace

import torch

from dispatchdbg.ops import reference, sparse, stock
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.operator import operator_of
from dispatchdbg.ops.registry import provides

aten = torch.ops.aten


def _positions(table: object, other: object) -> torch.Tensor | None:
    """On the host: the indices of `other`, if it is a COO tensor that fits the dense `table`."""
    if not (isinstance(table, torch.Tensor) and isinstance(other, torch.Tensor) and other.layout == torch.sparse_coo):
        return None
    if table.layout != torch.strided or table.is_nested or (table.shape, table.dtype) != (other.shape, other.dtype):
        return None
    indices = reference.to_host(sparse.parts(other)["indices"])
    is_valid = all(((row >= 0) & (row < size)).all() for row, size in zip(indices.numpy(), table.shape, strict=False))
    return indices if is_valid and indices.numel() else None


@provides("equivalent", "add sub")
def _as_an_indexed_sum(call: Call) -> Call | None:
    """An indexed sum has pieces, and the tolerance of a sum, which a position needs if it is stored many times."""
    table, other = call["self"], call["other"]
    if "out" in call.arguments or _positions(table, other) is None or not table.is_floating_point():
        return None
    if other.is_coalesced() and not reference.stores_little(other):
        return None
    indices, values = sparse.parts(other.detach()).values()
    alpha, is_in_place = call["alpha"] * (1 if call.op.family == "add" else -1), call.op.is_in_place
    if len(indices) == 1:
        op = operator_of(aten.index_add_.default if is_in_place else aten.index_add.default)
        return Call(op, {"self": table, "dim": 0, "index": indices[0], "source": values, "alpha": alpha})
    op = operator_of(aten.index_put_.default if is_in_place else aten.index_put.default)
    with stock.in_use():
        return Call(op, {"self": table, "indices": list(indices), "values": values * alpha, "accumulate": True})


@provides("equivalent", "sparse_mask")
def _on_the_chosen_rows(call: Call) -> Call | None:
    """The host selects the rows, since the device's indexing kernel may have the very fault that is sought."""
    table, mask = call["self"], call["mask"]
    if "out" in call.arguments or not reference.stores_little(mask) or (positions := _positions(table, mask)) is None:
        return None
    if not mask.is_coalesced() or not (table.is_cpu or reference.fits_on_host(table.nbytes)):
        return None
    with stock.in_use():
        return replace(call, through=_with_values).with_arguments(self=reference.to_host(table)[tuple(positions)])


def _with_values(values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return sparse.map_values(mask, lambda _: values)
