"""Starting the worker process, sending it requests, and noticing its death."""

import contextlib
import copy
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from dispatchdbg.model.children import python_command
from dispatchdbg.model.errors import TraceError, UsageError
from dispatchdbg.replay.ipc.messages import Message, WorkerConfig

_MOST_OUTPUT = 100_000


class WorkerDied(Exception):
    """The worker ended before it answered. The message says how."""


class OutOfTime(Exception):
    """The worker was stopped because its answer was overdue."""


def ending(status: int) -> str:
    try:
        return f"killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"exit status {status}"


class Worker:
    """The parent's handle on the worker. It owns the process, started on demand and after a death, and its stderr."""

    def __init__(
        self,
        path: Path,
        device: str | None,
        imports: Sequence[str],
        exhaustive: bool = False,
        guarded: bool = False,
        ignore: Sequence[str] = (),
    ) -> None:
        self.config = WorkerConfig(str(path), device, list(imports), exhaustive, guarded, list(ignore), sys.path[1:])
        self.command = python_command("dispatchdbg.replay.worker", json.dumps(self.config))
        self._interrupted = False
        self._process: subprocess.Popen[str] | None = None
        self.status = 0  # how the last process ended

    def __enter__(self) -> Self:
        self._output = tempfile.TemporaryFile("a+b")
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._output.close()

    @property
    def alive(self) -> bool:
        return self._process is not None

    def another(self) -> "Worker":
        """With a process of its own."""
        other = copy.copy(self)
        other._process = None
        return other

    def start(self) -> None:
        """Ahead of the first request, so that it imports torch while the parent does other work."""
        self._process = self._process or self._start()

    def cancel(self) -> None:
        """From another thread: the request that is under way ends with WorkerDied."""
        if process := self._process:
            process.kill()

    def interrupt(self) -> None:
        """From another thread, since Ctrl-C reaches only the main one: requests now end with KeyboardInterrupt."""
        self._interrupted = True
        self.cancel()

    def tell(self, request: str) -> None:
        """A request whose answer does not matter. If it fails, the next one starts a new process."""
        with contextlib.suppress(WorkerDied):
            self.ask(request, {}, lambda _: None)

    def stop(self) -> None:
        if (process := self._process) is not None:
            self._process = None
            process.kill()
            with contextlib.suppress(BrokenPipeError):
                process.__exit__(None, None, None)
            self.status = process.wait()

    def output(self) -> str:
        """The end of what the latest process printed."""
        self._output.seek(max(self._output.seek(0, 2) - _MOST_OUTPUT, 0))
        return self._output.read().decode(errors="replace")

    def ask(
        self, request: str, arguments: Message, listen: Callable[[Message], None], seconds: float | None = None
    ) -> Any:
        """Send a request and return its answer. `listen` gets the messages that come before the answer."""
        process = self._process = self._process or self._start()
        if self._interrupted:
            self.cancel()
        overdue = threading.Event()

        def expire() -> None:
            overdue.set()
            process.kill()

        timer = threading.Timer(min(seconds or 0, threading.TIMEOUT_MAX), expire)
        if seconds is not None:
            timer.start()
        try:
            return self._exchange(process, {"request": request, **arguments}, listen)
        except BaseException as error:
            self.stop()
            if isinstance(error, WorkerDied) and self._interrupted:
                raise KeyboardInterrupt from None
            if isinstance(error, WorkerDied) and overdue.is_set():
                raise OutOfTime from None
            raise
        finally:
            timer.cancel()
            if overdue.is_set():
                self.stop()

    def _start(self) -> "subprocess.Popen[str]":
        self._output.truncate(0)
        # An op runs on as many threads as it was recorded with. If they spin, they take cores that are not free.
        env = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ}
        return subprocess.Popen(
            self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._output, text=True, env=env
        )

    def _exchange(self, process: "subprocess.Popen[str]", request: Message, listen: Callable[[Message], None]) -> Any:
        assert process.stdin is not None and process.stdout is not None
        with contextlib.suppress(BrokenPipeError):  # a dead worker may still have messages to read
            print(json.dumps(request), file=process.stdin, flush=True)
        while (line := process.stdout.readline()).endswith("\n"):
            message = json.loads(line)
            if "refused" in message:
                raise (TraceError if message["kind"] == TraceError.__name__ else UsageError)(message["refused"])
            if "answer" in message:
                return message["answer"]
            listen(message)
        status = process.wait()
        last_line = "".join(f": {line}" for line in self.output().strip().splitlines()[-1:] if status >= 0)
        raise WorkerDied(ending(status) + last_line)
