"""Fit a compiled variational autoencoder in Lightning, with mixed bfloat16 precision."""

import os

import lightning
import torch
from torch import nn

device = os.environ["DEV"]
torch.manual_seed(0)


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(48, 64), nn.BatchNorm1d(64), nn.LeakyReLU(), nn.Linear(64, 16))
        self.decode = nn.Sequential(nn.Linear(8, 64), nn.Dropout(0.1), nn.Mish(), nn.Linear(64, 48))

    def training_step(self, batch):
        mean, log_variance = self.encode(batch).chunk(2, 1)
        logits = self.decode(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).mean() / 2
        loss = nn.functional.binary_cross_entropy_with_logits(logits, batch) + divergence
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3)


quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
trainer = lightning.Trainer(accelerator=device, devices=1, max_epochs=1, precision="bf16-mixed", **quiet)
trainer.fit(torch.compile(Autoencoder()), torch.utils.data.DataLoader(torch.rand(64, 48), batch_size=16))
print(f"loss {trainer.callback_metrics['loss']:.2g}")
