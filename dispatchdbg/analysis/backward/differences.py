"""Why an op gave another result in a recomputation than in the first run."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

from dispatchdbg.analysis import flow
from dispatchdbg.analysis.backward.accesses import RUNNING_STATISTICS
from dispatchdbg.analysis.selection import matching
from dispatchdbg.model import traits
from dispatchdbg.model.events import Access, Event, Kind, Role, Source, TensorRef, is_floating
from dispatchdbg.model.findings import Related
from dispatchdbg.store.reader import Trace
from dispatchdbg.store.values import ValueSource

_FAR = 0.05  # of a tensor's norm. No choice of kernel, order of summing or precision moves a result that much
ROUNDING = 1e-5
CHANGES_BEFORE_BACKWARD = "look for what the block reads that changes before backward: a loop variable, a flag, a cache"
_DRAWS_AGAIN = "keep preserve_rng_state=True, and save and restore any generator of your own inside the block"


@dataclass
class Cause:
    text: str
    help: str | None = None
    related: list[Related] = field(default_factory=list)


def is_far(first: TensorRef, second: TensorRef, share: float = _FAR) -> bool:
    ours, theirs = first.any_digest, second.any_digest
    if not (ours and theirs):
        return False
    if first.numel != second.numel or (ours.nan, ours.inf) != (theirs.nan, theirs.inf):
        return True
    if not is_floating(first.dtype):
        return ours.hash != theirs.hash
    total, largest = max(ours.abs_sum, theirs.abs_sum), max(map(abs, (ours.min, ours.max, theirs.min, theirs.max)))
    norm = math.sqrt(total / math.sqrt(max(first.numel, 1)) * math.sqrt(total * largest))  # between two bounds of it
    moved = max(abs(ours.probe_a - theirs.probe_a), abs(ours.probe_b - theirs.probe_b))
    is_comparable = first.shape == second.shape  # the probes depend on the order of the elements
    return (is_comparable and moved > share * norm) or abs(ours.abs_sum - theirs.abs_sum) > share * total


def results(event: Event) -> list[TensorRef]:
    names = {str(one) for one in traits.scratch(event.op or "")} | set(RUNNING_STATISTICS)
    return [ref for ref in event.outputs if ref.any_digest and ref.name not in names]


def same_results(first: Event, again: Event) -> list[tuple[TensorRef, TensorRef]]:
    """Those that both calls have. Attention, for one, leaves out its logsumexp where no gradient is wanted."""
    earlier = {ref.name: ref for ref in results(first)}
    return [(earlier[ref.name], ref) for ref in results(again) if ref.name in earlier]


def ends_far(first: Event, again: Event, share: float = _FAR) -> bool:
    """An index or a mask that an op takes from floats may flip by their rounding, so it proves nothing."""
    decides = any(is_floating(ref.dtype) for ref in again.inputs if ref.is_read)
    pairs = same_results(first, again)
    return any(is_far(*pair, share) for pair in pairs if is_floating(pair[0].dtype) or not decides)


class Causes:
    """Each method gives None if nothing but the kernel differs, which need not repeat bit for bit."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    @cached_property
    def _values(self) -> ValueSource | None:
        return self._trace.value_source()

    def of_the_call(self, first: Event, again: Event) -> Cause | None:
        """Those that hold whatever values the inputs have."""
        earlier = {ref.name: ref for ref in first.outputs}
        for after in again.outputs:
            if (before := earlier.get(after.name, after)).dtype != after.dtype:
                advice = "run the recomputation under the autocast state of the forward, as torch.amp.custom_bwd does"
                return Cause(f"it ran in {before.dtype} the first time, and in {after.dtype} now", advice)
        states = [self._generator_state(event) for event in (first, again)]
        if all(states) and states[0] != states[1]:
            return Cause("it draws other random numbers, from another state of the generator", _DRAWS_AGAIN)
        return None

    def _generator_state(self, event: Event) -> bytes | None:
        """A random op's is stored just before it. Attention counts as random even with no dropout."""
        arguments = event.arguments
        if ("attention" in (event.op or "") and not arguments.get("dropout_p")) or arguments.get("dropout") == 0:
            return None
        stored = next(matching(self._trace, thread=event.thread, backward=True, before=event.index), None)
        if not (stored and stored.kind == Kind.VALUE and stored.details.get("source") == Source.GENERATOR):
            return None
        pieces = self._values.pieces(stored.index, stored.details["stop"]) if self._values else None
        return b"".join(pieces) if pieces else None

    def of_the_inputs(self, first: Event, again: Event, block: Collection[int]) -> Cause | None:
        """For an op whose inputs no recomputed op has made differently. `block` has the indices of both runs' ops."""
        far = ends_far(first, again)
        if (far or ends_far(first, again, ROUNDING)) and (cause := _of_the_arguments(first, again, far)):
            return cause
        updated = [ref for ref in again.inputs if ref.name in RUNNING_STATISTICS and ref.access == Access.UPDATE]
        pairs = [
            pair for pair in zip(first.inputs, again.inputs, strict=False) if pair[1].is_read and pair[1] not in updated
        ]
        sources = [(ref.name, self._source(first, before), self._source(again, ref)) for before, ref in pairs]
        for name, (reader, before), (rereader, after) in sources:
            write = self._write_between(after, reader, rereader) if before.storage == after.storage else None
            # The block's own write may be meant to leave things as they are, as that of `max_norm` is.
            if write and (write.index not in block or ends_far(first, again, ROUNDING)):
                writer = "numpy, or other code that shares its memory," if write.kind == Kind.VALUE else write.name
                advice = "change it only after backward, or have the block work on a copy"
                related = [Related.at(write, "write", f"{writer} changed it")]
                return Cause(f"its input `{name}` was changed since the first run", advice, related)
        if not far:
            return None
        for source in sources:
            if cause := self.of_another_tensor(*source):
                return cause
        return None if again.role == Role.COMPUTE else Cause("its inputs are the same, so it has state of its own")

    def _source(self, event: Event, ref: TensorRef) -> tuple[Event, TensorRef]:
        """Before the casts and copies that led to it, since autocast and offloading make those in one run alone."""
        made = flow.producer(self._trace, event, ref)
        if made and made.kind == Kind.OP and traits.is_copy(made.op or ""):
            read = [one for one in made.inputs if one.is_read]
            if len(read) == 1 and made.outputs[0].name[0].isdigit():
                return self._source(made, read[0])
        return event, ref

    def _write_between(self, ref: TensorRef, reader: Event, rereader: Event) -> Event | None:
        """The last one, unless it left what the first run read."""
        later, earlier = (self._last_write(ref, event) for event in (rereader, reader))
        if not later or later[0].index < reader.index:
            return None
        if later[1] is None:
            return later[0] if later[0].details.get("changed") or (earlier and earlier[1]) else None
        if earlier and earlier[1] and earlier[1].digest and earlier[1].digest == later[1].digest:
            return None
        return None if traits.is_collective(later[0].op or "") else later[0]

    def _last_write(self, ref: TensorRef, event: Event) -> tuple[Event, TensorRef | None] | None:
        changes = flow.changes(self._trace, ref, event.index)
        return next((one for one in changes if one[1] or one[0].details["source"] == Source.SHARED), None)

    def of_another_tensor(
        self, name: str, before: tuple[Event, TensorRef], after: tuple[Event, TensorRef]
    ) -> Cause | None:
        if before[1].storage == after[1].storage and before[1].offset == after[1].offset:
            return None
        writes = [self._last_write(ref, event) for event, ref in (before, after)]
        if writes[1] and writes[1][0].role == Role.ALLOCATE:
            allocation = Related.at(writes[1][0], "origin", "it was allocated here, and not written")
            advice = "an op that selective checkpointing saves is not run again, so it must return what it writes"
            return Cause(f"its input `{name}` is a buffer that the recomputation never filled", advice, [allocation])
        digests = [write[1].digest if write and write[1] else None for write in writes]
        if digests[0] and digests[0] == digests[1] and before[1].offset == after[1].offset:
            return None
        related = [
            Related.at(write[0], "origin", f"{when}, it came from {write[0].name}")
            for when, write in zip(("the first time", "now"), writes, strict=True)
            if write
        ]
        return Cause(f"its input `{name}` is another tensor than in the first run", CHANGES_BEFORE_BACKWARD, related)


def _of_the_arguments(first: Event, again: Event, far: bool) -> Cause | None:
    """Near results count only with another real number, since a flag may just choose a kernel that rounds otherwise."""
    if far and len(first.inputs) != len(again.inputs):
        return Cause(
            f"the number of its tensors was {len(first.inputs)} the first time, and is {len(again.inputs)} now",
            CHANGES_BEFORE_BACKWARD,
        )
    ours, theirs = first.arguments, again.arguments
    for name in (name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)):
        if far or all(isinstance(one.get(name), float) for one in (ours, theirs)):
            text = f"its argument `{name}` was {ours.get(name)} the first time, and is {theirs.get(name)} now"
            return Cause(text, CHANGES_BEFORE_BACKWARD)
    return None
