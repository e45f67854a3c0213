"""The journal's entries as JSON with holes, which C++ fills with the sizes and numbers of each call."""

import itertools
import json
import math
import re
from collections.abc import Collection
from typing import Any

from dispatchdbg.ops.arguments import encode
from dispatchdbg.record.core import TensorMetadata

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
    positions = itertools.count()

    def template(value: Any, has_holes: bool) -> Any:
        if isinstance(value, list | tuple):
            return [template(item, has_holes) for item in value]
        if has_holes and (type(value) is int or (type(value) is float and math.isfinite(value))):
            return _HOLES[type(value)]
        return encode(value, lambda _: next(positions))

    parts = _HOLE.split(json.dumps({name: template(value, name in with_holes) for name, value in values.items()}))
    texts = (json.dumps(text)[1:-1] for text in parts[::2])
    holes = (INTEGER if kind == "integer" else FLOAT for kind in parts[1::2])
    return '"' + "".join(itertools.chain(*itertools.zip_longest(texts, holes, fillvalue=""))) + '"'


def entry(columns: dict[str, Any], **texts: str) -> str:
    """An object that has these columns, and then these texts as they are. It lacks its closing brace."""
    return json.dumps(columns)[:-1] + "".join(f', "{name}": {text}' for name, text in texts.items())
