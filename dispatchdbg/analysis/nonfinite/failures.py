"""Whether a non-finite value is why the program failed. An op may as well be given a NaN and fail on its shapes."""

import itertools
import re

from dispatchdbg.analysis import flow
from dispatchdbg.analysis.nonfinite.operators import traits_of
from dispatchdbg.analysis.nonfinite.rows import Place
from dispatchdbg.analysis.nonfinite.sweep import Sweep
from dispatchdbg.analysis.nonfinite.trail import Sink, Trail
from dispatchdbg.analysis.selection import is_one_of, matching
from dispatchdbg.model.events import Event, Progress, Role, is_floating
from dispatchdbg.store.reader import Trace

_ASSERTS_ON_VALUES = re.compile(
    r"multinomial|bernoulli|poisson|binomial|normal|binary_cross_entropy|histc|_?linalg_\w+"
)
_LINALG = re.compile(r"_?linalg_\w+")
_ABOUT_VALUES = re.compile(
    r"\b(nan|inf|infs|nans)\b|finite|probabilit|between 0 and 1|p_in >= 0|std >= 0|rate|definite|converge|overflow",
    re.I,
)
_ABOUT_INDICES = re.compile(r"out of (range|bound)|smaller than num_classes|non-negative|negative", re.I)
_MOST_HOPS = 12


def failed_ops(trace: Trace) -> list[Event]:
    """The ops that killed a device, or the one whose exception ended the recording."""
    info = trace.info
    if info.device_errors:
        started = [event for event in matching(trace, progress=Progress.STARTED) if info.is_dead(event.device)]
        if started:
            return started
    if info.failure and info.failure.index is not None:
        return list(matching(trace, index=info.failure.index))
    return []


def minds_values(event: Event) -> bool:
    """Whether it failed in a way that a NaN or Inf among its inputs explains."""
    error = event.details.get("error", "").partition(": ")[2]
    if event.progress == Progress.STARTED or "device-side" in error:
        return bool(_ASSERTS_ON_VALUES.fullmatch(traits_of(event.op or "").base))
    return bool(_ABOUT_VALUES.search(error))


def connect(trace: Trace, sweep: Sweep, failed: list[Event]) -> None:
    for event in failed:
        place = Place(event.index, event.op or "", event.file, event.line, event.step, event.phase or "")
        if found := _behind(trace, sweep, event):
            sweep.arrive(Sink.FAILURE, place, *found)
    if trace.info.failure and not failed and not trace.info.failure.error.startswith(("Keyboard", "SystemExit")):
        _connect_exception(trace, sweep)


def _behind(trace: Trace, sweep: Sweep, event: Event) -> tuple[Trail, bool] | None:
    if minds_values(event):
        if event.index in sweep.readers:
            _, trail, is_nan = sweep.readers[event.index]
            # Log-probabilities are negative with or without a -inf among them, so the fault is passing them.
            wants_weights = not _LINALG.fullmatch(traits_of(event.op or "").base)
            return None if wants_weights and trail.may_be_mask and not is_nan else (trail, is_nan)
        if sweep.stopped and sweep.stopped.at < event.index and _reads_nan(trace, event):
            spreading = max(sweep.origins, key=lambda origin: Sink.PARAMETER in origin.arrivals)
            return Trail(spreading), True
    elif event.progress != Progress.STARTED and not _ABOUT_INDICES.search(event.details.get("error", "")):
        return None
    return _through_integers(trace, sweep, event) if sweep.readers else None


def _reads_nan(trace: Trace, event: Event) -> bool:
    producers = (flow.producer(trace, event, ref) for ref in event.inputs if ref.is_read)
    return any(ref.any_digest and ref.any_digest.nan for made in producers if made for ref in made.outputs)


def _through_integers(trace: Trace, sweep: Sweep, event: Event) -> tuple[Trail, bool] | None:
    """A NaN that is cast to an index, or a solver's status code, fails in a later op that reads only integers."""
    queue = [event]
    for current in itertools.islice(queue, _MOST_HOPS):
        for ref in current.inputs[:4]:
            if ref.is_read and not is_floating(ref.dtype) and (made := flow.producer(trace, current, ref)):
                base = traits_of(made.op or "").base
                casts = base in ("_to_copy", "copy") and ref.dtype != "bool"
                if made.index in sweep.readers and (casts or ("linalg" in base and "linalg" in event.name)):
                    return sweep.readers[made.index][1:]
                queue.append(made)
    return None


def _connect_exception(trace: Trace, sweep: Sweep) -> None:
    """`assert x.isfinite().all()` and torch.distributions test a tensor, read the answer, and raise in Python."""
    last = trace.where(["role"], lambda batch: is_one_of(batch["role"], Role.COMPUTE), backward=True)
    asked = False
    for event in itertools.islice(last, _MOST_HOPS):
        if any(is_floating(ref.dtype) for ref in event.outputs):
            return
        asked = asked or "result" in event.details
        if asked and event.index in sweep.readers and all(ref.dtype == "bool" for ref in event.outputs):
            sweep.arrive(Sink.EXCEPTION, *sweep.readers[event.index])
            return
