"""Train a compiled GPT-2 with dropout, under bfloat16 autocast."""

import os

import torch
from transformers import GPT2Config, GPT2LMHeadModel

device = os.environ["DEV"]
torch.manual_seed(0)

config = GPT2Config(vocab_size=300, n_positions=64, n_embd=128, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
model = torch.compile(GPT2LMHeadModel(config).to(device).train())
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

for step in range(3):
    tokens = torch.randint(300, (4, 64)).to(device)
    with torch.autocast(device, dtype=torch.bfloat16):
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.2g}")
