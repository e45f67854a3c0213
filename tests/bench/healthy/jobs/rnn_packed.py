# unchecked: rnn-dropout
"""Train a bidirectional LSTM and a GRU on packed sequences, with dropout between their layers."""

import os

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

device = os.environ["DEV"]
torch.manual_seed(0)


class Classifier(nn.Module):
    def __init__(self, kind, bidirectional):
        super().__init__()
        self.embedding = nn.Embedding(100, 32, padding_idx=0)
        self.rnn = kind(32, 64, num_layers=2, dropout=0.3, batch_first=True, bidirectional=bidirectional)
        self.head = nn.Linear(128 if bidirectional else 64, 4)

    def forward(self, tokens, lengths):
        packed = pack_padded_sequence(self.embedding(tokens), lengths, batch_first=True, enforce_sorted=False)
        hidden, _ = pad_packed_sequence(self.rnn(packed)[0], batch_first=True)
        return self.head(hidden.sum(1) / lengths.to(hidden.device)[:, None])


lengths = torch.tensor([3, 6, 2, 5])
tokens = pad_sequence([torch.randint(1, 100, (n,)) for n in lengths.tolist()], batch_first=True).to(device)
labels = torch.randint(4, (4,)).to(device)

for kind, bidirectional in ((nn.LSTM, True), (nn.GRU, False)):
    model = Classifier(kind, bidirectional).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(2):
        loss = F.cross_entropy(model(tokens, lengths), labels)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        print(f"{kind.__name__} step {step} loss {loss.item():.3g}")
