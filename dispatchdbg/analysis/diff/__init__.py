"""Comparing two runs with no replay: align their ops, find the first that differs, and say why."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from dispatchdbg.analysis.arrays import Array
from dispatchdbg.analysis.diff import environment, operators, resume
from dispatchdbg.analysis.diff.causes import Causes, Ops
from dispatchdbg.analysis.diff.columns import Run
from dispatchdbg.analysis.diff.drift import FLOOR, JUMP, SURE, Drift
from dispatchdbg.analysis.diff.pairs import Pairs
from dispatchdbg.analysis.diff.region_causes import RegionCauses
from dispatchdbg.analysis.diff.region_drift import RegionDrift
from dispatchdbg.analysis.diff.regions import Regions
from dispatchdbg.analysis.diff.state import State
from dispatchdbg.analysis.diff.wording import Cause, label
from dispatchdbg.model.comparison import Comparison
from dispatchdbg.model.findings import Finding
from dispatchdbg.model.run import State as Ending
from dispatchdbg.store.paths import shown
from dispatchdbg.store.reader import Trace

_MOST_JUMPS = 100  # that are looked into, when drift accounts for one after another
_MOST_SLACK = 0.05
_IN_PART = "only the indexed elements were digested; record with --check-inputs to compare the rest"
_BY_THE_KERNEL = (Cause.RESULT, Cause.NONDETERMINISTIC, Cause.FLAGS)


class Differ:
    def __init__(self, a: Trace, b: Trace, progress: Callable[[int], None] = lambda events: None) -> None:
        self.runs = Run(a, "a", progress), Run(b, "b", lambda events: progress(len(a) + events))
        self._states = State(self.runs[0]), State(self.runs[1])
        self._found = Comparison(environment=environment.differences(*self._states))

    @cached_property
    def _regions(self) -> Regions | None:
        return Regions.of_one(self.runs)

    @cached_property
    def _resume(self) -> resume.Resume | None:
        return None if self._regions else resume.find(self._states)

    @cached_property
    def pairs(self) -> Pairs:
        return Pairs(*self.runs, self._regions, self._resume.windows if self._resume else None)

    @cached_property
    def drift(self) -> Drift:
        return RegionDrift(self.pairs, self._regions) if self._regions else Drift(self.pairs)

    @cached_property
    def _region_causes(self) -> RegionCauses | None:
        if not self._regions:
            return None
        assert isinstance(self.drift, RegionDrift)
        return RegionCauses(self.pairs, self._regions, self.drift, self._causes)

    @cached_property
    def _causes(self) -> Causes:
        return Causes(self.pairs)

    def compare(self) -> Comparison:
        found = self._found
        for run in self.runs:
            self._doubt_the_trace(run)
        if not all(run.ops.size and run.writes.size for run in self.runs):
            found.coverage.unchecked["with nothing to compare with"] = sum(run.ops.size for run in self.runs)
            return found
        self._note_the_set_up()
        pairs, first = self.pairs, self.pairs.first_difference()
        if self._resume and first is not None and (first := self._resume.first_difference(pairs)) is None:
            event = self.runs[0].event(self._ops(pairs.first_difference() or 0)[0])
            found.notes.append(f"{event.name} ({event.place} in A) is the first to differ, but no update depends on it")
        found.bitwise = bool(pairs.same_setup[: None if first is None else first + 1].all())
        if lost := self._resume and self._resume.lost_state(self._causes.words):
            found.findings.append(lost)
        elif (regions := self._regions) and (first is None or pairs.ops[regions.side][first] > regions.ops[0]):
            found.bitwise = False
            self._conclude(self._first_jump(), f"{'AB'[regions.side]} is compiled and {'BA'[regions.side]} is not, and")
        elif first is None:
            self._compare_the_rest()
        elif found.bitwise:
            self._compare_bits(first)
        else:
            self._compare_sums(first)
        self._count()
        self._note_what_was_passed_over()
        for finding in found.findings:
            finding.evidence.setdefault("confidence", "high")
            if self._resume:
                self._resume.advise(finding)
        found.sources = self._causes.words.sources
        return found

    def _note_the_set_up(self) -> None:
        pairs, (a, b), notes = self.pairs, self.runs, self._found.notes
        if self._resume:
            notes.append(
                f"{self._resume.sentence}: its parameters are those of that point, and are compared from there"
            )
        left, right = pairs.reads
        if not len(left):
            return
        names = [np.array(list(run.dtypes))[run.reads.dtype[rows]] for run, rows in ((a, left), (b, right))]
        if (unlike := names[0] != names[1]).any():
            at = int(unlike.argmax())
            op = int(a.reads.op[left[at]])
            event = a.event(op)
            ref = [ref for ref in event.inputs if ref.is_read][left[at] - a.reads_of(op).start]
            notes.append(
                f"the runs differ in dtype: {event.name} ({event.place} in A) is the first to read {label(ref)} as "
                f"{names[0][at]} in A and as {names[1][at]} in B"
            )

    def _what_drifts(self, pair: int) -> str:
        """Given the first pair that differs."""
        pairs, (a, b) = self.pairs, self.runs
        ops = self._ops(int((~pairs.same_setup[: pair + 1]).argmax()))
        events = a.event(ops[0]), b.event(ops[1])
        dtypes = [{ref.dtype for ref in (*event.inputs, *event.outputs)} for event in events]
        if dtypes[0] != dtypes[1]:
            own = [" and ".join(sorted(dtypes[side] - dtypes[1 - side] or dtypes[side])) for side in (0, 1)]
            return f"A computes in {own[0]} and B in {own[1]}; beyond that"
        return f"the runs differ in {'the version of torch' if 'torch' in self._found.environment else 'device'}, and"

    def _doubt_the_trace(self, run: Run) -> None:
        trace, reasons = run.trace, self._found.inconclusive_reasons
        if trace.truncated:
            reasons.append(f"{shown(trace.path)} is truncated: it holds {len(trace):,} of {trace.info.rows:,} events")
        elif trace.info.state in (Ending.LIVE, Ending.ABANDONED):
            reasons.append(f"{shown(trace.path)} does not reach the end of its program, so later ops were not compared")
        if not run.ops.size:
            reasons.append(f"{shown(trace.path)} holds no op that computes")
        elif trace.info.options.get("light"):
            reasons.append(f"{shown(trace.path)} is a light trace, which has no digests: record without light")

    def _ops(self, pair: int) -> Ops:
        return int(self.pairs.ops[0][pair]), int(self.pairs.ops[1][pair])

    def _compare_bits(self, first: int) -> None:
        finding, drift = self._causes.explain(self._ops(first)), self.drift
        self._found.findings.append(finding)
        rows = np.flatnonzero((drift.ops[0] == self.pairs.ops[0][first]) & drift.paired & ~np.isnan(drift.error))
        if finding.kind not in _BY_THE_KERNEL or not len(rows):
            return
        error = float(drift.error[rows].max())
        finding.evidence["error"] = error if np.isfinite(error) else None
        if drift.ratio[rows].max() >= JUMP:
            if finding.kind == Cause.NONDETERMINISTIC:
                finding.notes.append(
                    f"{_by(error)} is more than another order of summing explains: suspect duplicate indices, "
                    "a race or a faulty kernel, and run bisect on both traces"
                )
            return
        finding.notes.append(f"{_by(error)} is within rounding" if error else "they differ in their last bits only")
        # A harmless difference must not hide a later one that matters.
        if later := self._first_jump():
            self._found.findings.append(later)
        else:
            self._note_drift("after that")

    def _compare_sums(self, first: int) -> None:
        # Data and arguments are known exactly, so at the first difference even a small change in them is a cause.
        ops = self._ops(first)
        finding: Finding | None = self._causes.explain(ops, slack=0.0)
        if finding and (finding.kind in _BY_THE_KERNEL or self._is_masked(ops)):
            finding = self._first_jump()
        else:
            finding = self._first_jump(before=ops[0]) or finding
        self._conclude(finding, self._what_drifts(first))

    def _conclude(self, finding: Finding | None, why_they_drift: str) -> None:
        if finding:
            self._found.findings.append(finding)
        else:
            if self._region_causes:
                self._region_causes.add_limits(self._found)
            self._note_drift(why_they_drift)
            self._compare_endings()

    def _is_masked(self, ops: Ops) -> bool:
        """Whether the sums have nothing to say of an op, as of one that fills a mask with its dtype's extreme."""
        rows = (self.drift.ops[0] == ops[0]) & self.drift.paired
        return bool(np.isnan(self.drift.error[rows]).all())

    def _first_jump(self, before: int = 2**31 - 1) -> Finding | None:
        drift, jumps, doubted = self.drift, self.drift.jumps(), False
        jumps = jumps[drift.ops[0][jumps] < before]
        for row in jumps[:_MOST_JUMPS].tolist():
            ops = int(drift.ops[0][row]), int(drift.ops[1][row])
            so_far = drift.error[:row][~drift.integer[:row]]
            slack = min(4 * float(so_far[np.isfinite(so_far)].max(initial=0)), _MOST_SLACK)
            finding = self._causes.explain(ops, slack) if drift.paired[row] else self._causes.across(ops)
            if self._region_causes and (blamed := self._region_causes.explain(row, finding)):
                if isinstance(blamed, Finding):
                    return blamed
                self._found.inconclusive_reasons.append(blamed)
                return None
            if finding.kind in _BY_THE_KERNEL and drift.paired[row] and self._causes.drifted:
                continue
            if finding.kind in _BY_THE_KERNEL and drift.excused[row]:
                if not doubted and drift.error[row] > 1 / JUMP:
                    event, doubted = self.runs[0].event(ops[0]), True
                    self._found.inconclusive_reasons.append(
                        f"the runs part at {event.name} ({event.place} in A), and that may be no fault: its result is "
                        "not unique, is ill-conditioned, or follows a choice that rounding flipped"
                    )
                continue
            self._describe_jump(finding, row)
            return finding
        if len(jumps) > _MOST_JUMPS:
            self._found.inconclusive_reasons.append(
                f"{len(jumps) - _MOST_JUMPS:,} more jumps in the error were not looked into"
            )
        return None

    def _describe_jump(self, finding: Finding, row: int) -> None:
        drift = self.drift
        error, ratio, before = float(drift.error[row]), float(drift.ratio[row]), float(drift.inherited[row])
        finding.evidence |= {
            "error": error if np.isfinite(error) else None,
            "expected_error": float(drift.expected[row]),
        }
        if not np.isfinite(error):
            return
        came = f"at most {before:.2g}" if before > FLOOR else "no more than rounding"
        finding.details.append(f"relative error  {error:.2g}, where the inputs had {came}")
        if finding.kind == Cause.RESULT:
            confidence = finding.evidence.setdefault("confidence", "high" if ratio >= SURE else "medium")
            finding.notes.append(f"this is a jump, {ratio:,.0f} times what drift explains; confidence is {confidence}")
            finding.help.append("diff cannot tell which run is right: bisect each trace")

    def _note_drift(self, opening: str) -> None:
        drift = self.drift
        errors = drift.error[drift.judged & ~drift.equal & ~drift.integer & ~drift.ignored]
        if not len(errors) or self._found.inconclusive_reasons:
            return
        self._found.notes.append(
            f"{opening} there is drift only: the relative error is typically {np.median(errors):.1g}, and no op raises "
            f"it more than {max(drift.ratio[drift.judged & ~drift.ignored].max(), 1):.2g} times what is expected "
            f"(a jump is {JUMP} times)"
        )
        if len(blind := np.flatnonzero(~drift.judged & ~drift.integer & (drift.expected * JUMP >= 1))):
            event = self.runs[0].event(int(drift.ops[0][blind[0]]))
            self._found.notes.append(
                f"in {len(blind):,} of {len(drift.judged):,} results, drift or cancellation could hide even a gross "
                f"error; the first is that of {event.name} ({event.place} in A)"
            )

    def _compare_the_rest(self) -> None:
        """Every pair agrees, so what is left is what one run did and the other did not."""
        pairs, found = self.pairs, self._found
        if self._resume:  # the original may well have been killed, and either may go on for longer
            return
        if found.inconclusive_reasons or not sum(len(pairs.unpaired(side)) for side in (0, 1)):
            self._compare_endings()
        elif starts := self._unshared_results() if found.bitwise else None:
            found.findings.append(self._causes.branch(starts))
        elif not found.bitwise and (jump := self._first_jump()):
            found.findings.append(jump)
        else:
            self._compare_endings()

    def _unshared_results(self) -> dict[int, int]:
        """Unpaired ops that leave a shared tensor changed, or that end two branches in different results."""
        pairs, changing, ending = self.pairs, list[Array](), list[Array]()
        for side, run in enumerate(self.runs):
            writes, paired = run.writes, pairs.pair_of[side] >= 0
            extra = (writes.op >= 0) & ~paired[writes.op] & (writes.digested | writes.in_part) & ~writes.scratch
            used = np.zeros(writes.size, bool)
            used[run.producer[(run.producer >= 0) & paired[run.reads.op]]] = True
            shared = used | ((writes.op >= 0) & paired[writes.op])
            final = run.by_storage[np.append(np.diff(run.storages) != 0, True)]
            final = final[extra[final] & ~used[final]]
            changed = final[np.isin(writes.storage[final], writes.storage[shared])]
            unread = final[~np.isin(final, run.producer[run.by_name(operators.makes_tensors, bool)[run.reads.op]])]
            changing.append(changed)
            ending.append(np.sort(unread))
        for side, run in enumerate(self.runs):
            other, rows = self.runs[1 - side].writes, changing[side]
            rows = rows[~np.isin(run.writes.hash[rows], other.hash[changing[1 - side]])]
            if len(rows):
                touched = np.isin(run.writes.storage, run.writes.storage[rows]) & (run.writes.op >= 0)
                ops = run.writes.op[touched]
                after = ops[(pairs.pair_of[side][ops] < 0) & (ops > pairs.ops[side].max(initial=-1))]
                return {side: int(after.min() if len(after) else run.writes.op[rows.min()])}
        a, b = (run.writes for run in self.runs)
        left, right = ending[0][~np.isin(a.hash[ending[0]], b.hash)], ending[1][~np.isin(b.hash[ending[1]], a.hash)]
        gaps = np.searchsorted(pairs.ops[0], a.op[left]), np.searchsorted(pairs.ops[1], b.op[right])
        for gap in np.intersect1d(*gaps)[:1].tolist():
            return {side: int(pairs.ops[side][gap - 1]) + 1 if gap else 0 for side in (0, 1)}
        return {}

    def _compare_endings(self) -> None:
        endings = [_ending(run.trace) for run in self.runs]
        if bool(endings[0]) == bool(endings[1]) or self._resume:
            return
        side = int(bool(endings[1]))
        run, message = self.runs[side], f"only {'AB'[side]} ends early: {endings[side]}"
        notes = ["this is its last op; bisect says more about the failure"]
        finding = self._causes.words.finding(run, run.ops.size - 1, Cause.CONTROL_FLOW, message, notes=notes)
        self._found.findings.append(finding)

    def _count(self) -> None:
        pairs, found = self.pairs, self._found
        coverage, unjudged = found.coverage, np.zeros(pairs.size, bool)
        if not found.bitwise and pairs.differs.any():
            drift = self.drift
            unjudged[pairs.pair_of[0][drift.ops[0][drift.paired & ~drift.judged]]] = True
            judged = np.zeros(pairs.size, bool)
            judged[pairs.pair_of[0][drift.ops[0][drift.paired]]] = True
            unjudged |= pairs.any_output(pairs.unequal) & ~judged
        comparable = ~pairs.undigested
        if self._region_causes and not found.bitwise:
            comparable &= ~self._region_causes.beyond
        unjudged &= comparable
        coverage.checked = int((comparable & ~unjudged).sum())
        coverage.matched = int((comparable & ~pairs.differs & ~unjudged).sum())
        coverage.close = 0 if found.bitwise or found.findings else coverage.checked - coverage.matched
        reasons = {"with no digest": pairs.undigested.sum(), "where sums cannot tell a jump from drift": unjudged.sum()}
        reasons |= {f"only in {'AB'[side]}": len(self._extra(side)) for side in (0, 1)}
        outside = sum(run.ops.size - len(window) for run, window in zip(self.runs, pairs.windows, strict=True))
        reasons["outside the steps that both runs have"] = outside
        if self._region_causes and not found.bitwise:
            self._region_causes.count(found)
        coverage.unchecked.update({reason: int(count) for reason, count in reasons.items() if count})
        shorter = min(map(len, pairs.windows))
        if not (shorter or found.findings):
            found.inconclusive_reasons.append("the state was restored, but the runs have no step in common")
        if not found.findings and not found.inconclusive_reasons and 10 * coverage.checked < shorter:
            found.inconclusive_reasons.append(f"only {coverage.checked:,} of {shorter:,} ops could be compared")

    def _extra(self, side: int) -> Array:
        """The ops that have no partner, and are neither part of a compiled region nor in the place of one."""
        ops = self.pairs.unpaired(side)
        return ops[~self._region_causes.accounts_for(side)[ops]] if self._region_causes else ops

    def _note_what_was_passed_over(self) -> None:
        pairs, notes = self.pairs, self._found.notes
        for side, run in enumerate(self.runs):
            if len(extra := self._extra(side)):
                event = run.event(int(extra[0]))
                notes.append(f"the first op that only {'AB'[side]} has is {event.name} ({event.place})")
            if len(parts := run.writes.op[run.writes.in_part]) and not any(_IN_PART in note for note in notes):
                event = run.event(int(parts[0]))
                notes.append(
                    f"of large tensors, such as that of {event.name} ({event.place} in {'AB'[side]}), {_IN_PART}"
                )
        if not pairs.unequal.any():
            return
        first = pairs.first_difference()
        for flags, why in (
            (pairs.discarded, "its result is overwritten before anything else uses it"),
            (pairs.partly_unwritten, "it writes into memory from torch.empty, whose leftovers its digest may cover"),
        ):
            if flags.any() and (first is None or pairs.pair[flags][0] < first):
                event = self.runs[0].event(self._ops(pairs.pair[flags][0])[0])
                notes.append(f"{event.name} ({event.place} in A) differs, but {why}")


def _by(error: float) -> str:
    return f"a relative error of {error:.2g}" if np.isfinite(error) else "the difference"


def _ending(trace: Trace) -> str:
    info = trace.info
    if info.state == Ending.DIED:
        return "its process died"
    return info.failure.error if info.failure else next(iter(info.device_errors.values()), "")
