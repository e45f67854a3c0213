"""One pass over accesses and waits. It keeps only the accesses that may still be running."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from dispatchdbg.analysis.races.clocks import HOST, Clocks, Meeting, Timeline, Wait
from dispatchdbg.analysis.races.spans import Spans
from dispatchdbg.analysis.races.steps import Born, Changed, Protected, Step, Touch, Unseen
from dispatchdbg.model.events import is_dense
from dispatchdbg.model.overlap import share_bytes

MOST_COMPARED = 512  # for one access, which keeps the time linear


class Conflict(NamedTuple):
    earlier: Touch
    later: Touch
    freed_on: Timeline | None = None  # where the two are different tensors: the stream that the memory belongs to
    unsure: str | None = None  # why it may be no race


class _Pending:
    """One timeline's reads, or its writes."""

    def __init__(self) -> None:
        self.spans: Spans[Touch] = Spans()
        self.latest = -1


class Detector:
    def __init__(self) -> None:
        self.conflicts: list[Conflict] = []
        self.crowded: Touch | None = None  # the first access that had more neighbours than were compared
        self._clocks = Clocks()
        self._pending: dict[tuple[Timeline, bool], _Pending] = defaultdict(_Pending)
        self._homes: dict[int, Timeline] = {}
        self._protected: dict[int, set[Timeline | None]] = defaultdict(set)
        self._downloaded: set[int] = set()
        self._if_alive: dict[int, Conflict] = {}  # a race if this storage turns out to have outlived the other's birth

    def take(self, step: Step) -> None:
        match step:
            case Touch():
                self._touch(step)
            case Wait():
                self._clocks.take(step)
            case Meeting():
                self._clocks.meet(step)
            case Born():
                self._homes.setdefault(*step)
            case Protected():
                self._protected[step.storage].add(step.timeline)
            case Unseen():
                self._homes.clear()
            case Changed(touch) if touch.storage not in self._downloaded:  # a download lands after it is hashed
                same = (one for one in self._unordered(touch) if (one.start, one.stop) == (touch.start, touch.stop))
                if upload := next((one for one in same if one.storage == touch.storage), None):
                    self._report(Conflict(upload, touch))

    def _touch(self, touch: Touch) -> None:
        if proven := self._if_alive.pop(touch.storage, None):
            self.conflicts.append(proven)
        conflicts = filter(None, (self._judge(earlier, touch) for earlier in self._unordered(touch)))
        if worst := max(conflicts, key=lambda one: (not one.unsure, one.earlier.index), default=None):
            self._report(worst)
        if touch.timeline != HOST:  # the host's own accesses are over before anything later is launched
            pending = self._pending[touch.timeline, touch.writes]
            pending.spans.put(touch.start, touch.stop, (*touch.view[3:], touch.whole), touch.index, touch)
            pending.latest = max(pending.latest, touch.index)
            if touch.writes and touch.view.device == "cpu":
                self._downloaded.add(touch.storage)

    def _report(self, conflict: Conflict) -> None:
        self.conflicts.append(conflict)
        if not conflict.unsure:  # one missing wait is one fault, so go on as if it had been there
            self._clocks.order(conflict.later.timeline, conflict.earlier.timeline, conflict.later.index - 1)

    def _unordered(self, touch: Touch) -> Iterator[Touch]:
        for (timeline, writes), pending in list(self._pending.items()):
            if timeline == touch.timeline or not (writes or touch.writes):
                continue
            known = self._clocks.known(touch.timeline, timeline)
            if pending.latest > known:
                near = pending.spans.near(touch.start, touch.stop, known)
                yield from (one for one in itertools.islice(near, MOST_COMPARED) if one.index > known)
                if next(near, None):
                    self.crowded = self.crowded or touch
            elif pending.latest <= self._clocks.known(HOST, timeline):
                del self._pending[timeline, writes]

    def _judge(self, earlier: Touch, later: Touch) -> Conflict | None:
        if max(earlier.start, later.start) >= min(earlier.stop, later.stop) or earlier.view.device != later.view.device:
            return None
        if not share_bytes(earlier.view, later.view):
            return None
        certain = (earlier.whole and later.whole) or _covers(earlier, later) or _covers(later, earlier)
        conflict = Conflict(earlier, later, unsure=None if certain else "one of them may touch only other elements")
        if later.or_on == earlier.timeline:
            conflict = conflict._replace(unsure="the second may reach that pinned memory from the same stream")
        if earlier.storage == later.storage:
            return conflict
        home = self._homes.get(later.storage)
        if self._is_awaited(earlier, home):
            return None
        if earlier.storage > later.storage and home is None:  # storages are numbered in order, so both are alive
            return conflict
        if home is None:  # either the two are aliases, or the pinned allocator, which waits, has reused the memory
            self._if_alive.setdefault(earlier.storage, conflict)
            return None
        # Memory gets to another stream's pool only through the driver, which waits.
        if self._homes.get(earlier.storage, home) != home:
            return None
        if earlier.timeline != home and earlier.storage not in self._homes:
            conflict = conflict._replace(unsure="record_stream may have been called out of the trace's sight")
        return conflict._replace(freed_on=home)

    def _is_awaited(self, use: Touch, home: Timeline | None) -> bool:
        """Whether the allocator hands the memory out only after this use, which may be by way of another stream."""
        streams = self._protected.get(use.storage, set())
        if use.timeline != home and (use.by_engine or None in streams or use.timeline in streams):
            return True
        return any(on and on != home and self._clocks.known(on, use.timeline) >= use.index for on in streams)


def _covers(outer: Touch, inner: Touch) -> bool:
    dense = outer.whole and is_dense(outer.view.shape, outer.view.stride)
    return dense and outer.start <= inner.start and inner.stop <= outer.stop
