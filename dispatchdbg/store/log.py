"""Reading a segment's records, while they are written or afterwards. Each byte is parsed once."""

import bisect
import contextlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dispatchdbg.model.digest import POSITION_BITS, RECORD
from dispatchdbg.store import limits
from dispatchdbg.store.arrays import Ints, Lookup, Numbers
from dispatchdbg.store.entries import Entries
from dispatchdbg.store.journal import Begin, Record, Table
from dispatchdbg.store.words import Vocabulary

DIGEST_WORDS = RECORD.size // 8
_CHUNK_BYTES = 256 << 10  # the rest of a live file is mostly zeros


class UnreadableLog(ValueError):
    """What was read of a log is void. If it was being written at the time, another reading may succeed."""


class _Bookmark(NamedTuple):
    """The last record that was read from one file."""

    start: int = 0
    record: bytes = b""


class SegmentLog:
    """A segment's log and digests, split into their kinds of record, as of the last `read`."""

    def __init__(self, folder: Path, vocabulary: Vocabulary) -> None:
        self.folder, self.number, self._vocabulary = folder, int(folder.name), vocabulary
        self._bookmarks: dict[str, _Bookmark] = {}
        self._digest_bytes = 0
        self.forget()

    def forget(self) -> None:
        """Free what was read. `read` still tells of later records."""
        self.tables = [Entries(table, self._vocabulary) for table in Table]
        self.amendments: dict[int, dict[str, Any]] = {}
        self.words, self.digest_words = Numbers(), Numbers()
        self.begins, self.ends = Lookup(), Lookup()  # by index: where the record is in `words`
        self.digests = Lookup()  # by tag: which record of `digest_words` it is

    @property
    def indices(self) -> Ints:
        return self.begins.keys.all

    def read(self, *, every_file: bool = False) -> Ints:
        """Gives the events that the new records are about. A thread may be late to leave a file, but not by two."""
        names = sorted(name for name in os.listdir(self.folder) if name.startswith("log-"))  # noqa: PTH208
        latest = max((name for name, bookmark in self._bookmarks.items() if bookmark.record), default="")
        first = 0 if every_file else max(bisect.bisect_left(names, latest) - 1, 0)
        # Newest file first, so that no record is seen without those before it.
        news = [(name, *self._read_file(name)) for name in reversed(names[first:])]
        touched = []
        for name, data, bounds, bookmark in reversed(news):
            try:
                touched += self._parse(data, bounds, is_late=name < latest) if data else []
            except (ArithmeticError, LookupError, TypeError, ValueError) as error:
                raise UnreadableLog(str(error)) from error
            self._bookmarks[name] = bookmark
        with contextlib.suppress(FileNotFoundError), (self.folder / "digests").open("rb") as file:
            file.seek(self._digest_bytes)
            arrived = file.read()
            self._digest_bytes += (whole := len(arrived) // RECORD.size * RECORD.size)
            touched.append(self.add_digests(arrived[:whole]))
        return np.concatenate([np.empty(0, np.int64), *touched])

    def _read_file(self, name: str) -> tuple[bytes, Ints, _Bookmark]:
        """Its new records, where each begins and the last ends, and where to go on."""
        bookmark = self._bookmarks.get(name, _Bookmark())
        start = bookmark.start + len(bookmark.record)
        with (self.folder / name).open("rb", buffering=0) as file:
            known = os.pread(file.fileno(), len(bookmark.record) + 8, bookmark.start)
            if not known.startswith(bookmark.record):  # its writer was held up with both ends written, but not all
                raise UnreadableLog("a record changed after it was read")
            bounds = _records_in(file.fileno(), start, known[len(bookmark.record) :])
            if len(bounds) == 1:
                return b"", bounds, bookmark
            # Again, since the writer may have overtaken the first read in the middle of a record.
            data = os.pread(file.fileno(), 8 * int(bounds[-1]), start)
        last = 8 * int(bounds[-2])
        return data, bounds, _Bookmark(start + last, data[last:])

    def _parse(self, data: bytes, bounds: Ints, *, is_late: bool) -> list[Ints]:
        words, base = np.frombuffer(data, "<i8"), len(self.words.all)
        starts, kinds = bounds[:-1], words[bounds[:-1]] & 0xFF

        def payloads(kind: Record) -> list[bytes]:
            spans = zip(
                (8 * starts[kinds == kind] + 8).tolist(), (8 * bounds[1:][kinds == kind] - 8).tolist(), strict=True
            )
            return [data[start:end] for start, end in spans]

        if not min(Record) <= kinds.min() <= kinds.max() <= max(Record):
            raise ValueError("a record is of an unknown type")
        defined: list[list[Any]] = [[] for _ in Table]
        for table, entry in json.loads(b"[%b]" % b",".join(payloads(Record.DEFINE))):
            defined[table].append(entry)
        if is_late and any(defined):
            raise ValueError("an entry was read after those that follow it")
        for entries, new in zip(self.tables, defined, strict=True):
            entries.extend(new)
        amended = json.loads(b"[%b]" % b",".join(payloads(Record.AMEND)))
        for index, columns in amended:
            self.amendments.setdefault(index, {}).update(columns)
        touched = [np.array([index for index, _ in amended], np.int64)]
        touched.append(self.add_digests(b"".join(payloads(Record.DIGESTS))))
        self.words.extend(words)
        for kind, lookup in ((Record.BEGIN, self.begins), (Record.END, self.ends)):
            found = starts[kinds == kind]
            touched.append(words[found + Begin.INDEX])
            lookup.extend(touched[-1], base + found)
        return touched

    def add_digests(self, records: bytes) -> Ints:
        """Gives their events."""
        words = np.frombuffer(records, "<i8").reshape(-1, DIGEST_WORDS)
        self.digests.extend(words[:, 0], len(self.digest_words.all) // DIGEST_WORDS + np.arange(len(words)))
        self.digest_words.extend(words.ravel())
        return np.asarray(words[:, 0] >> POSITION_BITS)


def _records_in(descriptor: int, start: int, head: bytes) -> Ints:
    """As `_whole_records`, from a byte of a file on, where `head` stands."""
    found = [np.zeros(1, np.int64)]
    while (length := 8 * (int.from_bytes(head, "little", signed=True) >> 8)) > 0:
        end = int(found[-1][-1])
        chunk = os.pread(descriptor, min(max(length, _CHUNK_BYTES), limits.JOURNAL_FILE_BYTES), start + 8 * end)
        if len(bounds := _whole_records(np.frombuffer(chunk, "<i8", len(chunk) // 8))) == 1:
            break
        found.append(end + bounds[1:])
        head = os.pread(descriptor, 8, start + 8 * int(found[-1][-1]))
    return np.concatenate(found)


def _whole_records(words: Ints) -> Ints:
    """Where each record begins, and where the last ends. Only the hop from head to head is done in Python."""
    hops, lengths = [0], (words >> 8).data
    at, note = 0, hops.append
    with contextlib.suppress(IndexError):
        while (length := lengths[at]) > 0:
            note(at := at + length)
    bounds = np.array(hops if hops[-1] <= len(words) else hops[:-1], np.int64)
    torn = np.flatnonzero(words[bounds[:-1]] != words[bounds[1:] - 1])
    return bounds[: torn[0] + 1] if len(torn) else bounds
