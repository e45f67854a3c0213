"""The watcher's work while the program lives: report findings as their digests arrive, and notice a hang.

It reads the journal like any other reader, so it costs the program no time, and works while that is blocked.
"""

import contextlib
import signal
import time

from dispatchdbg.analysis import corruption, hangs, inputs, muting, nonfinite, races, ranking
from dispatchdbg.analysis.progress import innermost
from dispatchdbg.analysis.selection import matching
from dispatchdbg.model.events import Event, Kind, Progress, Status
from dispatchdbg.model.findings import Conclusions, Finding, FindingKind
from dispatchdbg.report import console, text
from dispatchdbg.store import journal, liveness
from dispatchdbg.store.paths import TracePaths
from dispatchdbg.store.reader import Trace
from dispatchdbg.store.tail import Tail

_OVERLAP = 4096  # events that are read again, since a device runs that far behind, and a race has two ends
_CONTEXT = 100_000  # events that a finding is confirmed on
_MOST_TOLD = 5
_MOST_DOUBTED = 20
_GRACE_S = 10


def _findings(trace: Trace) -> list[Finding]:
    found = Conclusions()
    races.examine(trace, found)
    corruption.examine(trace, found)
    found.findings += inputs.examine(trace)
    nonfinite.examine(trace, found)
    return [finding for finding in ranking.cause_first(found.findings, {}) if not muting.is_muted(finding, trace.info)]


def _key(finding: Finding) -> tuple[object, ...]:
    # Once a NaN is in the weights, every later stretch of the run seems to have a new one.
    if finding.kind == FindingKind.NON_FINITE:
        return (finding.kind,)
    others = ((place.file, place.line) for place in finding.related if place.role == "conflict")
    return finding.kind, frozenset([(finding.file, finding.line), *others])


class Monitor:
    """Reads the newest part of a live journal at each `look`, and remembers what it has reported."""

    def __init__(self, paths: TracePaths, tail: Tail) -> None:
        self._folder, self._tail = paths.journal, tail
        self._program = liveness.writer_of(paths.journal)
        self._seen = 0  # the index that the next look is to start from
        self._unsettled = False  # whether a device had not finished the events of the last look
        self._signs = 0
        self._told: set[tuple[object, ...]] = set()
        self._doubted: set[tuple[object, ...]] = set()
        self._suspects: list[Finding] = []
        self._stalled: dict[int, float] = {}  # since when each unfinished op has been first in line
        self._hung: int | None = None
        self._kill_at: float | None = None

    def look(self, cleared: int, signs: int) -> None:
        """Other readers have been through the events before `cleared`, and have met so many `signs` of a finding."""
        if self._kill_at and time.monotonic() > self._kill_at:
            self._signal(signal.SIGKILL)
        options, is_quiet, self._signs = self._tail.info.options, signs == self._signs, signs
        if is_quiet and cleared > self._seen:
            self._seen = cleared
            if not (self._suspects or options.get("hang_timeout") or options.get("stop_on_finding")):
                return  # they will soon have read the rest too
        self._tail.refresh()
        end = self._tail.logs.end
        is_new, self._unsettled = end > self._seen or self._unsettled, not self._tail.is_settled()
        if not end or not (is_new or self._suspects or options.get("hang_timeout")):
            return
        if self._suspects:  # confirmed one look later, when it is known what the program did about them
            self._confirm()
        trace = self._tail.window(min([self._seen - _OVERLAP, *self._stalled]), values=False)
        self._seen = end
        if len(self._told) < _MOST_TOLD and len(self._doubted) < _MOST_DOUBTED:
            self._told.update(map(_key, trace.info.shadow.findings if trace.info.shadow else ()))
            self._suspects = [
                finding
                for finding in _findings(trace)
                if _key(finding) not in self._told and (finding.kind, finding.file, finding.line) not in self._doubted
            ]
            self._keep(self._suspects[:1] * (not self._told and not self._doubted))
        if timeout := trace.info.options.get("hang_timeout"):
            self._watch_progress(trace, timeout)

    def _signal(self, number: int) -> None:
        if self._program:
            self._program.send_signal(number)

    def _keep(self, findings: list[Finding]) -> None:
        for finding in findings:
            indices = [finding.index, *(place.index for place in finding.related)]
            with contextlib.suppress(OSError, StopIteration):
                journal.keep_segment(self._tail.folder_of(next(index for index in indices if index is not None)))

    def _confirm(self) -> None:
        suspects, self._suspects = self._suspects, []
        trace = self._tail.window(min(finding.index or self._seen for finding in suspects) - _CONTEXT, values=True)
        new = [finding for finding in _findings(trace) if _key(finding) not in self._told]
        if not new:
            self._doubted.update((finding.kind, finding.file, finding.line) for finding in suspects)
        for finding in new:
            if _key(finding) not in self._told and len(self._told) < _MOST_TOLD:
                self._told.add(_key(finding))
                self._keep([finding])
                self._announce(trace, finding)

    def _announce(self, trace: Trace, finding: Finding) -> None:
        console.show([*text.finding_lines(finding, trace.info.source), []])
        if trace.info.options.get("stop_on_finding"):
            journal.ask_to_stop(self._folder)

    def _watch_progress(self, trace: Trace, timeout: float) -> None:
        now = time.monotonic()
        waiting = _first_in_line(trace)
        self._stalled = {event.index: self._stalled.get(event.index, now) for event in waiting}
        late = [event for event in waiting if now - self._stalled[event.index] >= timeout]
        if not late or self._hung in self._stalled:
            return
        self._hung = late[0].index
        trace.info.hang = {"index": self._hung, "seconds": timeout}
        journal.update_metadata(self._folder, hang=trace.info.hang)
        found = Conclusions()
        hangs.examine(trace, found)
        for finding in muting.apply(found, trace.info).findings:
            self._announce(trace, finding)
            if trace.info.options.get("stop_on_finding"):  # a blocked program cannot be asked
                self._signal(signal.SIGTERM)
                self._kill_at = now + _GRACE_S


def _first_in_line(trace: Trace) -> list[Event]:
    """Ops that hold up a stream or a thread, the likeliest cause first. The host may only be waiting for a device."""
    started = innermost(matching(trace, progress=Progress.STARTED))
    queued = [] if started else [*filter(None, [next(matching(trace, progress=Progress.QUEUED), None)])]
    if started or queued:
        return started or queued
    running = [event for event in matching(trace, status=Status.RUNNING) if event.kind in (Kind.OP, Kind.LAUNCH)]
    return list({event.thread: event for event in running}.values())
