"""The journal's entries as JSON with holes, which C++ fills with the sizes and numbers of each call."""

import itertools
import json
import math
import re
from collections.abc import Collection
from typing import Any

from dispatchdbg.record.core import TensorMetadata
from dispatchdbg.record.core.plans import json_with_holes

INTEGER, FLOAT = "\x01", "\x02"  # JSON has neither unescaped
# These stand for holes until the text is made. Their JSON cannot occur inside a string, which escapes quotes.
_HOLES = {int: {"hole": "integer"}, float: {"hole": "float"}}
_HOLE = re.compile(r'\{"hole": "(integer|float)"\}')


def tensors(described: list[TensorMetadata]) -> str:
    """With holes for each one's sizes, strides and offset."""
    hole = _HOLES[int]
    rows = [[*item[:5], [hole] * len(item.shape), [hole] * len(item.shape), hole, item.traits] for item in described]
    return _HOLE.sub(INTEGER, json.dumps(rows))


def arguments(values: dict[str, Any], with_holes: Collection[str]) -> str:
    """The `args` column, which is JSON inside a JSON string."""

    def hole_for(name: str, value: Any) -> object:
        is_number = type(value) is int or (type(value) is float and math.isfinite(value))
        return _HOLES[type(value)] if is_number and name in with_holes else None

    parts = _HOLE.split(json_with_holes(values, hole_for))
    texts = (json.dumps(text)[1:-1] for text in parts[::2])
    holes = (INTEGER if kind == "integer" else FLOAT for kind in parts[1::2])
    return '"' + "".join(itertools.chain(*itertools.zip_longest(texts, holes, fillvalue=""))) + '"'


def entry(columns: dict[str, Any], **texts: str) -> str:
    """An object that has these columns, and then these texts as they are. It lacks its closing brace."""
    return json.dumps(columns)[:-1] + "".join(f', "{name}": {text}' for name, text in texts.items())
