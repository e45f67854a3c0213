"""Two aligned runs: which outputs and inputs answer to each other, and which of them have the same bits."""

from functools import cached_property

import numpy as np

from dispatchdbg.analysis.arrays import Array, group_max, inverse, join
from dispatchdbg.analysis.diff.alignment import Alignment
from dispatchdbg.analysis.diff.columns import SOURCES, Run, have_like_digests
from dispatchdbg.analysis.diff.regions import Regions
from dispatchdbg.model.events import Source

_LONGEST_DEAD_CHAIN = 16  # ops, such as those of trunc_normal_ and an upload


class Pairs:
    """`ops`, `writes` and `reads` each hold the rows in the first run, then the rows of their partners."""

    def __init__(
        self, a: Run, b: Run, regions: Regions | None = None, windows: tuple[range, range] | None = None
    ) -> None:
        self.runs = self.a, self.b = a, b
        self.windows = windows or (range(a.ops.size), range(b.ops.size))
        alignment = Alignment(a, b, regions, self.windows)
        self.ops, self.pair_of = (alignment.a, alignment.b), alignment.pair_of
        self.size = len(alignment.a)
        left, right = self._by_name(a.writes.op, a.writes.name, b.writes.op, b.writes.name)
        wanted = ~(a.writes.scratch[left] | b.writes.scratch[right])
        self.writes = left, right = left[wanted], right[wanted]
        self.reads = self._by_name(a.reads.op, a.reads.name, b.reads.op, b.reads.name)
        self.partner = inverse(left, right, a.writes.size)
        self.pair = self.pair_of[0][a.writes.op[left]]  # of each pair of writes
        self.digested = have_like_digests(a.writes, left, b.writes, right)
        self.unequal = self.digested & ~self.same_bits(left, right)
        self.same_setup = a.ops.setup[alignment.a] == b.ops.setup[alignment.b]
        self.other_outcome = a.ops.outcome[alignment.a] != b.ops.outcome[alignment.b]
        self.undigested = self.any_output(~self.digested)
        self.differs = self.any_output(self.unequal) | self.other_outcome

    def _by_name(self, ops_a: Array, names_a: Array, ops_b: Array, names_b: Array) -> tuple[Array, Array]:
        rows, keys = [], []
        for pair_of, ops, names in zip(self.pair_of, (ops_a, ops_b), (names_a, names_b), strict=True):
            rows.append(np.flatnonzero((ops >= 0) & (pair_of[ops] >= 0)).astype(np.int32))
            keys.append(pair_of[ops[rows[-1]]].astype(np.int64) << 32 | names[rows[-1]])
        left, right = join(*keys)
        return rows[0][left], rows[1][right]

    def any_output(self, flags: Array) -> Array:
        """For each pair of ops, whether a pair of its writes is flagged."""
        return group_max(flags, self.pair, self.size)

    def same_bits(self, left: Array | int, right: Array | int) -> Array:
        a, b = self.a.writes, self.b.writes
        same = have_like_digests(a, left, b, right)
        for name in ("hash", "shape", "dtype"):
            same &= getattr(a, name)[left] == getattr(b, name)[right]
        return same

    @cached_property
    def discarded(self) -> Array:
        """The unequal writes that were overwritten unread, as is a model's random start when a checkpoint is loaded."""
        return self._discarded(0) & self._discarded(1)

    def _discarded(self, side: int) -> Array:
        run, rows = self.runs[side], self.writes[side]
        writes = run.writes
        later = np.flatnonzero((run.previous >= 0) & writes.overwrites & writes.dense)
        earlier = run.previous[later]
        whole = (writes.start[later] <= writes.start[earlier]) & (writes.stop[earlier] <= writes.stop[later])
        dead, read = np.zeros(writes.size, bool), np.zeros(writes.size, bool)
        known = run.producer >= 0
        producer, reader = run.producer[known], run.reads.op[known]
        read[producer] = True
        dead[earlier[whole]] = True
        dead &= ~read
        made = writes.op >= 0
        writing = group_max(made[made], writes.op[made], run.ops.size)
        for _ in range(_LONGEST_DEAD_CHAIN if dead.any() else 0):
            alive = group_max(~dead[made], writes.op[made], run.ops.size) | ~writing
            needed = ~read & ~dead
            needed[producer[alive[reader]]] = True
            if np.array_equal(dead, ~needed):
                break
            dead = ~needed
        return dead[rows] & self.unequal

    @cached_property
    def partly_unwritten(self) -> Array:
        """The unequal writes that update memory fresh from `empty`, so that their digests cover leftovers too."""
        writes, rows = self.a.writes, self.writes[0]
        fresh = writes.storage[writes.source == SOURCES.index(Source.UNWRITTEN)]
        return self.unequal & ~writes.overwrites[rows] & np.isin(writes.storage[rows], fresh)

    def first_difference(self) -> int | None:
        if not self.differs.any():
            return None
        telling = self.any_output(self.unequal & ~self.discarded & ~self.partly_unwritten) | self.other_outcome
        return int(telling.argmax()) if telling.any() else None

    def unpaired(self, side: int) -> Array:
        window = self.windows[side]
        return window.start + np.flatnonzero(self.pair_of[side][window.start : window.stop] < 0)
