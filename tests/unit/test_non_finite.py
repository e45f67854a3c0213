"""Each fault is a function whose `bad` argument turns it into its healthy twin. The GPU tests run them too."""

import contextlib
import inspect
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn

import dispatchdbg

FAULTS, HARMLESS = [], []


def fault(op, says, *roles):
    def register(program):
        FAULTS.append(pytest.param(program, op, says, roles, id=program.__name__))
        return program

    return register


def harmless(program):
    HARMLESS.append(program)
    return program


def report_of(path, program, *arguments, device="cpu"):
    """A program that is a generator is traced from its `yield` on."""
    torch.manual_seed(0)
    steps = program(device, *arguments) if inspect.isgeneratorfunction(program) else None
    if steps:
        next(steps)
    expected = pytest.raises(program.raises) if hasattr(program, "raises") and any(arguments) else None
    with expected or contextlib.nullcontext(), dispatchdbg.trace(path) as recording:
        next(steps, None) if steps else program(device, *arguments)
    return recording.report


def raises(error):
    return lambda program: setattr(program, "raises", error) or program


def check_fault(path, program, op, says, roles, device, *arguments):
    findings = report_of(path, program, True, *arguments, device=device).findings
    assert [finding.kind for finding in findings] == ["non-finite"], findings
    (finding,) = findings
    lines, first = inspect.getsourcelines(program)
    (line,) = [number for number, text in enumerate(lines, first) if text.rstrip().endswith("# culprit")]
    assert finding.op.split(".")[1] in op.split(" or "), finding
    assert finding.line == line, finding
    assert says in finding.message, finding
    assert set(roles) <= {place.role for place in finding.related}, finding
    assert finding.help, finding
    assert not report_of(path, program, False, *arguments, device=device).findings


def leaf(device, *values):
    return torch.tensor(values, device=device, requires_grad=True)


@fault("div", "in the backward of aten.sqrt", "gradient")
def sqrt_at_zero(device, bad):
    x = leaf(device, 0.0, 1.0)
    root = (x * x + (0 if bad else 1e-8)).sqrt()  # culprit
    root.sum().backward()


@fault("rsqrt", "in the backward of aten.acos", "gradient")
def acos_at_one(device, bad):
    angle = leaf(device, 0.5, 1.0 if bad else 0.9).acos()  # culprit
    angle.sum().backward()


@fault("pow", "0 to a negative power", "gradient")
def power_under_autograd_grad(device, bad):
    x = leaf(device, 0.0 if bad else 2.0, 1.0)
    root = x**0.5  # culprit
    torch.autograd.grad(root.sum(), x)


@fault("exp", "overflowed float32", "nan", "gradient")
def where_masks_too_late(device, bad):
    x = leaf(device, -1.0, 120.0)
    curved = (x if bad else x.clamp(max=0)).exp()  # culprit
    torch.where(x < 0, curved, x).sum().backward()


@fault("log", "logarithm of 0", "nan", "loss")
def entropy_of_a_certain_outcome(device, bad):
    p = leaf(device, 0.0, 1.0)
    logs = (p + (0 if bad else 1e-9)).log()  # culprit
    (p * logs).sum().backward()


@fault("mm", "overflowed float16", "nan", "host")
def half_scores(device, bad):
    q = torch.full((4, 64), 40.0 if bad else 4.0, device=device).half()
    scores = q @ q.T  # culprit
    (scores + torch.full_like(scores, -math.inf).triu(1)).softmax(-1).sum().item()


@fault("_softmax", "fully masked", "mask", "loss")
def fully_masked_row(device, bad):
    scores = torch.randn(4, 4, device=device, requires_grad=True)
    hidden = torch.ones(4, 4, dtype=torch.bool, device=device).triu(0 if bad else 1)
    masked = scores.masked_fill(hidden, -math.inf)
    weights = masked.softmax(-1)  # culprit
    weights.square().sum().backward()


@fault("_softmax", "fully masked", "mask", "host")
def mask_from_before_the_trace(device, bad):
    mask = torch.full((4, 4), -math.inf, device=device).triu(0 if bad else 1)
    yield
    scores = torch.randn(2, 4, 4, device=device) + mask
    weights = scores.softmax(-1)  # culprit
    weights.sum().item()


@fault("mul", "0 by Inf", "host")
def mask_by_multiplying(device, bad):
    hidden = torch.ones(4, 4, device=device).triu(1)
    mask = hidden * (-math.inf if bad else -1e9)  # culprit
    mask.softmax(-1).sum().item()


@fault("nll_loss_forward", "masked positions", "mask", "loss")
def label_of_a_masked_class(device, bad):
    logits = torch.randn(2, 3, device=device, requires_grad=True)
    masked = logits.masked_fill(torch.arange(3, device=device) == 2, -math.inf)
    loss = F.cross_entropy(masked, torch.tensor([0, 2 if bad else 1], device=device))  # culprit
    loss.backward()


@fault("nll_loss_forward", "ignore_index", "loss")
def every_label_ignored(device, bad):
    logits = torch.randn(2, 3, device=device, requires_grad=True)
    loss = F.cross_entropy(logits, torch.tensor([-100, -100 if bad else 1], device=device))  # culprit
    loss.backward()


@fault("std", "1 element", "loss")
def spread_of_one(device, bad):
    x = torch.randn(1 if bad else 2, 3, device=device, requires_grad=True)
    spread = x.std(0)  # culprit
    (x / spread).sum().backward()


@fault("mean", "empty", "host")
def mean_of_nothing(device, bad):
    x = torch.arange(4.0, device=device)
    x[x > (5 if bad else 1)].mean().item()  # culprit


@fault("_ctc_loss", "no alignment", "loss")
def target_too_long(device, bad):
    scores = torch.randn(3, 2, 5, device=device, requires_grad=True).log_softmax(-1)
    targets = torch.tensor([[1, 1, 1], [1, 2, 3]], device=device)
    loss = F.ctc_loss(scores, targets, (3, 3), (3, 2), zero_infinity=not bad)  # culprit
    loss.backward()


def adam_in_half(device, bad, foreach):
    sound, starved = (nn.Parameter(torch.ones(4, device=device).half()) for _ in range(2))
    optimizer = torch.optim.Adam([sound, starved], eps=1e-8 if bad else 1e-4, foreach=foreach)
    (sound.sum() + starved[0]).backward()
    return optimizer


@fault("addcdiv_", "0 by 0", "parameter")
def eps_underflows(device, bad):
    adam_in_half(device, bad, foreach=False).step()  # culprit


@fault("_foreach_addcdiv_", "0 by 0", "parameter")
def eps_underflows_in_a_list(device, bad):
    adam_in_half(device, bad, foreach=True).step()  # culprit


@fault("mse_loss", "overflowed float32", "loss", "parameter")
def learning_rate_too_high(device, bad):
    model, x = nn.Linear(8, 8).to(device), torch.randn(16, 8, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e4 if bad else 0.1, momentum=0.5)
    for _ in range(16):
        optimizer.zero_grad()
        predicted = model(x)
        loss = F.mse_loss(predicted, x)  # culprit
        loss.backward()
        optimizer.step()


@fault("_foreach_sqrt", "negative", "host")
def one_element_of_a_list(device, bad):
    ignored = torch.full((2,), -1.0, device=device).log()
    roots = torch._foreach_sqrt([ignored, torch.full((2,), -1.0 if bad else 1.0, device=device)])  # culprit
    torch._foreach_mul_(roots, 2)
    roots[1].sum().item()


@fault("sqrt_", "negative", "host")
def one_row_of_a_buffer(device, bad):
    rows = torch.full((3, 4), -1.0, device=device)
    rows[0].log_()
    rows[1].add_(0 if bad else 2).sqrt_()  # culprit
    rows.view(-1)[4:].sum().item()


@fault("sqrt_", "negative", "host")
def one_column_of_a_buffer(device, bad):
    rows = torch.full((3, 4), -1.0, device=device)
    rows[:, 0].log_()
    rows[:, 1].add_(0 if bad else 2).sqrt_()  # culprit
    rows[:, 1:].sum().item()


@fault("addmm", "from outside the trace", "loss")
def missing_value_in_the_data(device, bad):
    data = np.ones((4, 3), np.float32)
    data[2, 1] = np.nan if bad else 0
    model, batch = nn.Linear(3, 1).to(device), torch.from_numpy(data).to(device)
    yield
    model(batch[:2]).sum().backward()
    predicted = model(batch[2:])  # culprit
    predicted.sum().backward()


@fault("log", "negative", "host")
def cleaned_data_is_not_to_blame(device, bad):
    data = torch.tensor([math.nan, -1.0 if bad else 1.0], device=device).bfloat16()
    yield
    data.nan_to_num_(1.0)
    data.log().sum().item()  # culprit


@fault("fill_ or full", "passed it as a scalar", "host")
def placeholder_in_a_total(device, bad):
    scores = torch.full((3,), math.nan, device=device)  # culprit
    scores[: 2 if bad else 3] = 1
    scores.mean().item()


@fault("div", "overflowed float16", "nan", "host")
def overflow_beside_a_filter(device, bad):
    logits = torch.arange(8.0, device=device).half()
    kept = logits.masked_fill(logits < 4, -math.inf)
    sharp = kept / (1e-4 if bad else 0.5)  # culprit
    sharp.float().softmax(-1).sum().item()


@fault("sqrt", "negative", "check")
@raises(ValueError)
def distribution_refuses_it(device, bad):
    scale = torch.full((3,), -1.0 if bad else 1.0, device=device).sqrt()  # culprit
    torch.distributions.Normal(torch.zeros(3, device=device), scale, validate_args=True)


@fault("log", "negative", "symptom")
@raises(RuntimeError)
def solver_refuses_it(device, bad):
    diagonal = torch.full((3,), -2.0 if bad else 2.0, device=device).log()  # culprit
    torch.linalg.cholesky(diagonal.diag())


def train_scaled(device, loss_of, *, steps=3, clip=False, looks=True, **options):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**30, backoff_factor=2.0**-12)
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = loss_of(model(torch.randn(4, 8, device=device)).float())
        scaler.scale(loss).backward()
        if clip:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        if looks:
            scaler.step(optimizer)
            scaler.update()


@fault("log", "negative", "loss")
def nan_loss_under_a_scaler(device, bad):
    train_scaled(device, lambda out: (out if bad else out.abs() + 1).log().mean())  # culprit


@fault("div", "divided by zero", "gradient")
def singular_gradient_under_a_scaler(device, bad):
    train_scaled(device, lambda out: (out * 0 + (0 if bad else 1)).sqrt().mean())  # culprit


@harmless
def scaler_skips(device):
    train_scaled(device, torch.mean)


@harmless
def scaler_with_clipping(device):
    train_scaled(device, torch.mean, clip=True, foreach=True)


@harmless
def scaler_with_a_fused_optimizer(device):
    train_scaled(device, torch.mean, clip=True, fused=True)
    train_scaled(device, torch.mean, fused=True)


@harmless
def scaler_has_not_looked_yet(device):
    train_scaled(device, torch.mean, steps=1, looks=False)


@harmless
def trace_begins_after_a_scaled_backward(device):
    weight = nn.Parameter(torch.ones(3, device=device))
    optimizer, scaler = torch.optim.SGD([weight]), torch.amp.GradScaler(device, init_scale=2.0**30)
    scaler.scale(weight.half().sum().float()).backward()
    yield
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_([weight], 1.0).item()
    scaler.step(optimizer)


@harmless
def masked_attention(device):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True).to(device)
    mask = nn.Transformer.generate_square_subsequent_mask(5, device=device)
    x = torch.randn(2, 5, 8, device=device)
    layer(x, src_mask=mask).sum().backward()
    layer.self_attn(x, x, x, attn_mask=mask)[0].sum().backward()
    torch.utils.checkpoint.checkpoint(layer, x, mask, use_reentrant=False).sum().backward()
    mask.cpu().tolist()


@harmless
def filtered_sampling(device):
    logits = torch.randn(2, 10, device=device)
    logits[logits < logits.topk(3).values[:, -1:]] = -math.inf
    torch.multinomial((logits / 0.7).softmax(-1), 1).tolist()
    logits.log_softmax(-1).cpu()
    logits.min().item()


@harmless
def logarithm_as_a_mask(device):
    scores = torch.randn(4, 4, device=device, requires_grad=True)
    masked = scores + torch.ones(4, 4, device=device).tril().log()
    masked.softmax(-1).square().sum().backward()
    masked[0, 3].item()
    masked.detach().cpu()


@harmless
def sentinels(device):
    best = torch.tensor(math.inf, device=device)
    best.item()
    torch.minimum(best, torch.ones((), device=device)).item()
    unknown = torch.full((3,), math.nan, device=device)
    unknown[0].item()
    unknown.cpu()
    math.isnan((unknown * 2)[1].item())


@harmless
def missing_labels(device):
    labels = torch.tensor([1.0, math.nan])
    yield
    scaled = labels.to(device) * 2 + 1
    known = ~scaled.isnan()
    F.mse_loss(leaf(device, 0.0, 0.0)[known], scaled[known]).backward()
    math.isnan(scaled[1].item())
    scaled.cpu()


@harmless
def loss_scaling_by_hand(device):
    weight = nn.Parameter(torch.ones(3, device=device))
    optimizer = torch.optim.SGD([weight])
    for scale in (2.0**20, 2.0**10):
        optimizer.zero_grad()
        (weight.half().sum().float() * scale).backward()
        if weight.grad.isfinite().all():
            optimizer.step()


@harmless
def masked_policy(device):
    logits = torch.randn(3, 5, device=device, requires_grad=True)
    policy = torch.distributions.Categorical(logits=logits.masked_fill(torch.arange(5, device=device) == 2, -math.inf))
    (policy.log_prob(policy.sample()) + policy.entropy()).mean().backward()


@harmless
def beam_search(device):
    scores = torch.full((4,), -math.inf, device=device)
    scores[0] = 0
    for _ in range(3):
        scores = (scores[:, None] + torch.randn(4, 2, device=device).log_softmax(-1)).flatten().topk(4).values
        scores.tolist()
        scores[-1].item()


@harmless
def masked_away(device):
    counts = torch.arange(3.0, device=device)
    ratios = counts / counts
    torch.where(counts > 0, ratios, 0).sum().item()
    (ratios.nanmean() + ratios.nan_to_num().sum() + ratios[~ratios.isnan()].sum() + ratios[1:].sum()).item()
    ratios.cpu().nanmean()
    ratios[0] = 0
    ratios.sum().item()


@harmless
def gradient_is_cleaned(device):
    x, y = leaf(device, 0.0, 1.0), leaf(device, 0.0, 1.0)
    y.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
    (x.sqrt() + y.sqrt()).sum().backward()
    x.grad.nan_to_num_(0, 0, 0)
    torch.optim.SGD([x, y]).step()


@harmless
def norm_at_zero_has_a_subgradient(device):
    x = torch.zeros(2, 3, device=device, requires_grad=True)
    (x.norm(dim=1).sum() + x.std() + torch.cdist(x, x).sum() + F.normalize(x).sum() + x.pow(x + 2).sum()).backward()


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize(("program", "op", "says", "roles"), FAULTS)
def test_fault_is_found_and_its_twin_is_clean(path, program, op, says, roles):
    check_fault(path, program, op, says, roles, "cpu")


@pytest.mark.parametrize("program", HARMLESS)
def test_harmless_values_are_no_finding(path, program):
    assert not report_of(path, program).findings
