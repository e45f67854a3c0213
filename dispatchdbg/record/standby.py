"""Waiting for a process's first op before starting its recording."""

import multiprocessing
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from dispatchdbg import torch_compat
from dispatchdbg.ops import dispatch
from dispatchdbg.ops.operator import operator_of
from dispatchdbg.record import frames
from dispatchdbg.record.mode import RecordingMode
from dispatchdbg.record.threads import Threads
from dispatchdbg.torch_compat import hide_from_dynamo


class _Waiting(RecordingMode):
    """A mode cannot leave the stack from inside an op, so this one turns into the recording's own."""

    standby: "Standby"

    def __torch_dispatch__(
        self, func: Any, types: tuple[type, ...], args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if self.standby.is_due(sys._getframe().f_back):
            self.standby.begin()
        if self.live:
            return RecordingMode.__torch_dispatch__(self, func, types, args, kwargs)
        if isinstance(func, torch_compat.OpOverload):
            return dispatch.call_faithfully(operator_of(func), *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


class Standby:
    def __init__(self, start: Callable[[RecordingMode], None]) -> None:
        self._start, self._lock, self._over = start, threading.RLock(), False
        self._mode = _Waiting()
        self._mode.standby = self
        self._threads = Threads(self._mode)
        self._threads.follow()
        self._mode.insert()

    def is_due(self, frame: FrameType | None) -> bool:
        """Not while a spawned process unpickles its task, which may be a DataLoader's, or a library is imported."""
        if getattr(multiprocessing.current_process(), "_inheriting", False):
            return False
        while frame is not None and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        if frame is None or frame.f_globals.get("__name__") == "__main__":
            return True
        return not (frames.is_internal(frame.f_code.co_filename) or frames.frame_of(frame.f_code, None).library)

    def begin(self) -> None:
        with self._lock:
            if not self._over:
                self._over = True
                self._threads.stop_following()
                self._start(self._mode)
                if self._mode.live:
                    self._mode.__class__ = RecordingMode  # type: ignore[assignment]

    def dismiss(self) -> None:
        self._over = True
        self._threads.stop_following()
        self._mode.remove()


hide_from_dynamo(_Waiting.__torch_dispatch__)
