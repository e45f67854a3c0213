"""Train a Whisper on log-mel features of one-second clips, and transcribe them."""

import os

import torch
from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration

device = os.environ["DEV"]
torch.manual_seed(0)

config = WhisperConfig(
    vocab_size=256,
    d_model=64,
    encoder_layers=2,
    decoder_layers=2,
    encoder_attention_heads=4,
    decoder_attention_heads=4,
    encoder_ffn_dim=128,
    decoder_ffn_dim=128,
    max_source_positions=50,
    max_target_positions=32,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
    decoder_start_token_id=1,
    begin_suppress_tokens=[2],
)
model = WhisperForConditionalGeneration(config).to(device)
optimizer = torch.optim.AdamW(model.parameters())

clips = [(0.1 * torch.randn(samples)).numpy() for samples in (16000, 11000)]
extractor = WhisperFeatureExtractor(chunk_length=1)
features = extractor(clips, sampling_rate=16000, return_tensors="pt").input_features.to(device)
labels = torch.randint(3, 256, (2, 10)).to(device)
labels[1, 7:] = -100

for step in range(2):
    loss = model(input_features=features, labels=labels).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.3g}")

model.eval()
print(model.generate(features, max_new_tokens=4).tolist())
