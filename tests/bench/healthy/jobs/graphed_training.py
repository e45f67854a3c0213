# devices: cuda
"""Train through one CUDA graph that holds the forward, the backward and the optimizer, and through graphed modules."""

import os

import torch
from torch import nn

device = os.environ["DEV"]
torch.manual_seed(0)


def network():
    return nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 4)).to(device)


model, x, y = network(), torch.randn(16, 32, device=device), torch.randn(16, 4, device=device)
optimizer = torch.optim.Adam(model.parameters(), 1e-3, capturable=True)


def train():
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    return loss


side = torch.cuda.Stream()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    for _ in range(2):
        optimizer.zero_grad()
        train()
torch.cuda.current_stream().wait_stream(side)
optimizer.zero_grad()
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    loss = train()
for step in range(3):
    x.copy_(torch.randn(16, 32))
    graph.replay()
    print(f"step {step} loss {loss.item():.3g}")

graphed = torch.cuda.make_graphed_callables(network(), (x,))
optimizer = torch.optim.SGD(graphed.parameters(), 0.1)
for step in range(3):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(graphed(torch.randn_like(x)), y)
    loss.backward()
    optimizer.step()
    print(f"graphed step {step} loss {loss.item():.3g}")
