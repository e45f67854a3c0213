"""Several kinds of parallelism, healthy and not, each recorded on its own. Ranks are expensive to start."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dispatchdbg
from dispatchdbg.record import attachment  # noqa: F401

device = os.environ.get("DEV", "cpu")
folder, last = Path(sys.argv[1]), int(sys.argv[2]) - 1


class Gate(nn.Module):
    shift = 1.0

    def forward(self, x):
        return (x.abs() + self.shift).log()  # gate


def network():
    return nn.Sequential(nn.Linear(8, 16), Gate(), nn.Linear(16, 8)).to(device)


def train(model, gate, faulty, scaler=None):
    optimizer, losses = torch.optim.Adam(model.parameters()), []
    for step in range(3):
        gate.shift = -1.0 if faulty and rank == last and step == 1 else 1.0
        with torch.autocast(device, torch.float16, enabled=scaler is not None):
            loss = model(torch.randn(4, 8, device=device)).square().mean()
        optimizer.zero_grad()
        if scaler:
            scaler.scale(loss * (1e3 if rank == last and step == 0 else 1e-3)).backward()
            scaler.step(optimizer)
            scaler.update()
        else:
            loss.backward()
            optimizer.step()
        losses.append(loss.item())
    return losses


def ddp(faulty):
    model = network()
    return train(nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True), model[1], faulty)


def scaled(_):
    model = network()
    return train(nn.parallel.DistributedDataParallel(model), model[1], False, torch.amp.GradScaler(device))


def fsdp(faulty):
    model, mesh = network(), init_device_mesh(device, (last + 1,))
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    return train(model, model[1], faulty)


def dtensor(faulty):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(network(), init_device_mesh(device, (last + 1,)), plan)
    return train(model, model[1], faulty)


def pipeline(faulty):
    """Only the receiver uses the value."""
    if rank == last:
        dist.send((torch.ones(4, device=device) * (-1 if faulty else 1)).sqrt(), 0)  # sender
        return []
    received = torch.empty(4, device=device)
    dist.recv(received, last)
    return [received.sum().item()]


def asynchronous(_):
    """The result lands long after the call, and rank 0 looks at it too early as well. That race is on purpose."""
    total, parts = torch.ones(4) * (rank + 1), [torch.empty(4) for _ in range(last + 1)]
    if rank == last:
        dist.recv(torch.empty(1), 0)
    work = dist.all_reduce(total, async_op=True)
    if rank == 0:
        total.cos()
        dist.send(torch.ones(1), last)
    work.wait()
    dist.all_gather(parts, total.exp(), async_op=True).wait()
    return torch.stack(parts).sum(0).tolist()


def disagreeing(_):
    dist.all_reduce(torch.ones(4), dist.ReduceOp.MAX if rank == last else dist.ReduceOp.SUM)  # disagreeing
    return []


def main(number):
    global rank
    rank = number
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if torch.cuda.device_count() <= last:  # NCCL takes one rank per GPU and host, so each is a host, on loopback
            os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_NET="Socket")
    dist.init_process_group(os.environ.get("BACKEND", "gloo"), f"file://{folder}/store", world_size=last + 1, rank=rank)
    for name in sys.argv[3:]:
        work, faulty = globals()[name.removesuffix("-nan")], name.endswith("-nan")
        (folder / name).mkdir(exist_ok=True)
        torch.manual_seed(0)
        with dispatchdbg.trace(folder / name / "rank{rank}.arrow"):
            recorded = work(faulty)
        if not faulty:
            torch.manual_seed(0)
            assert recorded == work(faulty), name
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":  # forking saves importing torch for each rank
    torch.multiprocessing.start_processes(main, nprocs=last + 1, start_method="fork" if device == "cpu" else "spawn")
