"""The optimizers with one implementation and needs of their own: Muon, SparseAdam and LBFGS."""

import os

import torch
from torch import nn, optim
from torch.nn import functional as F

device = os.environ["DEV"]
torch.manual_seed(0)

features, labels = torch.randn(32, 32).to(device), torch.randint(10, (32,)).to(device)
tokens = torch.randint(100, (32, 4)).to(device)


def mlp():
    return nn.Sequential(nn.Linear(32, 64, bias=False), nn.Tanh(), nn.Linear(64, 10, bias=False))


def train(kind, model, inputs, precision):
    model.to(device, torch.bfloat16 if precision == "bf16" else torch.float32)
    if inputs.is_floating_point() and precision == "bf16":
        inputs = inputs.bfloat16()
    optimizer = kind(model.parameters())
    scaler = torch.amp.GradScaler(device, enabled=precision == "fp16")
    for step in range(2):
        with torch.autocast(device, dtype=torch.float16, enabled=precision == "fp16"):
            outputs = model(inputs)
            loss = F.cross_entropy(outputs.mean(1) if outputs.dim() == 3 else outputs, labels)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        print(f"{kind.__name__} {precision} step {step} loss {loss.item():.3g}")


def train_lbfgs(model, precision):
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    model.to(device, dtype)
    optimizer = optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(features.to(dtype)), labels)
        loss.backward()
        return loss

    for step in range(2):
        print(f"LBFGS {precision} step {step} loss {optimizer.step(closure).item():.3g}")


for precision in ("fp32", "tf32", "bf16", "fp16"):
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    train(optim.Muon, mlp(), features, precision)
    train(optim.SparseAdam, nn.Embedding(100, 10, sparse=True), tokens, precision)
    if precision != "fp16":  # GradScaler takes no closure
        train_lbfgs(mlp(), precision)
