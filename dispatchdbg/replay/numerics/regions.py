"""Comparing three results for a compiled region: recorded, compiled again, and those of its graph in float64."""

from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import torch

from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.digest import Digest
from dispatchdbg.model.errors import describe
from dispatchdbg.model.events import Access, Event, TensorRef
from dispatchdbg.model.findings import Finding, FindingKind, Related
from dispatchdbg.model.graph import Graph
from dispatchdbg.ops.arguments import dtype_name
from dispatchdbg.ops.call import Outputs
from dispatchdbg.regions import settings
from dispatchdbg.regions.check import RegionCheck
from dispatchdbg.regions.draws import UnmatchedDraws
from dispatchdbg.regions.eager import EagerRun, OpFailed
from dispatchdbg.regions.findings import bad_input, op_error, wrong_result
from dispatchdbg.replay.runtime.digests import Digests, beyond_rounding
from dispatchdbg.replay.runtime.memory import Trust
from dispatchdbg.replay.runtime.regions import Prepared, Ran
from dispatchdbg.replay.runtime.replayer import DeviceDied, Replayer
from dispatchdbg.replay.runtime.setup import Setup
from dispatchdbg.store.reader import Trace


@dataclass
class RegionVerdict:
    finding: Finding | None = None
    unchecked: Reason | None = None
    note: str | None = None
    divergence: float = 0.0


class RegionChecker:
    """`other_inputs` says why an event's inputs in the run may not have been those of the replay."""

    def __init__(self, trace: Trace, setup: Setup, other_inputs: Callable[[Event], str | None]) -> None:
        self._trace, self._setup, self._other_inputs = trace, setup, other_inputs

    def of_failed(
        self, event: Event, prepared: Prepared, replayer: Replayer, outcomes: dict[int, str | None]
    ) -> RegionVerdict:
        """For a region that failed in the run. If no op of its graph has a bad input, its code is run again."""
        try:
            EagerRun(prepared.call, None).evaluate()
        except OpFailed as failure:
            if failure.violation:
                return RegionVerdict(bad_input(event, prepared.call.graph, failure), Reason.BAD_INPUT)
            return RegionVerdict(op_error(event, prepared.call.graph, failure), Reason.FAILED)
        if event.device not in self._setup.cpu_fallback and event.index != self._trace.info.hang.get("index"):
            try:
                replayer.guarded(event, lambda: replayer.regions.compiled(prepared.call).run(prepared.call))
                outcomes[event.index] = None
            except DeviceDied:
                raise
            except Exception as error:
                outcomes[event.index] = describe(error)
        return RegionVerdict(unchecked=Reason.FAILED)

    def run_and_judge(
        self, event: Event, prepared: Prepared, replayer: Replayer, bind: Callable[[Event, Outputs, set[str]], Digests]
    ) -> tuple[RegionVerdict, Digests | None]:
        try:
            if "replay" in event.details:  # in a CUDA graph, no mark says that it was this region that failed
                EagerRun(prepared.call, None).evaluate()
            ran = replayer.run_region(event, prepared)
        except OpFailed as failure:
            return self._of_failure(event, prepared, failure), None
        except DeviceDied:
            raise
        except Exception as error:
            return RegionVerdict(
                unchecked=Reason.RAISED_IN_REPLAY, note=f"raised in the replay: {describe(error)}"
            ), None
        digests = bind(event, ran.outputs, set())
        differing = [
            (ref, digests.replayed.get(ref.name))
            for ref in event.outputs
            if ref in digests.differing or ref.name not in digests.replayed
        ]
        return replayer.guarded(event, lambda: self._judge(event, prepared, ran, differing)), digests

    def _of_failure(self, event: Event, prepared: Prepared, failure: OpFailed) -> RegionVerdict:
        """An op of the graph cannot run, though the compiled code did."""
        if failure.violation and prepared.trust == Trust.EXACT:
            return RegionVerdict(bad_input(event, prepared.call.graph, failure), Reason.BAD_INPUT)
        cause = describe(failure.__cause__) if failure.__cause__ else "a result that overlaps its input"
        reason = Reason.DRIFTED_OUT if failure.violation else Reason.RAISED_IN_REPLAY
        return RegionVerdict(unchecked=reason, note=f"has an op that cannot run by itself: {failure.place.op}, {cause}")

    def _judge(
        self, event: Event, prepared: Prepared, ran: Ran, differing: list[tuple[TensorRef, Digest | None]]
    ) -> RegionVerdict:
        """`differing` has the outputs that are not as recorded, each with its digest in the replay."""
        call = prepared.call
        if ran.log is None and (call.graph.draws or prepared.trust != Trust.EXACT):
            return RegionVerdict(unchecked=Reason.NOT_COMPILED, note=f"ran op by op in the replay: {ran.failure}")
        try:
            check = RegionCheck(call, ran.log)
            judgement = check.judge(ran.outputs)
            if judgement.mismatch:
                is_recorded = prepared.trust == Trust.EXACT and not differing
                return RegionVerdict(
                    wrong_result(event, call.graph, judgement, is_recorded), divergence=judgement.divergence
                )
            verdict = (
                self._of_recorded(event, prepared, ran, check, differing) if prepared.trust == Trust.EXACT else None
            )
            return verdict or self._of_aliasing(event, check, ran) or RegionVerdict(divergence=judgement.divergence)
        except OpFailed as failure:
            return self._of_failure(event, prepared, failure)
        except UnmatchedDraws:
            return RegionVerdict(unchecked=Reason.UNMATCHED_DRAWS)
        except (RuntimeError, MemoryError, LookupError, TypeError, AttributeError) as error:
            if self._setup.backend(call.device).error():
                raise
            return RegionVerdict(unchecked=Reason.CHECK_FAILED, note=f"could not be checked: {describe(error)}")

    def _of_recorded(
        self, event: Event, prepared: Prepared, ran: Ran, check: RegionCheck,
        differing: list[tuple[TensorRef, Digest | None]],
    ) -> RegionVerdict | None:  # fmt: skip
        """The replay is right. Was the run?"""
        wrong = [pair for pair in differing if pair[0].name in ran.outputs]
        while (wrong := [pair for pair in wrong if _is_wrong(check, *pair)]) and check.refine():
            pass
        if not wrong or (
            not check.allow_for_eager() and not (wrong := [one for one in wrong if _is_wrong(check, *one)])
        ):
            return None
        if cause := self._other_cause(event, prepared, ran):
            note = f"gave another result in the run than in the replay: either it was compiled wrongly, or {cause}"
            return RegionVerdict(unchecked=Reason.NOT_REPRODUCED, note=note)
        (ref, replayed), graph = wrong[0], prepared.call.graph
        label = check.label(ref.name)
        if replayed is None:
            right = ran.outputs[ref.name]
            details = [f"recorded  {ref}", f"expected  {dtype_name(right.dtype)}{list(right.shape)}"]
        else:
            assert ref.digest is not None
            details = [f"recorded  {ref.digest.summary()}", f"expected  {replayed.summary()}"]
        finding = Finding.at(event, FindingKind.WRONG_RESULT, f"{event.name} gave a wrong result in the run: {label}")
        finding.details = details
        finding.evidence = {
            "output": label,
            "recorded": details[0].partition("  ")[2],
            "wrong_outputs": [one.name for one, _ in wrong],
        }
        self._say_why_it_did_not_repeat(finding, event, graph, ran)
        return RegionVerdict(finding)

    def _say_why_it_did_not_repeat(self, finding: Finding, event: Event, graph: Graph, ran: Ran) -> None:
        if ran.failure:
            finding.notes.append(f"it could not be narrowed down: {ran.failure}")
        elif missing := [name for name in graph.custom_passes if name not in settings.custom_passes()]:
            finding.notes.append(f"compiled again without the program's {missing[0]}, it is right")
            finding.help.append("to find the ops that go wrong, pass the code that sets that pass with --import")
        elif difference := self._setup.differences.get(event.device or ""):
            finding.notes.append(f"compiled again on another set-up, it is right: {difference}")
            finding.help.append("bisect on the recorded machine to find the ops that go wrong")
        else:
            finding.notes.append(
                "compiled again from its graph, it is right: suspect a stale cache, a pass on dynamo's graph, "
                "or code that depends on timing"
            )

    def _other_cause(self, event: Event, prepared: Prepared, ran: Ran) -> str | None:
        call = prepared.call
        if call.graph.draws and (
            self._setup.differences.get(event.device or "") or (ran.log and ran.log.has_own_generators)
        ):
            return "it drew other random numbers"
        if call.tangents is not None:
            for at, (now, then) in enumerate(zip(prepared.originals, call.inputs, strict=True)):
                if torch.is_tensor(now) and at not in call.graph.mutated and not torch.equal(now, then):
                    return "an input of its forward was changed before its backward"
        return self._other_inputs(event)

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


def _is_wrong(check: RegionCheck, ref: TensorRef, replayed: Digest | None) -> bool:
    if replayed is None:  # it has another shape or dtype
        return True
    expectation = check.expectation(ref.name)
    return bool(expectation and ref.digest and beyond_rounding(ref.digest, replayed, *expectation))
