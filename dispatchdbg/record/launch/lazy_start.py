"""Waiting for a process's first op before starting its recording."""

import multiprocessing
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType

from dispatchdbg.record.callsite import frames
from dispatchdbg.record.hooks import table
from dispatchdbg.record.hooks.dispatch_mode import RecordingMode
from dispatchdbg.record.hooks.threads import ThreadHooks


class LazyStart:
    """Owns a mode that is not live yet. A mode cannot leave the stack inside an op, so the recording takes it over."""

    def __init__(self, start: Callable[[RecordingMode], None]) -> None:
        self._start, self._lock, self._undo = start, threading.RLock(), ExitStack()
        self._mode, self._is_over = RecordingMode(), False
        self._mode.before_start = self._start_if_due
        # The recording reports a missing hook, if there comes to be one.
        table.install(table.Group.THREADS, ThreadHooks(self._mode), self._undo, lambda *_: None)
        self._mode.insert()

    def _start_if_due(self, frame: FrameType | None) -> None:
        if _is_due(frame):
            with self._lock:  # another thread's op waits here until the recording is ready for it
                if not self._is_over:
                    self._is_over = True
                    self._undo.close()
                    self._start(self._mode)
                    self._mode.before_start = None

    def dismiss(self) -> None:
        self._is_over, self._mode.before_start = True, None
        self._undo.close()
        self._mode.remove()


def _is_due(frame: FrameType | None) -> bool:
    """Not while a spawned process unpickles its task, which may be a DataLoader's, or a library is imported."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        return False
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__name__") == "__main__":
        return True
    return frames.is_users_own(frame.f_code)
