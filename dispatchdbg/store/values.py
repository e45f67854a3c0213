"""Reading the values file."""

import struct
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa

from dispatchdbg.model.errors import TraceError
from dispatchdbg.store import schema
from dispatchdbg.store.container import CheckedFile
from dispatchdbg.store.paths import shown


class ValueSource(Protocol):
    def pieces(self, index: int, length: int) -> list[memoryview] | None: ...


class Values:
    def __init__(self, path: Path, run: str, trace: Path) -> None:
        self._file = CheckedFile(path, "values", schema.VALUES)
        self.truncated = self._file.truncated
        if self._file.info.get("run") != run:
            raise TraceError(
                f"{shown(path)} is from another run than {shown(trace)}: restore the right one, or remove it"
            )

    @cached_property
    def _pieces(self) -> "Pieces":
        batches = [self._file.decode(message) for message in self._file.batches]
        if any(column.null_count for batch in batches for column in batch.columns):
            raise TraceError(f"{shown(self._file.path)} is corrupt: a piece of a value is incomplete")
        return Pieces(batches)

    def pieces(self, index: int, length: int) -> list[memoryview] | None:
        """A value's bytes in order, mapped and not copied. None unless all of them reached the file."""
        return self._pieces.pieces(index, length)


class Pieces:
    """Finds a value's pieces among some batches."""

    def __init__(self, batches: list[pa.RecordBatch]) -> None:
        self._batches = batches
        parts = [
            np.stack([batch["index"], batch["offset"], np.full(len(batch), number), np.arange(len(batch))])
            for number, batch in enumerate(batches)
        ]
        places = np.concatenate([np.empty((4, 0), np.int64), *parts], axis=1)
        # Four rows, sorted by the first two: each piece's event, offset, batch, and row in that batch.
        self._places = np.ascontiguousarray(places[:, np.lexsort(places[1::-1])])

    def pieces(self, index: int, length: int) -> list[memoryview] | None:
        found, position = [], 0
        start, stop = self._places[0].searchsorted([index, index + 1])
        for offset, number, row in self._places[1:, start:stop].T.tolist():
            if offset != position:
                return None
            _, bounds, data = self._batches[number]["data"].buffers()  # taking the row as a scalar would copy it
            first, last = struct.unpack_from("<2q", bounds, 8 * row)
            found.append(memoryview(data[first:last] if last > first else b"").cast("B"))
            position += last - first
        return found if position == length else None
