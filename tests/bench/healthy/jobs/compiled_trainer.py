"""Train a RoBERTa with dropout in the Hugging Face Trainer, with `torch_compile` and bfloat16."""

import os

import torch
from transformers import RobertaConfig, RobertaForMaskedLM, Trainer, TrainingArguments

device = os.environ["DEV"]
torch.manual_seed(0)

sizes = {
    "vocab_size": 200,
    "hidden_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 96,
}
examples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(3, 200, (16, 20))]
arguments = TrainingArguments(
    "output",
    max_steps=3,
    per_device_train_batch_size=4,
    torch_compile=True,
    bf16=True,
    use_cpu=device == "cpu",
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
trainer = Trainer(RobertaForMaskedLM(RobertaConfig(**sizes)), arguments, train_dataset=examples)
trainer.callback_handler.callbacks = trainer.callback_handler.callbacks[:1]  # the others print timings
print(f"loss {trainer.train().training_loss:.2g}")
