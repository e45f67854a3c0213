"""A small process that outlives a crash, and finishes the trace on the machine that still has its marks.

It waits on a pipe that only the recording process holds. The pipe closing means that process is gone. Meanwhile it
writes a draft of the trace, and runs the monitor. It makes no CUDA call and imports no torch.

A recording that ends well finishes its own trace, unless the watcher has said that it has a draft. Then the recording
asks the watcher to finish, and waits for a line that holds the conclusions or is empty. Whatever goes wrong there, the
journal stands until both files do, so the recording can still finish the trace itself.

It is not the program's child: a shell starts it and exits, so `os.wait` and `psutil` do not find it.
"""

import contextlib
import ctypes
import errno
import gc
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from dispatchdbg.model.children import keep_pandas_out, python_command
from dispatchdbg.model.findings import Conclusions
from dispatchdbg.store import liveness
from dispatchdbg.store.journal import segment_folders
from dispatchdbg.store.paths import TracePaths
from dispatchdbg.store.processes import Process

if TYPE_CHECKING:
    from dispatchdbg.record.watchdog.duties import Duties

_FIRST_LOOK_S = 2.0  # a short recording ends before the watcher has spent anything
_MANY_VALUES = 16 << 20  # bytes
_PAUSE_S = 0.05
_SILENCE_S = 30  # after which a watcher that was asked to finish is taken for stopped
_REPLIES = 4  # a descriptor
_FINISH, _FINISH_AND_REPORT = b"f", b"r"
_HAS_DRAFT = b" "  # it is repeated as a sign of life, and JSON may begin with it
# A background job's stdin would be /dev/null. The job holds our stdout pipe as 4, on which it replies.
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


@contextlib.contextmanager
def _without_sigpipe() -> Iterator[None]:
    """The program may have given SIGPIPE its default action, and the watcher may die at any time."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    try:
        yield
    except BrokenPipeError:
        signal.sigtimedwait([signal.SIGPIPE], 0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


class Watcher:
    """The recording's handle on the watcher process: it starts that process, and owns the pipe to it."""

    def __init__(self, paths: TracePaths, run: str, *, urgent: bool) -> None:
        self._run, self._has_replied = run, False
        command = python_command(__name__, str(paths.trace), run, "urgent" * urgent)
        with _unnoticed():
            self._starter = subprocess.Popen(
                ["/bin/sh", "-c", _IN_BACKGROUND, "sh", *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                start_new_session=True,  # a signal to the program's group must not take it too
            )
            assert self._starter.stdout is not None
            self._starter.wait()
            if not (pid := self._starter.stdout.readline()):
                raise OSError(errno.EAGAIN, "the shell could not start it")
        self._process = Process.of(int(pid))

    def finish(self, *, report: bool) -> Conclusions | None:
        """Have the watcher finish the trace, if it has a draft. It may fail to, or to draw the conclusions."""
        requests, replies = self._starter.stdin, self._starter.stdout
        assert requests is not None and replies is not None
        poll = select.poll()
        poll.register(replies, select.POLLIN)
        if [events for _, events in poll.poll(0)] != [select.POLLIN]:  # it has said nothing, or it has gone
            return None
        reply = b""
        with contextlib.suppress(OSError), _without_sigpipe():
            requests.write(_FINISH_AND_REPORT if report else _FINISH)
            while not reply.endswith(b"\n") and poll.poll(1000 * _SILENCE_S) and (more := replies.read(1 << 16)):
                reply += more
        self._has_replied = reply.endswith(b"\n")
        if not self._has_replied:  # it may hold the journal's mutex
            self._process.send_signal(signal.SIGKILL)
        return Conclusions.from_json(json.loads(reply)) if self._has_replied and reply.strip() else None

    def dismiss(self) -> None:
        is_adopted = os.getpid() == 1 and self._process.is_running()  # a container's first process gets every orphan
        self._process.send_signal(signal.SIGKILL)
        if (
            self._has_replied
        ):  # it touches no file again, and the system takes a while to free the journal that it holds
            self.release()
        else:
            self._starter.communicate()
        if is_adopted:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._process.pid, 0)
        shutil.rmtree(_scratch(self._run), ignore_errors=True)

    def release(self) -> None:
        """Close the pipes. A forked child must not hold them open."""
        for pipe in (self._starter.stdin, self._starter.stdout):
            assert pipe is not None
            pipe.close()


def _segment_count(paths: TracePaths) -> int:
    try:
        return len(segment_folders(paths.journal))
    except OSError:  # the program has just finished its trace
        return 0


def _is_large(paths: TracePaths) -> bool:
    """Whether the end would take a while. And once there is a second segment, the first may soon be dropped."""
    try:
        first, *others = segment_folders(paths.journal)
        return bool(others) or (first / "log-000001").exists() or (first / "values").stat().st_size > _MANY_VALUES
    except (OSError, ValueError):
        return False


def _lasts(paths: TracePaths, over: threading.Event, *, urgent: bool) -> bool:
    """Waits until the recording is worth the imports, or is over."""
    while not _segment_count(paths):  # the program has not imported torch yet
        if over.wait(_PAUSE_S):
            return False
    due = time.monotonic() + (0 if urgent else _FIRST_LOOK_S)
    while time.monotonic() < due and not _is_large(paths):
        if over.wait(_PAUSE_S):
            return False
    return True


def _reply(data: bytes) -> None:
    with contextlib.suppress(OSError):  # the program has died
        while data:
            data = data[os.write(_REPLIES, data) :]


def _finish_on_request(duties: "Duties", run: str, held: contextlib.ExitStack, *, report: bool) -> bytes:
    try:
        if duties.drafter and duties.drafter.finish(run, held) and report:
            return json.dumps(duties.drafter.conclude().to_json()).encode()
    except Exception:  # the recording does whatever is left, and says what is wrong
        held.close()
        duties.give_up_draft()
    return b""


def main(trace: str, run: str, urgent: str) -> None:
    keep_pandas_out()
    paths, duties = TracePaths.of(trace), None
    over, gone, request, ended = threading.Event(), threading.Event(), b"", 0.0
    has_replied, replying = False, threading.Lock()

    def wait_for_the_end() -> None:
        nonlocal request, ended
        if request := os.read(0, 1):
            over.set()
            os.read(0, 1)
        ended = time.time()  # of several ranks that died, the first is the cause
        gone.set()
        over.set()

    def beat() -> None:
        while not gone.is_set():
            liveness.beat(paths.journal)
            with replying:
                if request and not has_replied:
                    _reply(_HAS_DRAFT)
            gone.wait(liveness.HEARTBEAT_S)

    for work in (wait_for_the_end, beat):
        threading.Thread(target=work, daemon=True).start()
    if _lasts(paths, over, urgent=bool(urgent)):
        from dispatchdbg.record.watchdog.duties import Duties

        gc.freeze()
        gc.set_threshold(100_000)  # parsing makes many objects, and none of them is in a cycle
        sys.setswitchinterval(0.001)  # the thread that copies values needs the GIL often, and briefly
        with contextlib.suppress(OSError):  # the program has just finished its trace
            duties = Duties(paths, _scratch(run), urgent=bool(urgent))
        if duties:
            _reply(_HAS_DRAFT)
            duties.run(over)
    over.wait()
    with contextlib.ExitStack() as held:
        if request and duties:
            reply = _finish_on_request(duties, run, held, report=request == _FINISH_AND_REPORT)
            if not (gone.is_set() or paths.journal.exists()):  # whoever reads the program's stderr waits for its end
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            with replying:
                has_replied = True
                _reply(reply + b"\n")
        gone.wait()
    shutil.rmtree(_scratch(run), ignore_errors=True)
    _finish_after_death(paths, run, ended, None if request else duties)


def _finish_after_death(paths: TracePaths, run: str, ended: float, duties: "Duties | None") -> None:
    from dispatchdbg.model.errors import TraceError
    from dispatchdbg.record.summary import report_of
    from dispatchdbg.report import console
    from dispatchdbg.store import lifecycle
    from dispatchdbg.store.reader import Trace

    with contextlib.suppress(OSError, TraceError):  # the journal then stays, for a reader to finish
        lifecycle.note_ending(paths, run, ended)
        if duties and duties.drafter:
            with contextlib.suppress(Exception), contextlib.ExitStack() as held:  # the next line needs no draft
                duties.drafter.finish(run, held)
            duties.give_up_draft()
        lifecycle.finish(paths, run)
        report = report_of(Trace(paths.trace), run)  # checked, since the program may have written over its journal
        if report and sys.stderr:
            console.show(report.lines())
