"""Train a GPT-2 with Trainer in bfloat16, with gradient accumulation and gradient checkpointing."""

import os
import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, ProgressCallback, Trainer, TrainingArguments, set_seed

device = os.environ["DEV"]
set_seed(0)

config = GPT2Config(vocab_size=256, n_positions=64, n_embd=64, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1, 256, (24, 32))]

with tempfile.TemporaryDirectory() as folder:
    args = TrainingArguments(
        folder,
        max_steps=3,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        bf16=True,
        logging_steps=1,
        use_cpu=device == "cpu",
    )
    trainer = Trainer(model=model, args=args, train_dataset=rows)
    trainer.remove_callback(ProgressCallback)  # it prints timings
    trainer.train()

for entry in trainer.state.log_history:
    for key in ("loss",):
        if key in entry:
            print(f"step {entry['step']} {key} {entry[key]:.3g}")
