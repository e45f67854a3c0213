"""Fine-tune a RoBERTa classifier on padded text with Trainer in float16, and score it."""

import os
import tempfile

import torch
from sklearn.metrics import accuracy_score
from transformers import (
    ProgressCallback,
    RobertaConfig,
    RobertaForSequenceClassification,
    Trainer,
    TrainingArguments,
    set_seed,
)

device = os.environ["DEV"]
set_seed(0)

config = RobertaConfig(
    vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4, num_labels=3
)
model = RobertaForSequenceClassification(config)
mask = torch.arange(24) < torch.randint(6, 25, (40, 1))
tokens = torch.randint(3, 256, (40, 24)).masked_fill(~mask, config.pad_token_id)
rows = [{"input_ids": tokens[i], "attention_mask": mask[i].long(), "label": i % 3} for i in range(40)]


def compute_metrics(result):
    return {"accuracy": accuracy_score(result.label_ids, result.predictions.argmax(-1))}


with tempfile.TemporaryDirectory() as folder:
    args = TrainingArguments(
        folder, max_steps=4, eval_strategy="epoch", fp16=True, logging_steps=1, use_cpu=device == "cpu"
    )
    trainer = Trainer(
        model=model, args=args, train_dataset=rows[:32], eval_dataset=rows[32:], compute_metrics=compute_metrics
    )
    trainer.remove_callback(ProgressCallback)  # it prints timings
    trainer.train()

for entry in trainer.state.log_history:
    for key in ("loss", "eval_loss", "eval_accuracy"):
        if key in entry:
            print(f"step {entry['step']} {key} {entry[key]:.3g}")
