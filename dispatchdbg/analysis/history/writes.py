"""The tensors that ops wrote, with their digests, as one array. No row becomes a Python object.

`take` and `compress` pick from an array of records several times faster than indexing does.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dispatchdbg.analysis.arrays import Array, Texts, numbers
from dispatchdbg.analysis.selection import as_mask, is_computing, is_one_of
from dispatchdbg.model.events import Access, Phase, is_floating
from dispatchdbg.model.indexed import DIGESTED_ELEMENTS

COLUMNS = ("index", "op", "role", "line", "phase", "step", "outputs", "detail")
FORWARD, BACKWARD, OPTIMIZER = range(3)
_PHASES = {Phase.BACKWARD.value: BACKWARD, Phase.OPTIMIZER.value: OPTIMIZER}
_FROM_DIGEST = ("hash", "nan", "inf", "min", "max", "abs_sum")
WRITE = np.dtype(
    [
        *((name, np.int64) for name in ("index", "step", "storage", "start", "stop", "numel", "hash", "nan", "inf")),
        *((name, np.float64) for name in ("min", "max", "abs_sum")),
        ("op", np.uint64),  # the hash of its name
        *((name, np.int32) for name in ("row", "line", "position")),  # the last among the op's outputs
        ("phase", np.int8),
        *((name, np.bool_) for name in ("is_known", "is_float", "is_result", "is_update")),
    ],
    align=True,
)


def writes_of(batch: pa.RecordBatch) -> Array:
    """`stop` is that of a dense tensor. One `is_known` if it has a digest of all its elements."""
    tensors, rows = batch["outputs"].flatten(), numbers(pc.list_parent_indices(batch["outputs"]))
    kept = np.flatnonzero(as_mask(is_computing(batch))[rows])
    writes, shapes, digests = np.empty(len(kept), WRITE), tensors.field("shape"), tensors.field("digest")
    numel = np.ones(len(tensors), np.int64)
    np.multiply.at(numel, numbers(pc.list_parent_indices(shapes)), numbers(shapes.flatten()))
    itemsize, offset = numbers(tensors.field("itemsize")), numbers(tensors.field("offset"))
    in_part = as_mask(pc.match_substring(batch["detail"], DIGESTED_ELEMENTS))
    of_tensors = {
        **{name: numbers(digests.field(name)) for name in _FROM_DIGEST},
        "storage": numbers(tensors.field("storage")),
        "start": offset * itemsize,
        "stop": (offset + numel) * itemsize,
        "numel": numel,
        "row": rows,
        "position": np.arange(len(rows)) - rows.searchsorted(rows),
        "is_known": as_mask(digests.is_valid()) & ~in_part[rows],
        "is_float": Texts(tensors.field("dtype")).map(is_floating, bool),
        "is_result": as_mask(is_one_of(tensors.field("name"), "0")),
        "is_update": as_mask(is_one_of(tensors.field("access"), Access.UPDATE)),
    }
    for name, column in of_tensors.items():
        writes[name] = column[kept]
    of_rows = {name: numbers(batch[name]) for name in ("index", "step", "line")}
    of_rows["op"] = Texts(batch["op"]).hashes()
    of_rows["phase"] = Texts(batch["phase"]).map(lambda phase: _PHASES.get(phase, FORWARD), np.int8)
    for name, column in of_rows.items():
        writes[name] = column[writes["row"]]
    return writes


def joined(parts: list[Array], dtype: np.dtype = WRITE) -> Array:
    """numpy's own `concatenate` copies an array of records one field at a time."""
    return np.frombuffer(bytearray().join(np.ascontiguousarray(part).data for part in parts), dtype)


def peaks(rows: Array) -> Array:
    """The largest magnitude among each one's finite elements, or 0."""
    largest: Array = np.maximum(np.maximum(-rows["min"], rows["max"]), 0)
    return largest


def firsts(*keys: Array) -> Array:
    """Where each run of equal keys begins."""
    changes = np.zeros(len(keys[0]), bool)
    changes[:1] = True
    for key in keys:
        changes[1:] |= key[1:] != key[:-1]
    return np.flatnonzero(changes)


def lasts(*keys: Array) -> Array:
    ends: Array = np.append(firsts(*keys)[1:], len(keys[0]))[: len(keys[0])] - 1
    return ends
