"""The filters of `show`, as tests on columns."""

import functools
import re
from collections.abc import Callable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from dispatchdbg.analysis.selection import is_one_of
from dispatchdbg.model.errors import UsageError
from dispatchdbg.model.events import Event, Kind
from dispatchdbg.model.patterns import names_file, names_module, names_op
from dispatchdbg.store.reader import Trace

Tests = dict[str, Callable[[pa.Array], pa.Array]]  # by column; an op is listed if it passes them all


def ops_passing(trace: Trace, tests: Tests, *, backward: bool = False) -> Iterator[Event]:
    tests = {"kind": lambda kinds: is_one_of(kinds, Kind.OP, Kind.LAUNCH), **tests}

    def passes(batch: pa.RecordBatch) -> pa.Array:
        return functools.reduce(pc.and_, (test(batch[name]) for name, test in tests.items()))

    return trace.where(list(tests), passes, backward=backward)


def parse(op: str | None, module: str | None, step: str | None, stream: str | None, file: str | None) -> Tests:
    tests: Tests = {}
    if op is not None:
        tests["op"] = _each_text(functools.partial(names_op, op))
    if module is not None:
        tests["module"] = _each_text(functools.partial(names_module, module))
    if step is not None:
        tests["step"] = _between(*step_range(step))
    if stream is not None:
        tests["stream"] = _between(handle := _handle(stream), handle)
    if file is not None:
        if found := re.fullmatch(r"(.+):([0-9]{1,9})", file):
            file, tests["line"] = found[1], _between(int(found[2]), int(found[2]))
        tests["file"] = _each_text(functools.partial(names_file, file))
    return tests


def _each_text(accepts: Callable[[str], bool]) -> Callable[[pa.Array], pa.Array]:
    known = functools.lru_cache(1 << 14)(accepts)
    return lambda column: is_one_of(column, *filter(known, pc.unique(column).drop_null().to_pylist()))


def _between(least: int, most: int) -> Callable[[pa.Array], pa.Array]:
    return lambda column: pc.and_(pc.greater_equal(column, least), pc.less_equal(column, most))


def step_range(text: str) -> tuple[int, int]:
    if found := re.fullmatch(r"([0-9]{1,18})(?:(-)([0-9]{1,18})?)?", text):
        first, last = int(found[1]), int(found[3] or (2**62 if found[2] else found[1]))
        if first <= last:
            return first, last
    raise UsageError(f"--step {text} is not valid: use 3, 3-5, or 3- for all from step 3 on")


def _handle(text: str) -> int:
    if re.fullmatch(r"[0-9]{1,18}|0x[0-9a-f]{1,15}", text.lower()):
        return int(text, 16 if "x" in text.lower() else 10)
    raise UsageError(f"--stream {text} is not valid: use a handle as show prints it, or 0 for the default stream")
