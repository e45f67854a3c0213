"""The origin of a NaN or Inf that went on to matter.

`rows` picks the few ops that touch a non-finite value. `sweep` walks them in order, carries each value's `trail`
through memory, and notes where it arrives. Some arrivals show only afterwards: in `failures`, in an optimizer's
`state`, and in the `outcomes` of `decisions` such as argmax. `verdicts` decides which arrivals are faults,
`reasons` says why, and `start` looks back for the jump that led there.
"""

from dispatchdbg.analysis.nonfinite import failures, outcomes, rows, state, verdicts
from dispatchdbg.analysis.nonfinite.sweep import Sweep
from dispatchdbg.model.findings import Conclusions
from dispatchdbg.store.reader import Trace


def read_ahead(trace: Trace) -> bool:
    if trace.info.options.get("light") or not rows.any_non_finite(trace):
        trace.bookmarks.pop(Sweep, None)
        return True
    return Sweep.read_ahead(trace)


def examine(trace: Trace, found: Conclusions) -> None:
    failed = failures.failed_ops(trace)
    if trace.info.options.get("light") or not (rows.any_non_finite(trace) or any(map(failures.minds_values, failed))):
        return
    if failed:  # a sweep that began early did not know of them
        sweep = Sweep(trace, {event.index for event in failed})
        sweep.run()
    else:
        sweep = Sweep.over(trace)
    sweep.finish()
    failures.connect(trace, sweep, failed)
    state.connect(trace, sweep)
    outcomes.connect(trace, sweep)
    verdicts.conclude(trace, sweep, found)
