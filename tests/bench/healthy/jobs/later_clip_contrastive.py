"""Train a CLIP under float16 autocast with a GradScaler, then classify images zero-shot."""

import math
import os

import torch
from transformers import CLIPConfig, CLIPModel, set_seed

device = os.environ["DEV"]
set_seed(0)

tower = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
config = CLIPConfig(
    text_config={**tower, "vocab_size": 256, "pad_token_id": 0, "bos_token_id": 254, "eos_token_id": 255},
    vision_config={**tower, "image_size": 32, "patch_size": 8},
    projection_dim=32,
)
model = CLIPModel(config).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, betas=(0.9, 0.98), eps=1e-6, weight_decay=0.2)
scaler = torch.amp.GradScaler(device)


def make_batch(size):
    ends = torch.randint(4, 12, (size, 1))
    mask = (torch.arange(12) <= ends).long()
    tokens = torch.randint(1, 254, (size, 12)).scatter(1, ends, 255) * mask
    tokens[:, 0] = 254
    batch = {"input_ids": tokens, "attention_mask": mask, "pixel_values": torch.randn(size, 3, 32, 32)}
    return {name: value.to(device) for name, value in batch.items()}


for step in range(3):
    with torch.autocast(device, dtype=torch.float16):
        loss = model(**make_batch(8), return_loss=True).loss
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    with torch.no_grad():
        model.logit_scale.clamp_(0, math.log(100))
    print(f"step {step} loss {loss.item():.3g}")

model.eval()
with torch.inference_mode():
    print(model(**make_batch(4)).logits_per_image.softmax(-1).argmax(-1).tolist())
