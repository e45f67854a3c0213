"""Comparing three results for a compiled region: recorded, compiled again, and those of its graph in float64."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import torch

from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.digest import Digest
from dispatchdbg.model.errors import describe
from dispatchdbg.model.events import Access, Event, Progress, TensorRef
from dispatchdbg.model.findings import Finding, FindingKind, Related, add_once
from dispatchdbg.model.graph import Graph
from dispatchdbg.ops.arguments import dtype_name
from dispatchdbg.regions import settings
from dispatchdbg.regions.call import RegionCall
from dispatchdbg.regions.check import Judgement, RegionCheck
from dispatchdbg.regions.draws import UnmatchedDraws
from dispatchdbg.regions.eager import OpFailed
from dispatchdbg.regions.findings import bad_input, event_at, of_custom_ops, op_error, part_of, wrong_result
from dispatchdbg.regions.single_ops import custom_calls
from dispatchdbg.replay.backward.in_region import CustomBackwards
from dispatchdbg.replay.numerics.kernels import KernelChecker
from dispatchdbg.replay.numerics.state import CheckState
from dispatchdbg.replay.runtime.digests import Digests, beyond_rounding
from dispatchdbg.replay.runtime.memory import Trust
from dispatchdbg.replay.runtime.regions import Prepared, Ran
from dispatchdbg.replay.runtime.replayer import DeviceDied


@dataclass
class RegionVerdict:
    finding: Finding | None = None
    unchecked: Reason | None = None
    unchecked_op: Event | None = None  # inside the region, if that alone was not checked
    note: str | None = None
    divergence: float = 0.0


class RegionChecker:
    """It remembers the forwards that were replayed to their recorded bits, and so drew the run's random numbers."""

    def __init__(self, state: CheckState, kernels: KernelChecker) -> None:
        self._state, self._trace, self._setup, self._replayer = state, state.trace, state.setup, state.replayer
        self._kernels, self._reproduced, self._backwards = kernels, set[int](), CustomBackwards()

    def visit(self, event: Event, failed: bool) -> bool:
        """Whether it was checked. Raises Skipped if it cannot be run at all."""
        state, coverage = self._state, self._state.conclusions.coverage
        nodes = sum(1 for _ in self._replayer.regions.program(event).graph.all_nodes())
        coverage.graph_nodes += nodes * (event.progress != Progress.QUEUED and not event.details.get("captured"))
        prepared = self._replayer.prepare_region(event)
        verdict, digests = (
            (self._rerun_failed(event, prepared), None) if failed else self._run_and_judge(event, prepared)
        )
        if digests:
            state.count(event, digests, prepared.trust, verdict.finding)
        state.propagate(event, digests or Digests({}, [], []), prepared.trust, verdict.finding)
        if verdict.note:
            state.note(event, verdict.note)
        if verdict.finding:
            add_once(state.conclusions.findings, verdict.finding)
        if verdict.unchecked:
            coverage.skip(verdict.unchecked, verdict.unchecked_op or event)
            return False
        state.divergences[event.index] = verdict.divergence
        coverage.checked += 1
        coverage.graph_nodes_checked += nodes
        return True

    def _rerun_failed(self, event: Event, prepared: Prepared) -> RegionVerdict:
        """If no op of its graph fails by itself, its code is run again."""
        self._state.note_cause(event)
        try:
            self._replayer.regions.run_op_by_op(event, prepared.call)
        except OpFailed as failure:
            if failure.violation:
                return RegionVerdict(bad_input(event, prepared.call.graph, failure), Reason.BAD_INPUT)
            return RegionVerdict(op_error(event, prepared.call.graph, failure), Reason.FAILED)
        compiled = self._replayer.regions.compiled(prepared.call)
        self._state.rerun(event, lambda: self._replayer.guarded(event, lambda: compiled.run(prepared.call)))
        return RegionVerdict(unchecked=Reason.FAILED)

    def _run_and_judge(self, event: Event, prepared: Prepared) -> tuple[RegionVerdict, Digests | None]:
        try:
            if "replay" in event.details:  # in a CUDA graph, no mark says that it was this region that failed
                self._replayer.regions.run_op_by_op(event, prepared.call)
            ran = self._replayer.run_region(event, prepared)
        except OpFailed as failure:
            return self._of_failure(event, prepared, failure), None
        except DeviceDied:
            raise
        except Exception as error:
            note = f"raised in the replay: {describe(error)}"
            return RegionVerdict(unchecked=Reason.RAISED_IN_REPLAY, note=note), None
        digests = self._state.bind(event, ran.outputs, set())
        differing = [ref for ref in event.outputs if ref in digests.differing or ref.name not in digests.replayed]
        if digests.matching and not differing:
            self._reproduced.add(event.index)
        return self._replayer.guarded(event, lambda: self._judge(event, prepared, ran, differing)), digests

    def _of_failure(self, event: Event, prepared: Prepared, failure: OpFailed) -> RegionVerdict:
        """An op of the graph cannot run, though the compiled code did."""
        if failure.violation and prepared.trust == Trust.EXACT:
            return RegionVerdict(bad_input(event, prepared.call.graph, failure), Reason.BAD_INPUT)
        cause = describe(failure.__cause__) if failure.__cause__ else "a result that overlaps its input"
        reason = Reason.DRIFTED_OUT if failure.violation else Reason.RAISED_IN_REPLAY
        return RegionVerdict(unchecked=reason, note=f"has an op that cannot run by itself: {failure.place.op}, {cause}")

    def _judge(self, event: Event, prepared: Prepared, ran: Ran, differing: list[TensorRef]) -> RegionVerdict:
        """`differing` has the outputs that are not as recorded."""
        call, is_exact = prepared.call, prepared.trust == Trust.EXACT
        if ran.log is None and (call.graph.draws or not is_exact):
            return RegionVerdict(unchecked=Reason.NOT_COMPILED, note=f"ran op by op in the replay: {ran.failure}")
        try:
            if verdict := self._of_inconsistency(event, call, ran):
                return verdict
            check = RegionCheck(call, ran.log)
            judgement = check.judge(ran.outputs)
            if judgement.mismatch:
                return self._of_mismatch(event, prepared, check, judgement, differing)
            verdict = self._of_recorded(event, prepared, ran, check, differing) if is_exact else None
            verdict = verdict or self._of_custom_ops(event, call, ran) or self._of_aliasing(event, check, ran)
            return verdict or RegionVerdict(self._of_backwards(event, call), divergence=judgement.divergence)
        except OpFailed as failure:
            return self._of_failure(event, prepared, failure)
        except UnmatchedDraws:
            return RegionVerdict(unchecked=Reason.UNMATCHED_DRAWS)
        except Exception as error:  # one region that cannot be checked must not cost the rest theirs
            if self._setup.backend(call.device).error():
                raise
            return RegionVerdict(unchecked=Reason.CHECK_FAILED, note=f"could not be checked: {describe(error)}")

    def _of_mismatch(
        self, event: Event, prepared: Prepared, check: RegionCheck, judgement: Judgement, differing: list[TensorRef]
    ) -> RegionVerdict:
        """The replay is wrong. Its compiler may have generated other code than the run's."""
        others = [ref for ref in differing if ref.name in judgement.wrong]
        if prepared.trust == Trust.EXACT and len(others) == len(judgement.wrong) and not self._wrong(check, differing):
            return RegionVerdict(note="was right in the run, but is wrong as it is compiled here")
        is_recorded = prepared.trust == Trust.EXACT and not differing
        finding = wrong_result(event, prepared.call.graph, judgement, is_recorded)
        return RegionVerdict(finding, divergence=judgement.divergence)

    def _wrong(self, check: RegionCheck, refs: list[TensorRef]) -> list[TensorRef]:
        """Those that no tensor within the tolerance could have been recorded as."""
        return [ref for ref in refs if ref.name in check.eager and self._is_wrong(check, ref)]

    def _is_wrong(self, check: RegionCheck, ref: TensorRef) -> bool:
        eager, expectation = check.eager[ref.name], check.expectation(ref.name)
        if (ref.shape, ref.dtype) != (eager.shape, dtype_name(eager.dtype)):
            return True
        return bool(expectation and ref.digest and beyond_rounding(ref.digest, self._right(check, ref), *expectation))

    def _right(self, check: RegionCheck, ref: TensorRef) -> Digest:
        expectation, eager = check.expectation(ref.name), check.eager[ref.name]
        return self._setup.digest(expectation[0].to(eager.dtype) if expectation else eager)

    def _of_recorded(
        self, event: Event, prepared: Prepared, ran: Ran, check: RegionCheck, wrong: list[TensorRef]
    ) -> RegionVerdict | None:
        """The replay is right. Was the run?"""
        while (wrong := self._wrong(check, wrong)) and check.refine():
            pass
        if not wrong or (not check.allow_for_eager() and not (wrong := self._wrong(check, wrong))):
            return None
        if cause := self._other_cause(event, prepared, ran):
            note = f"gave another result in the run than in the replay: either it was compiled wrongly, or {cause}"
            return RegionVerdict(unchecked=Reason.NOT_REPRODUCED, note=note)
        ref, label, eager = wrong[0], check.label(wrong[0].name), check.eager[wrong[0].name]
        recorded = f"{ref}  {ref.digest.summary() if ref.digest else ''}"
        expected = f"{dtype_name(eager.dtype)}{list(eager.shape)}  {self._right(check, ref).summary()}"
        finding = Finding.at(event, FindingKind.WRONG_RESULT, f"{event.name} gave a wrong result in the run: {label}")
        finding.details = [f"recorded  {recorded}", f"expected  {expected}"]
        finding.evidence = {"output": label, "recorded": recorded, "wrong_outputs": [one.name for one in wrong]}
        self._say_why_it_did_not_repeat(finding, event, prepared.call.graph, ran)
        return RegionVerdict(finding)

    def _of_custom_ops(self, event: Event, call: RegionCall, ran: Ran) -> RegionVerdict | None:
        if isinstance(outcome := of_custom_ops(event, call, ran.log), tuple):
            return RegionVerdict(unchecked=outcome[0], unchecked_op=outcome[1])
        return RegionVerdict(outcome) if outcome else None

    def _of_backwards(self, event: Event, call: RegionCall) -> Finding | None:
        """The graph's definition takes a custom backward at its word, so each is compared with its forward."""
        return self._backwards.examine(event, call, self._state.conclusions.notes) if call.tangents else None

    def _of_inconsistency(self, event: Event, call: RegionCall, ran: Ran) -> RegionVerdict | None:
        if call.graph.is_built_in or event.device in self._setup.cpu_fallback:
            return None
        for place, inner in custom_calls(call, ran.log):
            if finding := self._kernels.consistency(event_at(event, call.graph, place), inner):
                finding.related.append(part_of(event))
                finding.evidence["stage"] = "kernel"
                return RegionVerdict(finding)
        return None

    def _say_why_it_did_not_repeat(self, finding: Finding, event: Event, graph: Graph, ran: Ran) -> None:
        if ran.failure:
            finding.notes.append(f"it could not be narrowed down: {ran.failure}")
        elif missing := _missing_passes(graph):
            finding.notes.append(f"compiled again without the program's {missing[0]}, it is right")
            finding.help.append("to find the ops that go wrong, pass the code that sets that pass with --import")
        elif difference := self._setup.differences.get(event.device or ""):
            finding.notes.append(f"compiled again on another set-up, it is right: {difference}")
            finding.help.append("bisect on the recorded machine to find the ops that go wrong")
        else:
            finding.notes.append(
                "compiled again from its graph, it is right: suspect a stale cache, a pass on dynamo's graph, "
                "a nested_compile_region, which the stored graph holds inline, or code that depends on timing"
            )

    def _other_cause(self, event: Event, prepared: Prepared, ran: Ran) -> str | None:
        call = prepared.call
        # The numbers were surely the same only if the replay repeated the forward, or lacks a custom pass.
        is_same_code = not (self._setup.differences.get(event.device or "") or (ran.log and ran.log.has_own_generators))
        is_explained = event.forward in self._reproduced if call.tangents is not None else False
        if call.graph.draws and not (is_same_code and (is_explained or _missing_passes(call.graph))):
            return "it drew other random numbers"
        if call.tangents is not None:
            for at, (now, then) in enumerate(zip(prepared.originals, call.inputs, strict=True)):
                if torch.is_tensor(now) and at not in call.graph.mutated and not torch.equal(now, then):
                    return "an input of its forward was changed before its backward"
        return self._state.classifier.other_inputs(event)

    def _of_aliasing(self, event: Event, check: RegionCheck, ran: Ran) -> RegionVerdict | None:
        """Sharing memory, or not, changes no value until one of the two tensors is written."""
        if not (found := check.aliasing(ran.outputs)):
            return None
        *names, shares = found
        text = check.aliasing_text(*found)
        storages = [ref.storage for ref in (*event.inputs, *event.outputs) if ref.name in names]
        if not (writer := self._next_write(event, storages)):
            return RegionVerdict(note=f"{text}; neither was written afterwards")
        finding = Finding.at(event, FindingKind.WRONG_RESULT, f"{event.name} {text}")
        finding.evidence = {"output": check.label(names[0]), "aliasing": names}
        effect = "changes both" if shares else "should have changed both"
        finding.related.append(
            Related.at(writer, "symptom", f"{writer.name} then writes one of the two, which {effect}")
        )
        return RegionVerdict(finding)

    def _next_write(self, event: Event, storages: list[int]) -> Event | None:
        def writes(batch: pa.RecordBatch) -> pa.Array:
            refs = batch["inputs"].flatten()
            hit = pc.is_in(refs.field("storage"), pa.array(storages, pa.int64()))
            return pc.is_in(batch["index"], batch["index"].take(pc.list_parent_indices(batch["inputs"]).filter(hit)))

        for later in self._trace.where(["inputs"], writes, after=event.index):
            if any(ref.storage in storages and ref.access in (Access.WRITE, Access.UPDATE) for ref in later.inputs):
                return later
        return None


def _missing_passes(graph: Graph) -> list[str]:
    return [name for name in graph.custom_passes if name not in settings.custom_passes()]
