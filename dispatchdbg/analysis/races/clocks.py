"""Happens-before, as vector clocks whose ticks are event indices.

The host is one timeline. All work is launched from it, so whatever the host knows to be over, every stream does too.
"""

from collections import defaultdict
from typing import NamedTuple

from dispatchdbg.model.events import StreamId, Sync


class Timeline(NamedTuple):
    device: str
    stream: StreamId | None  # as a clock's key, None stands for each of the device's streams


HOST = Timeline("cpu", None)
_EVERY = Timeline("", None)
_Clock = dict[Timeline, int]  # on each timeline, everything up to this index is over


class Wait(NamedTuple):
    index: int  # type: ignore[assignment]
    what: str
    timeline: Timeline
    event: int | None = None


class Meeting(NamedTuple):
    """Streams of different GPUs wait for each other, as they do on both sides of a copy between them."""

    index: int  # type: ignore[assignment]
    timelines: list[Timeline]


def wait_for_everything(index: int) -> Wait:
    return Wait(index, Sync.EVENT_SYNCHRONIZE, HOST)


class Clocks:
    def __init__(self) -> None:
        self._clocks: dict[Timeline, _Clock] = defaultdict(dict)
        self._events: dict[int, _Clock] = {}

    def known(self, on: Timeline, of: Timeline) -> int:
        """The index up to which work on one timeline precedes whatever another does next."""
        keys = (of, Timeline(of.device, None), _EVERY)
        return max(clock.get(key, -1) for clock in (self._clocks[HOST], self._clocks[on]) for key in keys)

    def take(self, wait: Wait) -> None:
        index, what, timeline, event = wait
        if what == Sync.EVENT_RECORD:
            if event is not None:
                self._events[event] = self._now(timeline, index)
        elif what in (Sync.STREAM_SYNCHRONIZE, Sync.STREAM_QUERY):
            self.order(HOST, timeline, index)
        elif what == Sync.DEVICE_SYNCHRONIZE:
            for stream in [Timeline(timeline.device, None), *self._clocks]:
                if stream.device == timeline.device:
                    self.order(HOST, stream, index)
        else:
            # An event that was recorded out of sight, in C++, may stand for anything so far. One whose record was
            # dropped from the trace stands for work that was dropped too.
            clock = {_EVERY: index} if event is None else self._events.get(event, {})
            self._join(timeline if what == Sync.EVENT_WAIT else HOST, clock)

    def meet(self, meeting: Meeting) -> None:
        merged: _Clock = {}
        for clock in {id(clock): clock for clock in map(self._clocks.__getitem__, meeting.timelines)}.values():
            merged = _later(merged, clock) if clock else merged
        merged = _later(merged, dict.fromkeys(meeting.timelines, meeting.index))
        self._clocks.update(dict.fromkeys(meeting.timelines, merged))

    def order(self, waiter: Timeline, other: Timeline, index: int) -> None:
        self._join(waiter, self._now(other, index))

    def _now(self, timeline: Timeline, index: int) -> _Clock:
        return {**self._clocks[timeline], timeline: index}

    def _join(self, timeline: Timeline, clock: _Clock) -> None:
        self._clocks[timeline] = _later(self._clocks[timeline], clock)


def _later(own: _Clock, other: _Clock) -> _Clock:
    """A new clock, since timelines may share one."""
    return own | {key: index for key, index in other.items() if index > own.get(key, -1)}
