"""Reading one segment of a journal as a trace, with no file in between."""

from collections import defaultdict
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path

import pyarrow as pa

from dispatchdbg.store import convert, lifecycle
from dispatchdbg.store.convert import BATCH_ROWS
from dispatchdbg.store.log import SegmentLog
from dispatchdbg.store.reader import Trace
from dispatchdbg.store.words import Vocabulary


class SegmentTrace(Trace):
    """For a segment that the recorder has left. It has neither progress marks nor values."""

    def __init__(self, folder: Path) -> None:
        log, devices = SegmentLog(folder, Vocabulary()), convert.Devices({})
        log.read()
        starts = range(0, len(log.indices), BATCH_ROWS)
        self.path, self.info, self.truncated = folder, lifecycle.read_metadata(folder.parent), False
        self._batches = [convert.batch_of(log, slice(start, start + BATCH_ROWS), devices) for start in starts]
        self._bounds = [(batch["index"][0].as_py(), len(batch)) for batch in self._batches]
        self.keys, self._memos = range(len(starts)), defaultdict(dict)
        self._batch = lru_cache(maxsize=2)(self._decode_whole)

    def decode(self, number: int, columns: Collection[str]) -> pa.RecordBatch:
        batch = self._batches[number]
        return batch.select([name for name in batch.schema.names if name in columns])
