"""The recorder's cost against that of another checkout: python -m tests.bench.against OTHER [--device cuda]

Each checkout records a small transformer, whose time is nearly all the host's, in a process of its own. They take turns
every two steps, since a shared host's speed changes within seconds. OTHER is a folder that holds a `dispatchdbg`
package, as `git worktree add` makes one.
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
WARM_UP = 5  # rounds


def serve(device, mode):
    """For each line on stdin, the time of the quicker of two recorded steps."""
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

    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stderr(io.StringIO()),
        dispatchdbg.trace(Path(folder, "trace.arrow"), light=mode == "light"),
    ):
        for _ in sys.stdin:
            print(min(step(), step()), flush=True)


def ratios(roots, device, mode, rounds):
    """Of the first checkout's step to the second's, in each round."""
    code = f"import runpy; runpy.run_path({__file__!r})['serve']({device!r}, {mode!r})"
    pipes, times = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}, defaultdict(list)
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-P", "-c", code], env=os.environ | {"PYTHONPATH": str(root)}, **pipes
                )
            )
            for root in roots
        ]
        for number in range(rounds):
            for server in servers[:: 1 if number % 2 else -1]:
                print(file=server.stdin, flush=True)
                times[server].append(float(server.stdout.readline()))
    return [ours / theirs for ours, theirs in zip(*(times[one][WARM_UP:] for one in servers), strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rounds", type=int, default=70)
    parser.add_argument("--recorder", choices=("python", "native"), default="python")
    options = parser.parse_args()
    os.environ["DISPATCHDBG_RECORDER"] = options.recorder  # a checkout that has only the mode ignores it
    for mode in MODES:
        found = ratios([Path(__file__).parents[2], options.other.resolve()], options.device, mode, options.rounds)
        low, median, high = statistics.quantiles(found)
        print(f"{mode}: {median:.3f} times the other's step (quartiles {low:.2f} and {high:.2f})", flush=True)


if __name__ == "__main__":
    main()
