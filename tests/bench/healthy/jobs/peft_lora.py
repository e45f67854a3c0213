"""Train LoRA adapters on a Mistral in bfloat16, then merge them into its weights."""

import os

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, MistralConfig

device = os.environ["DEV"]
torch.manual_seed(0)

config = MistralConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
)
base = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device)
model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.05))
model.print_trainable_parameters()
optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
tokens = torch.randint(3, 256, (4, 24)).to(device)

for step in range(3):
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.3g}")

merged = model.merge_and_unload().eval()
with torch.no_grad():
    print(f"merged loss {merged(input_ids=tokens, labels=tokens).loss.item():.3g}")
