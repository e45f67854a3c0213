"""Why two ops that should have given the same result did not."""

import math
import struct
from typing import Any

import numpy as np

from dispatchdbg.analysis.diff import operators
from dispatchdbg.analysis.diff.inputs import Input, Inputs, Outcome
from dispatchdbg.analysis.diff.pairs import Pairs
from dispatchdbg.analysis.diff.wording import Cause, Wording, contrast, label
from dispatchdbg.model import traits
from dispatchdbg.model.events import Event, Role
from dispatchdbg.model.findings import Finding
from dispatchdbg.store.paths import shown

_PLACEMENT = frozenset({"device", "non_blocking", "pin_memory", "generator", "layout"})
_PRECISION = frozenset({"dtype", "memory_format", "half_to_float", "input_dtype", "out_dtype", "output_mask"})
_LONGEST_DETOUR = 64  # unpaired ops that are searched for a cause
Ops = tuple[int, int]


class Causes:
    """With `slack` None, any difference counts. Otherwise what is within that relative error of each other is drift."""

    def __init__(self, pairs: Pairs) -> None:
        self._pairs, self._inputs, self.words = pairs, Inputs(pairs), Wording(pairs)
        self.drifted = False  # whether the last explanation met a difference that drift accounts for

    def explain(self, ops: Ops, slack: float | None = None) -> Finding:
        """For partners. Where nothing else differs, the finding is about the kernel."""
        inputs = self._inputs.of(*ops, exactly=slack is None)
        while earlier := next((item for item in inputs if item.outcome == Outcome.UPSTREAM), None):
            ops = self._writers(earlier)
            inputs = self._inputs.of(*ops, exactly=True)
        self.drifted = False
        return (
            self._from_inputs(ops, inputs, slack)
            or self._from_arguments(ops, slack)
            or self._from_generator(ops)
            or self._from_unseen_draws(inputs)
            or self._from_kernel(ops, inputs, slack is None)
        )

    def _writers(self, found: Input) -> Ops:
        a, b = (
            int(run.writes.op[write]) if write >= 0 else -1
            for run, write in zip(self._pairs.runs, found.writes, strict=True)
        )
        return a, b

    def _events(self, ops: Ops) -> tuple[Event, Event]:
        return self._pairs.a.event(ops[0]), self._pairs.b.event(ops[1])

    def _is_drift(self, error: float, slack: float | None) -> bool:
        self.drifted |= (small := slack is not None and error <= slack)
        return small

    def _from_inputs(self, ops: Ops, inputs: list[Input], slack: float | None) -> Finding | None:
        for found in inputs:
            if found.outcome == Outcome.DATA and not self._is_drift(found.error, slack):
                return self.words.data(ops, found)
            if found.outcome == Outcome.WRITER and not self._is_drift(found.error, slack):
                return self._other_writers(ops, found)
            if found.outcome == Outcome.VIEW:
                message = f"{self._events(ops)[0].name} reads another part or arrangement of {label(found.refs[0])}"
                return self.words.at_both(ops, Cause.ARGUMENTS, message, details=_layouts(found))
        return None

    def _other_writers(self, ops: Ops, found: Input) -> Finding:
        pairs, writers, reader = self._pairs, self._writers(found), self._events(ops)
        extra = [side for side in (0, 1) if writers[side] >= 0 and pairs.pair_of[side][writers[side]] < 0]
        if not extra:
            message = f"{reader[0].name} takes {label(found.refs[0])} from different ops"
            finding = self.words.at_both(ops, Cause.CONTROL_FLOW, message)
            for run, op in zip(pairs.runs, writers, strict=True):
                if op >= 0:
                    event = run.event(op)
                    self.words.relate(finding, run, event, f"origin in {run.label}", f"it comes from {event.name}")
            return finding
        starts = {side: self._detour(side, writers[side])[0] for side in extra}
        finding = self.branch(starts)
        side = extra[0]
        message = f"{reader[side].name} is the first op that both runs have to give another result"
        self.words.relate(finding, pairs.runs[side], reader[side], "surfaced", message)
        return finding

    def branch(self, starts: dict[int, int]) -> Finding:
        """Given, by side, the first op of a path that the other run does not take."""
        runs, side = self._pairs.runs, min(starts)
        events = [runs[at].event(op) for at, op in sorted(starts.items())]
        if len(starts) == 2:
            names = contrast(*events)
            message = f"the runs take different paths: A runs {names[0]} where B runs {names[1]}"
            finding = self.words.at_both((starts[0], starts[1]), Cause.CONTROL_FLOW, message)
        else:
            message = f"only {'AB'[side]} runs {events[0].name}, which changes a tensor that both runs use"
            finding = self.words.finding(runs[side], starts[side], Cause.CONTROL_FLOW, message)
        return finding

    def _detour(self, side: int, op: int) -> list[int]:
        """An op and the unpaired ops that it was computed from, those that begin from shared tensors first."""
        run, paired = self._pairs.runs[side], self._pairs.pair_of[side] >= 0
        found, roots = [op], set()
        for current in found:
            for read in run.reads_of(current):
                writer = int(run.writes.op[write]) if (write := run.producer[read]) >= 0 else -1
                if writer >= 0 and not paired[writer]:
                    if writer not in found and len(found) < _LONGEST_DETOUR:
                        found.append(writer)
                elif writer >= 0:
                    roots.add(current)
        return sorted(found, key=lambda at: (at not in roots, at if at in roots else -at))

    def _from_detours(self, ops: Ops) -> Finding | None:
        """A random op that one run alone has on the way to these, as the CPU's dropout is made of other ops."""
        for side, run in enumerate(self._pairs.runs):
            for op in self._detour(side, ops[side]) if self._pairs.pair_of[side][ops[side]] < 0 else ():
                if run.draws(op):
                    return self._other_generator((ops[0], op) if side else (op, ops[1]), side)
        return None

    def _from_unseen_draws(self, inputs: list[Input]) -> Finding | None:
        writers = (self._writers(found) for found in inputs if found.outcome == Outcome.UNKNOWN)
        return next(filter(None, (self._from_detours(ops) for ops in writers if min(ops) >= 0)), None)

    def across(self, ops: Ops) -> Finding:
        """For ops that are not partners, though a later op reads their results alike."""
        pairs, events = self._pairs, self._events(ops)
        extra = [side for side in (0, 1) if pairs.pair_of[side][ops[side]] < 0]
        detours = {side: self._detour(side, ops[side]) for side in extra}
        if drawn := self._from_detours(ops):
            return drawn
        side = extra[-1] if extra else 0
        if not extra:
            message = f"a later op reads the result of {events[0].name} in A, and of another {events[1].name} in B"
            return self.words.at_both(ops, Cause.CONTROL_FLOW, message)
        if len(extra) == 1 and traits.is_copy(events[side].op or ""):
            message = f"{events[side].name} in {'AB'[side]} does not give the values that it should copy"
            return self.words.at_both(ops, Cause.RESULT, message, side)
        if len(extra) == 1 or pairs.a.ops.line[ops[0]] != pairs.b.ops.line[ops[1]]:
            return self.branch({side: detour[0] for side, detour in detours.items()})
        names = contrast(*events)
        message = f"{names[0]} in A and {names[1]} in B give different results for one line"
        note = "the runs do this with different ops, so their arguments were not compared"
        return self.words.at_both(ops, Cause.RESULT, message, side, notes=[note])

    def _from_arguments(self, ops: Ops, slack: float | None) -> Finding | None:
        a, b = self._events(ops)
        names = a.arguments | b.arguments if a.op == b.op else a.arguments.keys() & b.arguments.keys()
        changed = {}
        for name in sorted(set(names) - _PLACEMENT - (set() if slack is None else _PRECISION)):
            values = [_without_positions(event.arguments.get(name)) for event in (a, b)]
            if repr(values[0]) != repr(values[1]) and not self._is_drift(_apart(*values), slack):
                changed[name] = values
        return self.words.settings(ops, Cause.ARGUMENTS, changed) if changed else None

    def _from_generator(self, ops: Ops) -> Finding | None:
        pairs = self._pairs
        if not pairs.a.draws(ops[0]):
            return None
        indices = [run.generator(op) for run, op in zip(pairs.runs, ops, strict=True)]
        a, b = (
            None if at is None else side.generator(at) for side, at in zip(self._inputs.stored, indices, strict=True)
        )
        if a is not None and a == b and pairs.same_setup[pairs.pair_of[0][ops[0]]]:
            return None
        name = self._events(ops)[0].name
        if a is None or b is None or min(len(a), len(b)) < 8:
            note = "the generators' states are not stored, so it is not certain that they differ"
            message = f"{name} draws different random numbers"
            return self.words.at_both(ops, Cause.RANDOM, message, notes=[note], evidence={"confidence": "medium"})
        seeds = [struct.unpack_from("<Q", state)[0] for state in (a, b)]
        if len(a) != len(b) or a == b:
            return self._other_generator(ops, 0)
        if seeds[0] != seeds[1]:
            message = f"{name} draws from a different random state: the seed is {seeds[0]} in A and {seeds[1]} in B"
            advice = "call torch.manual_seed with one seed in both runs, before this line"
            return self.words.at_both(ops, Cause.RANDOM, message, help=[advice], evidence={"seeds": seeds})
        message = f"{name} draws from a different random state: one run has drawn more numbers from seed {seeds[0]}"
        finding = self.words.at_both(ops, Cause.RANDOM, message, evidence={"seeds": seeds})
        for side, run in enumerate(pairs.runs):
            drawing = np.searchsorted(run.ops.index, run.generator_states)
            drawing = drawing[drawing < ops[side]]
            for op in drawing[pairs.pair_of[side][drawing] < 0][:1].tolist():
                event = run.event(op)
                self.words.relate(finding, run, event, f"draw in {run.label}", f"only one run draws with {event.name}")
        return finding

    def _other_generator(self, ops: Ops, side: int) -> Finding:
        message = f"{self._events(ops)[side].name} draws other random numbers on another device, dtype or kernel"
        advice = "no seed makes them agree: draw on the CPU in one dtype and move the result, and turn dropout off"
        return self.words.at_both(ops, Cause.RANDOM, message, side, help=[advice])

    def _from_kernel(self, ops: Ops, inputs: list[Input], exactly: bool) -> Finding:
        (a, b), words = self._events(ops), self.words
        unknown = [found for found in inputs if found.outcome == Outcome.UNKNOWN]
        flags = {
            name: [value, b.settings[name]]
            for name, value in a.settings.items()
            if b.settings.get(name, value) != value
        }
        layout = next((found for found in inputs if found.outcome == Outcome.LAYOUT), None)
        if len(flags) > 1 or unknown or layout or not operators.heeds_grad_mode(a.op or ""):
            flags.pop("grad", None)
        if exactly and flags:
            finding = words.settings(ops, Cause.FLAGS, flags)
        elif exactly and layout:
            message = f"{a.name} is given {label(layout.refs[0])} in another memory layout"
            finding = words.at_both(ops, Cause.ARGUMENTS, message, details=_layouts(layout))
        elif a.status != b.status:
            finding = words.at_both(ops, Cause.CONTROL_FLOW, f"{a.name} returns in only one of the runs")
        elif unknown or a.role == Role.OPAQUE:
            finding = words.at_both(ops, Cause.RESULT, f"{a.name} is the first op to give different results")
            if not unknown:
                finding.notes.append("it is a collective or a custom op, and may depend on more than its arguments")
        elif exactly:
            message = f"{a.name} gives different results from the same inputs, arguments and flags"
            advice = "torch.use_deterministic_algorithms(True) picks a kernel that repeats, or raises if there is none"
            finding = words.at_both(
                ops, Cause.NONDETERMINISTIC, message, help=[advice] * (not a.settings.get("deterministic"))
            )
        else:
            finding = words.at_both(ops, Cause.RESULT, f"{a.name} gives different results from inputs that agree")
        if unknown:
            finding.evidence["confidence"] = "low"
            finding.notes.append(self._why_unknown(unknown))
        return finding

    def _why_unknown(self, unknown: list[Input]) -> str:
        if unknown[0].in_part:
            name = label(unknown[0].refs[0])
            return f"whether {name} is the same in both runs is not known, since indexed writes were digested in part"
        missing = [shown(run.trace.files.values) for run in self._pairs.runs if not run.trace.files.values.exists()]
        why = (
            f"{' and '.join(missing)} cannot be found"
            if missing
            else "the traces do not hold it in a form that can be compared"
        )
        return f"whether {label(unknown[0].refs[0])} is the same in both runs is not known, since {why}"


def _without_positions(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_positions(item) for item in value]
    return {"tensor": None} if isinstance(value, dict) and "tensor" in value else value


def _apart(a: Any, b: Any) -> float:
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        return max(map(_apart, a, b), default=0.0)
    if a == b:
        return 0.0
    return abs(a - b) / max(abs(a), abs(b)) if isinstance(a, float) and isinstance(b, float) else math.inf


def _layouts(found: Input) -> list[str]:
    return [
        f"{ref.name} in {run}  {ref}, strides {list(ref.stride)}, offset {ref.offset} {ref.traits}".strip()
        for run, ref in zip("AB", found.refs, strict=True)
    ]
