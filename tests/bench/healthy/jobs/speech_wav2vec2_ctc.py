"""Fine-tune a wav2vec 2.0 with CTC and SpecAugment on padded audio."""

import os

import torch
from transformers import Wav2Vec2Config, Wav2Vec2ForCTC, set_seed

device = os.environ["DEV"]
set_seed(0)

config = Wav2Vec2Config(
    vocab_size=32,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    conv_dim=(32,) * 7,
    num_conv_pos_embeddings=16,
    num_conv_pos_embedding_groups=4,
    ctc_loss_reduction="mean",
)
model = Wav2Vec2ForCTC(config).to(device)
model.freeze_feature_encoder()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

mask = (torch.arange(16000) < torch.tensor([[16000], [12000]])).long().to(device)
audio = torch.randn(2, 16000).to(device) * mask
labels = torch.randint(1, 32, (2, 10)).to(device)
labels[1, 7:] = -100

for step in range(3):
    loss = model(audio, attention_mask=mask, labels=labels).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.3g}")

model.eval()
with torch.no_grad():
    print(f"eval loss {model(audio, attention_mask=mask, labels=labels).loss.item():.3g}")
