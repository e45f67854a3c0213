"""Train a transformer with dropout through Inductor's CUDA graphs, with a compiled optimizer."""

import os

import torch
from torch import nn

device = os.environ["DEV"]
torch.manual_seed(0)

layer = nn.TransformerEncoderLayer(64, 2, 128, dropout=0.1, batch_first=True, norm_first=True)
model = nn.Sequential(layer, nn.Linear(64, 8)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), torch.tensor(1e-3))
loss_of = torch.compile(lambda x, y: nn.functional.mse_loss(model(x), y), mode="reduce-overhead")
update = torch.compile(optimizer.step)

for step in range(5):
    with torch.autocast(device, dtype=torch.bfloat16):
        loss = loss_of(torch.randn(4, 16, 64).to(device), torch.randn(4, 16, 8).to(device))
    loss.backward()
    update()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.2g}")
