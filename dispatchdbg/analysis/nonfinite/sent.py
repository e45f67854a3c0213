"""Where the NaN or Inf that a process sent to others came from, whether or not it mattered in that process."""

from dispatchdbg.analysis.nonfinite.lineage import Sources, strongest
from dispatchdbg.analysis.nonfinite.rows import Row
from dispatchdbg.analysis.nonfinite.sweep import Sweep
from dispatchdbg.analysis.nonfinite.trail import Trail
from dispatchdbg.analysis.nonfinite.verdicts import _Writer
from dispatchdbg.model.findings import Finding
from dispatchdbg.store.reader import Trace


class Sent(Sweep):
    def __init__(self, trace: Trace, collectives: set[int]) -> None:
        super().__init__(trace, collectives)
        self.trails: dict[int, Trail] = {}  # by the collective's index
        self._writer = _Writer(trace, self)
        self.run()
        self.finish()

    def _note_reader(self, row: Row, sources: Sources) -> None:
        nan, inf = strongest(
            [(ref, region) for ref, region in sources if region.trail.is_fault or region.is_within(ref)]
        )
        if trail := nan or inf:
            self.trails[row.place.at] = trail

    def finding(self, trail: Trail) -> Finding:
        return self._writer.finding([trail.origin], scaled=False)
