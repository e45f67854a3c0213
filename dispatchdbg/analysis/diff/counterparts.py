"""Finding the eager tensor that answers to each output of a compiled region.

Between two pairs of ops, the compiled run has regions and autograd's glue, and the eager run has the ops in their
place. A counterpart is *sure* when the structure of the runs names it, and only then may its values disagree.
Otherwise it is found by its values, or not at all: eager mode may never hold that tensor whole.
"""

from dataclasses import dataclass

import numpy as np

from dispatchdbg.analysis.arrays import Array, inverse
from dispatchdbg.analysis.diff import operators
from dispatchdbg.analysis.diff.columns import Run, Table
from dispatchdbg.analysis.diff.drift import JUMP, norm_of, peak_of, relative_errors
from dispatchdbg.analysis.diff.pairs import Pairs
from dispatchdbg.analysis.diff.regions import Regions
from dispatchdbg.analysis.diff.stand_ins import Reach, StandIns
from dispatchdbg.model.graph import is_backward

_UNRELATED = 1 / 4  # an error at which a likeness of values may be luck


@dataclass
class Match:
    compiled: int  # rows of `Run.writes`
    eager: int
    error: float
    in_order: bool  # whether the error would show elements that changed places
    reach: Reach

    @property
    def agrees(self) -> bool:
        return not min(self.error, 1) >= JUMP * self.reach.expected and not np.isinf(self.error)


class Counterparts:
    """`matches` and `missing` divide the digested writes of the compiled run's unpaired ops."""

    def __init__(self, pairs: Pairs, regions: Regions, measured: Array) -> None:
        self._pairs, self._regions, side = pairs, regions, regions.side
        self._compiled, self._eager = compiled, eager = regions.compiled, regions.eager
        self._stand_ins = StandIns(eager, measured)
        self.matches: dict[int, Match] = {}
        self.missing: list[int] = []
        self.unlike: set[int] = set()  # outputs that agree with none of the eager tensors that could be theirs
        self.unseen = np.zeros(compiled.writes.size, np.float32)  # the error of a write that could not be measured
        self.gaps = [np.searchsorted(pairs.ops[at], np.arange(run.ops.size)) for at, run in enumerate(pairs.runs)]
        self._families = eager.by_name(operators.family, object)
        self._unread, self._eager_unread = _unread(compiled), _unread(eager)
        self._taken = np.zeros(eager.writes.size, bool)
        self._next, self._eager_next = _following(compiled), _following(eager)
        self._follow_readers()
        ours, theirs = (self._unpaired_writes(at) for at in (side, 1 - side))
        our_gaps, their_gaps = self.gaps[side][compiled.writes.op[ours]], self.gaps[1 - side][eager.writes.op[theirs]]
        for gap in np.unique(our_gaps).tolist():
            bounds = [slice(*np.searchsorted(gaps, [gap, gap + 1])) for gaps in (our_gaps, their_gaps)]
            self._match_gap(ours[bounds[0]], theirs[bounds[1]])

    def _unpaired_writes(self, side: int) -> Array:
        writes = self._pairs.runs[side].writes
        unpaired = (writes.op >= 0) & (self._pairs.pair_of[side][writes.op] < 0)
        return np.flatnonzero(unpaired & ~writes.scratch & (writes.numel > 0) & writes.digested)

    def _follow_readers(self) -> None:
        """What two paired ops read is the same tensor, and so is what they write."""
        pairs, side, (compiled, eager) = self._pairs, self._regions.side, (self._compiled, self._eager)
        ours, theirs = pairs.reads[side], pairs.reads[1 - side]
        self._storages = dict(zip(compiled.reads.storage[ours], eager.reads.storage[theirs], strict=True))
        written = compiled.writes.storage[pairs.writes[side]], eager.writes.storage[pairs.writes[1 - side]]
        self._storages.update(zip(*written, strict=True))
        left, right, a, b = compiled.producer[ours], eager.producer[theirs], compiled.writes, eager.writes
        usable = compiled.covered[ours] & eager.covered[theirs] & (pairs.pair_of[side][a.op[left]] < 0)
        usable &= (a.numel[left] == b.numel[right]) & (a.dtype[left] == b.dtype[right]) & b.digested[right]
        in_order = _read_in_order(compiled, ours) & _read_in_order(eager, theirs)
        in_order |= _same_order(a, left, b, right) & (compiled.reads.stride[ours] == eager.reads.stride[theirs])
        rows = np.flatnonzero(usable)[::-1]  # the first reader counts
        self._read_as = dict(zip(left[rows].tolist(), zip(right[rows], in_order[rows], strict=True), strict=True))

    def _match_gap(self, ours: Array, theirs: Array) -> None:
        found: list[Match] = []
        writes, inherited = self._compiled.writes, dict[int, float]()
        for outputs in np.split(ours, np.flatnonzero(np.diff(writes.op[ours])) + 1):
            op = int(writes.op[outputs[0]])
            # The eager ops of one gap are not cut into regions, so what an earlier one drifted is added here.
            sources = self._compiled.producer[self._compiled.reads_of(op)].tolist()
            before = max((inherited.get(source, 0.0) for source in sources), default=0.0)
            waiting = outputs.tolist()
            for settle in (False, True):  # outputs that agree take their counterparts first
                for write in list(waiting):
                    match = self._match(write, theirs, before)
                    if match and (settle or match.agrees):
                        waiting.remove(write)
                        found.append(match)
                        inherited[write] = min(np.nan_to_num(match.error), 1)
                        self._taken[match.eager] |= op in self._regions.events
            self.missing += waiting
            inherited |= dict.fromkeys(waiting, before)
            for write in waiting:
                self.unseen[write] = self._most_expected(write, theirs)
        for match in found:
            self.matches[match.compiled] = match
            self._storages.setdefault(writes.storage[match.compiled], self._eager.writes.storage[match.eager])
            if match.error:
                self.unseen[match.compiled] = min(match.reach.level if match.in_order else match.reach.expected, 1)
            if not np.isnan(match.error) and match.in_order:
                self._stand_ins.measure(match.eager, match.error)

    def _most_expected(self, write: int, theirs: Array) -> float:
        """Of the eager writes that a reader of this one may have read in its place."""
        storage = self._storages.get(self._compiled.writes.storage[write], -1)
        rows = theirs[self._eager.writes.storage[theirs] == storage].tolist()
        return min(max((self._stand_ins.reach(row).expected for row in rows), default=0.0), 1)

    def _match(self, write: int, theirs: Array, before: float) -> Match | None:
        a, b = self._compiled.writes, self._eager.writes
        if write in self._read_as:
            row, in_order = self._read_as[write]
            return self._best(write, np.array([row]), before, np.array([in_order]))
        like = theirs[(b.numel[theirs] == a.numel[write]) & (b.dtype[theirs] == a.dtype[write])]
        is_region = int(a.op[write]) in self._regions.events
        like = like[~self._taken[like]] if is_region else like
        sure = self._sure(write, like, theirs) if is_region and len(like) else like[:0]
        rows = sure if len(sure) else like
        if not len(rows):
            return None
        match = self._best(write, rows, before, _same_order(a, np.full(len(rows), write), b, rows))
        is_like = match.agrees and match.error < _UNRELATED
        if len(sure) or is_like:
            return match
        if a.overwrites[write] and self._regions.is_whole_result(write):
            self.unlike.add(write)
        # What autograd leaves in `.grad`, or a result that is all rounding, has no likeness to go by.
        ends = like[self._eager_unread[like] & ~self._taken[like]]
        if self._unread[write] and len(ends) and self._regions.glue[a.op[write]]:
            return self._best(write, ends, before, _same_order(a, np.full(len(ends), write), b, ends))
        return None

    def _sure(self, write: int, like: Array, theirs: Array) -> Array:
        """Those among which the counterpart of a region's output must be, or none."""
        a, b, regions = self._compiled.writes, self._eager.writes, self._regions
        op, following = int(a.op[write]), self._eager_next[like]
        if not a.overwrites[write]:
            return self._sure_of_mutated(write, like, theirs)
        like = like[(following < 0) | (following > theirs[-1])]
        like = like[self._eager.ops.backward[b.op[like]] == self._compiled.ops.backward[op]]
        ends: Array = like[self._eager_unread[like]] if self._unread[write] else like[:0]
        if is_backward(regions.events[op]):
            return ends
        if not (made := regions.node(write)):
            return ends[:0]
        rows: Array = like[self._eager.ops.line[b.op[like]] == regions.line_of(made.frame)]
        named = rows[self._families[b.op[rows]] == operators.family(made.node.op)]
        rows = named if len(named) or not operators.computes_whole(made.node.op) else rows
        ends = np.intersect1d(ends, rows)
        return ends if made.is_last and len(ends) else rows

    def _sure_of_mutated(self, write: int, like: Array, theirs: Array) -> Array:
        """The last eager write to that memory, or any of them if a later region of the gap writes it too."""
        a, gaps, later = self._compiled.writes, self.gaps[self._regions.side], self._next[write]
        rows: Array = theirs[self._eager.writes.storage[theirs] == self._storages.get(a.storage[write], -1)]
        rows = rows[~self._taken[rows]]
        rows = rows if later >= 0 and gaps[a.op[later]] == gaps[a.op[write]] else rows[-1:]
        return rows if np.isin(rows, like).all() else like[:0]

    def _best(self, write: int, rows: Array, before: float, in_order: Array) -> Match:
        a, b, left = self._compiled.writes, self._eager.writes, np.full(len(rows), write)
        errors = relative_errors(a, left, b, rows, by_shape=False)
        errors[a.hash[left] == b.hash[rows]] = 0
        unordered = _unordered_errors(a, left, b, rows)
        at = int(np.argmin(np.nan_to_num(np.where(in_order, errors, np.minimum(errors, unordered)), nan=_UNRELATED)))
        reach = self._stand_ins.reach(int(rows[at]))
        if before > reach.level:
            gain = reach.amplified / reach.level if reach.level else 1
            reach = reach._replace(level=before, amplified=before * gain)
        match = Match(write, int(rows[at]), float(errors[at]), True, reach)
        if not in_order[at] and np.isfinite(match.error) and not (match.agrees and match.error < _UNRELATED):
            match.error, match.in_order = float(unordered[at]), False
        if not a.rounding[write] and not reach.level and match.error:  # integers from the same bits have no rounding
            match.error = max(match.error, 2 * JUMP * reach.expected)
        return match


def _following(run: Run) -> Array:
    """For each write, the next one to its storage, or -1."""
    later = np.flatnonzero(run.previous >= 0)
    return inverse(run.previous[later], later, run.writes.size)


def _unread(run: Run) -> Array:
    """The writes that no op of their own pass reads. Eager mode's backward reads what a region would have saved."""
    known = run.producer >= 0
    producer, reader = run.producer[known], run.reads.op[known]
    unread = np.ones(run.writes.size, bool)
    unread[producer[run.ops.backward[reader] <= run.ops.backward[run.writes.op[producer]]]] = False
    return unread


def _same_order(a: Table, left: Array, b: Table, right: Array) -> Array:
    """Whether two digests walk through like memory in the same order."""
    alike = (a.shape[left] == b.shape[right]) & (a.stride[left] == b.stride[right])
    return alike | (a.row_major[left] & b.row_major[right])  # type: ignore[no-any-return]


def _read_in_order(run: Run, reads: Array) -> Array:
    """Whether an op reads a tensor's elements in the order in which its digest took them."""
    writes, rows = run.writes, run.producer[reads]
    whole = (run.reads.start[reads] == writes.start[rows]) & (run.reads.stop[reads] == writes.stop[rows])
    alike = run.reads.stride[reads] == writes.stride[rows]
    return whole & (alike | (run.reads.row_major[reads] & writes.row_major[rows]))  # type: ignore[no-any-return]


def _unordered_errors(a: Table, left: Array, b: Table, right: Array) -> Array:
    """From the statistics that do not depend on where an element stands. The plain sum serves as the probe."""

    def apart(name: str, scale: Array) -> Array:
        return np.nan_to_num(np.abs(getattr(a, name)[left] - getattr(b, name)[right]) / scale)  # type: ignore[no-any-return]

    peak, total = np.maximum(peak_of(a, left), peak_of(b, right)), np.maximum(a.abs_sum[left], b.abs_sum[right])
    norm = np.maximum(np.maximum(norm_of(a, left), norm_of(b, right)), np.abs(a.sum[left]))
    return np.maximum.reduce([apart("sum", norm), apart("abs_sum", total), apart("min", peak), apart("max", peak)])  # type: ignore[no-any-return]
