"""What a file may ask of its reader. Each limit is far above real use; docs/trust.md lists them."""

import json
from typing import Any

EVENTS = 1 << 32
BATCH_ROWS = 1 << 20
BATCH_BYTES = 256 << 20  # once decompressed
DICTIONARY_BYTES = 32 << 20
EXPANSION = 1000  # a file decompresses to at most BATCH_BYTES plus this many times its size
DIMENSIONS = 1024
FRAMES = 1024
DEVICES = 256
STORAGE_BYTES = 1 << 48
JSON_BYTES = 32 << 20
JSON_ITEMS = 2_000_000
JSON_DEPTH = 32
JOURNAL_FILE_BYTES = 256 << 20  # for those that are read whole


class Malformed(Exception):
    """Part of a file cannot be used. Whoever knows the path makes a TraceError of it. It never quotes the file."""


class TooLarge(Malformed):
    def __init__(self, what: str, found: int, limit: int) -> None:
        super().__init__(f"{found:,} {what}, and the limit is {limit:,}")


def at_most(limit: int, found: int, what: str) -> None:
    if found > limit:
        raise TooLarge(what, found, limit)


def json_object(text: str, what: str) -> dict[str, Any]:
    at_most(JSON_BYTES, len(text), f"bytes in {what}")
    # Counted before parsing, since three bytes of JSON can take eighty as an object.
    brackets = text.count("[") + text.count("{")
    at_most(JSON_ITEMS, brackets + text.count(","), f"items in {what}")
    too_deep = Malformed(f"{what} is nested more than {JSON_DEPTH} deep")
    try:
        parsed = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError:
        raise Malformed(f"{what} is not JSON") from None
    if not isinstance(parsed, dict):
        raise Malformed(f"{what} is not a JSON object")
    if brackets > JSON_DEPTH and _is_too_deep(parsed):
        raise too_deep
    return parsed


def _is_too_deep(parsed: dict[str, Any]) -> bool:
    level: list[Any] = [parsed]
    for _ in range(JSON_DEPTH):
        items = (item for one in level for item in (one.values() if isinstance(one, dict) else one))
        level = [item for item in items if isinstance(item, dict | list)]
    return bool(level)
