# ranks: 2
# devices: cpu
"""Tensor and sequence parallelism with DTensor, and experts whose tokens travel by all_to_all."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.nn.functional import all_to_all_single
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)

model = nn.Sequential(nn.Embedding(20, 8), nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
nn.init.zeros_(model[2].bias)
plan = {
    "0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
    "1": SequenceParallel(),
    "2": ColwiseParallel(input_layouts=Shard(1)),
    "4": RowwiseParallel(),
}
parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    loss = model(torch.randint(20, (2, 4))).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

layers = nn.ModuleDict({"shared": nn.Linear(8, 8), "expert": nn.Linear(8, 8)})  # every rank's expert begins alike
optimizer = torch.optim.SGD(layers.parameters(), lr=0.1)
torch.manual_seed(rank)
for _ in range(3):
    tokens = all_to_all_single(torch.empty(4, 8), layers["shared"](torch.randn(4, 8)))
    mixed = all_to_all_single(torch.empty(4, 8), layers["expert"](tokens)).square().mean()
    mixed.backward()
    for parameter in layers["shared"].parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()
    optimizer.zero_grad()
if rank == 0:
    print(f"{loss.item():.3g} {mixed.item():.3g}")
dist.destroy_process_group()
