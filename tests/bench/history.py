"""What a history costs to read, and names to record: python -m tests.bench.history [EVENTS]"""

import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import dispatchdbg
from dispatchdbg.record.hooks.names import NameHooks
from tests.bench.files import measure
from tests.bench.non_finite import Block

HOOKS = ("model_called", "step_began", "step_ended", "time_passed")


def train(path, events, make_optimizer):
    """The CPU time of this thread."""
    model, x = nn.Sequential(*(Block(-1e9) for _ in range(8))), torch.randn(2, 4, 8)
    optimizer = make_optimizer(model.parameters())
    with dispatchdbg.trace(path) as recording:
        start, steps = time.thread_time(), 0
        while recording._attachment._recorder.next_index < events:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            steps += 1
        return (time.thread_time() - start) / steps, steps


def timed_hooks(spent):
    """`backward_called` is timed less the backward pass that it runs."""

    def timed(function, sign=1):
        def run(*args, **kwargs):
            start = time.thread_time()
            try:
                return function(*args, **kwargs)
            finally:
                spent[0] += sign * (time.thread_time() - start)

        return run

    for name in HOOKS:
        setattr(NameHooks, name, timed(getattr(NameHooks, name)))
    around = timed(NameHooks.backward_called)
    NameHooks.backward_called = lambda self, original, *args, **kwargs: around(
        self, timed(original, -1), *args, **kwargs
    )


def main(events=1_050_000):
    timed_hooks(spent := [0.0])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.arrow")
        for label, make in {
            "SGD, foreach": lambda given: torch.optim.SGD(given, 1e-3, foreach=True),
            "Adam": torch.optim.Adam,
        }.items():
            spent[0] = 0
            step, steps = train(path, events, make)
            trace = dispatchdbg.load(path)
            ops = trace.columns("kind")["kind"].to_pylist().count("op")
            print(f"{label}: {ops:,} ops in {steps} steps of {1e3 * step:.1f} ms")
            print(f"  names: {1e6 * spent[0] / steps:.0f} us a step, {spent[0] / steps / step:.1%}")
            start = time.process_time()
            rows = len(dispatchdbg.load(path).history())
            print(f"  load and history: {rows:,} rows, {time.process_time() - start:.2f} s of CPU")
            measure("  show --history, with its notes and Python's start", "show", path, "--history")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
