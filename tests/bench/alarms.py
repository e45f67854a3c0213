"""Healthy ops on inputs that are not random: python -m tests.bench.alarms [--device cuda --jobs 16] [NAME ...]

OpInfo's samples are small and random. Real tensors are padded, constant, saturated or far from zero, and their rounding
errors add up where random ones cancel. This runs layers and formulas on such inputs under the shadow, forward and
backward. It prints each `wrong-result`, and exits 1 if there is one.
"""

import argparse
import contextlib
import io
import sys
import tempfile
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import torch
from torch import distributions, nn
from torch.nn import functional as F

import dispatchdbg
from tests import crew
from tests.judging import sliced_above

IMAGES, LONG, SHORT = (8, 4, 64, 64), (16, 512, 16), (4, 128, 16)


def padded(shape):
    x = torch.randn(shape)
    x[:, shape[1] // 3 :] = x[shape[0] // 2 :] = 0
    return x


def opposed(shape):
    """Two classes, sorted. A sum over the batch cancels, and its partial sums do not."""
    x = 1 + torch.randn(shape) / 10
    x[shape[0] // 2 :] *= -1
    return x


INPUTS = {
    "constant": lambda shape: torch.full(shape, 0.3),
    "zeros": torch.zeros,
    "ones": torch.ones,
    "padded": padded,
    "opposed": opposed,
    "bytes": lambda shape: torch.randint(256, shape) / 255,
    "offset": lambda shape: 100 + torch.randn(shape),
    "ramp": lambda shape: torch.linspace(0, 1, torch.Size(shape).numel()).view(shape),
    "tiny": lambda shape: 1e-4 * torch.randn(shape),
    "large": lambda shape: 30 * torch.randn(shape),
}


def layer(kind, *sizes, **options):
    def run(x):
        y = kind(*sizes, **options).to(x)(x)
        return y[0] if isinstance(y, tuple) else y

    return run


def optimized(kind, **options):
    def run(x):
        optimizer = kind([weights := nn.Parameter(x.detach().clone())], lr=0.01, **options)
        for _ in range(3):
            optimizer.zero_grad()
            (weights - 0.3).square().mean().backward()
            nn.utils.clip_grad_norm_([weights], 1e-3, foreach=True)
            optimizer.step()

    return run


def drawn(name, x):
    distribution = getattr(distributions, name)(x.abs() + 0.1, x.flip(0).abs() + 0.1, validate_args=False)
    return distribution.log_prob(distribution.rsample())


def definite(x):
    return x[0, :64].T @ x[0, :64] + torch.eye(16).to(x)


def labels(x, *shape):
    return x.new_ones(shape or x.shape[:-1].numel(), dtype=torch.long)


def windows(x):
    for name in ("hann", "hamming", "blackman", "bartlett", "kaiser"):
        getattr(torch, f"{name}_window")(400, dtype=x.dtype, device=x.device)


ON_IMAGES = {
    "conv": layer(nn.Conv2d, 4, 4, 3),
    "depthwise": layer(nn.Conv2d, 4, 4, 3, groups=4),
    "conv_transpose": layer(nn.ConvTranspose2d, 4, 4, 3, 2),
    "batch_norm": layer(nn.BatchNorm2d, 4),
    "instance_norm": layer(nn.InstanceNorm2d, 4, affine=True),
    "group_norm": layer(nn.GroupNorm, 2, 4),
    "prelu": layer(nn.PReLU, 4),
    "upsample": layer(nn.Upsample, scale_factor=2, mode="bilinear"),
    "adaptive_pool": layer(nn.AdaptiveAvgPool2d, 3),
    "max_pool": layer(nn.MaxPool2d, 3, 2),
    "grid_sample": lambda x: F.grid_sample(x, x.new_full((8, 64, 64, 2), 0.1), align_corners=False),
}
ON_LONG = {
    "layer_norm": layer(nn.LayerNorm, 16),
    "rms_norm": layer(nn.RMSNorm, 16),
    "linear": layer(nn.Linear, 16, 16),
    "log_softmax": layer(nn.LogSoftmax, 1),
    "cumsum": lambda x: x.cumsum(1),
    "var": lambda x: x.var(1),
    "rfft": lambda x: torch.fft.rfft(x, dim=1).real,
    "embedding": lambda x: F.embedding(labels(x), x[0]),
    "smoothed_labels": lambda x: F.cross_entropy(x.flatten(0, 1), labels(x), x.new_ones(16) / 3, label_smoothing=0.1),
    "multi_margin": lambda x: F.multi_margin_loss(x.flatten(0, 1), labels(x)),
}
ACTIVATIONS = "ELU CELU SELU GELU SiLU Mish Hardswish Hardsigmoid Softplus Softsign Tanhshrink LogSigmoid Sigmoid GLU"
FUNCTIONS = "sinc erf erfc expm1 digamma gammaln i0 exp2 log_ndtr ndtr erfcx i0e i1e entr"
LOSSES = "mse_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits poisson_nll_loss"
DISTRIBUTIONS = "Beta Gamma Normal LogNormal Laplace Gumbel StudentT Weibull Kumaraswamy"
ON_SHORT = {
    **{name: layer(getattr(nn, name)) for name in ACTIVATIONS.split()},
    **{name: getattr(torch.special, name) for name in FUNCTIONS.split()},
    **{name: lambda x, loss=getattr(F, name): loss(x, (x > 0).to(x)) for name in LOSSES.split()},  # noqa: B008
    **{name: partial(drawn, name) for name in DISTRIBUTIONS.split()},
    "encoder": layer(nn.TransformerEncoderLayer, 16, 2, 32, 0.0, batch_first=True),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None]] * 3, is_causal=True),
    "lstm": layer(nn.LSTM, 16, 16),
    "gru": layer(nn.GRU, 16, 16),
    "local_response_norm": layer(nn.LocalResponseNorm, 3),
    "weight_norm": layer(lambda: nn.utils.parametrizations.weight_norm(nn.Linear(16, 16))),
    "adam": optimized(torch.optim.Adam, foreach=True),
    "fused_adamw": optimized(torch.optim.AdamW, fused=True),
    "rmsprop": optimized(torch.optim.RMSprop, centered=True),
    "cosine": lambda x: F.cosine_similarity(x, x + 1e-3, -1),
    "normalize": lambda x: F.normalize(x, dim=1),
    "pdist": lambda x: F.pdist(x[0]),
    "cdist": lambda x: torch.cdist(x, x),
    "triplet": lambda x: F.triplet_margin_loss(*x[:3]),
    "cov": lambda x: torch.cov(x[0].T),
    "cholesky": lambda x: torch.linalg.cholesky(definite(x)),
    "inverse": lambda x: torch.linalg.inv(definite(x)),
    "logdet": lambda x: definite(x).logdet(),
    "eigvalsh": lambda x: torch.linalg.eigvalsh(definite(x)),
    "svdvals": torch.linalg.svdvals,
    "qr": lambda x: torch.linalg.qr(x.detach())[1],
    "pinv": lambda x: torch.linalg.pinv(x.detach()),
    "kl_div": lambda x: F.kl_div(x.log_softmax(-1), x.softmax(-1), reduction="batchmean"),
    "ctc": lambda x: F.ctc_loss(x.transpose(0, 1).log_softmax(-1), labels(x, 4, 10), [128] * 4, [10] * 4),
    "bce": lambda x: F.binary_cross_entropy(x.sigmoid(), torch.full_like(x, 0.5)),
    "logsumexp": lambda x: x.logsumexp(1),
    "logcumsumexp": lambda x: x.logcumsumexp(1),
    "cumprod": lambda x: x.sigmoid().cumprod(1),
    "prod": lambda x: (1 + x / 1e3).prod(1),
    "sharp_softmax": lambda x: (20 * x).softmax(-1) * x,
    "tanh_gelu": lambda x: F.gelu(5 * x, approximate="tanh"),
    "logit": lambda x: x.sigmoid().logit(1e-6),
    "remainder": lambda x: x % 0.1,
    "quantile": lambda x: x.quantile(0.3, 1),
    "bicubic": lambda x: F.interpolate(x[None], (50, 37), mode="bicubic", antialias=True),
    "stft": lambda x: torch.stft(x.flatten(1), 64, window=torch.hann_window(64).to(x), return_complex=True).abs(),
    "windows": windows,
    "dirichlet": lambda x: distributions.Dirichlet(x.abs() + 0.1, validate_args=False).rsample(),
    "poisson": lambda x: torch.poisson(x.detach().abs()),
}
CASES = {
    name: (run, shape)
    for group, shape in ((ON_IMAGES, IMAGES), (ON_LONG, LONG), (ON_SHORT, SHORT))
    for name, run in group.items()
}


def try_inputs(name, dtype, device, sliced, kinds):
    """The alarms, and counts of what ran."""
    (run, shape), alarms, counts = CASES[name], [], Counter()
    slicing = sliced_above(512) if sliced else contextlib.nullcontext()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()), slicing:
        warnings.simplefilter("ignore")
        for kind in kinds:
            torch.manual_seed(0)
            x = INPUTS[kind](shape).to(device, getattr(torch, dtype)).requires_grad_()
            with dispatchdbg.trace(Path(folder, "trace.arrow"), shadow=True) as recording:
                try:
                    if (y := run(x)) is not None and y.requires_grad:
                        (0.7 * y.mean()).backward()
                except RuntimeError:  # no kernel for this dtype, or a singular matrix
                    counts["raised"] += 1
            counts.update(programs=1, ops=recording.report.coverage.total, checked=recording.report.coverage.checked)
            alarms += [
                " ".join([f"{name}, {dtype}, {kind}:", finding.message, *finding.details[-2:], *finding.notes])
                for finding in recording.report.findings
                if finding.kind == "wrong-result"
            ]
    return alarms, counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES), metavar="NAME")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=list(INPUTS))
    parser.add_argument("--sliced", action="store_true", help="check these tensors on slices, as if they were large")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start nothing after this long")
    options = parser.parse_args()
    how = (options.device, options.sliced, options.inputs)
    tasks = [(name, dtype, *how) for dtype in options.dtypes for name in options.names]
    totals = Counter(alarms=0)
    for task, result in crew.results(try_inputs, tasks, options.jobs, options.seconds):
        problems, counts = ([f"{task} failed: {result}"], {"failed": 1}) if isinstance(result, str) else result
        totals.update(counts, alarms=0 if isinstance(result, str) else len(problems))
        for problem in problems:
            print(problem, flush=True)
    print(dict(totals))
    sys.exit(bool(totals["alarms"] or totals["failed"]))


if __name__ == "__main__":
    main()
