"""What the watcher does with a recording that lasts. A short one ends before this module is imported."""

import threading
import time
from pathlib import Path

from dispatchdbg.analysis import ahead
from dispatchdbg.model.errors import describe
from dispatchdbg.record.watchdog.drafter import Drafter
from dispatchdbg.record.watchdog.monitor import Monitor
from dispatchdbg.record.watchdog.pauses import Pauses
from dispatchdbg.report import console
from dispatchdbg.store.log import UnreadableLog
from dispatchdbg.store.paths import TracePaths
from dispatchdbg.store.tail import Tail

_PAUSE_S = 1.0
_URGENT_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 5.0
_MOST_FAILURES = 5
_MOST_DRAFTS = 3


class Duties:
    """Owns the drafter and the monitor, and gives them turns. Neither's failure ends the other."""

    def __init__(self, paths: TracePaths, scratch: Path, *, urgent: bool) -> None:
        self._paths, self._urgent = paths, urgent
        self._tail = Tail(paths.journal, scratch)
        self._monitor = Monitor(paths, self._tail)
        self.drafter: Drafter | None = None
        self._drafts = self._failures = 0
        self._pauses = Pauses()

    def run(self, over: threading.Event) -> None:
        due, pause = 0.0, 0.0
        while not over.wait(pause):
            pause = self._draft()
            if (began := time.monotonic()) >= due and self._failures < _MOST_FAILURES and not over.is_set():
                self._look()
                least, share = (_URGENT_PAUSE_S, 1) if self._urgent else (_PAUSE_S, 4)
                now = time.monotonic()
                due = now + min(max(least, (now - began) * share), _LONGEST_PAUSE_S)

    def _draft(self) -> float:
        """Gives the pause before its next turn."""
        try:
            if self.drafter is None and self._drafts < _MOST_DRAFTS:
                self._drafts += 1
                self.drafter = Drafter(self._paths, self._tail)
            if self.drafter:
                end, has_more = self.drafter.end, self.drafter.advance()
                return self._pauses.after(has_more=has_more, had_work=self.drafter.end != end)
        except Exception:  # such as a full disk. The journal is whole, and whoever finishes it says what is wrong
            self.give_up_draft()
        return self._pauses.after()

    def give_up_draft(self) -> None:
        if self.drafter:
            self.drafter.abandon()
        self.drafter = None
        self._tail.start_over()  # a log may have been read in part

    def _look(self) -> None:
        try:
            self._monitor.look(*(ahead.cleared(self.drafter.trace) if self.drafter else (0, 0)))
            self._failures = 0
        except Exception as error:  # a segment may be dropped, or the journal finished, under its hands
            self._failures += 1
            if self._failures == _MOST_FAILURES and (self._paths.journal / "facts").exists():
                console.warn(f"findings and hangs will be reported only at the end: {describe(error)}")
            if isinstance(error, UnreadableLog):
                self.give_up_draft()
        if not self.drafter:
            self._tail.logs.touched.clear()
            for number in self._tail.logs.folders:
                self._tail.logs.forget(number)
