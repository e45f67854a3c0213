"""Train a GPT-2 with dropout under autocast, and a small convnet, with each kind of activation checkpointing."""

import os
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential, create_selective_checkpoint_contexts
from transformers import GPT2Config, GPT2LMHeadModel

device = os.environ["DEV"]
torch.manual_seed(0)

model = GPT2LMHeadModel(GPT2Config(vocab_size=128, n_positions=32, n_embd=32, n_layer=2, n_head=2)).to(device).train()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
selective = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
for options in ({"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": selective}):
    model.gradient_checkpointing_enable(options)
    tokens = torch.randint(128, (2, 16)).to(device)
    with torch.autocast(device, torch.bfloat16):
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"{list(options)} loss {loss.item():.3g}")

stages = [
    (nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout2d(0.1)) for _ in range(3)
]
convnet = nn.Sequential(*(nn.Sequential(*stage) for stage in stages)).to(device)
for reentrant in (True, False):
    images = torch.randn(4, 4, 8, 8).to(device).requires_grad_()
    loss = checkpoint_sequential(convnet, 3, images, use_reentrant=reentrant).square().mean()
    loss.backward()
    print(f"convnet loss {loss.item():.3g}")
