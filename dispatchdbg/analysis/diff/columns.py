"""A trace as three tables of numpy columns: its computing ops, what was written, and what was read."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from functools import cache, cached_property, lru_cache
from pathlib import PurePath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dispatchdbg.analysis.arrays import Array, Texts, group_hashes, group_max, group_sums, mix, numbers, text_hash
from dispatchdbg.analysis.diff import operators
from dispatchdbg.analysis.selection import is_one_of
from dispatchdbg.model.events import COMPILED_REGION, Access, Event, Kind, Phase, Role, Source, Status
from dispatchdbg.model.indexed import digested_elements
from dispatchdbg.model.traits import precision_settings, settings_named
from dispatchdbg.store.reader import Trace

_COLUMNS = (
    "index", "kind", "op", "role", "device", "stack", "module", "phase", "step", "flags", "inputs", "outputs",
    "status", "detail", "forward", "thread",
)  # fmt: skip
_BITS = {"float64": 53, "complex128": 53, "float32": 24, "complex64": 24, "float16": 11, "complex32": 11, "bfloat16": 8}
_VALUE = r'"source": "(?P<source>\w+)".*"start": (?P<start>\d{1,18}), "stop": (?P<stop>\d{1,18})'
_RESULT = re.compile(r'"result": [^,}]*')
_WRAPPER = re.compile(r"\._orig_mod\b|^_orig_mod\b\.?")  # what torch.compile adds to a module's path
_POOL = re.compile(r".*_[0-9]+")  # how concurrent.futures names its threads
_MODES = {"tf32": 2.0**-11, "bf16": 2.0**-8}
_DIVISORS = ("other", "tensor2", "exp_avg_sq", "state_sums")
SOURCES: list[str] = list(Source)
STATISTICS = ("min", "max", "sum", "abs_sum", "probe_a", "probe_b")


def rounding_of(dtype: str) -> float:
    """The relative error of one rounding; 0 for integers."""
    return 2.0 ** -_BITS.get(dtype, 3) if dtype in _BITS or dtype.startswith("float") else 0.0


class Table:
    """Columns of one length, gathered a batch at a time."""

    def __init__(self) -> None:
        self._parts: dict[str, list[Array]] = defaultdict(list)
        self.size = 0

    def add(self, **columns: Array) -> None:
        for name, column in columns.items():
            self._parts[name].append(column)
        self.size += len(column)

    def __getattr__(self, name: str) -> Array:
        if name.startswith("_") or name not in self._parts:
            raise AttributeError(name)
        whole = self.__dict__[name] = np.concatenate(self._parts.pop(name))
        return whole


class Tensors:
    """The members of a list column, flat."""

    def __init__(self, column: pa.Array, wanted: pa.Array | None = None) -> None:
        flat, rows = column.flatten(), pc.list_parent_indices(column)
        self.flat = flat if wanted is None else flat.filter(wanted)
        self.row = numbers(rows if wanted is None else rows.filter(wanted))
        self.counts = np.bincount(self.row, minlength=len(column))
        field = self.flat.field
        dims = numbers(pc.list_value_length(field("shape")))
        sizes, steps = numbers(field("shape").flatten()), numbers(field("stride").flatten())
        self.shape, self.stride = group_hashes(sizes, dims), group_hashes(steps * (sizes > 1), dims)
        self.numel = np.where(dims > 0, np.multiply.reduceat(np.append(sizes, 1.0), np.cumsum(dims) - dims), 1)
        # Row-major order: each step that counts is longer than the next.
        owner, long = np.repeat(np.arange(len(dims)), dims)[sizes > 1], steps[sizes > 1]
        self.row_major = ~group_max((np.diff(long) >= 0) & (np.diff(owner) == 0), owner[1:], len(dims))
        self.itemsize = numbers(field("itemsize")).astype(np.int64)
        self.start = numbers(field("offset")) * self.itemsize
        self.stop = self.start + (group_sums((sizes - 1) * steps, dims) + 1) * self.itemsize * (self.numel > 0)
        self.storage, self.names, self.dtypes = numbers(field("storage")), Texts(field("name")), Texts(field("dtype"))
        self.rounding = self.dtypes.map(rounding_of, np.float32)


class Run:
    """One side of a comparison.

    ops: the events that compute, with the keys that align them.
    writes: their outputs, and the stored values that stand for writes that were not seen (`op` is -1), in order.
    reads: their inputs whose values matter, and in `producer` the latest write to the storage of each, or -1.
    """

    def __init__(self, trace: Trace, label: str, progress: Callable[[int], None]) -> None:
        self.trace, self.label = trace, label
        self.ops, self.writes, self.reads = Table(), Table(), Table()
        self.names: dict[str, int] = {}
        self.dtypes: dict[str, int] = {}
        self.line = cache(self._line_hash)
        self._generators: list[Array] = []
        done = 0
        for batch in trace.batches(_COLUMNS):
            self._add(batch)
            progress(done := done + len(batch))
        if self.ops.size:
            self._link()

    def event(self, op: int) -> Event:
        return self.trace.event(int(self.ops.index[op]))

    def by_name(self, function: Callable[[str], Any], dtype: type) -> Array:
        """A function of each op's name."""
        return np.array([function(name) for name in self.names], dtype)[self.ops.name]

    @cached_property
    def is_region(self) -> Array:
        return self.by_name(COMPILED_REGION.__eq__, bool)

    def draws(self, op: int) -> bool:
        """Attention and recurrent ops are marked as random even when they drop nothing."""
        event = self.event(op)
        arguments, name = event.arguments, event.op or ""
        if "attention" in name or "rnn" in name:
            return bool(arguments.get("dropout_p") or arguments.get("dropout")) and "backward" not in name
        return self.generator(op) is not None and arguments.get("train") is not False

    def generator(self, op: int) -> int | None:
        """The stored generator state that an op drew from."""
        event = self.event(op)
        after = int(self.ops.index[max(op - 64, 0)]) if op else -1
        states = self.generator_states
        for index in states[(states > after) & (states < event.index)][::-1].tolist():
            if self.trace.event(index).thread == event.thread:
                between = range(int(np.searchsorted(self.ops.index, index)), op)
                return None if any(self.event(other).thread == event.thread for other in between) else index
        return None

    @cached_property
    def generator_states(self) -> Array:
        return np.concatenate(self._generators)

    def _line_hash(self, file: str, line: int) -> int:
        """By its text, which stays when lines above it are added or the file moves."""
        text = self.trace.info.source(file, line)
        return text_hash(text.strip() if text else f"{PurePath(file).name}:{line}")

    def _setup_hash(self, device: str) -> int:
        info = self.trace.info
        facts = [info.devices.get(device, {}).get(name) for name in ("name", "capability", "cuda")]
        return text_hash(repr([info.environment.get("torch"), device.partition(":")[0], facts]))

    def _lines(self, stack: pa.Array) -> tuple[Array, Array]:
        """Hashes of each whole stack, and of its innermost line."""
        frames, depths = stack.flatten(), numbers(pc.list_value_length(stack))
        files = Texts(frames.field("file"))
        places, which = np.unique(
            files.codes.astype(np.int64) << 32 | numbers(frames.field("line")).astype(np.uint32),
            return_inverse=True,
        )
        names = files.distinct
        lines = np.array([self.line(names[at >> 32], at & 0xFFFFFFFF) for at in places.tolist()], np.uint64)[which]
        return group_hashes(lines, depths), np.append(lines, np.uint64(0))[np.cumsum(depths) - depths] * (depths > 0)

    def _add(self, whole: pa.RecordBatch) -> None:
        batch = whole.filter(is_one_of(whole["role"], Role.COMPUTE, Role.OPAQUE))
        index, first, count = numbers(batch["index"]), self.ops.size, len(batch)
        names, flags = Texts(batch["op"]), Texts(batch["flags"])
        access = batch["inputs"].flatten().field("access")
        reads = Tensors(batch["inputs"], is_one_of(access, Access.READ, Access.UPDATE))
        outputs = Tensors(batch["outputs"])
        bits = outputs.names.map(operators.output_bit, np.int32)
        scratch = bits & names.map(operators.internal_bits, np.int32)[outputs.row] != 0
        written = self._written(outputs, index, first) | {"scratch": scratch}
        details = Texts(batch["detail"])
        _narrow(written, details.map(_indexed_count, np.int64)[outputs.row])
        parts = [written, self._stored(whole, written)]
        launches = pc.equal(batch["kind"], Kind.LAUNCH.value).take(pc.list_parent_indices(batch["inputs"]))
        if (
            launches.true_count
            and (changed := pc.and_(launches, is_one_of(access, Access.WRITE, Access.UPDATE))).true_count
        ):
            unseen = self._written(Tensors(batch["inputs"], changed), index, first)
            # A compiled region lists what it mutates among its outputs too, with a digest.
            new = ~np.isin(mix(unseen["op"], unseen["name"]), mix(written["op"], written["name"]))
            unseen["scratch"] = np.zeros(len(new), bool)
            parts.append({name: column[new] for name, column in unseen.items()})
        order = np.argsort(np.concatenate([part["index"] for part in parts]), kind="stable")
        self.writes.add(**{name: np.concatenate([part[name] for part in parts])[order] for name in written})
        self.reads.add(
            op=(first + reads.row).astype(np.int32),
            name=reads.names.hashes().astype(np.uint32),
            gradient=reads.names.map(lambda name: name.startswith("grad"), bool),
            divisor=reads.names.map(lambda name: name.startswith(_DIVISORS), bool),
            dtype=reads.dtypes.map(lambda name: self.dtypes.setdefault(name, len(self.dtypes)), np.uint16),
            stride=reads.stride.astype(np.uint32),
            row_major=reads.row_major,
            storage=reads.storage,
            start=reads.start,
            stop=reads.stop,
        )
        stack, line = self._lines(batch["stack"])
        modules = Texts(batch["module"]).map(lambda path: text_hash(_WRAPPER.sub("", path)), np.uint64)
        phases = Texts(batch["phase"])
        op, where = names.hashes(), mix(modules, phases.hashes())
        result = group_sums(outputs.shape * (bits == operators.output_bit("0")), outputs.counts)
        call = mix(op, where, group_hashes(reads.shape, reads.counts), result)
        family = names.map(lambda name: text_hash(operators.family(name)), np.uint64)
        rounding = np.zeros(count, np.float32)
        for tensors in (reads, outputs):
            rounding = np.maximum(rounding, group_max(tensors.rounding, tensors.row, count))
        lowered = [[_flag_rounding(name, text) for text in flags.distinct] for name in names.distinct]
        by_flags = np.array(lowered or [[]], np.float32)[names.codes, flags.codes]
        outcome = mix(Texts(batch["status"]).hashes(), details.map(_result_hash, np.uint64))
        self.ops.add(
            index=index,
            name=names.map(lambda name: self.names.setdefault(name, len(self.names)), np.int32),
            step=numbers(batch["step"]).astype(np.int32),
            backward=phases.map(Phase.BACKWARD.__eq__, bool),
            optimizing=phases.map(Phase.OPTIMIZER.__eq__, bool),
            forward=numbers(batch["forward"].fill_null(-1)),
            within=details.map(lambda detail: '"within":' in detail, bool),
            stack=stack.astype(np.uint32),
            line=line.astype(np.uint32),
            call=call,
            family=mix(family, where, result).astype(np.uint32),
            shapeless=mix(op, where).astype(np.uint32),
            content=mix(group_sums(written["hash"] * ~scratch, outputs.counts), outcome).astype(np.uint32),
            in_pool=Texts(batch["thread"]).map(lambda name: bool(_POOL.fullmatch(name)), bool),
            outcome=outcome.astype(np.uint32),
            returned=numbers(pc.equal(batch["status"], Status.RETURNED.value)),
            setup=mix(Texts(batch["device"]).map(self._setup_hash, np.uint64), rounding.view(np.uint32)).astype(
                np.uint32
            ),
            rounding=np.maximum(rounding, by_flags * (rounding > 2.0**-50)),
        )

    @staticmethod
    def _written(tensors: Tensors, index: Array, first: int) -> dict[str, Array]:
        flat, count = tensors.flat, len(tensors.row)
        digested = flat.type.get_field_index("digest") >= 0
        digest = flat.field("digest") if digested else None

        def statistic(name: str) -> Array:
            return numbers(digest.field(name)) if digest is not None else np.zeros(count, np.int64)

        with np.errstate(over="ignore"):
            statistics = {name: statistic(name).astype(np.float32) for name in STATISTICS}
        return statistics | {
            "index": index[tensors.row],
            "op": (first + tensors.row).astype(np.int32),
            "source": np.full(count, -1, np.int8),
            "storage": tensors.storage,
            "start": tensors.start,
            "stop": tensors.stop,
            "dense": tensors.numel * tensors.itemsize == tensors.stop - tensors.start,
            "overwrites": numbers(is_one_of(flat.field("access"), Access.WRITE)),
            "name": tensors.names.hashes().astype(np.uint32),
            "shape": tensors.shape.astype(np.uint32),
            "stride": tensors.stride.astype(np.uint32),
            "row_major": tensors.row_major,
            "dtype": tensors.dtypes.hashes().astype(np.uint16),
            "numel": tensors.numel.astype(np.float32),
            "rounding": tensors.rounding,
            "digested": numbers(digest.is_valid()) if digest is not None else np.zeros(count, bool),
            "in_part": np.zeros(count, bool),
            "hash": statistic("hash").astype(np.uint64),
            "nonfinite": (statistic("nan") + statistic("inf")).astype(np.float32),
        }

    def _stored(self, whole: pa.RecordBatch, like: dict[str, Array]) -> dict[str, Array]:
        values = whole.select(["index", "inputs", "detail"]).take(
            pc.indices_nonzero(pc.equal(whole["kind"], Kind.VALUE.value))
        )
        details, index = pc.extract_regex(values["detail"], _VALUE), numbers(values["index"])
        source = Texts(details.field("source")).map(lambda name: SOURCES.index(name) if name in SOURCES else 0, np.int8)
        self._generators.append(index[source == SOURCES.index(Source.GENERATOR)])
        rows = numbers(pc.list_parent_indices(values["inputs"]))
        # A stored result is a copy of what an op computed, and that has a digest.
        kept = (source[rows] != SOURCES.index(Source.RESULT)) & numbers(details.is_valid())[rows]
        rows = rows[kept]
        start, stop = (numbers(details.field(name).take(rows).cast(pa.int64())) for name in ("start", "stop"))
        return {name: np.zeros(len(rows), column.dtype) for name, column in like.items()} | {
            "index": index[rows],
            "op": np.full(len(rows), -1, np.int32),
            "source": source[rows],
            "storage": numbers(values["inputs"].flatten().field("storage"))[kept],
            "start": start,
            "stop": stop,
            "dense": np.ones(len(rows), bool),
        }

    def _link(self) -> None:
        """Give each read the latest write to its storage, and each write the one before it."""
        writes, reads = self.writes, self.reads
        order = np.argsort(writes.storage, kind="stable").astype(np.int32)
        follows = np.concatenate([[False], np.diff(writes.storage[order]) == 0])[: len(order)]
        # Each segment stores the model again. That is no news where the trace has the op that wrote it.
        again = follows & (writes.source[order] == SOURCES.index(Source.OUTSIDE))
        again &= np.roll((writes.op[order] >= 0) & (writes.dense | writes.in_part)[order], 1)
        for bound, within in ((writes.start[order], np.greater_equal), (writes.stop[order], np.less_equal)):
            again &= within(bound, np.roll(bound, 1))
        # Nor is a copy of what a compiled region wrote, which is stored where a replay cannot run the region.
        copied = writes.source[order] == SOURCES.index(Source.OPAQUE)
        if copied.any() and self.is_region.any():
            by_region = (writes.op[order] >= 0) & self.is_region[writes.op[order]] & writes.digested[order]
            again |= follows & copied & np.roll(by_region, 1)
        kept = ~again & (writes.storage[order] != 0)
        order, follows = order[kept], follows[kept]
        self.by_storage, self.storages = order, writes.storage[order]
        self.previous = np.full(writes.size, -1, np.int32)
        self.previous[order[follows]] = np.roll(order, 1)[follows]
        self.producer = np.full(reads.size, -1, np.int32)
        self.covered = np.zeros(reads.size, bool)  # whether that write gave the read all of its bytes
        if len(order):
            span = int(max(self.ops.index[-1], writes.index[-1])) + 1
            keys = self.storages * span + writes.index[order]
            found = np.searchsorted(keys, reads.storage * span + self.ops.index[reads.op]) - 1
            hit = (found >= 0) & (self.storages[found] == reads.storage)
            found = order[found]
            self.producer[hit] = found[hit]
            self.covered = hit & (writes.start[found] <= reads.start) & (reads.stop <= writes.stop[found])

    def history(self, read: int) -> list[int]:
        """The writes that a read's bytes come from, latest first."""
        writes, start, stop = self.writes, self.reads.start[read], self.reads.stop[read]
        found, write = [], int(self.producer[read])
        while write >= 0:
            if max(start, writes.start[write]) < min(stop, writes.stop[write]):
                found.append(write)
                if writes.dense[write] and writes.start[write] <= start and stop <= writes.stop[write]:
                    break
            write = int(self.previous[write])
        return found

    def reads_of(self, op: int) -> range:
        return range(*np.searchsorted(self.reads.op, np.array([op, op + 1], np.int32)).tolist())


def _indexed_count(detail: str) -> int:
    return -1 if (count := digested_elements(detail)) is None else count


def _narrow(written: dict[str, Array], indexed: Array) -> None:
    """A digest of the indexed elements is `in_part` and not `digested`: it can be compared only with its like."""
    part = indexed >= 0
    written["in_part"] = written["digested"] & part
    written["digested"], written["dense"] = written["digested"] & ~part, written["dense"] & ~part
    written["numel"][part] = indexed[part]


def have_like_digests(a: Table, left: Array | int, b: Table, right: Array | int) -> Array:
    return (a.digested[left] & b.digested[right]) | (a.in_part[left] & b.in_part[right])


@lru_cache(4096)
def _flag_rounding(op: str, flags: str) -> float:
    """The rounding of a float32 op that its flags let work in fewer bits."""
    names = precision_settings(op) if op.startswith("aten.") else settings_named()
    settings = json.loads(flags or "{}")
    return max((_MODES.get(str(settings.get(name)), 0.0) for name in names), default=0.0)


def _result_hash(detail: str) -> int:
    found = _RESULT.search(detail)
    return text_hash(found[0] if found else "")
