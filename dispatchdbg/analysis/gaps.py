"""The parts of a run that its trace does not hold, and the detectors that its recording turned off."""

import difflib
import itertools
from collections.abc import Iterable, Iterator

from dispatchdbg.analysis.selection import distinct
from dispatchdbg.model import patterns
from dispatchdbg.model.findings import Conclusions
from dispatchdbg.model.run import State
from dispatchdbg.store.reader import Trace


def resumptions(trace: Trace) -> list[int]:
    """The first index after each run of dropped segments. Nothing that was known before it still holds."""
    pairs = itertools.pairwise(trace.info.segments)
    return [after["first"] for before, after in pairs if after["segment"] > before["segment"] + 1]


def examine(trace: Trace, found: Conclusions) -> None:
    info = trace.info
    if steps := info.options.get("steps"):
        found.notes.append(f"only steps {steps} were recorded")
        found.left_out.append(f"all but steps {steps}")
    if only := info.options.get("only"):
        found.left_out.append(f"all but {only} from the shadow")
        found.notes += misspelled(trace, patterns.words(only))
    if info.options.get("light"):
        found.inconclusive_reasons.append(
            "a light trace holds no values, so it has no replay and no search for NaN: record without light"
        )
    elif blind := [name for name, device in info.devices.items() if device.get("digests") is False]:
        found.inconclusive_reasons.append(
            f"results on {', '.join(blind)} have no digests, so NaNs and results that the replay does not repeat "
            "were not looked for: record with --sync"
        )
    found.inconclusive_reasons += [
        f"the recording could not hook {name}, so {loss}" for name, loss in info.missing_hooks.items()
    ]
    if info.options.get("stress"):
        found.notes.append(f"streams were delayed at random, with stress_seed={info.options.get('stress_seed')}")
    found.inconclusive_reasons += filter(None, [dropped(trace)])


def misspelled(trace: Trace, only: Iterable[str]) -> Iterator[str]:
    """A sentence for each word of an `only` that names nothing."""
    ops, modules = (distinct(trace.columns(name)[name]) for name in ("op", "module"))
    for word in only:
        if any(patterns.names_op(word, op) for op in ops) or any(patterns.names_module(word, one) for one in modules):
            continue
        names = [*(op.split(".")[1] for op in ops if "." in op), *modules]
        guess = "".join(f"; did you mean {name}?" for name in difflib.get_close_matches(word, names, 1))
        yield f"`only` has {word}, which is no op or module of this trace{guess}"


def last_dropped_step(trace: Trace) -> int:
    """The trace has all of each later step, if it has any of it. -1 if no segment was dropped."""
    segments = trace.info.segments
    firsts = [segment["first"] for segment in segments[:1] if segment["segment"]] + resumptions(trace)
    return next((event.step for event in trace.events(firsts[-1])), 2**62) if firsts else -1


def dropped(trace: Trace) -> str | None:
    info = trace.info
    total = max((segment.get("last", 0) for segment in info.segments), default=-1) + 1
    if (
        not trace.truncated
        and (missing := total - info.rows) > 0
        and len(info.segments) <= info.segments[-1]["segment"]
    ):
        why = "are not read while it runs" if info.state == State.LIVE else "were dropped to stay under max_size"
        remedy = "" if info.state == State.LIVE else ": raise --max-size, or choose --steps"
        return f"{missing:,} earlier events of the run's {total:,} {why}, and are not checked{remedy}"
    return None
