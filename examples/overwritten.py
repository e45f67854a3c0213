"""A residual connection that writes into what sigmoid has saved for backward."""

import torch

body, head, x = torch.nn.Linear(8, 8), torch.nn.Linear(8, 1), torch.randn(4, 8)
gate = torch.sigmoid(body(x))
gate += x
head(gate).sum().backward()
