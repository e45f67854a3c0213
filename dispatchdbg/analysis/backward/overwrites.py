"""A custom backward or a hook that writes into its incoming gradient, while another branch still holds it.

Autograd hands one tensor to both operands of an addition. The writer may return that tensor, and then some later reads
of it are right. So the proof is a count: more nodes take it in than the writer's own result can have reached.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from dispatchdbg.analysis import flow
from dispatchdbg.analysis.backward.accesses import Accesses
from dispatchdbg.analysis.backward.spans import Spans
from dispatchdbg.model import traits
from dispatchdbg.model.events import Boundary, Event, Kind, Phase, TensorRef
from dispatchdbg.model.findings import Finding, FindingKind, Related
from dispatchdbg.model.overlap import share_bytes
from dispatchdbg.store.reader import Trace

_MOST_ALIKE = 4  # writes from one line of one module that are followed
_MOST_DEPTH = 8
# The backward of these hands its gradient, or views of it, to each operand with no op.
_PASS_ON = frozenset(["add", "sub", "rsub", "cat", "stack", "clone", "copy", "_to_copy", "sum", "constant_pad_nd"])
# That of these computes with it, and hands it to `self` too.
_PASS_TO_SELF = frozenset({
    "addmm", "addmv", "addbmm", "baddbmm", "addr", "addcmul", "addcdiv", "index_add", "scatter_add", "index_put",
    "_index_put_impl", "put", "fmod", "remainder", "frac",
})  # fmt: skip
_NOT_A_NODE = frozenset({"clone", "isnan", "ne"})  # `retain_grad` and anomaly mode read what passes by


class _Write(NamedTuple):
    event: Event
    ref: TensorRef
    writer: str
    over: int  # the index from which on reads are those of others
    allowed: float  # how many nodes may take in what it returned


def examine(trace: Trace, spans: Spans, accesses: Accesses) -> Iterator[Finding]:
    search = _Search(trace, spans, accesses)
    for write in (*search.in_functions(), *search.in_hooks()):
        if len(readers := search.readers(write)) > write.allowed:
            yield _finding(write, readers[-1])


class _Search:
    def __init__(self, trace: Trace, spans: Spans, accesses: Accesses) -> None:
        self._trace, self._spans, self._accesses, self._seen = trace, spans, accesses, Counter[object]()

    def _is_new(self, key: object) -> bool:
        self._seen[key] += 1
        return self._seen[key] <= _MOST_ALIKE

    def _changes(self, position: int, last: int) -> tuple[Event, TensorRef] | None:
        """The op of a write, unless the storage ends with the values that it had, as after a clamp that cut nothing."""
        writes, indices = self._accesses.writes, self._accesses.rows["index"]
        storage, row = int(writes["storage"][position]), writes["row"][position]
        before = int(self._accesses.last_writes(storage, row))
        if before >= 0 and any(all(writes[one][before] == writes[one][last] for one in names) for names in _SAME):
            return None
        event = self._trace.event(int(indices[row]))
        ref = next((ref for ref in event.outputs if ref.storage == storage), None)
        return (event, ref) if ref else None

    def in_functions(self) -> Iterator[_Write]:
        writes = self._accesses.writes
        for call in self._spans.calls:
            begin, end = call.backward
            inside = self._accesses.within(writes, begin.index, end.index)
            for incoming in begin.inputs:
                own = inside[writes["storage"][inside] == incoming.storage]
                if (
                    len(own)
                    and self._is_new((begin.module, *begin.stack))
                    and (found := self._changes(own[0], own[-1]))
                ):
                    returned = {ref.name for ref in end.inputs if ref.storage == incoming.storage}
                    inputs = [ref for ref in call.differentiable if ref.name in returned]
                    allowed = sum(self._takers_behind(call.forward.begin, ref, 0) for ref in inputs)
                    yield _Write(*found, f"the backward of {call.name}", end.index, allowed)

    def in_hooks(self) -> Iterator[_Write]:
        accesses, writes, rows = self._accesses, self._accesses.writes, self._accesses.rows
        for position in (writes["in_place"] & accesses.in_hook[writes["row"]]).nonzero()[0]:
            row = writes["row"][position]
            made = writes["row"][before := int(accesses.last_writes(writes["storage"][position], row))]
            is_incoming = before >= 0 and rows["backward"][made] and not accesses.in_hook[made]
            lines = (rows["line"][row], rows["line"][accesses.row_of(forward := int(rows["forward"][row]))])
            if is_incoming and self._is_new(lines) and (found := self._changes(position, position)):
                yield _Write(*found, "a hook", found[0].index, self._takers(self._trace.event(forward), 0))

    def _takers_behind(self, event: Event, ref: TensorRef, depth: int) -> float:
        made = next((earlier for earlier, written in flow.changes(self._trace, ref, event.index) if written), None)
        return self._takers(made, depth + 1) if made and made.phase != Phase.OPTIMIZER else 1

    def _takers(self, forward: Event, depth: int) -> float:
        """At most how many nodes read a gradient that is handed to this op's node."""
        name = traits.base_name(forward.op or "")
        if self._spans.around(Boundary.FORWARD, forward):
            return 1
        if depth > _MOST_DEPTH or forward.kind != Kind.OP:
            return math.inf
        size = max((ref.numel for ref in forward.outputs), default=0)
        if name in _PASS_ON or not forward.computes:
            return max(sum(self._takers_behind(forward, ref, depth) for ref in forward.inputs), 1)
        passed = [ref for ref in forward.inputs if name in _PASS_TO_SELF and ref.name == "self" and ref.numel == size]
        return 1 + sum(self._takers_behind(forward, ref, depth) for ref in passed)

    def readers(self, write: _Write) -> list[Event]:
        """One op for each time that a node, or the sum of two gradients, takes in the written bytes."""
        accesses, rows, found = self._accesses, self._accesses.rows, dict[object, Event]()
        later = accesses.reads["row"][accesses.reads["storage"] == write.ref.storage]
        for row in dict.fromkeys(later[later > accesses.row_of(write.over)].tolist()):
            if not rows["backward"][row]:
                break
            event = self._trace.event(int(rows["index"][row]))
            refs = [ref for ref in event.inputs if ref.storage == write.ref.storage and ref.is_read]
            refs = [ref for ref in refs if share_bytes(flow.view_of(ref), flow.view_of(write.ref))]
            name = traits.base_name(event.op or "")
            if not refs or accesses.in_hook[row] or name in _NOT_A_NODE:
                continue
            if self._was_passed_on(write, event):
                break
            if accesses.in_custom_backward[row] and (span := self._spans.around(Boundary.BACKWARD, event)):
                found.setdefault(span.begin.index, event)
            elif name == "add" and event.forward is not None:
                found |= {(event.index, ref.name): event for ref in refs}
            else:
                found.setdefault(("node", event.forward), event)
            if any(ref.storage == write.ref.storage for ref in event.outputs):
                break
        return list(found.values())

    def _was_passed_on(self, write: _Write, reader: Event) -> bool:
        """By a custom function in between, which the count of takers knows nothing of."""
        ends = (
            span.end for span in self._spans.of_kind(Boundary.BACKWARD) if write.over < span.end.index < reader.index
        )
        return any(sum(ref.storage == write.ref.storage for ref in end.inputs) for end in ends)


_SAME = (("hash",), ("min", "max"))  # the hash depends on the layout too


def _finding(write: _Write, reader: Event) -> Finding:
    message = f"{write.event.name} in {write.writer} overwrites its incoming gradient, which another branch still needs"
    finding = Finding.at(write.event, FindingKind.CORRUPTED_TENSOR, message, evidence={"stage": "backward"})
    finding.related.append(
        Related.at(reader, "reader", f"{reader.name} (op {reader.index}) then reads it, in the backward of this line")
    )
    finding.notes.append("autograd hands the same tensor to both sides of an addition, such as a residual connection")
    finding.help.append("compute the result out of place, or clone the incoming gradient first")
    return finding
