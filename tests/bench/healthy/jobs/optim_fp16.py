"""Each dense optimizer of torch.optim, plain, foreach and fused, under float16 autocast with a GradScaler."""

import os

import torch
from torch import nn, optim
from torch.nn import functional as F

device = os.environ["DEV"]
torch.manual_seed(0)

FUSED = [optim.Adam, optim.AdamW, optim.SGD]
OTHERS = [
    optim.Adadelta,
    optim.Adafactor,
    optim.Adamax,
    optim.ASGD,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
]
# Not every supported torch has a fused Adagrad for CUDA.
(FUSED if device == "cpu" or torch.__version__ >= "2.13" else OTHERS).append(optim.Adagrad)
MODES = {"plain": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}

features, labels = torch.randn(32, 32).to(device), torch.randint(10, (32,)).to(device)

for kind in FUSED + OTHERS:
    for mode, flags in MODES.items():
        if mode == "fused" and kind not in FUSED:
            continue
        model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 10, bias=False)).to(device)
        optimizer = kind(model.parameters(), **flags)
        scaler = torch.amp.GradScaler(device)
        losses = []
        for _ in range(2):
            with torch.autocast(device, dtype=torch.float16):
                loss = F.cross_entropy(model(features), labels)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            losses.append(f"{loss.item():.4g}")
        print(kind.__name__, mode, *losses)
