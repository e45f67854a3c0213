"""Train with each of timm's memory-efficient activations, in float32 and under autocast."""

import os

import torch
import torch.nn.functional as F
from timm.layers import activations_me
from torch import nn

device = os.environ["DEV"]
torch.manual_seed(0)

names = ("SwishMe", "MishMe", "HardSigmoidMe", "HardSwishMe", "HardMishMe")
stages = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), getattr(activations_me, name)()) for name in names]
model = nn.Sequential(*(layer for stage in stages for layer in stage), nn.AdaptiveAvgPool2d(1), nn.Flatten())
model = model.to(device, memory_format=torch.channels_last)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for is_mixed in (False, True):
    images, labels = torch.randn(8, 8, 12, 12).to(device), torch.randint(8, (8,)).to(device)
    with torch.autocast(device, torch.bfloat16, enabled=is_mixed):
        loss = F.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {loss.item():.2g}")
