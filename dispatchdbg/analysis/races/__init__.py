"""Two accesses to the same bytes, one a write, that nothing orders.

`survey` finds the memory that timelines share. `steps` reads the few accesses to it, and the waits. `detector` walks
them with `clocks` and `spans`. `verdicts` puts what it found into words. `in_flight` is apart from these: it looks for
uses of a collective's tensors before the wait for it.
"""

import pyarrow as pa

from dispatchdbg.analysis.passes import Pass
from dispatchdbg.analysis.races import in_flight, steps, verdicts
from dispatchdbg.analysis.races.detector import Detector
from dispatchdbg.analysis.races.survey import Survey, concurrent_devices
from dispatchdbg.model.findings import Conclusions
from dispatchdbg.store.reader import Trace


class Walk(Pass):
    """The survey runs ahead of it."""

    columns, lag = steps.COLUMNS, 1  # the waits inside an op may be in the next batch

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._survey = Survey.so_far(trace)
        self._version, self._survey.used_to = self._survey.version, -1
        self._reader, self.detector = steps.Reader(trace, self._survey), Detector()

    def add(self, batch: pa.RecordBatch, number: int) -> None:
        self._survey.used_to = batch["index"][-1].as_py()
        for step in self._reader.steps(batch):
            self.detector.take(step)

    @property
    def signs(self) -> int:
        return len(self.detector.conflicts) + bool(self.detector.crowded)

    def is_stale(self) -> bool:
        return Survey.so_far(self.trace) is not self._survey or self._survey.version != self._version


def read_ahead(trace: Trace) -> bool:
    is_done = in_flight.read_ahead(trace)
    if not concurrent_devices(trace):
        for kind in (Survey, Walk):
            trace.bookmarks.pop(kind, None)
        return is_done
    return Survey.read_ahead(trace) and Walk.read_ahead(trace) and is_done


def examine(trace: Trace, found: Conclusions) -> int | None:
    """Gives the index of the first op that may have met a race, from which on recorded values cannot be trusted."""
    in_flight.examine(trace, found)
    devices = concurrent_devices(trace)
    if not devices:
        return None
    if deaf := [name for name in devices if not trace.info.devices.get(name, {}).get("waits")]:
        found.inconclusive_reasons.append(
            f"races were not looked for: the waits on {', '.join(sorted(deaf))} were not recorded"
        )
        return None
    detector = Walk.over(trace).detector
    verdicts.conclude(trace, detector, found)
    return min((conflict.earlier.index for conflict in detector.conflicts), default=None)
