"""Reading a segment's stored values, while they are written or afterwards."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from dispatchdbg.store import schema
from dispatchdbg.store.journal import PIECE, PIECE_BYTES

BATCH_BYTES = 4 << 20


class PieceReader:
    """Remembers how far it has read. A torn last piece is left out, and so is one that is larger than `largest`."""

    def __init__(self, folder: Path, largest: int = PIECE_BYTES) -> None:
        self._path, self._largest = folder / "values", largest
        self._position = self._taken = 0  # where the next piece begins, and how much of it is in earlier batches
        self._size = 0

    def look(self) -> int:
        """Note how long the file is now, which is how far `batches` reads. Gives how much is left to read."""
        try:
            self._size = self._path.stat().st_size
        except FileNotFoundError:
            self._size = self._position + self._taken
        return self._size - self._position - self._taken

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Each is good until the next is asked for."""
        try:
            file = self._path.open("rb")
        except FileNotFoundError:
            return
        data = np.empty(BATCH_BYTES, np.uint8)
        with file:
            while True:
                indices, offsets, bounds = [], [], [0]
                while bounds[-1] + PIECE.size * len(bounds) < BATCH_BYTES and self._position + PIECE.size <= self._size:
                    file.seek(self._position)
                    index, offset, length = PIECE.unpack(file.read(PIECE.size))
                    if length < 0:
                        raise ValueError("a piece of a value has a negative length")
                    if self._position + PIECE.size + length > self._size:
                        break
                    if length <= self._largest:
                        file.seek(self._taken, os.SEEK_CUR)
                        count = file.readinto(data.data[bounds[-1] :][: length - self._taken])
                        indices.append(index)
                        offsets.append(offset + self._taken)
                        bounds.append(bounds[-1] + count)
                        self._taken += count
                    if self._taken == length or length > self._largest:
                        self._position, self._taken = self._position + PIECE.size + length, 0
                if not indices:
                    return
                buffers = [None, pa.py_buffer(np.array(bounds, np.int64)), pa.py_buffer(data[: bounds[-1]])]
                pieces = pa.Array.from_buffers(pa.large_binary(), len(indices), buffers)
                yield pa.record_batch([pa.array(indices), pa.array(offsets), pieces], schema=schema.VALUES)


def value_batches(folder: Path, largest: int) -> Iterator[pa.RecordBatch]:
    reader = PieceReader(folder, largest)
    reader.look()
    return reader.batches()
