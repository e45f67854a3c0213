"""Following a journal as it grows, and making small traces of its latest events."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from dispatchdbg.model.run import RunInfo
from dispatchdbg.store import convert, lifecycle, schema
from dispatchdbg.store.container import write_file
from dispatchdbg.store.journal import segment_folders
from dispatchdbg.store.paths import TracePaths
from dispatchdbg.store.reader import OwnTrace, Trace
from dispatchdbg.store.words import Vocabulary

_LARGEST_VALUE = 1 << 20


class Tail:
    def __init__(self, journal: Path, scratch: Path) -> None:
        self._journal, self._scratch = journal, TracePaths(scratch / "window.arrow")
        self._logs: dict[Path, convert.SegmentLog] = {}
        self.info = RunInfo("")
        self.end = 0  # the index after the latest event
        self._unsettled = self._has_rolled = False
        self._marker_buffers: convert.MarkerBuffers = {}

    def refresh(self) -> bool:
        """Whether there is anything new: events, or the digests of those that were the latest."""
        folders = segment_folders(self._journal)
        known = [folder for folder in folders if folder in self._logs]
        # The segment before those with new events stays, since a window may reach back into it.
        wanted = [folder for folder in folders if not known or folder >= known[-2:][0]]
        logs = {folder: self._logs.get(folder) or convert.SegmentLog(folder) for folder in wanted}
        for folder in known[-1:] + known[-2:-1] * (self._unsettled or self._has_rolled):
            logs[folder].read()
        self._logs, self._has_rolled = logs, len(wanted) > len(known[-2:])
        self.info = lifecycle.read_metadata(self._journal)  # after the logs, so that it has their sources
        self._marker_buffers = lifecycle.read_marker_buffers(self._journal, self.info)
        end = max((int(log.indices[-1]) + 1 for log in self._logs.values() if len(log.indices)), default=0)
        is_new = end > self.end or self._unsettled
        self._unsettled = end > 0 and not all(
            convert.is_settled(log, self._marker_buffers) for log in self._logs.values()
        )
        self.end = end
        return is_new

    def folder_of(self, index: int) -> Path:
        return next(folder for folder, log in self._logs.items() if len(log.indices) and index <= log.indices[-1])

    def window(self, start: int, *, values: bool) -> Trace:
        """The events from an index on, as of the last refresh. Large values are left out."""
        logs = {folder: log for folder, log in self._logs.items() if len(log.indices) and log.indices[-1] >= start}
        info, vocabulary = RunInfo.from_json(self.info.to_json()), Vocabulary()
        for log in logs.values():
            log.add_to(info, vocabulary, start)

        def batches() -> Iterator[pa.RecordBatch]:
            for log in logs.values():
                yield from convert.SegmentRows(log, self._marker_buffers, vocabulary).batches(convert.BATCH_ROWS, start)

        self._scratch.trace.parent.mkdir(0o700, exist_ok=True)
        self._scratch.values.unlink(missing_ok=True)
        if values:
            pieces = (batch for folder in logs for batch in convert.value_batches(folder, _LARGEST_VALUE))
            write_file(self._scratch.values, "values", schema.VALUES, {"run": info.run}, pieces, None)
        write_file(self._scratch.trace, "events", schema.EVENTS, info.to_json(), batches(), None)
        return OwnTrace(self._scratch.trace)
