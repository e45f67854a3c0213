"""Counting the bisects that share this machine."""

import contextlib
import fcntl
import os
import tempfile
from pathlib import Path

_MOST_PEERS = 256


class Peers:
    """This user's bisects that are running here. Several that start together would all see the same cores idle.

    Each locks one byte of an empty file, and the kernel frees it however the process ends.
    """

    def __init__(self) -> None:
        self._file: int | None = None
        self._own: int | None = None
        with contextlib.suppress(OSError):
            self._path = Path(tempfile.gettempdir(), f"dispatchdbg-{os.getuid()}.cores")
            self._file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
            self._own = next(filter(self._lock, range(_MOST_PEERS)), None)

    def _lock(self, byte: int) -> bool:
        assert self._file is not None
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except OSError:
            return False
        return True

    def count(self) -> int:
        """With this one."""
        if self._file is None or self._own is None:
            return 1
        taken = 1
        for byte in range(_MOST_PEERS):
            if byte != self._own and self._lock(byte):
                fcntl.lockf(self._file, fcntl.LOCK_UN, 1, byte)
            else:
                taken += byte != self._own
        return taken

    def close(self) -> None:
        if self._file is not None:
            if self.count() == 1:
                with contextlib.suppress(OSError):
                    self._path.unlink()
            os.close(self._file)
