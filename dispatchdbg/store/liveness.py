"""Whether a journal is still being written."""

import contextlib
import os
import socket
import time
from pathlib import Path

from dispatchdbg.store.locks import FileLock
from dispatchdbg.store.processes import Process

HEARTBEAT_S = 1.0
_LISTEN_S = 4.0
_LONG_SILENT_S = 300  # more than the clocks of two machines differ by


def claim(journal: Path) -> FileLock:
    """Make this process the writer of a new journal."""
    (journal / "alive").write_text(str(Process.of(os.getpid())))
    (journal / "heartbeat").write_bytes(_now())
    lock = FileLock(journal / "alive")
    lock.try_acquire()
    return lock


def release(journal: Path) -> None:
    """Say that nothing more will be written, though the process may live on. This works on a full disk."""
    (journal / "heartbeat").unlink(missing_ok=True)


def _now() -> bytes:
    return b"%20.3f" % time.time()


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return file.read(100).decode(errors="replace")
    except OSError:
        return ""


def writer_of(journal: Path) -> Process | None:
    return Process.parse(_read(journal / "alive"))


def _is_locked(journal: Path) -> bool:
    with contextlib.suppress(OSError), contextlib.closing(FileLock(journal / "alive")) as lock:
        return not lock.try_acquire()
    return False


def is_written(journal: Path, host: object) -> bool | None:
    """True and False are proven. Only the writer's own machine, `host`, can prove that it is dead."""
    if _is_locked(journal):
        return True
    writer, is_here = writer_of(journal), host in (None, socket.gethostname())
    if not (journal / "heartbeat").exists():
        return False if is_here else None
    running = writer.is_running() if writer else None
    return running if running or is_here else None


def beat(journal: Path) -> None:
    # In place, and closed each time: NFS shows other machines what was closed before they opened it.
    with contextlib.suppress(OSError), (journal / "heartbeat").open("r+b") as file:
        file.write(_now())


def has_heartbeat(journal: Path) -> bool:
    """Listens for a few seconds. Silence is no proof of death: a suspended job is silent too, and so is a copy."""
    last, deadline = _read(journal / "heartbeat"), time.monotonic() + _LISTEN_S
    with contextlib.suppress(ValueError):
        while time.time() - float(last) < _LONG_SILENT_S and time.monotonic() < deadline:
            time.sleep(HEARTBEAT_S / 10)
            if _read(journal / "heartbeat") != last:
                return True
    return False
