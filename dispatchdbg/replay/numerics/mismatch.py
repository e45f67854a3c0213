"""Explaining an op that replays correctly from the recorded inputs, yet does not give the recorded digest."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from dispatchdbg.analysis import concurrency, corruption, races
from dispatchdbg.model import traits
from dispatchdbg.model.digest import Digest
from dispatchdbg.model.events import Event, Kind, TensorRef
from dispatchdbg.model.findings import Conclusions, Finding, FindingKind
from dispatchdbg.model.indexed import overwrites
from dispatchdbg.ops import flags
from dispatchdbg.ops.arguments import DTYPES
from dispatchdbg.ops.check import Check
from dispatchdbg.ops.mismatch import output_label
from dispatchdbg.ops.operator import Operator
from dispatchdbg.ops.precision import Precision, roundings
from dispatchdbg.ops.registry import is_classified, is_elementwise, rule_for, uses_libraries
from dispatchdbg.replay.runtime.digests import Digests, are_close, beyond_rounding
from dispatchdbg.replay.runtime.indexed import IndexedPart
from dispatchdbg.replay.runtime.memory import Memory
from dispatchdbg.replay.runtime.setup import Setup
from dispatchdbg.store.reader import Trace

_OTHER_ALGORITHM = 256  # tolerances of one rounding, by which two algorithms for one long sum may differ
_UNEXPLAINED = "gave other bits in the run than in the replay, as another algorithm would, or some wrong elements"


@dataclass
class DigestMismatch:
    """An output whose replayed value passed its check, but whose digest is not the recorded one."""

    event: Event
    op: Operator
    ref: TensorRef  # the output, with its recorded digest
    replayed: Digest
    check: Check
    repeats: Callable[[], bool]  # runs the op again
    part: IndexedPart | None = None  # what both digests cover, if that is not the whole output


def _adds_sparse_terms_in_any_order(event: Event) -> bool:
    """A GPU adds the values of a position that is stored twice with atomics. Runs often agree, but need not."""
    is_sum = traits.base_name(event.op or "") in ("add", "sub")
    return is_sum and event.device != "cpu" and any(ref.name == "other.indices" for ref in event.inputs)


class MismatchClassifier:
    """Blames an op for a mismatch only if its inputs and settings provably matched the run's. It caches analyses."""

    def __init__(self, trace: Trace, setup: Setup, memory: Memory) -> None:
        self._trace, self._setup, self._memory = trace, setup, memory

    def classify(self, case: DigestMismatch) -> Finding | str | None:
        """A finding, or a note on why the difference stays unexplained, or None if it is rounding."""
        event, recorded = case.event, case.ref.any_digest
        assert recorded is not None
        if event.index >= self._corrupted_from:
            return None
        same_setup = not self._setup.differences.get(event.device or "")
        expectation = case.check.expectation(case.ref.name)
        if expectation and case.part:
            expectation = case.part.taken_from(expectation[0]), case.part.taken_from(expectation[1])
        if expectation:
            beyond_tolerance = beyond_rounding(recorded, case.replayed, *expectation)
        else:  # it is random, or one of several right answers, or was checked on slices
            beyond_tolerance = not are_close(recorded, case.replayed, case.ref.digested_numel)
        if not beyond_tolerance and _adds_sparse_terms_in_any_order(event):
            return None
        if not (beyond_tolerance and expectation):
            if not same_setup or rule_for(case.op).unrepeatable or not case.repeats():
                return None
            may_choose = event.device != "cpu" and case.op.family in traits.CHOOSES_ALGORITHM
            is_tuned = may_choose and event.settings.get("cudnn_benchmark")
            if may_choose and not beyond_tolerance:
                is_rounding = expectation or is_tuned or self._is_another_algorithm(case, recorded)
                return None if is_rounding else _UNEXPLAINED
            if is_tuned or not (beyond_tolerance or self._is_bit_stable(case.op, event)):
                return _UNEXPLAINED
        if other_cause := self._other_settings(case) or self._other_inputs(event):
            return f"gave another result in the run than in the replay: either it is unstable, or {other_cause}"
        return self._finding(case, recorded, same_setup)

    def is_suspect(self, event: Event, digests: Digests) -> bool:
        """For an op on the recorded inputs that is not judged: whether no other algorithm explains its digests."""
        op = self._setup.operator(event.op or "") if event.kind == Kind.OP else None
        if event.device in self._setup.cpu_fallback or (op and rule_for(op).unwritten):
            return False
        precision = Precision.of(op, event.settings) if op and not rule_for(op).unrepeatable else None
        if op and precision and self._is_bit_stable(op, event) and not self._setup.differences.get(event.device or ""):
            return True

        def is_close(ref: TensorRef) -> bool:
            unit = precision.unit(DTYPES[ref.dtype]) if precision else 1.0
            drift = _OTHER_ALGORITHM * roundings(unit) * unit
            return not ref.digest or are_close(ref.digest, digests.replayed[ref.name], ref.numel, drift)

        return not all(map(is_close, digests.differing))

    @staticmethod
    def _is_bit_stable(op: Operator, event: Event) -> bool:
        """Whether nothing but its inputs and settings decides this op's bits, on one set-up."""
        if event.device == "cpu":
            return not uses_libraries(op)
        is_simple = is_elementwise(op) or rule_for(op).exact
        return is_classified(op) and is_simple and not _adds_sparse_terms_in_any_order(event)

    @staticmethod
    def _is_another_algorithm(case: DigestMismatch, recorded: Digest) -> bool:
        unit = case.check.unit(DTYPES[case.ref.dtype])
        return are_close(recorded, case.replayed, case.ref.digested_numel, _OTHER_ALGORITHM * roundings(unit) * unit)

    @cached_property
    def _corrupted_from(self) -> int:
        """The first race or out-of-bounds write. After it, an op's inputs in the run may differ from the replay's."""
        starts = []
        for analysis in (races, corruption):
            found = Conclusions()
            start = analysis.examine(self._trace, found)
            starts += [start] if found.findings and start is not None else []
        return min(starts, default=2**62)

    def _other_settings(self, case: DigestMismatch) -> str | None:
        if not is_classified(case.op):
            return "it depends on something besides its arguments: no rule describes this op"
        if not uses_libraries(case.op):
            return None
        there, here = self._trace.info.variables, flags.variables()
        if differing := [name for name in there | here if there.get(name) != here.get(name)]:
            return f"it obeys {differing[0]}, which is set differently here"
        wanted = flags.flags_for((case.event.device or "").partition(":")[0], case.op)
        missing = [name for name in wanted if name not in case.event.settings]
        return f"it obeys the setting {missing[0]}, which this trace lacks" if missing else None

    def other_inputs(self, event: Event) -> str | None:
        """Why an event's inputs in the run may not have been those that the replay has."""
        return (
            "a race or a stray write came before it"
            if event.index >= self._corrupted_from
            else self._other_inputs(event)
        )

    def _other_inputs(self, event: Event) -> str | None:
        for ref in (*event.inputs, *event.outputs):
            if ref.storage in self._shared_by_streams:
                return f"it raced with another stream or a non_blocking copy over `{ref.name}`"
            if ref.storage in self._shared_by_threads:
                return f"another thread used `{ref.name}` meanwhile"
            if "shared" in ref.traits.split():
                return f"code or a process that holds the address of `{ref.name}` wrote to it"
            if ref.is_read and (holder := self._memory.slot(ref).escaped_to):
                return f"{holder} wrote `{ref.name}` without declaring it"
        # What such a write leaves in the indexed elements does not depend on the tensor that it writes.
        is_blind = any(ref.part for ref in event.outputs) and overwrites(event.op or "", event.arguments)
        for ref in event.inputs[is_blind:]:
            if ref.is_read and (earlier := self._memory.slot(ref).written_in_part):
                return (
                    f"an indexed write such as {earlier.name} ({earlier.place}) changed elements of `{ref.name}` "
                    "that it did not index, which --check-inputs would show"
                )
        writer = self._trace.info.unseen_writer
        if writer and any(ref.is_read for ref in event.inputs) and not self._inputs_were_digested:
            return f"{writer} wrote one of its inputs, which --check-inputs would show"
        return None

    @cached_property
    def _shared_by_streams(self) -> set[int]:
        return concurrency.contended_storages(self._trace)

    @cached_property
    def _shared_by_threads(self) -> set[int]:
        return concurrency.written_across_threads(self._trace)

    @cached_property
    def _inputs_were_digested(self) -> bool:
        """Whether the run checked its inputs, and found none changed."""
        return (
            bool(self._trace.info.options.get("check_inputs"))
            and corruption.examine(self._trace, Conclusions()) is None
        )

    def _finding(self, case: DigestMismatch, recorded: Digest, same_setup: bool) -> Finding:
        event, label = case.event, output_label(case.ref.name, len(case.event.outputs) > 1)
        details = [f"{label}  {case.ref}", f"recorded  {recorded.summary()}", f"replayed  {case.replayed.summary()}"]
        if case.part:
            details[0] += f", in the {case.ref.digested_numel:,} indexed elements"
        if recorded.summary() == case.replayed.summary():
            details.append("their hashes differ: values moved, or changed too little to show here")
        evidence = {"output": label, "recorded": recorded.summary(), "replayed": case.replayed.summary()}
        if not same_setup:
            machine = self._trace.info.devices.get(event.device or "", {}).get("name")
            message = f"{event.name} gave a wrong result on the recorded machine ({machine})"
            notes = [f"the replay is right, on another set-up: {self._setup.differences[event.device or '']}"]
            advice = ["bisect on the recorded machine to see where in the tensor, and whether it repeats"]
            return Finding.at(
                event, FindingKind.WRONG_RESULT, message, details=details, evidence=evidence, notes=notes, help=advice
            )
        message = (
            f"{event.name} was wrong in the run, but is right when replayed alone, synchronized, on the same inputs"
        )
        finding = Finding.at(event, FindingKind.UNSTABLE_RESULT, message, details=details, evidence=evidence)
        finding.related += concurrency.in_flight(self._trace, event)
        finding.notes.append("its result depends on timing, or on something else than its arguments")
        finding.help.append("if the program replaces this op's kernel, pass that code with --import")
        return finding
