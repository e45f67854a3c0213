"""Checking a lookup in a large table, or a write to a few of its rows, on just the rows that it indexes."""

from collections.abc import Callable, Iterator
from typing import Self

import numpy as np
import torch

from dispatchdbg.ops import slices, stock
from dispatchdbg.ops.arithmetic import same
from dispatchdbg.ops.call import CPU, Call, Outputs
from dispatchdbg.ops.check import Check, Judgement, cheapest_form
from dispatchdbg.ops.reference import LARGE_TABLE, MOST_SHARE, fits_on_host, to_host

_MOST_DOWNLOADS = 256  # runs of rows. Beyond that, an accelerator is quicker to check the whole call itself
_LOOKUPS = frozenset({"embedding", "index_select", "gather", "index", "_unsafe_index"})
_WRITES = frozenset(
    {
        "index_add",
        "index_copy",
        "index_fill",
        "index_put",
        "_index_put_impl",
        "scatter",
        "scatter_add",
        "scatter_reduce",
    }
)
_GRADIENT = "embedding_dense_backward"  # it writes rows of a table of zeros
_BY_INDEX = _LOOKUPS | _WRITES | {_GRADIENT}

MakeCheck = Callable[[Call], Check]


class Rows:
    """The rows of a table, along one dimension, that a call indexes. `call` is the same call on a table of those."""

    def __init__(self, whole: Call, table: str | None, dim: int, size: int, index_name: str) -> None:
        index = dict(whole.tensors())[index_name]
        self.table, self._dim, self._size = table, dim, size
        self._rows, inverse = np.unique(to_host(index).numpy() % size, return_inverse=True)
        self._index_name, self._whole = index_name, whole
        self._renumbered = torch.from_numpy(inverse.reshape(index.shape)).to(index.dtype)
        breaks = np.flatnonzero(np.diff(self._rows) > 1) + 1
        self._runs = [(int(run[0]), len(run)) for run in np.split(self._rows, breaks)]

    @classmethod
    def of(cls, call: Call) -> Self | None:
        """None unless the table is large and few of its rows are indexed. The indices must be valid."""
        if not all(_is_plain(tensor) for _, tensor in call.tensors()):
            return None
        table = {"embedding": "weight", _GRADIENT: None}.get(call.op.family, "self")
        shape = call[table].shape if table else (call["num_weights"], *call["grad_output"].shape[-1:])
        given = call[argument := "indices" if "indices" in call.op.parameters else "index"]
        listed = list(enumerate(given)) if isinstance(given, list) else [(call.get("dim", 0), given)]
        indices = {dim: index for dim, index in listed if index is not None}
        if np.prod(shape) < LARGE_TABLE or not indices:
            return None
        if any(
            index.dtype not in (torch.int32, torch.int64) or index.numel() > LARGE_TABLE for index in indices.values()
        ):
            return None
        if not all(-len(shape) <= dim < len(shape) for dim in indices):  # the op is about to raise
            return None
        dim = max(indices, key=shape.__getitem__)
        rows = cls(call, table, dim, shape[dim], f"{argument}[{dim}]" if isinstance(given, list) else argument)
        others = (tensor.numel() for name, tensor in call.tensors() if name != table)
        selected = indices[dim].numel() * np.prod(shape) // shape[dim]
        is_quicker = call.device == CPU or (
            len(rows._runs) <= _MOST_DOWNLOADS and max(selected, *others) <= LARGE_TABLE
        )
        return rows if is_quicker and len(rows._rows) <= MOST_SHARE * shape[dim] else None

    def call(self) -> Call:
        def on_host(name: str, tensor: torch.Tensor) -> torch.Tensor:
            if name == self.table:
                return self.of_table(tensor)
            return self._renumbered if name == self._index_name else to_host(tensor)

        call = self._whole.map_leaves(on_host)
        if self.table is None:
            padding = np.flatnonzero(self._rows == call["padding_idx"])
            return call.with_arguments(num_weights=len(self._rows), padding_idx=int(padding[0]) if len(padding) else -1)
        return call.with_arguments(padding_idx=-1) if "padding_idx" in call.arguments else call

    def of_table(self, table: torch.Tensor) -> torch.Tensor:
        """By views and copies, since an indexing kernel may have the very fault that is being looked for."""
        return torch.cat([to_host(table.narrow(self._dim, *run)) for run in self._runs], self._dim)

    def restore(self, table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        for run, values in zip(self._runs, rows.split([count for _, count in self._runs], self._dim), strict=True):
            table.narrow(self._dim, *run).copy_(values)
        return table

    def others(self, table: torch.Tensor) -> Iterator[torch.Tensor]:
        starts = [0, *(start + count for start, count in self._runs)]
        stops = [*(start for start, _ in self._runs), self._size]
        return (table.narrow(self._dim, start, stop - start) for start, stop in zip(starts, stops, strict=True))


def _is_plain(tensor: torch.Tensor) -> bool:
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return tensor.layout == torch.strided and tensor.numel() > 0 and not is_special


def check_of(call: Call, make: MakeCheck, make_exhaustive: MakeCheck, *, rest_is_guarded: bool) -> Check | None:
    """None if the whole call is to be checked.

    `rest_is_guarded` says that the caller sees to it that a write in place changes nothing else in the table.
    Otherwise the rest is compared with a copy, which pays only on the CPU, for a table that it would not check whole.
    """
    is_on_cpu = call.device == CPU
    call = cheapest_form(call) if is_on_cpu else call
    if call.op.family not in _BY_INDEX or "out" in call.arguments:
        return None
    needs_copy = call.op.is_in_place and not rest_is_guarded
    if needs_copy and not (is_on_cpu and call["self"].numel() > slices.MOST_WHOLE):
        return None
    with stock.in_use():
        if (rows := Rows.of(call)) is None:
            return None
        few = rows.call()
        if call.op.family in _LOOKUPS:
            return make(few)
        if not needs_copy:
            return _WriteCheck(call, rows, few, make, make_exhaustive, is_overwritten=call.op.is_in_place)
        if not fits_on_host(call["self"].nbytes):
            return None
        kept = call.with_arguments(self=call["self"].detach().clone())
        return _WriteCheck(kept, rows, few, make, make_exhaustive, is_overwritten=False)


class _WriteCheck(Check):
    """The output is a whole table. If anything in it is amiss, the whole check says what, and where."""

    def __init__(
        self, call: Call, rows: Rows, few: Call, make: MakeCheck, make_exhaustive: MakeCheck, *, is_overwritten: bool
    ) -> None:
        """With `is_overwritten`, the op writes `call`'s table in place, and the caller guards the other rows."""
        self._whole, self._rows, self._few, self._make_exhaustive = call, rows, few, make_exhaustive
        self._check, self._is_overwritten = make(few), is_overwritten

    def _verdict(self, outputs: Outputs) -> Judgement:
        ((name, table),), call = outputs.items(), self._whole
        shape = call["self"].shape if self._rows.table else (call["num_weights"], call["grad_output"].shape[-1])
        if table.shape == shape and (self._is_overwritten or self._rest_is_right(table)):
            judgement = self._check.judge({name: self._rows.of_table(table)})
            if not (judgement.mismatch or judgement.unchecked):
                return judgement
        if self._is_overwritten:
            call = call.with_arguments(self=self._rows.restore(table.clone(), self._few["self"]))
        return self._make_exhaustive(call).judge(outputs)

    def _rest_is_right(self, table: torch.Tensor) -> bool:
        if self._rows.table is None:
            return not any(part.count_nonzero() for part in self._rows.others(table))
        pairs = zip(self._rows.others(table), self._rows.others(self._whole["self"]), strict=True)
        return all(torch.equal(*pair) or same(*pair).all() for pair in pairs)

    def unit(self, dtype: torch.dtype) -> float:
        return self._check.unit(dtype)

    def covers(self, name: str) -> bool:
        return True

    def expectation(self, name: str) -> None:
        return None
