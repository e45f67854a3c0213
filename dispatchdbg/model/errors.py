"""Errors that are the user's to fix. Each message is one line that names the cause."""

import re

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|std::bad_alloc|_ALLOC_FAILED")


class DispatchdbgError(Exception):
    """Base of every error that dispatchdbg raises on purpose."""


class UsageError(DispatchdbgError):
    """An option or argument makes no sense."""


class TraceError(DispatchdbgError):
    """A trace cannot be read or written."""


def first_line(error: BaseException | str) -> str:
    """torch appends paragraphs of advice to its errors; the first line is the fact."""
    lines = str(error).strip().splitlines()
    return lines[0][:500] if lines else ""


def describe(error: BaseException) -> str:
    text = first_line(error)
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def is_out_of_memory(description: str) -> bool:
    """Whether one of torch's allocators raised it."""
    return description.startswith("OutOfMemoryError") or bool(_OUT_OF_MEMORY.search(description))


def is_stale_save(description: str) -> bool:
    """Whether autograd found that a tensor had changed since it was saved."""
    return "needed for gradient computation has been modified by an inplace operation" in description
