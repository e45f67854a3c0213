"""Train a T5 on padded pairs, and generate."""

import os

import torch
from transformers import T5Config, T5ForConditionalGeneration

device = os.environ["DEV"]
torch.manual_seed(0)

config = T5Config(vocab_size=256, d_model=64, d_kv=16, d_ff=128, num_layers=2, num_heads=4, decoder_start_token_id=0)
model = T5ForConditionalGeneration(config).to(device)
optimizer = torch.optim.AdamW(model.parameters())

mask = (torch.arange(16) < torch.tensor([[16], [12], [9], [5]])).long().to(device)
sources = torch.randint(2, 256, (4, 16)).to(device) * mask
labels = torch.randint(2, 256, (4, 8)).to(device)
labels[2:, 5:] = -100

for step in range(2):
    loss = model(input_ids=sources, attention_mask=mask, labels=labels).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.3g}")

model.eval()
print(model.generate(sources, attention_mask=mask, max_new_tokens=3).tolist())
