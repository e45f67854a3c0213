"""Train a gated MLP compiled with `max-autotune`, under bfloat16 autocast."""

import os

import torch
from torch import nn
from torch.nn import functional as F

device = os.environ["DEV"]
torch.manual_seed(0)

norm, up, down = (module.to(device) for module in (nn.RMSNorm(128), nn.Linear(128, 256), nn.Linear(128, 128)))
optimizer = torch.optim.SGD([*norm.parameters(), *up.parameters(), *down.parameters()], 0.1)


@torch.compile(mode="max-autotune")
def loss_of(x):
    gate, value = up(norm(x)).chunk(2, -1)
    return (x + down(F.silu(gate) * value)).square().mean()


for step in range(4):
    with torch.autocast(device, dtype=torch.bfloat16):
        loss = loss_of(torch.randn(128, 128).to(device))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.2g}")
