"""Train a compiled T5 on batches whose lengths change, so that it is compiled again with dynamic shapes."""

import os

import torch
from transformers import T5Config, T5ForConditionalGeneration

device = os.environ["DEV"]
torch.manual_seed(0)

config = T5Config(vocab_size=128, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2, decoder_start_token_id=0)
model = torch.compile(T5ForConditionalGeneration(config).to(device).train())
optimizer = torch.optim.Adam(model.parameters(), 1e-3)

for source, target in ((12, 7), (17, 9), (21, 5)):
    tokens, labels = torch.randint(2, 128, (3, source)).to(device), torch.randint(2, 128, (3, target)).to(device)
    loss = model(input_ids=tokens, labels=labels, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"length {source} loss {loss.item():.2g}")
