"""The file of rows, written while the journal grows.

A batch is written once its events seem to be over. That is only a guess, which saves work: if a record or a mark comes
later, the batch is written again.
"""

import contextlib
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dispatchdbg.model.run import RunInfo
from dispatchdbg.store import container, convert
from dispatchdbg.store.blocks import Block, BlockFile
from dispatchdbg.store.convert import BATCH_ROWS, Devices
from dispatchdbg.store.log import SegmentLog
from dispatchdbg.store.logs import Logs

FIRST_BATCH_ROWS = 16  # small at first, so that even a short file that was cut holds something
_MARGIN = 64  # events after a batch that must be over too, since an event's last records follow its end
_PATIENCE = 8 * BATCH_ROWS  # events after a batch, beyond which it waits no longer. No device queues that many
_BATCHES_AT_ONCE = 4
_IN_MEMORY = 8  # of the latest batches, for whoever reads them next


def key_of(segment: int, index: int) -> int:
    """Puts batches in their order."""
    return segment << 48 | index


@dataclass(eq=False)
class Part:
    """One batch of the file."""

    key: int
    first: int
    last: int
    rows: int
    block: Block
    has_final_marks: bool
    batch: pa.RecordBatch | None
    memo: dict[object, Any] = field(default_factory=dict)


@dataclass
class _Segment:
    parts: list[Part] = field(default_factory=list)
    is_whole: bool = False  # the recorder has left it, and all of its rows are in the parts


class RowDraft:
    """Keeps a file in step with some logs, as of their last `follow`."""

    def __init__(self, path: Path, logs: Logs) -> None:
        self.file, self.logs = BlockFile(path, "events", "zstd"), logs
        self._segments: dict[int, _Segment] = {}
        self._newest = self._last_key = -1  # of the segments, and of the parts
        self._next_rows = FIRST_BATCH_ROWS
        self._latest: deque[Part] = deque()
        # For whoever has read parts, who clears these: the keys that have other rows now, and those that have gone.
        self.changed: list[int] = []
        self.dropped: list[int] = []

    @property
    def parts(self) -> list[Part]:
        return [part for segment in self._segments.values() for part in segment.parts]

    @property
    def whole_segments(self) -> list[int]:
        return [number for number, segment in self._segments.items() if segment.is_whole]

    def describe(self, info: RunInfo) -> None:
        held = {number: segment.parts for number, segment in self._segments.items() if segment.parts}
        info.segments = [{"segment": at, "first": some[0].first, "last": some[-1].last} for at, some in held.items()]
        info.rows = sum(part.rows for some in held.values() for part in some)

    def has_work(self) -> bool:
        """A cheap test of whether `advance` could do anything."""
        if self._segments.keys() != self.logs.folders.keys():
            return True
        unwritten = [number for number, segment in self._segments.items() if not segment.is_whole]
        if not unwritten:
            return False
        if len(unwritten) > 1:
            return True
        log, parts = self.logs.load(unwritten[0]), self._segments[unwritten[0]].parts
        return len(log.indices) - _rows_in(log, parts) >= self._next_rows + _MARGIN

    def advance(self, devices: Devices, *, wholly: bool = False) -> bool:
        """Write some more, or `wholly` all that there is. Whether more is waiting.

        `devices` is older than the logs, so that a digest which has left its ring is in the journal.
        """
        self._note_segments()
        left = 2**62 if wholly else _BATCHES_AT_ONCE
        is_next = True
        for number, segment in self._segments.items():
            # A live segment may have been dropped this instant, which the next call sees.
            with contextlib.suppress(*[FileNotFoundError] * (not wholly)):
                self._correct(number, segment, devices, wholly)
                if is_next and not segment.is_whole:
                    left -= self._extend(number, segment, devices, left, wholly)
            is_next = is_next and (segment.is_whole or wholly)
            if segment.is_whole:
                self.logs.forget(number)
        return not left

    def _note_segments(self) -> None:
        numbers = self.logs.folders.keys()
        for number in self._segments.keys() - numbers:
            gone = self._segments.pop(number)
            self.file.remove(part.block for part in gone.parts)
            self.dropped.append(gone.parts[-1].key if gone.is_whole and gone.parts else key_of(number + 1, 0) - 1)
        for number in (number for number in numbers if number > self._newest):
            if number > self._newest + 1:
                self.dropped.append(key_of(number, 0) - 1)
            self._segments[number], self._newest = _Segment(), number

    def _correct(self, number: int, segment: _Segment, devices: Devices, wholly: bool) -> None:
        """Write again the parts that later records are about, and those whose marks have moved on."""
        news, parts = self.logs.touched.pop(number, []), segment.parts
        if not (news or wholly or (not segment.is_whole and not all(part.has_final_marks for part in parts))):
            return
        last, touched = parts[-1].last if parts else -1, np.concatenate([np.empty(0, np.int64), *news])
        segment.is_whole = segment.is_whole and not (touched > last).any()
        if not parts:
            return
        if wholly:
            touched = np.concatenate([touched, devices.digested[devices.digested >= parts[0].first]])
        stale = np.searchsorted([part.first for part in parts[1:]], touched[touched <= last], "right")
        unsure = (at for at, part in enumerate(parts) if not part.has_final_marks)
        for at in sorted({*np.unique(stale).tolist(), *unsure}, reverse=True):
            log, old = self.logs.load(number), parts[at]
            stop = log.indices.searchsorted(parts[at + 1].first if at + 1 < len(parts) else old.last + 1)
            rows = slice(int(log.indices.searchsorted(old.first)) if at else 0, int(stop))
            if not (wholly or at in stale or (devices.marker_buffers and devices.have_finished(log, rows))):
                continue
            new = self._write(log, rows, devices)
            if [part.block.checksum for part in new] == [old.block.checksum]:
                self.file.remove([new[0].block])
            else:
                self.file.remove([old.block])
                parts[at : at + 1] = new
                self.changed.append(min(old.key, new[0].key))

    def _extend(self, number: int, segment: _Segment, devices: Devices, most: int, wholly: bool) -> int:
        """Gives how many batches it wrote."""
        log = self.logs.load(number)
        later = 2**62 if wholly else self._events_after(number)
        is_left = later > 0
        for count in range(most):
            start = _rows_in(log, segment.parts)
            rows = slice(start, min(start + self._next_rows, len(log.indices)))
            if not is_left and len(log.indices) < start + self._next_rows + _MARGIN:
                return count
            if start == len(log.indices):
                segment.is_whole = True
                return count
            if later + len(log.indices) - rows.stop < _PATIENCE and not _is_over(log, rows, devices):
                return count
            segment.parts += (new := self._write(log, rows, devices))
            for part in new if not wholly else ():
                self.file.send_to_disk(part.block)
            if new[0].key < self._last_key:
                self.changed.append(new[0].key)
            self._last_key = max(self._last_key, new[-1].key)
            self._next_rows = min(2 * self._next_rows, BATCH_ROWS)
        return most

    def _events_after(self, number: int) -> int:
        """In later segments, of which it reads no more than it must. The last may have been opened ahead of its use."""
        count = 0
        for other in self._segments:
            if other > number and count < _PATIENCE:
                count += len(self.logs.load(other).indices)
        return count

    def _write(self, log: SegmentLog, rows: slice, devices: Devices) -> list[Part]:
        whole, parts = convert.batch_of(log, rows, devices), []
        is_final = convert.has_final_marks(log, rows, whole)
        for batch in container.split(whole):
            first, last = batch["index"][0].as_py(), batch["index"][-1].as_py()
            parts.append(
                Part(key_of(log.number, first), first, last, len(batch), self.file.add(batch), is_final, batch)
            )
        self._latest += parts
        while len(self._latest) > _IN_MEMORY:
            self._latest.popleft().batch = None
        return parts

    def complete(self, info: RunInfo, devices: Devices) -> None:
        self.advance(devices, wholly=True)
        self.describe(info)
        self.file.complete(self.logs.vocabulary.sample(), info.to_json(), [part.block for part in self.parts])


def _rows_in(log: SegmentLog, parts: list[Part]) -> int:
    return int(log.indices.searchsorted(parts[-1].last, "right")) if parts else 0


def _is_over(log: SegmentLog, rows: slice, devices: Devices) -> bool:
    indices, digested = log.indices[rows], devices.digested
    if (log.ends.get(indices) < 0).any() or ((indices[0] <= digested) & (digested <= indices[-1])).any():
        return False
    return devices.have_finished(log, slice(rows.start, rows.stop + _MARGIN))
