"""Styled lines, and printing them. Text from a trace stays text: control codes are escaped, and nothing is wrapped."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, TextIO

from dispatchdbg.model.errors import UsageError

if TYPE_CHECKING:
    from rich.text import Text

Span = tuple[str, str]  # text and its rich style
Line = list[Span]

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(text: str) -> str:
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text.expandtabs(4))


def labelled(label: str, style: str, text: str) -> Line:
    return [(label, style), (f": {text}", "")]


def note_line(text: str) -> Line:
    return labelled("note", "bold green", text)


def help_line(text: str) -> Line:
    return labelled("help", "bold cyan", text)


def plain(lines: Iterable[Line]) -> str:
    return "\n".join("".join(escaped(text) for text, _ in line).rstrip() for line in lines)


def styled(lines: Iterable[Line]) -> "Text":
    from rich.text import Text

    texts = [Text.assemble(*((escaped(text), style) for text, style in line)) for line in lines]
    for text in texts:
        text.rstrip()  # padding would wrap
    return Text("\n").join(texts)


def width_of(file: TextIO | None) -> int | None:
    """None for a pipe or a file, which gets every column."""
    if not (file and file.isatty()):
        return None
    with contextlib.suppress(OSError, ValueError):
        return int(os.environ.get("COLUMNS") or os.get_terminal_size(file.fileno()).columns) or None
    return None


def write(lines: Iterable[Line], file: TextIO | None) -> bool:
    """False if nobody reads the file any more."""
    if file and file.isatty() and not os.environ.get("NO_COLOR"):
        from rich.console import Console

        terminal = Console(file=file, soft_wrap=True, force_jupyter=False)
        with terminal.capture() as captured:
            terminal.print(styled(lines), end="")
        return write_text(captured.get(), file)
    return write_text(plain(lines), file)


def write_text(text: str, file: TextIO | None) -> bool:
    if file is None:
        return False
    encoding = getattr(file, "encoding", None) or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)
    except OSError as error:
        if file is not sys.stdout:
            raise
        # What is left in its buffer would fail again at exit, and change the exit status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())
        if isinstance(error, BrokenPipeError):
            return False
        raise UsageError(f"cannot write the output: {error.strerror}") from None
    return True


def show(lines: Iterable[Line]) -> None:
    """On stderr, since stdout is the program's. A closed stderr must not end the program."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        write(lines, sys.stderr)


def warn(message: str) -> None:
    show([labelled("dispatchdbg: warning", "bold yellow", message)])
