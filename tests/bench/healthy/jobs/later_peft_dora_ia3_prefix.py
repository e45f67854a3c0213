"""Tune a GPT-NeoX with DoRA, IA3 and a prefix under bfloat16 autocast, and merge the adapters that can be merged."""

import os

import torch
from peft import IA3Config, LoraConfig, PrefixTuningConfig, get_peft_model
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM, set_seed

device = os.environ["DEV"]
set_seed(0)

config = GPTNeoXConfig(
    vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
)
methods = {
    "dora": LoraConfig(task_type="CAUSAL_LM", use_dora=True, lora_dropout=0.05),
    "ia3": IA3Config(task_type="CAUSAL_LM"),
    "prefix": PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
}
mask = (torch.arange(16) < torch.tensor([[16], [12], [9], [14]])).long().to(device)
tokens = torch.randint(3, 256, (4, 16)).to(device) * mask
batch = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}

for name, method in methods.items():
    model = get_peft_model(GPTNeoXForCausalLM(config), method).to(device)
    optimizer = torch.optim.AdamW(parameter for parameter in model.parameters() if parameter.requires_grad)
    model.train()
    for step in range(2):
        with torch.autocast(device, dtype=torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"{name} step {step} loss {loss.item():.3g}")
    if not method.is_prompt_learning:
        merged = model.merge_and_unload(safe_merge=True).eval()
        with torch.no_grad():
            print(f"{name} merged loss {merged(**batch).loss.item():.3g}")
