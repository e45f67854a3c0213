"""Train a GPT-OSS, with its attention sinks and routed experts, in bfloat16 through Accelerate."""

import os

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, GptOssConfig, get_cosine_schedule_with_warmup, set_seed

device = os.environ["DEV"]
set_seed(0)
accelerator = Accelerator(cpu=device == "cpu")

config = GptOssConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    num_local_experts=4,
    num_experts_per_tok=2,
    sliding_window=8,
    output_router_logits=True,
)
model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
scheduler = get_cosine_schedule_with_warmup(optimizer, 1, 3)

masks = (torch.arange(24) < torch.randint(10, 25, (12, 1))).long()
rows = [
    {"input_ids": ids * mask, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    for ids, mask in zip(torch.randint(1, 256, (12, 24)), masks, strict=True)
]
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, DataLoader(rows, batch_size=4), scheduler)

model.train()
for step, batch in enumerate(loader):
    output = model(**batch)
    accelerator.backward(output.loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    print(f"step {step} loss {output.loss.item():.3g}")
