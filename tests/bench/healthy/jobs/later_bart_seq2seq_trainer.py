"""Train a BART with Seq2SeqTrainer in bfloat16 with label smoothing, and predict with beams."""

import os
import tempfile

import torch
from transformers import (
    BartConfig,
    BartForConditionalGeneration,
    DataCollatorForSeq2Seq,
    ProgressCallback,
    RobertaTokenizer,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    set_seed,
)

device = os.environ["DEV"]
set_seed(0)

words = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *(f"w{index}" for index in range(251))]
tokenizer = RobertaTokenizer(vocab={word: index for index, word in enumerate(words)}, merges=[])
config = BartConfig(
    vocab_size=256,
    d_model=64,
    encoder_layers=2,
    decoder_layers=2,
    encoder_attention_heads=4,
    decoder_attention_heads=4,
    encoder_ffn_dim=128,
    decoder_ffn_dim=128,
    max_position_embeddings=64,
)
model = BartForConditionalGeneration(config)

rows = []
for length in torch.randint(8, 20, (12,)).tolist():
    text = torch.randint(5, 256, (length,)).tolist()
    rows.append({"input_ids": [0, *text, 2], "attention_mask": [1] * (length + 2), "labels": [0, *text[::2], 2]})

with tempfile.TemporaryDirectory() as folder:
    args = Seq2SeqTrainingArguments(
        folder,
        max_steps=2,
        per_device_train_batch_size=4,
        label_smoothing_factor=0.1,
        predict_with_generate=True,
        generation_max_length=5,
        generation_num_beams=2,
        bf16=True,
        logging_steps=1,
        use_cpu=device == "cpu",
    )
    collator = DataCollatorForSeq2Seq(tokenizer, model, pad_to_multiple_of=8)
    trainer = Seq2SeqTrainer(model, args, collator, train_dataset=rows[:8], processing_class=tokenizer)
    trainer.remove_callback(ProgressCallback)  # it prints timings
    trainer.train()
    result = trainer.predict(rows[8:])

for entry in trainer.state.log_history:
    if "loss" in entry:
        print(f"step {entry['step']} loss {entry['loss']:.3g}")
print(f"test loss {result.metrics['test_loss']:.3g}", result.predictions.tolist())
