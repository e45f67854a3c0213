"""Pretrain a Llama with Trainer in float32, and evaluate it."""

import os
import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, ProgressCallback, Trainer, TrainingArguments, set_seed

device = os.environ["DEV"]
set_seed(0)

model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 256, (32, 24))]

with tempfile.TemporaryDirectory() as folder:
    args = TrainingArguments(folder, max_steps=3, eval_strategy="epoch", logging_steps=1, use_cpu=device == "cpu")
    trainer = Trainer(model=model, args=args, train_dataset=rows[:24], eval_dataset=rows[24:])
    trainer.remove_callback(ProgressCallback)  # it prints timings
    trainer.train()

for entry in trainer.state.log_history:
    for key in ("loss", "grad_norm", "eval_loss"):
        if key in entry:
            print(f"step {entry['step']} {key} {entry[key]:.3g}")
