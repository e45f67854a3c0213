"""Train a ResNet, a ConvNeXt and an EfficientNet from timm in channels_last, each with an EMA."""

import os

import timm
import torch
from timm.loss import LabelSmoothingCrossEntropy
from timm.optim import create_optimizer_v2
from timm.utils import ModelEmaV3

device = os.environ["DEV"]
torch.manual_seed(0)

MODELS = {
    "resnet10t": {"channels": (16, 32, 32, 64)},
    "convnext_atto": {"depths": (1, 1, 1, 1), "dims": (16, 32, 48, 64), "drop_path_rate": 0.1},
    "test_efficientnet": {},
}
images = torch.randn(4, 3, 64, 64).to(device, memory_format=torch.channels_last)
labels = torch.randint(10, (4,)).to(device)
criterion = LabelSmoothingCrossEntropy()

for name, sizes in MODELS.items():
    model = timm.create_model(name, num_classes=10, **sizes).to(device, memory_format=torch.channels_last)
    ema = ModelEmaV3(model)
    optimizer = create_optimizer_v2(model, lr=0.01, weight_decay=1e-4)
    for step in range(2):
        loss = criterion(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        ema.update(model)
        print(f"{name} step {step} loss {loss.item():.3g}")
    with torch.no_grad():
        print(f"{name} EMA loss {criterion(ema(images), labels).item():.3g}")
