"""Comparing three results for each op of a trace: recorded, replayed, and the reference's."""

from collections.abc import Container, Iterable
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc
import torch

from dispatchdbg.analysis import inputs, muting
from dispatchdbg.analysis.selection import is_one_of
from dispatchdbg.model import traits
from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.digest import Digest
from dispatchdbg.model.errors import describe
from dispatchdbg.model.events import GRAPH, NO_GRAPH, Access, Event, Kind, Phase, Progress, Role, Status
from dispatchdbg.model.findings import Finding, add_once
from dispatchdbg.ops import domains, flags, reference, touched
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.check import Check, Judgement, ReferenceDevices
from dispatchdbg.ops.kernels import launch_of
from dispatchdbg.ops.registry import is_classified, rule_for
from dispatchdbg.ops.screen import Screen
from dispatchdbg.ops.tally import tally
from dispatchdbg.replay.numerics.backlog import Backlog, OnBacklog, Queued
from dispatchdbg.replay.numerics.cuda_graphs import GraphChecker
from dispatchdbg.replay.numerics.kernels import KernelChecker
from dispatchdbg.replay.numerics.mismatch import DigestMismatch
from dispatchdbg.replay.numerics.repeats import Passed, Repeats
from dispatchdbg.replay.numerics.stand_in import StandIn
from dispatchdbg.replay.numerics.state import CheckState
from dispatchdbg.replay.runtime.digests import Digests
from dispatchdbg.replay.runtime.indexed import IndexedPart
from dispatchdbg.replay.runtime.memory import Trust
from dispatchdbg.replay.runtime.replayer import OnProgress, Skipped
from dispatchdbg.replay.runtime.setup import FRAMEWORK_OPS, Setup
from dispatchdbg.replay.runtime.unindexed import Unindexed
from dispatchdbg.store.reader import Trace

if TYPE_CHECKING:
    from dispatchdbg.replay.numerics.regions import RegionChecker

_IN_PART = (
    "the run digested only the indexed elements. A write beyond them that the replay does not repeat shows only if an "
    "op reads it, or with --check-inputs"
)
_NOT_COMPARED = (
    "was left out, but gave another result in the run than in the replay, so the ops that depend on it could not be "
    "compared with the run. Bisect with it included"
)


class Checker(CheckState):
    """Replays a trace and checks each op. It hands regions, CUDA graphs and kernels to their own checkers."""

    def __init__(
        self, trace: Trace, setup: Setup, on_progress: OnProgress, on_backlog: OnBacklog = lambda *_: None
    ) -> None:
        self._backlog = Backlog(trace, setup, on_progress, self._conclude_queued, on_backlog)
        super().__init__(trace, setup, self._backlog)
        self.one_by_one = range(0)  # ops that are judged as soon as they have run, however small
        self.needed: Container[int] | None = None  # the ops that the scope's depend on, if that is not all
        self._reached = self._segment = 0
        self._graphs, self._kernels = GraphChecker(self), KernelChecker(self)
        self._known, self._stand_in = Repeats(trace, setup, self.memory), StandIn(self)
        self._checked_region = -1  # the last one. Its kernels follow it, and are checked with it

    def run(self, start: int = 0, stop: int = 2**62) -> None:
        """Check from the start of a segment. It may be called again, for later ones."""
        if start > self._reached:
            self._mark_escapes(self._reached, start)
        self._reached = stop
        self.replayer.replay(self._visit, self._skip, start, stop, self._around_graph)
        self._backlog.leave()
        self._graphs.finish()

    def _mark_escapes(self, start: int, stop: int) -> None:
        """Of ops that are not replayed, this much matters to later ones: they may have kept a tensor's address."""

        def escapes(batch: pa.RecordBatch) -> pa.Array:
            names = batch["op"].filter(is_one_of(batch["role"], Role.COMPUTE)).unique().drop_null().to_pylist()
            unknown = (name for name in names if (op := self.setup.operator(name)) and not is_classified(op))
            return pc.or_(is_one_of(batch["role"], Role.OPAQUE), is_one_of(batch["op"], *unknown))

        for event in self.trace.where(["op", "role"], escapes, after=start - 1, before=stop):
            self.memory.mark_escaped(event)

    def _around_graph(self, replay: Event) -> AbstractContextManager[None]:
        self._backlog.leave()
        return self._graphs.around(replay)

    def _skip(self, reason: Reason, event: Event) -> None:
        self._backlog.leave()
        if not event.details.get("captured") and (left_out := self.scope.leaves_out(event)):
            self.conclusions.coverage.skip_many(left_out, 1)
        elif event.details.get("within") == self._checked_region or reason == Reason.TRIAL:  # a launch stands for it
            self.conclusions.coverage.checked += 1
        elif event.details.get("captured"):
            self._graphs.captured(event)
        else:
            self.conclusions.coverage.skip(reason, event)
        if (why := event.details.get(NO_GRAPH)) and event.phase != Phase.BACKWARD:
            self.note(event, f"has no stored graph: {why}")
        if event.role == Role.OPAQUE and reason != Reason.NEVER_RAN:
            self.memory.mark_escaped(event)

    def _visit(self, event: Event) -> None:
        if event.segment > self._segment:  # each is checked as much as if a worker of its own replayed it
            self._segment, self.setup.reference_devices = event.segment, ReferenceDevices()
            self._known.passed.clear()
        left_out = self.scope.leaves_out(event)
        if left_out and self.needed is not None and event.index not in self.needed and event.role != Role.OPAQUE:
            return self.conclusions.coverage.skip_many(left_out, 1)
        admitted = event.index not in self.one_by_one and self._backlog.admit(event)
        if admitted and self._backlog.queue(event, *admitted, self._run_poisoned, is_wanted=not left_out):
            return None
        self._backlog.leave()
        return self._run_left_out(event, left_out) if left_out else self._check_alone(event)

    def _run_left_out(self, event: Event, reason: Reason) -> None:
        """Its digests still say whether later ops have the recorded inputs."""
        if event.role == Role.OPAQUE and GRAPH not in event.details and "replay" not in event.details:
            raise Skipped(reason)  # its results were stored
        trust = self.replayer.trust_in(event)
        if event.kind == Kind.OP and domains.violation(self.replayer.prepare(event)):
            raise Skipped(reason)
        self._leave_out(event, reason, trust, self.place(event, self.replayer.outputs_of(event)))

    def _leave_out(self, event: Event, reason: Reason, trust: Trust, replayed: dict[str, Digest]) -> None:
        self.conclusions.coverage.skip_many(reason, 1)
        digests, reasons = (
            Digests.of(event, replayed, set(map(str, traits.scratch(event.op or "")))),
            self.conclusions.inconclusive_reasons,
        )
        is_suspect = trust == Trust.EXACT and digests.differing and self.classifier.is_suspect(event, digests)
        if is_suspect and not any(_NOT_COMPARED in one for one in reasons):
            reasons.append(f"{event.name} (step {event.step}, {event.place}) {_NOT_COMPARED}")
        self.propagate(event, digests, trust, None)

    def _check_alone(self, event: Event) -> None:
        failure, killed = self.trace.info.failure, event.progress == Progress.STARTED
        if event.status == Status.RAISED and not killed and not (failure and failure.index == event.index):
            raise Skipped(Reason.NEVER_RAN if event.progress == Progress.QUEUED else Reason.RAISED)
        failed = killed or event.status != Status.RETURNED
        if GRAPH in event.details:
            self._checked_region = event.index if self._regions.visit(event, failed) else -1
            return
        call = self.replayer.prepare(event)
        if violation := domains.violation(call):
            self._outside_domain(event, call, violation, failed)
        elif failed:
            self._rerun_failed(event, call)
        elif launch := launch_of(call):
            self._kernels.visit(event, call, launch)
        else:
            self._compare(event, call)

    @cached_property
    def _regions(self) -> "RegionChecker":
        from dispatchdbg.replay.numerics.regions import RegionChecker

        return RegionChecker(self, self._kernels)

    def _outside_domain(self, event: Event, call: Call, violation: domains.Violation, failed: bool) -> None:
        """An op with an invalid input could kill the replay, so it runs only if the user has muted the finding."""
        argument = next((ref for ref in event.inputs if ref.name == violation.argument), None)
        if not failed and argument and self.memory.trust(argument) != Trust.EXACT:
            raise Skipped(Reason.DRIFTED_OUT)
        self.note_cause(event)
        finding = inputs.finding_for(self.trace, event, violation)
        add_once(self.conclusions.findings, finding)
        if failed or not muting.is_muted(finding, self.trace.info):
            raise Skipped(Reason.BAD_INPUT)
        digests = self.bind(event, self.replayer.execute_with_fallback(event, call), set())
        self.propagate(event, digests, self.replayer.trust_in(event), finding)
        self.conclusions.coverage.skip(Reason.BAD_INPUT, event)

    def _rerun_failed(self, event: Event, call: Call) -> None:
        self.note_cause(event)
        self.rerun(event, partial(self.replayer.execute, event, call))
        raise Skipped(Reason.FAILED)

    def _check(self, event: Event, call: Call, *, exhaustive: bool = False) -> Check:
        settings, device = self._settings(event, call), self.replayer.device_of(event).type
        exhaustive |= self.setup.exhaustive
        return Check(call, settings, device, exhaustive=exhaustive, devices=self.setup.reference_devices)

    def _settings(self, event: Event, call: Call) -> dict[str, Any]:
        """The recorded flags set the tolerance, since the recorded digest is judged by it too."""
        stand_in = {"stand_in": True} if event.device in self.setup.cpu_fallback else {}
        return {**flags.current(self.replayer.device_of(event).type, call.op), **event.settings, **stand_in}

    def _compare(self, event: Event, call: Call) -> None:
        trust, on_fallback = self.replayer.trust_in(event), event.device in self.setup.cpu_fallback
        part = IndexedPart.of(call) if any(ref.part for ref in event.outputs) else None
        unindexed = Unindexed(part) if part and not on_fallback else None
        make = partial(self._check, event)
        check = touched.check_of(call, make, partial(make, exhaustive=True), rest_is_guarded=unindexed is not None)
        key = None if check or on_fallback else self._known.key(event, call)
        check = check or make(call)
        # FSDP's own ops write arguments that their schemas only read, and its code knows that.
        is_custom = call.op.role == Role.OPAQUE and call.op.name.partition(".")[0] not in FRAMEWORK_OPS
        inconsistency = self._kernels.consistency(event, call) if is_custom and not on_fallback else None
        self._graphs.may_vary |= rule_for(call.op).unrepeatable or call.draws
        may_repeat = trust == Trust.EXACT and not (rule_for(call.op).unrepeatable or on_fallback)
        before = {name: tensor.clone() for name, tensor in call.tensors(Access.UPDATE)} if may_repeat else {}
        outputs = self._run_poisoned(event, call)
        passed = self._known.passed.get(key)
        if passed and _is_as_recorded(event, digests := self.bind(event, outputs, passed.scratch)):
            self._conclude(event, trust, passed.judgement, digests)
            return
        with self.setup.spare_threads():
            judgement = check.judge(outputs)
        judgement = unindexed.judge(judgement) if unindexed else judgement
        if on_fallback and judgement.mismatch:  # a fault of the CPU kernel, which the run did not use
            outputs |= reference.stand_in(call, {name: tensor.dtype for name, tensor in outputs.items()})
            judgement = Judgement(divergence=0.0)
        digests = self.bind(event, outputs, scratch := _scratch(call, outputs, check, judgement), part)
        if on_fallback:
            judgement = self._stand_in.judge(event, call, check, digests, judgement)
        if key and _is_as_recorded(event, digests) and not (judgement.mismatch or judgement.unchecked):
            self._known.add(key, Passed(judgement, scratch))
        repeats = partial(self._repeats, event, call, outputs, before)
        cases = (
            DigestMismatch(event, call.op, ref, digests.replayed[ref.name], check, repeats, part)
            for ref in digests.differing
        )
        self._conclude(event, trust, judgement, digests, cases, inconsistency)
        if part and not any(note.endswith(_IN_PART) for note in self.conclusions.notes):
            self.conclusions.notes.append(f"of large tensors, such as that of {event.name} ({event.place}), {_IN_PART}")
        if not is_classified(call.op):
            self.memory.mark_escaped(event)

    def _conclude_queued(self, queued: Queued) -> None:
        event, family, replayed, divergence = queued.event, queued.family, queued.replayed, queued.divergence
        if not queued.is_wanted and (left_out := self.scope.leaves_out(event)):
            return self._leave_out(event, left_out, self.replayer.trust_in(event), replayed)
        trust, digests = self.replayer.trust_in(event), Digests.of(event, replayed, family.scratch)
        if divergence is not None and not (digests.differing and trust == Trust.EXACT):
            return self._conclude(event, trust, Judgement(divergence=divergence), digests)
        call, outputs = queued.call(), queued.results()
        settings, device = self._settings(event, call), queued.plan.device.type
        judgement = (check := Check(call, settings, device)).judge(outputs)
        scratch = _scratch(call, outputs, check, judgement)
        if not (family.screen or judgement.unchecked or judgement.mismatch) and Screen.serves(call):
            family.screen, family.scratch = Screen(call, outputs, outputs.keys() - scratch, settings, device), scratch
        digests, repeats = Digests.of(event, replayed, scratch), partial(self._repeats_queued, queued)
        cases = (DigestMismatch(event, call.op, ref, replayed[ref.name], check, repeats) for ref in digests.differing)
        return self._conclude(event, trust, judgement, digests, cases)

    def _conclude(
        self,
        event: Event,
        trust: Trust,
        judgement: Judgement,
        digests: Digests,
        differences: Iterable[DigestMismatch] = (),
        inconsistency: Finding | None = None,
    ) -> None:
        if judgement.divergence:
            self.divergences[event.index] = judgement.divergence
        explanation = None
        if digests.differing and trust == Trust.EXACT and not (judgement.unchecked or judgement.mismatch):
            explanation = next(filter(None, map(self.classifier.classify, differences)), None)
        if isinstance(explanation, str):
            judgement, explanation = Judgement(unchecked=Reason.NOT_REPRODUCED, note=explanation), None
        device = str(self.replayer.device_of(event))
        if finding := tally(judgement, event, device, self.conclusions) or inconsistency or explanation:
            add_once(self.conclusions.findings, finding)
        self.count(event, digests, trust, finding)
        self.propagate(event, digests, trust, finding)

    def _run_poisoned(self, event: Event, call: Call) -> Outputs:
        """Run an op with NaN in its output memory, so that elements it leaves unwritten show."""
        if any(ref.access == Access.WRITE for ref in event.inputs):
            _poison_overwritten(call)
        self.memory.poison(event)
        try:
            return self.replayer.execute_with_fallback(event, call)
        except Skipped as skipped:
            text = f"{event.name} ran in the recording, but raised in the replay"
            if skipped.__cause__ and not any(note.startswith(text) for note in self.conclusions.notes):
                self.conclusions.notes.append(f"{text} ({event.place}): {describe(skipped.__cause__)}")
            raise

    def _repeats_queued(self, queued: Queued) -> bool:
        with self._backlog.rebuilt(queued) as call:
            before = {name: tensor.clone() for name, tensor in call.tensors(Access.UPDATE)}
            return self._repeats(queued.event, call, queued.results(), before)

    def _repeats(self, event: Event, call: Call, outputs: Outputs, before: Outputs) -> bool:
        scratch = reference.scratch_names(call)
        first = {name: tensor.clone() for name, tensor in outputs.items() if name not in scratch and _is_dense(tensor)}
        for pattern in (0x00, 0x55):  # two patterns, so that an unwritten output differs
            for name, tensor in call.tensors(Access.UPDATE):
                tensor.copy_(before[name])
            self.memory.poison(event, pattern)
            again = self.replayer.execute(event, call)
            if not all(_same_values(tensor, again[name].to(tensor.device)) for name, tensor in first.items()):
                return False
        return True


def _is_as_recorded(event: Event, digests: Digests) -> bool:
    return not digests.differing and len(digests.replayed) == len(event.outputs)


def _scratch(call: Call, outputs: Outputs, check: Check, judgement: Judgement) -> set[str]:
    """The outputs whose digests say nothing."""
    uncovered = set() if judgement.unchecked else {name for name in outputs if not check.covers(name)}
    return reference.scratch_names(call) | uncovered


def _poison_overwritten(call: Call) -> None:
    read = {tensor.untyped_storage() for _, tensor in call.tensors(Access.READ, Access.UPDATE) if _is_dense(tensor)}
    for _, tensor in call.tensors(Access.WRITE):
        fillable = _is_dense(tensor) and tensor.is_floating_point() and tensor.is_contiguous()
        if fillable and tensor.itemsize > 1 and tensor.untyped_storage() not in read:
            tensor.fill_(torch.nan)


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided


def _same_values(left: torch.Tensor, right: torch.Tensor) -> bool:
    return left.shape == right.shape and bool(((left == right) | ((left != left) & (right != right))).all())
