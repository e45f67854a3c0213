"""A NaN or Inf in an optimizer's state. An infinite second moment makes every update 0, and the weight stays finite.

The trace does not say which tensors are state. They are those that a step takes over from the step before.
"""

import itertools

from dispatchdbg.analysis import flow
from dispatchdbg.analysis.nonfinite.operators import FUSED_OPTIMIZERS, traits_of
from dispatchdbg.analysis.nonfinite.sweep import Sweep
from dispatchdbg.analysis.nonfinite.trail import Cause, Region, Sink
from dispatchdbg.model.events import Access, Event, Phase
from dispatchdbg.store.reader import Trace

_ACCUMULATES = ("add", "addcmul", "lerp", *FUSED_OPTIMIZERS)
_INITIALIZES = ("zeros_like", "full_like")
_MOST_EXAMINED = 32  # each costs a search of the trace


def connect(trace: Trace, sweep: Sweep) -> None:
    left = [one for regions in sweep.memory.regions.values() for one in regions if one.writer.phase == Phase.OPTIMIZER]
    last = [one for one in reversed(left) if one.intact and traits_of(one.writer.op).base in _ACCUMULATES]
    for regions, was_read_again in ((sweep.carried.values(), True), (last, False)):
        for region in itertools.islice(filter(_is_suspect, regions), _MOST_EXAMINED):
            event = trace.event(region.writer.at)
            if event.settings.get("grad"):  # a closure's forward runs inside the step too
                continue
            if was_read_again or _was_taken_over(trace, event, region):
                sweep.arrive(Sink.STATE, region.writer, region.trail, region.nan is not None)


def _is_suspect(region: Region) -> bool:
    trail = region.trail
    if trail.origin.arrivals.keys() & {Sink.PARAMETER, Sink.STATE} or region.ref.name.startswith("grads["):
        return False
    # A running minimum may start at Inf, but a checkpoint's sum of squares may not.
    squares = traits_of(region.writer.op).base in ("addcmul", *FUSED_OPTIMIZERS)
    return trail.is_unintended if trail.is_fault else squares and trail.origin.cause is Cause.OUTSIDE


def _was_taken_over(trace: Trace, event: Event, region: Region) -> bool:
    """Whether this step only updated the tensor in place. A step computes its temporaries anew."""
    ref = next(ref for ref in event.outputs if ref.name == region.ref.name)
    for earlier, written in flow.changes(trace, ref, event.index + 1):
        if written is None:
            continue
        if earlier.step < event.step:
            return True
        if earlier.phase != Phase.OPTIMIZER or written.access != Access.UPDATE:
            is_only_step = next(trace.where([], lambda batch: batch["index"].is_valid(), backward=True)).step <= 1
            return is_only_step and traits_of(earlier.op or "").base in _INITIALIZES
    return True
