"""Train a compiled ConvNeXt with TF32 matrix products."""

import os

import torch
from timm.models.convnext import ConvNeXt
from torch.nn import functional as F

device = os.environ["DEV"]
torch.manual_seed(0)

torch.set_float32_matmul_precision("high")
model = torch.compile(ConvNeXt(depths=(1, 1, 1, 1), dims=(16, 32, 48, 64), num_classes=10, use_grn=True).to(device))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

for step in range(3):
    loss = F.cross_entropy(model(torch.randn(4, 3, 64, 64).to(device)), torch.randint(10, (4,)).to(device))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.2g}")
