"""Recorded on the CPU in each format version that stores graphs."""

import torch

torch.manual_seed(0)
layer = torch.nn.Linear(4, 4)
torch.compile(lambda x: layer(x).tanh().square().sum(), dynamic=True)(torch.randn(3, 4)).backward()
