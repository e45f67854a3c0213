"""Train a timm MLP-Mixer by the "ResNet strikes back" recipe: LAMB, CutMix, random erasing, BCE and drop path."""

import os

import timm
import torch
from timm.data import Mixup
from timm.data.random_erasing import RandomErasing
from timm.loss import BinaryCrossEntropy
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from timm.utils import accuracy, dispatch_clip_grad, random_seed

device = os.environ["DEV"]
random_seed(0)
torch.backends.cuda.matmul.allow_tf32 = True

model = timm.models.MlpMixer(num_classes=10, img_size=32, patch_size=8, num_blocks=2, embed_dim=64, drop_path_rate=0.1)
model.to(device)
optimizer = create_optimizer_v2(model, "lamb", lr=5e-3, weight_decay=0.02)
scheduler = CosineLRScheduler(optimizer, t_initial=4, warmup_t=1, warmup_lr_init=1e-4, t_in_epochs=False)
mixup = Mixup(mixup_alpha=0.1, cutmix_alpha=1.0, mode="elem", num_classes=10)
erase = RandomErasing(0.25, mode="pixel", device=device)
criterion = BinaryCrossEntropy(target_threshold=0.2)

for step in range(3):
    images, targets = mixup(erase(torch.randn(8, 3, 32, 32).to(device)), torch.randint(10, (8,)).to(device))
    loss = criterion(model(images), targets)
    optimizer.zero_grad()
    loss.backward()
    dispatch_clip_grad(model.parameters(), 0.02, mode="agc")
    optimizer.step()
    scheduler.step_update(step + 1)
    print(f"step {step} loss {loss.item():.3g}")

model.eval()
with torch.no_grad():
    top1, top5 = accuracy(model(torch.randn(16, 3, 32, 32).to(device)), torch.randint(10, (16,)).to(device), (1, 5))
print(f"top-1 {top1.item():.3g} top-5 {top5.item():.3g}")
