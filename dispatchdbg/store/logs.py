"""The segments of a journal that may still grow, and drop old ones."""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from dispatchdbg.store.arrays import Ints
from dispatchdbg.store.log import SegmentLog
from dispatchdbg.store.words import Vocabulary


class Logs:
    """Reads each of the segments that `folders` lists when it is first asked for, and from then on what is new."""

    def __init__(self, folders: Callable[[], list[Path]]) -> None:
        self.list_folders, self.vocabulary = folders, Vocabulary()
        self.folders: dict[int, Path] = {}  # by number, as of the last `follow`
        self.touched: dict[int, list[Ints]] = defaultdict(list)  # by segment: the events of records that are new
        self._logs: dict[int, SegmentLog] = {}
        self._forgotten: set[int] = set()

    def follow(self, *, thoroughly: bool = False) -> None:
        """Any segment may get a late record, but only a thorough look finds that in one which was forgotten."""
        self.folders = {int(folder.name): folder for folder in self.list_folders()}
        for number, log in list(self._logs.items()):
            if number not in self.folders:
                del self._logs[number]
                self.touched.pop(number, None)
            elif thoroughly or number not in self._forgotten:
                self._read(log, every_file=thoroughly and number not in self._forgotten)
        self._forgotten &= self.folders.keys()

    def _read(self, log: SegmentLog, *, every_file: bool = False) -> None:
        with contextlib.suppress(FileNotFoundError):  # it was dropped this instant
            if len(touched := log.read(every_file=every_file)):
                self.touched[log.number].append(touched)

    def load(self, number: int) -> SegmentLog:
        """Raises FileNotFoundError if it has just been dropped."""
        if number not in self._logs or number in self._forgotten:
            log = SegmentLog(self.folders[number], self.vocabulary)
            log.read()
            if number in self._forgotten:  # afterwards, so that no record goes unnoticed between the two
                self._read(self._logs[number])
                self._forgotten.remove(number)
            self._logs[number] = log
        return self._logs[number]

    @property
    def end(self) -> int:
        """The index after the latest event. The last segment may have been opened ahead of its use."""
        latest = (self.load(number).indices for number in list(self.folders)[-2:])
        return max((int(indices[-1]) + 1 for indices in latest if len(indices)), default=0)

    def forget(self, number: int) -> None:
        """Free a segment's memory. The last two stay, since they are in use, or a window reaches back into them."""
        if number in self._logs and number not in self._forgotten and number not in list(self.folders)[-2:]:
            self._logs[number].forget()
            self._forgotten.add(number)
