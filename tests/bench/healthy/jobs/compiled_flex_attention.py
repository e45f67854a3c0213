# devices: cuda
"""Train a layer with flex attention: packed documents, a causal mask and capped scores, in bfloat16."""

import os

import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

device = os.environ["DEV"]
torch.manual_seed(0)

documents = (torch.arange(256) // 100).to(device)
mask = create_block_mask(lambda b, h, q, k: (q >= k) & (documents[q] == documents[k]), None, None, 256, 256, device)
project = nn.Linear(64, 192).to(device, torch.bfloat16)
optimizer = torch.optim.SGD(project.parameters(), 0.1)


@torch.compile
def loss_of(x):
    query, key, value = project(x).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
    mixed = flex_attention(query, key, value, lambda score, b, h, q, k: 20 * torch.tanh(score / 20), mask)
    return (mixed.transpose(1, 2).flatten(2) - x).float().square().mean()


for step in range(2):
    loss = loss_of(torch.randn(2, 256, 64).to(device, torch.bfloat16))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.2g}")
