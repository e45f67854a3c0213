"""From a batch of rows to Events."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from dispatchdbg.model.digest import Digest
from dispatchdbg.model.events import Event, Frame, Part, TensorRef
from dispatchdbg.model.indexed import digested_elements
from dispatchdbg.store import schema
from dispatchdbg.store.names import without_names

_FEW_ROWS = 16  # pyarrow's own conversion makes a dict for every struct, but costs nothing to set up


def events_in(batch: pa.RecordBatch) -> list[Event]:
    """Its columns must have passed `rows.check_column`."""
    events = _by_column(batch) if len(batch) > _FEW_ROWS else list(map(_event, batch.to_pylist()))
    for event in events:
        event.detail = without_names(event.detail)
        if (numel := digested_elements(event.detail)) is not None:  # no reader may take such a digest for the tensor's
            event.outputs = [
                replace(ref, digest=None, part=ref.digest and Part(ref.digest, numel)) for ref in event.outputs
            ]
    return events


def _event(row: dict[str, Any]) -> Event:
    row["stack"] = [Frame(**frame) for frame in row["stack"] or ()]
    row["inputs"] = [_tensor(ref) for ref in row["inputs"]]
    row["outputs"] = [_tensor(ref) for ref in row["outputs"]]
    return Event(**row)


def _tensor(ref: dict[str, Any]) -> TensorRef:
    ref["shape"], ref["stride"] = tuple(ref["shape"]), tuple(ref["stride"])
    if digest := ref.get("digest"):
        digest["hash"] %= 2**64
        ref["digest"] = Digest(**digest)
    return TensorRef(**ref)


def _by_column(batch: pa.RecordBatch) -> list[Event]:
    nested = {"stack": _frames, "inputs": _tensors, "outputs": _tensors}
    columns = (
        _lists(batch[name], nested[name]) if name in nested else _values(batch[name]) for name in schema.EVENTS.names
    )
    return list(map(Event, *columns))


def _values(column: pa.Array) -> list[Any]:
    if column.null_count == len(column):
        return [None] * len(column)
    if column.type == schema.WORD:
        column = column.dictionary_decode()
    if column.null_count and column.type != schema.TEXT:
        return list(column.to_pylist())
    return list(column.to_numpy(zero_copy_only=False).tolist())


def _lists(column: pa.Array, convert: Callable[[pa.Array], Any]) -> list[Any]:
    """A null is an empty list."""
    items, ends = convert(column.flatten()), np.cumsum(column.value_lengths().fill_null(0).to_numpy())
    return [items[start:stop] for start, stop in pairwise([0, *ends.tolist()])]


def _fields(items: pa.StructArray) -> Iterable[list[Any]]:
    for field, column in zip(items.type, items.flatten(), strict=True):
        if field.name in ("shape", "stride"):
            yield _lists(column, lambda numbers: tuple(_values(numbers)))
        else:
            yield _digests(column) if field.name == "digest" else _values(column)


def _frames(items: pa.StructArray) -> list[Frame]:
    return list(map(Frame._make, zip(*_fields(items), strict=True)))


def _tensors(items: pa.StructArray) -> list[TensorRef]:
    return list(map(TensorRef, *_fields(items)))


def _digests(items: pa.StructArray) -> list[Digest | None]:
    hashes, *rest = _fields(items.drop_null())
    digests = map(Digest, (signed % 2**64 for signed in hashes), *rest)
    return [next(digests) if present else None for present in _values(items.is_valid())]
