"""The live form of a trace: a folder that is complete at every instant, since the process may die at any.

    trace.journal/
      alive          names the recording process, which holds a lock on it for as long as it records
      heartbeat      the time, renewed by the watcher for readers on other machines; removed when recording is over
      finishing/     the mutex of whoever turns the journal into the trace
      facts          the run's metadata: JSON lines that add up to the RunInfo
      board-N        device N's marker buffer, with its marks and last digests, once it has left shared memory
      stop           the watcher asks the program to end
      steps          a summary of each step that was dropped, or soon will be; the file `crowded` asks for them
      000000/        a segment, which needs no other to be read or replayed
        keep         the watcher found something in it, so it is not to be dropped
        log-000000   memory-mapped records, in files of a fixed size
        digests      records that arrived from devices
        values       pieces of captured tensors

A log record is little-endian 64-bit words: a head (length << 8 | type), the payload, and the head again. A record
whose two heads differ was being written at the moment of death, and ends the log, as a head of zero does.
"""

import json
import mmap
import os
import shutil
import struct
import threading
import weakref
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any

from dispatchdbg.model.digest import RECORD
from dispatchdbg.store.locks import FileLock

LOG_BYTES = 1 << 20
PIECE = struct.Struct("<qqq")  # a value event's index, the piece's offset within the value, and its length
PIECE_BYTES = 16 << 20


class Record(IntEnum):
    BEGIN = 1  # the words named by Begin, then three for each input: storage, address, size
    END = 2  # index, output spec, then three words for each output
    DIGESTS = 3  # digest records computed on the host
    DEFINE = 4  # JSON: [table, entry]. An entry's id is its position in its table, and precedes its first use
    AMEND = 5  # JSON: [index, {column: value}], for what few events have


class Begin(IntEnum):
    INDEX = 1
    PLAN = 2
    SITE = 3
    FLAGS = 4  # -1 for none, as for the next two
    FORWARD = 5
    STREAM = 6
    STEP = 7
    PHASE = 8
    MARKED = 9
    REFS = 10


class Table(IntEnum):
    PLAN = 0  # the columns that one way of calling an op fixes, and its inputs' layouts
    OUTPUTS = 1  # its outputs' layouts, and the columns that they settle
    SITE = 2  # stack and module
    FLAGS = 3


@cache
def shape_of_record(kind: int, words: int) -> tuple[int, struct.Struct]:
    """Its head, and the layout of the head, the words and the head again."""
    return words + 2 << 8 | kind, struct.Struct(f"<{words + 2}q")


class Log:
    """The writing end of a segment's log. The native front end has a twin that needs no GIL."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._files, self.log_bytes = folder, 0, 0
        self._entries = [0] * len(Table)
        self._lock = threading.RLock()
        self._newest = self._new_file(0)

    @property
    def size(self) -> int:
        return self.log_bytes

    def _new_file(self, least: int) -> mmap.mmap:
        size = max(LOG_BYTES, least)
        with (self._folder / f"log-{self._files:06}").open("w+b") as file:
            # Real zeros, not a hole: a full disk must fail here, and not later as a SIGBUS.
            file.write(bytes(size))
            file.flush()
            mapped = mmap.mmap(file.fileno(), size)
        self._files += 1
        self.log_bytes += size
        return mapped

    def put(self, record: bytes) -> None:
        try:
            self._newest.write(record)  # one call, so the GIL keeps threads apart
        except ValueError:
            with self._lock:
                mapped = self._new_file(len(record))
                mapped.write(record)
                self._newest = mapped

    def define(self, table: int, entry: str) -> int:
        """`entry` is JSON. Gives its id."""
        with self._lock:
            self.put(_framed(Record.DEFINE, f"[{table:d},{entry}]".encode()))
            self._entries[table] += 1
            return self._entries[table] - 1

    def close(self) -> None:
        self._newest.close()


def _framed(kind: int, payload: bytes) -> bytes:
    payload += b" " * (-len(payload) % 8)
    head = (len(payload) // 8 + 2 << 8 | kind).to_bytes(8, "little")
    return head + payload + head


class Segment:
    """The writing end of one segment. Any thread may call any method."""

    def __init__(self, folder: Path, open_log: Callable[[Path], Log] = Log) -> None:
        folder.mkdir()
        self.folder = folder
        self.first = 2**62  # the index of its first event, once it is in use
        self.value_bytes = self.digest_bytes = 0
        self.log = open_log(folder)
        self.put = self.log.put
        self._values_lock = threading.Lock()
        self._values = (folder / "values").open("ab", buffering=0)
        self._digests = (folder / "digests").open("wb", buffering=0)  # held open, since the folder may be dropped
        for file in (self._values, self._digests):
            weakref.finalize(self, file.close).atexit = False

    @property
    def size(self) -> int:
        return self.log.size + self.value_bytes + self.digest_bytes

    def write(self, kind: int, words: Sequence[int]) -> None:
        head, layout = shape_of_record(kind, len(words))
        self.put(layout.pack(head, *words, head))

    def define(self, table: Table, entry: object) -> int:
        return self.log.define(table, json.dumps(entry))

    def amend(self, index: int, **columns: object) -> None:
        self.put(_framed(Record.AMEND, json.dumps([index, columns]).encode()))

    def amend_as_json(self, index_and_columns: bytes) -> None:
        self.put(_framed(Record.AMEND, index_and_columns))

    def write_digest(self, tag: int, digest: Sequence[float]) -> None:
        self.put(_framed(Record.DIGESTS, RECORD.pack(tag, *digest)))

    def append_digests(self, records: bytes) -> None:
        self.digest_bytes += len(records)
        while records:
            records = records[self._digests.write(records) :]

    def append_value(self, index: int, offset: int, data: bytes | memoryview) -> None:
        with self._values_lock:
            for start in range(0, len(data), PIECE_BYTES):
                piece = data[start : start + PIECE_BYTES]
                head = PIECE.pack(index, offset + start, len(piece))
                # One call, since the native front end appends to this file too. A short write means a full disk.
                written = os.writev(self._values.fileno(), (head, piece))
                while written < len(head) + len(piece):
                    written += self._values.write((head + piece)[written:])

    def close(self) -> None:
        self.log.close()
        self._values.close()
        self._digests.close()


class Journal:
    """The writing end of a journal. The folder exists already, and `alive` is held."""

    def __init__(self, folder: Path, alive: FileLock) -> None:
        self.folder = folder
        self.alive = alive
        self._count = 0
        self.open_log: Callable[[Path], Log] = Log
        self.segments: list[Segment] = []  # the last few, to which late digests may still belong

    def open_segment(self) -> Segment:
        segment = Segment(self.folder / f"{self._count:06}", self.open_log)
        self._count += 1
        self.segments = [*self.segments[-3:], segment]
        return segment

    def update_metadata(self, **metadata: Any) -> None:
        update_metadata(self.folder, **metadata)

    def is_asked_to_stop(self) -> bool:
        return (self.folder / "stop").exists()

    def save_marker_buffer(self, device: int, marker_buffer: bytes | memoryview) -> None:
        save_marker_buffer(self.folder, device, marker_buffer)

    def close(self) -> None:
        for segment in self.segments:
            segment.close()


def update_metadata(folder: Path, **metadata: Any) -> None:
    """Add to the RunInfo: lists are extended, dicts merged, anything else replaced."""
    with (folder / "facts").open("ab") as file:
        file.write(json.dumps(metadata).encode() + b"\n")


def ask_to_stop(folder: Path) -> None:
    (folder / "stop").touch()


def segment_folders(journal: Path) -> list[Path]:
    return sorted(path for path in journal.iterdir() if path.name.isdigit())


def keep_segment(folder: Path) -> None:
    (folder / "keep").touch()


def is_kept(folder: Path) -> bool:
    return (folder / "keep").exists()


def drop_segment(folder: Path) -> None:
    """Renamed first, so that no reader meets half a segment."""
    shutil.rmtree(folder.replace(folder.with_suffix(".dropped")), ignore_errors=True)


def save_marker_buffer(folder: Path, device: int, marker_buffer: bytes | memoryview) -> None:
    partial = folder / f"board-{device}.{os.getpid()}"
    partial.write_bytes(marker_buffer)
    partial.replace(folder / f"board-{device}")
