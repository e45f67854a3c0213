"""Sifting a whole trace, on its columns, for ops that did not fail and yet seem to have had a bad input.

This runs at the end of every recording. Python sees each distinct way of calling an op once, not each call.
"""

import bisect
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from dispatchdbg.analysis.inputs import recorded
from dispatchdbg.analysis.passes import Pass, Summary
from dispatchdbg.analysis.selection import as_mask, is_one_of
from dispatchdbg.model import overlap
from dispatchdbg.model.domains import domain_of
from dispatchdbg.model.domains.constraints import Constraint
from dispatchdbg.model.events import Access, Progress, Role, Status, TensorRef
from dispatchdbg.store.reader import Trace

Ints = npt.NDArray[np.int64]
Mask = npt.NDArray[np.bool_]

_COLUMNS = ("index", "op", "role", "device", "args", "inputs", "status", "progress")
_MOST_FORMS = 5000  # distinct calls looked at; the replay has no such limit
_MIX = 0x2545F4914F6CDD1D


class _Demand(NamedTuple):
    """One constraint, on the calls that were made alike."""

    constraint: Constraint
    events: Ints
    storages: Ints
    starts: Ints  # of the operand in its storage, in bytes
    stops: Ints


class _Digests(NamedTuple):
    nan: npt.NDArray[Any]
    inf: npt.NDArray[Any]
    min: npt.NDArray[Any]
    max: npt.NDArray[Any]
    sum: npt.NDArray[Any]


def _numpy(column: pa.Array) -> npt.NDArray[Any]:
    return np.asarray(column.to_numpy(zero_copy_only=False))


def _mixed(*parts: Ints) -> Ints:
    """A hash. A collision would only hide a call from this sieve: whatever passes is proven on its own."""
    mixed = np.zeros(len(parts[0]), np.int64)
    for part in parts:
        mixed = (mixed + part + 1) * _MIX
        mixed ^= mixed >> 29
    return mixed


def _sums(values: Ints, bounds: Ints) -> Ints:
    running = np.concatenate([[0], np.cumsum(values)])
    return np.asarray(running[bounds[1:]] - running[bounds[:-1]])


def _bounds(lists: pa.Array) -> Ints:
    offsets = _numpy(lists.offsets)
    return np.asarray(offsets - offsets[0])


class _Tensors:
    """The tensors of a column of inputs or outputs, end to end."""

    def __init__(self, lists: pa.Array) -> None:
        self.flat, self.bounds = lists.flatten(), _bounds(lists)
        self.rows = np.repeat(np.arange(len(lists)), np.diff(self.bounds))

    def __getitem__(self, field: str) -> Ints:
        return _numpy(self.flat.field(field))

    def keep(self, wanted: Mask) -> "_Tensors":
        offsets = np.concatenate([[0], np.cumsum(_sums(wanted.astype(np.int64), self.bounds))])
        return _Tensors(pa.LargeListArray.from_arrays(offsets, pc.filter(self.flat, wanted)))

    @cached_property
    def _dims(self) -> tuple[Ints, Ints, Ints]:
        shapes = self.flat.field("shape")
        return _numpy(shapes.flatten()), _numpy(self.flat.field("stride").flatten()), _bounds(shapes)

    @cached_property
    def extents(self) -> tuple[Ints, Ints]:
        (sizes, steps, bounds), offset, itemsize = self._dims, self["offset"], self["itemsize"]
        return offset * itemsize, (offset + _sums((sizes - 1) * steps, bounds) + 1) * itemsize

    def forms(self, *more: Ints, strides: bool) -> Ints:
        """For each row, a hash of its tensors' shapes and of what else is given for each."""
        sizes, steps, bounds = self._dims
        dims = np.arange(len(sizes)) - np.repeat(bounds[:-1], np.diff(bounds))
        each = _sums(_mixed(dims, sizes, steps * strides), bounds)
        return _sums(_mixed(np.arange(len(each)) - self.bounds[self.rows], each, self["itemsize"], *more), self.bounds)


def _refs(batch: pa.RecordBatch, row: int) -> list[TensorRef]:
    refs = batch["inputs"][row].as_py()
    return [TensorRef(**{**ref, "shape": tuple(ref["shape"]), "stride": tuple(ref["stride"])}) for ref in refs]


def _alike(forms: Ints, rows: Ints) -> Iterator[tuple[int, Ints]]:
    order = np.argsort(forms, kind="stable")
    distinct, starts = np.unique(forms[order], return_index=True)
    return zip(distinct.tolist(), np.split(rows[order], starts[1:]), strict=False)


def _writes(batch: pa.RecordBatch) -> tuple[_Tensors, Mask]:
    tensors = _Tensors(batch["outputs"])
    return tensors, ~as_mask(is_one_of(batch["role"], Role.VIEW))[tensors.rows]


def _written(batch: pa.RecordBatch) -> Ints:
    tensors, writes = _writes(batch)
    return np.unique(tensors["storage"][writes])


_WRITTEN = Summary(["role", "outputs"], _written)


class _Writers:
    """Finds the batches that last wrote some storages, mostly without going far back."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._newest: dict[int, int] = {}  # by a batch's key: the highest storage that it or an earlier one wrote
        self._answers: dict[int, dict[int, int]] = {}  # by the key of a batch that asked: each storage's batch, or -1

    def before(self, number: int, storages: Ints) -> list[int]:
        trace, keys, found = self._trace, self._trace.keys, dict.fromkeys(storages.tolist(), -1)
        known = next((at for at in reversed(range(number)) if keys[at] in self._newest), -1)
        for at in range(known + 1, number):
            self._newest[keys[at]] = int(_WRITTEN.at(trace, at).max(initial=self._newest[keys[at - 1]] if at else -1))
        for at in reversed(range(number)):
            if not len(storages := storages[storages <= self._newest[keys[at]]]):
                break
            answers = self._answers.get(keys[at], {})
            here = {storage: answers[storage] for storage in storages.tolist() if storage in answers}
            here |= dict.fromkeys(storages[np.isin(storages, _WRITTEN.at(trace, at))].tolist(), keys[at])
            found |= here
            storages = storages[~np.isin(storages, list(here))]
        self._answers[keys[number]] = found
        places = ((bisect.bisect_left(keys, key), key) for key in sorted({*found.values()}))
        return [at for at, key in places if keys[at] == key]


class Sieve(Pass):
    columns = _COLUMNS

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.suspects: dict[int, Ints] = {}  # by a batch's key
        self._writers = _Writers(trace)
        self._digested = not trace.info.options.get("light")
        self._overlaps: dict[int, bool] = {}
        self._constraints: dict[int, list[tuple[int, Constraint]]] = {}

    @property
    def signs(self) -> int:
        return len(self.suspects)

    def add(self, batch: pa.RecordBatch, number: int) -> None:
        ops = batch["op"].fill_null("").dictionary_encode()
        traits = np.array([_traits(op) for op in ops.dictionary.to_pylist()], np.int64)[_numpy(ops.indices)]
        name, by_layout, has_domain, enforced = traits.T
        ran = as_mask(is_one_of(batch["status"], Status.RETURNED)) & as_mask(is_one_of(batch["role"], Role.COMPUTE))
        ran &= ~as_mask(is_one_of(batch["progress"], Progress.QUEUED))
        found = list(self._find_overlaps(batch, ran & (by_layout > 0), name))
        # Where a kernel that checks its arguments came to its end, there is nothing to find.
        passed = as_mask(is_one_of(batch["device"], "cpu")) | as_mask(is_one_of(batch["progress"], Progress.FINISHED))
        rows = np.flatnonzero(ran & (has_domain > 0) & ~(passed & (enforced > 0)))
        if len(rows) and self._digested:
            calls = batch.select(["index", "op", "args", "inputs"]).take(rows)
            found += self._refuted(list(self._demands(calls, name[rows])), number)
        if any(map(len, found)):
            self.suspects[self.trace.keys[number]] = np.concatenate(found)

    def _refuted(self, demands: list[_Demand], number: int) -> Iterator[Ints]:
        if demands:
            wanted = np.unique(np.concatenate([demand.storages for demand in demands]))
            numbers = [*self._writers.before(number, wanted), number]
            yield from _refuted(
                (self.trace.decode(at, ["index", "role", "outputs"]) for at in numbers), wanted, demands
            )

    def _find_overlaps(self, batch: pa.RecordBatch, wanted: Mask, name: Ints) -> Iterator[Ints]:
        tensors = _Tensors(batch["inputs"])
        written = as_mask(is_one_of(tensors.flat.field("access"), Access.WRITE, Access.UPDATE))
        wanted = wanted & (_sums(written.astype(np.int64), tensors.bounds) > 0)
        address = tensors["address"]
        aliased = _meeting(tensors.rows, address, address + tensors["nbytes"], wanted[tensors.rows])[0]
        if not aliased.any():
            return
        tensors = tensors.keep(aliased)
        start, stop = (tensors["address"] + end for end in tensors.extents)
        met, gaps = _meeting(tensors.rows, start, stop, np.ones(len(start), np.bool_))
        rows = np.unique(tensors.rows[met])
        forms = _mixed(tensors.forms(gaps, written[aliased].astype(np.int64), strides=True), name)
        for form, alike in _alike(forms[rows], rows):
            if form not in self._overlaps and len(self._overlaps) < _MOST_FORMS:
                row = int(alike[0])
                self._overlaps[form] = recorded.overlap_in(batch["op"][row].as_py(), _refs(batch, row)) is not None
            if self._overlaps.get(form):
                yield _numpy(batch["index"])[alike]

    def _demands(self, batch: pa.RecordBatch, name: Ints) -> Iterator[_Demand]:
        tensors, args = _Tensors(batch["inputs"]), batch["args"].dictionary_encode()
        scalars = np.array([hash(text) for text in args.dictionary.to_pylist()], np.int64)[_numpy(args.indices)]
        forms = _mixed(tensors.forms(strides=False), name, scalars)
        index, storage, (start, stop) = _numpy(batch["index"]), tensors["storage"], tensors.extents
        for form, alike in _alike(forms, np.arange(len(batch))):
            if form not in self._constraints and len(self._constraints) < _MOST_FORMS:
                self._constraints[form] = _constraints_of(batch, int(alike[0]))
            for position, constraint in self._constraints.get(form, ()):
                at = tensors.bounds[alike] + position
                yield _Demand(constraint, index[alike], storage[at], start[at], stop[at])


@cache
def _traits(op: str) -> tuple[int, bool, bool, bool]:
    domain = domain_of(op)
    return hash(op), overlap.is_checked(op), domain is not None, domain is not None and domain.enforced


def _meeting(rows: Ints, start: Ints, stop: Ints, among: Mask) -> tuple[Mask, Ints]:
    """The tensors of each row in which two ranges meet, and how far each begins after the one before it."""
    picked = np.flatnonzero(among)
    order = picked[np.lexsort((start[picked], rows[picked]))]
    left, right = order[:-1], order[1:]
    meets = (rows[left] == rows[right]) & (start[right] < stop[left])
    gaps = np.full(len(rows), -1)
    gaps[right[meets]] = (start[right] - start[left])[meets]
    return np.isin(rows, rows[left[meets]]), gaps


def _constraints_of(batch: pa.RecordBatch, row: int) -> list[tuple[int, Constraint]]:
    refs = _refs(batch, row)
    positions = {ref.name: position for position, ref in enumerate(refs) if ref.is_read}
    found = recorded.constraints(batch["op"][row].as_py(), json.loads(batch["args"][row].as_py()), refs)
    return [(positions[one.operand.name], one) for one in found if one.operand.name in positions]


def _refuted(batches: Iterable[pa.RecordBatch], wanted: Ints, demands: list[_Demand]) -> Iterator[Ints]:
    """The calls whose operand's storage was last written, over the same extent, with a digest that breaks a demand."""
    parts = []
    for batch in batches:
        tensors, writes = _writes(batch)
        writes &= np.isin(tensors["storage"], wanted)
        if writes.any():
            tensors = tensors.keep(writes)
            digest = tensors.flat.field("digest")
            fields = [_numpy(digest.field(field)) for field in _Digests._fields]
            where = [_numpy(batch["index"])[tensors.rows], tensors["storage"], *tensors.extents]
            parts.append([*where, _numpy(digest.is_valid()), *fields])
    if not parts:
        return
    index, storage, start, stop, known, *fields = (np.concatenate(column) for column in zip(*parts, strict=True))
    span = max(int(index.max()), *(int(demand.events.max()) for demand in demands)) + 1
    keys = np.searchsorted(wanted, storage) * span + index
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    for demand in demands:
        before = np.searchsorted(keys, np.searchsorted(wanted, demand.storages) * span + demand.events) - 1
        at = order[before]
        same = (before >= 0) & (storage[at] == demand.storages) & (start[at] == demand.starts)
        same &= (stop[at] == demand.stops) & known[at]
        yield demand.events[same & demand.constraint.refuted_by(_Digests(*(field[at] for field in fields)))]


def find(trace: Trace) -> list[list[int]]:
    """The suspects' indices, in order, grouped by op and line."""
    groups = defaultdict(list)
    for key, indices in Sieve.over(trace).suspects.items():
        batch = trace.decode(bisect.bisect_left(trace.keys, key), ["index", "op", "file", "line"])
        picked = batch.filter(pc.is_in(batch["index"], pa.array(indices)))
        for index, *site in zip(*(column.to_pylist() for column in picked.columns), strict=True):
            groups[tuple(site)].append(index)
    return list(groups.values())
