"""Running one op under NVIDIA's compute-sanitizer, which knows the kernel and the address."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dispatchdbg.replay.ipc.messages import Message

SECONDS = 120
_OPTIONS = ("--tool", "memcheck", "--print-limit", "1", "--report-api-errors", "no", "--show-backtrace", "no")
_REPORT = re.compile(
    r"Invalid __global__ (?P<access>\w+) of size (?P<size>\d+).*\n"
    r"=+\s+at (?:0x[0-9a-f]+ in )?(?P<kernel>.+?)(?:\+0x[0-9a-f]+.*)?\n"
    r"(?:=+.*\n)*?=+\s+(?:Address|Access (?:to|at)) (?P<address>0x[0-9a-f]+)"
)


class InvalidAccess(NamedTuple):
    access: str  # read, write or atomic
    size: int
    kernel: str
    address: int


def find() -> str | None:
    homes = filter(None, (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"))
    folders = [os.environ.get("PATH", ""), *(str(Path(home, "bin")) for home in homes)]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))


def parse(log: str) -> InvalidAccess | None:
    found = _REPORT.search(log)
    return (
        InvalidAccess(found["access"], int(found["size"]), found["kernel"], int(found["address"], 16))
        if found
        else None
    )


def run(program: str, worker: Sequence[str], requests: Sequence[Message], folder: Path) -> tuple[str, Any]:
    """The log, and the worker's answer to the last request if it gave one. Raises OSError or TimeoutExpired."""
    log = folder / "sanitizer.log"
    # In a session of its own, since it starts the worker as a grandchild and both may have to be stopped.
    with subprocess.Popen(
        [program, *_OPTIONS, "--log-file", str(log), *worker],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate("".join(f"{json.dumps(request)}\n" for request in requests), SECONDS)
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    answers = [json.loads(line)["answer"] for line in output.splitlines() if line.startswith('{"answer"')]
    return log.read_text(errors="replace"), answers[-1] if len(answers) == len(requests) else None
