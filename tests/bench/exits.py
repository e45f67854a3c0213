"""The time of `stop()`, report included, after jobs of many sizes: python -m tests.bench.exits [NAME ...]

A job feeds the journal at a fixed rate, so the figures hold for any recorder of that speed.
"""

import contextlib
import io
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import dispatchdbg
from tests.journals import Feeder, Step, with_nans


class Job(NamedTuple):
    seconds: float
    rate: int  # events a second
    light: bool = False
    step: tuple[str, ...] = ()  # options of Step
    feeder: tuple[tuple[str, int], ...] = ()
    nan: bool = False


JOBS = {
    "light": Job(8, 100_000, light=True),
    "default": Job(8, 100_000),
    "slow": Job(8, 10_000),
    "2GB": Job(8, 50_000, feeder=(("state_bytes", 2 << 30), ("segment_bytes", 256 << 20))),
    "decoding": Job(8, 50_000, feeder=(("new_plans", 200),)),
    "masks": Job(8, 50_000, step=("masked",)),
    "uploads": Job(8, 50_000, step=("uploads",)),
    "nan": Job(8, 50_000, nan=True),
    "long": Job(60, 50_000),
    "dropping": Job(30, 50_000, feeder=(("state_bytes", 208 << 20), ("most_segments", 4))),
}


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure(name, job, folder):
    step, path = Step(folder, **dict.fromkeys(job.step, True)), folder / "trace.arrow"
    recording = dispatchdbg.trace(path, light=job.light).start()
    feeder, watcher = Feeder(recording._session, step, **dict(job.feeder)), recording._session._watcher._process.pid
    feeder.step()
    began = time.perf_counter()
    while (elapsed := time.perf_counter() - began) < job.seconds:
        time.sleep(max(feeder.events / job.rate - elapsed, 0))
        feeder.step()
    if job.nan:
        feeder.step(with_nans)
    feeder.close()
    spent, began = cpu_seconds(watcher), time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):
        recording.stop()
    at_exit, size = time.perf_counter() - began, sum(file.stat().st_size for file in folder.glob("trace.*"))
    print(
        f"{name:9} {feeder.events:>9,} events in {elapsed:2.0f} s, {size / 1e6:5,.0f} MB: stop() {at_exit:6.3f} s; "
        f"the watcher took {spent:4.1f} s of CPU, {feeder.events / spent:7,.0f} events for each; "
        f"{len(recording.report.findings)} findings",
        flush=True,
    )


def main(*names):
    for name in names or JOBS:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, JOBS[name], Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
