"""The worker's side: one replay with no checks, which keeps what the chosen calls and suspects need."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import torch

from dispatchdbg.analysis import flow
from dispatchdbg.analysis.backward.saved import Suspect
from dispatchdbg.analysis.backward.spans import FunctionCall, Span
from dispatchdbg.analysis.selection import is_one_of
from dispatchdbg.devices.base import as_bytes
from dispatchdbg.gradients.judge import Incoming, wide
from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.derivatives import Agreement, Outcome
from dispatchdbg.model.errors import DispatchdbgError, describe
from dispatchdbg.model.events import BEGIN, GRAPH, Boundary, Event, Kind, Progress, Role, Source, Status, TensorRef
from dispatchdbg.ops import domains, reference
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.precision import is_inexact, roundoff
from dispatchdbg.replay.backward.float64 import Step, slots
from dispatchdbg.replay.backward.tape import Tape
from dispatchdbg.replay.backward.verdict import Verdict
from dispatchdbg.replay.runtime.digests import are_close
from dispatchdbg.replay.runtime.memory import Trust
from dispatchdbg.replay.runtime.replayer import Replayer, Skipped
from dispatchdbg.replay.runtime.setup import Setup
from dispatchdbg.store.reader import Trace

_MOST_ELEMENTS = 1 << 27  # of the tensors of one call. Each is held in float64 several times over
_TOO_LARGE = "its tensors are too large to differentiate in float64; --exhaustive takes 8 times as much"


def check(
    trace: Trace, setup: Setup, calls: list[list[int]], suspects: list[list[Any]], start: int, needed: list[int]
) -> dict[str, Any]:
    """A call is the indices of its four boundaries. Gives each call's outcomes, and the suspects that matter."""
    boundaries = [index for call in calls for index in call]
    events = {event.index: event for event in _events(trace, boundaries, start)} if calls else {}
    spans = [(Span(events[one], events[two]), Span(events[three], events[four])) for one, two, three, four in calls]
    replay = _Pass(trace, setup, [FunctionCall(*pair) for pair in spans], [Suspect(*one) for one in suspects])
    try:
        replay.run(_events(trace, needed, start, Kind.VALUE))
    except DispatchdbgError:
        raise
    except Exception as error:
        if os.environ.get("PYTHONDEVMODE"):
            raise
        return {"failure": describe(error)}
    return {"outcomes": replay.outcomes, "confirmed": replay.confirmed}


def _events(trace: Trace, indices: list[int], start: int, *kinds: Kind) -> Iterator[Event]:
    """Those with the indices, and up to the last of them, those of some kinds."""
    wanted = pa.array(indices, pa.int64())

    def test(batch: pa.RecordBatch) -> pa.Array:
        return pc.or_(pc.is_in(batch["index"], wanted), is_one_of(batch["kind"], *kinds))

    return trace.where(["kind"], test, after=start - 1, before=max(indices) + 1)


def _is_rounded(new: torch.Tensor, old: torch.Tensor) -> bool:
    """As when a weight that has unit norm is normalized again."""
    return is_inexact(new.dtype) and torch.allclose(wide(new), wide(old), rtol=4 * roundoff(new.dtype), atol=0)


class _Pass:
    def __init__(self, trace: Trace, setup: Setup, calls: list[FunctionCall], suspects: list[Suspect]) -> None:
        self._trace, self._setup, self._replayer = trace, setup, Replayer(trace, setup)
        self._tapes: dict[int, list[Tape]] = {}  # by the indices of their boundaries
        for tape in map(Tape, calls):
            for boundary in (*tape.call.forward, *tape.call.backward):
                self._tapes.setdefault(boundary.index, []).append(tape)
        self._suspects: dict[int, list[Suspect]] = {}  # by the indices of their forward and backward ops
        for suspect in suspects:
            for index in (suspect.forward, suspect.reader):
                self._suspects.setdefault(index, []).append(suspect)
        self._open: dict[str | None, list[tuple[Event, list[Tape]]]] = {}  # by thread
        self._sizes: dict[int, int] = {}  # by a tape's id
        self._saved: dict[Suspect, torch.Tensor] = {}
        self._unwritten: set[int] = set()
        self.outcomes: dict[int, list[dict[str, Any]]] = {}  # by the index at which a backward begins
        self.confirmed: list[Suspect] = []

    def run(self, events: Iterable[Event]) -> None:
        replayer, last_uses = self._replayer, sorted(flow.last_uses(self._trace).items(), reverse=True)
        for event in events:
            while last_uses and last_uses[-1][0] < event.index:
                replayer.free(last_uses.pop()[1])
            if event.kind == Kind.BOUNDARY:
                self._boundary(event)
            elif event.kind == Kind.VALUE:
                replayer.load(event)
                if event.details.get("source") == Source.SHARED:
                    self._unwritten.difference_update(ref.storage for ref in event.inputs)
                    self._note_host_read(event)
            elif event.kind == Kind.ACCESS:
                self._note_host_read(event)
            elif event.role == Role.ALLOCATE:
                self._unwritten.update(ref.storage for ref in event.outputs)
            elif event.computes:
                self._unwritten.difference_update(ref.storage for ref in event.outputs)
                replayer.step(event, self._visit, lambda _, skipped: self._keep(Step(skipped, None, {})))

    def _taking(self, event: Event) -> list[tuple[Event, Tape]]:
        """The tapes that an event belongs to, each with the boundary that began that part of it."""
        found = []
        for begin, tapes in reversed(self._open.get(event.thread, ())):
            if begin.op == Boundary.RECOMPUTATION:  # reading a saved tensor has set it off
                break
            found += [(begin, tape) for tape in tapes if not tape.obstacle]
        return found

    def _note_host_read(self, event: Event) -> None:
        for begin, tape in self._taking(event):
            if begin.op == Boundary.FORWARD and event.op != "repr":
                tape.host_reads.append(event)

    def _keep(self, step: Step) -> None:
        for begin, tape in self._taking(step.event):
            (tape.forward if begin.op == Boundary.FORWARD else tape.backward).append(step)

    def _has_room(self, tape: Tape, refs: list[TensorRef]) -> bool:
        self._sizes[id(tape)] = self._sizes.get(id(tape), 0) + sum(max(ref.numel, slots(ref)) for ref in refs)
        if self._sizes[id(tape)] > _MOST_ELEMENTS * (8 if self._setup.exhaustive else 1):
            tape.obstacle, tape.forward, tape.backward = _TOO_LARGE, [], []
        return not tape.obstacle

    def _visit(self, event: Event) -> None:
        replayer = self._replayer
        is_kept = any([self._has_room(tape, event.outputs) for _, tape in self._taking(event)])  # noqa: C419  each counts
        if GRAPH in event.details or event.status != Status.RETURNED or event.progress == Progress.STARTED:
            replayer.run_unchecked(event)
            self._keep(Step(event, None, {}))
            return
        call = replayer.prepare(event)
        if domains.violation(call):
            raise Skipped(Reason.BAD_INPUT)
        suspects = self._suspects.get(event.index, ())
        for suspect in (one for one in suspects if one.reader == event.index and one in self._saved):
            if self._matters(event, call, suspect):
                self.confirmed.append(suspect)
        copy = reference.snapshot(call) if is_kept else None
        replayer.keep(event, replayer.execute_with_fallback(event, call))
        if is_kept:
            self._keep(Step(event, copy, self._copies(event.outputs)))
        for suspect in (one for one in suspects if one.forward == event.index):
            self._saved[suspect] = self._bytes(event, suspect.storage, suspect.old).clone()

    def _bytes(self, event: Event, storage: int, argument: str) -> torch.Tensor:
        """Those of an argument, or with no name, of a whole storage."""
        refs = (*event.inputs, *event.outputs)
        ref = next(ref for ref in refs if (ref.name == argument if argument else ref.storage == storage))
        whole = as_bytes(self._replayer.memory.tensor(ref).untyped_storage())
        return whole[slice(*ref.extent)] if argument else whole

    def _matters(self, event: Event, call: Call, suspect: Suspect) -> bool:
        """Whether the backward op gives another result on the bytes that were saved."""
        refs = [ref for ref in event.inputs if ref.storage == suspect.storage]
        now, saved = self._bytes(event, suspect.storage, suspect.new), self._saved.pop(suspect)
        changed, scratch = now.clone(), reference.scratch_names(call)
        results, values = [], []
        for data in (changed, changed, saved):  # twice as it is, since a kernel may not repeat bit for bit
            now.copy_(data)
            values.append(self._copies(refs))
            results.append(self._replayer.guarded(event, call.run_on_copies))
        now.copy_(changed)
        if values[0] and all(_is_rounded(one, values[-1][name]) for name, one in values[0].items()):
            return False
        for name in results[0].keys() - scratch:
            first, again, old = (reference.dense(one[name]).nan_to_num(0.0, 0.0, 0.0) * 1.0 for one in results)
            if float((first - old).abs().sum()) > 4 * float((first - again).abs().sum()):
                return True
        return False

    def _tensors(self, refs: list[TensorRef]) -> Outputs:
        memory = self._replayer.memory
        known = (ref for ref in refs if ref.storage and memory.trust(ref) != Trust.LOST and ref.extent[1] <= ref.nbytes)
        return {ref.name: memory.tensor(ref) for ref in known if ref.storage not in self._unwritten}

    def _copies(self, refs: list[TensorRef]) -> Outputs:
        return {name: reference.to_host(tensor).clone() for name, tensor in self._tensors(refs).items()}

    def _boundary(self, event: Event) -> None:
        stack, tapes = self._open.setdefault(event.thread, []), self._tapes.pop(event.index, [])
        if event.op != Boundary.END:
            stack.append((event, tapes))
        else:
            stack[:] = [one for one in stack if one[0].index < event.details.get(BEGIN, -1)]
        for tape in tapes:
            if not all(ref.storage for ref in event.inputs):
                tape.obstacle = "it takes or gives tensors that are sparse, nested or of a subclass"
            elif not self._has_room(tape, event.inputs):
                pass
            elif event.index == tape.call.forward.begin.index:
                tape.inputs = self._copies(tape.call.differentiable)
            elif event.index == tape.call.forward.end.index:
                tape.outputs = self._copies(event.inputs)
            elif event.index == tape.call.backward.begin.index:
                outputs = {ref.name for ref in tape.call.forward.end.inputs}
                tape.incoming = Incoming.of(self._tensors(refs := [ref for ref in event.inputs if ref.name in outputs]))
                if len(tape.incoming.values) < len(refs):
                    tape.obstacle = "its incoming gradient is not in the trace"
            elif event.index == tape.call.backward.end.index:
                tape.returned = self._copies(event.inputs)
            if event.index == tape.call.backward.end.index:
                self.outcomes[tape.call.backward.begin.index] = [asdict(one) for one in self._judge(tape)]

    def _judge(self, tape: Tape) -> list[Outcome]:
        outcomes = Verdict(tape).outcomes()
        if any(one.agreement == Agreement.WRONG for one in outcomes) and not self._is_as_recorded(tape):
            return [Outcome("", Agreement.UNCHECKED, "the replay does not reproduce its recorded results")]
        return outcomes

    def _is_as_recorded(self, tape: Tape) -> bool:
        """Otherwise a stored result of a kernel may not fit the replay's inputs, or another device drew other masks."""
        steps = [*tape.forward, *tape.backward]
        if self._setup.cpu_fallback and any(step.call is None for step in steps):
            return False
        pairs = (
            (ref, step.outputs[ref.name]) for step in steps for ref in step.event.outputs if ref.name in step.outputs
        )
        scratch = {
            id(step.outputs[name])
            for step in steps
            if step.call
            for name in reference.scratch_names(step.call) & step.outputs.keys()
        }
        return all(
            are_close(ref.digest, self._setup.digest(tensor), ref.numel)
            for ref, tensor in pairs
            if ref.digest and id(tensor) not in scratch
        )
