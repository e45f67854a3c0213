"""A convolutional classifier in Lightning, with 16-mixed precision and gradient clipping."""

import os
import tempfile

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

device = os.environ["DEV"]
L.seed_everything(0)


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(16, 64, 3, padding=1),
            nn.BatchNorm2d(64),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Dropout(0.2),
            nn.Linear(64, 10),
        )

    def loss(self, images, labels):
        return F.cross_entropy(self.net(images), labels)

    def training_step(self, batch, index):
        loss = self.loss(*batch)
        self.log("train_loss", loss)
        print(f"step {index} loss {loss.item():.3g}")
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(*batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


model = Classifier()
images, labels = torch.randn(40, 3, 16, 16), torch.randint(10, (40,))
train = DataLoader(TensorDataset(images[:32], labels[:32]), batch_size=8, shuffle=True)
validation = DataLoader(TensorDataset(images[32:], labels[32:]), batch_size=8)

with tempfile.TemporaryDirectory() as folder:
    trainer = L.Trainer(
        accelerator=device,
        devices=1,
        precision="16-mixed",
        max_epochs=1,
        gradient_clip_val=1.0,
        default_root_dir=folder,
        enable_progress_bar=False,
    )
    trainer.fit(model, train, validation)
print(f"validation loss {trainer.callback_metrics['val_loss']:.3g}")
