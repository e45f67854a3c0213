"""Holding one recorded op against its domain: by layouts, by the digests of its inputs, or by their stored values."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from dispatchdbg.analysis import flow
from dispatchdbg.model import overlap
from dispatchdbg.model.digest import Digest
from dispatchdbg.model.domains import Operand, domain_of
from dispatchdbg.model.domains.constraints import Constraint, Total, Within
from dispatchdbg.model.errors import TraceError
from dispatchdbg.model.events import Event, Kind, Source, TensorRef, is_dense
from dispatchdbg.model.violation import Violation
from dispatchdbg.store.reader import Trace

_MOST_STORED_BYTES = 256 << 20
_NUMPY_TYPES = frozenset({"uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"})


def constraints(op: str, arguments: dict[str, Any], inputs: Sequence[TensorRef]) -> list[Constraint]:
    def described(value: Any) -> Any:
        match value:
            case {"tensor": int(position)} if 0 <= position < len(inputs):
                return Operand(inputs[position].name, inputs[position].shape, inputs[position].dtype)
            case {"layout": name}:
                return name
            case list():
                return [described(item) for item in value]
        return value

    domain = domain_of(op)
    if domain is None or not all(map(_is_plain, inputs)):
        return []
    return domain.constraints({name: described(value) for name, value in arguments.items()})


def _is_plain(ref: TensorRef) -> bool:
    return bool(ref.storage) and set(ref.traits.split()) <= {"shared", "conj", "neg"}


def overlap_in(op: str, inputs: Sequence[TensorRef]) -> Violation | None:
    return overlap.violation(op, [flow.view_of(ref) for ref in inputs if _is_plain(ref)])


def violation(trace: Trace, event: Event, *, read_values: bool = False) -> Violation | None:
    """Opening the values file reads all of it, so `read_values` is for the op that ended the run."""
    if event.kind != Kind.OP or not event.op:
        return None
    read = {ref.name: ref for ref in event.inputs if ref.is_read and "neg" not in ref.traits}
    for constraint in constraints(event.op, event.arguments, event.inputs):
        operand, values = constraint.operand, None
        if operand.literal is not None:
            values = np.array(operand.literal).reshape(operand.shape)
        elif (ref := read.get(operand.name)) is None:
            continue
        elif read_values:
            values = _stored(trace, event, ref)
        if values is not None:
            if found := _breach_in_values(constraint, values):
                return found
            continue
        digest = _digest(trace, event, read[operand.name], counts=isinstance(constraint, Total))
        if digest and constraint.refuted_by(digest):
            return constraint.breach_in(digest)
    return overlap_in(event.op, event.inputs)


def _digest(trace: Trace, event: Event, ref: TensorRef, *, counts: bool) -> Digest | None:
    """Of an input's very elements, if nothing can have changed them since. With `counts`, of each as often too."""
    if "shared" in ref.traits:
        return None
    for earlier, written in flow.changes(trace, ref, event.index):
        if written is None and earlier.details["source"] == Source.RESULT:
            continue
        if written and _same_elements(written, ref) and not (counts and written.numel != ref.numel):
            return written.digest
        return None
    return None


def _same_elements(left: TensorRef, right: TensorRef) -> bool:
    def covered(ref: TensorRef) -> object:
        dims = sorted((step, size) for size, step in zip(ref.shape, ref.stride, strict=True) if size > 1 and step)
        dense = is_dense(tuple(size for _, size in dims), tuple(step for step, _ in dims))
        return ref.dtype, "neg" in ref.traits, ref.extent, None if dense else dims

    return covered(left) == covered(right)


def _stored(trace: Trace, event: Event, ref: TensorRef) -> npt.NDArray[Any] | None:
    """An input's values, if they were stored and not written since. Data from outside the trace has no digest."""
    latest, written = next(flow.changes(trace, ref, event.index), (None, None))
    if latest is None or written or ref.dtype not in _NUMPY_TYPES:
        return None
    start, stop = latest.details["start"], latest.details["stop"]
    size = max(stop - start, ref.numel * ref.itemsize)
    if not start <= ref.extent[0] < ref.extent[1] <= stop or size > _MOST_STORED_BYTES:
        return None
    try:
        values = trace.value_source()
        pieces = values.pieces(latest.index, stop - start) if values else None
    except TraceError:  # a replay reports that
        return None
    if pieces is None:
        return None
    strides = [step * ref.itemsize for step in ref.stride]
    return np.ndarray(ref.shape, ref.dtype, b"".join(pieces), ref.extent[0] - start, strides)


def _breach_in_values(constraint: Constraint, values: npt.NDArray[Any]) -> Violation | None:
    values = values.astype(np.int64 if constraint.operand.integral else np.float64)
    if isinstance(constraint, Within) and constraint.part is None:
        mask = np.asarray(constraint.excludes(values))
        if not mask.any():
            return None
        invalid, position = values[mask], tuple(map(int, np.unravel_index(mask.argmax(), mask.shape)))
        return constraint.breach(
            invalid[0].item(), position, len(invalid), (invalid.min().item(), invalid.max().item())
        )
    finite, nan = values[np.isfinite(values)].astype(np.float64), int(np.isnan(values).sum())
    extremes = float(finite.min(initial=math.inf)), float(finite.max(initial=-math.inf))
    summary = Digest(0, nan, values.size - finite.size - nan, *extremes, float(finite.sum()), 0, 0, 0)
    return constraint.breach_in(summary) if constraint.refuted_by(summary) else None
