"""A journal found beside a trace may have come with it, from anyone. It is looked over before any of it is opened."""

import os
import stat
from pathlib import Path

from dispatchdbg.store import limits
from dispatchdbg.store.limits import Malformed


def check_journal(path: Path, depth: int = 0) -> None:
    """A link would let it choose a file to read, create or overwrite, and a pipe would hang the reader."""
    try:
        status = path.lstat()
        if stat.S_ISDIR(status.st_mode) and depth < 3:
            for name in os.listdir(path):  # noqa: PTH208
                check_journal(path / name, depth + 1)
        elif not stat.S_ISREG(status.st_mode):
            raise Malformed("it is or holds a link, a pipe or something else that no recording makes")
        elif path.name.startswith(("facts", "log", "steps")):
            limits.at_most(limits.JOURNAL_FILE_BYTES, status.st_size, "bytes in one of its files")
    except (FileNotFoundError, NotADirectoryError):  # a live recording drops old segments
        pass
