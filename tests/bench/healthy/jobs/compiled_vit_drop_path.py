"""Train a compiled vision transformer with stochastic depth and dropout, under bfloat16 autocast."""

import os

import torch
from timm.models.vision_transformer import VisionTransformer
from torch.nn import functional as F

device = os.environ["DEV"]
torch.manual_seed(0)

rates = {"drop_path_rate": 0.2, "attn_drop_rate": 0.1, "proj_drop_rate": 0.1}
model = VisionTransformer(img_size=32, patch_size=4, embed_dim=64, depth=2, num_heads=2, num_classes=10, **rates)
model.to(device).compile()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

for step in range(3):
    with torch.autocast(device, dtype=torch.bfloat16):
        loss = F.cross_entropy(model(torch.randn(8, 3, 32, 32).to(device)), torch.randint(10, (8,)).to(device))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.2g}")
