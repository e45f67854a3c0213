"""Generate from a Llama with a static cache. On a GPU, the library then compiles decoding with `reduce-overhead`."""

import os

import torch
from transformers import LlamaConfig, LlamaForCausalLM

device = os.environ["DEV"]
torch.manual_seed(0)

heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
config = LlamaConfig(vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, **heads)
model = LlamaForCausalLM(config).to(device, torch.bfloat16).eval()
if device == "cpu":
    model.forward = torch.compile(model.forward, fullgraph=True)

prompt = torch.randint(3, 256, (2, 6)).to(device)
options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), cache_implementation="static", **options)
print(tokens.tolist())
