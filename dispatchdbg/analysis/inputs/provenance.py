"""Where a bad value came from: back through views, copies and casts to the op that made it."""

from dataclasses import replace
from typing import Any, NamedTuple

from dispatchdbg.analysis import flow
from dispatchdbg.analysis.selection import touching
from dispatchdbg.model import traits
from dispatchdbg.model.domains import Operand
from dispatchdbg.model.events import Event, Role, Source, TensorRef
from dispatchdbg.model.findings import Related
from dispatchdbg.model.overlap import share_bytes
from dispatchdbg.model.violation import Position
from dispatchdbg.store.reader import Trace

_MOST_COPIES = 16
_MOST_CHANGES = 200  # looked at in one storage


class _Sought(NamedTuple):
    ref: TensorRef
    position: Position | None
    value: float | None


def trail(trace: Trace, event: Event, evidence: dict[str, Any]) -> list[Related]:
    """The places that a violation's value passed through and came from, latest first."""
    ref = next((ref for ref in event.inputs if ref.name == evidence.get("argument")), None)
    if ref is None or "destination" in evidence:
        return []
    position, value = evidence.get("position"), evidence.get("value")
    sought = _Sought(ref, tuple(position) if position else None, value if isinstance(value, int | float) else None)
    name = "the input" if ref.name == "self" else f"`{ref.name}`"
    places: list[Related] = []
    for _ in range(_MOST_COPIES):
        maker, written = _maker(trace, event, sought)
        if maker is None:
            break
        if written is None:
            return [*places, _from_outside(trace, maker, sought.ref, name)]
        source = _copied_from(maker, written, sought)
        if source is None or _changes_value(written, _maker(trace, maker, source)[1], source):
            return [*places, _made_by(maker, written, name)]
        if maker.direction == "host_to_device":
            held = "that value" if "value" in evidence else "these values"
            places.append(Related.at(maker, "uploaded", f"{name} reached {maker.device} already holding {held}"))
        event, sought = maker, source
    return places


def _maker(trace: Trace, event: Event, sought: _Sought) -> tuple[Event | None, TensorRef | None]:
    """The latest write that can have left the value there, or else the storing of it."""
    ref, stored = _element(sought), None
    for _, (earlier, written) in zip(range(_MOST_CHANGES), flow.changes(trace, ref, event.index), strict=False):
        if written is None:
            stored = earlier
            if earlier.details["source"] == Source.SHARED:
                break
            continue
        # With no position to go by, a write to part of the tensor is passed over if its digest rules it out.
        plausible = sought.position or written.fills_storage or _could_hold(written, sought)
        if plausible and share_bytes(flow.view_of(written), flow.view_of(ref)):
            return earlier, written
    return stored, None


def _element(sought: _Sought) -> TensorRef:
    ref, position = sought.ref, sought.position
    if position is None or len(position) != len(ref.shape):
        return ref
    offset = ref.offset + sum(at * step for at, step in zip(position, ref.stride, strict=True))
    return replace(ref, shape=(), stride=(), offset=offset)


def _could_hold(written: TensorRef, sought: _Sought, slack: float = 0) -> bool:
    if written.digest is None or sought.value is None or written.dtype != sought.ref.dtype:
        return True
    return written.digest.min - slack <= sought.value <= written.digest.max + slack


def _changes_value(copy: TensorRef, original: TensorRef | None, source: _Sought) -> bool:
    """A cast that rounds passes a value on. One that wraps it around, as from -1 to 255, makes it."""
    if original is None or copy.dtype == source.ref.dtype:
        return False
    rounding = max(1, abs(source.value or 0) / 128) if "float" in copy.dtype + source.ref.dtype else 0
    return not _could_hold(original, source, rounding)


def _copied_from(maker: Event, written: TensorRef, sought: _Sought) -> _Sought | None:
    op = maker.op or ""
    argument = None if not traits.is_copy(op) else "src" if traits.base_name(op) == "copy" else "self"
    source = next((ref for ref in maker.inputs if ref.name == argument), None)
    if source is None or not source.storage:
        return None
    position = _position_in(written, _element(sought)) if sought.position else None
    if position is not None:  # the source may have been broadcast
        position = tuple(at * (size > 1) for at, size in zip(position[::-1], source.shape[::-1], strict=False))[::-1]
    return _Sought(source, position, sought.value)


def _position_in(ref: TensorRef, element: TensorRef) -> Position | None:
    if ref.itemsize != element.itemsize or element.shape:
        return None
    rest, position = element.offset - ref.offset, [0] * len(ref.shape)
    for dim in sorted(range(len(ref.shape)), key=lambda dim: -ref.stride[dim]):
        if ref.stride[dim] and ref.shape[dim] > 1:
            position[dim], rest = divmod(rest, ref.stride[dim])
    fits = not rest and all(0 <= at < size for at, size in zip(position, ref.shape, strict=True))
    return tuple(position) if fits else None


def _made_by(maker: Event, written: TensorRef, name: str) -> Related:
    if maker.role == Role.ALLOCATE:
        message = f"{name} lies in memory that was allocated here and that no op wrote: it is unset, or was loaded"
        return Related.at(maker, "origin", message)
    in_place = any(ref.storage == written.storage for ref in maker.inputs)
    message = f"{name} {'was last written by' if in_place else 'came from'} {maker.name}"
    digest = written.digest
    if digest and digest.min < digest.max:
        show = Operand(written.name, written.shape, written.dtype).show
        message += f", with values from {show(digest.min)} to {show(digest.max)}"
    return Related.at(maker, "origin", message)


def _from_outside(trace: Trace, stored: Event, ref: TensorRef, name: str) -> Related:
    # torch.tensor and torch.from_numpy fill memory unseen, and then show the result in a lift_fresh.
    lifts = touching(trace, ref.storage, before=stored.index)
    for _, earlier in zip(range(_MOST_CHANGES), lifts, strict=False):
        if earlier.op == "aten.lift_fresh.default":
            return Related.at(earlier, "origin", f"{name} was made here, from Python or numpy data")
    if stored.details["source"] == Source.OPAQUE:
        return Related.at(
            stored, "origin", f"{name} was written by work that the trace cannot see, and first read here"
        )
    return Related.at(stored, "origin", f"{name} came from outside the trace, and was first read here")
