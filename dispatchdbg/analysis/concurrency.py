"""What else was going on around an op: other streams, and copies that the host did not wait for."""

import itertools
import json
from collections import defaultdict

import pyarrow as pa
import pyarrow.compute as pc

from dispatchdbg.analysis.selection import is_computing, is_one_of, plain_values
from dispatchdbg.model.events import NATIVE_THREAD, OTHER_STREAMS, Access, Event, Sync
from dispatchdbg.model.findings import Related
from dispatchdbg.store.reader import Trace

_LOOK_BACK = 200  # computing ops
_MOST_SHOWN = 3
_HOST_WAITS = (Sync.STREAM_SYNCHRONIZE, Sync.STREAM_QUERY, Sync.DEVICE_SYNCHRONIZE)


def _computes_or_waits(batch: pa.RecordBatch) -> pa.Array:
    return pc.or_(is_computing(batch), is_one_of(batch["op"], *_HOST_WAITS))


def _waits_for_stream(event: Event) -> bool:
    blocks = event.non_blocking is False and event.pinned is not None
    return event.op in _HOST_WAITS or "result" in event.details or blocks


def in_flight(trace: Trace, event: Event) -> list[Related]:
    """Recent copies, and work on other streams, that the host is not known to have waited for when the op began."""
    found: list[Related] = []
    drained: set[tuple[str | None, int | None]] = set()  # a stream of None stands for each of the device's
    shown = {(event.device, event.stream)}
    recent = trace.where(["role", "op"], _computes_or_waits, backward=True, before=event.index)
    for earlier in itertools.islice(recent, _LOOK_BACK):
        stream = (earlier.device, earlier.stream)
        if earlier.op == Sync.DEVICE_SYNCHRONIZE:
            drained.add((earlier.device, None))
        if earlier.stream is None or drained & {stream, (earlier.device, None)}:
            continue
        if _waits_for_stream(earlier):
            drained.add(stream)
        elif earlier.non_blocking and earlier.pinned is not None:
            way = "upload" if earlier.direction == "host_to_device" else "download"
            found.append(
                Related.at(
                    earlier, "in-flight", f"a non_blocking {way} of {earlier.inputs[-1]} may have been in flight"
                )
            )
        elif stream not in shown and event.device in (earlier.device, "cpu"):
            shown.add(stream)
            found.append(
                Related.at(earlier, "in-flight", f"{earlier.name} may have been running on stream {earlier.stream:#x}")
            )
    return found[:_MOST_SHOWN]


def written_across_threads(trace: Trace) -> set[int]:
    """Storages that one Python thread writes in place and another uses. The trace does not show what orders them."""
    users: dict[int, set[str]] = defaultdict(set)
    written: set[int] = set()
    for batch in trace.batches(["role", "thread", "inputs"]):
        batch = batch.filter(is_computing(batch))
        refs, rows = batch["inputs"].flatten(), pc.list_parent_indices(batch["inputs"])
        columns = (refs.field("storage"), refs.field("access"), batch["thread"].take(rows))
        for storage, access, thread in zip(*map(plain_values, columns), strict=True):
            if access in (Access.WRITE, Access.UPDATE):
                written.add(storage)
            if not (thread or "").startswith(NATIVE_THREAD):  # autograd's threads run while their caller waits
                users[storage].add(thread)
    return {storage for storage in written if storage and len(users[storage]) > 1}


def contended_storages(trace: Trace, *, written: bool = False) -> set[int]:
    """Storages that are used from more than one stream, or by a pinned copy that the host did not wait for.

    With `written`, a stream's only use does not count if it is the op that made the storage, as in a prefetch.
    """
    streams: dict[int, set[int]] = defaultdict(set)
    contended: set[int] = set()
    for batch in trace.batches(["role", "stream", "non_blocking", "pinned", "detail", "inputs", "outputs"]):
        batch = batch.filter(pc.and_(is_computing(batch), pc.is_valid(batch["stream"])))
        for name in ("inputs", "outputs"):
            refs, rows = batch[name].flatten(), pc.list_parent_indices(batch[name])
            loose = pc.and_(batch["non_blocking"], batch["pinned"]).take(rows)
            columns = (
                refs.field("storage"),
                refs.field("access"),
                refs.field("device"),
                batch["stream"].take(rows),
                loose,
                batch["detail"].take(rows),
            )
            for storage, access, device, stream, unwaited, detail in zip(*map(plain_values, columns), strict=True):
                if detail and OTHER_STREAMS in detail:
                    stream = json.loads(detail).get(OTHER_STREAMS, {}).get(device, stream)
                if access != Access.NONE:
                    if not (written and name == "outputs"):  # a mutated argument is among the inputs too
                        streams[storage].add(stream)
                    if unwaited and device == "cpu":
                        contended.add(storage)
    return contended | {storage for storage, used in streams.items() if len(used) > 1}
