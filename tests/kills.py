"""Kills recordings at random moments: python -m tests.kills COUNT. Each is a fork, so that torch is imported once."""

import contextlib
import mmap
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch

import dispatchdbg
import dispatchdbg.record.attachment
from dispatchdbg.record.core import budget
from dispatchdbg.record.native import availability

SHARED = memoryview(mmap.mmap(-1, 16)).cast("q")  # ops begun, and the watcher's process id


def count_products():
    """In the op's kernel, which is reached only once the op has begun."""
    kernel, library = torch.library.get_kernel("aten::mm", "CPU"), torch.library.Library("aten", "IMPL")

    def counting(keys, *args):
        SHARED[0] += 1
        return kernel.call_boxed(keys, *args)

    library.impl("mm", counting, "CPU", with_keyset=True)
    return library


def victim(path):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    budget.SEGMENT_BYTES = 1 << 19  # so that some die between segments
    x, weight = torch.ones(64, 64), torch.eye(64)
    _library = count_products()
    with dispatchdbg.trace(path) as recording:
        SHARED[1] = recording._session._watcher._process.pid
        for _ in range(600 if os.environ.get("DISPATCHDBG_RECORDER") == "python" else 4000):
            x = x @ weight
    SHARED[1] = 0
    time.sleep(60)


def attempt(path, chance, longest):
    SHARED[0] = SHARED[1] = 0
    if not (child := os.fork()):
        victim(path)
    while not (SHARED[0] or SHARED[1]):
        time.sleep(0.001)
    time.sleep(chance.uniform(0, longest))  # some die while the trace is being written
    os.kill(child, signal.SIGKILL)
    if chance.random() < 0.5 and SHARED[1]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(SHARED[1], signal.SIGKILL)
    os.waitpid(child, 0)
    trace = dispatchdbg.load(path)
    ops = trace.table["op"].to_pylist().count("aten.mm.default")
    assert SHARED[0] <= ops <= SHARED[0] + 1, (ops, SHARED[0])
    return trace.info.state


def main(count):
    chance = random.Random(0)
    availability.why_not()  # so that each child has it loaded
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        states = [attempt(Path(folder, f"{number}.arrow"), chance, 0.4) for number in range(count)]
    print(f"{len(states)} of {count} hold every op that had begun; {states.count('died')} were killed in mid-run")


if __name__ == "__main__":
    main(int(sys.argv[1]))
