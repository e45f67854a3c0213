"""From the exception or exit that ended a program to the op that raised first, however the program passed that on."""

import opcode
from collections import deque
from collections.abc import Iterator
from types import TracebackType
from typing import NamedTuple

from dispatchdbg.model.errors import describe, first_line, is_out_of_memory
from dispatchdbg.model.events import Frame
from dispatchdbg.record.callsite import frames
from dispatchdbg.record.core import Observer, OpenEvent, Recorder

_MOST_KEPT = 16  # errors of ops, and links of one chain of exceptions


class _Raised(NamedTuple):
    """It does not hold the exception, whose traceback would keep the program's tensors alive."""

    event: int
    identity: int
    description: str
    message: str
    newest_storage: int
    stack: list[Frame]


class OpErrors(Observer):
    """Keeps the last few errors that events raised."""

    def __init__(self, recorder: Recorder) -> None:
        self._memory, self._raised = recorder.memory, deque[_Raised](maxlen=_MOST_KEPT)
        self._census = recorder.census

    def failed(self, event: OpenEvent, error: BaseException) -> None:
        texts = (describe(error), first_line(error))
        self._raised.append(_Raised(event.index, id(error), *texts, self._memory.newest_storage, event.at.site.stack))
        if is_out_of_memory(texts[0]):  # now, since the exception frees tensors on its way out
            self._census.ran_out(event.index)

    def op_behind(self, error: BaseException) -> int | None:
        latest_first = list(reversed(self._raised))
        for cause in _chain(error, implicit=False):
            for raised in latest_first:
                if _is(raised, cause):
                    return raised.event
        # `raise RuntimeError(f"...: {error}")` keeps only the text.
        for raised in latest_first:
            if raised.message and any(raised.message in str(cause) for cause in _chain(error, implicit=False)):
                return raised.event
        # Nothing else ties the end to an op's error, unless the program has made no tensor since.
        if latest_first and (last := latest_first[0]).newest_storage == self._memory.newest_storage:
            is_linked = any(_is(last, cause) or _left_its_line(last, cause) for cause in _chain(error, implicit=True))
            return last.event if is_linked or _is_own_exit(error) else None
        return None


def _is(raised: _Raised, error: BaseException) -> bool:
    return (raised.identity, raised.description) == (id(error), describe(error))


def _left_its_line(raised: _Raised, error: BaseException) -> bool:
    """TorchScript raises an error of its own in place of the op's, with no link to it."""
    return bool(raised.stack) and frames.stack_of(error.__traceback__)[:1] == raised.stack[:1]


def _innermost(error: BaseException) -> TracebackType | None:
    found, traceback = None, error.__traceback__
    while traceback:
        found = found if frames.is_ours(traceback.tb_frame.f_code.co_filename) else traceback
        traceback = traceback.tb_next
    return found


def _is_own_exit(error: BaseException) -> bool:
    """A test runner exits for all its tests, and the last of them may have expected an op's error."""
    if not isinstance(error, SystemExit) or not (last := _innermost(error)):
        return False
    return frames.is_users_own(last.tb_frame.f_code)


def _was_raised_by_the_handler(error: BaseException) -> bool:
    """With a `raise` statement. Any other exception in a handler may be the failure of a fallback."""
    last, handled = _innermost(error), error.__context__ and error.__context__.__traceback__
    if not (last and handled and last.tb_frame is handled.tb_frame):
        return False
    return opcode.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _chain(error: BaseException, *, implicit: bool) -> Iterator[BaseException]:
    """Through a handler's own `raise`, and with `implicit` through any exception that was being handled."""
    link: BaseException | None = error
    for _ in range(_MOST_KEPT):
        if link is None:
            return
        yield link
        is_deliberate = link.__suppress_context__ or _was_raised_by_the_handler(link)
        link = link.__cause__ or (link.__context__ if implicit or is_deliberate else None)
