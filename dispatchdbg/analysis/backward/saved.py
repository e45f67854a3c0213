"""A tensor that a built-in op saved for backward, and that changed with no sign to autograd, as through `.data`."""

from collections import Counter
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from dispatchdbg.analysis import flow
from dispatchdbg.analysis.backward.accesses import Accesses, Array
from dispatchdbg.analysis.backward.differences import ROUNDING, is_far
from dispatchdbg.analysis.backward.spans import Spans
from dispatchdbg.model import traits
from dispatchdbg.model.events import Boundary, Event, Kind, TensorRef
from dispatchdbg.model.findings import Finding, FindingKind, Related
from dispatchdbg.model.names import TensorRole
from dispatchdbg.store.names import STORAGE, SYMBOL
from dispatchdbg.store.reader import Trace

_MOST_ALIKE, _MOST_SWAPPED = 2, 8  # suspects with the same two lines
_KEPT = (TensorRole.PARAMETER, TensorRole.BUFFER)
ADVICE = "change it after backward, or under torch.no_grad() and without .data, so that autograd sees the change"


class Suspect(NamedTuple):
    """Only a replay tells whether the backward op depends on the bytes that changed. The first three are indices."""

    forward: int
    write: int
    reader: int
    storage: int
    # If another tensor took its place: the argument of the forward op, and that of the reader.
    old: str = ""
    new: str = ""


def _touches(accesses: Accesses, storages: Array, rows: Array) -> Array:
    touched = [accesses.key(table["storage"], table["row"]) for table in (accesses.reads, accesses.writes)]
    return np.isin(accesses.key(storages, rows), np.concatenate(touched))


def _late_writes(accesses: Accesses) -> tuple[Array, Array, Array]:
    """Reads by built-in backward ops of what was written after their forward: rows, forwards' rows, and writes."""
    rows, reads, writes = accesses.rows, accesses.reads, accesses.writes
    chosen = accesses.in_built_in_backward[reads["row"]] & ~reads["is_statistic"]
    readers, last = reads["row"][chosen], accesses.last_writes(reads["storage"][chosen], reads["row"][chosen])
    readers, last = readers[last >= 0], last[last >= 0]
    forwards = accesses.row_of(rows["forward"][readers])
    late = (writes["row"][last] > forwards) & (rows["index"][forwards] == rows["forward"][readers])
    return readers[late], forwards[late], last[late]


def suspects(accesses: Accesses) -> Iterator[Suspect]:
    rows, writes, seen = accesses.rows, accesses.writes, Counter[object]()
    readers, forwards, last = _late_writes(accesses)
    storages = writes["storage"][last]
    saved = accesses.last_writes(storages, forwards + 1)
    is_restored = (saved >= 0) & (writes["hash"][saved] == writes["hash"][last]) & (writes["hash"][last] != 0)
    chosen = writes["in_place"][last] & ~is_restored
    chosen[chosen] = _touches(accesses, storages[chosen], forwards[chosen])
    for *places, storage in zip(
        *(one[chosen] for one in (forwards, writes["row"][last], readers, storages)), strict=True
    ):
        seen[key := (rows["line"][places[0]], rows["line"][places[1]])] += 1
        if seen[key] <= _MOST_ALIKE:
            forward, write, reader = rows["index"][places].tolist()
            yield Suspect(forward, write, reader, int(storage))


def swapped(trace: Trace, spans: Spans, accesses: Accesses) -> Iterator[Suspect]:
    """After `p.data = other`, a backward op reads a parameter from other memory than its forward did."""
    rows, reads, writes, names = accesses.rows, accesses.reads, accesses.writes, trace.names
    if not (names.symbols and len(writes["row"])):
        return
    is_kept = np.array([one.role in _KEPT for one in names.symbols])
    bindings = np.concatenate([names.bindings(number) for number in range(len(trace.keys))])
    is_named = np.isin(reads["storage"], bindings[is_kept[bindings[:, SYMBOL]], STORAGE])
    readers, storages = reads["row"][is_named], reads["storage"][is_named]
    last, forwards = accesses.last_writes(storages, readers), accesses.row_of(rows["forward"][readers])
    hashes = np.where(last >= 0, writes["hash"][last].astype(np.int64), 0)
    chosen = accesses.in_built_in_backward[readers]
    for same in (storages, np.where(hashes != 0, hashes, storages)):  # the forward op read that memory, or those values
        chosen[chosen] = ~np.isin(accesses.key(same, forwards)[chosen], accesses.key(same, readers))
    seen = Counter[object]()
    for row, earlier, storage, at in zip(*(one[chosen] for one in (readers, forwards, storages, last)), strict=True):
        seen[key := (rows["line"][earlier], rows["line"][row])] += 1
        if seen[key] > _MOST_SWAPPED or rows["index"][earlier] != rows["forward"][row]:
            continue
        forward, reader = (trace.event(int(rows["index"][one])) for one in (earlier, row))
        # A checkpoint saves nothing. And a backward op may be linked to the forward op of another thread.
        if spans.around(Boundary.CHECKPOINT, forward) or accesses.forward_readers(storage) - {rows["thread"][earlier]}:
            continue
        write = max(forward.index, int(rows["index"][writes["row"][at]]) if at >= 0 else 0)
        for old, new in product(forward.inputs, reader.inputs) if forward.kind == Kind.OP == reader.kind else ():
            if new.storage == storage != old.storage and new.named and new.named == old.named and _lie_alike(old, new):
                yield Suspect(forward.index, write, reader.index, int(storage), old.name, new.name)


def _lie_alike(old: TensorRef, new: TensorRef) -> bool:
    """Whether the bytes of one can stand for those of the other. A backward op may read its tensor transposed."""
    layouts = [sorted(one for one in zip(ref.shape, ref.stride, strict=True) if one[0] > 1) for ref in (old, new)]
    return old.dtype == new.dtype and layouts[0] == layouts[1]


def replaced(trace: Trace, accesses: Accesses) -> Iterator[Finding]:
    """`p.data = p.data - step` writes nothing. The backward op then reads a tensor that is newer than its forward."""
    rows, writes, seen = accesses.rows, accesses.writes, Counter[object]()
    readers, forwards, last = _late_writes(accesses)
    is_gradient = accesses.in_built_in_backward[writes["row"][last]] | accesses.in_custom_backward[writes["row"][last]]
    # Only beside a gradient that the backward pass made, since the program may pass any tensor to `backward`.
    chosen = ~rows["backward"][writes["row"][last]] & ~writes["in_place"][last] & np.isin(readers, readers[is_gradient])
    for reader, forward, at in zip(readers[chosen], forwards[chosen], last[chosen], strict=True):
        seen[key := (rows["line"][forward], rows["line"][writes["row"][at]])] += 1
        if seen[key] <= _MOST_ALIKE:
            first, write, later = (trace.event(int(rows["index"][row])) for row in (forward, writes["row"][at], reader))
            if _replaces(trace, first, write, later, int(writes["storage"][at])):
                yield finding(write, first, later, "replaces")


def _replaces(trace: Trace, forward: Event, write: Event, reader: Event, storage: int) -> bool:
    """Whether the write computes its result from an input of the forward op, which the backward op then lacks."""
    if traits.is_copy(write.op or "") or not (forward.computes and forward.kind == Kind.OP == reader.kind):
        return False
    new = next(ref for ref in write.outputs if ref.storage == storage)
    gone = {ref.storage for ref in forward.inputs if ref.numel == new.numel} - {ref.storage for ref in reader.inputs}
    if not (old := next((ref for ref in write.inputs if ref.is_read and ref.storage in gone), None)):
        return False
    before = next((written for _, written in flow.changes(trace, old, write.index)), None)
    # A hook that packs saved tensors runs within the forward's own line.
    return (
        forward.stack != write.stack[-len(forward.stack) :]
        and forward.stack[:1] != write.stack[1:2]
        and (before is None or is_far(before, new, ROUNDING))
    )


def confirmed(trace: Trace, suspects: list[Suspect]) -> Iterator[Finding]:
    """A swap takes all of a model's parameters at once, so one finding stands for them."""
    for one in [one for one in suspects if not one.old] + [one for one in suspects if one.old][:1]:
        forward, write, reader = map(trace.event, (one.forward, one.write, one.reader))
        if one.old and (write.index == forward.index or write.kind == Kind.VALUE):
            name = next(ref.named for ref in forward.inputs if ref.name == one.old)
            yield finding(f"an assignment to `.data` of {name}", forward, reader, "replaces")
        else:
            yield finding(write, forward, reader, "replaces" if one.old else "changes")


def finding(
    write: Event | str, forward: Event, reader: Event, verb: str = "changes", owner: str | None = None
) -> Finding:
    """`write` is text where no op did it."""
    owner = owner or forward.name
    if isinstance(write, Event) and write.kind == Kind.VALUE:
        write = "numpy, or other code that shares its memory,"
    writer, place = (write, forward) if isinstance(write, str) else (write.name, write)
    message = f"{writer} {verb} a tensor that the backward of {owner} still needs, and autograd does not notice"
    found = Finding.at(place, FindingKind.CORRUPTED_TENSOR, message, help=[ADVICE])
    found.evidence["stage"] = "backward"
    if place is not forward:
        found.related.append(Related.at(forward, "forward", f"{owner} (op {forward.index}) had used the old values"))
    found.related.append(
        Related.at(reader, "reader", f"in its backward, {reader.name} (op {reader.index}) computes with the new values")
    )
    return found
