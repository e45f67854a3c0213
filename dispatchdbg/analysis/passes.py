"""The two ways to read every row, both of which the watcher can begin while the trace still grows.

The closing report then has only the last rows left to read. It runs the same code as on a finished trace.
"""

import bisect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import ClassVar, Generic, Self, TypeVar

import pyarrow as pa

from dispatchdbg.model.errors import UsageError
from dispatchdbg.store.reader import Bookmark, Trace

_T = TypeVar("_T")
_BATCHES_AT_ONCE = 6


@dataclass(frozen=True, eq=False)
class Summary(Generic[_T]):
    """What one batch says on its own. It is worked out once, and kept for as long as the batch is."""

    columns: Collection[str]
    of: Callable[[pa.RecordBatch], _T]

    def at(self, trace: Trace, number: int) -> _T:
        if self not in (memo := trace.memo(number)):
            memo[self] = self.of(trace.decode(number, self.columns))
        summary: _T = memo[self]
        return summary

    def all(self, trace: Trace) -> list[_T]:
        return [self.at(trace, number) for number in range(len(trace.keys))]

    def read_ahead(self, trace: Trace) -> None:
        for number in reversed(range(len(trace.keys))):
            if self in trace.memo(number):
                break
            self.at(trace, number)


class Pass:
    """A walk over the batches in their order, which carries state from each to the next.

    A pass that began early may have read rows that were dropped since. If it has no `signs`, it knew more than a new
    pass would and found nothing, so it stands. Otherwise it could name an event that is gone, and a new pass runs.
    """

    columns: ClassVar[Collection[str]]
    lag: ClassVar[int] = 0  # the latest batches that it leaves unread while more may come

    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    def add(self, batch: pa.RecordBatch, number: int) -> None:
        raise NotImplementedError

    @property
    def signs(self) -> int:
        """How many things it has met that a finding or a note could come of."""
        return 0

    @property
    def is_over(self) -> bool:
        """Whether it wants no more rows."""
        return False

    def is_stale(self) -> bool:
        """Whether something that it relied on has changed, so that it must begin again."""
        return False

    def run(self) -> None:
        """Read every batch now, for a pass that could not have begun early."""
        for number in range(len(self.trace.keys)):
            if not self.is_over:
                self.add(self.trace.decode(number, self.columns), number)

    @classmethod
    def read_ahead(cls, trace: Trace) -> bool:
        """Read a few more batches. Whether that was all for now."""
        return cls._advance(trace, len(trace.keys) - cls.lag, _BATCHES_AT_ONCE)

    @classmethod
    def so_far(cls, trace: Trace) -> Self:
        """One that has read every batch, and can go on."""
        while not cls._advance(trace, len(trace.keys), len(trace.keys)):
            pass
        reader: Self = trace.bookmarks[cls].reader
        return reader

    @classmethod
    def over(cls, trace: Trace) -> Self:
        """One that has read every batch, and is the caller's to use up."""
        reader = cls.so_far(trace)
        is_exact = not forgotten(trace, trace.bookmarks.pop(cls))
        return reader if is_exact or not reader.signs else cls.over(trace)

    @classmethod
    def _advance(cls, trace: Trace, stop: int, most: int) -> bool:
        if cls not in trace.bookmarks or trace.bookmarks[cls].reader.is_stale():
            trace.bookmarks[cls] = Bookmark(cls(trace))
        bookmark = trace.bookmarks[cls]
        start = bisect.bisect_right(trace.keys, bookmark.key)
        for number in range(start, min(stop, start + most)):
            signs = bookmark.reader.signs
            try:
                if not bookmark.reader.is_over:
                    bookmark.reader.add(trace.decode(number, cls.columns), number)
            except UsageError:  # it asked for an event
                if not forgotten(trace, trace.bookmarks.pop(cls)):
                    raise
                return False
            bookmark.key, bookmark.count = trace.keys[number], bookmark.count + 1
            if bookmark.reader.signs > signs:
                bookmark.last_sign = bookmark.key
        return stop <= start + most


def forgotten(trace: Trace, bookmark: Bookmark) -> int:
    """How many of the batches that a pass read have been dropped."""
    return bookmark.count - bisect.bisect_right(trace.keys, bookmark.key)
