"""The checksums inside an Arrow IPC file.

A checksum sits in a message's custom metadata, so other Arrow readers open the file as it is. It is computed with its
own digits set to zero. Arrow gives a dictionary no metadata, so the batch that follows one vouches for it.
"""

import io
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import xxhash

from dispatchdbg.store.claims import PREFIX

START = 8  # the magic, padded
END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_CONTINUATION = b"\xff" * 4
_MOST_DICTIONARIES = 64

_MARKER = b"\x01xxh3:"  # JSON escapes the control character, so no other metadata can hold this
_BLANK = b"0" * 16
PLACEHOLDER = {b"dispatchdbg.checksum": _MARKER + _BLANK}


class Sealed(NamedTuple):
    """What one checksum covers."""

    position: int
    dictionaries: list[pa.Buffer]
    message: pa.Buffer

    @property
    def end(self) -> int:
        return self.position + sum(part.size for part in (*self.dictionaries, self.message))

    def checksum(self) -> tuple[int, bytes]:
        """Where in the message it stands, and what it should be. ValueError if there is none."""
        view = memoryview(self.message).cast("B")
        _, length = PREFIX.unpack_from(view)
        digits = bytes(view[: PREFIX.size + length]).index(_MARKER) + len(_MARKER)
        hasher = xxhash.xxh3_64()
        for part in (*self.dictionaries, view[:digits], _BLANK, view[digits + len(_BLANK) :]):
            hasher.update(part)
        return digits, hasher.hexdigest().encode()

    def holds(self) -> bool:
        try:
            digits, expected = self.checksum()
        except ValueError:
            return False
        return bool(self.message[digits : digits + len(expected)].to_pybytes() == expected)

    def seal(self, data: bytearray | memoryview) -> bytes:
        """Write the checksum into the bytes that this was read from."""
        digits, checksum = self.checksum()
        start = self.end - self.message.size + digits
        data[start : start + len(checksum)] = checksum
        return checksum


def is_end(buffer: pa.Buffer, position: int) -> bool:
    return bool(buffer[position : position + len(END_OF_STREAM)].to_pybytes() == END_OF_STREAM)


def read(buffer: pa.Buffer, position: int) -> Sealed | None:
    """None if no whole message stands there."""
    parts: list[pa.Buffer] = []
    at = position
    # Arrow also takes an older framing, in which the fields that are checked here lie elsewhere.
    while buffer[at : at + 4].to_pybytes() == _CONTINUATION and len(parts) <= _MOST_DICTIONARIES:
        reader = pa.BufferReader(buffer.slice(at))
        try:
            kind = pa.ipc.read_message(reader).type
        except (pa.ArrowException, OSError, EOFError):
            return None
        message = buffer.slice(at, reader.tell())
        if kind != "dictionary":
            return Sealed(position, parts, message)
        parts.append(message)
        at += message.size
    return None


def read_all(buffer: pa.Buffer, position: int = 0, most: int | None = None) -> list[Sealed]:
    found: list[Sealed] = []
    while len(found) != most and (sealed := read(buffer, position)):
        found.append(sealed)
        position = sealed.end
    return found


class Sealer(io.RawIOBase):
    """Holds what Arrow writes until its messages are complete, then fills in their checksums."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._held = bytearray()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._held += data
        return len(data)

    def seal(self) -> None:
        held, self._held = self._held, bytearray()
        for sealed in read_all(pa.py_buffer(held), 0 if self._file.tell() else START):
            sealed.seal(held)
        self._file.write(held)
