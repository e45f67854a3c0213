"""The time and memory of `dispatchdbg bisect`, start-up included.

python -m tests.bench.bisect_speed [--device cuda] [--ops N] [--together N] [small] [lookups]

small: a small transformer's training, at about --ops computing ops and at a tenth of that.
lookups: 20 lookups of 32 rows in a table of 256 MB, and then 3 with their backward.
--together runs that many bisects of the smaller job at once.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests import support

SMALL = """
    import os, sys, torch
    from torch import nn

    torch.manual_seed(0)
    device, layer = os.environ["DEV"], nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model = nn.Sequential(nn.Linear(16, 32), layer, nn.Flatten(), nn.Linear(192, 4)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(int(os.environ["STEPS"])):
        batch, labels = torch.randn(8, 6, 16).to(device), torch.randint(4, (8,)).to(device)
        loss = nn.functional.cross_entropy(model(batch), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()
"""
OPS_IN_A_STEP = {"cpu": 243, "cuda": 105}  # about; on a GPU the optimizer and attention are fused
LOOKUPS = """
    import os, numpy, torch

    device, backward = os.environ["DEV"], bool(os.environ["BACKWARD"])
    rows = numpy.random.default_rng(0).random((1 << 20, 64), numpy.float32)
    table = torch.tensor(rows, device=device, requires_grad=backward)
    ways = [torch.embedding, lambda table, rows: table.index_select(0, rows), lambda table, rows: table[rows]]
    ways.append(lambda table, rows: table.gather(0, rows[:, None].expand(-1, 64)))
    for number in range(3 if backward else 20):
        found = ways[number % 4](table, torch.randint(len(table), (32,), device=device))
        if backward:
            torch.autograd.grad(found.square().sum(), table)
"""


def recorded(folder, source, device, **env):
    folder.mkdir()
    trace, done = support.record(folder, support.script(folder, source), device=device, env=env)
    assert done.returncode == 0, done.stderr
    return trace


def bisect(label, trace, together=1):
    """The CPU time and the peak memory include the worker's."""
    command = [sys.executable, "-m", "dispatchdbg", "bisect", "--json", trace]
    began = time.perf_counter()
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, cwd=support.ROOT) for _ in range(together)]
    reports = [json.load(process.stdout) for process in processes]
    usage, *_ = (os.wait4(process.pid, 0)[2] for process in processes)
    wall, cpu, ops = time.perf_counter() - began, usage.ru_utime + usage.ru_stime, reports[0]["coverage"]["checked"]
    print(
        f"{label}: {reports[0]['verdict']}, {ops:,} ops in {wall:.1f} s ({cpu:.1f} s of CPU time); "
        f"{wall / ops * 1e3:.3f} ms an op ({cpu / ops * 1e3:.3f}); {usage.ru_maxrss / 1e3:,.0f} MB",
        flush=True,
    )
    return cpu, usage.ru_maxrss


def small(folder, options):
    steps = (options.ops or (100_000 if options.device == "cpu" else 10_000)) // OPS_IN_A_STEP[options.device[:4]]
    tenth, whole = (recorded(folder / str(n), SMALL, options.device, STEPS=str(n)) for n in (steps // 10, steps))
    less, more = bisect("a tenth of the steps", tenth), bisect("small ops", whole)
    print(f"ten times the steps take {more[0] / less[0]:.1f} times the time and {more[1] / less[1]:.2f} the memory")
    if options.together:
        bisect(f"{options.together} at once, a tenth of the steps", tenth, options.together)


def lookups(folder, options):
    bisect("20 lookups", recorded(folder / "forward", LOOKUPS, options.device, BACKWARD=""))
    bisect("3 lookups with their backward", recorded(folder / "backward", LOOKUPS, options.device, BACKWARD="1"))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["small", "lookups"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--ops", type=int, help="100,000 on the CPU, and 10,000 on a GPU")
    parser.add_argument("--together", type=int)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for part in options.parts:
            {"small": small, "lookups": lookups}[part](Path(folder), options)


if __name__ == "__main__":
    main()
