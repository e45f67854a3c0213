"""What the checks across ranks cost: python -m tests.bench.ranks [RANKS ...]

The checks of collectives and replicas are timed on all traces. `bisect` is timed on two of them, in this process, and
scaled up. That leaves out the start of its workers, so the checks' share of a real one is smaller.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dispatchdbg
from dispatchdbg.analysis import evidence, ranks
from dispatchdbg.analysis.races import in_flight
from dispatchdbg.model.findings import Conclusions
from tests import jobs
from tests.replaying import replay_here

STEPS = 4
NAMES = ["ddp", "ddp-faulty", "fsdp"]


def network():
    if os.getsid(0) != os.getpid():  # Linux shares the cores out by session, and each rank's watcher has its own
        os.setsid()
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(2)))
    torch.manual_seed(dist.get_rank())
    return model


def train(model, forward):
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    for _ in range(STEPS):
        loss = forward(torch.randn(4, 16, 64)).square().mean()
        loss.backward()
        logging = dist.all_reduce(loss.detach(), async_op=True)
        optimizer.step()
        optimizer.zero_grad()
        logging.wait()


def ddp(_, faulty):
    model = nn.parallel.DistributedDataParallel(network())
    train(model, model.module if faulty else model)


def fsdp(*_):
    model, mesh = network(), init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    train(model, model)


def cpu_seconds(work):
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


def measure(folder):
    paths = sorted(folder.glob("rank*[0-9].arrow"))

    def combine(compare_values):
        members = [ranks.Member(dispatchdbg.load(path), Conclusions()) for path in paths]
        for member in members if compare_values else ():
            in_flight.examine(member.trace, member.found)
        return ranks.combine(members, compare_values=compare_values)

    alone, _ = cpu_seconds(lambda: [(evidence.examine(dispatchdbg.load(one)), replay_here(one)) for one in paths[:2]])
    before, _ = cpu_seconds(lambda: combine(False))
    after, found = cpu_seconds(lambda: combine(True))
    checks, rest = after - before, before + alone * len(paths) / 2
    print(
        f"{len(paths):3} ranks  {folder.name:<10}  {checks:5.2f} s, {1000 * checks / len(paths):3.0f} ms a rank; "
        f"the rest of bisect {rest:5.1f} s; they add {checks / rest:.1%}; findings: {len(found.findings)}",
        flush=True,
    )


if __name__ == "__main__":
    for size in sys.argv[1:] or (4, 16, 64):
        with tempfile.TemporaryDirectory() as scratch:
            jobs.record_each("tests.bench.ranks", Path(scratch), size, NAMES, DEV="cpu")
            replay_here(Path(scratch, NAMES[0], "rank0.arrow"))  # the first replay imports much
            for name in NAMES:
                measure(Path(scratch, name))
