"""Locks. On a cluster's file system, `flock` may be local to a node or missing, so nothing depends on it alone."""

import contextlib
import errno
import fcntl
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

from dispatchdbg.store.processes import Process

_PATIENCE_S = 60  # with a holder on another machine, which may have died


class FileLock:
    """The system releases it when its holder dies. Finding it held proves life; finding it free proves nothing."""

    def __init__(self, path: Path) -> None:
        self._descriptor: int | None = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)

    def try_acquire(self) -> bool:
        """False only if another holds it."""
        assert self._descriptor is not None
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # ENOSYS, ENOLCK or EOPNOTSUPP where there are no locks
            return not isinstance(error, BlockingIOError)
        return True

    def close(self) -> None:
        """Closing, unlike unlocking, leaves a parent's lock alone when a forked child does it."""
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


@contextlib.contextmanager
def exclusively(folder: Path) -> Iterator[None]:
    """A mutex between processes and machines, made of plain files. Raises OSError if it cannot be had.

    Each contender puts its name in the folder, and holds the mutex if it then sees no other. If it does see one, it
    withdraws and tries again. Anyone may remove the name of a dead process.
    """
    if folder.is_symlink():
        raise FileExistsError(errno.EEXIST, f"{folder.name} is a link")
    mine = folder / f"{Process.of(os.getpid())}.{secrets.token_hex(4)}"
    deadline, longest_ms = time.monotonic() + _PATIENCE_S, 10
    try:
        while rivals := _contend(mine):
            if True in rivals:
                deadline = time.monotonic() + _PATIENCE_S
            elif time.monotonic() > deadline:
                raise TimeoutError(errno.ETIMEDOUT, f"a process on another machine holds {folder.name}")
            time.sleep(secrets.randbelow(longest_ms) / 1000)  # not `random`, whose state is the program's
            longest_ms = min(2 * longest_ms, max(100, 50 * len(rivals)))
        yield
    finally:
        with contextlib.suppress(OSError):
            mine.unlink(missing_ok=True)
            folder.rmdir()


def _contend(mine: Path) -> list[bool | None]:
    """For each other contender, whether it is known to run."""
    try:
        with contextlib.suppress(FileExistsError):
            mine.parent.mkdir()
        mine.touch()
    except FileNotFoundError:
        if not mine.parent.parent.exists():
            raise
        return [None]  # the last holder has just removed the folder
    rivals: list[bool | None] = []
    for other in mine.parent.iterdir():
        if other != mine and (process := Process.parse(other.name)):
            if (running := process.is_running()) is False:
                other.unlink(missing_ok=True)
            else:
                rivals.append(running)
    if rivals:
        mine.unlink()
    return rivals
