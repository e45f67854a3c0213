"""A checkpointed block that computes something else the second time.

The two runs need not have the same ops: selective checkpointing and autocast's cache leave some out, and torch picks
other kernels with no grad. So ops are paired by their results first, and by their lines only where those differ.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dispatchdbg.analysis.backward.accesses import RUNNING_STATISTICS, Accesses
from dispatchdbg.analysis.backward.differences import Cause, Causes, is_far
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
    reads, writes, causes = accesses.reads, accesses.writes, Causes(trace)
    by_backward = (
        accesses.rows["backward"][reads["row"]] & ~(accesses.in_recomputation | accesses.in_hook)[reads["row"]]
    )
    used = np.zeros(len(writes["row"]) + 1, bool)  # the last place takes the -1 of a storage that nothing wrote
    used[accesses.last_writes(reads["storage"][by_backward], reads["row"][by_backward])] = True
    examined = Counter[object]()
    for run in sorted(runs, key=lambda one: one.again.begin.index):
        earlier = writes["hash"][accesses.within(writes, run.first.begin.index, run.first.end.index)]
        later = accesses.within(writes, run.again.begin.index, run.stop)
        later = later[used[later] & ~np.isin(writes["hash"][later], earlier)]
        examined[key := (tuple(run.first.begin.stack), len(later))] += 1
        if len(later) and examined[key] <= _MOST_ALIKE:
            first, again = spans.ops(run.first), [one for one in spans.ops(run.again) if one.index < run.stop]
            if not run.is_by_hand or _is_same_code(first, again):
                differences = _compare(first, again, causes)
                found = [differences.get(storage) for storage in writes["storage"][later].tolist()]
                if proven := [one for one in found if one and one.cause and one.first]:
                    yield run, _finding(run, min(proven, key=lambda one: one.op.index))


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


def _results(event: Event) -> list[TensorRef]:
    names = {str(one) for one in traits.scratch(event.op or "")} | set(RUNNING_STATISTICS)
    return [ref for ref in event.outputs if ref.any_digest and ref.name not in names]


def _hashes(event: Event) -> tuple[object, ...]:
    return event.op, *((ref.shape, ref.any_digest.hash) for ref in _results(event) if ref.any_digest)


def _pairs(first: list[Event], again: list[Event]) -> dict[int, Event]:
    """For each recomputed op, by its index, the op of the first run that it repeats."""
    alike: dict[object, list[Event]] = defaultdict(list)
    for event in first:
        alike[_hashes(event)].append(event)
    pairs = {one.index: alike[_hashes(one)].pop(0) for one in again if _results(one) and alike[_hashes(one)]}
    taken, left = {event.index for event in pairs.values()}, defaultdict[object, list[Event]](list)
    for event in first:
        if event.index not in taken and not _is_copy(event):
            left[_place(event)].append(event)
    for event in again:
        if event.index not in pairs and left[_place(event)]:
            pairs[event.index] = left[_place(event)].pop(0)
    return pairs


def _compare(first: list[Event], again: list[Event], causes: Causes) -> dict[int, _Difference]:
    """By storage, how the recomputed tensors that differ came to."""
    pairs, differences = _pairs(first, again), dict[int, _Difference]()
    known = {ref.any_digest.hash for event in first for ref in _results(event) if ref.any_digest}
    for event in again:
        partner = pairs.get(event.index)
        differing = [ref for ref in _results(event) if ref.any_digest and ref.any_digest.hash not in known]
        inherited = [differences[ref.storage] for ref in event.inputs if ref.is_read and ref.storage in differences]
        difference = _difference(event, partner, inherited, causes) if differing else None
        for ref in event.outputs:
            if difference and ref in differing:
                differences[ref.storage] = difference
            elif ref.fills_storage:
                differences.pop(ref.storage, None)
    return differences


def _difference(
    event: Event, partner: Event | None, inherited: list[_Difference], causes: Causes
) -> _Difference | None:
    inherited = sorted(inherited, key=lambda one: one.op.index)
    if proven := next((one for one in inherited if one.cause and one.first), None):
        return proven
    if partner is None:  # whether it matters shows at the next op that both runs have
        extra = Cause(f"the first run has no {event.name} on this line")
        return inherited[0] if inherited else None if _is_copy(event) else _Difference(event, None, extra)
    if cause := causes.of_the_call(partner, event):
        return _Difference(event, partner, cause)
    if any(one.cause is None for one in inherited):  # rounding may grow to any size, as where it decides a `topk`
        return _Difference(event, partner, None)
    far = any(map(is_far, _results(partner), _results(event)))
    if inherited and far:
        return inherited[0]._replace(first=partner)
    return _Difference(event, partner, causes.of_the_inputs(partner, event, far=far))


def _finding(run: Recomputation, difference: _Difference) -> Finding:
    event, first, cause = difference
    assert first and cause
    message = f"{event.name} gives another result when it is recomputed for backward: {cause.text}"
    finding = Finding.at(event, FindingKind.WRONG_RESULT, message, evidence={"stage": "recomputation"})
    if first.op == event.op:
        pairs = zip(_results(first), _results(event), strict=False)
        for before, after in [pair for pair in pairs if pair[0].any_digest != pair[1].any_digest][:1]:
            finding.details = [f"first run   {before}: {before.summary()}", f"recomputed  {after}: {after.summary()}"]
    role = "the first run" if _place(first) == _place(event) else "the next op that both runs have"
    finding.related += [Related.at(first, "first run", f"{role} is op {first.index}"), *cause.related]
    finding.related.append(Related.at(run.first.begin, "checkpoint", "the block is checkpointed here"))
    finding.notes.append("the backward ops use the recomputed tensors, so the gradients are not those of the loss")
    finding.help += filter(None, [cause.help])
    return finding
