"""The stretches of a trace between two boundaries: custom forwards and backwards, and checkpointed blocks."""

import bisect
from collections import defaultdict
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from dispatchdbg.analysis.selection import is_computing, matching
from dispatchdbg.model.events import BEGIN, Boundary, Event, Kind, TensorRef
from dispatchdbg.store.reader import Trace


class Span(NamedTuple):
    begin: Event
    end: Event

    def holds(self, event: Event) -> bool:
        return self.begin.index < event.index < self.end.index and event.thread == self.begin.thread


class FunctionCall(NamedTuple):
    """A custom function's forward, and one run of its backward."""

    forward: Span
    backward: Span

    @property
    def name(self) -> str:
        return str(self.forward.begin.details.get("function"))

    @property
    def differentiable(self) -> list[TensorRef]:
        wanted = self.forward.begin.details.get("differentiable", ())
        return [ref for ref in self.forward.begin.inputs if ref.name in wanted]


class Spans:
    """Those whose two boundaries are both in the trace."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        begun: dict[int, Event] = {}
        self.by_begin: dict[int, Span] = {}
        for event in matching(trace, kind=Kind.BOUNDARY):
            if event.op != Boundary.END:
                begun[event.index] = event
            elif begin := begun.pop(event.details.get(BEGIN, -1), None):
                self.by_begin[begin.index] = Span(begin, event)
        self._of_kind: dict[str | None, list[Span]] = defaultdict(list)
        for _, span in sorted(self.by_begin.items()):
            self._of_kind[span.begin.op].append(span)
        self.calls = [FunctionCall(*pair) for pair in self.with_first_runs(Boundary.BACKWARD)]

    def of_kind(self, kind: Boundary) -> list[Span]:
        return self._of_kind[kind]

    def with_first_runs(self, kind: Boundary) -> list[tuple[Span, Span]]:
        """Each backward or each recomputation, after the span that it belongs to."""
        later = self.of_kind(kind)
        return [(self.by_begin[one.begin.forward], one) for one in later if one.begin.forward in self.by_begin]

    def inside(self, kind: Boundary, span: Span) -> list[Span]:
        spans = self.of_kind(kind)
        start, stop = (bisect.bisect_right(spans, one.index, key=_begin) for one in span)
        return [one for one in spans[start:stop] if span.holds(one.begin)]

    def around(self, kind: Boundary, event: Event) -> Span | None:
        """The innermost, for kinds that do not nest deeply."""
        spans = self.of_kind(kind)
        stop = bisect.bisect_left(spans, event.index, key=_begin)
        return next((one for one in reversed(spans[max(stop - _MOST_NESTED, 0) : stop]) if one.holds(event)), None)

    def ops(self, span: Span) -> list[Event]:
        """Its computing ops, without a recomputation that it set off by reading a saved tensor."""

        def test(batch: pa.RecordBatch) -> pa.Array:
            computes = is_computing(batch)
            return pc.and_(computes, pc.equal(batch["thread"], span.begin.thread or ""))

        nested = self.inside(Boundary.RECOMPUTATION, span)
        events = self._trace.where(["role", "thread"], test, after=span.begin.index, before=span.end.index)
        return [event for event in events if not any(one.holds(event) for one in nested)]


_MOST_NESTED = 8


def _begin(span: Span) -> int:
    return span.begin.index
