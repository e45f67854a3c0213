"""Train a DETR on padded images with Hungarian matching, and post-process its detections."""

import os

import torch
from transformers import DetrConfig, DetrForObjectDetection, DetrImageProcessor, ResNetConfig, set_seed

device = os.environ["DEV"]
set_seed(0)

backbone = ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1], out_features=["stage2"])
config = DetrConfig(
    backbone_config=backbone,
    d_model=64,
    encoder_layers=2,
    decoder_layers=2,
    encoder_attention_heads=4,
    decoder_attention_heads=4,
    encoder_ffn_dim=128,
    decoder_ffn_dim=128,
    num_queries=10,
    num_labels=5,
)
model = DetrForObjectDetection(config).to(device)
processor = DetrImageProcessor(size={"shortest_edge": 48, "longest_edge": 64})
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=1e-4)

sizes = [(60, 80), (72, 72)]
for step in range(2):
    images = [torch.randint(256, (3, *size), dtype=torch.uint8) for size in sizes]
    batch = processor(images=images, return_tensors="pt").to(device)
    labels = [
        {
            "class_labels": torch.randint(5, (count,)).to(device),
            "boxes": torch.cat([0.3 + 0.4 * torch.rand(count, 2), 0.1 + 0.3 * torch.rand(count, 2)], 1).to(device),
        }
        for count in (3, 1)
    ]
    loss = model(**batch, labels=labels).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.3g}")

model.eval()
with torch.no_grad():
    results = processor.post_process_object_detection(model(**batch), threshold=0.1, target_sizes=sizes)
for result in results:
    print(len(result["boxes"]), "boxes, total score", f"{result['scores'].sum().item():.3g}")
