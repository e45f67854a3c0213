"""Beam search from left-padded prompts with a GPT-2."""

import os

import torch
from transformers import GPT2Config, GPT2LMHeadModel

device = os.environ["DEV"]
torch.manual_seed(0)

config = GPT2Config(
    vocab_size=256, n_positions=64, n_embd=64, n_layer=2, n_head=4, pad_token_id=0, bos_token_id=1, eos_token_id=2
)
model = GPT2LMHeadModel(config).to(device).eval()

mask = (torch.arange(10) >= torch.tensor([[0], [3], [6]])).long().to(device)
prompts = torch.randint(3, 256, (3, 10)).to(device) * mask

result = model.generate(
    prompts,
    attention_mask=mask,
    max_new_tokens=6,
    num_beams=3,
    no_repeat_ngram_size=2,
    return_dict_in_generate=True,
    output_scores=True,
)
for tokens, score in zip(result.sequences.tolist(), result.sequences_scores.tolist(), strict=True):
    print(tokens, f"{score:.3g}")
