"""Drift between an eager and a compiled run: the rows of paired ops, and one for each output of a region."""

import numpy as np

from dispatchdbg.analysis.arrays import Array
from dispatchdbg.analysis.diff.counterparts import Counterparts, Match
from dispatchdbg.analysis.diff.drift import Drift, Side
from dispatchdbg.analysis.diff.pairs import Pairs
from dispatchdbg.analysis.diff.regions import Regions

_GROSS = 1 / 8


def _is_suspect(match: Match) -> bool:
    """Drift may be too wide for a jump to show. A gross error that is well above it still keeps the runs from clean."""
    return min(match.error, 1) >= max(_GROSS, 2 * match.reach.expected)


class RegionDrift(Drift):
    """`matches` has the rows that span a region. From the op `horizon` of the compiled run on, nothing is judged."""

    def __init__(self, pairs: Pairs, regions: Regions) -> None:
        self._regions = regions
        super().__init__(pairs)
        self.horizon = self._first_other_draw()
        self.beyond = self.ops[regions.side] >= self.horizon
        self.ignored |= self.beyond
        self.judged &= ~self.beyond

    def _measure(self) -> None:
        pairs, side = self._pairs, self._regions.side
        super()._measure()
        rows = self.left, self.right
        kept = pairs.pair_of[side][self.ops[side]] >= 0
        measured = np.full(self._regions.eager.writes.size, np.nan, np.float32)
        errors = np.where(self.equal, 0, np.maximum(self.error, np.finfo(np.float32).tiny))
        measured[rows[1 - side][kept & self.paired]] = errors[kept & self.paired]
        self.counterparts = Counterparts(pairs, self._regions, measured)
        matches = list(self.counterparts.matches.values())
        new = [np.array([getattr(match, name) for match in matches], np.int32) for name in ("compiled", "eager")]
        unset = np.zeros(len(matches), bool)
        order = self._arrange(
            np.append(self.left[kept], new[side]),
            np.append(self.right[kept], new[1 - side]),
            np.append(self.paired[kept], unset),
            np.append(self.ignored[kept], unset),
        )
        super()._measure()
        places = np.argsort(order)[kept.sum() :]
        self.matches: dict[int, Match] = dict(zip(places.tolist(), matches, strict=True))
        self.error[places] = [match.error for match in matches]
        self.equal[places] = [match.in_order and not match.error for match in matches]

    def _sides(self) -> list[Side]:
        rows, side, unseen = (self.left, self.right), self._regions.side, self.counterparts.unseen
        return [
            Side(run, rows[at], self.error, self.equal, unseen if at == side else None)
            for at, run in enumerate(self._pairs.runs)
        ]

    def _expect(self) -> None:
        super()._expect()
        for row, match in self.matches.items():
            self.error[row], self.expected[row] = match.error, match.reach.expected
            self.inherited[row], self.excused[row] = match.reach.level, False

    def jumps(self) -> Array:
        """With the regions' outputs that are suspect, though no jump."""
        suspect = [row for row, match in self.matches.items() if _is_suspect(match)]
        return np.union1d(super().jumps(), np.array([row for row in suspect if not self.ignored[row]], int))

    def _first_other_draw(self) -> int:
        """The first region whose eager ops draw random numbers, unless it was compiled to draw the same ones."""
        regions, gaps = self._regions, self.counterparts.gaps
        eager, side = regions.eager, regions.side
        drawing = np.unique(np.searchsorted(eager.ops.index, eager.generator_states))
        drawing = drawing[drawing < eager.ops.size]
        drawing = drawing[self._pairs.pair_of[1 - side][drawing] < 0]
        self.drawing = {int(gaps[1 - side][op]): op for op in drawing[::-1].tolist() if eager.draws(op)}  # by gap
        for op in regions.events:
            graph = regions.graph(op)
            draws = gaps[side][op] in self.drawing and (graph is None or graph.draws)
            if draws and not (graph and graph.compiler.get("inductor.fallback_random")):
                return op
        return regions.compiled.ops.size
