"""Train a Mixtral with its load-balancing loss."""

import os

import torch
from transformers import MixtralConfig, MixtralForCausalLM

device = os.environ["DEV"]
torch.manual_seed(0)

config = MixtralConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_local_experts=4,
    output_router_logits=True,
)
model = MixtralForCausalLM(config).to(device)
optimizer = torch.optim.AdamW(model.parameters())

for step in range(3):
    tokens = torch.randint(3, 256, (4, 16)).to(device)
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.3g}")
