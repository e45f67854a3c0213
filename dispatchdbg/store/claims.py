"""What an Arrow message says that it holds, read without decoding it.

Arrow allocates whatever a message claims, and pyarrow cannot be asked first. So this reads the few fields that are
needed from the message's flatbuffer (Message.fbs in Arrow's format).
"""

import struct
from typing import NamedTuple

import pyarrow as pa

from dispatchdbg.store.limits import Malformed

PREFIX = struct.Struct("<Ii")  # a continuation marker, then the length of the metadata
_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3
_HEADER_TYPE, _HEADER = 1, 2  # fields of Message
_DATA = 1  # a field of DictionaryBatch
_LENGTH, _NODES, _BUFFERS, _COMPRESSION = range(4)  # fields of RecordBatch
_MOST_BUFFERS = 1000


class Claim(NamedTuple):
    rows: int
    size: int  # of its buffers, once decompressed
    compressed: bool


def claim_of(message: pa.Buffer) -> Claim:
    view = memoryview(message).cast("B")
    length = PREFIX.unpack_from(view)[1]
    metadata, body = view[PREFIX.size :][:length], view[PREFIX.size + length :]
    root = FlatTable(metadata, 0)
    kind = root.number(_HEADER_TYPE, "<B")
    if kind not in (_DICTIONARY_BATCH, _RECORD_BATCH):
        raise Malformed("a message is not a batch of rows")
    batch = FlatTable(metadata, root.field(_HEADER))
    if kind == _DICTIONARY_BATCH:
        batch = FlatTable(metadata, batch.field(_DATA))
    compressed, size = bool(batch.field(_COMPRESSION)), 0
    for offset, stored in batch.pairs(_BUFFERS):
        if not 0 <= offset <= offset + stored <= len(body):
            raise Malformed("a buffer lies outside its message")
        # A compressed buffer begins with its full length, or with -1 if it was left as it is.
        size += max(_read(body, offset, "<q"), stored) if compressed and stored else stored
    if any(not 0 <= nulls <= elements <= 8 * size for elements, nulls in batch.pairs(_NODES)):
        raise Malformed("a batch claims more elements than it has bytes for")
    return Claim(batch.number(_LENGTH, "<q"), size, compressed)


def _read(data: memoryview, position: int, code: str) -> int:
    if not 0 <= position <= len(data) - struct.calcsize(code):
        raise Malformed("a message points outside itself")
    return int(struct.unpack_from(code, data, position)[0])


class FlatTable:
    """A table in a flatbuffer."""

    def __init__(self, data: memoryview, pointer: int) -> None:
        self._data, self._start = data, pointer + _read(data, pointer, "<I")
        self._fields = self._start - _read(data, self._start, "<i")

    def field(self, number: int) -> int:
        """Its position, or 0 if it is absent."""
        slot = 4 + 2 * number
        offset = _read(self._data, self._fields + slot, "<H") if slot < _read(self._data, self._fields, "<H") else 0
        return self._start + offset if offset else 0

    def number(self, number: int, code: str) -> int:
        position = self.field(number)
        return _read(self._data, position, code) if position else 0

    def pairs(self, number: int) -> list[tuple[int, int]]:
        if not (pointer := self.field(number)):
            return []
        start = pointer + _read(self._data, pointer, "<I")
        count = _read(self._data, start, "<I")
        if count > _MOST_BUFFERS or start + 4 + 16 * count > len(self._data):
            raise Malformed("a message lists more buffers than a trace has")
        return list(struct.iter_unpack("<qq", self._data[start + 4 :][: 16 * count]))
