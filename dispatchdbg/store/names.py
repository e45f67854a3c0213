"""Looking up what the program called a tensor. `record/hooks/names.py` writes the names, and says when.

A storage's id is never reused, so a name also holds for the ops that made the tensor, before it was named.
"""

import bisect
import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dispatchdbg.model.events import TensorRef, extent
from dispatchdbg.model.names import NAMES, RENEWED_EVERY, Name, Relation, Symbol, TensorRole
from dispatchdbg.model.run import RunInfo
from dispatchdbg.store.arrays import Ints
from dispatchdbg.store.container import refusing
from dispatchdbg.store.limits import Malformed

INDEX, SYMBOL, STORAGE, START, STOP = range(5)  # the columns of `Names.bindings`
_REACH = RENEWED_EVERY + (1 << 15)  # the recorder does not renew names during a backward pass
_LOW_PRECISION = ("float16", "bfloat16", "float8")
_Span = tuple[int, int, int]  # a storage, and the first byte of a tensor in it and the one after its last


class Rows(Protocol):
    """What this needs of a `Trace`."""

    path: Path
    info: RunInfo

    def memo(self, number: int) -> dict[object, Any]: ...
    def decode(self, number: int, columns: Collection[str]) -> pa.RecordBatch: ...


def without_names(detail: str | None) -> str | None:
    """They only ride on an event, and say nothing of it."""
    if detail is None or f'"{NAMES}"' not in detail:
        return detail
    rest = {key: value for key, value in json.loads(detail).items() if key != NAMES}
    return json.dumps(rest) if rest else None


class Names:
    """It is `Trace.names`. It reads only the batches near the events that it is asked about."""

    def __init__(self, rows: Rows, firsts: Sequence[int]) -> None:
        """`firsts` has the first index of each batch."""
        self._rows, self._firsts = rows, firsts

    @cached_property
    def symbols(self) -> list[Symbol]:
        """Every tensor that was ever named, in dropped segments too. Traces before format 3 have none."""
        entries = self._rows.info.names
        with refusing(self._rows.path):
            if not all(isinstance(one, list) and list(map(type, one)) == [str] * 4 for one in entries):
                raise Malformed("a tensor's name is not text")
        return [Symbol(*one) for one in entries]

    @cached_property
    def all(self) -> list[Name]:
        """For each of the `symbols`."""
        has_several = len({one.model for one in self.symbols} - {""}) > 1
        return [
            Name(f"{one.model}.{one.path}" if has_several and one.model else one.path, one.role, one.key)
            for one in self.symbols
        ]

    def bindings(self, number: int) -> Ints:
        """The names that one batch gives, in their order: a row for each, with the columns INDEX to STOP."""
        if NAMES not in (memo := self._rows.memo(number)):
            batch, parts = self._rows.decode(number, ["index", "detail"]), [np.empty((0, 5), np.int64)]
            batch = batch.filter(pc.match_substring(batch["detail"], f'"{NAMES}"'))
            for index, detail in zip(batch["index"].to_pylist(), batch["detail"].to_pylist(), strict=True):
                numbers = np.array(json.loads(detail).get(NAMES, ()), np.int64).reshape(-1, 4)
                parts.append(np.column_stack([np.full(len(numbers), index), numbers]))
            memo[NAMES] = np.concatenate(parts)
        found: Ints = memo[NAMES]
        return found[found[:, SYMBOL] < len(self.symbols)]  # a live trace's rows may be newer than its metadata

    def of(self, index: int, ref: TensorRef) -> Name | None:
        """For a tensor of the event with this index. `TensorRef.named` calls this."""
        if not (ref.storage and self.symbols):
            return None
        name = self.at(index, ref.storage, *ref.extent)
        if name is None and ref.dtype.startswith(_LOW_PRECISION):
            return self._through_cast(index, ref)
        return name

    def at(self, index: int, storage: int, start: int = 0, stop: int = 2**62) -> Name | None:
        """For some bytes of a storage, or all of it: the latest name before an event, or else the first after it."""
        if not self.symbols:
            return None
        for numbers, is_before in ((self._back_from(index), True), (self._on_from(index), False)):
            for number in numbers:
                found = self.bindings(number)
                found = found[found[:, STORAGE] == storage]
                found = found[(found[:, START] < stop) & (start < found[:, STOP])]
                if len(found := found[(found[:, INDEX] < index) == is_before]):
                    return self._worded(found[found[:, INDEX] == found[-1 if is_before else 0, INDEX]], start, stop)
        return None

    def _worded(self, found: Ints, start: int, stop: int) -> Name:
        stop = int(found[:, STOP].max()) if stop == 2**62 else stop
        for _, symbol, _, first, last in sorted(found.tolist(), key=lambda row: row[STOP] - row[START]):
            if first <= start and stop <= last:
                relation = Relation.SAME if (first, last) == (start, stop) else Relation.PART
                return self.all[int(symbol)]._replace(relation=relation)
        others = len(np.unique(found[:, START])) - 1
        return self.all[int(found[found[:, START].argmin(), SYMBOL])]._replace(relation=Relation.HOLDS, others=others)

    def _batch_of(self, index: int) -> int:
        return max(bisect.bisect_right(self._firsts, index) - 1, 0)

    def _back_from(self, index: int) -> range:
        return range(self._batch_of(index), self._batch_of(index - _REACH) - 1, -1) if self._firsts else range(0)

    def _on_from(self, index: int) -> range:
        return range(self._batch_of(index), self._batch_of(index + _REACH) + 1) if self._firsts else range(0)

    def _through_cast(self, index: int, ref: TensorRef) -> Name | None:
        """Autocast copies a weight to a lower precision, and its gradient back."""
        for number in self._back_from(index):
            newest, sources, _ = self._casts(number)
            if ref.storage in sources:
                at, source, size = sources[ref.storage]
                if (name := self.at(at, *source)) and name.role in (TensorRole.PARAMETER, TensorRole.BUFFER):
                    is_whole = name.relation == Relation.SAME and ref.extent == (0, size)
                    return name._replace(relation=Relation.CAST) if is_whole else None
            if newest < ref.storage:  # it was made after this batch
                break
        for number in self._on_from(index)[:2]:
            for at, target in self._casts(number)[2].get((ref.storage, *ref.extent), ()):
                if (name := self.at(at, *target)) and name.role == TensorRole.GRADIENT:
                    return name._replace(relation=Relation.BEFORE_CAST)
        return None

    def _casts(
        self, number: int
    ) -> tuple[int, dict[int, tuple[int, _Span, int]], dict[_Span, list[tuple[int, _Span]]]]:
        """A batch's newest storage; each cast's source, by the storage that it made; each tensor's casts."""
        if Relation.CAST not in (memo := self._rows.memo(number)):
            batch = self._rows.decode(number, ["index", "op", "inputs", "outputs"])
            newest = pc.max(batch["outputs"].flatten().field("storage")).as_py() or 0
            is_whole = pc.and_(*(pc.equal(pc.list_value_length(batch[side]), 1) for side in ("inputs", "outputs")))
            casts = batch.filter(pc.and_(pc.equal(batch["op"], "aten._to_copy.default"), is_whole))
            sources, targets = {}, defaultdict(list)
            pairs = zip(_spans(casts["inputs"]), _spans(casts["outputs"]), strict=True)
            for index, (source, target) in zip(casts["index"].to_pylist(), pairs, strict=True):
                sources[target[0]] = (index, source, target[2])
                targets[source].append((index, target))
            memo[Relation.CAST] = (newest, sources, dict(targets))
        return memo[Relation.CAST]  # type: ignore[no-any-return]


def _spans(column: pa.Array) -> Iterator[_Span]:
    tensors = column.flatten()
    fields = (tensors.field(name).to_pylist() for name in ("storage", "shape", "stride", "offset", "itemsize"))
    return ((storage, *extent(*layout)) for storage, *layout in zip(*fields, strict=True))
