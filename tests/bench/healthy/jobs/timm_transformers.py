"""Train a ViT and a Swin from timm with Mixup, under bfloat16 autocast."""

import os

import numpy as np
import timm
import torch
from timm.data import Mixup
from timm.loss import SoftTargetCrossEntropy
from timm.optim import create_optimizer_v2

device = os.environ["DEV"]
torch.manual_seed(0)
np.random.seed(0)

MODELS = {
    "vit_tiny_patch16_224": {"patch_size": 8, "embed_dim": 64, "depth": 2, "num_heads": 4},
    "swin_tiny_patch4_window7_224": {"embed_dim": 32, "depths": (2, 1), "num_heads": (2, 4), "window_size": 4},
}
mixup, criterion = Mixup(cutmix_alpha=1.0, num_classes=10), SoftTargetCrossEntropy()

for name, sizes in MODELS.items():
    model = timm.create_model(name, img_size=32, num_classes=10, drop_path_rate=0.1, **sizes).to(device)
    optimizer = create_optimizer_v2(model, "adamw", lr=1e-3, weight_decay=0.05)
    for step in range(2):
        images, targets = mixup(torch.randn(4, 3, 32, 32).to(device), torch.randint(10, (4,)).to(device))
        with torch.autocast(device, dtype=torch.bfloat16):
            loss = criterion(model(images), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"{name} step {step} loss {loss.item():.3g}")
