"""What the marks say each stream was doing."""

from collections.abc import Iterable

from dispatchdbg.analysis.selection import matching
from dispatchdbg.model.events import WAITS_FOR, Event, Kind, Progress
from dispatchdbg.model.findings import Related
from dispatchdbg.store.reader import Trace


def describe_inputs(event: Event) -> list[str]:
    refs = event.inputs[:6]
    width = max((len(ref.name) for ref in refs), default=0)
    return [f"{ref.name:<{width}}  {ref} on {ref.device}" for ref in refs]


def innermost(started: Iterable[Event]) -> list[Event]:
    """A compiled region has begun and not ended while any of its kernels runs. The kernel says more."""
    events = list(started)
    return [event for event in events if not any(_encloses(event, other) for other in events)]


def _encloses(outer: Event, inner: Event) -> bool:
    alike = (outer.device, outer.stream, outer.thread) == (inner.device, inner.stream, inner.thread)
    return outer.kind == Kind.LAUNCH and alike and outer.index < inner.index


def enclosing(trace: Trace, event: Event) -> list[Related]:
    earlier = matching(trace, progress=Progress.STARTED, before=event.index)
    return [Related.at(outer, "region", f"it is part of {outer.name}") for outer in earlier if _encloses(outer, event)]


def _next_on(trace: Trace, device: str) -> Event | None:
    return next((event for event in matching(trace, progress=Progress.QUEUED) if device in event.devices), None)


def may_be_stuck(trace: Trace, device: str) -> bool:
    """Not one that was never given work, or that only waits for another GPU."""
    if following := _next_on(trace, device):
        return device in following.details.get(WAITS_FOR, [device])
    return any(matching(trace, progress=Progress.FINISHED, device=device))


def neighbours(trace: Trace, devices: list[str]) -> tuple[str, list[Related]]:
    """The two ops between which each device stopped, as the end of a sentence and as places."""
    where, places = "", []
    for device in devices:
        following = _next_on(trace, device)
        # With several streams, ops on the others may have finished after the launch was queued.
        limit = following.index if following else 2**62
        last = next(matching(trace, progress=Progress.FINISHED, device=device, backward=True, before=limit), None)
        bounds = [f"{word} {event.location}" for word, event in (("after", last), ("before", following)) if event]
        on = f" on {device}" if len(trace.info.gpus) > 1 else ""
        where = f"{on}{', ' * bool(bounds)}{' and '.join(bounds)}"
        if last:
            places.append(Related.at(last, "after", f"{last.name} was the last op to finish{on}"))
        if following:
            places.append(Related.at(following, "before", f"{following.name} was next{on}, and never began"))
    return f" on one of {len(devices)} GPUs" if len(devices) > 1 else where, places


def streams(trace: Trace) -> dict[str, str]:
    """For each stream and thread, what it is executing."""
    doing: dict[str, str] = {}
    table = trace.columns("device", "stream", "progress").drop_null()
    counts = table.group_by(table.column_names).aggregate([([], "count_all")]).to_pylist()
    running = innermost(matching(trace, progress=Progress.STARTED))
    for device, stream in sorted({(row["device"], row["stream"]) for row in counts}):
        here = {
            row["progress"]: row["count_all"] for row in counts if (row["device"], row["stream"]) == (device, stream)
        }
        event = next((event for event in running if (event.device, event.stream) == (device, stream)), None)
        text = f"in {event.name} ({event.place})" if event else "idle"
        if queued := here.get(Progress.QUEUED):
            first = next(matching(trace, progress=Progress.QUEUED, device=device, stream=stream))
            text = text if event else f"waiting, or in a launch that is no op, before {first.name} ({first.place})"
            text += f", with {queued:,} queued"
        doing[f"{device} stream {stream:#x}"] = text
    for event in matching(trace, status="running"):
        if event.kind in (Kind.OP, Kind.LAUNCH):
            doing[f"thread {event.thread}"] = f"in {event.name} ({event.place})"
    return doing
