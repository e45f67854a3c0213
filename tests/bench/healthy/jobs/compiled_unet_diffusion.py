"""Train a small compiled U-Net to predict noise, which is drawn inside the compiled function."""

import os

import torch
from torch import nn
from torch.nn import functional as F

device = os.environ["DEV"]
torch.manual_seed(0)


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.SiLU())


parts = nn.ModuleList([block(3, 16), block(16, 32), block(48, 16), nn.Conv2d(16, 3, 1), nn.Linear(16, 32)]).to(device)
signal = torch.linspace(0.9999, 0.98, 100).cumprod(0).to(device)
optimizer = torch.optim.AdamW(parts.parameters(), 1e-3)


@torch.compile
def loss_of(images):
    times, noise = torch.randint(100, (len(images),), device=device), torch.randn_like(images)
    kept = signal[times][:, None, None, None]
    angles = times[:, None] * torch.exp(-torch.arange(8, device=device))
    skip = parts[0](kept.sqrt() * images + (1 - kept).sqrt() * noise)
    low = parts[1](F.avg_pool2d(skip, 2)) + parts[4](torch.cat([angles.sin(), angles.cos()], 1))[..., None, None]
    high = parts[2](torch.cat([F.interpolate(low, scale_factor=2, mode="bilinear"), skip], 1))
    return F.mse_loss(parts[3](high), noise)


for step in range(3):
    loss = loss_of(torch.rand(4, 3, 16, 16).to(device))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.2g}")
