"""An Arrow file whose batches are written, replaced and removed in any order, and whose header comes last.

Other Arrow readers find each batch through the footer. Ours needs no footer, so the header lists the extents that
hold batches, unless they simply follow it.
"""

import contextlib
import ctypes
import os
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dispatchdbg.model import intervals
from dispatchdbg.store import container, seals
from dispatchdbg.store.claims import PREFIX, FlatTable

_LIBC, _SYNC_FILE_RANGE_WRITE = ctypes.CDLL(None), 2
_HEAD_ROOM = 256 << 10  # a longer header moves the batches that are in its way
_SMALL = 8 << 20  # such a file is put in order, with no gaps
_RECORD_BATCHES = 3  # a field of Footer, in File.fbs of Arrow's format
_FOOTER_BLOCK = struct.Struct("<qi4xq")  # position, length of the metadata, length of the body
_TRAILER = struct.Struct("<i6s")  # the footer's length, and the magic


@dataclass(eq=False)
class Block:
    """Where one batch lies."""

    position: int
    size: int
    metadata_size: int
    checksum: bytes

    @property
    def end(self) -> int:
        return self.position + self.size


class BlockFile:
    """Owns an empty file that someone else has made, and knows which parts of it are free."""

    def __init__(self, path: Path, content: str, codec: str | None) -> None:
        self.path, self._content, self._options = path, content, container.write_options(codec)
        self._file = path.open("r+b", buffering=0)
        self._free: list[tuple[int, int]] = []
        self._end = _HEAD_ROOM
        self._scratch = np.empty(0, np.uint8)  # new pages for each batch would cost more than the copy

    def add(self, batch: pa.RecordBatch) -> Block:
        if len(self._scratch) < (needed := 2 * batch.get_total_buffer_size() + (1 << 20)):
            self._scratch = np.empty(2 * needed, np.uint8)
        sink = pa.FixedSizeBufferWriter(scratch := pa.py_buffer(self._scratch))
        writer = pa.ipc.new_stream(sink, batch.schema, options=self._options)
        writer.write_batch(batch, custom_metadata=seals.PLACEHOLDER)
        written = seals.read_all(scratch[: sink.tell()])[-1]
        message = self._scratch.data[written.end - written.message.size : written.end]
        checksum = seals.Sealed(0, [], written.message).seal(message)
        block = Block(
            self._allocate(len(message)), len(message), PREFIX.size + PREFIX.unpack_from(message)[1], checksum
        )
        self._write(message, block.position)
        return block

    def _allocate(self, size: int) -> int:
        for number, (start, stop) in enumerate(self._free):
            if stop - start >= size:
                self._free[number : number + 1] = [(start + size, stop)] * (stop - start > size)
                return start
        self._end += size
        return self._end - size

    def _write(self, data: bytes | bytearray | memoryview, position: int) -> None:
        rest = memoryview(data)
        while rest:
            count = os.pwrite(self._file.fileno(), rest, position)
            rest, position = rest[count:], position + count

    def remove(self, blocks: Iterable[Block]) -> None:
        """Later batches take their room, so the file is about as large as the most that it ever held at once."""
        self._free = intervals.joined(sorted([*self._free, *((block.position, block.end) for block in blocks)]))
        if self._free and self._free[-1][1] == self._end:
            self._end = self._free.pop()[0]
            self._file.truncate(self._end)

    def send_to_disk(self, block: Block) -> None:
        """Without waiting. When a file replaces another, ext4 first does this for all of it that is only in memory."""
        span = map(ctypes.c_int64, (block.position, block.size))
        _LIBC.sync_file_range(self._file.fileno(), *span, _SYNC_FILE_RANGE_WRITE)

    def read(self, block: Block) -> bytes:
        return os.pread(self._file.fileno(), block.size, block.position)

    def complete(self, sample: pa.RecordBatch, info: dict[str, Any], blocks: Sequence[Block]) -> None:
        """Make it a whole file of these batches. `sample` has the dictionaries, and no rows."""
        is_small = sum(block.size for block in blocks) <= _SMALL
        front, rest = (blocks, []) if is_small else (blocks[:1], blocks[1:])
        messages = [self.read(block) for block in front]
        while True:
            extents = None if is_small else intervals.joined((block.position, block.end) for block in rest)
            head, footer = self._frame(sample, container.header_metadata(self._content, info, extents), bool(blocks))
            end = len(head) + sum(map(len, messages))
            if not (in_the_way := [block for block in rest if block.position < end]):
                break
            self._free, self._end = [], max(self._end, end)
            for block in in_the_way:
                data, block.position = self.read(block), self._allocate(block.size)
                self._write(data, block.position)
        for block, message in zip(front, messages, strict=True):
            block.position = len(head)
            head += message
        for sealed in seals.read_all(pa.py_buffer(head), seals.START, most=2):  # the first batch vouches for the words
            sealed.seal(head)
        self._write(head, 0)
        end = max([end, *(block.end for block in rest)])
        self._write(tail := seals.END_OF_STREAM + _with_blocks(footer, blocks), end)
        self._file.truncate(end + len(tail))

    def _frame(self, sample: pa.RecordBatch, metadata: dict[bytes, Any], has_rows: bool) -> tuple[bytearray, bytes]:
        """What precedes the batches, and a footer that lists none of them."""
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, sample.schema.with_metadata(metadata), options=self._options) as writer:
            if has_rows:
                writer.write_batch(sample)
        whole = sink.getvalue()
        last = seals.read_all(whole, seals.START)[-1]
        data = whole.to_pybytes()
        footer = data[last.end + len(seals.END_OF_STREAM) : -_TRAILER.size]
        return bytearray(data[: last.end - last.message.size * has_rows]), footer

    def empty(self) -> None:
        """Unless it has been renamed."""
        with contextlib.suppress(OSError):
            if os.path.samestat(self.path.stat(), os.fstat(self._file.fileno())):
                self._file.truncate(0)

    def close(self) -> None:
        self._file.close()


def _with_blocks(footer: bytes, blocks: Sequence[Block]) -> bytes:
    """A flatbuffer points forward, so a new list can follow it. The list's items are aligned to 8 bytes."""
    data = bytearray(footer + bytes((4 - len(footer)) % 8))
    pointer = FlatTable(memoryview(footer), 0).field(_RECORD_BATCHES)
    struct.pack_into("<I", data, pointer, len(data) - pointer)
    data += struct.pack("<I", len(blocks))
    data += b"".join(
        _FOOTER_BLOCK.pack(one.position, one.metadata_size, one.size - one.metadata_size) for one in blocks
    )
    return bytes(data + _TRAILER.pack(len(data), container.MAGIC))
