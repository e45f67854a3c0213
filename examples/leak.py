"""A running total that keeps every batch's graph. It caps its own memory, so that it fails soon and harms nothing."""

import resource
from pathlib import Path

import torch

model = torch.nn.Sequential(torch.nn.Linear(64, 4096), torch.nn.ReLU(), torch.nn.Linear(4096, 1))
total = model(torch.randn(2048, 64)).square().mean()

mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + (600 << 20), resource.RLIM_INFINITY))

for _ in range(100):
    loss = model(torch.randn(2048, 64)).square().mean()
    total += loss
