"""A regression on a table in which -9999 marks a missing value. With Adam the loss spikes; with SGD it overflows."""

import sys
from collections import OrderedDict

import torch
from torch import nn

torch.manual_seed(0)
table = torch.randn(640, 8)
targets = table.sum(1, keepdim=True)
table[389, 2] = -9999

model = nn.Sequential(OrderedDict(hidden=nn.Linear(8, 32), relu=nn.ReLU(), head=nn.Linear(32, 1)))
optimizer = (torch.optim.SGD if "sgd" in sys.argv else torch.optim.Adam)(model.parameters(), lr=0.02)
for x, y in zip(table.split(16), targets.split(16), strict=True):
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
