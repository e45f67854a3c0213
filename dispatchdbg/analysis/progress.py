"""What the marks say each stream was doing."""

from collections import Counter
from collections.abc import Iterable

from dispatchdbg.analysis.selection import matching
from dispatchdbg.model.events import OTHER_STREAMS, WAITS_FOR, Event, Kind, Progress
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


def stopped_apart(trace: Trace, devices: list[str], running: list[Event]) -> list[str]:
    """The devices that stopped between two ops, and not before work that they share with one that was in an op."""
    busy = {device for event in running for device in event.devices}
    following = {device: _next_on(trace, device) for device in devices if device not in busy}
    return [
        device
        for device, event in following.items()
        if event and busy.isdisjoint(event.devices) and may_be_stuck(trace, device)
    ]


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
    used = trace.columns("device", "stream", "progress").drop_null().group_by(["device", "stream"]).aggregate([])
    running = {on: event for event in innermost(matching(trace, progress=Progress.STARTED))[::-1] for on in _on(event)}
    following: dict[tuple[str, int], Event] = {}
    queued: Counter[tuple[str, int]] = Counter()
    for event in matching(trace, progress=Progress.QUEUED):
        for on in _on(event):
            following.setdefault(on, event)
            queued[on] += 1
    for on in sorted({(row["device"], row["stream"]) for row in used.to_pylist()} | {*running, *following}):
        text = f"in {running[on].name} ({running[on].place})" if on in running else "idle"
        if first := following.get(on):
            behind = first.details.get(WAITS_FOR, [on[0]])
            why = "waiting, or in a launch that is no op," if on[0] in behind else f"waiting for {', '.join(behind)}"
            text = text if on in running else f"{why} before {first.name} ({first.place})"
            text += f", with {queued[on]:,} queued"
        doing[f"{on[0]} stream {on[1]:#x}"] = text
    for event in matching(trace, status="running"):
        if event.kind in (Kind.OP, Kind.LAUNCH):
            doing[f"thread {event.thread}"] = f"in {event.name} ({event.place})"
    return doing


def _on(event: Event) -> list[tuple[str, int]]:
    own = [(event.device, event.stream)] if event.device and event.stream is not None else []
    return [*own, *event.details.get(OTHER_STREAMS, {}).items()]
