"""A checkpointed block that computes something else the second time.

The two runs need not have the same ops: selective checkpointing and autocast's cache leave some out, and torch picks
other kernels with no grad. So ops are paired by their results first, and by their lines only where those differ.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dispatchdbg.analysis import flow
from dispatchdbg.analysis.backward.accesses import Accesses, Array, Columns
from dispatchdbg.analysis.backward.differences import (
    CHANGES_BEFORE_BACKWARD,
    Cause,
    Causes,
    ends_far,
    is_far,
    results,
    same_results,
)
from dispatchdbg.analysis.backward.spans import Span, Spans
from dispatchdbg.model import traits
from dispatchdbg.model.events import Boundary, Event, Role, TensorRef
from dispatchdbg.model.findings import Finding, FindingKind, Related
from dispatchdbg.store.reader import Trace

_MOST_ALIKE = 2  # recomputations of one block, with as many differing tensors, that are compared op by op


class Recomputation(NamedTuple):
    first: Span
    again: Span
    stop: int  # a function that checkpoints by hand goes on to its backward ops from here

    @property
    def is_by_hand(self) -> bool:
        return self.again.begin.op == Boundary.BACKWARD


class _Difference(NamedTuple):
    """Where a tensor's difference began. With no cause, it began as rounding."""

    op: Event
    first: Event | None
    cause: Cause | None


def examine(trace: Trace, spans: Spans, accesses: Accesses) -> Iterator[tuple[Recomputation, Finding]]:
    runs = [Recomputation(*pair, pair[1].end.index) for pair in spans.with_first_runs(Boundary.RECOMPUTATION)]
    runs += [Recomputation(*call, stop) for call in spans.calls if (stop := accesses.nested_backward(call.backward))]
    if not runs:
        return
    search, examined = _Search(trace, accesses), Counter[object]()
    for run in sorted(runs, key=lambda one: one.again.begin.index):
        storages, ends, reads = search.differing(run), search.differing_outputs(run), search.unmatched_reads(run)
        examined[key := (*run.first.begin.stack, len(storages), len(ends), len(reads))] += 1
        if not (storages or ends or reads) or examined[key] > _MOST_ALIKE:
            continue
        first, again = spans.ops(run.first), [one for one in spans.ops(run.again) if one.index < run.stop]
        if run.is_by_hand and not _is_same_code(first, again):
            continue
        differences = _compare(first, again, search.causes)
        found = [differences.get(storage) for storage in storages] + [
            _at_the_end(*pair, first, again, differences) for pair in ends
        ]
        proven = [one for one in found if one and one.cause and one.first] or filter(
            None, map(search.of_unmatched_read, reads)
        )
        if difference := min(proven, key=lambda one: one.op.index, default=None):
            yield run, _finding(run, difference)


class _Search:
    """What the arrays show of a recomputation. For a healthy one that repeats bit for bit, that is nothing."""

    def __init__(self, trace: Trace, accesses: Accesses) -> None:
        self._trace, self._accesses, self.causes = trace, accesses, Causes(trace)
        rows, reads, writes = accesses.rows, accesses.reads, accesses.writes
        self._sources = accesses.last_writes(reads["storage"], reads["row"])
        by_backward = (rows["backward"] & ~(accesses.in_recomputation | accesses.in_hook))[reads["row"]]
        by_backward &= ~reads["is_statistic"]
        # A write matters if a backward op reads it, or is the backward of the op that made it.
        self._matters = np.isin(rows["index"][writes["row"]], rows["forward"])
        self._matters[self._sources[by_backward & (self._sources >= 0)]] = True
        is_old = (
            (self._sources < 0) | ~rows["backward"][writes["row"][self._sources]] if len(writes["row"]) else by_backward
        )
        old = np.flatnonzero(is_old & by_backward & accesses.in_built_in_backward[reads["row"]])
        self._old = old[np.argsort(rows["forward"][reads["row"][old]], kind="stable")]
        self._forwards = rows["forward"][reads["row"][self._old]]

    def _first(self, table: Columns, run: Recomputation) -> Array:
        return self._accesses.within(table, run.first.begin.index, run.first.end.index)

    def differing(self, run: Recomputation) -> list[int]:
        """The storages of recomputed results that matter, and that the first run did not have."""
        writes = self._accesses.writes
        later = self._accesses.within(writes, run.again.begin.index, run.stop)
        later = later[self._matters[later] & ~np.isin(writes["hash"][later], writes["hash"][self._first(writes, run)])]
        return list(writes["storage"][later].tolist())

    def differing_outputs(self, run: Recomputation) -> list[tuple[int, int]]:
        """The storages of each output in the two runs."""
        accesses, (first, again) = self._accesses, (span.end for span in run[:2])
        earlier = {} if run.is_by_hand else {ref.name: ref.storage for ref in first.inputs}
        pairs = [(earlier[ref.name], ref.storage) for ref in again.inputs if ref.name in earlier]
        written = (accesses.last_writes(np.array(pair), accesses.row_of([first.index, again.index])) for pair in pairs)
        return [
            pair
            for pair, at in zip(pairs, written, strict=True)
            if min(at) >= 0 and len({*accesses.writes["hash"][at]}) > 1
        ]

    def unmatched_reads(self, run: Recomputation) -> list[int]:
        """Reads, by the backward of one of the block's ops, of an older tensor that the first run never had.

        torch stops a recomputation before its last op, so only the tensors that this op was given can show a fault.
        """
        reads, writes = self._accesses.reads, self._accesses.writes
        old = self._old[slice(*np.searchsorted(self._forwards, [run.first.begin.index, run.first.end.index]))]
        had = np.concatenate([table["storage"][self._first(table, run)] for table in (reads, writes)])
        old = old[~np.isin(reads["storage"][old], had)]
        # Where threads run the same ops, a backward op may be linked to the forward op of another thread.
        own = self._accesses.rows["thread"][self._accesses.row_of(run.first.begin.index)]
        return [read for read in old.tolist() if self._accesses.forward_readers(reads["storage"][read]) <= {own}]

    def of_unmatched_read(self, read: int) -> _Difference | None:
        reads = self._accesses.reads
        reader = self._trace.event(int(self._accesses.rows["index"][reads["row"][read]]))
        forward = self._trace.event(reader.forward or 0)
        new = next(ref for ref in reader.inputs if ref.storage == reads["storage"][read])
        kept = {ref.storage for ref in reader.inputs}
        alike = [
            ref
            for ref in forward.inputs
            if ref.is_read and ref.storage not in kept and (ref.numel, ref.dtype) == (new.numel, new.dtype)
        ]
        if not alike or new.name.startswith("grad"):
            return None
        made = flow.producer(self._trace, reader, new)
        is_unfilled = (
            made and made.role == Role.ALLOCATE and self._accesses.in_recomputation[self._accesses.row_of(made.index)]
        )
        # The program may pass any tensor to `backward`, so another input must be the gradient.
        if not (is_unfilled or any(self._is_gradient(reader, ref) for ref in reader.inputs if ref is not new)):
            return None
        causes = [self.causes.of_another_tensor(ref.name, (forward, ref), (reader, new)) for ref in alike[::-1]]
        return _Difference(forward, forward, causes[0]) if all(causes) else None

    def _is_gradient(self, reader: Event, ref: TensorRef) -> bool:
        made = flow.producer(self._trace, reader, ref)
        return bool(
            made and not _is_copy(made) and self._accesses.in_built_in_backward[self._accesses.row_of(made.index)]
        )


def _place(event: Event) -> tuple[object, ...]:
    return event.op, event.file, event.line


def _is_copy(event: Event) -> bool:
    return traits.is_copy(event.op or "") and event.role == Role.COMPUTE


def _is_same_code(first: list[Event], again: list[Event]) -> bool:
    """Implicit layers and reversible blocks also run autograd in their backward, but on another part of the work."""
    earlier, later = ([one[1:] for one in map(_place, ops)] for ops in (first, again))
    earlier, later = _without_repeats(earlier), _without_repeats(later)
    return any(later[start : start + len(earlier)] == earlier for start in range(len(later)))


def _without_repeats(lines: list[tuple[object, ...]]) -> list[tuple[object, ...]]:
    return [line for line, before in zip(lines, [None, *lines], strict=False) if line != before]


def _hashes(event: Event) -> tuple[object, ...]:
    return event.op, *((ref.shape, ref.any_digest.hash) for ref in results(event) if ref.any_digest)


def _pairs(first: list[Event], again: list[Event]) -> dict[int, Event]:
    """For each recomputed op, by its index, the op of the first run that it repeats."""
    alike: dict[object, list[Event]] = defaultdict(list)
    for event in first:
        alike[_hashes(event)].append(event)
    pairs = {one.index: alike[_hashes(one)].pop(0) for one in again if results(one) and alike[_hashes(one)]}
    taken, modules = {event.index for event in pairs.values()}, {event.module for event in first}
    # A module that only one run calls may stand for another, as when a closure has outlived its loop.
    modules &= {event.module for event in again}
    left: dict[object, tuple[list[Event], list[Event]]] = defaultdict(lambda: ([], []))
    for side, events in enumerate((first, again)):
        for event in (one for one in events if not (one.index in taken or one.index in pairs or _is_copy(one))):
            left[_place(event), event.module if event.module in modules else None][side].append(event)
    for earlier, later in left.values():
        spare = len(earlier) - len(later)
        # If the recomputation has more of an op, nothing says which of them are the new ones.
        for event in later if spare >= 0 else ():
            skipped = next((at for at, one in enumerate(earlier[: spare + 1]) if not ends_far(one, event)), 0)
            pairs[event.index], earlier[:], spare = earlier[skipped], earlier[skipped + 1 :], spare - skipped
    return pairs


def _compare(first: list[Event], again: list[Event], causes: Causes) -> dict[int, _Difference]:
    """By storage, how the recomputed tensors that differ came to."""
    pairs, differences = _pairs(first, again), dict[int, _Difference]()
    known = {ref.any_digest.hash for event in first for ref in results(event) if ref.any_digest}
    block = {event.index for event in (*first, *again)}
    for event in again:
        partner = pairs.get(event.index)
        differing = [ref for ref in results(event) if ref.any_digest and ref.any_digest.hash not in known]
        inherited = [differences[ref.storage] for ref in event.inputs if ref.is_read and ref.storage in differences]
        difference = _difference(event, partner, inherited, causes, block) if differing else None
        for ref in event.outputs:
            if difference and ref in differing:
                differences[ref.storage] = difference
            elif ref.fills_storage:
                differences.pop(ref.storage, None)
    return differences


def _difference(
    event: Event, partner: Event | None, inherited: list[_Difference], causes: Causes, block: set[int]
) -> _Difference | None:
    inherited = sorted(inherited, key=lambda one: one.op.index)
    if proven := next((one for one in inherited if one.cause and one.first), None):
        return proven
    if partner is None:  # whether it matters shows at the next op that both runs have
        extra = Cause("only the recomputation has it", CHANGES_BEFORE_BACKWARD)
        return inherited[0] if inherited else None if _is_copy(event) else _Difference(event, None, extra)
    if cause := causes.of_the_call(partner, event):
        return _Difference(event, partner, cause)
    if any(one.cause is None for one in inherited):  # rounding may grow to any size, as where it decides a `topk`
        return _Difference(event, partner, None)
    if inherited and ends_far(partner, event):
        return inherited[0]._replace(first=partner)
    return _Difference(event, partner, causes.of_the_inputs(partner, event, block))


def _at_the_end(
    earlier: int, later: int, first: list[Event], again: list[Event], differences: dict[int, _Difference]
) -> _Difference | None:
    """For an output whose last op only one of the runs has."""
    ends = [
        next(((event, ref) for event in reversed(ops) for ref in results(event) if ref.storage == storage), None)
        for ops, storage in ((first, earlier), (again, later))
    ]
    if not (ends[0] and ends[1]) or ends[0][1].numel != ends[1][1].numel or not is_far(ends[0][1], ends[1][1]):
        return None
    if difference := differences.get(later):
        return difference._replace(first=difference.first or ends[0][0])
    return _Difference(ends[0][0], ends[1][0], Cause("only the first run has it", CHANGES_BEFORE_BACKWARD))


def _finding(run: Recomputation, difference: _Difference) -> Finding:
    event, first, cause = difference
    assert first and cause
    message = f"the recomputation of a checkpointed block differs from its first run at {event.name}: {cause.text}"
    finding = Finding.at(event, FindingKind.WRONG_RESULT, message, evidence={"stage": "recomputation"})
    if _place(first) == _place(event) and first is not event:
        finding.related.append(Related.at(first, "first run", f"the first run is op {first.index}"))
        pairs = same_results(first, event)
        for before, after in [pair for pair in pairs if pair[0].any_digest != pair[1].any_digest][:1]:
            finding.details = [f"first run   {before}: {before.summary()}", f"recomputed  {after}: {after.summary()}"]
    finding.related += cause.related
    finding.related.append(Related.at(run.first.begin, "checkpoint", "the block is checkpointed here"))
    finding.notes.append("the backward ops use the recomputed tensors, so the gradients are not those of the loss")
    finding.help += filter(None, [cause.help])
    return finding
