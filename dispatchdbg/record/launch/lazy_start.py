"""Waiting for a process's first op before starting its recording."""

import multiprocessing
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType

from dispatchdbg.record.callsite import frames
from dispatchdbg.record.hooks import table
from dispatchdbg.record.hooks.front_end import FrontEnd
from dispatchdbg.record.hooks.threads import ThreadHooks


class LazyStart:
    """Owns a front end that is not live yet. It cannot be exchanged inside an op, so the recording takes it over."""

    def __init__(self, front_end: FrontEnd, start: Callable[[FrontEnd], None]) -> None:
        self._start, self._lock, self._undo = start, threading.RLock(), ExitStack()
        self._front_end, self._is_over = front_end, False
        self._front_end.before_start = self._start_if_due
        # The recording reports a missing hook, if there comes to be one.
        table.install(table.Group.THREADS, ThreadHooks(self._front_end), self._undo, lambda *_: None)
        self._front_end.insert()

    def _start_if_due(self, frame: FrameType | None) -> None:
        if _is_due(frame):
            with self._lock:  # another thread's op waits here until the recording is ready for it
                if not self._is_over:
                    self._is_over = True
                    self._undo.close()
                    self._start(self._front_end)
                    self._front_end.before_start = None

    def dismiss(self) -> None:
        self._is_over = True
        self._undo.close()
        self._front_end.close()


def _is_due(frame: FrameType | None) -> bool:
    """Not while a spawned process unpickles its task, which may be a DataLoader's, or a library is imported."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        return False
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__name__") == "__main__":
        return True
    return frames.is_users_own(frame.f_code)
