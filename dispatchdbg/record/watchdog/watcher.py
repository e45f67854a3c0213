"""A small process that outlives a crash, and finishes the trace on the machine that still has its marks.

It waits on a pipe that only the recording process holds. The pipe closing means that process is gone; a recording
that ends well ends the watcher first. Meanwhile it runs the monitor. It makes no CUDA call and imports no torch.

It is not the program's child: a shell starts it and exits, so `os.wait` and `psutil` do not find it.
"""

import contextlib
import ctypes
import errno
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from dispatchdbg.model.children import keep_pandas_out, python_command
from dispatchdbg.store import liveness
from dispatchdbg.store.journal import segment_folders
from dispatchdbg.store.paths import TracePaths
from dispatchdbg.store.processes import Process

_FIRST_LOOK_S = 2.0  # a short recording ends before the watcher has spent anything
_PAUSE_S = 1.0
_URGENT_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 5.0
# A background job's stdin would be /dev/null. The job holds our stdout pipe as 4, which tells us when it has gone.
_IN_BACKGROUND = 'exec 3<&0; "$@" <&3 3<&- 4>&1 >/dev/null & echo $!'
_PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 36, 37


def _scratch(run: str) -> Path:
    return Path(tempfile.gettempdir(), f"dispatchdbg-{run}")


@contextlib.contextmanager
def _unnoticed() -> Iterator[None]:
    """A child that exits in the block raises no SIGCHLD, and the program does not adopt its orphan."""
    libc, adopts = ctypes.CDLL(None), ctypes.c_int()
    with contextlib.ExitStack() as undo:
        libc.prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(adopts))
        if adopts.value:
            libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))
            undo.callback(libc.prctl, _PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        if callable(signal.getsignal(signal.SIGCHLD)):
            # `signal.signal` works only on the main thread, and loses the handler's flags. Zeros mean SIG_DFL.
            default, handler = ctypes.create_string_buffer(256), ctypes.create_string_buffer(256)
            libc.sigaction(signal.SIGCHLD, default, handler)
            undo.callback(_repeat_sigchld)
            undo.callback(libc.sigaction, signal.SIGCHLD, handler, None)
        yield


def _repeat_sigchld() -> None:
    """One of the program's own children may have exited while its handler was off."""
    with contextlib.suppress(ChildProcessError):
        if os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            os.kill(os.getpid(), signal.SIGCHLD)


class Watcher:
    """The recording's handle on the watcher process: it starts that process, and owns the pipe to it."""

    def __init__(self, paths: TracePaths, run: str, *, urgent: bool) -> None:
        self._run = run
        command = python_command(__name__, str(paths.trace), run, "urgent" * urgent)
        with _unnoticed():
            self._starter = subprocess.Popen(
                ["/bin/sh", "-c", _IN_BACKGROUND, "sh", *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,  # a signal to the program's group must not take it too
            )
            assert self._starter.stdout is not None
            self._starter.wait()
            if not (pid := self._starter.stdout.readline()):
                raise OSError(errno.EAGAIN, "the shell could not start it")
        self._process = Process.of(int(pid))

    def dismiss(self) -> None:
        is_adopted = os.getpid() == 1 and self._process.is_running()  # a container's first process gets every orphan
        self._process.send_signal(signal.SIGKILL)
        self._starter.communicate()
        if is_adopted:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._process.pid, 0)
        shutil.rmtree(_scratch(self._run), ignore_errors=True)

    def release(self) -> None:
        """In a forked child, which must not hold the pipes open."""
        for pipe in (self._starter.stdin, self._starter.stdout):
            assert pipe is not None
            pipe.close()


def _segment_count(paths: TracePaths) -> int:
    try:
        return len(segment_folders(paths.journal))
    except OSError:  # the program has just finished its trace
        return 0


def _monitor(paths: TracePaths, run: str, gone: threading.Event, *, urgent: bool) -> None:
    while not _segment_count(paths):  # the program has not imported torch yet
        if gone.wait(_URGENT_PAUSE_S):
            return
    # Once there is a second segment, the first may soon be dropped.
    due = time.monotonic() + (0 if urgent else _FIRST_LOOK_S)
    while time.monotonic() < due and _segment_count(paths) < 2:
        if gone.wait(_URGENT_PAUSE_S):
            return
    from dispatchdbg.model.errors import describe
    from dispatchdbg.record.watchdog.monitor import Monitor
    from dispatchdbg.report import console

    least, failures = _URGENT_PAUSE_S if urgent else _PAUSE_S, 0
    monitor, pause = Monitor(paths, _scratch(run)), 0.0
    while not gone.wait(pause):
        began = time.monotonic()
        try:
            monitor.look()
            failures = 0
        except Exception as error:  # a segment may be dropped, or the journal finished, under its hands
            if (failures := failures + 1) == 5 and (paths.journal / "facts").exists():
                console.warn(f"findings and hangs will be reported only at the end: {describe(error)}")
                return
        pause = min(max(least, (time.monotonic() - began) * (1 if urgent else 4)), _LONGEST_PAUSE_S)


def main(trace: str, run: str, urgent: str) -> None:
    keep_pandas_out()
    gone, ended = threading.Event(), 0.0

    def wait_for_the_end() -> None:
        nonlocal ended
        os.read(0, 1)
        ended = time.time()  # of several ranks that died, the first is the cause
        gone.set()

    def beat() -> None:
        while not gone.is_set():
            liveness.beat(TracePaths.of(trace).journal)
            gone.wait(liveness.HEARTBEAT_S)

    for work in (wait_for_the_end, beat):
        threading.Thread(target=work, daemon=True).start()
    _monitor(TracePaths.of(trace), run, gone, urgent=bool(urgent))
    shutil.rmtree(_scratch(run), ignore_errors=True)
    gone.wait()
    from dispatchdbg.model.errors import TraceError
    from dispatchdbg.record.summary import report_of
    from dispatchdbg.report import console
    from dispatchdbg.store import lifecycle
    from dispatchdbg.store.reader import Trace

    with contextlib.suppress(OSError, TraceError):  # the journal then stays, for a reader to finish
        lifecycle.note_ending(TracePaths.of(trace), run, ended)
        lifecycle.finish(TracePaths.of(trace), run)
        report = report_of(Trace(trace), run)  # checked, since the program may have written over its journal
        if report and sys.stderr:
            console.show(report.lines())
