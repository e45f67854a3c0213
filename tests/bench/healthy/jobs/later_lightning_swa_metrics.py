"""A tabular classifier in Lightning, with SWA, accumulation, clipping, torchmetrics and loader workers."""

import os
import tempfile

import lightning as L
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from sklearn.datasets import make_classification
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC, MulticlassF1Score


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(20, 64),
            nn.BatchNorm1d(64),
            nn.PReLU(),
            nn.Dropout(0.1),
            nn.Linear(64, 64),
            nn.Mish(),
            nn.Linear(64, 3),
        )
        self.register_buffer("class_weights", torch.tensor([1.0, 2.0, 1.5]))
        self.metrics = MetricCollection(
            {"accuracy": MulticlassAccuracy(3), "auroc": MulticlassAUROC(3), "f1": MulticlassF1Score(3)}
        )

    def training_step(self, batch, index):
        features, labels = batch
        loss = F.cross_entropy(self.net(features), labels, weight=self.class_weights, label_smoothing=0.05)
        self.log("train_loss", loss, on_epoch=True)
        print(f"epoch {self.current_epoch} batch {index} loss {loss.item():.3g}")
        return loss

    def validation_step(self, batch, index):
        features, labels = batch
        self.metrics.update(self.net(features), labels)
        self.log_dict(self.metrics)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9, nesterov=True)


def main():
    device = os.environ["DEV"]
    L.seed_everything(0, workers=True)
    features, labels = make_classification(112, n_informative=8, n_classes=3, random_state=0)
    train, validation = random_split(TensorDataset(torch.tensor(features).float(), torch.tensor(labels)), [64, 48])
    train = DataLoader(train, batch_size=32, shuffle=True, num_workers=2, pin_memory=device == "cuda")
    validation = DataLoader(validation, batch_size=48)

    model = Classifier()
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            accelerator=device,
            devices=1,
            max_epochs=3,
            accumulate_grad_batches=2,
            gradient_clip_val=0.5,
            callbacks=[StochasticWeightAveraging(swa_lrs=0.05, swa_epoch_start=2, annealing_epochs=1)],
            default_root_dir=folder,
            enable_progress_bar=False,
        )
        trainer.fit(model, train, validation)
        (scores,) = trainer.validate(model, validation, verbose=False)
    for name, score in sorted(scores.items()):
        print(f"{name} {score:.3g}")


if __name__ == "__main__":
    main()
