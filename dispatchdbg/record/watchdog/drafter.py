"""The watcher's other work while the program lives: write and analyse the trace, so that little is left for the end."""

import bisect
import contextlib
import fcntl
import os
import resource
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from dispatchdbg.analysis import ahead
from dispatchdbg.analysis.history import summaries
from dispatchdbg.model.findings import Conclusions
from dispatchdbg.record.summary import conclude
from dispatchdbg.record.watchdog.pauses import Pauses
from dispatchdbg.store import lifecycle, step_summaries
from dispatchdbg.store.draft import Draft, files_in
from dispatchdbg.store.draft_trace import DraftTrace
from dispatchdbg.store.journal import segment_folders
from dispatchdbg.store.paths import TracePaths
from dispatchdbg.store.row_draft import key_of
from dispatchdbg.store.tail import Tail

_LONGEST_WAIT_S = 0.2
_SPARE_DESCRIPTORS, _MOST_DESCRIPTORS = 64, 1 << 14


class Drafter:
    """Owns a draft, the thread that copies values into it, and the analyses that have begun to read it."""

    def __init__(self, paths: TracePaths, tail: Tail) -> None:
        self._paths, self._tail = paths, tail
        rows, values = files_in(paths.journal)
        self._draft = Draft(tail.logs, rows, None if tail.info.options.get("light") else values)
        self.trace = DraftTrace(self._draft, paths)
        self.trace.refresh(tail.info)
        self._is_behind, self._failure = False, list[Exception]()
        self.end = 0  # the index after the latest event that it has seen
        self._summarized = -1  # the latest such segment
        self._advanced = self._due = time.monotonic()
        self._stop, self._descriptors = threading.Event(), _reserve_descriptors()
        # Gigabytes take seconds, nearly all without the GIL, and the rows must not wait for them.
        self._copier = threading.Thread(target=self._copy_values, daemon=True)
        self._copier.start()

    def _copy_values(self) -> None:
        pause, pauses = 0.0, Pauses()
        try:
            while self._draft.values and not self._stop.wait(pause):
                pause = pauses.after(has_more=self._draft.values.advance())
        except Exception as error:
            self._failure.append(error)

    def advance(self) -> bool:
        """Whether more is waiting. After an exception, the draft is of no use."""
        for error in self._failure:
            raise error
        try:
            self._tail.refresh(devices=False)
            self.end = self._tail.logs.end
            if not (self._is_behind or (time.monotonic() >= self._due and self._draft.rows.has_work())):
                return False
            self._tail.refresh()
        except FileNotFoundError:  # a segment was dropped, or a marker buffer moved, this instant
            return False
        before = self.trace.keys[-1:]
        has_more = self._draft.rows.advance(self._tail.devices)
        self.trace.refresh(self._tail.info)
        self._is_behind = any([not ahead.read(self.trace), self._summarize_a_segment(), has_more])
        # The rows may be waiting for a device that hangs.
        now = time.monotonic()
        self._advanced = now if self.trace.keys[-1:] != before else self._advanced
        self._due = now + min((now - self._advanced) / 8, _LONGEST_WAIT_S)
        return self._is_behind

    def _summarize_a_segment(self) -> bool:
        """The oldest that needs it. Whether there was one."""
        whole = [number for number in self._draft.rows.whole_segments if number > self._summarized]
        if not whole or self.trace.info.options.get("light") or not step_summaries.are_wanted(self._paths.journal):
            return False
        self._summarized = number = whole[0]
        if (folder := self._tail.logs.folders.get(number)) and not step_summaries.is_summarized(folder):
            first, stop = (bisect.bisect_left(self.trace.keys, key_of(one, 0)) for one in (number, number + 1))
            summaries.summarize(folder, self.trace, range(first, stop))
        return True

    def finish(self, run: str, held: contextlib.ExitStack) -> bool:
        """Whether it was this call that finished the trace. The journal's memory is freed when `held` closes."""
        self._stop.set()
        self._copier.join()
        for error in self._failure:
            raise error
        files = held.enter_context(_held_open(self._paths.journal, self._descriptors))
        if (info := lifecycle.finish(self._paths, run, self._draft)) is None:
            return False
        if self._paths.journal.exists() and not (self._paths.journal / "facts").exists():
            files.close()  # NFS keeps the name of a file that is open
            shutil.rmtree(self._paths.journal, ignore_errors=True)
        self.trace.refresh(info)
        return True

    def conclude(self) -> Conclusions:
        return conclude(self.trace)

    def abandon(self) -> None:
        """Give its room back, and leave the files for another draft."""
        self._stop.set()
        self._copier.join()
        self._draft.empty()
        self._draft.close()


def _reserve_descriptors() -> int:
    """How many files may be opened at the end. Linux takes some 20 ms each time that it grows a process's table."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most := min(hard, _MOST_DESCRIPTORS), hard))
        soft = most
        os.close(fcntl.fcntl(0, fcntl.F_DUPFD, most - 1))
    return max(soft - _SPARE_DESCRIPTORS, 0)


@contextlib.contextmanager
def _held_open(journal: Path, most: int) -> Iterator[contextlib.ExitStack]:
    """Removing a gigabyte takes a large part of a second, unless the file is open. Then closing it does."""
    with contextlib.ExitStack() as files:
        with contextlib.suppress(OSError):
            folders = [journal, *segment_folders(journal)]
            entries = [entry for folder in folders[1:] for entry in os.scandir(folder)]
            for path in [*folders, *sorted(entries, key=lambda entry: entry.name != "values")][:most]:
                files.callback(os.close, os.open(path, os.O_RDONLY))
        yield files
