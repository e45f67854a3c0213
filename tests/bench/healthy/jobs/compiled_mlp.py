"""Train a compiled MLP with an eager optimizer."""

import os

import torch
from torch import nn
from torch.nn import functional as F

device = os.environ["DEV"]
torch.manual_seed(0)

model = torch.compile(nn.Sequential(nn.Linear(32, 128), nn.LayerNorm(128), nn.GELU(), nn.Linear(128, 10)).to(device))
optimizer = torch.optim.AdamW(model.parameters())

for step in range(3):
    features, labels = torch.randn(16, 32).to(device), torch.randint(10, (16,)).to(device)
    loss = F.cross_entropy(model(features), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.3g}")
