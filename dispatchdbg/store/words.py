"""The dictionaries of a trace. A word keeps its code, so rows can be written before the last word is known."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from dispatchdbg.store import schema

_STRUCTS = {"inputs": schema.TENSOR_LAYOUT, "outputs": schema.TENSOR_LAYOUT, "stack": schema.FRAME}
Members = Sequence[Sequence[Any]]  # of a list column, each with the values of its struct's fields


def array_of(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    try:
        return pa.array(values, kind)
    except UnicodeEncodeError:  # Arrow refuses the lone surrogates that an undecodable path leaves in a string
        return pa.array([text and text.encode(errors="backslashreplace").decode() for text in values], kind)


class Vocabulary:
    def __init__(self) -> None:
        self._codes: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
        self._dictionaries: dict[tuple[str, str], pa.Array] = {}

    def __len__(self) -> int:
        return sum(map(len, self._codes.values()))

    def encode(self, column: str, members: Members) -> pa.StructArray:
        """With a code in the place of each word."""
        fields, arrays = list(_STRUCTS[column]), []
        for field, values in zip(fields, zip(*members, strict=True) if members else [()] * len(fields), strict=True):
            if field.type == schema.WORD:
                codes = self._codes[column, field.name]
                for word in dict.fromkeys(values):
                    codes.setdefault(word, len(codes))
                arrays.append(pa.array(list(map(codes.__getitem__, values)), schema.WORD.index_type))
            else:
                arrays.append(pa.array(values, field.type))
        return pa.StructArray.from_arrays(arrays, [field.name for field in fields])

    def fields(self, column: str, encoded: pa.StructArray) -> list[pa.Array]:
        """With the dictionaries as they are now."""
        return [
            pa.DictionaryArray.from_arrays(array, self._dictionary(column, field.name), safe=False)
            if field.type == schema.WORD
            else array
            for field, array in zip(_STRUCTS[column], encoded.flatten(), strict=True)
        ]

    def _dictionary(self, column: str, name: str) -> pa.Array:
        codes, known = self._codes[column, name], self._dictionaries.get((column, name))
        if known is None or len(known) < len(codes):
            known = self._dictionaries[column, name] = array_of(list(codes), schema.WORD.value_type)
        return known

    def sample(self) -> pa.RecordBatch:
        """A batch with every word and no row."""
        columns = []
        for field in schema.EVENTS:
            if field.name in _STRUCTS:
                kind, parts = field.type.value_type, self.fields(field.name, self.encode(field.name, []))
                parts += [pa.nulls(0, more.type) for more in list(kind)[len(parts) :]]
                columns.append(pa.LargeListArray.from_arrays([0], pa.StructArray.from_arrays(parts, fields=list(kind))))
            else:
                columns.append(pa.nulls(0, field.type))
        return pa.record_batch(columns, schema=schema.EVENTS)
