"""Whose code a frame is: torch's, ours, a library's, or the user's own."""

import importlib.util
import linecache
import os
import sysconfig
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import CodeType, TracebackType

from dispatchdbg.model.errors import describe
from dispatchdbg.model.events import Frame
from dispatchdbg.model.run import Failure
from dispatchdbg.record.callsite import cells

SHORT_STACK = 6
_OURS = str(Path(__file__).parents[2]) + os.sep
_FRAMEWORK = ("torch", "torchvision", "torchaudio", "triton")
_INSTALLED = tuple(f"{os.sep}{name}{os.sep}" for name in ("site-packages", "dist-packages"))
_STANDARD = sysconfig.get_path("stdlib") + os.sep


@cache
def _folder_of(package: str) -> str:
    spec = importlib.util.find_spec(package)
    return str(Path(spec.origin).parent) + os.sep if spec and spec.origin else "\0"


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


def _is_in(package: str, file: str) -> bool:
    return f"{os.sep}{package}{os.sep}" in file and file.startswith(_folder_of(package))


def is_torch(file: str) -> bool:
    return _is_in("torch", file)


def is_triton(file: str) -> bool:
    return _is_in("triton", file)


def is_internal(file: str) -> bool:
    """Never the line to show: torch and its domain libraries, Triton's launcher, this package, Python's plumbing."""
    if file.endswith(f"{os.sep}typing_extensions.py"):  # its `deprecated` wraps functions of torch
        return True
    if file.startswith((_OURS, "<frozen ", "<eval_with_key>")) or any(_is_in(package, file) for package in _FRAMEWORK):
        return True
    return file.startswith(_STANDARD) and not any(part in file for part in _INSTALLED)


def frame_of(code: CodeType, line: int | None) -> Frame:
    return frame_at(code.co_filename, line or code.co_firstlineno, code.co_name)


def frame_at(file: str, line: int, function: str) -> Frame:
    file = cells.readable_name(file)
    return Frame(file, line, function, any(part in file for part in _INSTALLED))


def is_users_own(code: CodeType) -> bool:
    """Neither torch's, Python's or ours, nor an installed library's."""
    return not (is_internal(code.co_filename) or frame_of(code, None).library)


def shorten(frames: Iterable[Frame]) -> list[Frame]:
    """The innermost few, and the innermost of the user's own project however far out it is."""
    stack = list(frames)
    short = stack[:SHORT_STACK]
    if all(frame.library for frame in short):
        short += [frame for frame in stack[SHORT_STACK:] if not frame.library][:1]
    return short


def stack_of(traceback: TracebackType | None) -> list[Frame]:
    frames = []
    while traceback is not None:
        if not is_internal(traceback.tb_frame.f_code.co_filename):
            frames.append(frame_of(traceback.tb_frame.f_code, traceback.tb_lineno))
        traceback = traceback.tb_next
    return shorten(reversed(frames))


def sources_of(frames: Iterable[Frame]) -> dict[str, dict[str, str]]:
    sources: dict[str, dict[str, str]] = {}
    for frame in frames:
        if text := linecache.getline(frame.file, frame.line).rstrip():
            sources.setdefault(frame.file, {})[str(frame.line)] = text[:400]
    return sources


def failure_of(error: BaseException, index: int | None) -> tuple[Failure, dict[str, dict[str, str]]]:
    """An exception as the trace stores it, with the source lines of its stack."""
    stack = stack_of(error.__traceback__)
    return Failure(describe(error), index, stack), sources_of(stack)


def hide_our_frames(error: BaseException) -> None:
    """Make the traceback read as it would with no recording."""
    seen: set[int] = set()
    pending: list[BaseException | None] = [error]
    while pending:
        current = pending.pop()
        if current is None or id(current) in seen:
            continue
        seen.add(id(current))
        pending += [current.__cause__, current.__context__]
        kept, traceback = [], current.__traceback__
        while traceback is not None:
            if not is_ours(traceback.tb_frame.f_code.co_filename):
                kept.append(traceback)
            traceback = traceback.tb_next
        for outer, inner in zip(kept, [*kept[1:], None], strict=False):
            outer.tb_next = inner
        current.__traceback__ = kept[0] if kept else None
