"""Reading a draft as a trace, so that the analyses can begin while the program runs."""

import copy
from collections.abc import Collection
from functools import lru_cache
from typing import Any

import pyarrow as pa

from dispatchdbg.model.run import RunInfo
from dispatchdbg.store import container, schema, seals
from dispatchdbg.store.draft import Draft
from dispatchdbg.store.names import Names
from dispatchdbg.store.paths import TracePaths
from dispatchdbg.store.reader import Bookmark, Trace
from dispatchdbg.store.row_draft import Part
from dispatchdbg.store.values import ValueSource


class DraftTrace(Trace):
    """The rows that a draft held at the last `refresh`. It drops each bookmark whose reader has been misled."""

    def __init__(self, draft: Draft, paths: TracePaths) -> None:
        self.path, self.files, self.truncated = paths.trace, paths, False
        self.bookmarks = {}
        self.next_bookmarks: dict[type, Bookmark] = {}  # those of readers that began later, and will take over
        self._draft = draft
        self._parts: list[Part] = []
        self._late_values = 0
        self._words, self._preamble = -1, b""

    def refresh(self, info: RunInfo) -> None:
        rows, late_values = self._draft.rows, self._draft.values.late if self._draft.values else 0
        changed, dropped = min(rows.changed, default=None), max(rows.dropped, default=-1)
        for bookmarks in (self.bookmarks, self.next_bookmarks):
            for kind, bookmark in list(bookmarks.items()):
                is_misled = late_values != self._late_values or (changed is not None and changed <= bookmark.key)
                if is_misled or dropped > bookmark.key:
                    del bookmarks[kind]
        rows.changed, rows.dropped, self._late_values = [], [], late_values
        self.info, self._parts = copy.copy(info), rows.parts
        rows.describe(self.info)
        self.keys = [part.key for part in self._parts]
        self._bounds = [(part.first, part.rows) for part in self._parts]
        self.names = Names(self, [part.first for part in self._parts])
        self._batch = lru_cache(maxsize=2)(self._decode_whole)

    def last_index(self, number: int) -> int:
        return self._parts[number].last

    def memo(self, number: int) -> dict[object, Any]:
        return self._parts[number].memo

    def decode(self, number: int, columns: Collection[str]) -> pa.RecordBatch:
        part, positions = self._parts[number], sorted(map(schema.EVENTS.get_field_index, columns))
        if part.batch is not None:
            return part.batch.select(positions)
        if len(vocabulary := self._draft.logs.vocabulary) != self._words:
            sink = pa.BufferOutputStream()
            pa.ipc.new_stream(sink, schema.EVENTS).write_batch(vocabulary.sample())
            header, first = seals.read_all(sink.getvalue())
            self._words, self._preamble = len(vocabulary), b"".join((header.message, *first.dictionaries))
        return container.decode_columns(self._preamble, self._draft.rows.file.read(part.block), positions)

    def value_source(self) -> ValueSource | None:
        return self._draft.values
