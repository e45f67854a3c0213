"""The ops whose Infs and NaNs the program put there on purpose, such as a `-inf` mask, and that did no harm."""

from dispatchdbg.analysis.nonfinite import rows
from dispatchdbg.analysis.nonfinite.operators import Traits
from dispatchdbg.analysis.nonfinite.rows import Row
from dispatchdbg.analysis.nonfinite.sweep import Sweep
from dispatchdbg.analysis.nonfinite.trail import Origin, Region
from dispatchdbg.store.reader import Trace


class _Sorting(Sweep):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.meant: list[tuple[int, Origin]] = []
        self.unmeant: set[int] = set()

    def _wrote(self, row: Row, traits: Traits, region: Region) -> None:
        super()._wrote(row, traits, region)
        for trail in filter(None, (region.nan, region.inf)):
            if trail.is_unintended:
                self.unmeant.add(row.place.at)
            else:
                self.meant.append((row.place.at, trail.origin))


def ops_in(trace: Trace) -> list[int]:
    if not rows.any_non_finite(trace):
        return []
    (sweep := _Sorting(trace)).run()
    sweep.finish()
    harmful = sweep.unmeant | {index for index, origin in sweep.meant if origin.arrivals}
    return sorted({index for index, _ in sweep.meant} - harmful)
