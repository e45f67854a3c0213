"""Train a small diffusion U-Net under float16 autocast with an EMA, then take a few DDIM steps."""

import math
import os

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

device = os.environ["DEV"]
torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm = nn.GroupNorm(8, outputs)
        self.film = nn.Linear(64, 2 * outputs)

    def forward(self, x, time):
        scale, shift = self.film(time)[:, :, None, None].chunk(2, dim=1)
        return F.silu(self.norm(self.conv(x)) * (1 + scale) + shift)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.time = nn.Sequential(nn.Linear(64, 64), nn.SiLU())
        self.down, self.middle, self.up = Block(3, 32), Block(32, 64), Block(96, 32)
        self.attention = nn.MultiheadAttention(64, 4, batch_first=True)
        self.head = nn.Conv2d(32, 3, 1)

    def forward(self, x, t):
        angles = t[:, None] * torch.exp(-math.log(10000) * torch.arange(32, device=x.device) / 32)
        time = self.time(torch.cat([angles.sin(), angles.cos()], dim=1))
        skip = self.down(x, time)
        x = self.middle(F.avg_pool2d(skip, 2), time)
        pixels = x.flatten(2).transpose(1, 2)
        x = x + self.attention(pixels, pixels, pixels, need_weights=False)[0].transpose(1, 2).reshape(x.shape)
        x = F.interpolate(x, scale_factor=2, mode="bilinear")
        return self.head(self.up(torch.cat([x, skip], dim=1), time))


model = UNet().to(device)
ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
scaler = torch.amp.GradScaler(device)
alpha_bar = torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000, device=device), dim=0)

for step in range(3):
    images = (torch.rand(8, 3, 16, 16) * 2 - 1).to(device)
    t = torch.randint(1000, (8,), device=device)
    noise = torch.randn_like(images)
    alpha = alpha_bar[t].view(-1, 1, 1, 1)
    with torch.autocast(device, dtype=torch.float16):
        loss = F.mse_loss(model(alpha.sqrt() * images + (1 - alpha).sqrt() * noise, t), noise)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    ema.update_parameters(model)
    print(f"step {step} loss {loss.item():.3g}")

ema.eval()
with torch.no_grad():
    x = torch.randn(2, 3, 16, 16, device=device)
    for now, then in [(999, 666), (666, 333), (333, 0)]:
        noise = ema(x, torch.full((2,), now, device=device))
        clean = (x - (1 - alpha_bar[now]).sqrt() * noise) / alpha_bar[now].sqrt()
        limit = torch.quantile(clean.flatten(1).abs(), 0.995, dim=1).clamp(min=1).view(-1, 1, 1, 1)
        clean = clean.clamp(-limit, limit) / limit  # dynamic thresholding
        x = alpha_bar[then].sqrt() * clean + (1 - alpha_bar[then]).sqrt() * noise
print(f"sample deviation {x.std().item():.3g}")
