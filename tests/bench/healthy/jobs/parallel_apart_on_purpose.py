# ranks: 2
"""Replicas that differ for a while: post-local SGD, ZeRO, uneven inputs, and sharpness-aware minimization."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

device = os.environ["DEV"]
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)


def network():
    return DistributedDataParallel(nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 1)).to(device))


def train(name, model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(torch.randn(8, 8).to(device)).square().mean()
        loss.backward()
        optimizer.step()
    if rank == 0:
        print(name, f"{loss.item():.3g}")


local = network()
alone, _ = dist.new_subgroups(1)
local.register_comm_hook(PostLocalSGDState(None, alone, start_localSGD_iter=2), post_localSGD_hook)
averager = PeriodicModelAverager(period=3, warmup_steps=2)
train("post-local", local, PostLocalSGDOptimizer(torch.optim.SGD(local.parameters(), lr=0.05), averager), 8)

sharded = network()
zero = ZeroRedundancyOptimizer(sharded.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True)
train("ZeRO", sharded, zero, 3)

uneven = network()
with Join([uneven]):
    train("join", uneven, torch.optim.Adam(uneven.parameters()), 2 + 2 * rank)

sharp = network()
optimizer = torch.optim.SGD(sharp.parameters(), lr=0.05, momentum=0.9)
for _ in range(3):
    batch = torch.randn(8, 8).to(device)
    with sharp.no_sync():
        sharp(batch).square().mean().backward()
    with torch.no_grad():
        ascents = [0.05 * parameter.grad for parameter in sharp.parameters()]
        for parameter, ascent in zip(sharp.parameters(), ascents, strict=True):
            parameter.add_(ascent)
    optimizer.zero_grad()
    sharp(batch).square().mean().backward()
    with torch.no_grad():
        for parameter, ascent in zip(sharp.parameters(), ascents, strict=True):
            parameter.sub_(ascent)
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
