"""Greedy decoding of left-padded prompts with a Llama in float16."""

import os

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

device = os.environ["DEV"]
torch.manual_seed(0)

config = LlamaConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    pad_token_id=0,
)
model = AutoModelForCausalLM.from_config(config, dtype=torch.float16).to(device).eval()

mask = (torch.arange(10) >= torch.tensor([[0], [3], [6]])).long().to(device)
prompts = torch.randint(3, 256, (3, 10)).to(device) * mask

print(model.generate(prompts, attention_mask=mask, max_new_tokens=8).tolist())
