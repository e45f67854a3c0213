"""A NaN or Inf that decides indices, integers, an evaluation loss or an optimizer's state. The GPU runs these too."""

import io
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dispatchdbg
from tests.unit.test_non_finite import check_fault, report_of
from tests.unit.test_non_finite_limits import examined

FAULTS, HARMLESS = [], []


def cases(program, op, says, roles, variants):
    """Each variant is a way to go on from the value, which `program` takes as `then`."""
    for name, then in variants.items():
        FAULTS.append(pytest.param(program, then, op, says, roles, id=f"{program.__name__}-{name}"))


def labels(like, last=1):
    return torch.tensor([0, 1, 2, last], device=like.device)


def real_rows(like):
    return torch.arange(4, device=like.device) < 3


def last_row_is_nan(device, bad, then):
    features = torch.rand(4, 8, device=device)
    features[3] = 0 if bad else 1
    unit = features / features.norm(dim=1, keepdim=True)  # culprit
    then(unit @ torch.randn(8, 5, device=device))


def after_a_prompt(logits):
    ids = torch.ones(4, 9, dtype=torch.long, device=logits.device)
    torch.cat([ids, logits.argmax(-1, keepdim=True)], -1)[:, 9:].tolist()


def into_a_buffer(logits):
    ids = torch.ones(4, 9, dtype=torch.long, device=logits.device)
    logits[:, 2] = -math.inf
    ids[:, 5] = logits.argmax(-1)
    ids[:, 4:].tolist()


def embedded(logits):
    return nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5)).to(logits.device)(logits.argmax(1))


cases(
    last_row_is_nan,
    "div",
    "0 by 0",
    ("decision", "use"),
    {
        "tolist": lambda x: x.argmax(1).tolist(),
        "numpy": lambda x: x.argmin(1).cpu().numpy(),
        "print": lambda x: repr(x.max(1).indices),
        "one_by_one": lambda x: [index.item() for index in x.argmax(1)],
        "accuracy": lambda x: (x.argmax(1) == labels(x)).float().mean().item(),
        "mask_keeps_it": lambda x: (x.argmax(1).eq(labels(x)) & (labels(x) > -1)).sum().item(),
        "ranking": lambda x: x[:, 0].argsort(descending=True)[:2].tolist(),
        "topk": lambda x: x.topk(2).indices.tolist(),
        "after_a_prompt": after_a_prompt,
        "into_a_buffer": into_a_buffer,
        "embedding": lambda x: embedded(x).square().mean().backward(),
        "image": lambda x: x.mul(255).clamp(0, 255).to(torch.uint8).cpu().numpy(),
        "saved": lambda x: torch.save(torch.empty_like(x, dtype=torch.int8).copy_(x), io.BytesIO()),
    },
)


def constant_feature(device, bad, then):
    features = torch.rand(4, 8, device=device)
    features[:, 0] *= not bad
    then((features / features.std(0)) @ torch.randn(8, device=device))  # culprit


cases(
    constant_feature,
    "div",
    "0 by 0",
    ("decision", "use"),
    {"accuracy": lambda x: ((x > 0) == labels(x)).float().mean().item(), "labels": lambda x: x.ge(0.5).long().tolist()},
)


def logits_overflow(device, bad, then):
    then(torch.arange(12.0, device=device).view(3, 4).half() * (7777 if bad else 7))  # culprit


cases(
    logits_overflow,
    "mul",
    "overflowed float16",
    ("decision", "use"),
    {"argmax": lambda x: x.argmax(1).tolist(), "cast": lambda x: x.long().tolist()},
)


def masked_logits(device):
    return torch.randn(4, 5, device=device).masked_fill(torch.arange(5, device=device) == 4, -math.inf)


def label_is_masked(device, bad, then):
    logits = masked_logits(device)
    with torch.inference_mode():
        then(F.cross_entropy(logits, labels(logits, 4 if bad else 1)))  # culprit


def label_is_masked_in_a_loss_by_hand(device, bad, then):
    logits = masked_logits(device)
    then(-logits.log_softmax(1).gather(1, labels(logits, 4 if bad else 1)[:, None]).mean())  # culprit


def label_has_probability_0(device, bad, then):
    logs = masked_logits(device).softmax(1).log()  # culprit
    then(F.nll_loss(logs, labels(logs, 4 if bad else 1)))


READS = {
    "item": lambda loss: loss.item(),
    "print": repr,
    "accumulated": lambda loss: torch.zeros_like(loss).add_(loss).exp().cpu().numpy(),
    "stacked": lambda loss: torch.stack([torch.ones_like(loss), loss]).tolist(),
}
cases(label_is_masked, "nll_loss_forward", "masked positions", ("mask", "host"), READS)
cases(label_is_masked_in_a_loss_by_hand, "mean", "masked positions", ("mask", "host"), {"item": READS["item"]})
cases(label_has_probability_0, "log", "logarithm of 0", ("host",), {"stacked": READS["stacked"]})


def gradient_spikes(device, bad, then):
    make, scales = then
    weight = nn.Parameter(torch.ones(4, device=device))
    optimizer = make([weight])
    for scale in scales:
        weight.grad = torch.full_like(weight, scale if bad else 1)
        optimizer.step()  # culprit


cases(
    gradient_spikes,
    "addcmul_ or _foreach_addcmul_ or _fused_adamw_",
    "overflowed float32",
    ("state",),
    {
        "adam": (torch.optim.Adam, (1, 1e22, 1)),
        "last_step": (lambda weights: torch.optim.RMSprop(weights, foreach=True), (1, 1e22)),
        "only_step": (torch.optim.Adagrad, (1e22,)),
        "fused": (lambda weights: torch.optim.AdamW(weights, fused=True), (1, 1e22, 1)),
    },
)


def harmless(program):
    HARMLESS.append(program)
    return program


def mask_every_way(logits):
    real, chosen = real_rows(logits), logits.argmax(1)
    for kept in (chosen[:3], chosen[real], chosen * real, chosen.where(real, -1), chosen.masked_fill(~real, -1)):
        kept.tolist()
    chosen.cpu()[:3].numpy()
    logits[:3].argmax(1).tolist()
    torch.stack([chosen, chosen], 1)[:3].tolist()
    for ignored in (-100, 255):
        (chosen == labels(logits, ignored)).sum().item()
    ((chosen == labels(logits)) & real).sum().item()
    (chosen.float()[None] @ real.float()[:, None]).item()
    assert chosen.max() < 5
    (embedded(logits) * real[:, None]).sum().backward()
    (embedded(logits) + real.float().log()[:, None]).amax().item()
    F.cross_entropy(embedded(logits), labels(logits, -100)).backward()
    logits.long().masked_fill(logits.isnan(), 0).tolist()
    chosen[3:] = 0
    chosen.tolist()
    logits.topk(2).indices[:3].tolist()


@harmless
def padding_is_thrown_away(device):
    last_row_is_nan(device, True, mask_every_way)


@harmless
def infinities_have_their_place_in_an_order(device):
    masked = masked_logits(device)
    scaled = masked.half().clamp(min=torch.finfo(torch.half).min) / 0.7
    for scores in (masked, masked.softmax(1).log(), scaled):
        scores.argmax(1).tolist()
        scores.topk(5).indices.tolist()
    distances = torch.tensor([[1.0, 321.0], [432.0, 2.0]], device=device).half() ** 2
    distances.argmin(1).tolist()
    (-distances).argmax(1).tolist()


@harmless
def markers_are_cast_and_sorted(device):
    values = torch.tensor([1.0, math.nan, 3.0], device=device)
    values.isnan().long().sum().item()
    values.abs().argsort().tolist()
    values.round().long()[~values.isnan()].tolist()


@harmless
def logarithmic_buckets(device):
    distances = torch.arange(8, device=device)
    buckets = distances.log2().long()
    buckets.clamp(min=0).tolist()
    torch.where(distances < 2, distances, buckets).tolist()


@harmless
def scores_and_best_losses_are_no_losses(device):
    logits = masked_logits(device)
    logits.log_softmax(1).gather(1, labels(logits, 4)[:, None]).sum().item()
    losses = F.cross_entropy(logits, labels(logits, 4), reduction="none")
    np.mean(losses.cpu().numpy()[:3])
    best = torch.full((1,), math.inf, device=device)
    (losses[:3].mean() - best).mean().item()
    repr(best)


class TrustRatio(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        (weight,) = self.param_groups[0]["params"]
        state = self.state[weight] = self.state[weight] or {"scratch": torch.zeros_like(weight)}
        state["least"] = state.get("least", torch.full_like(weight, math.inf)) * 2
        for ratio in (weight / weight.grad, state["scratch"].copy_(weight).div_(weight.grad)):
            weight -= ratio.add_(1).clamp(max=0.1)


@harmless
def temporaries_of_a_step(device):
    for scales in ((0,), (0, 0)):
        gradient_spikes(device, True, (lambda weights: TrustRatio(weights, {}), scales))


def check_harmless(path, program, device):
    assert not report_of(path, program, device=device).findings
    assert not examined(path).inconclusive_reasons


@pytest.mark.parametrize(("program", "then", "op", "says", "roles"), FAULTS)
def test_fault_is_found_and_its_twin_is_clean(path, program, then, op, says, roles):
    check_fault(path, program, op, says, roles, "cpu", then)


@pytest.mark.parametrize("program", HARMLESS)
def test_harmless_values_are_no_finding_and_no_doubt(path, program):
    check_harmless(path, program, "cpu")


def padded_sequences(device):
    real = torch.arange(4, device=device) < torch.tensor([[4], [2]], device=device)
    scores = torch.randn(2, 4, 4, device=device).masked_fill(~(real[:, :, None] & real[:, None]), -math.inf)
    (scores.softmax(-1) @ torch.randn(4, 7, device=device)).argmax(-1).tolist()


def some_scores_are_nan(device):
    last_row_is_nan(device, True, lambda x: (x > 0).tolist())


@pytest.mark.parametrize("program", [padded_sequences, some_scores_are_nan])
def test_what_the_program_may_drop_in_python_is_neither_blamed_nor_clean(path, program):
    with dispatchdbg.trace(path, shadow=True) as recording:
        program("cpu")
    assert recording.report.verdict == "inconclusive"
