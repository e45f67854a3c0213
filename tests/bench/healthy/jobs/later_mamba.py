"""Train a Mamba-2 with TF32 matrix products, then generate from its recurrent state."""

import os

import torch
from transformers import Mamba2Config, Mamba2ForCausalLM, set_seed

device = os.environ["DEV"]
set_seed(0)
torch.set_float32_matmul_precision("high")

config = Mamba2Config(
    vocab_size=256,
    hidden_size=64,
    num_hidden_layers=2,
    num_heads=8,
    head_dim=16,
    state_size=16,
    n_groups=1,
    chunk_size=8,
)
model = Mamba2ForCausalLM(config).to(device)
optimizer = torch.optim.AdamW(model.parameters())

for step in range(2):
    tokens = torch.randint(3, 256, (4, 20)).to(device)
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.3g}")

model.eval()
print(model.generate(tokens[:2, :6], max_new_tokens=4).tolist())
