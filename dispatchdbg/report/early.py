"""Telling the user of the first finding while the bisect goes on. It goes to stderr, so stdout has only the report."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from dispatchdbg.model.findings import Finding
from dispatchdbg.report import console, text
from dispatchdbg.report.console import Line

DELAY_S = 1.0  # if the report comes this soon after, the finding is not shown twice


class Announcement:
    """Owns the first finding that was offered, as it was then."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None
        self._shown: Finding | None = None

    def offer(self, finding: Finding, source: text.SourceOf) -> None:
        with self._lock:
            if self._timer is None:
                then = Finding.from_json(finding.to_json())
                self._timer = threading.Timer(DELAY_S, self._show, (then, text.finding_lines(then, source)[:3]))
                self._timer.daemon = True
                self._timer.start()

    def _show(self, finding: Finding, lines: list[Line]) -> None:
        self._shown = finding
        following = "this much is confirmed; the search goes on, and Ctrl-C ends it with a report"
        console.show([*lines, console.labelled("dispatchdbg", "bold", following), []])

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer.join()

    def account_for(self, findings: Sequence[Finding]) -> None:
        """Say what became of it, if the report does not list it."""
        self.close()
        shown = self._shown
        if shown is None or any(_is_same(one, shown) for one in findings):
            return
        if any(shown.index in (one.index, *(place.index for place in one.related)) for one in findings):
            fate = "is part of a finding below, which gives its cause"
        else:
            fate = "is withdrawn: the report below takes its place"
        console.show([console.note_line(f"the {shown.kind} at op {shown.index} that was shown above {fate}")])


def _is_same(one: Finding, other: Finding) -> bool:
    """The report shows a fault of several ranks once, and a region's fault on the line that was found inside it."""
    return one.kind == other.kind and (one.index == other.index or (one.op, one.line) == (other.op, other.line))


_current: Announcement | None = None


@contextmanager
def announcing() -> Iterator[Announcement]:
    """For a command. A caller in Python gets only the report."""
    global _current
    _current = announcement = Announcement()
    try:
        yield announcement
    finally:
        _current = None
        announcement.close()


def offer(finding: Finding, source: text.SourceOf) -> None:
    if announcement := _current:
        announcement.offer(finding, source)
