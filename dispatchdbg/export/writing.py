"""From the command's arguments to the file."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from dispatchdbg.export import page, subject
from dispatchdbg.export.bundle import Bundle
from dispatchdbg.model.errors import UsageError
from dispatchdbg.report.console import Line, labelled, note_line
from dispatchdbg.report.text import counted
from dispatchdbg.store.container import atomic_write
from dispatchdbg.store.paths import shown
from dispatchdbg.store.reader import Trace


def _is_replaceable(output: Path) -> bool:
    """Whether it holds nothing, or an earlier export: a page by its title, a zip by its first member."""
    if not output.is_file():
        return not output.exists()
    with output.open("rb") as file:
        head = file.read(1024)
    is_page = head.startswith(b"<!doctype html>") and b"<title>dispatchdbg report</title>" in head
    return not head or is_page or (head.startswith(b"PK") and head[30:].startswith(b"DISCLOSED.txt"))


@contextmanager
def _replacing(output: Path) -> Iterator[BinaryIO]:
    """Opened before the long work, so that a bad path fails at once, and put in place only when whole."""
    try:
        if not _is_replaceable(output):
            raise FileExistsError(errno.EEXIST, "it is not an earlier export, and will not be replaced")
        with atomic_write(output) as file:
            yield file
    except OSError as error:
        raise UsageError(f"cannot write {shown(output)}: {error.strerror}") from None


def export(paths: Sequence[str], output: Path, device: str | None, replay: bool, imports: Sequence[str]) -> list[Line]:
    """Gives what to tell the user."""
    suffix = output.suffix.lower()
    if suffix not in (".html", ".htm", ".zip"):
        raise UsageError(f"cannot tell what {shown(output)} should be: end its name with .html or .zip")
    if len(paths) > 1 and (device or imports):
        raise UsageError("a diff replays nothing, so it takes no --device or --import")
    traces = [Trace(path) for path in paths]
    with _replacing(output) as file, traces[0].on_trust(*traces[1:]):
        found = subject.of_diff(*traces) if traces[1:] else subject.of_trace(traces[0], device, replay, imports)
        bundle = Bundle(found) if suffix == ".zip" else None
        size = file.write(bundle.pack(replay and not found.other, device, imports) if bundle else page.render(found))
    report = found.report
    summary = f"{shown(output)} ({size / 1e6:.2f} MB): {report.verdict}, {counted(len(report.findings), 'finding')}"
    lines = [labelled("wrote", "bold green", summary)]
    if bundle is None:
        private = "it holds paths, source lines, the command line, the host's name and ranges of values, but no tensors"
        return [*lines, note_line(private)]
    lines += [note_line("it discloses"), *([(f"   {line}", "")] for line in bundle.listing())]
    return lines + [note_line(note) for note in bundle.notes]
