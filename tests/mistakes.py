"""Ordinary mistakes. Each runs well if `faulty` is false, and the lines that its report must name end in `# named`."""

import contextlib
import inspect
import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dispatchdbg

MISTAKES = []


def mistake(says):
    return lambda work: MISTAKES.append(pytest.param(work, says, id=work.__name__)) or work


def check(path, work, says, device):
    """The finding is on the line that ends in `# culprit`."""
    with dispatchdbg.trace(path) as recording:
        work(device, False)
    assert not recording.report.findings
    with pytest.raises((RuntimeError, ValueError, AssertionError)), dispatchdbg.trace(path) as recording:
        work(device, True)
    (finding,) = recording.report.findings
    source, first = inspect.getsourcelines(work)
    marked = {mark: {n for n, text in enumerate(source, first) if f"# {mark}" in text} for mark in ("culprit", "named")}
    assert (finding.kind, {finding.line}) == ("op-error", marked["culprit"]), recording.report
    assert marked["named"] <= {place.line for place in finding.related}, recording.report
    assert re.search(says, str(recording.report)), recording.report
    return finding


@mistake(r"aten.add_.Tensor overwrote float32\[4, 8\], which SigmoidBackward0 had saved")
def residual_in_place(device, faulty):
    x = torch.randn(4, 8, device=device, requires_grad=True)
    harmless = (x * 2).relu_()
    hidden = harmless.sigmoid()  # named
    hidden = hidden if faulty else hidden.clone()
    hidden += x  # culprit
    (hidden * 3).add_(1).sum().backward()  # named


@mistake(r"overwrote .*weight.*(?s:.*)every backward before the step")
def stepped_before_backward(device, faulty):
    generator, critic = nn.Linear(4, 4, device=device), nn.Linear(4, 1, device=device)
    optimizer = torch.optim.Adam(critic.parameters())
    score = critic(generator(torch.randn(3, 4, device=device))).mean()  # named
    score.backward(retain_graph=True)
    if faulty:
        optimizer.step()  # culprit
    (-score).backward()  # named


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = x.clone().exp_()
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


@mistake("which ExpBackward had saved")
def slice_of_a_custom_result(device, faulty):
    y = Exp.apply(torch.randn(4, 3, device=device, requires_grad=True))  # named
    y = y if faulty else y.clone()
    y[:, 0] = 0  # culprit
    y.sum().backward()


@mistake("overwrote float32")
def saved_through_a_view(device, faulty):
    y = torch.randn(4, 3, device=device, requires_grad=True) * 2
    y[:, :2].sigmoid_()  # named
    y = y if faulty else y.clone()
    y[:, :2] *= 2  # culprit
    y.sum().backward()


@mistake(r"`mat1` is float64 because of this line(?s:.*)promoted float32\[4, 8\] to float64")
def float64_statistics(device, faulty):
    means = torch.from_numpy(np.zeros(8, np.float64 if faulty else np.float32))  # named
    features = torch.randn(4, 8, device=device) - means.to(device)  # named
    features = features.relu() * 2
    nn.Linear(8, 2, device=device)(features)  # culprit


@mistake(r"torch raised (?s:.*)`mask` is float64")
def mask_of_a_composite(device, faulty):
    mask = torch.zeros(5, 5, dtype=torch.float64 if faulty else torch.float32, device=device)  # named
    q = torch.randn(1, 2, 5, 8, device=device)
    F.scaled_dot_product_attention(q, q, q, attn_mask=mask)  # culprit


@mistake(r"`input` is float64")
def checked_in_python(device, faulty):
    series = torch.tensor(np.ones((5, 1, 3)), dtype=None if faulty else torch.float32)  # named
    nn.LSTM(3, 4, device=device)(series.to(device) / 2)  # culprit


@mistake(r"`target` is float32")
def labels_as_floats(device, faulty):
    labels = torch.zeros(4, dtype=None if faulty else torch.int64, device=device)  # named
    logits = torch.randn(4, 3, device=device)
    F.cross_entropy(logits, labels)  # culprit


@mistake(r"`mat1` has the size 36 because of aten.view(?s:.*)`mat2` has the size 16")
def flattened_too_large(device, faulty):
    head = nn.Linear(16 if faulty else 36, 2, device=device)  # named
    maps = F.max_pool2d(torch.randn(5, 4, 6, 6, device=device), 2)
    flat = maps.flatten(1)  # named
    head(flat.relu())  # culprit


@mistake(r"`target` has the size 4")
def shifted_on_one_side(device, faulty):
    tokens, logits = torch.zeros(5, dtype=torch.int64, device=device), torch.randn(5, 7, device=device)
    labels = tokens[int(faulty) :]  # named
    F.cross_entropy(logits, labels)  # culprit


@mistake(r"`input` had the shape \[4, 5, 7\] because of aten.slice")
def shifted_and_then_flattened(device, faulty):
    tokens, logits = torch.zeros(4, 6, dtype=torch.int64, device=device), torch.randn(4, 6, 7, device=device)
    logits = logits[:, int(faulty) :]  # named
    F.cross_entropy(logits.reshape(-1, 7), tokens.flatten())  # culprit


@mistake(r"`self` has the size 6(?s:.*)`mask` has the size 2")
def mask_not_unsqueezed(device, faulty):
    scores = torch.randn(2, 4, 6, 6, device=device)
    mask = torch.ones(2, 6, dtype=torch.bool, device=device)  # named
    scores.masked_fill(mask if faulty else mask[:, None, None], 0)  # culprit


@mistake(r"turned float32\[2, 3, 8, 8\] into float32\[2, 8, 8, 3\]")
def channels_last_by_permute(device, faulty):
    images = torch.randn(2, 3, 8, 8, device=device)
    images = images.permute(0, 2, 3, 1) if faulty else images  # named
    nn.Conv2d(3, 4, 1, device=device)(images * 2)  # culprit


@mistake(r"`input` has the shape \[\] because of aten.squeeze")
def batch_of_one_squeezed(device, faulty):
    logits = torch.randn(1, 1, device=device)
    logits = logits.squeeze() if faulty else logits.squeeze(1)  # named
    F.binary_cross_entropy_with_logits(logits, torch.ones(1, device=device))  # culprit


@mistake(r"`input` is uint8")
def pixels_not_converted(device, faulty):
    pixels = torch.zeros(1, 8, 8, 3, dtype=torch.uint8 if faulty else None, device=device)  # named
    nn.Conv2d(3, 4, 3, device=device)(pixels.permute(0, 3, 1, 2))  # culprit


@mistake(r"`mask` is float32")
def mask_of_floats(device, faulty):
    mask = torch.ones(4, 4, dtype=None if faulty else torch.bool, device=device)  # named
    torch.randn(4, 4, device=device).masked_fill(mask, 0)  # culprit


@mistake(r"`hx` has the size 8(?s:.*)`input` has the size 5 because of aten.split")
def short_last_batch(device, faulty):
    hidden, gru = torch.zeros(1, 8, 4, device=device), nn.GRU(3, 4, batch_first=True, device=device)  # named
    for batch in torch.randn(13 if faulty else 16, 5, 3, device=device).split(8):  # named
        gru(batch, hidden)  # culprit


@mistake(r"`input` has the size 10 because of aten.randn")
def norm_over_the_sequence(device, faulty):
    tokens = torch.randn(4, 10 if faulty else 32, 16, device=device)  # named
    nn.BatchNorm1d(32, device=device)(nn.Linear(16, 32, device=device)(tokens))  # culprit


@mistake(r"`(self|other)` is on cpu because of aten.arange")
def table_left_on_the_host(device, faulty):
    other = "meta" if device == "cpu" else device
    positions = torch.arange(6.0, device="cpu" if faulty else other)  # named
    scaled = positions / 6
    torch.ones(2, 6, device=other) + scaled  # culprit


def keep_graphs(device, faulty, steps, width=256):
    """A validation loss that goes into a list with its graph, so each step's activations stay."""
    model = nn.Sequential(nn.Linear(64, width), nn.Tanh(), nn.Linear(width, 1)).to(device)
    optimizer, x, losses = torch.optim.SGD(model.parameters(), 1e-6), torch.randn(256, 64, device=device), []
    for _ in range(steps):
        model(x).mean().backward()
        optimizer.step()
        with contextlib.nullcontext() if faulty else torch.no_grad():
            hidden = model[:2](x)  # grows
            losses.append(model[2](hidden).square().mean())  # kept
    return losses
