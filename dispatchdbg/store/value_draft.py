"""The values file, written while the journal grows."""

import itertools
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from dispatchdbg.store import schema
from dispatchdbg.store.blocks import Block, BlockFile
from dispatchdbg.store.pieces import BATCH_BYTES, PieceReader
from dispatchdbg.store.values import Pieces

_BATCHES_AT_ONCE = 8
_TRICKLE_S = 0.25  # for which small values gather, or they would make a batch at each call
_RECENT = 4  # segments, to which a device may still be sending values


class _Held(NamedTuple):
    block: Block
    least: int  # of its events
    most: int


class ValueDraft:
    """Copies the values of the segments that `folders` lists. Any thread may call any method."""

    def __init__(self, path: Path, folders: Callable[[], list[Path]]) -> None:
        self.file, self._folders = BlockFile(path, "values", None), folders
        self._readers: dict[Path, PieceReader] = {}
        self._held: dict[Path, list[_Held]] = {}
        self._behind: set[Path] = set()
        self._lock, self._due = threading.Lock(), 0.0
        self._is_complete = False
        self._missed: set[int] = set()
        self.late = 0  # how many values came after `pieces` had said that they were not there

    def advance(self, *, wholly: bool = False) -> bool:
        """Copy some more, or `wholly` all that there is. Whether more is waiting."""
        with self._lock:
            if self._is_complete:
                return False
            for folder in self._folders():
                if folder not in self._readers:
                    self._readers[folder], self._held[folder] = PieceReader(folder), []
                    self._behind.add(folder)
            recent = list(self._readers)[0 if wholly else -_RECENT :]
            least = BATCH_BYTES // 4
            if wholly or time.monotonic() > self._due:
                least, self._due = 1, time.monotonic() + _TRICKLE_S
            waiting = [one for one in sorted({*recent, *self._behind}) if self._readers[one].look() >= least]
            # After the looks: the recorder drops segments to make room for a value, and so does this.
            for folder in self._readers.keys() - self._folders():
                del self._readers[folder]
                self.file.remove(held.block for held in self._held.pop(folder))
            self._behind = set()
            for folder in filter(self._readers.__contains__, waiting):
                if self._copy(folder, None if wholly else _BATCHES_AT_ONCE) == _BATCHES_AT_ONCE:
                    self._behind.add(folder)
            return bool(self._behind)

    def _copy(self, folder: Path, most: int | None) -> int:
        held, before = self._held[folder], len(self._held[folder])
        for batch in itertools.islice(self._readers[folder].batches(), most):
            indices = batch["index"].to_numpy().tolist()
            held.append(_Held(self.file.add(batch), min(indices), max(indices)))
            self.late += len(arrived := self._missed.intersection(indices))
            self._missed -= arrived
        return len(held) - before

    def pieces(self, index: int, length: int) -> list[memoryview] | None:
        """As `Values.pieces`."""
        for is_last_try in (False, True):
            with self._lock:
                blocks = [one.block for some in self._held.values() for one in some if one.least <= index <= one.most]
                batches = [pa.ipc.read_record_batch(self.file.read(block), schema.VALUES) for block in blocks]
                if (found := Pieces(batches).pieces(index, length)) is not None:
                    return found
                if is_last_try:
                    self._missed.add(index)
                    break
            self.advance(wholly=True)
        return None

    def complete(self, run: str) -> None:
        self.advance(wholly=True)
        with self._lock:
            blocks = [held.block for some in self._held.values() for held in some]
            self.file.complete(pa.RecordBatch.from_pylist([], schema.VALUES), {"run": run}, blocks)
            self._is_complete = True
