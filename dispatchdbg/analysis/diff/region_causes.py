"""What a difference in a compiled region's outputs means, in words, and what of the regions was not compared."""

import numpy as np

from dispatchdbg.analysis.arrays import Array
from dispatchdbg.analysis.diff.causes import Causes
from dispatchdbg.analysis.diff.drift import JUMP, SURE
from dispatchdbg.analysis.diff.pairs import Pairs
from dispatchdbg.analysis.diff.region_drift import RegionDrift
from dispatchdbg.analysis.diff.regions import Regions
from dispatchdbg.analysis.diff.stored import Stored
from dispatchdbg.analysis.diff.wording import Cause
from dispatchdbg.model.comparison import Comparison
from dispatchdbg.model.errors import TraceError
from dispatchdbg.model.events import GRAPH, TensorRef, short_name
from dispatchdbg.model.findings import Finding
from dispatchdbg.model.graph import input_name, is_backward, position_in
from dispatchdbg.store.paths import shown

_LONGEST_SEARCH = 256  # writes, back from a jump to a region's output that could not be measured


class RegionCauses:
    def __init__(self, pairs: Pairs, regions: Regions, drift: RegionDrift, causes: Causes) -> None:
        self._pairs, self._regions, self._drift, self._words = pairs, regions, drift, causes.words
        self._compiled, self._eager, self._side = regions.compiled, regions.eager, regions.side
        self._matches, self._gaps = drift.counterparts.matches, drift.counterparts.gaps
        self._unordered = {write for write, match in self._matches.items() if not match.in_order}
        self._unmeasured = {*drift.counterparts.missing}
        self._unmeasured |= {write for write, match in self._matches.items() if np.isnan(match.error)}
        self.beyond = pairs.ops[regions.side] >= drift.horizon  # the pairs that follow other random numbers
        self._bisect = f"dispatchdbg bisect {shown(self._compiled.trace.path)}"

    def explain(self, row: int, otherwise: Finding) -> Finding | str | None:
        """For a row of the drift that jumps: a finding, why it may be no fault, or None if no region is behind it."""
        drift, side = self._drift, self._side
        shows_in, match = int((drift.left, drift.right)[side][row]), drift.matches.get(row)
        if not match and otherwise.kind not in (Cause.RESULT, Cause.NONDETERMINISTIC, Cause.FLAGS):
            return None
        write = self._origin(shows_in)
        if write is None:
            return self._doubt(row, shows_in) if match else None
        if doubt := self._doubt(row, write):
            return doubt
        return self._other_data(write) or self._finding(write, row, shows_in)

    def _origin(self, write: int) -> int | None:
        """The region's output that a write has its error from: the earliest on the way that may disagree."""
        run, found = self._compiled, [write]
        for current in found:
            op = int(run.writes.op[current])
            if op in self._regions.events:
                while earlier := self._sources(current) & self._unmeasured & self._drift.counterparts.unlike:
                    current = min(earlier)
                return current
            sources = self._sources(current) & (self._unmeasured | self._unordered)
            found += sorted(sources.difference(found))[: _LONGEST_SEARCH - len(found)]
        return None

    def _sources(self, write: int) -> set[int]:
        run = self._compiled
        return {source for read in run.reads_of(int(run.writes.op[write])) for source in run.history(read)}

    def _what(self, write: int) -> str:
        op, ref = int(self._compiled.writes.op[write]), self._regions.output(write)
        if op not in self._regions.events:
            return f"the result of {self._compiled.event(op).name}"
        if ref.name.startswith("input"):
            return f"the mutated `{ref.name}`"
        event = self._regions.events[op]
        if GRAPH not in event.details:
            return f"output `{ref.name}`"
        at = position_in(ref.name)
        return f"the gradient of `{input_name(at)}`" if is_backward(event) else f"result {at}"

    def _where(self, op: int) -> str:
        return f"the compiled region ({self._compiled.event(op).place} in {'AB'[self._side]})"

    def _named(self, write: int) -> str:
        return f"{self._what(write)} of {self._where(int(self._compiled.writes.op[write]))}"

    def _doubt(self, row: int, write: int) -> str | None:
        drift, op = self._drift, int(self._compiled.writes.op[write])
        match, error = drift.matches.get(row), float(drift.error[row])
        graph, gap = self._regions.graph(op), int(self._gaps[self._side][op])
        if gap in drift.drawing and (graph is None or graph.draws):
            why = "it draws random numbers, which even with fallback_random may come in another order or layout"
        elif drift.excused[row] or (match and match.reach.doubt >= min(error, 1)):
            why = "the eager ops in its place make a choice that rounding can flip, or are ill-conditioned"
        elif drift.ratio[row] < JUMP:
            why = f"rounding and drift could explain {JUMP * drift.expected[row]:.2g}"
        else:
            return None
        return (
            f"{self._named(write)} differs from the eager run's by {error:.2g}, and that may be "
            f"no fault: {why}; `{self._bisect}` checks the region on its own inputs"
        )

    def _other_data(self, write: int) -> Finding | str | None:
        """Data from outside has no digest, so the region's is looked for among what the eager ops in its place read."""
        side, op = self._side, int(self._compiled.writes.op[write])
        gap, found = self._gaps[side][op], []
        for at in (side, 1 - side):
            run = self._pairs.runs[at]
            reads = np.flatnonzero((self._gaps[at] == gap)[run.reads.op] & (self._pairs.pair_of[at][run.reads.op] < 0))
            reads = reads[(run.producer[reads] >= 0) & (run.writes.op[run.producer[reads]] < 0)]
            reads = reads[run.reads.op[reads] <= op] if at == side else reads
            stored = Stored(run)
            try:
                found.append({read: stored.of_write(int(run.producer[read])) for read in reads.tolist()})
            except TraceError:
                found.append(dict.fromkeys(reads.tolist()))
        if found[0] and any(data is None for values in found for data in values.values()):
            return (
                f"{self._named(write)} differs from the eager run's, but without both values files "
                "it is not known whether the runs were given the same data"
            )
        ours, theirs = ({data.tobytes(): read for read, data in one.items() if data is not None} for one in found)
        lengths = {len(data) for data in theirs if data not in ours}
        for data, read in ours.items():
            if data not in theirs and len(data) in lengths:
                reader = int(self._compiled.reads.op[read])
                event = self._compiled.event(reader)
                ref = [ref for ref in event.inputs if ref.is_read][read - self._compiled.reads_of(reader).start]
                message = f"{event.name} is given different data or weights in `{ref.name}`"
                finding = self._words.finding(self._compiled, reader, Cause.DATA, message, evidence={"input": ref.name})
                finding.details.append(
                    f"{ref.name}  {ref}  is none of the tensors that the eager ops in its place read"
                )
                finding.help.append("if it is drawn or shuffled, seed numpy and Python's random as well as torch")
                return finding
        return None

    def _finding(self, write: int, row: int, shows_in: int) -> Finding:
        drift, side, regions = self._drift, self._side, self._regions
        op, ref = int(self._compiled.writes.op[write]), regions.output(write)
        theirs = int((drift.left, drift.right)[1 - side][row])
        eager = self._eager.event(int(self._eager.writes.op[theirs]))
        message = f"{self._what(write)} of a compiled region differs from the eager run's"
        finding = self._words.finding(self._compiled, op, Cause.RESULT, message)
        error, ratio = float(drift.error[row]), float(drift.ratio[row])
        finding.evidence |= {
            self._eager.label: eager.index,
            "output": ref.name,
            "error": error if np.isfinite(error) else None,
            "expected_error": float(drift.expected[row]),
            "confidence": "high" if ratio >= SURE and shows_in == write else "medium",
        }
        if made := regions.node(write):
            node, frame, _ = made
            if (frame.file, frame.line) != (finding.file, finding.line):
                self._words.relate(finding, self._compiled, regions.events[op], "region", "the region begins here")
            finding.file, finding.line = frame.file, frame.line
            self._words.quote(self._compiled, finding)
            finding.notes.append(f"{short_name(node.op)} on this line makes it; the fault may be in any op before that")
        ours = self._compiled.event(int(self._compiled.writes.op[shows_in]))
        sides = [
            (ours, regions.output(shows_in)),
            (eager, eager.outputs[theirs - int(np.searchsorted(self._eager.writes.index, eager.index))]),
        ]
        for label, (event, output) in zip("AB", sides[::-1] if side else sides, strict=True):
            finding.details.append(f"{label}  op {event.index}  {event.name}  {_summary(output)}")
        if np.isfinite(error):
            finding.details.append(f"relative error  {error:.2g}, where drift explains {drift.expected[row]:.2g}")
        if shows_in != write:
            finding.notes.append(
                "the error was measured at a later op, where both runs are sure to hold the same tensor"
            )
        if unknown := self._sources(write) & self._unmeasured:
            finding.evidence["confidence"] = "medium"
            finding.notes.append(f"it reads {self._named(min(unknown))}, which could not be compared")
        if (eager.file, eager.line) != (finding.file, finding.line):
            self._words.relate(finding, self._eager, eager, "counterpart", f"the eager run has {eager.name} here")
        is_foreign = (
            regions.lines is not None and self._eager.ops.line[self._eager.writes.op[theirs]] not in regions.lines
        )
        if is_foreign and shows_in == write and not self._compiled.ops.backward[op]:
            finding.evidence["confidence"] = "medium"
            finding.notes.append("the eager op's line is not in the region, so the two programs may differ there")
        finding.help.append(f"`{self._bisect}` checks the region against its graph, and names the op at fault")
        return finding

    def _unchecked(self) -> list[int]:
        """The regions' outputs that were not compared and reach nothing that was, in any call of their graph.

        A cache's last update is read by nothing, but the same code made the earlier ones.
        """
        run, drift = self._compiled, self._drift
        writes, reads = run.writes, run.reads
        witness = run.is_region.copy()
        witness[drift.ops[self._side][drift.judged | (~drift.integer & ~np.isnan(drift.error))]] = True
        last_witness: dict[int, int] = {}
        for storage, op in zip(reads.storage[witness[reads.op]], reads.op[witness[reads.op]], strict=True):
            last_witness[storage] = op
        found, witnessed = [], set()
        undigested = np.flatnonzero((writes.op >= 0) & run.is_region[writes.op] & ~writes.digested & (writes.numel > 0))
        for write in sorted({*self._unmeasured, *undigested.tolist()}, reverse=True):
            op, storage = int(writes.op[write]), writes.storage[write]
            sources = reads.storage[run.reads_of(op)]
            is_alias = writes.overwrites[write] and storage in sources and op in self._regions.events
            if op >= drift.horizon or is_alias:
                continue
            if last_witness.get(storage, -1) > op:
                last_witness.update({source: max(op, last_witness.get(source, -1)) for source in sources})
                witnessed.add(self._code_of(write))
            elif op in self._regions.events:
                found.append(write)
        return [write for write in found[::-1] if self._code_of(write) not in witnessed]

    def _code_of(self, write: int) -> tuple[int, ...]:
        """The same for one output in each call of one region."""
        run, op = self._compiled, int(self._compiled.writes.op[write])
        graph = self._regions.graph(op)
        return id(graph) if graph else int(run.ops.call[op]), int(run.ops.stack[op]), int(run.writes.name[write])

    def add_limits(self, found: Comparison) -> None:
        """What stands between runs with no finding and the verdict `clean`."""
        drift, writes = self._drift, self._compiled.writes
        if found.inconclusive_reasons:
            return
        if drift.horizon < self._compiled.ops.size:
            draw = self._eager.event(drift.drawing[int(self._gaps[self._side][drift.horizon])])
            found.inconclusive_reasons.append(
                f"{self._where(drift.horizon)} draws random numbers ({draw.name} at {draw.location}), and Inductor "
                "draws other ones than eager mode, so nothing from there on was compared: set "
                "torch._inductor.config.fallback_random = True, record again, and keep the values file"
            )
        elif unchecked := self._unchecked():
            found.inconclusive_reasons.append(
                f"{self._named(unchecked[0])} was not compared: no eager "
                "op is known to write that tensor whole, and no later op reads it. Have both runs clone it, or run "
                f"`{self._bisect}`"
            )
        elif alone := sorted(write for write in self._unmeasured if self._compiled.is_region[writes.op[write]]):
            found.notes.append(
                f"no eager tensor could be compared with {len(alone):,} of the regions' outputs, which are judged by "
                f"the ops that read them; the first is {self._named(alone[0])}"
            )
        if found.inconclusive_reasons:
            return
        if unordered := sorted(self._unordered.difference(self._compiled.producer.tolist())):
            found.notes.append(
                f"{self._named(unordered[0])} is another view of what "
                "the eager op wrote, so its values were compared and their order was not"
            )

    def accounts_for(self, side: int) -> Array:
        """The ops that belong to a region or stand in the place of one, if they have no partner."""
        ours = self._compiled.is_region | self._regions.glue
        if side == self._side:
            ours[self._compiled.writes.op[list(self._matches)]] = True
            return ours
        return np.isin(self._gaps[side], self._gaps[self._side][ours]) | ~self._regions.may_pair(side, by_line=True)

    def count(self, found: Comparison) -> None:
        """Each call of a region counts as one pair."""
        drift, coverage, rows = self._drift, found.coverage, np.array(list(self._drift.matches), int)
        ops = drift.ops[self._side][rows]
        checked = np.intersect1d(ops[drift.judged[rows]], self._regions.ops)
        matched = len(np.setdiff1d(checked, ops[~drift.equal[rows]]))
        coverage.checked += len(checked)
        coverage.matched += matched
        coverage.close += 0 if found.findings else len(checked) - matched
        if rest := int((self._regions.ops < drift.horizon).sum()) - len(checked):
            coverage.unchecked["compiled, with no result that can tell a jump from drift"] = rest
        if later := int(self.beyond.sum() + (self._regions.ops >= drift.horizon).sum()):
            coverage.unchecked["after other random numbers"] = later


def _summary(ref: TensorRef) -> str:
    return f"{ref}  {ref.digest.summary()}" if ref.digest else str(ref)
