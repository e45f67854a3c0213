"""The object that `dispatchdbg.trace()` returns."""

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, TracebackType
from typing import TYPE_CHECKING, ClassVar, Self

from dispatchdbg.model.errors import TraceError, UsageError, describe
from dispatchdbg.model.identity import Identity
from dispatchdbg.model.options import Options
from dispatchdbg.record import whole_process
from dispatchdbg.record.callsite import frames
from dispatchdbg.record.hooks.imports import when_imported
from dispatchdbg.record.native import availability
from dispatchdbg.record.session import Session
from dispatchdbg.record.summary import report_of
from dispatchdbg.report import console
from dispatchdbg.report.report import Report
from dispatchdbg.store.naming import Template
from dispatchdbg.store.paths import shown
from dispatchdbg.store.reader import OwnTrace

if TYPE_CHECKING:
    from dispatchdbg.record.attachment import Attachment
    from dispatchdbg.record.hooks.front_end import FrontEnd


class Recording(contextlib.ContextDecorator):
    """Use it in a `with` block, as a decorator, or through `start()` and `stop()`."""

    _current: ClassVar["Recording | None"] = None

    def __init__(
        self,
        options: Options,
        launcher: CodeType | None = None,
        *,
        shared: bool = False,
        front_end: "FrontEnd | None" = None,
    ) -> None:
        """`shared` says that all ranks of a job get this same output path. `front_end` is one that is on already."""
        self._options, self._launcher, self._shared, self._front_end = options, launcher, shared, front_end
        self._template = Template(options.output)
        self._paths = self._template.for_process(Identity.current(), shared=shared)
        self._session: Session | None = None
        self._attachment: Attachment | None = None
        self._waiting = contextlib.ExitStack()
        self._report: Report | None = None

    @property
    def path(self) -> Path:
        """Where the trace is written."""
        return self._paths.trace

    @property
    def report(self) -> Report:
        """What the trace shows with no replay. It is there once the recording has stopped."""
        if self._report is None:
            raise UsageError("there is no report: the recording has not stopped, or it could not be written")
        return self._report

    def start(self) -> Self:
        if Recording._current is not None:
            raise UsageError(f"already recording to {shown(Recording._current.path)}: recordings cannot be nested")
        if self._front_end is None and whole_process.is_recorded:
            raise UsageError("`dispatchdbg run` is already recording this process: recordings cannot be nested")
        Recording._current, self._report = self, None
        try:
            self._open()
        except BaseException:
            Recording._current = None
            raise
        return self

    def _open(self) -> None:
        if self._options.recorder == "native":
            availability.require()  # before anything is written
        if "torch" in sys.modules:
            from dispatchdbg.record.attachment import dead_context

            if error := dead_context():
                # The trace at this path may be the one that explains the death, so it is left alone.
                console.warn(
                    f"not recording: the CUDA context was already dead ({error}). Restart the process or kernel"
                )
                return
        me = Identity.current()
        wanted = self._template.for_process(me, shared=self._shared)
        try:
            with self._template.claimed(wanted, me) as self._paths:
                self._session = Session(self._options, self._paths)
        except OSError as error:
            console.warn(f"not recording: cannot write {shown(self.path)}: {error.strerror}")
            return
        if self._paths != wanted and self._front_end is None:
            console.warn(f"{shown(wanted.trace)} belongs to another process, so this one writes {shown(self.path)}")
        self._waiting.enter_context(when_imported("torch", self._attach))

    def _attach(self, _: object) -> None:
        assert self._session is not None
        with self._session.guarded():
            from dispatchdbg.record import front_ends
            from dispatchdbg.record.attachment import Attachment

            front_end = self._front_end or front_ends.choose(self._options)
            try:
                self._attachment = Attachment(self._session, self._launcher, front_end)
            except BaseException:
                if not self._front_end:  # one that is on already is in an op, and cannot leave
                    front_end.close()
                raise
            self._attachment.attach()

    def step(self) -> None:
        """End a step, in a loop that has no optimizer to do so."""
        if self._attachment:
            self._attachment.steps.next_step()

    def stop(self) -> None:
        """Finish the trace, and print its report on stderr."""
        if report := self._close(None):
            console.show(report.lines())

    def _note_ending(self, error: BaseException | None) -> None:
        """Store the exception or exit that ends the recorded code, if it is a failure."""
        session, attachment = self._session, self._attachment
        if session and error is not None and _is_failure(error) and not session.is_stopping:
            with session.guarded():
                # A program may log an exception and exit, as torch.multiprocessing does for its workers.
                cause = error.__context__ if isinstance(error, SystemExit) and error.__context__ else error
                if attachment:
                    attachment.note_failure(cause)
                else:
                    session.note_failure(*frames.failure_of(cause, None))

    def _close(self, error: BaseException | None, *, report: bool = True) -> Report | None:
        if Recording._current is not self:
            return None
        self._note_ending(error)
        session, attachment = self._session, self._attachment
        Recording._current = self._session = self._attachment = None
        self._waiting.close()
        if session is None:
            return None
        with session.guarded():
            if attachment:
                attachment.detach()
        was_active = session.active
        try:
            with _no_collection():
                found = session.finish(report=report)
                is_last = Identity.current().launch is None  # a `dispatchdbg run` that started us reports after us
                self._report = report_of(OwnTrace(self.path), session.run, found, is_last=is_last) if report else None
        except Exception as failure:
            if was_active:
                cause = getattr(failure, "strerror", None) or (
                    failure if isinstance(failure, TraceError) else describe(failure)
                )
                kept = shown(self._paths.journal)
                console.warn(f"could not finish {shown(self.path)}: {cause}. What was recorded is in {kept}")
        return self._report

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        report = self._close(error)
        if error is not None:
            frames.hide_our_frames(error)
        if report is None:
            return
        if isinstance(error, Exception) and _traceback_comes_later():
            console.show(report.brief_lines())
            _show_after_traceback(error, report)
        else:
            console.show(report.lines())

    def _leave_to_parent(self) -> None:
        session, attachment = self._session, self._attachment
        Recording._current = self._session = self._attachment = None
        self._waiting.close()
        if session:
            session.leave_to_parent()
        if attachment:
            attachment.remove_hooks()


def _is_failure(error: BaseException) -> bool:
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return not isinstance(error, GeneratorExit)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Our many short-lived objects would set off a pass over the program's whole heap, and they form no cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _traceback_comes_later() -> bool:
    """Whether `sys.excepthook` prints the exception, should nothing catch it."""
    in_shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython() is not None
    return threading.current_thread() is threading.main_thread() and not in_shell


class _ReportingHook:
    def __init__(self, error: BaseException, report: Report) -> None:
        previous = sys.excepthook
        self.previous: Callable[..., object] = previous.previous if isinstance(previous, _ReportingHook) else previous
        self._identity, self._lines = id(error), report.lines()  # holding the error would hold its tensors

    def __call__(self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        self.previous(kind, error, traceback)
        if self._identity in map(id, (error, error.__cause__, error.__context__)):
            console.show(self._lines)


def _show_after_traceback(error: BaseException, report: Report) -> None:
    sys.excepthook = _ReportingHook(error, report)


def _after_fork() -> None:
    if Recording._current is not None:
        Recording._current._leave_to_parent()


os.register_at_fork(after_in_child=_after_fork)
