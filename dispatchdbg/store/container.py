"""Arrow IPC files in which every message is covered by a checksum.

A reader walks the messages from the front, or through the extents that the header lists, and may conclude:

- the file ends in Arrow's magic and every checksum holds: it is whole;
- it does not end in the magic: it was cut short, and each whole message that checks out is good;
- anything else: it is corrupt, and nothing in it is used.
"""

import json
import mmap
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from dispatchdbg.model.errors import TraceError
from dispatchdbg.model.version import FORMAT_VERSION, VERSION
from dispatchdbg.store import limits, seals
from dispatchdbg.store.claims import claim_of
from dispatchdbg.store.limits import Malformed, TooLarge
from dispatchdbg.store.paths import shown
from dispatchdbg.store.seals import PLACEHOLDER, START, Sealed, Sealer

MAGIC = b"ARROW1"
_OPENING = MAGIC + b"\0\0\xff\xff\xff\xff"
_OWN_KEY = re.compile(rb"\0\0\0dispatchdbg\.(format|content|info|checksum)\0")  # as a flatbuffer holds a string
_LEVEL = 3  # 5% smaller than Arrow's default of 1, for a tenth more time
_WRITTEN_BYTES = limits.BATCH_BYTES // 8
_FORMAT_KEY, _CONTENT_KEY, _INFO_KEY = b"dispatchdbg.format", b"dispatchdbg.content", b"dispatchdbg.info"
_EXTENTS_KEY = b"dispatchdbg.extents"
Extents = list[tuple[int, int]]  # where the batches after the first start and stop, in their order


def header_metadata(content: str, info: dict[str, Any], extents: Extents | None = None) -> dict[bytes, Any]:
    metadata = {_FORMAT_KEY: str(FORMAT_VERSION), _CONTENT_KEY: content, _INFO_KEY: json.dumps(info), **PLACEHOLDER}
    return metadata if extents is None else {**metadata, _EXTENTS_KEY: json.dumps({"extents": extents})}


def write_options(codec: str | None) -> pa.ipc.IpcWriteOptions:
    return pa.ipc.IpcWriteOptions(compression=codec and pa.Codec(codec, _LEVEL), use_threads=False)


def write_file(
    path: Path,
    content: str,
    schema: pa.Schema,
    info: dict[str, Any],
    batches: Iterable[pa.RecordBatch],
    codec: str | None,
) -> None:
    """Write a whole file, and put it in place only when it is complete. All batches have the same dictionaries."""
    metadata, options = header_metadata(content, info), write_options(codec)
    with atomic_write(path) as file:
        sink = Sealer(file)
        with pa.ipc.new_file(sink, schema.with_metadata(metadata), options=options) as writer:
            for batch in (part for whole in batches for part in split(whole)):
                writer.write_batch(batch, custom_metadata=PLACEHOLDER)
                sink.seal()
        sink.seal()


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.unlink(missing_ok=True)  # it could be a link
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def is_replaceable(path: Path) -> bool:
    """Whether the path holds nothing, or a file of ours in any state and of any format version."""
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as file:
        if _OPENING.startswith(file.read(len(_OPENING) + 1)):
            return True
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if header := seals.read(pa.py_buffer(data), START):
        return bool(_OWN_KEY.search(header.message.to_pybytes())) and MAGIC in (data[:6], data[-6:])
    if data[-6:] == MAGIC:  # the header is damaged, and the footer repeats it
        return bool(_OWN_KEY.search(data[-limits.JSON_BYTES :]))
    return data[: len(_OPENING)] == _OPENING  # cut inside its header, so it holds no row of anyone's


def split(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Ops with thousands of tensors each must not make a batch that the reader would refuse."""
    if len(batch) > 1 and (len(batch) > limits.BATCH_ROWS or _is_heavy(batch)):
        yield from split(batch[: len(batch) // 2])
        yield from split(batch[len(batch) // 2 :])
    elif len(batch):
        yield batch


def _is_heavy(batch: pa.RecordBatch) -> bool:
    return bool(batch.get_total_buffer_size() > _WRITTEN_BYTES and batch.nbytes > _WRITTEN_BYTES)  # the first is quick


@contextmanager
def refusing(path: Path) -> Iterator[None]:
    """Turn what is wrong with part of a file into an error that names the file."""
    try:
        yield
    except TooLarge as problem:
        raise TraceError(f"{shown(path)} is too large to be a trace: it has {problem}") from None
    except Malformed as problem:
        raise TraceError(f"{shown(path)} is corrupt: {problem}") from None


def _parse_extents(text: str) -> Extents:
    """None may overlap another, or a small file could have its batches read over and over."""
    listed = limits.json_object(text, "its list of extents").get("extents")
    if not isinstance(listed, list) or not all(type(one) is list and [*map(type, one)] == [int, int] for one in listed):
        raise Malformed("its extents are not pairs of numbers")
    extents = [(start, stop) for start, stop in listed]
    edges = [0, *(edge for extent in sorted(extents) for edge in extent), 2**62]
    if edges != sorted(edges):
        raise Malformed("its extents overlap")
    return extents


def decode_columns(preamble: bytes, message: pa.Buffer | bytes, columns: Sequence[int]) -> pa.RecordBatch:
    """Only the stream reader can leave columns compressed. `preamble` has the schema and the dictionaries."""
    options = pa.ipc.IpcReadOptions(included_fields=list(columns), use_threads=False)
    return pa.ipc.open_stream(b"".join((preamble, message)), options=options).read_next_batch()


class CheckedFile:
    """A file opened for reading. Its header is verified at once, its batches when first asked for."""

    def __init__(self, path: Path, content: str, schema: pa.Schema) -> None:
        self.path = path
        self._buffer = self._map()
        size = self._buffer.size
        if size < START and MAGIC.startswith(self._buffer.to_pybytes()[:6]):
            raise self._error("is truncated: it ends inside its header")
        if self._buffer[: len(MAGIC)].to_pybytes() != MAGIC:
            raise self._error("is not a dispatchdbg trace: it is not an Arrow file")
        self.truncated = size < 2 * START or self._buffer[-len(MAGIC) :].to_pybytes() != MAGIC
        header = self._sealed_at(START)
        if header is None:
            raise self._error("is truncated: it ends inside its header")
        self._header = header
        self._extents: Extents | None = None
        with refusing(path):
            self.info = self._read_header(content, schema)
        self._schema = schema
        self._preamble = b""  # what a stream needs before a batch
        self._may_compress = content == "events"  # values are mapped, and all of them at once
        self._batches: list[pa.Buffer] | None = None

    def _error(self, problem: str) -> TraceError:
        return TraceError(f"{shown(self.path)} {problem}")

    def _map(self) -> pa.Buffer:
        try:
            mode = self.path.stat().st_mode
            if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):  # opening a pipe would wait for ever
                raise self._error("is not a regular file")
            with self.path.open("rb") as file:
                if not file.seek(0, os.SEEK_END):
                    raise self._error("is empty")
                self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                return pa.py_buffer(self._mapping)
        except FileNotFoundError:
            raise self._error("does not exist") from None
        except OSError as error:
            raise self._error(f"cannot be read: {error.strerror or error}") from None

    def _sealed_at(self, position: int) -> Sealed | None:
        """None where the file was cut short."""
        sealed = seals.read(self._buffer, position)
        if sealed is None and not self.truncated:
            raise self._error(f"is corrupt: the message at byte {position:,} cannot be read")
        return sealed

    def _verify(self, sealed: Sealed) -> None:
        if not sealed.holds():
            raise self._error(f"is corrupt: the checksum of the message at byte {sealed.position:,} does not match")

    def _read_header(self, content: str, schema: pa.Schema) -> dict[str, Any]:
        limits.at_most(limits.JSON_BYTES, self._header.end - START, "bytes in its header")
        try:
            found = pa.ipc.read_schema(self._header.message)
        except (pa.ArrowException, OSError, ValueError):
            raise self._error("is corrupt: its header cannot be read") from None
        metadata = found.metadata or {}
        if not any(key.startswith(b"dispatchdbg.") for key in metadata):
            raise self._error("is an Arrow file, but not a dispatchdbg trace")
        # The version comes before the checksum, which a later format may compute another way.
        version = metadata.get(_FORMAT_KEY, b"")
        if version.isdigit() and int(version[:9]) > FORMAT_VERSION:
            raise self._error(
                f"has format version {int(version[:9])}, and dispatchdbg {VERSION} reads up to {FORMAT_VERSION}: "
                "upgrade dispatchdbg"
            )
        self._verify(self._header)
        if metadata.get(_CONTENT_KEY) != content.encode():
            other = "values: give the trace that lies beside it" if content == "events" else "events, not values"
            raise self._error(f"holds a trace's {other}")
        if not found.equals(schema):
            raise self._error("is corrupt: its columns are not those of a trace")
        if _EXTENTS_KEY in metadata:
            self._extents = _parse_extents(metadata[_EXTENTS_KEY].decode(errors="replace"))
        return limits.json_object(metadata.get(_INFO_KEY, b"").decode(errors="replace"), "its description of the run")

    @property
    def batches(self) -> list[pa.Buffer]:
        if self._batches is None:
            with refusing(self.path):
                self._batches = list(self._walk())
        return self._batches

    def _messages(self) -> Iterator[Sealed]:
        """Up to the first that was cut off."""
        listed = self._extents is not None
        first = self._header.end
        for position, stop in [(first, first + 1 if listed else 2**63), *(self._extents or ())]:
            while position < stop and (listed or not seals.is_end(self._buffer, position)):
                if (sealed := self._sealed_at(position)) is None:
                    return
                if position > first and sealed.end > stop:
                    raise Malformed(f"the batch at byte {position:,} does not end where its header says")
                yield sealed
                position = sealed.end

    def _walk(self) -> Iterator[pa.Buffer]:
        total = words = 0
        for sealed in self._messages():
            position = sealed.position
            limits.at_most(limits.BATCH_BYTES, sealed.end - position, "bytes in one batch")
            self._verify(sealed)
            if position == self._header.end:
                words = sum(claim_of(part).size for part in sealed.dictionaries)
                limits.at_most(limits.DICTIONARY_BYTES, words, "bytes in its dictionaries")
                self._preamble = b"".join((self._schema.serialize(), *sealed.dictionaries))
            elif sealed.dictionaries:
                raise Malformed(f"a dictionary follows the first batch, at byte {position:,}")
            claim = claim_of(sealed.message)
            limits.at_most(limits.BATCH_ROWS, claim.rows, "rows in one batch")
            limits.at_most(limits.BATCH_BYTES, claim.size, "bytes in one batch")
            total += claim.size + words  # they are decoded anew with each batch
            limits.at_most(limits.BATCH_BYTES + limits.EXPANSION * self._buffer.size, total, "bytes once decompressed")
            if claim.rows < 1 or (claim.compressed and not self._may_compress):
                raise Malformed(f"the batch at byte {position:,} is empty, or compressed where none is")
            self._release(position, sealed.end - position)
            yield sealed.message

    def _release(self, position: int, size: int) -> None:
        """Pages that were read only for a checksum would otherwise count as this process's memory."""
        if size > 1 << 20:
            self._mapping.madvise(mmap.MADV_DONTNEED, position - position % mmap.PAGESIZE, size)

    def decode(
        self, message: pa.Buffer, columns: Sequence[int] | None = None, *, validated: bool = False
    ) -> pa.RecordBatch:
        try:
            if columns is None:
                batch = pa.ipc.read_record_batch(message, self._schema)
            else:
                batch = decode_columns(self._preamble, message, columns)
            batch.validate(full=not validated)
        except (pa.ArrowException, OSError, StopIteration) as error:
            raise self._error(f"is corrupt: a batch of rows cannot be decoded ({type(error).__name__})") from None
        return batch
