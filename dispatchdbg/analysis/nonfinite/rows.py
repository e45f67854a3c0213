"""Picks the ops that touch a non-finite value. The picking is done on columns, and only those ops become tuples."""

import itertools
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from dispatchdbg.analysis.nonfinite.operators import HOST_READS, UNSCALE
from dispatchdbg.analysis.nonfinite.stored import StoredValues
from dispatchdbg.analysis.passes import Summary
from dispatchdbg.analysis.selection import as_mask, is_computing, is_one_of, plain_values
from dispatchdbg.analysis.uses import Uses
from dispatchdbg.model.events import Access, Kind, Phase, extent
from dispatchdbg.model.indexed import DIGESTED_ELEMENTS, digested_elements
from dispatchdbg.model.overlap import View
from dispatchdbg.store.reader import Trace

_Ints = npt.NDArray[np.int64]
_Flags = npt.NDArray[np.bool_]

_PLACE = ("index", "op", "file", "line", "step", "phase")
_REST = ("role", "device", "forward", "direction", "args", "detail")
COLUMNS = ["kind", *_PLACE, *_REST, "inputs", "outputs"]
_LAYOUT = ("shape", "stride", "itemsize")
_SLOTS = 1 << 24  # storages share a flag modulo this; a clash costs one needless visit


class Place(NamedTuple):
    at: int  # the event's index
    op: str
    file: str | None
    line: int | None
    step: int
    phase: str


class Ref(NamedTuple):
    """A tensor. Without a digest, `nan` and `inf` are -1."""

    name: str
    access: str
    dtype: str
    storage: int
    start: int
    stop: int
    numel: int
    size: int  # bytes that it really covers, which is less than its extent if it has gaps
    nan: int
    inf: int
    position: int  # in `array`
    array: pa.StructArray  # that it came from, which has what is seldom needed
    layout: View | None  # of a part that no op saw on its own
    indexed: int | None  # if `nan` and `inf` count only the elements that the op indexed: how many those are

    @property
    def has_gaps(self) -> bool:
        return self.size < self.stop - self.start

    def part(self, dim: int, first: int, length: int) -> "Ref":
        """Of a tensor whose elements are distinct."""
        view = self.view()
        shape, start = (
            (*view.shape[:dim], length, *view.shape[dim:][1:]),
            self.start + first * view.stride[dim] * view.itemsize,
        )
        numel, stop = math.prod(shape), start + extent(shape, view.stride, 0, view.itemsize)[1]
        layout = View(self.name, self.access, self.dtype, view.itemsize, "", shape, view.stride, start)
        return self._replace(start=start, stop=stop, numel=numel, size=numel * view.itemsize, layout=layout)

    def view(self) -> View:
        if self.layout:
            return self.layout
        shape, stride, itemsize = (self.array.field(name)[self.position].as_py() for name in _LAYOUT)
        return View(self.name, self.access, self.dtype, itemsize, "", tuple(shape), tuple(stride), self.start)


class Row(NamedTuple):
    place: Place
    role: str
    device: str
    forward: int | None
    direction: str | None
    args: str | None
    detail: str | None
    before_backward: bool
    inputs: list[Ref]
    outputs: list[Ref]

    @property
    def seeds_backward(self) -> bool:
        """Backward begins by making ones like the loss."""
        is_seed = self.place.op == "aten.ones_like.default" and "preserve_format" in (self.args or "")
        return is_seed and self.before_backward and self.inputs[0].numel == 1


def _counts(refs: pa.StructArray, name: str) -> _Ints:
    if refs.type.get_field_index("digest") < 0:
        return np.full(len(refs), -1)
    return np.asarray(pc.struct_field(refs, ["digest", name]).fill_null(-1).to_numpy())


def _non_finite(refs: pa.StructArray) -> _Flags:
    return _counts(refs, "nan") + _counts(refs, "inf") > 0


_HAS_NON_FINITE = Summary(["outputs"], lambda batch: bool(_non_finite(batch["outputs"].flatten()).any()))


def any_non_finite(trace: Trace) -> bool:
    return any(_HAS_NON_FINITE.at(trace, number) for number in range(len(trace.keys)))


def _refs(column: pa.LargeListArray) -> list[list[Ref]]:
    refs = column.flatten()
    shapes = refs.field("shape")
    sizes, steps = shapes.flatten().to_numpy(), refs.field("stride").flatten().to_numpy()
    owners = pc.list_parent_indices(shapes).to_numpy()
    numel, distinct, span = np.ones((3, len(refs)), np.int64)
    np.multiply.at(numel, owners, sizes)
    np.multiply.at(distinct, owners, np.where(steps == 0, np.minimum(sizes, 1), sizes))
    np.add.at(span, owners, (sizes - 1) * steps)
    itemsize = refs.field("itemsize").to_numpy().astype(np.int64)
    start = refs.field("offset").to_numpy() * itemsize
    stop = start + span * itemsize * (numel > 0)
    numbers = (start, stop, numel, distinct * itemsize, _counts(refs, "nan"), _counts(refs, "inf"))
    named = (plain_values(refs.field(name)) for name in ("name", "access", "dtype", "storage"))
    homes = (range(len(refs)), [refs] * len(refs), [None] * len(refs), [None] * len(refs))
    made = map(Ref._make, zip(*named, *(array.tolist() for array in numbers), *homes, strict=True))
    return [list(itertools.islice(made, count)) for count in pc.list_value_length(column).to_numpy().tolist()]


class Scanner:
    """One pass over a trace. On the way it gathers the facts that need every row."""

    def __init__(self, stored: StoredValues, wanted: Collection[int]) -> None:
        self._stored, self._wanted = stored, np.array(sorted(wanted), np.int64)
        self._watched = np.zeros(_SLOTS, bool)  # storages that have held a non-finite value
        self._used_in_forward = np.zeros(_SLOTS, bool)
        self.scaler_steps: set[int] = set()  # in which a GradScaler looked at the gradients
        self.accumulating_steps: set[int] = set()  # in which backward wrote a `.grad`
        self.last_computing = self.last_update = -1  # the latter by an optimizer

    def used_in_forward(self, storage: int) -> bool:
        return bool(self._used_in_forward[storage % _SLOTS])

    def pick(self, batch: pa.RecordBatch) -> tuple[list[Row], int]:
        """The rows to visit, and how many computing ops they were picked from."""
        computes = as_mask(is_computing(batch))
        backward = as_mask(is_one_of(batch["phase"], Phase.BACKWARD))
        is_op = as_mask(is_one_of(batch["kind"], Kind.OP))
        accumulates = backward & is_op & as_mask(batch["forward"].is_null())
        index, steps = batch["index"].to_numpy(), batch["step"].to_numpy()
        self.accumulating_steps.update(np.unique(steps[accumulates]).tolist())
        self.scaler_steps.update(steps[as_mask(is_one_of(batch["op"], f"aten.{UNSCALE}_.default"))].tolist())
        self.last_computing = int(index[computes].max(initial=self.last_computing))
        updates = computes & as_mask(is_one_of(batch["phase"], Phase.OPTIMIZER))
        self.last_update = int(index[updates].max(initial=self.last_update))
        reads = as_mask(is_one_of(batch["op"], *HOST_READS))
        picked = self._touching(batch, computes) & (computes | accumulates | reads) | np.isin(index, self._wanted)
        return _rows(batch, picked), int(computes.sum())

    def _touching(self, batch: pa.RecordBatch, computes: _Flags) -> _Flags:
        inputs, outputs = batch["inputs"].flatten(), batch["outputs"].flatten()
        readers, writers = (pc.list_parent_indices(batch[name]).to_numpy() for name in ("inputs", "outputs"))
        read, written = inputs.field("storage").to_numpy(), outputs.field("storage").to_numpy()
        self._watched[written[_non_finite(outputs)] % _SLOTS] = True
        forward = computes & as_mask(is_one_of(batch["phase"], Phase.FORWARD))
        self._used_in_forward[read[forward[readers]] % _SLOTS] = True

        index = batch["index"].to_numpy()
        values = as_mask(is_one_of(batch["kind"], Kind.VALUE))[readers]
        self._stored.add(index[readers[values]], read[values], batch["detail"].take(readers[values]))
        mutated = as_mask(is_one_of(inputs.field("access"), Access.WRITE, Access.UPDATE))
        self._stored.add_writes(index[readers[mutated]], read[mutated])
        in_part = as_mask(pc.match_substring(batch["detail"], DIGESTED_ELEMENTS).fill_null(False))[writers]
        for row, storage in zip(writers[in_part].tolist(), written[in_part].tolist(), strict=True):
            self._stored.add_indexed(int(index[row]), storage, digested_elements(batch["detail"][row].as_py()) or 0)

        touching = np.zeros(len(batch), bool)
        touching[readers[self._watched[read % _SLOTS]]] = True
        touching[writers[self._watched[written % _SLOTS]]] = True
        return touching


def downstream(trace: Trace, starts: Collection[int], storages: Collection[int]) -> Iterator[Row]:
    """The ops at `starts`, and the forward ops that may touch what they wrote.

    The caller keeps `storages` up to date with what it still follows, and each batch begins from those.
    """
    wanted = np.array(list(starts), np.int64)
    for batch in trace.batches(COLUMNS):
        picked = np.isin(batch["index"].to_numpy(), wanted)
        if not (picked.any() or np.isin(batch["inputs"].flatten().field("storage").to_numpy(), list(storages)).any()):
            continue
        uses = Uses.of(batch)
        read, written = uses.by_row(~uses.is_output, len(batch)), uses.by_row(uses.is_output, len(batch))
        reached = set(storages)
        computes = as_mask(is_computing(batch))
        reads = computes | as_mask(is_one_of(batch["op"], *HOST_READS))
        for row in np.flatnonzero(reads & as_mask(is_one_of(batch["phase"], Phase.FORWARD))).tolist():
            if picked[row] or not reached.isdisjoint(read[row]):
                picked[row] = True
                reached.update(written[row])
        yield from _rows(batch, picked)


def _rows(batch: pa.RecordBatch, picked: _Flags) -> list[Row]:
    if not picked.any():
        return []
    before_backward = np.append(as_mask(is_one_of(batch["phase"], Phase.BACKWARD))[1:], True)[picked]
    batch = batch.take(np.flatnonzero(picked))
    places = map(Place._make, zip(*(plain_values(batch[name]) for name in _PLACE), strict=True))
    columns = (
        *(plain_values(batch[name]) for name in _REST),
        before_backward.tolist(),
        _refs(batch["inputs"]),
        _refs(batch["outputs"]),
    )
    rows = list(map(Row._make, zip(places, *columns, strict=True)))
    for row in rows:
        if row.detail and (indexed := digested_elements(row.detail)) is not None:
            row.outputs[:] = [output._replace(indexed=indexed) for output in row.outputs]
    return rows
