"""The worker's side: one side of an event, as bytes in a file or as a summary."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dispatchdbg.analysis import capturing
from dispatchdbg.analysis.selection import with_detail
from dispatchdbg.devices.base import as_bytes
from dispatchdbg.devices.host import memory
from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.errors import TraceError
from dispatchdbg.model.events import CAPTURE, GRAPH, SPARSE, Event, Kind, Role, TensorRef
from dispatchdbg.ops.arguments import DTYPES
from dispatchdbg.replay.runtime.memory import Trust
from dispatchdbg.replay.runtime.replayer import DeviceDied
from dispatchdbg.replay.runtime.setup import Setup
from dispatchdbg.replay.values import summary
from dispatchdbg.replay.values.moments import Moment, moments_of
from dispatchdbg.replay.values.rebuilder import Rebuilder
from dispatchdbg.replay.values.tensors import tensor_over
from dispatchdbg.replay.values.versions import Flaw
from dispatchdbg.store.paths import shown
from dispatchdbg.store.reader import Trace

_MOST_ROWS = 10_000


class Rebuilt(NamedTuple):
    """One tensor. `problem` is a doubt about its values or, with no data, why there are none."""

    data: torch.Tensor | None  # the bytes of its extent, on the CPU
    problem: str | None = None


class ValuesWorker:
    """Owns the Rebuilder, which stays warm from one request to the next."""

    def __init__(self, trace: Trace, setup: Setup) -> None:
        self._trace, self._setup = trace, setup

    @cached_property
    def _rebuilder(self) -> Rebuilder:
        return Rebuilder(self._trace, self._setup)

    @contextlib.contextmanager
    def _event(self, run: str, index: int) -> Iterator[Event]:
        if run != self._trace.info.run:
            raise TraceError(f"another run has replaced {shown(self._trace.path)} since it was opened: load it again")
        with self._trace.on_trust():
            try:
                yield self._trace.event(index)
            except DeviceDied as error:
                raise TraceError(f"the replay killed the device ({error}): replay on the device cpu") from None

    def serve(self, method: str, **arguments: Any) -> dict[str, Any]:
        if method == "rows":
            return self.rows(**arguments)
        return self.write(**arguments) if method == "write" else self.describe(**arguments)

    def rows(self, run: str, index: int, side: str, name: str, limit: float | None) -> dict[str, Any]:
        """Those of one tensor that hold a NaN, an Inf or a magnitude above the limit, unless all or very many do."""
        with self._event(run, index) as event:
            (ref,) = (ref for ref in getattr(event, side) if ref.name == name)
            data, problem = self._side(event, [ref], side == "outputs").get(name, Rebuilt(None))
        rows = [] if data is None or problem else summary.rows_beyond(tensor_over(ref, data), limit)
        return {"rows": rows if len(rows) < min(ref.shape[0], _MOST_ROWS) else []}

    def write(self, run: str, index: int, side: str, file: str) -> dict[str, Any]:
        """Writes the bytes of the tensors that could be rebuilt, one after another."""
        answers = {}
        with self._event(run, index) as event, Path(file).open("wb") as sink:
            for name, (data, problem) in self._side(event, getattr(event, side), side == "outputs").items():
                if data is not None and len(data):
                    sink.write(memory(data.data_ptr(), len(data)))
                answers[name] = {"is_there": data is not None, "problem": problem}
        return {"tensors": answers, "replayed": self._rebuilder.replayed}

    def describe(self, run: str, index: int, most: int) -> dict[str, Any]:
        """Lines about the first few tensors of each side, and about each op inside a compiled region."""
        answer: dict[str, Any] = {}
        with self._event(run, index) as event:
            for side in ("inputs", "outputs"):
                refs = getattr(event, side)[:most]
                rebuilt = self._side(event, refs, side == "outputs")
                answer[side] = {ref.name: _summarized(ref, *rebuilt[ref.name]) for ref in refs if ref.name in rebuilt}
            answer["inside"] = self._inside(event) if GRAPH in event.details and "captured" not in event.details else []
        return answer

    def _side(self, event: Event, refs: list[TensorRef], is_output: bool) -> dict[str, Rebuilt]:
        """A sparse tensor has no entry, since its parts follow it."""
        if (outer := event.details.get("within")) is not None:
            raise TraceError(
                f"{event.name} ({event.place}) is a part of op {outer}, which is replayed whole: ask for that"
            )
        results, choices = {}, {}
        for ref in (ref for ref in refs if ref.traits != SPARSE):
            if not ref.storage or ref.dtype not in DTYPES:
                results[ref.name] = Rebuilt(None, f"a {ref.traits or ref.dtype} tensor has no plain memory to rebuild")
            elif ref.extent[1] > ref.nbytes:
                results[ref.name] = Rebuilt(None, "its storage had been freed or shrunk: ask an op that reads it")
            elif not ref.numel:
                results[ref.name] = Rebuilt(torch.empty(0, dtype=torch.uint8))
            elif "captured" not in event.details:
                results[ref.name] = Rebuilt(None, self._never_stored(ref))
                choices[ref] = moments_of(self._trace, event, ref, is_output=is_output)
        if "captured" in event.details:
            results |= self._in_graph(
                event, [ref for ref in refs if ref.name not in results and ref.storage], is_output
            )
        while pending := {ref: moments.pop(0) for ref, moments in choices.items() if moments}:
            for ref, (one, is_final) in self._at_moments(event, pending).items():
                if is_final or results[ref.name].data is None:
                    results[ref.name] = one
                choices[ref] = [] if is_final else choices[ref]
        return {ref.name: results[ref.name] for ref in refs if ref.name in results}

    def _at_moments(self, event: Event, moments: dict[TensorRef, Moment]) -> dict[TensorRef, tuple[Rebuilt, bool]]:
        """With each, whether no other moment could do better."""
        together, results = defaultdict(list), {}
        for ref, moment in moments.items():
            together[moment.event].append(ref)
        for index, refs in sorted(together.items()):
            with self._rebuilder.at(index, refs):
                for ref in refs:
                    caveat = moments[ref].caveat
                    one = self._take(event, ref, may_be_unwritten=bool(caveat))
                    is_final = one.data is not None and not one.problem
                    results[ref] = (one._replace(problem=caveat) if is_final else one), is_final
        return results

    def _take(self, event: Event, ref: TensorRef, *, may_be_unwritten: bool = False) -> Rebuilt:
        rebuilder = self._rebuilder
        flaw, was_written = rebuilder.flaw_of(ref), rebuilder.has(ref)
        if flaw and flaw.trust == Trust.LOST:
            return Rebuilt(None, self._lost(event, flaw))
        if not (was_written or may_be_unwritten):
            return Rebuilt(None, self._never_stored(ref))
        tensor = rebuilder.replayer.memory.tensor(ref)
        data = as_bytes(tensor.untyped_storage())[slice(*ref.extent)].to("cpu", copy=True)
        if ref.digest and was_written:  # it settles the matter, whatever came before
            is_same = self._setup.digest(tensor).hash == ref.digest.hash
            flaw = None if is_same else flaw or Flaw(Trust.DRIFTED, event, is_far=True)
        return Rebuilt(data if was_written else data.zero_(), flaw and self._drifted(flaw))

    def _in_graph(self, event: Event, refs: list[TensorRef], is_output: bool) -> dict[str, Rebuilt]:
        """An op that a CUDA graph captured did not run then. It gives the values of the graph's first replay."""
        replays = with_detail(self._trace, CAPTURE)
        replay = next(
            (one for one in replays if one.details[CAPTURE][0] <= event.index <= one.details[CAPTURE][1]), None
        )
        if replay is None or not event.computes:
            why = "never replayed" if event.computes else "replayed with no view ops: ask an op that reads it"
            raise TraceError(f"{event.name} ({event.place}) was captured in a CUDA graph, which was {why}")
        results = dict.fromkeys(
            (ref.name for ref in refs), Rebuilt(None, "an earlier op of its graph was not replayed")
        )

        def take(is_due: bool) -> None:
            results.update({ref.name: self._take(event, ref) for ref in refs if is_due})

        def visit(captured: Event) -> None:
            take(captured.index == event.index and not is_output)
            self._rebuilder.run(captured)
            take(captured.index == event.index and is_output)

        with self._rebuilder.at(replay.index, [], visit):
            return results

    def _inside(self, event: Event) -> list[list[str]]:
        from dispatchdbg.replay.values.inside import ops_inside

        rows: list[list[str]] = []
        with self._rebuilder.at(event.index, [], lambda _: rows.extend(ops_inside(self._rebuilder.replayer, event))):
            return rows

    def _never_stored(self, ref: TensorRef) -> str:
        if ref.name.startswith("saved["):
            return "the compiled forward saved it, and a replay runs that forward whole: see its ops with show --values"
        return "no recorded op computed or read it, so it was not stored: ask an op that reads it"

    def _lost(self, event: Event, flaw: Flaw) -> str:
        source, files = flaw.event, self._trace.files
        if source.kind == Kind.VALUE:
            if source.details.get("dropped"):
                advice = capturing.advice(self._trace, event) or "record with a larger --max-size"
                return (
                    f"it depends on a tensor that did not fit in the trace (first read at {source.location}): {advice}"
                )
            state = "lacks" if files.values.exists() else "is missing, and has"
            return f"{shown(files.values)} {state} a tensor that it depends on: restore the whole file, or record again"
        _, what, remedy = (flaw.reason or Reason.NOT_STORED).value
        if flaw.reason in (Reason.CUSTOM_OP, Reason.KERNEL):
            remedy = "give the file or module that defines it to --import, or to load(imports=...)"
        elif source.role == Role.OPAQUE and GRAPH not in source.details:
            remedy = "its results are stored only when an op reads them, so ask such an op"
        subject = "the op" if source.index == event.index else f"it depends on {source.name} ({source.place}), which"
        return f"{subject} cannot be replayed ({what}): {remedy or 'ask for its inputs'}"

    def _drifted(self, flaw: Flaw) -> str:
        source, how = flaw.event, "far from" if flaw.is_far else "close to"
        difference = self._setup.differences.get(source.device or "cpu")
        return (
            f"its bits are not the recorded ones, and are {how} them; the replay first differs at {source.name} "
            f"({source.place}){f': {difference}' if difference else ''}"
        )


def _summarized(ref: TensorRef, data: torch.Tensor | None, problem: str | None) -> dict[str, object]:
    return {"lines": [] if data is None else summary.of(tensor_over(ref, data)), "problem": problem}
