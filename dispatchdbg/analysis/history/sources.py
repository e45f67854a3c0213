"""From a tensor that jumped, back to where its large values came from.

First through the ops of its step that also jumped, each against the same op in earlier steps. Then through copies, to
the op that wrote the largest value, or to the data from outside that held it.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dispatchdbg.analysis import flow, stored_values
from dispatchdbg.analysis.history.series import History
from dispatchdbg.analysis.history.window import FACTOR, USUAL_STEPS, Window
from dispatchdbg.analysis.selection import is_one_of
from dispatchdbg.model.errors import TraceError
from dispatchdbg.model.events import Event, Kind, Phase, Source, TensorRef, is_dense
from dispatchdbg.model.findings import Related
from dispatchdbg.model.intervals import is_within
from dispatchdbg.model.names import FROZEN
from dispatchdbg.model.rows import rows_of
from dispatchdbg.store.reader import Trace

_OUTLIER = 50  # times the mean magnitude
_FILLS = ("aten.copy_", "aten.fill_.Tensor", "aten.fill_.Scalar")
_MOST_HOPS = 12
_MOST_INPUTS = 1024  # a DataLoader stacks the samples of a batch
_MOST_WRITES = 64  # into one tensor
_MOST_ELEMENTS = 1 << 26


class Held(NamedTuple):
    """The largest value that an op was given in one input."""

    ref: TensorRef
    value: float
    mean: float  # of the magnitudes around it
    event: Event  # the op that wrote it, or the stored value that held it
    is_inside: bool = True  # if not, it is in a larger tensor that the input is a part of
    rows: list[int] | None = None

    @property
    def is_outlier(self) -> bool:
        return abs(self.value) > _OUTLIER * self.mean


class Origin(NamedTuple):
    """`event` is the first op whose result jumped, and `held` leads from its input back to the source."""

    event: Event
    value: float
    usual: float
    output: TensorRef | None  # None if no result jumped, and `event` is the op that the search began at
    arguments: list[str]  # of the op, that differ from those in earlier steps
    held: list[Held]
    is_data: bool  # no parameter had a part in it

    def places(self, trace: Trace) -> list[Related]:
        """The earliest first."""
        event, places = self.event, []
        name = event.name + (f" (in {event.module})" if event.module else "")
        if self.output:
            text = f"{name} gave {self.output} with {self.value:.7g}"
            text += f", where earlier steps stayed within {self.usual:.4g}"
            places.append(Related.at(event, "jump", "; ".join([text, *self.arguments])))
        if self.held:
            first, last = self.held[0], self.held[-1]
            what = first.ref if first.is_inside else "a part of a tensor"
            text = f"{name} read {what} with {first.value:.7g}{_where(first)}"
            if first.ref.name.startswith("tensors[") and event.name == "aten.stack" and not event.arguments.get("dim"):
                text += f", as row {first.ref.name[8:-1]} of its result"
            if last is not first and (last.rows or last.value != first.value):
                text += f", which goes back to {last.value:.7g}{_where(last)} of {last.ref}"
            if last.event.kind == Kind.VALUE:
                places.append(Related.at(_creation(trace, last), "start", f"{text}; it came from outside torch here"))
            else:
                places.append(Related.at(last.event, "start", f"{text}; {last.event.name} wrote it here"))
        places[-1].role = "start"
        return places[::-1]


def _where(held: Held) -> str:
    ref = held.ref
    text = f" in {rows_of(held.rows, ref.shape)}" if held.rows else ""
    size = ref.numel * ref.itemsize
    if ref.name.startswith("tensors[") and size < ref.nbytes and not (ref.extent[0] % size or ref.nbytes % size):
        text += f" (sample {ref.extent[0] // size} of the {ref.nbytes // size:,} in its storage)"
    return text


def _creation(trace: Trace, held: Held) -> Event:
    """`torch.tensor` and `from_numpy` leave an op on the line that called them. Otherwise the first read must do."""

    def test(batch: pa.RecordBatch) -> pa.Array:
        rows = pc.list_parent_indices(batch["inputs"])
        reads = rows.filter(pc.equal(batch["inputs"].flatten().field("storage"), held.ref.storage))
        lifts = is_one_of(batch["op"], "aten.lift_fresh.default")
        return pc.and_(lifts, pc.is_in(batch["index"], batch["index"].take(reads)))

    columns, before = ["op", "inputs", "outputs"], held.event.index
    made = next(trace.where(columns, test, backward=True, before=before, storage=held.ref.storage), None)
    return made if made and not held.event.details.get("changed") else held.event


def _changed_arguments(event: Event, twin: Event) -> Iterator[str]:
    """Such as a learning rate."""
    earlier = twin.arguments
    for name, value in event.arguments.items():
        now, before = (one[0] if isinstance(one, list) and one else one for one in (value, earlier.get(name)))
        sizes = [abs(one) for one in (now, before) if isinstance(one, float)]
        if len(sizes) == 2 and max(sizes) > FACTOR * min(sizes):
            yield f"its `{name}` is {now:.4g}, and was {before:.4g}"


def origin_of(history: History, step: int, event: Event) -> Origin | None:
    """None if neither the op's results nor its inputs are far from what they were in earlier steps."""
    trace, window = history.trace, Window(history, step, event.index)
    writes, output, value, limit = window.writes, None, 0.0, 0.0
    if jumped := list(window.ancestors(event, window.has_jumped)):
        at = jumped[-1].at
        event, limit = trace.event(int(writes["index"][at])), float(window.usual[at])
        output, value = event.outputs[writes["position"][at]], _extreme(writes["min"][at], writes["max"][at])
    own = window.keys[(writes["index"] == event.index) & writes["is_float"]]
    twins = writes["index"][window.is_earlier & np.isin(window.keys, own[:1])]
    earlier = [trace.event(index) for index in twins[-USUAL_STEPS:].tolist()]
    held = list(_sources(trace, event, value, earlier))
    if not (output or held):
        return None
    source = held[-1].event if held else event
    is_named = any(one.ref.named for one in held) or any(ref.named for ref in source.outputs)
    is_data = source.phase == Phase.FORWARD and not is_named and not _comes_from_model(window, source)
    return Origin(
        event, value, limit, output, list(_changed_arguments(event, earlier[-1])) if earlier else [], held, is_data
    )


def _comes_from_model(window: Window, source: Event) -> bool:
    is_constant = all(ref.numel == 1 and not ref.named for ref in source.inputs if ref.is_read)
    if source.kind == Kind.VALUE or (is_constant and source.name in _FILLS):
        return False
    return any(ref.named for ref in source.inputs) or any(window.is_of_model[at] for at, _ in window.ancestors(source))


def _extreme(low: float, high: float) -> float:
    return 0.0 if low > high else float(low if -low > high else high)


def _sources(trace: Trace, event: Event, value: float, twins: list[Event]) -> Iterator[Held]:
    """`value` is the largest in its result, and `twins` are the same op in earlier steps."""

    def has_jumped(held: Held) -> bool:
        if not held.is_inside:
            return held.is_outlier and not held.ref.named
        if not twins or (held.event.index < twins[-1].index and held.ref in twins[-1].inputs and not held.rows):
            return False
        refs = ((twin, ref) for twin in twins for ref in twin.inputs if ref.name == held.ref.name)
        earlier = (_held(trace, ref, flow.changes(trace, ref, twin.index)) for twin, ref in refs)
        return abs(held.value) / FACTOR > max((abs(one.value) for one in earlier if one), default=math.inf)

    found = next((one for one in _inputs(trace, event) if _is_same(one.value, value) or has_jumped(one)), None)
    for _ in range(_MOST_HOPS):
        if found is None:
            return
        yield (later := found)
        found = next(
            (
                one
                for one in _inputs(trace, later.event)
                if _is_same(one.value, later.value)
                or (one.is_outlier and later.is_outlier and one.ref.shape == later.event.outputs[0].shape)
            ),
            None,
        )
        if found and found.ref.numel == 1 and found.event.kind == Kind.VALUE:  # a number in the program's own line
            return


def _is_same(one: float, other: float) -> bool:
    """A cast may have rounded it."""
    return bool(one) and math.isclose(one, other, rel_tol=2**-8)


def _inputs(trace: Trace, event: Event) -> list[Held]:
    """The few with the largest values. A mask only chooses among values."""
    read = (ref for ref in event.inputs if ref.is_read and ref.numel and ref.dtype != "bool")
    refs = [] if event.kind == Kind.VALUE else list(read)[:_MOST_INPUTS]
    found = []
    for _, views in itertools.groupby(sorted(refs, key=attrgetter("storage")), attrgetter("storage")):
        # The samples of a batch may be views of one data set, whose changes take a search of the whole trace.
        ref, *others = views
        if not (ref.named and ref.named.key == FROZEN):
            whole = replace(ref, shape=(ref.nbytes // ref.itemsize,), stride=(1,), offset=0) if others else ref
            changes = itertools.islice(flow.changes(trace, whole, event.index), _MOST_WRITES * (1 + len(others)))
            for view, own in zip((ref, *others), itertools.tee(changes, 1 + len(others)), strict=True):
                found += [held] if (held := _held(trace, view, own)) else []
    return sorted(found, key=lambda one: (-abs(one.value), not one.is_inside))[:_MOST_HOPS]


def _held(trace: Trace, ref: TensorRef, changes: Iterator[tuple[Event, TensorRef | None]]) -> Held | None:
    """`changes` are those to its storage, the latest first."""
    found: list[Held | None] = []
    covered: list[tuple[int, int]] = []  # by later writes
    own = (one for one in changes if flow.overlaps(ref.extent, one[1].extent if one[1] else _span(one[0])))
    for earlier, made in itertools.islice(own, _MOST_WRITES):
        if made is None and earlier.details["source"] == Source.RESULT:
            continue
        if made is None or not earlier.computes:
            found.append(None if made else _stored(trace, earlier, ref))
            break
        if (digest := made.any_digest) and not any(is_within(made.extent, later) for later in covered):
            value, mean = _extreme(digest.min, digest.max), digest.abs_sum / max(made.digested_numel, 1)
            is_inside = is_within(made.extent, ref.extent) and (
                is_dense(ref.shape, ref.stride) or made.numel <= ref.numel
            )
            found.append(Held(ref, value, mean, earlier, is_inside, _rows_written(made, ref) if is_inside else None))
        if is_dense(made.shape, made.stride) and not made.part:
            covered.append(made.extent)
            if is_within(ref.extent, made.extent):
                break
    known = list(filter(None, found))
    # A write of one element is the whole of its own mean.
    largest = max(known, key=lambda one: abs(one.value), default=None)
    return largest and largest._replace(mean=known[-1].mean)


def _span(value: Event) -> tuple[int, int]:
    detail = value.details
    return detail["start"], detail["stop"]


def _rows_written(made: TensorRef, ref: TensorRef) -> list[int] | None:
    if len(ref.shape) < 2 or not is_dense(ref.shape, ref.stride) or ref.stride[0] != max(ref.stride) or made.part:
        return None
    first, last = (
        (byte - ref.extent[0]) // (ref.stride[0] * ref.itemsize) for byte in (made.extent[0], made.extent[1] - 1)
    )
    is_contiguous = first == last or is_dense(made.shape, made.stride)
    return list(range(first, last + 1)) if is_contiguous and last - first + 1 < ref.shape[0] else None


def _stored(trace: Trace, event: Event, ref: TensorRef) -> Held | None:
    detail = event.details
    if ref.dtype not in stored_values.READABLE or "complex" in ref.dtype or ref.numel > _MOST_ELEMENTS:
        return None
    try:
        values = trace.value_source() if is_within(ref.extent, _span(event)) else None
        layout = stored_values.Layout(ref.dtype, ref.shape, ref.stride)
        array = stored_values.array_of(values, event.index, detail, ref.extent[0], layout) if values else None
    except TraceError:  # whoever needs the file reports that
        return None
    if array is None:
        return None
    array = np.nan_to_num(stored_values.widened(array).astype(np.float64), copy=False, posinf=0, neginf=0)
    value, rows = _extreme(array.min(), array.max()), None
    if array.ndim:
        rows = np.flatnonzero((abs(array) >= abs(value) / 2).reshape(len(array), -1).any(1)).tolist()
    is_some = rows is not None and 2 * len(rows) <= len(array)
    return Held(ref, value, float(abs(array).mean()), event, rows=rows if is_some else None)
