"""What a history costs to read, and names to record: python -m tests.bench.history [EVENTS]"""

import statistics
import sys
import tempfile
import time
import timeit
from pathlib import Path

import torch
from torch import nn

import dispatchdbg
from dispatchdbg.record.hooks.names import NameHooks
from tests.bench.files import measure
from tests.bench.non_finite import Block

HOOKS = ("model_called", "step_began", "step_ended", "time_passed")


def train(path, events, make_optimizer, spent):
    """The median seconds of a step, and of the names in one."""
    model, x = nn.Sequential(*(Block(-1e9) for _ in range(8))), torch.randn(2, 4, 8)
    optimizer, steps = make_optimizer(model.parameters()), []
    with dispatchdbg.trace(path) as recording:
        while recording._attachment._recorder.next_index < events:
            start, spent[0] = time.perf_counter(), 0
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            steps.append((time.perf_counter() - start, spent[0]))
    return len(steps), *map(statistics.median, zip(*steps, strict=True))


def timed_hooks(spent):
    """`backward_called` is timed less the backward pass that it runs."""

    def timed(function, sign=1):
        def run(*args, **kwargs):
            start = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                spent[0] += sign * (time.perf_counter() - start)

        return run

    for name in HOOKS:
        setattr(NameHooks, name, timed(getattr(NameHooks, name)))
    around = timed(NameHooks.backward_called)
    NameHooks.backward_called = lambda self, original, *args, **kwargs: around(
        self, timed(original, -1), *args, **kwargs
    )


def main(events=1_020_000):
    timed_hooks(spent := [0.0])
    optimizers = {"SGD, foreach": lambda given: torch.optim.SGD(given, 1e-3, foreach=True), "Adam": torch.optim.Adam}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.arrow")
        for label, make in optimizers.items():
            steps, step, names = train(path, events, make, spent)
            ops = dispatchdbg.load(path).columns("kind")["kind"].to_pylist().count("op")
            print(f"{label}: {ops:,} ops in {steps} steps of {1e3 * step:.1f} ms")
            print(f"  names: {1e6 * names:.0f} us a step, {names / step:.1%}")
            times = timeit.repeat(lambda: dispatchdbg.load(path).history(), timer=time.process_time, number=1, repeat=3)
            print(f"  load(path).history(): {', '.join(f'{one:.1f}' for one in times)} s of CPU")
            measure("  show --history", "show", path, "--history")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
