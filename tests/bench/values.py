"""What it costs to look at a tensor late in a long run: python -m tests.bench.values [STEPS]

Times are the CPU seconds of this process and the worker together, with the worker's start.
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import dispatchdbg
from dispatchdbg.analysis import footprint
from dispatchdbg.analysis.selection import matching
from dispatchdbg.record.core.census import CensusTaker


def train(steps):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)
    for _ in range(steps):
        loss = nn.functional.cross_entropy(model(torch.randn(8, 16)), torch.randint(4, (8,)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def cpu_seconds(worker):
    """Of this process, and of the worker if it runs."""
    if worker is None or not worker.alive:
        return time.process_time()
    fields = Path("/proc", str(worker._process.pid), "stat").read_text().rpartition(")")[2].split()
    return time.process_time() + (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure(path):
    trace = dispatchdbg.load(path)
    segment = max(trace.info.segments, key=lambda one: one["last"] - one["first"])
    print(f"{len(trace):,} events in {len(trace.info.segments)} segments")
    # The last product of the longest segment depends on all of that segment.
    target = next(matching(trace, op="aten.addmm.default", before=segment["last"], backward=True))
    questions = {"the first answer": target.index}
    for name, op, later in (("op before", "relu", False), ("op after", "_log_softmax", True), ("next mm", "mm", True)):
        span = {"after": target.index} if later else {"before": target.index, "backward": True}
        questions[f"the {name}"] = next(matching(trace, op=f"aten.{op}.default", **span)).index
    for name, index in questions.items():
        start, replayed = cpu_seconds(trace._client._worker), trace._client.replayed
        trace.inputs(index), trace.outputs(index)
        seconds = cpu_seconds(trace._client._worker) - start
        print(f"{name:<18} {seconds:7.2f} s  {trace._client.replayed - replayed:,} ops replayed")
    start = sum(os.times()[:4])
    dispatchdbg.bisect(path, steps=range(trace.event(segment["first"]).step, target.step + 1))
    print(f"{'bisect':<18} {sum(os.times()[:4]) - start:7.2f} s  of that segment's steps")
    start = time.process_time()
    footprint.peaks(dispatchdbg.load(path))
    print(f"{'show --memory':<18} {time.process_time() - start:7.2f} s")


def census_share(path, recorder, steps=60):
    """The part of a recorded job's CPU time that goes into censuses."""
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32), 6, enable_nested_tensor=False)
    optimizer, spent, sample = torch.optim.Adam(model.parameters()), [], CensusTaker.sample

    def timed(self):
        start = time.process_time()
        sample(self)
        spent.append(time.process_time() - start)

    with mock.patch.object(CensusTaker, "sample", timed), dispatchdbg.trace(path, recorder=recorder):
        start = time.process_time()
        for _ in range(steps):
            model(torch.randn(4, 2, 16)).sum().backward()
            optimizer.step()
        print(f"censuses, {recorder}: {len(spent)} take {sum(spent) / (time.process_time() - start):.2%} of the job")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        with dispatchdbg.trace(Path(folder, "trace.arrow")):
            train(int(sys.argv[1]) if sys.argv[1:] else 10_000)
        measure(Path(folder, "trace.arrow"))
        for recorder in ("native", "python"):
            census_share(Path(folder, "census.arrow"), recorder)
