"""Train a compiled ResNet in channels-last layout, with float16 autocast and loss scaling, and then evaluate it."""

import os

import timm
import torch
from torch.nn import functional as F

device = os.environ["DEV"]
torch.manual_seed(0)

network = timm.create_model("resnet10t", num_classes=10).to(device, memory_format=torch.channels_last)
model, optimizer = torch.compile(network), torch.optim.SGD(network.parameters(), 0.01, momentum=0.9)
scaler = torch.amp.GradScaler(device)

for step in range(3):
    images = torch.randn(8, 3, 64, 64).to(device, memory_format=torch.channels_last)
    with torch.autocast(device, dtype=torch.float16):
        loss = F.cross_entropy(model(images), torch.randint(10, (8,)).to(device), label_smoothing=0.1)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    print(f"step {step} loss {loss.item():.1g}")

network.eval()
with torch.no_grad():
    print("classes", model(images).shape[1])
