"""Save a Qwen-MoE as safetensors, load it in bfloat16, score a batch and generate."""

import os
import tempfile

import torch
from transformers import AutoModelForCausalLM, Qwen2MoeConfig

device = os.environ["DEV"]
torch.manual_seed(0)

config = Qwen2MoeConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_experts=8,
    num_experts_per_tok=2,
    moe_intermediate_size=32,
    shared_expert_intermediate_size=64,
    pad_token_id=0,
)
tokens = torch.randint(3, 256, (2, 12)).to(device)

with tempfile.TemporaryDirectory() as folder:
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
    with torch.inference_mode():
        print(f"loss {model(input_ids=tokens, labels=tokens).loss.item():.3g}")
    print(model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=4).tolist())
