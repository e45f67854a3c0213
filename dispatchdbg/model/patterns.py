"""How options name ops, modules, lines, steps and sizes. A parser raises ValueError with the form that it expects."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import PurePosixPath
from typing import NamedTuple

from dispatchdbg.model.coverage import Unchecked
from dispatchdbg.model.events import COMPILED_REGION
from dispatchdbg.model.findings import Finding

_FOREVER = 2**62
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def _has_run(parts: list[str], patterns: list[str]) -> bool:
    """Whether consecutive parts match."""
    return any(
        all(part == one or fnmatchcase(part, one) for part, one in zip(parts[start:], patterns, strict=False))
        for start in range(len(parts) - len(patterns) + 1)
    )


@lru_cache(4096)
def names_op(pattern: str, op: str | None) -> bool:
    """`mm`, `aten::mm`, `aten.mm.default` and `*conv*` are all ways to name an op."""
    return op is not None and _has_run(op.split("."), pattern.replace("::", ".").split("."))


@lru_cache(4096)
def names_module(pattern: str, module: str | None) -> bool:
    """`layers.1` finds `model.layers.1.mlp`, and not `layers.10`."""
    return module is not None and _has_run(module.split("."), pattern.split("."))


def names_file(pattern: str, file: str | None) -> bool:
    """By the end of its path."""
    wanted, parts = (list(PurePosixPath(path.replace("\\", "/")).parts) or [""] for path in (pattern, file or ""))
    return file is not None and _has_run(parts[-len(wanted) :], wanted)


def line_named(pattern: str) -> tuple[str, int] | None:
    """The file and line, if the pattern is FILE:LINE."""
    file, _, line = pattern.rpartition(":")
    return (file, int(line)) if file and line.isdecimal() else None


def names_call(pattern: str, op: str | None, places: list[tuple[str | None, int | None]]) -> bool:
    if wanted := line_named(pattern):
        return any(line == wanted[1] and names_file(wanted[0], file) for file, line in places)
    return names_op(pattern, op)


def names_finding(pattern: str, finding: Finding) -> bool:
    """By its kind, its op, or FILE:LINE."""
    places = [(finding.file, finding.line), *((at.file, at.line) for at in finding.related if at.role == "caller")]
    return pattern == finding.kind or names_call(pattern, finding.op, places)


def names_unchecked(pattern: str, unchecked: Unchecked) -> bool:
    """By its op, or FILE:LINE."""
    places = [(unchecked.file, unchecked.line), (unchecked.caller_file, unchecked.caller_line)]
    return names_call(pattern, unchecked.op, places) or (unchecked.in_region and names_op(pattern, COMPILED_REGION))


def words(value: str | Iterable[str]) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) else value
    return tuple(word.strip() for item in items for word in str(item).split(",") if word.strip())


def size(value: object) -> int:
    found = re.fullmatch(r"([0-9]+(?:\.[0-9]*)?) ?([kmgt]?)(i?)b?", str(value).strip().lower())
    if not found:
        raise ValueError("use a size such as 500MB or 8GiB")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** _UNITS[found[2]])


def steps_text(value: str | int | Iterable[int]) -> str:
    """Steps given in any form, as text."""
    if isinstance(value, range) and value.step == 1 and value:
        value = f"{value.start}-{value.stop - 1}"
    text = str(value) if isinstance(value, str | int) else ",".join(map(str, value))
    step_ranges(text)
    return text


@lru_cache(8)
def step_ranges(text: str) -> list[range]:
    ranges = []
    for part in text.split(","):
        if found := re.fullmatch(r"([0-9]+)(-([0-9]*))?", part.strip()):
            ranges.append(range(int(found[1]), int(found[3] or _FOREVER if found[2] else found[1]) + 1))
        if not found or not ranges[-1]:
            raise ValueError("use steps such as 5, 100-102, 500- or 0,10-12")
    return ranges


class Call(NamedTuple):
    """One call of an op, named in a way that holds from run to run, as an index does not."""

    step: int
    op: str
    nth: int  # among that op's calls in the step, from 1

    def __str__(self) -> str:
        return f"{self.step}:{self.op}@{self.nth}"

    @classmethod
    def parse(cls, text: str) -> "Call":
        found = re.fullmatch(r"([0-9]+):([\w.*]+)(?:@([1-9][0-9]*))?", text)
        if not found:
            raise ValueError("use STEP:OP, such as 3:1204 or 3:aten.mm@7")
        return cls(int(found[1]), found[2], int(found[3] or 1))
