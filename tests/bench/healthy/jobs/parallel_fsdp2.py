# ranks: 4
# devices: cpu
"""FSDP2 over all ranks, and hybrid sharding in mixed precision, on a small transformer."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional as F

dist.init_process_group("gloo")
rank = dist.get_rank()
hybrid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))

for mesh, dtype in ((init_device_mesh("cpu", (4,)), None), (hybrid, torch.bfloat16)):
    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = nn.Sequential(nn.Embedding(30, 16), block, nn.Linear(16, 30))
    for part in (block, model):
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32))
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(rank)
    for batch in range(4):
        tokens = torch.randint(30, (2, 6))
        model.set_requires_gradient_sync(batch % 2 == 1)
        loss = F.cross_entropy(model(tokens).float().flatten(0, 1), tokens.flatten())
        loss.backward()
        if batch % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    if rank == 0:
        print(f"{loss.item():.3g}")
dist.destroy_process_group()
