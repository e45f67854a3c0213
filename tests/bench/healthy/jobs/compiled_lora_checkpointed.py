"""Train LoRA adapters with dropout on a bfloat16 Qwen whose layers are each compiled and checkpointed."""

import os

import torch
from peft import LoraConfig, get_peft_model
from transformers import Qwen2Config, Qwen2ForCausalLM

device = os.environ["DEV"]
torch.manual_seed(0)

heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
base = Qwen2ForCausalLM(
    Qwen2Config(vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, **heads)
)
base.to(device, torch.bfloat16).gradient_checkpointing_enable({"use_reentrant": False})
model = get_peft_model(base, LoraConfig(r=4, lora_dropout=0.1, target_modules=["q_proj", "v_proj"])).train()
for layer in base.model.layers:
    layer.forward = torch.compile(layer.forward)
optimizer = torch.optim.AdamW((one for one in model.parameters() if one.requires_grad), 1e-2)

for step in range(3):
    tokens = torch.randint(256, (2, 32)).to(device)
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.2g}")
