"""Speculative sampling from a Phi-3 in float16 with a draft model, then prompt-lookup decoding."""

import os

import torch
from transformers import AutoModelForCausalLM, Phi3Config, set_seed

device = os.environ["DEV"]
set_seed(0)


def build(layers):
    config = Phi3Config(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=layers,
        num_attention_heads=4,
        pad_token_id=0,
        eos_token_id=2,
    )
    return AutoModelForCausalLM.from_config(config, dtype=torch.float16).to(device).eval()


model, draft = build(2), build(1)
prompt = torch.randint(3, 256, (1, 5)).repeat(1, 2).to(device)
inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}

print(model.generate(**inputs, assistant_model=draft, do_sample=True, temperature=0.8, max_new_tokens=6).tolist())
print(model.generate(**inputs, prompt_lookup_num_tokens=3, repetition_penalty=1.2, max_new_tokens=4).tolist())
