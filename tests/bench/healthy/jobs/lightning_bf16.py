"""A padded nn.TransformerEncoder in Lightning, with bf16-mixed precision and a one-cycle schedule."""

import os
import tempfile

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

device = os.environ["DEV"]
L.seed_everything(0)
if device == "cpu":  # the fast path of the encoder overlooks CPU autocast, and raises a dtype error
    torch.backends.mha.set_fastpath_enabled(False)


class Tagger(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, 64, padding_idx=0)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2)
        self.head = nn.Linear(64, 8)

    def loss(self, tokens, tags):
        hidden = self.encoder(self.embedding(tokens), src_key_padding_mask=tokens == 0)
        return F.cross_entropy(self.head(hidden).transpose(1, 2), tags)

    def training_step(self, batch, index):
        loss = self.loss(*batch)
        self.log("train_loss", loss)
        print(f"step {index} loss {loss.item():.3g}")
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(*batch))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=10)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


model = Tagger()
padding = torch.arange(16) >= torch.randint(4, 17, (32, 1))
padding[::8] = False  # a batch is as wide as its longest row
tokens = torch.randint(1, 256, (32, 16)).masked_fill(padding, 0)
tags = torch.randint(8, (32, 16)).masked_fill(padding, -100)
train = DataLoader(TensorDataset(tokens[:24], tags[:24]), batch_size=8, shuffle=True)
validation = DataLoader(TensorDataset(tokens[24:], tags[24:]), batch_size=8)

with tempfile.TemporaryDirectory() as folder:
    trainer = L.Trainer(
        accelerator=device,
        devices=1,
        precision="bf16-mixed",
        max_epochs=1,
        default_root_dir=folder,
        enable_progress_bar=False,
    )
    trainer.fit(model, train, validation)
print(f"validation loss {trainer.callback_metrics['val_loss']:.3g}")
