"""Following a journal as it grows, and making small traces of its latest events."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa

from dispatchdbg.model.run import RunInfo
from dispatchdbg.store import convert, lifecycle, schema
from dispatchdbg.store.container import write_file
from dispatchdbg.store.convert import BATCH_ROWS, Devices
from dispatchdbg.store.journal import segment_folders
from dispatchdbg.store.log import SegmentLog
from dispatchdbg.store.logs import Logs
from dispatchdbg.store.paths import TracePaths
from dispatchdbg.store.pieces import value_batches
from dispatchdbg.store.reader import OwnTrace, Trace

_LARGEST_VALUE = 1 << 20


class Tail:
    """Owns the watcher's one reading of a journal: its logs, its metadata, and what its devices last said."""

    def __init__(self, journal: Path, scratch: Path) -> None:
        self._journal, self._scratch = journal, TracePaths(scratch / "window.arrow")
        self.start_over()
        self.info, self._metadata_bytes = RunInfo(""), 0
        self.devices = Devices({})
        self._read_metadata()

    def start_over(self) -> None:
        self.logs = Logs(partial(segment_folders, self._journal))

    def refresh(self, *, devices: bool = True) -> None:
        if devices:  # first, so that a digest which has left its ring is in the journal
            self._read_metadata()
            self.devices = Devices(lifecycle.read_marker_buffers(self._journal, self.info))
        self.logs.follow()
        self._read_metadata()  # after the logs, so that it has their sources

    def _read_metadata(self) -> None:
        if (size := (self._journal / "facts").stat().st_size) != self._metadata_bytes:
            self.info, self._metadata_bytes = lifecycle.read_metadata(self._journal), size

    def is_settled(self) -> bool:
        """Whether the devices have finished the latest events."""
        latest = slice(-BATCH_ROWS, None)
        return all(
            self.devices.have_finished(self.logs.load(number), latest) for number in list(self.logs.folders)[-2:]
        )

    def _since(self, start: int) -> list[SegmentLog]:
        logs: list[SegmentLog] = []
        for number in reversed(self.logs.folders):
            if len(indices := self.logs.load(number).indices):
                logs[:0] = [self.logs.load(number)] * int(indices[-1] >= start)
                if indices[0] <= start:
                    break
        return logs

    def folder_of(self, index: int) -> Path:
        return next(log.folder for log in self._since(index))

    def window(self, start: int, *, values: bool) -> Trace:
        """The events from an index on, as of the last refresh. Large values are left out."""
        logs = self._since(start)
        info = RunInfo.from_json(self.info.to_json())
        spans = [(log, int(log.indices.searchsorted(start))) for log in logs]
        info.rows = sum(len(log.indices) - first for log, first in spans)
        info.segments = [
            {"segment": log.number, "first": int(log.indices[first]), "last": int(log.indices[-1])}
            for log, first in spans
        ]

        def batches() -> Iterator[pa.RecordBatch]:
            for log, first in spans:
                for row in range(first, len(log.indices), BATCH_ROWS):
                    yield convert.batch_of(log, slice(row, row + BATCH_ROWS), self.devices)

        self._scratch.trace.parent.mkdir(0o700, exist_ok=True)
        self._scratch.values.unlink(missing_ok=True)
        if values:
            pieces = (batch for log in logs for batch in value_batches(log.folder, _LARGEST_VALUE))
            write_file(self._scratch.values, "values", schema.VALUES, {"run": info.run}, pieces, None)
        write_file(self._scratch.trace, "events", schema.EVENTS, info.to_json(), batches(), None)
        return OwnTrace(self._scratch.trace)
