"""Passing signals on to a child, so that it gets each of them once.

The child stays in our process group, which leaves the terminal, job control and SIGKILL to the group as they would be
without us. So it already has a signal that was sent to the group, and lacks one that was sent to us alone. Nothing in
a signal says which it was. A witness does: an idle process in the group, whose pid nobody has a reason to signal.
"""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator

_FORWARDED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGURG", "SIGXCPU")
_GRACE_S = 0.05  # a scheduler may signal the processes of a job one by one
_WITNESS = """\
import os, signal
while asked := os.read(0, 1):
    os.write(1, bytes([asked[0] in signal.sigpending() and signal.sigwait(asked)]))
"""


@contextlib.contextmanager
def _witness() -> Iterator[Callable[[int], bool]]:
    """Gives a function that says whether the group got a signal since it was last asked."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # inherited, so they stay pending there
    try:
        # Not by its path in a virtual environment, which `pkill -f dispatchdbg` might match.
        command = [os.path.realpath(sys.executable), "-I", "-S", "-c", _WITNESS]
        witness = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def has_seen(number: int) -> bool:
        assert witness.stdin is not None and witness.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            witness.stdin.write(bytes([number]))
        return witness.stdout.read(1) == bytes([number])

    with witness:
        yield has_seen


def _forward(received: queue.SimpleQueue[int], child: subprocess.Popen[bytes], has_seen: Callable[[int], bool]) -> None:
    """Until it receives 0."""
    while True:
        numbers = [received.get()]
        time.sleep(_GRACE_S if numbers[0] else 0)
        numbers += [received.get() for _ in range(received.qsize())]
        if 0 in numbers:
            return
        for number in dict.fromkeys(numbers):  # repeats merge, as they do in the witness
            with contextlib.suppress(ProcessLookupError):
                if not has_seen(number) or os.getpgid(child.pid) != os.getpgrp():
                    child.send_signal(number)


def run_forwarding(start: Callable[[], subprocess.Popen[bytes]]) -> int:
    """Start a child, and give its return code."""
    received: queue.SimpleQueue[int] = queue.SimpleQueue()
    with contextlib.ExitStack() as undo:

        def catch(number: int) -> None:
            undo.callback(signal.signal, number, signal.signal(number, lambda *_: received.put(number)))

        has_seen = undo.enter_context(_witness())
        numbers = {getattr(signal, name) for name in _FORWARDED}
        ignored = {number for number in numbers if signal.getsignal(number) == signal.SIG_IGN}
        for number in numbers - ignored:
            catch(number)
        child = start()
        for number in ignored:  # only now, so that the child inherits what `nohup` ignores
            catch(number)
        forwarder = threading.Thread(target=_forward, args=(received, child, has_seen))
        forwarder.start()
        undo.callback(forwarder.join)
        undo.callback(received.put, 0)
        return child.wait()
