"""The recorder's cost against that of another checkout: python -m tests.bench.against OTHER [--device cuda]

Each checkout has a process of its own, and the two take turns at recording the steps of a small transformer, whose time
is nearly all the host's. OTHER is a folder that holds a `dispatchdbg` package, as `git worktree add` makes one.
"""

import argparse
import contextlib
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

MODES = ("light", "default")


def serve(device):
    """For each mode on stdin, the median time of a recorded step."""
    import torch

    import dispatchdbg

    model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 4).to(device)
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(4, 32, 64, device=device)

    def step():
        began = time.perf_counter()
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - began

    for mode in map(str.strip, sys.stdin):
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
            with dispatchdbg.trace(Path(folder, "trace.arrow"), light=mode == "light"):
                seconds = [step() for _ in range(9)]
            print(statistics.median(seconds[2:]), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--recorder", choices=("python", "native"), default="python")
    options = parser.parse_args()
    os.environ["DISPATCHDBG_RECORDER"] = options.recorder  # a checkout that has only the mode ignores it
    command = [sys.executable, "-P", "-c", f"import runpy; runpy.run_path({__file__!r})['serve']({options.device!r})"]
    pipes, times = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}, defaultdict(list)
    with contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(root)}, **pipes))
            for name, root in (("other", options.other.resolve()), ("this", Path(__file__).parents[2]))
        }
        for number in range(1 + options.rounds):  # the first warms up
            for mode in MODES:
                for name in sorted(servers, reverse=number % 2):
                    print(mode, file=servers[name].stdin, flush=True)
                    times[mode, name].append(float(servers[name].stdout.readline()))
    for mode in MODES:
        ratios = sorted(
            ours / theirs for ours, theirs in zip(*(times[mode, name][1:] for name in ("this", "other")), strict=True)
        )
        print(f"{mode}: {statistics.median(ratios):.3f} times the other's step ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    main()
