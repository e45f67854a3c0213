"""A tensor that a built-in op saved for backward, and that changed with no sign to autograd, as through `.data`."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dispatchdbg.analysis import flow
from dispatchdbg.analysis.backward.accesses import Accesses, Array
from dispatchdbg.analysis.backward.differences import ROUNDING, is_far
from dispatchdbg.model import traits
from dispatchdbg.model.events import Event, Kind
from dispatchdbg.model.findings import Finding, FindingKind, Related
from dispatchdbg.store.reader import Trace

_MOST_ALIKE = 2  # suspects with the same two lines
ADVICE = "change it after backward, or under torch.no_grad() and without .data, so that autograd sees the change"


class Suspect(NamedTuple):
    """Only a replay tells whether the backward op depends on the bytes that changed. All but `storage` are indices."""

    forward: int
    write: int
    reader: int
    storage: int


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
            yield Suspect._make([*rows["index"][places].tolist(), int(storage)])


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


def finding(write: Event, forward: Event, reader: Event, verb: str = "changes", owner: str | None = None) -> Finding:
    owner = owner or forward.name
    is_unseen = write.kind == Kind.VALUE
    writer = "numpy, or other code that shares its memory," if is_unseen else write.name
    message = f"{writer} {verb} a tensor that the backward of {owner} still needs, and autograd does not notice"
    found = Finding.at(forward if is_unseen else write, FindingKind.CORRUPTED_TENSOR, message, help=[ADVICE])
    found.evidence["stage"] = "backward"
    if not is_unseen:
        found.related.append(Related.at(forward, "forward", f"{owner} (op {forward.index}) had used the old values"))
    found.related.append(
        Related.at(reader, "reader", f"in its backward, {reader.name} (op {reader.index}) computes with the new values")
    )
    return found
