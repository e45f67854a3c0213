"""Two accesses to the same bytes, one a write, that nothing orders.

`steps` reads from a trace the few accesses that could race, and the waits. `detector` walks them with `clocks` and
`spans`. `verdicts` puts what it found into words.
"""

from dispatchdbg.analysis.races import steps, verdicts
from dispatchdbg.analysis.races.detector import Detector
from dispatchdbg.model.findings import Conclusions
from dispatchdbg.store.reader import Trace


def examine(trace: Trace, found: Conclusions) -> int | None:
    """Gives the index of the first op that may have met a race, from which on recorded values cannot be trusted."""
    devices = steps.concurrent_devices(trace)
    if not devices:
        return None
    if deaf := [name for name in devices if not trace.info.devices.get(name, {}).get("waits")]:
        found.inconclusive_reasons.append(
            f"races were not looked for: the waits on {', '.join(sorted(deaf))} were not recorded"
        )
        return None
    detector = Detector()
    for step in steps.read(trace):
        detector.take(step)
    verdicts.conclude(trace, detector, found)
    return min((conflict.earlier.index for conflict in detector.conflicts), default=None)
