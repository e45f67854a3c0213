"""When to look at a storage, to get one of an event's tensors.

The recorder stores a tensor only when an op first reads it. So the values of a view, or of the result of work that no
replay runs, may be in the trace only at a later event.
"""

from typing import NamedTuple

from dispatchdbg.analysis.uses import events_on
from dispatchdbg.model.events import CAPTURE, GRAPH, Access, Event, Kind, Role, Source, TensorRef, is_dense
from dispatchdbg.replay.values.plan import is_part_of_another
from dispatchdbg.store.reader import Trace

_SMALL = 16 << 10  # a result of at most this many bytes may have been stored, which saves the replay
_MOST_LOOKED_AT = 2000  # events on one storage
_WRITES = (Access.WRITE, Access.UPDATE)


class Moment(NamedTuple):
    event: int  # the storage is taken as this one left it
    caveat: str | None = None


def _is_read_by_replay(event: Event, ref: TensorRef) -> bool:
    """Then the recorder saw to it that a replay has the input."""
    is_replayed = event.role == Role.COMPUTE or GRAPH in event.details or CAPTURE in event.details
    return is_replayed and ref.is_read and not ref.name.startswith("saved[")


def moments_of(trace: Trace, event: Event, ref: TensorRef, *, is_output: bool) -> list[Moment]:
    """The best first. There are none if the trace does not have its values."""
    now = event.index if is_output or event.kind == Kind.VALUE else event.index - 1
    if not is_output and _is_read_by_replay(event, ref):
        return [Moment(now)]
    if is_output and event.computes and ref.access in _WRITES:
        is_worth_a_look = ref.nbytes <= _SMALL or (event.role == Role.OPAQUE and GRAPH not in event.details)
        stored = _stored_next(trace, ref, now) if is_worth_a_look else []
        return [*(Moment(last.index) for last in stored[-1:] if _spans(stored, ref)), Moment(now)]
    past, stored = _from_the_past(trace, ref, now), _stored_next(trace, ref, now)
    if not stored or not (_spans(stored, ref) or (past and not stored[0].details["first"])):
        return [past] if past else []
    value, caveat = stored[0], None
    if past and value.details["source"] == Source.SHARED and "shared" not in ref.traits:  # it was lent out later
        return [past]
    if value.details["source"] == Source.UNWRITTEN:
        caveat = "no op had written all of it"
    elif value.details["source"] == Source.SHARED and (value.details.get("changed") or value.step != event.step):
        caveat = f"code outside torch can write it, and it was stored only at op {value.index}"
    future = Moment(stored[-1].index, caveat)
    return [future] if not past else [past, future] if value.step != event.step else [future, past]


def _written(event: Event, ref: TensorRef) -> list[TensorRef]:
    if event.role == Role.VIEW or is_part_of_another(event.detail):
        return []
    changed = (one for one in (*event.inputs, *event.outputs) if one.access in _WRITES)
    return [one for one in (event.outputs if event.role == Role.ALLOCATE else changed) if one.storage == ref.storage]


def _stored_next(trace: Trace, ref: TensorRef, now: int) -> list[Event]:
    """The values that were stored of its storage after `now`, before anything could have changed it."""
    stored: list[Event] = []
    last = next((one["last"] for one in trace.info.segments if one["first"] <= now + 1 <= one["last"]), now)
    later = events_on(trace, ref.storage, after=now, before=last + 1)
    for _, event in zip(range(_MOST_LOOKED_AT), later, strict=False):
        if event.kind == Kind.VALUE:
            if stored and (event.details["first"] or event.details.get("changed")):
                break
            stored.append(event)
        read = [one.extent for one in event.inputs if one.is_read and one.storage == ref.storage]
        is_read = event.role == Role.COMPUTE and _fill(read, ref)  # the recorder stores whole extents
        if is_read or _written(event, ref) or _spans(stored, ref):
            break
    return stored


def _spans(values: list[Event], ref: TensorRef) -> bool:
    return _fill([(one.details["start"], one.details["stop"]) for one in values], ref)


def _fill(spans: list[tuple[int, int]], ref: TensorRef) -> bool:
    reached, stop = ref.extent
    for span in sorted(spans):
        reached = max(reached, span[1]) if span[0] <= reached else reached
    return reached >= stop


def _covers(one: TensorRef, ref: TensorRef) -> bool:
    is_same = (one.shape, one.stride, one.offset, one.itemsize) == (ref.shape, ref.stride, ref.offset, ref.itemsize)
    return one.storage == ref.storage and (is_same or (is_dense(one.shape, one.stride) and _fill([one.extent], ref)))


def _from_the_past(trace: Trace, ref: TensorRef, now: int) -> Moment | None:
    """None unless earlier events account for all of its bytes."""
    spans: list[tuple[int, int]] = []
    latest = None
    for _, event in zip(
        range(_MOST_LOOKED_AT), events_on(trace, ref.storage, before=now + 1, backward=True), strict=False
    ):
        written = _written(event, ref)
        if latest is None and (written or event.kind == Kind.VALUE):
            latest = event.index
        if event.kind == Kind.VALUE:
            spans.append((event.details["start"], event.details["stop"]))
        elif event.role == Role.ALLOCATE and written:
            return Moment(latest or 0, "no op had written all of it")
        spans += [one.extent for one in written if is_dense(one.shape, one.stride)]
        if latest is not None and (
            _fill(spans, ref) or any(one.name[0].isdigit() or _covers(one, ref) for one in written)
        ):
            return Moment(latest)
        if event.kind == Kind.VALUE and event.details["first"]:
            break
    return None
