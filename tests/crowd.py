"""Threads that train at once under the native front end, with segments that end under them.

To run it under ThreadSanitizer, which needs a build of its own: make sanitize
"""

import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import dispatchdbg
from dispatchdbg.record.core import budget


def train(path, *, steps, threads=4):
    shared, failures = torch.randn(8, 8), []

    def work(number):
        try:
            for step in range(steps):
                model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
                batch = nn.functional.dropout(shared[: 2 + step % 5] * torch.tensor(number + step / 7))
                loss = checkpoint(model, batch, use_reentrant=False, preserve_rng_state=False).square().mean()
                loss.backward()
                torch._foreach_add_([one.detach() for one in model.parameters()], loss.item())
                batch.to_sparse().to_dense()  # Python records these
        except BaseException as error:
            failures.append(error)

    small = mock.patch.object(budget, "SEGMENT_BYTES", 1 << 19)
    with small, dispatchdbg.trace(path, recorder="native", max_size="900MB"):
        workers = [threading.Thread(target=work, args=(number,)) for number in range(threads)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    assert not failures


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train(trace := Path(folder, "trace.arrow"), steps=int(sys.argv[1]), threads=6)
        info = dispatchdbg.load(trace).info
        assert info.state == "ended", info.notes
        print(f"{info.rows} events in {len(info.segments)} segments")
