"""A segment's tables, in Arrow. Each entry is converted once, as it arrives."""

from typing import Any

import numpy as np
import pyarrow as pa

from dispatchdbg.store import schema
from dispatchdbg.store.arrays import Chunks, Ints, Numbers
from dispatchdbg.store.journal import Table
from dispatchdbg.store.words import Vocabulary, array_of

_COLUMNS = {
    Table.PLAN: ("kind", "op", "role", "device", "thread", "non_blocking", "direction", "pinned", "args"),
    Table.OUTPUTS: ("status", "pinned"),
    Table.SITE: ("file", "line", "module"),
    Table.FLAGS: ("flags",),
}
_LISTS = {Table.PLAN: "inputs", Table.OUTPUTS: "outputs", Table.SITE: "stack"}


def column_of(name: str, values: list[Any]) -> pa.Array:
    return array_of(values, schema.EVENTS.field(name).type)


def _as_columns(table: Table, entry: Any) -> dict[str, Any]:
    if table == Table.SITE and entry["stack"]:
        return {**entry, "file": entry["stack"][0][0], "line": entry["stack"][0][1]}
    return {"flags": entry} if table == Table.FLAGS else entry


class Entries:
    """One table: the columns that each entry fixes, and its members, which are tensor layouts or frames."""

    def __init__(self, table: Table, vocabulary: Vocabulary) -> None:
        self._table, self._vocabulary, self._list = table, vocabulary, _LISTS.get(table)
        self._columns, self._members = Chunks(), Chunks()
        self._bounds = Numbers()  # of each entry's members
        self._bounds.extend(np.zeros(1, np.int64))
        self._is_new = True

    def extend(self, entries: list[Any]) -> None:
        if not (entries or self._is_new):
            return
        self._is_new = False  # even an empty table has its types now
        rows, names = [_as_columns(self._table, entry) for entry in entries], _COLUMNS[self._table]
        columns = [column_of(name, [row.get(name) for row in rows]) for name in names]
        self._columns.extend(pa.StructArray.from_arrays(columns, names))
        if self._list:
            lists = [row[self._list] for row in rows]
            self._members.extend(self._vocabulary.encode(self._list, [member for some in lists for member in some]))
            self._bounds.extend(self._bounds.all[-1] + np.cumsum(list(map(len, lists)), dtype=np.int64))

    def columns(self, entries: Ints) -> dict[str, pa.Array]:
        """Entry -1 gives nulls."""
        return dict(zip(_COLUMNS[self._table], self._columns.take(entries).flatten(), strict=True))

    def counts(self, entries: Ints) -> Ints:
        return np.where(entries >= 0, self._bounds.all[entries + 1] - self._bounds.all[entries], 0)

    def members(self, entries: Ints, counts: Ints) -> tuple[Ints, Ints, list[pa.Array]]:
        """Each row's offset among all members, each member's position in its row, and the members' fields."""
        assert self._list
        offsets = np.concatenate([[0], np.cumsum(counts)])
        positions = np.arange(offsets[-1]) - np.repeat(offsets[:-1], counts)
        taken = self._members.take(np.repeat(self._bounds.all[entries], counts) + positions)
        return offsets, positions, self._vocabulary.fields(self._list, taken)
