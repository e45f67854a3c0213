"""Rank captions for images with a compiled CLIP, in float16 under inference mode."""

import os

import torch
from transformers import CLIPConfig, CLIPModel

device = os.environ["DEV"]
torch.manual_seed(0)

sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
text = {**sizes, "vocab_size": 100, "bos_token_id": 0, "eos_token_id": 99}
config = CLIPConfig(text_config=text, vision_config={**sizes, "image_size": 32, "patch_size": 8}, projection_dim=16)
model = torch.compile(CLIPModel(config).to(device, torch.float16).eval())

with torch.inference_mode():
    for _ in range(2):
        tokens = torch.cat([torch.randint(1, 99, (5, 11)), torch.full((5, 1), 99)], 1).to(device)
        scores = model(input_ids=tokens, pixel_values=torch.randn(3, 3, 32, 32).to(device).half()).logits_per_image
        print(scores.softmax(1).topk(2).indices.tolist())
