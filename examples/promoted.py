"""numpy's default dtype reaches a float32 layer."""

import numpy as np
import torch

scale = torch.tensor(np.linspace(1, 2, 8))
layer = torch.nn.Linear(8, 2)
features = torch.randn(4, 8) * scale
layer(features.relu())
