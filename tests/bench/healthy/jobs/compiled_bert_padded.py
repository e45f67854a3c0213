"""Fine-tune a compiled BERT whose attention is written out, on padded batches with dropout, in bfloat16."""

import os

import torch
from transformers import BertConfig, BertForSequenceClassification

device = os.environ["DEV"]
torch.manual_seed(0)

sizes = {
    "vocab_size": 200,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 128,
}
config = BertConfig(**sizes, num_labels=3, attn_implementation="eager")
model = torch.compile(BertForSequenceClassification(config).to(device, torch.bfloat16).train())
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)

for step in range(3):
    tokens, labels = torch.randint(1, 200, (6, 24)).to(device), torch.randint(3, (6,)).to(device)
    mask = (torch.arange(24) < torch.randint(8, 24, (6, 1))).long().to(device)
    loss = model(input_ids=tokens * mask, attention_mask=mask, labels=labels).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.2g}")
