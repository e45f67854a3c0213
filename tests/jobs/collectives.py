"""Collectives of every form, and ways to wait for them. The faulty line of each function ends in its name."""

import os
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

device = os.environ.get("DEV", "cpu")


def draw(*shape, dtype=torch.float32):
    return (torch.randn(*shape, device=device) * 5).to(dtype)


def every_form(rank, _):
    size = dist.get_world_size()
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64):
        dist.all_reduce(x := draw(3000, dtype=dtype))
        x.sum()
    dist.all_reduce(x := draw(1), dist.ReduceOp.MAX)
    dist.broadcast(x, 1)
    dist.reduce(y := draw(5), 1)
    dist.all_gather(parts := [draw(2, 3) for _ in range(size)], draw(2, 3))
    dist.all_gather_into_tensor(whole := draw(2 * size, 3), draw(2, 3))
    dist.reduce_scatter_tensor(part := draw(2, 3), whole)
    dist.gather(part, parts if rank == 0 else None)
    dist.scatter(part, parts if rank == 0 else None)
    rows = [rank + peer for peer in range(size)]
    dist.all_to_all_single(z := draw(sum(rows), 2), draw(sum(rows), 2), rows, rows)
    with dist._coalescing_manager():
        dist.all_reduce(x)
        dist.all_reduce(z[:1])
    ring = [dist.P2POp(dist.isend, x, (rank + 1) % size), dist.P2POp(dist.irecv, w := draw(1), (rank - 1) % size)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    world = dist.group.WORLD
    results = [
        functional.all_reduce(draw(4, 3).t(), "sum", world),
        functional.all_gather_tensor(draw(2), 0, world),
        functional.reduce_scatter_tensor(draw(2 * size), "sum", 0, world),
        *functional.all_reduce_coalesced([draw(2), draw(3)], "sum", world),
    ]
    dist.barrier()
    for result in (x, y, z, w, part, *parts, *results):
        result.sum()


def transposed(rank, faulty):
    gradient = draw(4, 4).t() if rank else draw(4, 4)
    dist.all_reduce(total := gradient if faulty else gradient.contiguous())  # transposed
    total.sum()


def other_dtype(rank, faulty):
    sent = draw(4, dtype=torch.bfloat16)
    if rank == 0:
        dist.send(sent, 1)
    elif rank == 1:
        dist.recv(x := draw(4, dtype=torch.float16 if faulty else torch.bfloat16), 0)  # other_dtype
        x.clone()


def never_waited(_, faulty):
    work = dist.all_reduce(x := draw(4), async_op=True)
    time.sleep(0.1)  # it does no harm
    if not faulty:
        work.wait()
    x.sum()  # never_waited
    dist.barrier()


def bucket_reused(_, faulty):
    flat = draw(8)
    work = dist.all_reduce(flat[:4], async_op=True)
    flat[3 if faulty else 4 :].zero_()  # bucket_reused
    work.wait()


def sent_buffer_refilled(rank, faulty):
    x = draw(4)
    if rank == 0:
        work = dist.isend(x, 1)
        x.sum()
        if not faulty:
            work.wait()
        x.fill_(1)  # sent_buffer_refilled
        if faulty:
            work.wait()
    elif rank == 1:
        dist.recv(x, 0)


def future_waited_late(_, faulty):
    future = dist.all_reduce(x := draw(4), async_op=True).get_future()
    if not faulty:
        torch.futures.wait_all([future])
    x.sum()  # future_waited_late
    future.wait()


def only_the_last(_, faulty):
    """NCCL runs a group's calls in order, and gloo does not."""
    tensors = [draw(4), draw(4)]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    for work in works[faulty:]:
        work.wait()
    tensors[0].sum()  # only_the_last
    dist.barrier()


def polled(_, faulty):
    work = dist.all_gather(parts := [draw(2) for _ in range(dist.get_world_size())], draw(2), async_op=True)
    while not faulty and not work.is_completed():
        time.sleep(0.01)
    parts[0].tolist()  # polled
    work.wait()


def raw_functional(_, faulty):
    x = torch.ops._c10d_functional.all_reduce(draw(4), "sum", dist.group.WORLD.group_name)
    if not faulty:
        torch.ops._c10d_functional.wait_tensor(x)
    x.sum()  # raw_functional
    torch.ops._c10d_functional.wait_tensor(x)


def comm_hook(_, faulty):
    def divide_afterwards(_, bucket):
        future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
        bucket.buffer().div_(2)  # comm_hook
        return future.then(lambda done: done.value()[0])

    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4).to(device))
    model.register_comm_hook(None, divide_afterwards if faulty else default_hooks.fp16_compress_hook)
    for _ in range(2):
        model(draw(2, 4)).sum().backward()
        model.module.weight.grad.sum()
