"""Train a compiled mixture of experts, whose routing breaks the graph or depends on the data."""

import os

import torch
from transformers import MixtralConfig, MixtralForCausalLM

device = os.environ["DEV"]
torch.manual_seed(0)

sizes = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
config = MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=1, num_local_experts=4, use_cache=False)
model = torch.compile(MixtralForCausalLM(config).to(device, torch.bfloat16).train())
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

for step in range(2):
    tokens = torch.randint(128, (2, 16)).to(device)
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.2g}")
