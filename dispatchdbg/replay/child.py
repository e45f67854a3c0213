"""Running the worker, and keeping what it said before it ended or died."""

import contextlib
import json
import signal
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from dispatchdbg.model.children import python_command
from dispatchdbg.model.errors import TraceError, UsageError
from dispatchdbg.model.findings import Conclusions

Message = dict[str, Any]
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
    """A process that runs a trace's ops on request. It starts when first asked, and again after it has died."""

    def __init__(
        self,
        path: Path,
        device: str | None,
        imports: Sequence[str],
        exhaustive: bool = False,
        guarded: bool = False,
        ignore: Sequence[str] = (),
    ) -> None:
        """A guarded worker takes its device memory from an allocator that can place guard pages."""
        setup = {
            "path": str(path),
            "device": device,
            "imports": list(imports),
            "exhaustive": exhaustive,
            "guarded": guarded,
            "ignore": list(ignore),
            "search_path": sys.path[1:],
        }
        self.command = python_command("dispatchdbg.replay.worker", json.dumps(setup))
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
        """The answer to a request. `listen` gets the messages that precede it."""
        process = self._process = self._process or self._start()
        overdue = threading.Event()

        def expire() -> None:
            overdue.set()
            process.kill()

        timer = threading.Timer(min(seconds or 0, threading.TIMEOUT_MAX), expire)
        if seconds is not None:
            timer.start()
        try:
            return self._converse(process, {"request": request, **arguments}, listen)
        except BaseException as error:
            self.stop()
            if isinstance(error, WorkerDied) and overdue.is_set():
                raise OutOfTime from None
            raise
        finally:
            timer.cancel()
            if overdue.is_set():
                self.stop()

    def _start(self) -> "subprocess.Popen[str]":
        self._output.truncate(0)
        return subprocess.Popen(
            self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._output, text=True
        )

    def _converse(self, process: "subprocess.Popen[str]", request: Message, listen: Callable[[Message], None]) -> Any:
        assert process.stdin is not None and process.stdout is not None
        with contextlib.suppress(BrokenPipeError):  # what it said before it ended is still to be read
            print(json.dumps(request), file=process.stdin, flush=True)
        while (line := process.stdout.readline()).endswith("\n"):
            message = json.loads(line)
            if "refused" in message:
                raise (TraceError if message["kind"] == TraceError.__name__ else UsageError)(message["refused"])
            if "answer" in message:
                return message["answer"]
            listen(message)
        status = process.wait()
        last_words = "".join(f": {line}" for line in self.output().strip().splitlines()[-1:] if status >= 0)
        raise WorkerDied(ending(status) + last_words)


@dataclass
class Replayed:
    """The fields of the worker's messages, each as it was last sent."""

    conclusions: Conclusions = field(default_factory=Conclusions)
    outcomes: dict[str, str | None] = field(default_factory=dict)
    causes: dict[str, int] = field(default_factory=dict)
    divergences: dict[str, float] = field(default_factory=dict)
    standing_in: list[str] = field(default_factory=list)
    differences: dict[str, str | None] = field(default_factory=dict)
    at: int | None = None  # the last op that was begun
    running: bool = False  # whether it had not returned
    finished: bool = False
    interrupted: bool = False
    overdue: int = 0  # the seconds after which an op that had not finished in the run was given up
    device_error: str | None = None
    failure: str | None = None  # why the worker ended early, other than a dead device
    output: str = ""  # what it printed


def replay(worker: Worker, progress: Callable[[int], None], span: dict[str, int]) -> Replayed:
    result = Replayed()

    def take(message: Message) -> None:
        if "conclusions" in message:
            result.conclusions = Conclusions.from_json(message.pop("conclusions"))
        if counts := message.pop("counts", None):
            vars(result.conclusions.coverage).update(counts, unchecked=Counter(counts["unchecked"]))
        vars(result).update(message)
        progress(result.conclusions.coverage.total)

    try:
        worker.ask("replay", span, take)
    except KeyboardInterrupt:
        result.interrupted = True
    except WorkerDied as death:
        result.failure = result.failure or str(death)
    if not result.finished:
        worker.stop()
    result.output = worker.output()
    return result
