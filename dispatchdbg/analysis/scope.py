"""The `steps` and `only` of a bisect: which ops are to be checked, and which others a replay must run to reach them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dispatchdbg.analysis import gaps
from dispatchdbg.analysis.selection import as_mask, distinct, is_computing, is_one_of, matching, mentions
from dispatchdbg.analysis.uses import Mask, Uses, field_of
from dispatchdbg.model import patterns
from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.errors import UsageError
from dispatchdbg.model.events import GRAPH_REPLAY, Access, Event, Kind, Role
from dispatchdbg.model.findings import Conclusions, Finding
from dispatchdbg.store.reader import Trace


class Span(NamedTuple):
    """Events that can be replayed on their own. `start` begins a segment."""

    start: int = 0
    stop: int = 2**62


@dataclass(frozen=True)
class Scope:
    steps: str | None = None
    only: list[str] = field(default_factory=list)

    @classmethod
    def parse(cls, steps: str | int | Iterable[int] | None, only: str | Iterable[str] | None) -> Self:
        try:
            return cls(None if steps is None else patterns.steps_text(steps), list(patterns.words(only or ())))
        except (TypeError, ValueError) as error:
            raise UsageError(f"steps={steps!r} is not valid: {error}") from None

    def __bool__(self) -> bool:
        return bool(self.steps or self.only)

    def has_step(self, step: int) -> bool:
        return not self.steps or any(step in wanted for wanted in patterns.step_ranges(self.steps))

    def leaves_out(self, event: Event) -> Reason | None:
        if self.steps and not self.has_step(event.step):
            return Reason.OTHER_STEPS
        if self.only and not (self._names_op(event.op) or self._names_module(event.module)):
            return Reason.LEFT_OUT
        return None

    def _names_op(self, op: str | None) -> bool:
        return any(patterns.names_op(word, op) for word in self.only)

    def _names_module(self, module: str | None) -> bool:
        return any(patterns.names_module(word, module) for word in self.only)

    def _in_steps(self, batch: pa.RecordBatch) -> Mask:
        steps = batch["step"].to_numpy()
        computes = as_mask(is_computing(batch))
        return computes & np.isin(steps, list(filter(self.has_step, np.unique(steps).tolist())))

    def _wanted(self, batch: pa.RecordBatch) -> Mask:
        """With each replay of a CUDA graph, since its ops have names and modules of their own."""
        if not self.only:
            return self._in_steps(batch)
        ops = is_one_of(batch["op"], GRAPH_REPLAY, *filter(self._names_op, distinct(batch["op"])))
        modules = is_one_of(batch["module"], *filter(self._names_module, distinct(batch["module"])))
        return self._in_steps(batch) & (as_mask(ops) | as_mask(modules))

    def spans(self, trace: Trace) -> list[Span]:
        """One for each segment that has an op to check, up to the last such op."""
        # Another thread's op may end one segment after the next has begun, and then the two go together.
        pairs = pairwise(trace.info.segments)
        firsts = sorted({0, *(after["first"] for before, after in pairs if before.get("last", -1) < after["first"])})
        if not self:
            return [Span(*bounds) for bounds in pairwise([*firsts, 2**62])]
        stops: dict[int, int] = {}
        for batch in trace.batches(["index", "kind", "role", "step", "op", "module", "forward"]):
            wanted = self._wanted(batch)
            # A compiled backward is replayed from its forward's inputs.
            forwards = batch["forward"].filter(pa.array(wanted & as_mask(is_one_of(batch["kind"], Kind.LAUNCH))))
            indices = np.sort(np.append(batch["index"].to_numpy()[wanted], forwards.drop_null().to_numpy()))
            starts = np.take(firsts, np.searchsorted(firsts, indices, "right") - 1)
            for start, last in dict(zip(starts.tolist(), indices.tolist(), strict=True)).items():
                stops[start] = max(stops.get(start, 0), last + 1)
        return [Span(*bounds) for bounds in sorted(stops.items())]

    def needed(self, trace: Trace, span: Span) -> set[int] | None:
        """The ops of a span that write what the wanted ones read, directly or not. None if that cannot be told."""
        if not self or any(mentions("captured").all(trace)):
            return None
        storages, ops = set[int](), set[int]()
        for batch in _backward(trace, span):
            roots = self._wanted(batch) | as_mask(is_one_of(batch["kind"], Kind.LAUNCH))
            indices, computes = batch["index"].to_numpy(), as_mask(is_computing(batch))
            uses = Uses.of(batch)
            is_read = as_mask(is_one_of(field_of(batch, "access"), Access.READ, Access.UPDATE)) & ~uses.is_output
            reads, writes = uses.by_row(is_read, len(batch)), uses.by_row(uses.is_output, len(batch))
            for row in np.flatnonzero(computes & (span.start <= indices) & (indices < span.stop))[::-1].tolist():
                if roots[row] or not storages.isdisjoint(writes[row]):
                    ops.add(int(indices[row]))
                    storages.update(reads[row])
        return ops

    def count_in_steps(self, trace: Trace, spans: list[Span] | None = None) -> int:
        """Of the ops that compute, in the whole trace or in some spans."""
        batches = trace.batches(["index", "role", "step"])
        indices = np.concatenate([[], *(batch["index"].to_numpy()[self._in_steps(batch)] for batch in batches)])
        return sum(int(((start <= indices) & (indices < stop)).sum()) for start, stop in spans or [Span()])

    def shows(self, trace: Trace, finding: Finding) -> bool:
        """A cause in another step is shown with its symptom. As with `run`, `only` hides no finding."""
        if finding.step is None or self.has_step(finding.step):
            return True
        if finding.count > 1 and any(finding.step < wanted.stop for wanted in patterns.step_ranges(self.steps or "")):
            return True  # only its first occurrence is known
        places = (matching(trace, index=place.index) for place in finding.related if place.index is not None)
        return any(self.has_step(event.step) for events in places for event in events)

    def apply(self, trace: Trace, found: Conclusions) -> None:
        """Drop the findings of other steps, and say what was left out."""
        self._describe(trace, found)
        if self.steps and (reason := gaps.dropped(trace)) in found.inconclusive_reasons:
            first = min(wanted.start for wanted in patterns.step_ranges(self.steps))
            if reason and first > gaps.last_dropped_step(trace):
                found.inconclusive_reasons.remove(reason)
        if others := [finding for finding in found.findings if not self.shows(trace, finding)]:
            found.findings = [finding for finding in found.findings if finding not in others]
            found.notes += [f"`steps` leaves out a finding in step {one.step}: {one.message}" for one in others]

    def _describe(self, trace: Trace, found: Conclusions) -> None:
        """For the report's last line, with a word on what names nothing."""
        found.left_out += [f"all but steps {self.steps}"] * bool(self.steps)
        found.left_out += [f"all but {','.join(self.only)}"] * bool(self.only)
        if self.steps and not self.count_in_steps(trace):
            table = trace.columns("role", "step")
            ends = pc.min_max(table["step"].filter(is_one_of(table["role"], Role.COMPUTE, Role.OPAQUE))).as_py()
            held = f": it has steps {ends['min']} to {ends['max']}" if ends["min"] is not None else ""
            found.inconclusive_reasons.append(f"the trace has no op that computes in steps {self.steps}{held}")
        if self.only:
            found.inconclusive_reasons += gaps.misspelled(trace, self.only)


EVERYTHING = Scope()


def _backward(trace: Trace, span: Span) -> Iterator[pa.RecordBatch]:
    for number in reversed(range(len(trace.keys))):
        indices = trace.decode(number, ["index"])["index"]
        if indices[0].as_py() < span.stop and indices[-1].as_py() >= span.start:
            yield trace.decode(number, ["index", "kind", "role", "step", "op", "module", "inputs", "outputs"])
