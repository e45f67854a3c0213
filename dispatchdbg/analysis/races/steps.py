"""From rows to accesses and waits. Only memory that more than one timeline touches becomes Python objects."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dispatchdbg.analysis import gaps
from dispatchdbg.analysis.races.clocks import HOST, Meeting, Timeline, Wait, wait_for_everything
from dispatchdbg.analysis.races.survey import Survey, spans_gpus, works
from dispatchdbg.analysis.selection import as_mask, is_one_of, plain_values
from dispatchdbg.model.events import (
    COMPILED_REGION,
    GRAPH_REPLAY,
    OTHER_STREAMS,
    START,
    Access,
    Kind,
    Phase,
    Role,
    Sync,
    extent,
    is_dense,
)
from dispatchdbg.model.overlap import View
from dispatchdbg.store.reader import Trace

_RECORD_STREAM, _FROM_DATA = "aten.record_stream.default", "aten.lift_fresh.default"
_BARRIER = "c10d.barrier.default"
_COLLECTIVE = r"^(_?c10d|symm_mem|_dtensor)"
# Which elements of their first argument these touch depends on values.
BY_VALUES = r"^aten\._?(unsafe_)?(index|scatter|gather|masked|embedding|put|take)"
_ROW = ("index", "kind", "op", "role", "device", "stream", "phase", "detail", "args")
_COPY = ("non_blocking", "direction", "pinned")
COLUMNS = (*_ROW, *_COPY, "status", "inputs", "outputs")
_REF = ("name", "access", "dtype", "itemsize", "device", "shape", "stride", "offset", "address", "storage")


class Touch(NamedTuple):
    index: int  # type: ignore[assignment]
    timeline: Timeline
    view: View
    start: int
    stop: int
    storage: int
    writes: bool
    whole: bool = True  # or it may touch only a part of the view
    by_engine: bool = False  # autograd calls record_stream by itself
    or_on: Timeline | None = None  # opaque work may reach host memory from its stream instead


class Born(NamedTuple):
    storage: int
    timeline: Timeline  # the allocator hands its memory out again on this stream only


class Protected(NamedTuple):
    """The allocator will wait for a stream, or with None for any, before it hands a storage's memory out again."""

    storage: int
    timeline: Timeline | None


class Changed(NamedTuple):
    """Host memory hashes differently than when it was last read, and no op wrote it."""

    touch: Touch


class Unseen:
    """The program ran for a while out of the trace's sight, where it may have called record_stream."""


Step = Touch | Born | Protected | Changed | Unseen | Wait | Meeting


class Reader:
    """Reads the batches in their order. The survey has read at least as far."""

    def __init__(self, trace: Trace, survey: Survey) -> None:
        self._trace, self._survey = trace, survey
        self._held: dict[int, list[Step]] = defaultdict(list)
        self._last = -1  # the index of the last row that gave steps
        # A light recording does not follow which memory is still as `empty` left it.
        self._unwritten: set[int] | None = set() if trace.info.options.get("light") else None

    def steps(self, batch: pa.RecordBatch) -> Iterator[Step]:
        resumptions = [index for index in gaps.resumptions(self._trace)[::-1] if index > self._last]
        for row, refs in self._rows(batch):
            while resumptions and resumptions[-1] <= row["index"]:  # any wait may have been dropped
                yield from (wait_for_everything(resumptions.pop() - 1), Unseen())
            self._last = max(self._last, row["index"])
            steps = list(self._steps_of(row, refs))
            if (last := self._survey.last_inner.get(row["index"])) and row["kind"] == Kind.OP:
                self._held[last] += steps
            else:
                yield from steps
            yield from self._held.pop(row["index"], ())

    def _rows(self, batch: pa.RecordBatch) -> Iterator[tuple[dict[str, Any], list[dict[str, Any]]]]:
        op, kind = batch["op"], batch["kind"]
        names = op.dictionary_encode()
        extra = {
            "collective": as_mask(pc.match_substring_regex(names.dictionary, _COLLECTIVE).take(names.indices)),
            "barrier": as_mask(is_one_of(op, _BARRIER)),
            "by_values": as_mask(pc.match_substring_regex(names.dictionary, BY_VALUES).take(names.indices)),
        }
        with_refs = works(batch) | as_mask(is_one_of(batch["role"], Role.ALLOCATE))
        with_refs |= as_mask(is_one_of(op, _RECORD_STREAM, _FROM_DATA))
        changed = as_mask(is_one_of(kind, Kind.VALUE)) & as_mask(pc.match_substring(batch["detail"], '"changed"'))
        with_refs |= changed
        with_refs &= as_mask(is_one_of(batch["status"], "returned"))
        with_refs &= ~as_mask(pc.match_substring(batch["detail"], '"captured"'))
        refs_of: dict[int, list[dict[str, Any]]] = defaultdict(list)
        resizes = np.zeros(len(batch), np.bool_)
        for name in ("inputs", "outputs"):
            refs, rows = batch[name].flatten(), pc.list_parent_indices(batch[name]).to_numpy()
            # Both ends of a pinned copy, since their layouts together decide how it is made.
            picked = with_refs[rows] & (self._survey.is_contested(refs) | (changed | as_mask(batch["pinned"]))[rows])
            if name == "inputs":
                is_empty = as_mask(pc.equal(refs.field("nbytes"), 0))
                resizes[rows[is_empty & as_mask(is_one_of(refs.field("access"), Access.WRITE))]] = True
            else:  # a mutated argument is among the inputs already, unless it had no memory then
                names = refs.field("name")
                is_result = pc.match_substring_regex(names.dictionary, "^[0-9]").take(names.indices)
                picked &= resizes[rows] | as_mask(is_result)
            columns = [plain_values(pc.filter(refs.field(field), picked)) for field in _REF]
            for row, *values in zip(rows[picked].tolist(), *columns, strict=True):
                refs_of[row].append(dict(zip(_REF, values, strict=True)))
        wanted = as_mask(is_one_of(kind, Kind.SYNC, Kind.WAIT)) | extra["barrier"]
        wanted &= ~as_mask(is_one_of(op, Sync.WORK_WAIT, Sync.WORK_FUTURE))  # what they do to streams has its own rows
        wanted |= as_mask(batch["non_blocking"]) & as_mask(pc.invert(batch["pinned"]))
        wanted |= spans_gpus(batch)
        wanted[list(refs_of)] = True
        table = batch.select([*_ROW, *_COPY]).filter(wanted)
        for number, row in zip(np.flatnonzero(wanted).tolist(), table.to_pylist(), strict=True):
            yield row | {name: flags[number] for name, flags in extra.items()}, refs_of.get(number, [])

    def _steps_of(self, row: dict[str, Any], refs: list[dict[str, Any]]) -> Iterator[Step]:
        index, kind, own = row["index"], row["kind"], self._survey.timeline(row["device"], row["stream"])
        if kind == Kind.SYNC:
            if not self._survey.is_meeting(row, detail := json.loads(row["detail"] or "{}")):
                yield Wait(index, row["op"], own, detail.get("event"))
        elif kind == Kind.WAIT:
            if json.loads(row["detail"] or "{}").get("reason") == START:  # what came before is out of sight
                yield from (Wait(index, Sync.DEVICE_SYNCHRONIZE, own), Unseen())
        elif kind == Kind.VALUE:
            detail = json.loads(row["detail"])
            span = {"shape": [detail["stop"] - detail["start"]], "offset": detail["start"]}
            yield from (Changed(_touch(index, HOST, ref | span, writes=True)) for ref in refs)
        elif row["collective"]:  # it runs on a stream of its own, and its waits are made in C++
            yield from (Protected(ref["storage"], None) for ref in refs)
            if self._unwritten:
                self._unwritten.difference_update(ref["storage"] for ref in refs)
            if row["barrier"] and row["device"] != "cpu":  # NCCL's waits for the GPU, and gloo's does not
                yield wait_for_everything(index)
        elif row["op"] == _RECORD_STREAM:
            stream = json.loads(row["args"]).get("s", {}).get("stream")
            on = None if stream is None else self._survey.timeline(row["device"], stream)
            yield from (Protected(ref["storage"], on) for ref in refs)
        elif index in self._survey.spanning:
            others = json.loads(row["detail"]).get(OTHER_STREAMS, {})
            timelines = [
                own,
                *(self._survey.timeline(*one) for one in others.items() if one[0] in self._trace.info.devices),
            ]
            yield from (Meeting(index - 1, timelines), *self._work(row, timelines, refs), Meeting(index, timelines))
        else:
            yield from self._work(row, [own], refs)

    def _work(self, row: dict[str, Any], timelines: list[Timeline], refs: list[dict[str, Any]]) -> Iterator[Step]:
        own = timelines[0]
        streams = {"cpu": own} | {timeline.device: timeline for timeline in timelines}
        is_launch, is_opaque = row["kind"] == Kind.LAUNCH, row["role"] == Role.OPAQUE
        index, is_direct = row["index"], bool(row["pinned"]) and (is_launch or _is_direct(refs))
        # A download that passes through pageable memory is over when the call returns.
        waits = row["non_blocking"] and not is_direct and row["direction"] == "device_to_host"
        on_host: list[Step] = [Wait(index, Sync.STREAM_SYNCHRONIZE, own)] if waits else []
        for ref in refs:
            if (stream := streams.get(ref["device"])) is None:  # it was not recorded
                continue
            by_engine = row["phase"] == Phase.BACKWARD and stream in self._survey.engine_streams
            if ref["device"] != "cpu" and (ref["name"][0].isdigit() or row["op"] == _FROM_DATA):
                yield Born(ref["storage"], stream)
                if self._unwritten is not None and row["role"] == Role.ALLOCATE:
                    self._unwritten.add(ref["storage"])
            if ref["access"] == Access.NONE or 0 in ref["shape"] or not ref["storage"]:
                continue
            timeline = stream if ref["device"] != "cpu" or is_direct else HOST
            # A kernel is given "update" for any tensor that it might write.
            updates = not is_launch or row["op"] in (GRAPH_REPLAY, COMPILED_REGION)
            if self._unwritten and ref["storage"] in self._unwritten:
                self._unwritten.remove(ref["storage"])
                updates = True
            writes = ref["access"] == Access.WRITE or (ref["access"] == Access.UPDATE and updates)
            partly = is_opaque or (row["by_values"] and ref["name"] in ("self", "weight"))
            touch = _touch(index, timeline, ref, writes=writes)._replace(whole=not partly, by_engine=by_engine)
            if timeline == HOST:
                on_host.append(touch._replace(or_on=own) if is_opaque else touch)
            else:
                yield touch
        yield from on_host


def _touch(index: int, timeline: Timeline, ref: dict[str, Any], *, writes: bool) -> Touch:
    shape, stride, itemsize = tuple(ref["shape"]), tuple(ref["stride"]), ref["itemsize"]
    start, stop = (ref["address"] + at for at in extent(shape, stride, ref["offset"], itemsize))
    view = View(ref["name"], ref["access"], ref["dtype"], itemsize, ref["device"], shape, stride, start)
    return Touch(index, timeline, view, start, stop, ref["storage"], writes)


def _is_direct(refs: list[dict[str, Any]]) -> bool:
    """Whether the device itself reaches the pinned memory. If not, torch copies through a pageable temporary."""
    ends = [[ref for ref in refs if (ref["device"] == "cpu") == on_host] for on_host in (True, False)]
    for host, device in zip(*ends, strict=False):
        alike = all(host[key] == device[key] for key in ("dtype", "shape", "stride"))
        steps = [step for size, step in zip(host["shape"], host["stride"], strict=True) if size != 1]
        in_order = all(outer >= inner for outer, inner in itertools.pairwise(steps))
        fits = alike or (in_order and math.prod(host["shape"]) == math.prod(device["shape"]))
        if not (fits and is_dense(host["shape"], host["stride"])):
            return False
    return True
