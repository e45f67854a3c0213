"""All that a history has to say of a run that did not fail."""

from pathlib import PurePath

from dispatchdbg.analysis.history import facts, jumps, sources
from dispatchdbg.analysis.history.series import History
from dispatchdbg.model.findings import Conclusions, FindingKind
from dispatchdbg.store.reader import Trace

_MOST_SPIKES = 3


def add_to(trace: Trace, found: Conclusions) -> None:
    """A NaN's finding has named its own start, and spoils every step after it."""
    if not trace.info.options.get("light") and all(one.kind != FindingKind.NON_FINITE for one in found.findings):
        found.notes += notes_on(History(trace))


def notes_on(history: History) -> list[str]:
    spikes = sorted(jumps.spikes(history), key=lambda jump: jump.step)
    notes = [_spike(history, jump) for jump in spikes[:_MOST_SPIKES]]
    if later := spikes[_MOST_SPIKES:]:
        notes.append(f"the loss jumped {len(later):,} more time{'s' * (len(later) > 1)}, last in step {later[-1].step}")
    return [*notes, *facts.notes(history)]


def _spike(history: History, jump: jumps.Jump) -> str:
    if jump.at < 0:
        return f"{jump}; the events of that step were dropped"
    first = jumps.just_before(history, jump) or jump
    origin = sources.origin_of(history, first.step, history.trace.event(first.at))
    if origin is None:
        return str(jump)
    start = origin.places(history.trace)[0]
    line = f"{PurePath(start.file).name}:{start.line}" if start.file else "an unknown line"
    return f"{jump}. It began with op {start.index} at {line}: {start.message}"
