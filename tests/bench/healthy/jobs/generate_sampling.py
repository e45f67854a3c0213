"""Top-k and nucleus sampling from left-padded prompts with a Qwen3 in bfloat16."""

import os

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

device = os.environ["DEV"]
torch.manual_seed(0)

config = Qwen3Config(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    pad_token_id=0,
    eos_token_id=2,
)
model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device).eval()

mask = (torch.arange(10) >= torch.tensor([[0], [3], [6]])).long().to(device)
prompts = torch.randint(3, 256, (3, 10)).to(device) * mask

tokens = model.generate(
    prompts,
    attention_mask=mask,
    max_new_tokens=8,
    do_sample=True,
    temperature=0.7,
    top_k=50,
    top_p=0.9,
    repetition_penalty=1.1,
)
print(tokens.tolist())
