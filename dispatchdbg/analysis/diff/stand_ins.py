"""How far a compiled region's result may lie from the eager one, worked out from the eager ops in its place.

Nothing is measured inside a region, so the error of its inputs is carried through those ops. Roundings add up as a
random walk does, and the largest amplification on the way counts once: multiplying them all would excuse anything.
"""

from typing import NamedTuple

import numpy as np

from dispatchdbg.analysis.arrays import Array
from dispatchdbg.analysis.diff import operators
from dispatchdbg.analysis.diff.columns import Run
from dispatchdbg.analysis.diff.drift import FLOOR, JUMP, Side, norm_of, peak_of
from dispatchdbg.analysis.diff.operators import Response

# How many of an op's elements are expected to lie within their error of a step.
_FLIP_IS_POSSIBLE, _FLIP_IS_LIKELY = 0.01, 0.05


class Reach(NamedTuple):
    """What reaches a tensor. All are relative errors but `depth`, and all are 0 where it must have the same bits."""

    level: float = 0.0  # the largest error of an input, or rounding, on the way
    amplified: float = 0.0  # the most that an op on the way made of that
    depth: int = 0  # the longest chain of ops that round
    doubt: float = 0.0  # what a flipped choice or an ill-conditioned op on the way could explain

    @property
    def expected(self) -> float:
        return float(max(self.amplified, FLOOR) * max(self.depth, 1) ** 0.5)


class StandIns:
    """Owns a `Reach` for each write of the eager run, and works them out in the order of its ops."""

    def __init__(self, run: Run, measured: Array) -> None:
        """`measured` has each write's error against the other run, or NaN."""
        self._run, self._done, writes = run, 0, run.writes
        self._reach: dict[int, Reach] = {}
        everything = np.arange(writes.size)
        side = Side(run, everything, np.full(writes.size, np.nan), np.zeros(writes.size, bool))
        norm = norm_of(writes, everything)
        self._response = run.by_name(operators.response, np.int8)
        gain = side.gain(self._response[writes.op], norm)
        self._gain = np.where(norm > 0, np.fmax(gain, 1), 1)
        self._rms = norm / np.sqrt(np.maximum(writes.numel, 1))
        self._one_element = np.nan_to_num(3 * peak_of(writes, everything) / norm, nan=np.inf)
        self._spread, self._names = side.divisor_spread() / JUMP, list(run.names)
        self._measured = measured

    def measure(self, write: int, error: float) -> None:
        """From here on, a write counts with the error that it turned out to have."""
        level = min(max(error, float(self._run.writes.rounding[write]), FLOOR), 1) if error else 0.0
        self._reach[write] = Reach(level, level, 0, np.inf if level and not self._run.writes.rounding[write] else 0.0)

    def reach(self, write: int) -> Reach:
        writes = self._run.writes
        while self._done <= write:
            if writes.op[self._done] >= 0 and np.isnan(self._measured[self._done]):
                self._reach[self._done] = self._through(self._done)
            elif writes.op[self._done] >= 0:
                self.measure(self._done, float(self._measured[self._done]))
            self._done += 1
        return self._reach.get(write, Reach())

    def _inputs(self, write: int, name: str) -> Reach:
        run = self._run
        reads = run.reads_of(int(run.writes.op[write]))
        sources = run.producer[reads.start : reads.stop].tolist()
        if "_foreach_" in name:  # each tensor of a list meets only those at its own position, which have its size
            sources = [at for at in sources if run.writes.numel[at] in (1, run.writes.numel[write])]
        if self._is_partial(write):
            sources.append(int(run.previous[write]))
        found = [Reach()]
        for source in sources:
            if reach := self._reach.get(source):
                if operators.adds(name) and 0 < self._rms[source] < self._rms[write]:  # a small term matters little
                    share = float(self._rms[source] / self._rms[write])
                    reach = reach._replace(level=reach.level * share, amplified=reach.amplified * share)
                found.append(reach)
        return Reach(*map(max, zip(*found, strict=True)))

    def _is_partial(self, write: int) -> bool:
        writes, earlier = self._run.writes, self._run.previous[write]
        return bool(earlier >= 0 and writes.numel[write] < writes.numel[earlier])

    def _through(self, write: int) -> Reach:
        run, writes = self._run, self._run.writes
        op = int(writes.op[write])
        name, rounding = self._names[run.ops.name[op]], float(run.ops.rounding[op])
        level, amplified, depth, doubt = reach = self._inputs(write, name)
        is_integer = not writes.rounding[write]
        if is_integer and operators.breaks_ties(name):
            doubt = np.inf if "sort" in name or "topk" in name else doubt
        # Inductor skips a cast to half precision, so that is the one copy that may differ.
        keeps_bits = is_integer or operators.rounds(name) or (operators.selects(name) and rounding < FLOOR)
        if keeps_bits and not level:
            return reach._replace(doubt=doubt)
        level = max(level, rounding, FLOOR)
        amplified = max(amplified, level * float(self._gain[write]))
        if operators.scales_by_history(name):
            amplified = max(amplified, min(level * float(self._spread[op]), 1))
        elif operators.divides(name):
            doubt = max(doubt, JUMP * level * float(self._spread[op]))
        if operators.rounds(name) or self._response[op] == Response.FREE:
            doubt = np.inf
        elif reach.level and (operators.has_step(name) or (is_integer and rounding)):
            reads = run.reads_of(op)
            near = reach.level * writes.numel[run.producer[reads.start : reads.stop]].max(initial=1)
            if near >= _FLIP_IS_LIKELY:
                amplified = max(amplified, (reach.level / (depth + 1)) ** 0.5 / 2)
            if is_integer:  # equal values are common, and a tie may go either way
                doubt = np.inf if near >= _FLIP_IS_POSSIBLE or name.startswith("aten._to_copy") else doubt
            elif near >= _FLIP_IS_POSSIBLE:
                doubt = max(doubt, float(self._one_element[write]))
        return Reach(level, amplified, depth + (not keeps_bits), doubt)
