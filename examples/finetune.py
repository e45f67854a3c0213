"""Teach distilgpt2 to answer questions. It needs transformers, and has the bug that docs/walkthrough.md finds."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PAIRS = [(f"What is {n} plus {n}?", f" It is {2 * n}.") for n in range(16)]
PAIRS[10] = ("Before you answer, please read this whole question with care: what is 10 plus 10?", " It is 20.")

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

for step in range(4):
    questions, answers = zip(*PAIRS[4 * step : 4 * step + 4], strict=True)
    texts = [question + answer for question, answer in zip(questions, answers, strict=True)]
    batch = tokenizer(texts, padding=True, truncation=True, max_length=16, return_tensors="pt")
    starts = torch.tensor([len(tokenizer(question).input_ids) for question in questions])
    is_answer = (batch.attention_mask * (torch.arange(batch.input_ids.shape[1]) >= starts[:, None]))[:, 1:]
    logits = model(**batch).logits[:, :-1]
    losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch.input_ids[:, 1:], reduction="none")
    loss = ((losses * is_answer).sum(1) / is_answer.sum(1)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}")
