"""A progress bar on stderr, where someone is watching."""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class _Thread(threading.local):
    bar: tuple[str, Callable[[int], None]] | None = None  # its share in another thread's bar


_thread = _Thread()


@contextmanager
def part_of_bar(label: str, update: Callable[[int], None]) -> Iterator[None]:
    """For one of several threads: its bars with this label go to `update`, and its others are not shown."""
    _thread.bar = label, update
    try:
        yield
    finally:
        _thread.bar = None


@contextmanager
def progress_bar(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the amount done so far. It shows the time left or, with no total, that taken."""
    if _thread.bar:
        yield _thread.bar[1] if _thread.bar[0] == label else lambda done: None
        return
    if total and type(sys.stderr).__module__.startswith("ipykernel"):
        yield from _in_notebook(label, total)
        return
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda done: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    times = [TimeElapsedColumn()] if total is None else [MofNCompleteColumn(), TextColumn("{task.fields[left]}")]
    with Progress(
        label, BarColumn(), *times, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task, estimate = bar.add_task(label, total=total, left=""), Estimate(total or 0)
        yield lambda done: bar.update(task, completed=done, left=estimate.left(done, time.monotonic()))


class Estimate:
    """From the mean speed since work began. A step mixes quick ops with slow ones, so the recent speed swings."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._first: tuple[int, float] | None = None

    def left(self, done: int, now: float) -> str:
        if done and self._first is None:
            self._first = done, now
        if self._first is None or done <= self._first[0] or now - self._first[1] < 0.5:
            return ""
        seconds = math.ceil(max(self._total - done, 0) * (now - self._first[1]) / (done - self._first[0]))
        return f"{seconds} s left" if seconds < 100 else f"{round(seconds / 60):,} min left"


def _in_notebook(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """An output that is rewritten, and emptied at the end. rich would need ipywidgets."""
    from IPython.display import DisplayHandle

    handle, due = DisplayHandle(), time.monotonic() + 1
    send, estimate = handle.display, Estimate(total)

    def update(done: int) -> None:
        nonlocal send, due
        left = estimate.left(done, time.monotonic())
        if time.monotonic() >= due:
            send({"text/plain": f"{label} {done:,}/{total:,} {left}".rstrip()}, raw=True)
            send, due = handle.update, time.monotonic() + 0.5

    try:
        yield update
    finally:
        handle.update({"text/plain": ""}, raw=True)
