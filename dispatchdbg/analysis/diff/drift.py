"""Telling slow drift from a jump, where two runs cannot be expected to have the same bits.

A digest's probes are sums with random weights, so the difference of two probes estimates the 2-norm of the difference
of two tensors. An op is expected to pass on the relative error of its inputs, add one rounding, and amplify both as
its `Response` says. A jump is an error many times that.
"""

import numpy as np

from dispatchdbg.analysis.arrays import Array, group_max
from dispatchdbg.analysis.diff import operators
from dispatchdbg.analysis.diff.columns import Run, Table, have_like_digests
from dispatchdbg.analysis.diff.operators import Response
from dispatchdbg.analysis.diff.pairs import Pairs
from dispatchdbg.model import traits

JUMP = 16  # times the expected error; docs/measurements.md has what healthy runs reach
SURE = 100
FLOOR = 2.0**-19  # the error of a digest's own sums
_WEIGHT = 0.76  # the root mean square of a probe's weights
# Two probes can underestimate an error by luck, so a tensor also inherits from its ancestors, less with each op.
_GENERATIONS, _FADING = 12, 0.6
_LARGEST_EXPONENT = 32
_LONGEST_RUN_OF_COPIES = 3
_HALF_ROUNDING, _HALF_SMALLEST, _HALF_LARGEST = 2.0**-11, 2.0**-24, 65504


def peak_of(writes: Table, rows: Array | slice) -> Array:
    low, high = writes.min[rows], writes.max[rows]
    return np.where(low <= high, np.maximum(-low, high), np.float32(0))


def norm_of(writes: Table, rows: Array | slice) -> Array:
    """An estimate of the 2-norm: the geometric mean of its bounds."""
    total, peak = writes.abs_sum[rows], peak_of(writes, rows)
    lower = np.maximum(total / np.sqrt(np.maximum(writes.numel[rows], 1)), peak)
    return np.sqrt(lower) * np.sqrt(np.sqrt(total) * np.sqrt(peak))  # type: ignore[no-any-return]


def relative_errors(a: Table, left: Array, b: Table, right: Array, by_shape: bool = True) -> Array:
    """NaN where the digests cannot say, and Inf where one tensor alone is finite or the shapes differ."""

    def apart(name: str) -> Array:
        return np.abs(getattr(a, name)[left] - getattr(b, name)[right])  # type: ignore[no-any-return]

    error = np.hypot(apart("probe_a"), apart("probe_b")) / np.float32(_WEIGHT * 2**0.5)
    error = np.maximum(error, np.maximum(apart("sum"), apart("abs_sum")) / np.sqrt(np.maximum(a.numel[left], 1)))
    error = np.fmax(error, np.fmax(apart("min"), apart("max")))
    norm = np.maximum(norm_of(a, left), norm_of(b, right))
    error = np.where(norm > 0, error / norm, np.float32(0))
    for writes, rows in ((a, left), (b, right)):  # a mask filled with the dtype's extreme drowns all else
        extreme = np.where(writes.rounding[rows] == _HALF_ROUNDING, _HALF_LARGEST, 3e38)
        error[(peak_of(writes, rows) >= extreme) | np.isinf(writes.abs_sum[rows])] = np.nan
    error[a.nonfinite[left] != b.nonfinite[right]] = np.nan
    error[((a.nonfinite[left] > 0) != (b.nonfinite[right] > 0)) | (by_shape & (a.shape[left] != b.shape[right]))] = (
        np.inf
    )
    error[~have_like_digests(a, left, b, right)] = np.nan
    return error


class Drift:
    """Columns with a row for each two writes that should hold the same values, in the order of the runs.

    They are the outputs of paired ops (`paired`), and what paired ops read. The latter spans work that the runs do
    with different ops, such as a fused optimizer and a plain one.
    """

    def __init__(self, pairs: Pairs) -> None:
        self._pairs = pairs
        with np.errstate(all="ignore"):
            self._choose()
            self._measure()
            self._expect()
            # Unrelated tensors have an error of about 1, and anything beyond that is the probes' luck.
            capped = np.where(np.isinf(self.error), self.error, np.minimum(self.error, 1))
            self.ratio = np.nan_to_num(capped / self.expected, nan=0, posinf=np.inf)
        self.judged = self.equal | (~np.isnan(self.error) & ~self.excused & (self.expected * JUMP < 1))

    def _measure(self) -> None:
        a, b = self._pairs.a.writes, self._pairs.b.writes
        self.ops = a.op[self.left], b.op[self.right]
        self.equal = self._pairs.same_bits(self.left, self.right)
        self.error = np.where(self.equal, 0, relative_errors(a, self.left, b, self.right))

    def _sides(self) -> list["Side"]:
        rows = self.left, self.right
        return [Side(run, rows[side], self.error, self.equal) for side, run in enumerate(self._pairs.runs)]

    def _choose(self) -> None:
        pairs, (a, b) = self._pairs, self._pairs.runs
        reads = pairs.reads
        left, right = a.producer[reads[0]], b.producer[reads[1]]
        # Where the results are written alike and read differently, or the reverse, one run has permuted its dimensions.
        read_alike = a.reads.stride[reads[0]] == b.reads.stride[reads[1]]
        same_shape = a.writes.shape[left] == b.writes.shape[right]
        permuted = np.where(a.writes.stride[left] == b.writes.stride[right], ~read_alike, read_alike & same_shape)
        # Autograd groups the terms of a gradient by the casts in its way, so only the whole sum is alike.
        accumulates = (a.by_name(operators.accumulates, bool) & a.ops.backward)[pairs.ops[0]]
        usable = a.covered[reads[0]] & b.covered[reads[1]] & ~permuted
        usable &= ~accumulates[pairs.pair_of[0][a.reads.op[reads[0]]]]
        left, right, readers = left[usable], right[usable], pairs.pair_of[0][a.reads.op[reads[0][usable]]]
        # Casts of like tensors on one line may be wrongly paired, unless an op then reads their results alike.
        loose, partners = a.by_name(traits.is_copy, bool)[pairs.ops[0]], pairs.partner[left] == right
        loose |= accumulates
        for _ in range(_LONGEST_RUN_OF_COPIES):
            loose[pairs.pair_of[0][a.writes.op[left[partners & ~loose[readers]]]]] = False
        final = self._final_writes(left[~loose[readers]], right[~loose[readers]])
        new = self._comparable(left, right)
        left, right, readers = left[new], right[new], readers[new]
        mistaken = loose & accumulates
        mistaken[readers[loose[readers] & (relative_errors(a.writes, left, b.writes, right) > 1 / JUMP)]] = True
        left, right = np.append(left[~loose[readers]], final[0]), np.append(right[~loose[readers]], final[1])
        implied = np.unique(left.astype(np.int64) << 32 | right)
        own_a, own_b = pairs.writes
        # Devices differ in the shapes of results that are only there for backward.
        first = np.concatenate([[True], np.diff(pairs.pair) != 0])[: len(own_a)] & a.writes.overwrites[own_a]
        alike = a.writes.shape[own_a] == b.writes.shape[own_b]
        kept = ~mistaken[pairs.pair] & (alike | (first & ~loose[pairs.pair]))
        left = np.append(own_a[kept], (implied >> 32).astype(np.int32))
        right = np.append(own_b[kept], (implied & 0xFFFFFFFF).astype(np.int32))
        ignored = np.append((pairs.discarded | pairs.partly_unwritten)[kept], np.zeros(len(implied), bool))
        self._arrange(left, right, np.arange(len(left)) < kept.sum(), ignored)

    def _arrange(self, left: Array, right: Array, paired: Array, ignored: Array) -> Array:
        """Puts the rows in the order of the runs, and gives that order."""
        pairs, (a, b) = self._pairs, self._pairs.runs
        when = np.maximum(
            np.searchsorted(pairs.ops[0], a.writes.op[left]) * 2 + (pairs.pair_of[0][a.writes.op[left]] >= 0),
            np.searchsorted(pairs.ops[1], b.writes.op[right]) * 2 + (pairs.pair_of[1][b.writes.op[right]] >= 0),
        )
        order = np.argsort(when, kind="stable")
        self.left, self.right, self.paired, self.ignored = left[order], right[order], paired[order], ignored[order]
        return order

    def _comparable(self, left: Array, right: Array) -> Array:
        a, b = self._pairs.a.writes, self._pairs.b.writes
        usable = a.digested[left] & b.digested[right] & ~a.scratch[left] & ~b.scratch[right]
        return usable & (a.shape[left] == b.shape[right]) & (self._pairs.partner[left] != right)  # type: ignore[no-any-return]

    def _final_writes(self, left: Array, right: Array) -> tuple[Array, Array]:
        """What tensors that both runs read hold in the end, where unpaired ops wrote it in the same step."""
        pairs, found = self._pairs, []
        for run, rows in zip(pairs.runs, (left, right), strict=True):
            found.append(run.by_storage[np.searchsorted(run.storages, run.writes.storage[rows], "right") - 1])
        new = self._comparable(*found) & (found[0] != left) & (found[1] != right)
        left, right = found[0][new], found[1][new]
        ops = pairs.a.writes.op[left], pairs.b.writes.op[right]
        kept = (pairs.pair_of[0][ops[0]] < 0) & (pairs.pair_of[1][ops[1]] < 0)
        for name in ("step", "line"):
            kept &= getattr(pairs.a.ops, name)[ops[0]] == getattr(pairs.b.ops, name)[ops[1]]
        return left[kept], right[kept]

    def _expect(self) -> None:
        a, b = self._pairs.runs
        sides = self._sides()
        self.inherited = np.maximum(sides[0].inherited[self.ops[0]], sides[1].inherited[self.ops[1]])
        level = np.maximum(np.maximum(a.ops.rounding[self.ops[0]], b.ops.rounding[self.ops[1]]), self.inherited)
        level = np.maximum(level, np.float32(FLOOR))
        response = a.by_name(operators.response, np.int8)[self.ops[0]]
        free = (response == Response.FREE) | (b.by_name(operators.response, np.int8)[self.ops[1]] == Response.FREE)
        response[~self.paired] = Response.STEEP
        norm = np.maximum(norm_of(a.writes, self.left), norm_of(b.writes, self.right))
        self.expected = level * np.fmax(sides[0].gain(response, norm), 1)
        for run, rows in ((a, self.left), (b, self.right)):
            half = np.flatnonzero(run.writes.rounding[rows] == _HALF_ROUNDING)
            underflow = _HALF_SMALLEST * np.sqrt(run.writes.numel[rows[half]]) / norm[half]
            self.expected[half] = np.fmax(self.expected[half], underflow)
        exact = sides[0].exact[self.ops[0]] & sides[1].exact[self.ops[1]]
        steep = np.flatnonzero((response == Response.STEEP) & ~(exact & self.paired))
        peak = np.maximum(peak_of(a.writes, self.left[steep]), peak_of(b.writes, self.right[steep]))
        flips = np.fmax(np.sqrt(level[steep]) / 2, 3 / JUMP * peak / norm[steep] * self.paired[steep])
        self.expected[steep] = np.maximum(self.expected[steep], flips)
        spread = np.maximum(sides[0].divisor_spread()[self.ops[0]], sides[1].divisor_spread()[self.ops[1]])
        self.expected = np.fmax(self.expected, np.minimum(level * spread / JUMP, 1) * ~exact)
        self.integer = a.writes.rounding[self.left] == 0
        # Integers that come from the same bits have no rounding to differ by.
        strict = self.integer & exact & ~a.by_name(operators.breaks_ties, bool)[self.ops[0]]
        wrong = strict & ~self.equal & (a.writes.dtype[self.left] == b.writes.dtype[self.right]) & (self.error >= 0)
        self.error[wrong] = np.maximum(self.error[wrong], np.float32(SURE * FLOOR))
        self.expected[wrong] = FLOOR
        chosen = (sides[0].chosen[self.ops[0]] | sides[1].chosen[self.ops[1]]) & (response != Response.STEEP)
        self.excused = free | chosen | (self.integer & ~strict)
        self.excused |= sides[0].unmeasured[self.ops[0]] | sides[1].unmeasured[self.ops[1]]

    def jumps(self) -> Array:
        return np.flatnonzero((self.ratio >= JUMP) & ~self.ignored & ~(self.excused & self.integer))


class Side:
    """What reaches each op of one run. `unseen` is the error that each write may have, whatever was measured."""

    def __init__(self, run: Run, rows: Array, error: Array, equal: Array, unseen: Array | None = None) -> None:
        writes, count = run.writes, run.ops.size
        self._run, self._rows = run, rows
        known = run.producer >= 0
        self._known, self._producer, self._reader = known, run.producer[known], run.reads.op[known]
        floating, made = writes.rounding > 0, writes.op >= 0
        own, fading = np.zeros(writes.size, np.float32), np.ones(writes.size, np.float32)
        measured = ~np.isnan(error)
        np.maximum.at(own, rows[measured], np.minimum(error[measured], 1))
        fading[rows[measured]] = _FADING
        fading[rows[equal]] = _FADING**2  # a mask or a zero may hide what its inputs still carry
        differs = made.copy()
        differs[rows[equal]] = False
        self.exact = ~self._over_inputs(differs) & (run.ops.rounding * self._over_inputs(~made) == 0)
        self.chosen = self._over_inputs((own > 0) & ~floating)  # it read indices or a mask that differ
        self.unmeasured = self._over_inputs(writes.in_part)  # it read a tensor whose error is known only in part
        own = np.maximum(own * floating, run.ops.rounding[writes.op] * (differs & floating))
        own = own if unseen is None else np.maximum(own, unseen)
        partial = np.flatnonzero((run.previous >= 0) & made)
        earlier = run.previous[partial]
        partial = partial[
            (writes.start[partial] > writes.start[earlier]) | (writes.stop[partial] < writes.stop[earlier])
        ]
        level = own
        for _ in range(_GENERATIONS):
            self.inherited = group_max(level[self._producer], self._reader, count)
            level, before = np.maximum(own, fading * self.inherited[writes.op] * made), level
            level[partial] = np.maximum(level[partial], before[run.previous[partial]])

    def _over_inputs(self, column: Array) -> Array:
        return group_max(column[self._producer], self._reader, self._run.ops.size)

    def divisor_spread(self) -> Array:
        """An op's largest divisor over its smallest. Adam divides a gradient that is all rounding by its own size."""
        run, writes = self._run, self._run.writes
        dividing = run.by_name(operators.divides, bool)[self._reader] & run.reads.divisor[self._known]
        rows = self._producer[dividing]
        spread = np.where(writes.min[rows] >= 0, writes.max[rows] / np.abs(writes.min[rows]), 0)
        fused = run.by_name(operators.is_fused, bool)[self._reader[dividing]]  # its divisor is made inside it
        spread = np.where(fused, np.inf, np.nan_to_num(spread, nan=0, posinf=np.inf)).astype(np.float32)
        return group_max(spread, self._reader[dividing], run.ops.size)

    def gain(self, response: Array, norm: Array) -> Array:
        """How many times larger than the result are the terms that it was made from."""
        run, writes = self._run, self._run.writes
        ops, count = writes.op[self._rows], np.maximum(writes.numel[self._rows], 1)
        norms = norm_of(writes, slice(None)) * (writes.rounding > 0)
        rms = norms / np.sqrt(np.maximum(writes.numel, 1))
        terms = np.zeros(len(ops), np.float32)
        for kind, size in (
            (Response.ADDING, self._over_inputs(rms)[ops] * np.sqrt(count)),
            (Response.SUMMING, self._over_inputs(norms)[ops]),
            (
                Response.EXPONENTIAL,
                np.minimum(self._over_inputs(peak_of(writes, slice(None)))[ops], _LARGEST_EXPONENT) * norm,
            ),
        ):
            np.copyto(terms, size, where=response == kind)
        gradients = norms[self._producer] * run.reads.gradient[self._known]
        np.copyto(terms, group_max(gradients, self._reader, run.ops.size)[ops], where=response == Response.GRADIENT)
        products = np.flatnonzero(response == Response.PRODUCT)
        if len(products) and run.reads.size > 1:
            last = np.searchsorted(run.reads.op, ops[products], "right") - 1
            x, y = run.producer[last - 1], run.producer[last]
            length = np.sqrt(writes.numel[x] * writes.numel[y] / count[products])
            terms[products] = rms[x] * rms[y] * np.sqrt(length * count[products]) * (x >= 0) * (y >= 0)
        return terms / norm
