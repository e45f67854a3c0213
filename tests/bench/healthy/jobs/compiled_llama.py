"""Train a compiled Llama under bfloat16 autocast."""

import os

import torch
from transformers import LlamaConfig, LlamaForCausalLM

device = os.environ["DEV"]
torch.manual_seed(0)

config = LlamaConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    use_cache=False,
)
model = torch.compile(LlamaForCausalLM(config).to(device))
optimizer = torch.optim.AdamW(model.parameters())

for step in range(3):
    tokens = torch.randint(3, 256, (4, 16)).to(device)
    with torch.autocast(device, dtype=torch.bfloat16):
        loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.3g}")
