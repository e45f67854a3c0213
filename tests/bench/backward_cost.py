"""What the checks of backward passes add to `bisect`: python -m tests.bench.backward_cost [TRACE ...]

With no trace, it records a small transformer in three forms. The times are CPU seconds, with the workers.
"""

import contextlib
import io
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import dispatchdbg
from dispatchdbg.replay.backward import client
from tests.functions import Gelu, LayerNorm

STEPS, LAYERS, WIDTH = 10, 4, 128


class Block(nn.Module):
    def __init__(self, is_custom):
        super().__init__()
        self.is_custom, self.norm, self.attention = is_custom, nn.LayerNorm(WIDTH), nn.MultiheadAttention(WIDTH, 4, 0.1)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.attention(x, x, x, need_weights=False)[0]
        if self.is_custom:
            return x + self.down(Gelu.apply(self.up(LayerNorm.apply(x, self.norm.weight, self.norm.bias, None)), None))
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def train(form):
    torch.manual_seed(0)
    blocks = nn.ModuleList(Block(form == "custom functions") for _ in range(LAYERS))
    optimizer = torch.optim.AdamW(blocks.parameters())
    for _ in range(STEPS):
        x = torch.randn(64, WIDTH)
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=False) if form == "checkpointed" else block(x)
        x.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def cpu_seconds():
    """Of this process, of its children that have ended, and of those that still run."""
    ticks = 0
    for child in Path(f"/proc/self/task/{os.getpid()}/children").read_text().split():
        ticks += sum(map(int, Path(f"/proc/{child}/stat").read_text().rpartition(")")[2].split()[11:15]))
    return time.process_time() + sum(os.times()[2:4]) + ticks / os.sysconf("SC_CLK_TCK")


def measure(name, path):
    spent, add_to = [], client.add_to

    def timed(*arguments):
        start = cpu_seconds()
        add_to(*arguments)
        spent.append(cpu_seconds() - start)

    start = cpu_seconds()
    with mock.patch.object(client, "add_to", timed):
        report = dispatchdbg.bisect(path)
    rest = cpu_seconds() - start - sum(spent)
    print(
        f"{name}: {report.verdict}; {sum(spent):.2f} s on top of {rest:.1f} s, or {sum(spent) / rest:.1%}", flush=True
    )


def main():
    for path in sys.argv[1:]:
        measure(path, path)
    for form in () if sys.argv[1:] else ("plain", "checkpointed", "custom functions"):
        with tempfile.TemporaryDirectory() as folder:
            with contextlib.redirect_stderr(io.StringIO()), dispatchdbg.trace(path := Path(folder, "trace.arrow")):
                train(form)
            measure(form, path)


if __name__ == "__main__":
    main()
