"""What every row of a trace must satisfy, beyond its Arrow types.

A checksum shows only that a file is as its writer left it. These checks let the rest of the package take a row at its
word. They run on a column when it is first decoded; only what ties columns together waits until a row is an Event.
"""

import re
from collections.abc import Callable
from enum import StrEnum
from functools import lru_cache, partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dispatchdbg.model.events import (
    OTHER_STREAMS,
    WAITS_FOR,
    Access,
    Event,
    Kind,
    Phase,
    Progress,
    Role,
    Source,
    Status,
)
from dispatchdbg.model.names import NAMES
from dispatchdbg.store import limits, schema
from dispatchdbg.store.limits import Malformed

_REQUIRED = frozenset({"index", "kind", "step", "segment", "inputs", "outputs", "status"})
_LARGEST = 1 << 56  # leaves room for sums in 64 bits
_CACHED_TEXT = 2000
_OF_NO_STORAGE = (Source.GENERATOR, Source.GRAPH)


def check_column(name: str, column: pa.Array) -> None:
    if name in _REQUIRED:
        _present(name, column)
    if check := _CHECKS.get(name):
        check(name, column)


def _present(name: str, column: pa.Array) -> None:
    if column.null_count:
        raise Malformed(f"a row has no {name}")


def _within(name: str, column: pa.Array, most: int = _LARGEST) -> None:
    extremes = pc.min_max(column).as_py()
    if (extremes["min"] or 0) < 0:
        raise Malformed(f"a row has a negative {name}")
    limits.at_most(most, extremes["max"] or 0, f"as a row's {name}")


def _one_of(choices: type[StrEnum], name: str, column: pa.Array) -> None:
    if not {*pc.unique(column).to_pylist()} <= {None, *choices}:
        raise Malformed(f"a row has an unknown {name}")


def _index(name: str, column: pa.Array) -> None:
    _within(name, column)
    if pc.any(pc.less_equal(column[1:], column[:-1])).as_py():
        raise Malformed("its rows are out of order")


def _fields(name: str, items: pa.StructArray) -> dict[str, pa.Array]:
    _present(name, items)
    fields = dict(zip((field.name for field in items.type), items.flatten(), strict=True))
    for part, values in fields.items():
        if part != "digest":
            _present(f"{part} in its {name}", values)
        if values.type == schema.WORD:
            _words(f"{part} in its {name}", values)
    return fields


def _words(name: str, column: pa.DictionaryArray) -> None:
    _present(name, column.dictionary)
    # In Python, each use of a word is a copy of it.
    if len(column) * column.dictionary.nbytes > limits.BATCH_BYTES:
        spelled = pc.sum(pc.binary_length(column.dictionary).take(column.indices)).as_py()
        limits.at_most(limits.BATCH_BYTES, spelled, "bytes of text in one batch")


def _stack(name: str, column: pa.Array) -> None:
    limits.at_most(limits.FRAMES, pc.max(pc.list_value_length(column)).as_py() or 0, "frames in a stack")
    _fields(name, column.flatten())


def _itemsize(dtype: str) -> int:
    """Every dtype but bool has its bits in its name, and those under eight take a byte."""
    bits = re.search(r"[0-9]{1,3}", dtype)
    return max(int(bits[0]) // 8, 1) if bits else 1


def _tensors(name: str, column: pa.Array) -> None:
    fields = _fields(name, column.flatten())
    if not len(fields["name"]):
        return
    if not pc.min(pc.binary_length(fields["name"].dictionary)).as_py():
        raise Malformed("a tensor has no name")
    _one_of(Access, "access", fields["access"].dictionary)
    dtypes = fields["dtype"]
    sizes = pa.array([_itemsize(dtype) for dtype in dtypes.dictionary.to_pylist()], pa.int8())
    if not sizes.take(dtypes.indices).equals(fields["itemsize"]):
        raise Malformed("a tensor's itemsize is not that of its dtype")
    dimensions = pc.list_value_length(fields["shape"])
    limits.at_most(limits.DIMENSIONS, pc.max(dimensions).as_py(), "dimensions in a tensor")
    if not dimensions.equals(pc.list_value_length(fields["stride"])):
        raise Malformed("a tensor's shape and strides differ in length")
    for part in ("shape", "stride"):
        _present(f"{part} in its {name}", numbers := fields[part].flatten())
        _within(part, numbers, 2**63)
    _within("offset", fields["offset"], 2**63)
    _within("storage", fields["storage"])
    _within("storage size", fields["nbytes"], limits.STORAGE_BYTES)
    if "digest" in fields:
        digests = _fields("digests", fields["digest"].drop_null())
        _within("count of NaN", digests["nan"])
        _within("count of Inf", digests["inf"])
        if any(pc.any(pc.is_nan(digests[end])).as_py() for end in ("min", "max")):
            raise Malformed("a digest's range is NaN")


def _json(name: str, column: pa.Array) -> None:
    limits.at_most(limits.JSON_BYTES, pc.max(pc.binary_length(column)).as_py() or 0, f"bytes in a row's {name}")
    for text in pc.unique(column).drop_null().to_pylist():
        _inspect(name, text)


def _inspect(name: str, text: str) -> int:
    return (_parse_cached if len(text) < _CACHED_TEXT else _parse)(name, text)


def _parse(name: str, text: str) -> int:
    """Check one cell of JSON, and say how many inputs it needs its row to have."""
    parsed = limits.json_object(text, f"a row's {name}")
    if name == "detail":
        _detail(parsed)
    return _inputs_needed(list(parsed.values())) if name == "args" else 0


_parse_cached = lru_cache(8192)(_parse)


def _detail(parsed: dict[str, Any]) -> None:
    if not isinstance(parsed.get("error", ""), str):
        raise Malformed("a row's error is not text")
    names = parsed.get(NAMES, [])
    are_numbers = isinstance(names, list) and len(names) % 4 == 0 and set(map(type, names)) <= {int}
    if not (are_numbers and min(names, default=0) >= 0 and max(names, default=0) <= _LARGEST):
        raise Malformed("a row's names are not numbers in fours")
    streams, awaited = parsed.get(OTHER_STREAMS, {}), parsed.get(WAITS_FOR, [])
    if not (isinstance(streams, dict) and all(type(stream) is int for stream in streams.values())):
        raise Malformed("a row's other streams are not numbers")
    limits.at_most(limits.DEVICES, len(streams), "devices in one row")
    if not (isinstance(awaited, list) and all(isinstance(name, str) for name in awaited)):
        raise Malformed("a row waits for something other than devices")
    if len(awaited) > len(streams) + 1:
        raise Malformed("a row waits for more devices than it runs on")


def _inputs_needed(value: Any) -> int:
    if isinstance(value, list):
        return max(map(_inputs_needed, value), default=0)
    if not isinstance(value, dict) or "tensor" not in value:
        return 0
    parts = value.get("parts", [])
    positions = [value["tensor"], *(parts if isinstance(parts, list) else [None])]
    if not all(type(position) is int and position >= 0 for position in positions):
        raise Malformed("an argument names a tensor by something other than its position")
    return int(max(positions)) + 1


_CHECKS: dict[str, Callable[[str, pa.Array], None]] = {
    "index": _index,
    "stack": _stack,
    "role": partial(_one_of, Role),
    "phase": partial(_one_of, Phase),
    "status": partial(_one_of, Status),
    "progress": partial(_one_of, Progress),
    **dict.fromkeys(("forward", "step", "segment"), _within),
    **dict.fromkeys(("inputs", "outputs"), _tensors),
    **dict.fromkeys(("args", "flags", "detail"), _json),
}


def check_event(event: Event) -> None:
    if event.forward is not None and event.forward >= event.index:
        raise Malformed(f"op {event.index} is the backward of an op that follows it")
    if event.kind == Kind.OP:
        if not (event.op and event.role and event.device):
            raise Malformed(f"op {event.index} lacks its name, role or device")
        if event.args and _inspect("args", event.args) > len(event.inputs):
            raise Malformed(f"an argument of op {event.index} is not among its inputs")
    elif event.kind == Kind.VALUE and event.status == Status.RETURNED:
        match event.details:
            case {"source": str(source), "start": int(start), "stop": int(stop)} if 0 <= start <= stop:
                if source not in _OF_NO_STORAGE and not (event.inputs and stop <= event.inputs[0].nbytes):
                    raise Malformed(f"the value of event {event.index} lies outside its storage")
            case _:
                raise Malformed(f"event {event.index} does not say which bytes it stored")
