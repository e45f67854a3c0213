"""Generate with a Gemma 3 in bfloat16 and a static cache, past the end of its sliding window."""

import os

import torch
from transformers import AutoModelForCausalLM, Gemma3TextConfig, set_seed

device = os.environ["DEV"]
set_seed(0)

config = Gemma3TextConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=1,
    head_dim=16,
    sliding_window=12,
    layer_types=["sliding_attention", "full_attention"],
)
model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device).eval()

mask = (torch.arange(10) >= torch.tensor([[0], [4]])).long().to(device)
prompts = torch.randint(3, 256, (2, 10)).to(device) * mask

tokens = model.generate(
    prompts,
    attention_mask=mask,
    cache_implementation="static",
    disable_compile=True,  # on a GPU, a static cache turns torch.compile on
    min_new_tokens=3,
    max_new_tokens=6,
    do_sample=True,
    min_p=0.05,
)
print(tokens.tolist())
