"""Fine-tune a DeBERTa-v3 classifier in float32, save it, and serve it from a text-classification pipeline."""

import os
import random
import tempfile

import torch
from transformers import BertTokenizer, DebertaV2Config, DebertaV2ForSequenceClassification, pipeline, set_seed

device = os.environ["DEV"]
set_seed(0)

words = "the a film plot cast was is very not quite good bad dull great slow funny and but".split()  # noqa: SIM905
vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
tokenizer = BertTokenizer(vocab={word: index for index, word in enumerate(vocabulary)})
config = DebertaV2Config(
    vocab_size=len(tokenizer),
    hidden_size=64,
    pooler_hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    relative_attention=True,
    position_buckets=16,
    pos_att_type=["p2c", "c2p"],
    norm_rel_ebd="layer_norm",
    share_att_key=True,
    position_biased_input=False,
    id2label={0: "negative", 1: "positive"},
)
model = DebertaV2ForSequenceClassification(config).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

for step in range(3):
    texts = [" ".join(random.choices(words, k=random.randint(4, 16))) for _ in range(8)]
    batch = tokenizer(texts, padding=True, return_tensors="pt").to(device)
    loss = model(**batch, labels=torch.tensor([int("good" in text) for text in texts], device=device)).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.3g}")

with tempfile.TemporaryDirectory() as folder:
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    classify = pipeline("text-classification", model=folder, tokenizer=tokenizer, device=device)
    for result in classify(["the film was great", "a very slow plot but the cast is good", "dull"], batch_size=2):
        print(result["label"], f"{result['score']:.3g}")
