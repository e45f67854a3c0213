"""What a sparse optimizer does to a large table. A sparse call has no pieces, so these are restated without one."""

from dataclasses import replace

import torch

from dispatchdbg.ops import reference, sparse
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.operator import operator_of
from dispatchdbg.ops.registry import provides

aten = torch.ops.aten


def _rows(table: torch.Tensor, other: object) -> torch.Tensor | None:
    """On the host: the rows that `other` stores, if it is a few valid ones of a large dense table."""
    if not (isinstance(other, torch.Tensor) and other.layout == torch.sparse_coo and reference.stores_little(other)):
        return None
    if table.layout != torch.strided or (table.shape, table.dtype) != (other.shape, other.dtype):
        return None
    indices = reference.to_host(sparse.parts(other)["indices"])
    return indices[0] if len(indices) == 1 and ((indices >= 0) & (indices < len(table))).all() else None


@provides("equivalent", "add")
def _as_an_indexed_sum(call: Call) -> Call | None:
    if "out" in call.arguments or _rows(table := call["self"], call["other"]) is None:
        return None
    indices, values = sparse.parts(call["other"]).values()
    op = operator_of(aten.index_add_.default if call.op.is_in_place else aten.index_add.default)
    return Call(op, {"self": table, "dim": 0, "index": indices[0], "source": values, "alpha": call["alpha"]})


@provides("equivalent", "sparse_mask")
def _on_the_chosen_rows(call: Call) -> Call | None:
    """The host selects them, since the device's indexing kernel may have the very fault that is being looked for."""
    table, mask = call["self"].detach(), call["mask"]
    if "out" in call.arguments or (rows := _rows(table, mask)) is None or not mask.is_coalesced():
        return None
    if not (table.is_cpu or reference.fits_on_host(table.nbytes)):
        return None
    return replace(call, through=_with_values).with_arguments(self=reference.to_host(table)[rows])


def _with_values(values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return sparse.map_values(mask, lambda _: values)
