"""Masked language modelling with a BERT on padded batches, with warm-up and clipping."""

import os

import torch
from transformers import BertConfig, BertForMaskedLM, get_linear_schedule_with_warmup

device = os.environ["DEV"]
torch.manual_seed(0)

MASK_TOKEN = 3
model = BertForMaskedLM(
    BertConfig(vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
).to(device)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = get_linear_schedule_with_warmup(optimizer, num_warmup_steps=1, num_training_steps=4)

for step in range(4):
    mask = torch.arange(30) < torch.randint(8, 31, (6, 1))
    tokens = torch.randint(4, 256, (6, 30)) * mask
    hidden = (torch.rand(6, 30) < 0.15) & mask
    inputs, labels = tokens.masked_fill(hidden, MASK_TOKEN), tokens.masked_fill(~hidden, -100)
    loss = model(input_ids=inputs.to(device), attention_mask=mask.long().to(device), labels=labels.to(device)).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.3g}")
