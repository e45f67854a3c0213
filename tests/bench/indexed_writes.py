"""What recording costs a replay buffer: python -m tests.bench.indexed_writes [DEVICE]

It makes 30 writes of 32 rows into a buffer of 256 MiB, untraced, with whole digests, and as the recorder does it.
"""

import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

import dispatchdbg
from dispatchdbg.record.core import indexed

WRITES, ROWS, SHAPE, REPEATS = 30, 32, (65_536, 1024), 3


def seconds(recording, device):
    """Of the writes alone, and with the making of the buffer and the end of the recording."""
    wait = torch.get_device_module(device).synchronize
    began = time.perf_counter()
    with recording:
        buffer, rows = torch.zeros(SHAPE, device=device), torch.randn(ROWS, SHAPE[1], device=device)
        places = torch.randperm(SHAPE[0], device=device)[: WRITES * ROWS].split(ROWS)
        wait()
        start = time.perf_counter()
        for place in places:
            buffer[place] = rows
        wait()
        stop = time.perf_counter()
    return stop - start, time.perf_counter() - began


def main(device="cpu"):
    def report(label, recording):
        runs = [seconds(recording(), device) for _ in range(REPEATS)]
        writes, whole = (1e3 * statistics.median(column) for column in zip(*runs, strict=True))
        print(f"{label}: {writes:,.1f} ms for the writes, {whole:,.0f} ms in all", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.arrow")
        report("untraced", contextlib.nullcontext)
        with mock.patch.object(indexed, "LEAST_BYTES_TO_DIGEST_IN_PART", dict.fromkeys(("cpu", "cuda"), 1 << 62)):
            report("whole digests", lambda: dispatchdbg.trace(path))
        report("indexed elements", lambda: dispatchdbg.trace(path))


if __name__ == "__main__":
    main(*sys.argv[1:])
