"""The files and the watcher of one recording. It needs no torch, so it can begin before the program imports torch."""

import _thread
import contextlib
import datetime
import errno
import os
import platform
import secrets
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace

from dispatchdbg.analysis import capturing, muting
from dispatchdbg.model.errors import TraceError, describe
from dispatchdbg.model.findings import Conclusions, Finding
from dispatchdbg.model.identity import Identity
from dispatchdbg.model.options import Options
from dispatchdbg.model.run import Failure, RunInfo, State
from dispatchdbg.model.version import VERSION
from dispatchdbg.record.watchdog.watcher import Watcher
from dispatchdbg.report import console, text
from dispatchdbg.store import lifecycle
from dispatchdbg.store.journal import keep_segment
from dispatchdbg.store.paths import TracePaths


def _environment() -> dict[str, object]:
    return {
        "dispatchdbg": VERSION,
        "python": platform.python_version(),
        "platform": f"{sys.platform} {platform.machine()}",
        "host": socket.gethostname(),
        "pid": os.getpid(),
        **Identity.current().to_json(),
        "command": sys.argv,
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
    }


class Session:
    """Owns the journal and the watcher process, and says whether the recording is on, paused or over."""

    def __init__(self, options: Options, paths: TracePaths) -> None:
        if options.capture:
            options = replace(options, capture=str(capturing.resolve(options.capture, paths)))
        self.options, self.paths = options, paths
        self.run = secrets.token_hex(8)
        self._info = RunInfo(self.run, options=asdict(options), environment=_environment())
        self.journal = lifecycle.create(paths, self._info)
        self.active = True  # until it ends or fails
        self.recording = True  # while it is active, and in a step that is to be recorded
        self.has_found = self.is_stopping = False
        self.abandoned: Callable[[], None] = lambda: None  # hears when the recorder has failed
        self.pause(not options.records(0))
        self._dead: set[str] = set()
        self._watcher: Watcher | None = None
        try:
            self._watcher = Watcher(paths, self.run, urgent=options.stop_on_finding or bool(options.hang_timeout))
        except OSError as error:
            self.warn(f"no watcher process ({error.strerror}): after a crash, read the trace on this machine first")

    def pause(self, paused: bool) -> None:
        if self.active and self.recording == paused:
            self.recording = not paused
            self.journal.update_metadata(paused=paused)

    def stop_if_asked(self) -> None:
        """Only once: the program may catch the exit, or need ops to clean up."""
        if not self.options.stop_on_finding or self.is_stopping or not self.active:
            return
        self.is_stopping = self.has_found or self.journal.is_asked_to_stop()
        if self.is_stopping:
            with self.guarded():
                self.warn("stop_on_finding ended the program")
            if threading.current_thread() is threading.main_thread():
                raise SystemExit(1)
            _thread.interrupt_main()

    def warn(self, message: str) -> None:
        console.warn(message)
        self.journal.update_metadata(notes=[message])

    def abandon(self, error: BaseException) -> None:
        """The recorder failed. The program must not: say so once, and stop recording."""
        if _came_from_signal_handler(error):
            raise error
        if self.active:
            self.active = self.recording = False
            self.abandoned()
            cause = error.strerror if isinstance(error, OSError) and error.strerror else describe(error)
            console.warn(f"recording stopped, and the program goes on without it: {cause}")
            with contextlib.suppress(OSError):
                where = [frame.name for frame in traceback.extract_tb(error.__traceback__)] or ["the native recorder"]
                self.journal.update_metadata(
                    state=State.ABANDONED, notes=[f"recording stopped early, in {where[-1]}: {cause}"]
                )

    def go_on_without(self, what: str, error: Exception) -> None:
        """A part of the recorder failed that the rest does not need."""
        if isinstance(error, OSError) or _came_from_signal_handler(error):
            self.abandon(error)
        else:
            with self.guarded():
                self.warn(f"the recording goes on without {what}: {describe(error)}")

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.abandon(error)

    def add_sources(self, sources: dict[str, dict[str, str]]) -> None:
        self.journal.update_metadata(sources=sources)
        for file, lines in sources.items():
            self._info.sources.setdefault(file, {}).update(lines)

    def device_died(self, device: str, error: str) -> None:
        if device not in self._dead:
            self._dead.add(device)
            self.journal.update_metadata(device_errors={device: error})

    def announce(self, finding: Finding) -> None:
        if not muting.is_muted(finding, self._info):
            self.has_found = True
            keep_segment(self.journal.segments[-1].folder)
            console.show(text.finding_lines(finding, self._info.source))

    def note_failure(self, failure: Failure, sources: dict[str, dict[str, str]]) -> None:
        self.add_sources(sources)
        self.journal.update_metadata(failure=vars(failure))

    def note_missing_hook(self, name: str, loss: str) -> None:
        console.warn(f"this torch has no {name} to hook, so {loss}")
        self.journal.update_metadata(missing_hooks={name: loss})

    def finish(self, *, report: bool) -> Conclusions | None:
        """Raises OSError if the trace cannot be written. The journal then stays, and any reader can finish it.

        Gives the conclusions for the `report`, if the watcher has drawn them.
        """
        try:
            if self.active:
                self.active = self.recording = False
                self.journal.update_metadata(state=State.ENDED, environment={"ended": time.time()})
            self.journal.close()
            found = self._watcher.finish(report=report) if self._watcher else None
            lifecycle.finish(self.paths, self.run)  # unless the watcher just did
            return found
        except (MemoryError, OSError) as error:
            # A program that ran out of memory still holds it. The watcher finishes once its pipe is closed.
            if self._watcher and (isinstance(error, MemoryError) or error.errno == errno.ENOMEM):
                self._watcher.release()
                self._watcher = None
                raise TraceError("this process has no memory left, so another one takes over") from error
            raise
        finally:
            self.journal.alive.close()
            if self._watcher:
                self._watcher.dismiss()

    def leave_to_parent(self) -> None:
        """In a forked child: stop recording, and let go of what tells others that the parent lives."""
        self.active = self.recording = False
        self.journal.alive.close()
        if self._watcher:
            self._watcher.release()


def _came_from_signal_handler(error: BaseException) -> bool:
    """A handler runs wherever the main thread happens to be, and what it raises is the program's."""
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))
