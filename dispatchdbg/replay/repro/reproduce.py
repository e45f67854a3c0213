"""From a trace to a script: choose the op, see how it fails, shrink it, write it, and run what was written."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from dispatchdbg.model.errors import UsageError
from dispatchdbg.model.events import CAPTURE, GRAPH, SOURCE, Event, Kind
from dispatchdbg.model.findings import Finding, FindingKind
from dispatchdbg.replay.backward import client as backward
from dispatchdbg.replay.bisect import investigate
from dispatchdbg.replay.ipc.client import OutOfTime, Worker
from dispatchdbg.replay.isolate.client import IsolatedOp
from dispatchdbg.replay.isolate.messages import LoadedOp, Symptom, Window
from dispatchdbg.replay.narrow.client import IsolatedRegion
from dispatchdbg.replay.narrow.messages import Variant
from dispatchdbg.replay.narrow.search import Narrowing
from dispatchdbg.replay.repro import folder as output
from dispatchdbg.replay.repro.outcome import Outcome, run_script
from dispatchdbg.replay.repro.shrink import Shrinker
from dispatchdbg.report.progress import progress_bar
from dispatchdbg.report.text import counted
from dispatchdbg.store.paths import shown
from dispatchdbg.store.reader import Trace

_SHOWN_ON_A_CPU = (FindingKind.WRONG_RESULT, FindingKind.NON_FINITE, FindingKind.BAD_INPUT)
_REPEATS = 3  # of the recorded call, to tell a steady failure from a flaky one


def reproduce(
    path: str,
    index: int | None,
    folder: Path,
    budget: int,
    device: str | None,
    imports: Sequence[str],
    exhaustive: bool,
) -> Outcome:
    trace = Trace(path)
    if trace.info.options.get("light"):
        raise UsageError(f"{shown(trace.path)} is a light trace, and holds no values: record without light")
    output.check(folder)
    with trace.on_trust(), Worker(trace.files.trace, device, imports, exhaustive) as worker:
        event = _first_finding(trace, worker) if index is None else trace.event(index)
        if event.kind == Kind.LAUNCH and type(region := event.details.get("within")) is int:
            event = trace.event(region)
        if not (event.kind == Kind.OP and event.computes) and not {GRAPH, CAPTURE, SOURCE} & event.details.keys():
            raise UsageError(f"event {event.index} ({event.name}) is not an op that computes, so it has no repro")
        outcome = Outcome(f"{event.name} ({event.place})", folder / output.SCRIPT, imports)
        if GRAPH in event.details and _reproduce_miscompile(
            IsolatedRegion(worker, event.index, math.inf), budget, worker, outcome
        ):
            return outcome
        with IsolatedOp(worker, event.index, may_be_fatal=True) as isolated:
            loaded = isolated.load()
            outcome.subject = loaded.subject
            _observe(isolated, outcome)
            steady = outcome.symptom.kind and not outcome.flaky
            windows = _shrink(isolated, loaded, budget, outcome) if steady and budget else None
            _write_and_run(isolated, worker, windows, outcome)
            if windows is not None and not outcome.reproduced:
                outcome.notes = [
                    "smaller inputs failed too, but not in a fresh process, so these are the recorded ones"
                ]
                _write_and_run(isolated, worker, None, outcome)
    if loaded.cpu_fallback:
        outcome.notes.append(f"the CPU stood in for {event.device}: run repro on a machine that has one")
    elif not outcome.symptom.kind:
        outcome.notes.append(
            "if it went wrong in the run, that took more than its arguments: timing, other work on the device, "
            "or a kernel that the program replaces (pass that code with --import)"
        )
    return outcome


def confirm(trace: Trace, finding: Finding, outcome: Outcome, folder: Path, device: str | None) -> str:
    """After `reproduce`: write a script that shows the finding on any CPU, and say how it ended. Raises UsageError."""
    if finding.kind not in _SHOWN_ON_A_CPU or finding.index is None or trace.event(finding.index).kind != Kind.OP:
        raise UsageError("that takes one op with a wrong or non-finite result, or with a bad input")
    folder.mkdir()
    with (
        trace.on_trust(),
        Worker(trace.files.trace, device, outcome.imports) as worker,
        IsolatedOp(worker, finding.index, may_be_fatal=False) as isolated,
    ):
        isolated.load()
        isolated.write_confirmation(outcome.windows, finding, folder)
    is_shown, ending = run_script(folder / output.SCRIPT, [], Symptom(finding.kind))
    if not is_shown:
        raise UsageError(f"the script for that does not show the failure ({ending})")
    return ending


def _reproduce_miscompile(region: IsolatedRegion, budget: int, worker: Worker, outcome: Outcome) -> bool:
    """False if the compiled code does what its ops do. One of those may still fail by itself."""
    outcome.symptom = whole = region.attempt(Variant())
    if not whole.kind:
        return False
    search, start = Narrowing(region, whole), time.monotonic()
    region.deadline = start + budget
    with progress_bar("narrowing", None):
        search.run()
    effort = f"{counted(region.attempts, 'attempt')}, {time.monotonic() - start:.0f} s of a budget of {budget} s"
    narrowed = f"narrowed to {len(search.kept):,} of the region's {counted(region.loaded.nodes, 'op')} ({effort})"
    whole_region = Variant(static=not region.loaded.is_dynamic)
    for variant, symptom, note in (
        (search.variant, search.symptom, narrowed + ": raise --budget to go on" * (not search.finished)),
        (whole_region, whole, "fewer ops failed too, but not in a fresh process, so this is the whole region"),
    ):
        with output.replacing(outcome.script.parent) as stage:
            request = {
                "variant": variant,
                "symptom": asdict(symptom),
                "folder": str(stage),
                "imports": list(outcome.imports),
            }
            outcome.inputs = region.ask("write", **request)
        worker.stop()  # the script needs the device's memory
        outcome.symptom, outcome.notes = symptom, [note]
        outcome.reproduced, outcome.ending = run_script(outcome.script, outcome.imports, symptom)
        if outcome.reproduced or variant.kept is None:
            break
    return True


def _first_finding(trace: Trace, worker: Worker) -> Event:
    found, replayed = investigate(trace, worker)
    if replayed and replayed.interrupted:
        raise KeyboardInterrupt
    backward.add_to(trace, found, worker, replayed, exhaustive=False)
    if not found.findings:
        raise UsageError(f"bisect finds nothing in {shown(trace.path)} ({found.verdict}): name an op with --op")
    if (index := found.findings[0].index) is None or found.findings[0].spans_ops:
        raise UsageError(f"the first finding is not about one op ({found.findings[0].message}): name one with --op")
    return trace.event(index)


def _observe(isolated: IsolatedOp, outcome: Outcome) -> None:
    seen: list[Symptom] = []
    # Repeating a fatal attempt would cost a process, and running the script repeats it anyway.
    while len(seen) < _REPEATS and not (seen and seen[-1].is_fatal):
        seen.append(isolated.attempt())
    outcome.symptom = next((symptom for symptom in seen if symptom.kind), seen[0])
    if (count := seen.count(outcome.symptom)) < len(seen):
        outcome.flaky = True
        outcome.notes.append(f"it failed this way in {count} of {len(seen)} attempts, so its inputs were not shrunk")


def _shrink(isolated: IsolatedOp, loaded: LoadedOp, budget: int, outcome: Outcome) -> list[Window] | None:
    start, attempts = time.monotonic(), 0
    judged = outcome.symptom.kind in (FindingKind.WRONG_RESULT, FindingKind.NON_FINITE)
    if loaded.is_kernel and not (judged and loaded.axes):
        outcome.notes.append(
            "not shrunk: for that, a kernel needs a reference, tensors to cut, and a wrong or non-finite result"
        )
        return None
    with progress_bar("shrinking, seconds", budget) as progress:

        def fails(windows: list[Window]) -> bool:
            nonlocal attempts
            progress(int(spent := time.monotonic() - start))
            if spent >= budget:
                raise OutOfTime
            attempts += 1
            symptom = isolated.attempt(windows, seconds=budget - spent, judged=judged)
            if same := symptom == outcome.symptom:
                outcome.symptom = symptom  # its text has the new sizes
            return same

        shrinker = Shrinker(loaded.axes, fails, fatal=outcome.symptom.is_fatal)
        shrinker.run()
    effort = f"{counted(attempts, 'attempt')}, {time.monotonic() - start:.0f} s of a budget of {budget} s"
    if not shrinker.finished:
        outcome.notes.append(f"shrinking ran out of time ({effort}): raise --budget to go on")
    elif loaded.is_kernel and shrinker.shrunk:
        outcome.notes.append(f"shrunk, with its grid and scalars, to a slice of the recorded launch ({effort})")
    elif loaded.is_kernel:
        outcome.notes.append(f"not shrunk: no smaller launch was found that gives a slice of this result ({effort})")
    elif shrinker.shrunk:
        outcome.notes.append(f"shrunk until one element less along any dimension loses the failure ({effort})")
    elif loaded.axes:
        outcome.notes.append(f"no smaller inputs were found that fail the same way ({effort})")
    return shrinker.windows if shrinker.shrunk else None


def _write_and_run(isolated: IsolatedOp, worker: Worker, windows: list[Window] | None, outcome: Outcome) -> None:
    with output.replacing(outcome.script.parent) as stage:
        outcome.inputs = isolated.write(windows, outcome.symptom, stage, list(outcome.imports))
    worker.stop()  # the script needs the device's memory
    outcome.windows = windows
    outcome.reproduced, outcome.ending = run_script(outcome.script, outcome.imports, outcome.symptom)
    if outcome.reproduced and not outcome.symptom.kind:
        outcome.symptom, outcome.flaky = Symptom(FindingKind.UNSTABLE_RESULT, text="fails in a fresh process"), True
