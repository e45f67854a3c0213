"""Picking events by their columns, so that only the few that matter become Python objects."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from dispatchdbg.analysis.passes import Summary
from dispatchdbg.model.events import Event, Role
from dispatchdbg.store import schema
from dispatchdbg.store.reader import Trace

STATUSES = Summary(["status"], lambda batch: frozenset(pc.unique(batch["status"]).to_pylist()))


def is_one_of(column: pa.Array, *values: str) -> pa.Array:
    if column.type == schema.WORD:
        return is_one_of(column.dictionary, *values).take(column.indices)
    return pc.is_in(column, pa.array([str(value) for value in values], column.type))


def is_computing(batch: pa.RecordBatch) -> pa.Array:
    """For each row, as `Event.computes`."""
    return is_one_of(batch["role"], Role.COMPUTE, Role.OPAQUE)


def as_mask(column: pa.Array) -> npt.NDArray[np.bool_]:
    """A null counts as false."""
    return np.asarray(column.fill_null(False).to_numpy(zero_copy_only=False))


def plain_values(column: pa.Array) -> list[Any]:
    """Like `to_pylist`, but several times faster. Repeats of a text share one object."""
    if column.type in (schema.TEXT, schema.WORD):
        encoded = column.dictionary_encode()
        words = np.array([*encoded.dictionary.to_pylist(), None], object)
        return list(words[encoded.indices.fill_null(-1).to_numpy()])
    is_numbers = pa.types.is_integer(column.type) and not column.null_count
    return list(column.to_numpy().tolist() if is_numbers else column.to_pylist())


def matching(
    trace: Trace, *, backward: bool = False, after: int = -1, before: int = 2**62, **wanted: object
) -> Iterator[Event]:
    """Events between two indices whose columns have the given values."""

    def test(batch: pa.RecordBatch) -> pa.Array:
        tests = (
            pc.equal(batch[name], str(value) if isinstance(value, str) else value) for name, value in wanted.items()
        )
        return functools.reduce(pc.and_, tests)

    def among(number: int) -> bool:
        return "status" not in wanted or wanted["status"] in STATUSES.at(trace, number)

    return trace.where(list(wanted), test, backward=backward, after=after, before=before, among=among)


def _mentioning(key: str, batch: pa.RecordBatch) -> pa.Array:
    return pc.match_substring(batch["detail"], f'"{key}"')


@functools.cache
def mentions(key: str) -> Summary[bool]:
    return Summary(["detail"], lambda batch: bool(pc.any(_mentioning(key, batch)).as_py()))


def with_detail(trace: Trace, key: str) -> Iterator[Event]:
    test, among = functools.partial(_mentioning, key), functools.partial(mentions(key).at, trace)
    events = trace.where(["detail"], test, among=among)
    return (event for event in events if key in event.details)


def touching(trace: Trace, storage: int, *, before: int) -> Iterator[Event]:
    """Events that have this storage among their inputs or outputs, latest first."""

    def test(batch: pa.RecordBatch) -> pa.Array:
        rows = []
        for name in ("inputs", "outputs"):
            storages = batch[name].flatten().field("storage")
            rows.append(pc.list_parent_indices(batch[name]).filter(pc.equal(storages, storage)))
        return pc.is_in(batch["index"], batch["index"].take(pa.concat_arrays(rows)))

    return trace.where(["inputs", "outputs"], test, backward=True, before=before, storage=storage)


def distinct(column: pa.Array) -> list[str]:
    return list(pc.unique(column).drop_null().to_pylist())
