"""Comparing three results for each op of a trace: recorded, replayed, and the reference's."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING

import torch

from dispatchdbg.analysis import inputs, muting
from dispatchdbg.devices.layout import layout_of
from dispatchdbg.model.coverage import Coverage, Reason, Unchecked
from dispatchdbg.model.errors import describe
from dispatchdbg.model.events import CAPTURE, FREED, GRAPH, NO_GRAPH, Access, Event, Phase, Progress, Role, Status
from dispatchdbg.model.findings import Conclusions, Finding, FindingKind, add_once
from dispatchdbg.ops import domains, flags, reference
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.check import Check, Judgement
from dispatchdbg.ops.kernels import KernelLaunch, launch_of
from dispatchdbg.ops.registry import is_classified, rule_for
from dispatchdbg.ops.tally import tally
from dispatchdbg.replay.numerics.consistency import Consistency
from dispatchdbg.replay.numerics.mismatch import DigestMismatch, MismatchClassifier
from dispatchdbg.replay.runtime.digests import Digests, are_close
from dispatchdbg.replay.runtime.memory import Trust
from dispatchdbg.replay.runtime.replayer import DeviceDied, OnProgress, Replayer, Skipped
from dispatchdbg.replay.runtime.setup import Setup
from dispatchdbg.store.reader import Trace

if TYPE_CHECKING:
    from dispatchdbg.replay.numerics.regions import RegionChecker

_MOST_CAUSES = 1000


class Checker:
    """Replays a trace and checks each op. It owns the Replayer, and the conclusions reached so far."""

    def __init__(self, trace: Trace, setup: Setup, on_progress: OnProgress) -> None:
        self.conclusions = Conclusions()
        self.outcomes: dict[int, str | None] = {}  # of ops that failed in the run: the replay's error, or None
        self.causes: dict[int, int] = {}  # of ops that went wrong: an earlier finding that their inputs descend from
        self.divergences: dict[int, float] = {}  # of ops that were checked: the worst ratio of error to tolerance
        self._trace, self._setup = trace, setup
        self._replayer = Replayer(trace, setup, on_progress)
        self._memory = self._replayer.memory
        self._classifier = MismatchClassifier(trace, setup, self._memory)
        self._drift_noted = False
        self._checked_region = -1  # the last one. Its kernels follow it, and are checked with it
        self._captured: dict[int, Event] = {}  # by index, until their graph's first replay
        self._graph_may_vary = False  # an op of the CUDA graph that is being replayed need not repeat its bits
        self._examined: set[tuple[object, ...]] = set()

    def run(self, start: int = 0, stop: int = 2**62) -> None:
        self._replayer.replay(self._visit, self._skip, start, stop, self._around_graph)
        for event in self._captured.values():
            self.conclusions.coverage.skip(Reason.NEVER_RAN, event)

    def _skip(self, reason: Reason, event: Event) -> None:
        if event.details.get("within") == self._checked_region or reason == Reason.TRIAL:  # that launch stands for it
            self.conclusions.coverage.checked += 1
        elif event.details.get("captured"):
            self._captured[event.index] = event
        else:
            self.conclusions.coverage.skip(reason, event)
        if (why := event.details.get(NO_GRAPH)) and event.phase != Phase.BACKWARD:
            self._note(event, f"has no stored graph: {why}")
        if event.role == Role.OPAQUE and reason != Reason.NEVER_RAN:
            self._memory.mark_escaped(event)

    def _visit(self, event: Event) -> None:
        failure, killed = self._trace.info.failure, event.progress == Progress.STARTED
        if event.status == Status.RAISED and not killed and not (failure and failure.index == event.index):
            raise Skipped(Reason.NEVER_RAN if event.progress == Progress.QUEUED else Reason.RAISED)
        failed = killed or event.status != Status.RETURNED
        if GRAPH in event.details:
            self._visit_region(event, failed)
            return
        call = self._replayer.prepare(event)
        if violation := domains.violation(call):
            self._outside_domain(event, call, violation, failed)
        elif failed:
            self._rerun_failed(event, call)
        elif launch := launch_of(call):
            self._visit_kernel(event, call, launch)
        else:
            self._compare(event, call)

    def _note(self, event: Event, text: str) -> None:
        if not any(note.startswith(f"{event.name} {text}") for note in self.conclusions.notes):
            self.conclusions.notes.append(f"{event.name} {text} ({event.place})")

    @cached_property
    def _regions(self) -> "RegionChecker":
        from dispatchdbg.replay.numerics.regions import RegionChecker

        return RegionChecker(self._trace, self._setup, self._classifier.other_inputs)

    def _visit_region(self, event: Event, failed: bool) -> None:
        nodes, coverage = (
            sum(1 for _ in self._replayer.regions.program(event).graph.all_nodes()),
            self.conclusions.coverage,
        )
        coverage.graph_nodes += nodes * (event.progress != Progress.QUEUED and not event.details.get("captured"))
        prepared = self._replayer.prepare_region(event)
        if failed:
            self._note_cause(event)
            verdict = self._regions.of_failed(event, prepared, self._replayer, self.outcomes)
            self._replayer.keep(event, {})
        else:
            verdict, outputs = self._regions.run_and_judge(event, prepared, self._replayer, self._bind)
            digests = outputs or Digests({}, [], [])
            self._count(event, digests, prepared.trust, verdict.finding)
            self._propagate(event, digests, prepared.trust, verdict.finding)
        if verdict.note:
            self._note(event, verdict.note)
        if verdict.finding:
            add_once(self.conclusions.findings, verdict.finding)
        if verdict.unchecked:
            self._skip(verdict.unchecked, event)
        else:
            self._checked_region, self.divergences[event.index] = event.index, verdict.divergence
            coverage.checked += 1
            coverage.graph_nodes_checked += nodes

    @contextmanager
    def _around_graph(self, replay: Event) -> Iterator[None]:
        """Its captured ops are checked one by one, and together they count as one op."""
        outer, trust, findings = (
            self.conclusions.coverage,
            self._replayer.trust_in(replay),
            len(self.conclusions.findings),
        )
        inner = self.conclusions.coverage = Coverage()
        try:
            yield
        finally:
            self.conclusions.coverage = outer
        outer.graph_nodes += inner.total + inner.graph_nodes
        outer.graph_nodes_checked += inner.checked + inner.graph_nodes_checked
        unchecked = next((one for one in inner.unchecked_ops if one.prevents_clean), None)
        first, last = replay.details[CAPTURE]
        # The rows of its capture stand for the same ops.
        counted = [replay, *(self._captured.pop(index) for index in list(self._captured) if first <= index <= last)]
        if FREED in replay.details or replay.progress == Progress.STARTED:
            unchecked = Unchecked(Reason.BAD_INPUT if FREED in replay.details else Reason.FAILED, replay.op)
        elif not unchecked and not self._graph_is_as_recorded(replay, trust, len(self.conclusions.findings) > findings):
            unchecked = Unchecked(Reason.NOT_REPRODUCED, replay.op, replay.file, replay.line)
        if unchecked:
            outer.skip_as(unchecked, len(counted))
        else:
            outer.checked += len(counted)

    def _graph_is_as_recorded(self, replay: Event, trust: Trust, has_finding: bool) -> bool:
        """False if the run had other results than these ops give, and nothing explains that."""
        outputs = {ref.name: self._memory.tensor(ref) for ref in replay.outputs}
        digests = self._bind(replay, outputs, set())
        matching = {ref.storage for ref in digests.matching if ref.fills_storage}
        for ref in digests.differing:
            self._memory.slot(ref).trust = max(self._memory.slot(ref).trust, Trust.DRIFTED)
        for ref in replay.outputs:
            if ref.storage in matching:
                self._memory.slot(ref).trust = Trust.EXACT
        self._count(replay, digests, trust, None)
        is_close = (
            ref.digest and are_close(ref.digest, digests.replayed[ref.name], ref.numel) for ref in digests.differing
        )
        may_vary = self._graph_may_vary or self._setup.differences.get(replay.device or "")
        self._graph_may_vary = False
        return bool(
            trust != Trust.EXACT or has_finding or may_vary or all(is_close) or self._classifier.other_inputs(replay)
        )

    def _visit_kernel(self, event: Event, call: Call, launch: KernelLaunch) -> None:
        """Its results are stored when they are next read, so later ops do not depend on this run of it."""
        trust, device = self._replayer.trust_in(event), self._replayer.device_of(event)
        finding = self._consistency(event, call)
        check = (
            Check(call, launch.settings, device.type, exhaustive=self._setup.exhaustive)
            if launch.has_definition
            else None
        )
        if finding and finding.kind == FindingKind.OUT_OF_BOUNDS:  # here it would write into the replay's own tensors
            add_once(self.conclusions.findings, finding)
            raise Skipped(Reason.FAILED)
        outputs = self._replayer.execute_with_fallback(event, call)
        judgement = check.judge(outputs) if check else Judgement(unchecked=Reason.UNDEFINED)
        wrong = tally(judgement, event, str(device), self.conclusions)
        if wrong and finding:
            wrong.notes, wrong.help = wrong.notes + finding.notes, wrong.help + finding.help
        if finding := wrong or finding:
            add_once(self.conclusions.findings, finding)
        digests = self._bind(event, outputs, set())
        self._count(event, digests, trust, finding)
        self._propagate(event, digests, trust, finding)

    def _consistency(self, event: Event, call: Call) -> Finding | None:
        """Once for each way in which a kernel or a custom op is called."""
        key = (event.op, event.file, event.line, *((ref.shape, ref.stride, ref.dtype) for ref in event.inputs))
        if key in self._examined:
            return None
        self._examined.add(key)
        try:
            outcome = Consistency(
                event, call, self._replayer.device_of(event), partial(self._replayer.execute, event)
            ).examine()
        except DeviceDied:
            raise
        except Exception:  # it refuses such copies, which is its right
            return None
        if isinstance(outcome, str):
            self._note(event, outcome)
        return outcome if isinstance(outcome, Finding) else None

    def _cause_of(self, event: Event) -> int | None:
        causes = (self._memory.slot(ref).cause for ref in event.inputs if ref.is_read)
        return min((cause for cause in causes if cause is not None), default=None)

    def _note_cause(self, event: Event) -> None:
        if (cause := self._cause_of(event)) is not None and len(self.causes) < _MOST_CAUSES:
            self.causes[event.index] = cause

    def _outside_domain(self, event: Event, call: Call, violation: domains.Violation, failed: bool) -> None:
        """An op with an invalid input could kill the replay, so it runs only if the user has muted the finding."""
        argument = next((ref for ref in event.inputs if ref.name == violation.argument), None)
        if not failed and argument and self._memory.trust(argument) != Trust.EXACT:
            raise Skipped(Reason.DRIFTED_OUT)
        self._note_cause(event)
        finding = inputs.finding_for(self._trace, event, violation)
        add_once(self.conclusions.findings, finding)
        if failed or not muting.is_muted(finding, self._trace.info):
            raise Skipped(Reason.BAD_INPUT)
        digests = self._bind(event, self._replayer.execute_with_fallback(event, call), set())
        self._propagate(event, digests, self._replayer.trust_in(event), finding)
        self.conclusions.coverage.skip(Reason.BAD_INPUT, event)

    def _rerun_failed(self, event: Event, call: Call) -> None:
        self._note_cause(event)
        if event.device not in self._setup.cpu_fallback and event.index != self._trace.info.hang.get("index"):
            try:
                self._replayer.execute(event, call)
                self.outcomes[event.index] = None
            except DeviceDied:
                raise
            except Exception as error:
                self.outcomes[event.index] = describe(error)
        raise Skipped(Reason.FAILED)

    def _compare(self, event: Event, call: Call) -> None:
        trust, device = self._replayer.trust_in(event), self._replayer.device_of(event)
        on_fallback = event.device in self._setup.cpu_fallback
        # The recorded flags set the tolerance, since the recorded digest is judged by it too.
        settings = {**flags.current(device.type, call.op), **event.settings}
        check = Check(call, settings, device.type, exhaustive=self._setup.exhaustive)
        inconsistency = self._consistency(event, call) if call.op.role == Role.OPAQUE and not on_fallback else None
        self._graph_may_vary |= "replay" in event.details and (rule_for(call.op).unrepeatable or call.draws)
        may_repeat = trust == Trust.EXACT and not (rule_for(call.op).unrepeatable or on_fallback)
        before = {name: tensor.clone() for name, tensor in call.tensors(Access.UPDATE)} if may_repeat else {}
        outputs = self._run_poisoned(event, call)
        judgement = check.judge(outputs)
        if on_fallback and judgement.mismatch:  # a fault of the CPU kernel, which the run did not use
            outputs |= reference.stand_in(call, {name: tensor.dtype for name, tensor in outputs.items()})
            judgement = Judgement(divergence=0.0)
        scratch = reference.scratch_names(call)
        if not judgement.unchecked:
            scratch |= {name for name in outputs if not check.covers(name)}
        digests = self._bind(event, outputs, scratch)
        if on_fallback and not judgement.unchecked and event.outputs:
            comparable = trust == Trust.EXACT and not call.draws
            if not (comparable if digests.differing else digests.matching):
                judgement = Judgement(unchecked=Reason.OTHER_DEVICE)
        if judgement.divergence:
            self.divergences[event.index] = judgement.divergence
        explanation = None
        if trust == Trust.EXACT and not (judgement.unchecked or judgement.mismatch):
            repeats = partial(self._repeats, event, call, outputs, before)
            cases = (
                DigestMismatch(event, call.op, ref, digests.replayed[ref.name], check, repeats)
                for ref in digests.differing
            )
            explanation = next(filter(None, map(self._classifier.classify, cases)), None)
        if isinstance(explanation, str):
            judgement, explanation = Judgement(unchecked=Reason.NOT_REPRODUCED, note=explanation), None
        if finding := tally(judgement, event, str(device), self.conclusions) or inconsistency or explanation:
            add_once(self.conclusions.findings, finding)
        self._count(event, digests, trust, finding)
        self._propagate(event, digests, trust, finding)
        if not is_classified(call.op):
            self._memory.mark_escaped(event)

    def _run_poisoned(self, event: Event, call: Call) -> Outputs:
        """Run an op with NaN in its output memory, so that elements it leaves unwritten show."""
        read = {tensor.untyped_storage() for _, tensor in call.tensors(Access.READ, Access.UPDATE) if _is_dense(tensor)}
        for _, tensor in call.tensors(Access.WRITE):
            fillable = _is_dense(tensor) and tensor.is_floating_point() and tensor.is_contiguous()
            if fillable and tensor.itemsize > 1 and tensor.untyped_storage() not in read:
                tensor.fill_(torch.nan)
        self._memory.poison(event)
        try:
            return self._replayer.execute_with_fallback(event, call)
        except Skipped as skipped:
            text = f"{event.name} ran in the recording, but raised in the replay"
            if skipped.__cause__ and not any(note.startswith(text) for note in self.conclusions.notes):
                self.conclusions.notes.append(f"{text} ({event.place}): {describe(skipped.__cause__)}")
            raise

    def _repeats(self, event: Event, call: Call, outputs: Outputs, before: Outputs) -> bool:
        scratch = reference.scratch_names(call)
        first = {name: tensor.clone() for name, tensor in outputs.items() if name not in scratch and _is_dense(tensor)}
        for pattern in (0x00, 0x55):  # two patterns, so that an unwritten output differs
            for name, tensor in call.tensors(Access.UPDATE):
                tensor.copy_(before[name])
            self._memory.poison(event, pattern)
            again = self._replayer.execute(event, call)
            if not all(_same_values(tensor, again[name]) for name, tensor in first.items()):
                return False
        return True

    def _bind(self, event: Event, outputs: Outputs, scratch: set[str]) -> Digests:
        digests = Digests({}, [], [])
        for ref in event.outputs:
            placed = self._memory.bind(ref, outputs) if ref.storage else None
            if placed is not None:
                layout = layout_of(0, ref.dtype, ref.itemsize, ref.shape, ref.stride, ref.offset)
                digest = digests.replayed[ref.name] = self._setup.backend(placed.device).digest_now(placed, layout)
                if ref.digest and ref.name.partition(".")[0] not in scratch:
                    (digests.matching if ref.digest.hash == digest.hash else digests.differing).append(ref)
        return digests

    def _count(self, event: Event, digests: Digests, trust: Trust, finding: Finding | None) -> None:
        coverage = self.conclusions.coverage
        if not digests.differing:
            coverage.matched += bool(digests.matching) or (not event.outputs and trust == Trust.EXACT)
        elif all(
            ref.digest and are_close(ref.digest, digests.replayed[ref.name], ref.numel) for ref in digests.differing
        ):
            coverage.close += 1
        elif not (
            self._drift_noted
            or finding
            or self._cause_of(event) is not None
            or event.device in self._setup.cpu_fallback
        ):
            self._drift_noted = True
            self.conclusions.notes.append(
                f"the replay drifts from the recording, first at {event.name} ({event.place}); "
                "ops that depend on it are still checked, but on the replay's values"
            )

    def _propagate(self, event: Event, digests: Digests, trust: Trust, finding: Finding | None) -> None:
        """Set the trust and the cause of an op's outputs, for the ops that read them."""
        cause = self._cause_of(event)
        if finding or any(ref.digest and not ref.digest.finite for ref in event.outputs):
            self._note_cause(event)
        matching, differing = ({ref.name for ref in refs} for refs in (digests.matching, digests.differing))
        for ref in event.outputs:
            slot, whole = self._memory.slot(ref), ref.fills_storage or ref.name[0].isdigit()
            # With no digest to compare (scratch, a converted download), an output is as good as its inputs.
            own = Trust.EXACT if ref.name in matching else Trust.DRIFTED if ref.name in differing else trust
            slot.trust = Trust.LOST if ref.name not in digests.replayed else own if whole else max(own, slot.trust)
            slot.cause = cause if cause is not None else event.index if finding else None if whole else slot.cause


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided


def _same_values(left: torch.Tensor, right: torch.Tensor) -> bool:
    return left.shape == right.shape and bool(((left == right) | ((left != left) & (right != right))).all())
