"""Naming a process so that neither a reused pid nor a pid of another machine is taken for it."""

import contextlib
import hashlib
import os
import re
import signal
from pathlib import Path
from typing import NamedTuple, Self


def _pid_space() -> str:
    """This boot of this machine, and this pid namespace. Empty if /proc does not say."""
    try:
        if Path("/proc/self").readlink().name != str(os.getpid()):  # it is another namespace's /proc
            return ""
        names = Path("/proc/sys/kernel/random/boot_id").read_bytes() + bytes(Path("/proc/self/ns/pid").readlink())
    except OSError:
        return ""
    return hashlib.sha256(names).hexdigest()[:16]


def _start_time(pid: int) -> int | None:
    """In clock ticks since boot. None if it has exited; OSError if it is hidden."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return None
    except PermissionError:  # another user's
        pass
    state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return None if state in (b"Z", b"X") else int(fields[18])


class Process(NamedTuple):
    space: str
    pid: int
    started: int

    @classmethod
    def of(cls, pid: int) -> Self:
        with contextlib.suppress(OSError):
            if space := _pid_space():
                return cls(space, pid, _start_time(pid) or 0)
        return cls("", pid, 0)

    @classmethod
    def parse(cls, text: str) -> Self | None:
        found = re.match(r"process-([0-9a-f]*)-([1-9][0-9]{0,8})-([0-9]{1,20})", text)
        return cls(found[1], int(found[2]), int(found[3])) if found else None

    def __str__(self) -> str:
        return f"process-{self.space}-{self.pid}-{self.started}"

    def is_running(self) -> bool | None:
        """None if that cannot be seen from here."""
        if self.space and self.space == _pid_space():
            for _ in range(2):  # it may vanish between the signal and the read
                with contextlib.suppress(OSError):
                    return _start_time(self.pid) == self.started
        return None

    def send_signal(self, number: int) -> None:
        """To a process of this machine, unless it has exited."""
        with contextlib.suppress(ProcessLookupError), contextlib.ExitStack() as cleanup:
            try:  # opened before the check, so that the pid cannot change hands after it
                handle = os.pidfd_open(self.pid)
                cleanup.callback(os.close, handle)
            except (AttributeError, OSError):  # before Linux 5.3, and in some sandboxes
                handle = None
            if self.is_running() is False:
                return
            if handle is None:
                os.kill(self.pid, number)
            else:
                signal.pidfd_send_signal(handle, number)
