"""Recording a whole process that `dispatchdbg run -- COMMAND` started, from its first op to its exit.

Most such processes are launchers and helpers that run no op. They must leave no file, and pay next to nothing.
"""

import atexit
import contextlib
import functools
import opcode
import os
import sys
import threading
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from dispatchdbg.model.errors import UsageError
from dispatchdbg.record import whole_process
from dispatchdbg.record.hooks.imports import when_imported

if TYPE_CHECKING:
    from dispatchdbg.record.hooks.front_end import FrontEnd
    from dispatchdbg.record.launch.lazy_start import LazyStart
    from dispatchdbg.record.recording import Recording


class _Exit:
    """Python tells an exit handler nothing of a SystemExit, so `sys.exit` has to."""

    def __init__(self) -> None:
        self._last: tuple[SystemExit, FrameType] | None = None

    def watch(self) -> None:
        original = sys.exit

        @functools.wraps(original)
        def exit(status: Any = None, /) -> NoReturn:
            try:
                original(status)
            except SystemExit as error:
                if threading.current_thread() is threading.main_thread():
                    frame = sys._getframe()
                    while frame.f_back:
                        frame = frame.f_back
                    self._last = error, frame
                raise

        sys.exit = exit

    def ending(self) -> SystemExit | None:
        """The last exit, unless the program caught it and went on to return from its outermost frame."""
        if self._last is None:
            return None
        error, frame = self._last
        return None if opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_") else error


class _Process:
    """Owns this process's recording, and before its first op the lazy start."""

    def __init__(self) -> None:
        whole_process.is_recorded = True
        self._lazy_start: LazyStart | None = None
        self._recording: Recording | None = None
        self._watching = contextlib.ExitStack()
        self._follows_forks = False
        self._exit = _Exit()

    def watch(self) -> None:
        self._watching.enter_context(when_imported("torch", self._await_first_op))
        self._watching.enter_context(when_imported("multiprocessing.process", self._wrap_workers))
        atexit.register(self._at_exit)
        self._exit.watch()

    def _await_first_op(self, _: object = None) -> None:
        if not whole_process.is_recorded:
            return
        try:
            from dispatchdbg.model.options import Options
            from dispatchdbg.record import front_ends
            from dispatchdbg.record.launch.lazy_start import LazyStart

            self._lazy_start = LazyStart(front_ends.choose(Options.resolve()), self._start)
        except UsageError as error:  # the native recorder was asked for
            sys.exit(f"dispatchdbg: error: {error}")
        except Exception as error:  # another environment, which may lack our dependencies
            self._decline(error)

    def _start(self, front_end: "FrontEnd") -> None:
        self._lazy_start = None
        try:
            from dispatchdbg.model.options import Options
            from dispatchdbg.record.recording import Recording

            if not self._follows_forks:
                self._follows_forks = True  # not before the import above, whose own hook must run first
                os.register_at_fork(after_in_child=self._after_fork)
            sys.excepthook = functools.partial(_without_our_frames, sys.excepthook)
            self._recording = Recording(Options.resolve(), shared=True, front_end=front_end).start()
        except Exception as error:
            self._decline(error)

    def _decline(self, error: Exception) -> None:
        from dispatchdbg.report import console

        whole_process.is_recorded = False
        console.warn(f"not recording process {os.getpid()} ({sys.executable}): {error}")

    def _after_fork(self) -> None:
        if self._recording:
            self._recording = None
            self._await_first_op()

    def _wrap_workers(self, module: ModuleType) -> None:
        """multiprocessing catches a worker's exception, and ends a forked one without running `atexit`."""
        bootstrap = module.BaseProcess._bootstrap

        def _bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
            if str(getattr(getattr(process, "_target", None), "__module__", "")).startswith("torch.utils.data."):
                whole_process.is_recorded = False
                self._end(None)
            else:
                run = process.run
                process.run = lambda: self._run_worker(run)
            return bootstrap(process, *args, **kwargs)

        module.BaseProcess._bootstrap = _bootstrap

    def _run_worker(self, run: Any) -> None:
        try:
            run()
        except BaseException as error:
            from dispatchdbg.record.callsite import frames

            self._end(error)
            frames.hide_our_frames(error)
            raise
        self._end(None)

    def _at_exit(self) -> None:
        error = getattr(sys, "last_value", None)
        traceback = getattr(sys, "last_traceback", None)
        # pytest sets these too, for exceptions that did not end the process.
        outermost = traceback and traceback.tb_frame.f_globals.get("__name__") in ("__main__", "runpy")
        self._end(error if outermost else self._exit.ending())

    def _end(self, error: BaseException | None) -> None:
        lazy_start, recording, self._lazy_start, self._recording = self._lazy_start, self._recording, None, None
        if lazy_start:
            lazy_start.dismiss()
        if recording:
            recording._close(error, report=False)  # the launcher reports on all processes together


def _without_our_frames(hook: Any, kind: type, error: BaseException, _: object) -> None:
    from dispatchdbg.record.callsite import frames

    frames.hide_our_frames(error)
    hook(kind, error, error.__traceback__)


_process: _Process | None = None


def arm() -> None:
    global _process
    if _process is None:
        _process = _Process()
        _process.watch()
