"""Small uses of the fused and library kernels that real models run, each with the ops that it must reach on CUDA."""

import itertools
import warnings
from functools import partial

import torch
from torch import nn
from torch.ao import quantization
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

aten = torch.ops.aten


def backward(*results):
    sum((result * torch.randn_like(result)).sum() for result in results).backward()


def leaf(*shape, device, dtype=torch.float32):
    return torch.randn(*shape, device=device, dtype=dtype, requires_grad=True)


def attention(device, backend=SDPBackend.FLASH_ATTENTION, dtype=torch.bfloat16, variant="plain", length=70):
    width = length if variant == "causal" else 48
    query = leaf(2, 4, length, 32, device=device, dtype=dtype)
    key, value = (leaf(2, 2 if variant == "grouped" else 4, width, 32, device=device, dtype=dtype) for _ in range(2))
    options = {
        "plain": {"scale": 0.3},
        "causal": {"is_causal": True},
        "grouped": {"enable_gqa": True},
        "dropout": {"dropout_p": 0.2},
        "masked": {
            "attn_mask": (torch.rand(2, 1, length, width, device=device) > 0.3).index_fill(
                2, torch.tensor(3, device=device), False
            )
        },
        "bias": {"attn_mask": leaf(2, 4, length, width, device=device, dtype=dtype)},
    }[variant]
    with sdpa_kernel(backend):
        backward(F.scaled_dot_product_attention(query, key, value, **options))
        with torch.no_grad():
            F.scaled_dot_product_attention(query.detach(), key.detach(), value.detach(), **options)


def recurrent(device, kind=nn.LSTM, dtype=torch.float32, packed=False, **options):
    net = kind(12, 16, num_layers=2, batch_first=True, **options).to(device, dtype)
    x = leaf(3, 7, 12, device=device, dtype=dtype)
    output, _ = net(nn.utils.rnn.pack_padded_sequence(x, [7, 4, 2], batch_first=True) if packed else x)
    backward(output[0] if packed else output)


def cell(device, kind):
    result = kind(12, 16).to(device)(leaf(5, 12, device=device))
    backward(*(result if isinstance(result, tuple) else [result]))


def batch_norm(device, dtype=torch.float32, memory_format=torch.contiguous_format):
    norm = nn.BatchNorm2d(8).to(device)
    for training in (True, False):
        backward(norm.train(training)(leaf(4, 8, 5, 5, device=device, dtype=dtype).to(memory_format=memory_format) + 1))


def synchronized_batch_norm(device):
    x, gradient, weight = (
        torch.randn(4, 3, 5, device=device),
        torch.randn(4, 3, 5, device=device),
        torch.rand(3, device=device),
    )
    means, inverses = (
        torch.stack(pair) for pair in zip(*(torch.batch_norm_stats(half, 1e-5) for half in x.chunk(2)), strict=True)
    )
    counts, running = torch.tensor([10.0, 10], device=device), torch.ones(2, 3, device=device)
    mean, inverse = torch.batch_norm_gather_stats_with_counts(x, means, inverses, *running, 0.1, 1e-5, counts)
    torch.batch_norm_elemt(x, weight, weight, mean, inverse, 1e-5)
    sums = torch.batch_norm_backward_reduce(gradient, x, mean, inverse, weight, True, True, True)
    torch.batch_norm_backward_elemt(gradient, x, mean, inverse, weight, *sums[:2], counts.int())


def rms_norm(device, dtype=torch.float32):
    for size in (1, 1e-3):
        backward(nn.RMSNorm([4, 32]).to(device, dtype)(leaf(3, 5, 4, 32, device=device, dtype=dtype) * size))


def ctc(device, cudnn=False):
    scores = leaf(30, 4, 9, device=device).log_softmax(2)
    targets = torch.randint(1, 9, (14,), dtype=torch.int32) if cudnn else torch.randint(1, 9, (4, 5), device=device)
    F.ctc_loss(scores, targets, [30] * 4 if cudnn else [30, 22, 17, 9], [5, 3, 4, 2]).backward()


def optimizer(device, kind, dtype=torch.float32, **options):
    weights = [leaf(size, 7, device=device, dtype=dtype) for size in (3, 40)]
    stepper, scaler = kind(weights, lr=0.01, **options), torch.amp.GradScaler(device, enabled=dtype == torch.float32)
    for _ in range(2):
        scaler.scale(sum(weight.sin().sum() for weight in weights)).backward()
        scaler.step(stepper)
        scaler.update()


def fp8(device, rowwise=False, fast=False):
    left, right = (torch.randn(64, 512, device=device).to(torch.float8_e4m3fn) for _ in range(2))
    scales = [torch.rand(shape if rowwise else (), device=device) + 0.5 for shape in ((64, 1), (1, 64))]
    torch._scaled_mm(
        left, right.T, *scales, out_dtype=torch.bfloat16 if rowwise else torch.float32, use_fast_accum=fast
    )


def grouped(device):
    rows, experts = (
        leaf(64, 32, device=device, dtype=torch.bfloat16),
        leaf(3, 48, 32, device=device, dtype=torch.bfloat16),
    )
    backward(torch._grouped_mm(rows, experts.mT, torch.tensor([16, 24, 64], dtype=torch.int32, device=device)))


def wider_product(device):
    torch.mm(*(torch.randn(64, 64, device=device, dtype=torch.bfloat16) for _ in range(2)), out_dtype=torch.float32)


def spatial_transformer(device):
    grid = F.affine_grid(leaf(2, 2, 3, device=device) * 0.3, [2, 3, 6, 6], align_corners=True)
    backward(F.grid_sample(leaf(2, 3, 8, 8, device=device), grid, align_corners=True))


def sparse(device):
    dense = torch.randn(12, 10, device=device).relu()
    for matrix in (dense.to_sparse(), dense.to_sparse_csr()):
        (matrix * 2 + matrix).mul_(0.5) @ torch.randn(10, 4, device=device)
    table = nn.Embedding(20, 4, sparse=True).to(device)
    backward(table(torch.tensor([3, 7, 3], device=device)))
    torch.optim.SparseAdam(table.parameters()).step()


def complex_numbers(device):
    z = leaf(6, 6, device=device, dtype=torch.complex64)
    backward(torch.fft.fft2(z @ z.mH).exp().abs().clamp(max=9), torch.linalg.solve(z, z.conj()).real)


def fake_quantizers(device):
    """Observing and quantizing, then each alone. The smallest values need a scale below the CPU's least."""
    config = quantization.get_default_qat_qconfig("x86")
    for make in (config.activation, config.weight, quantization.default_fused_wt_fake_quant):
        with warnings.catch_warnings(action="ignore"):  # torch's default uses an option that it deprecates
            quantizer = make().to(device)
        for observes, quantizes, size in ((1, 1, 0), (1, 1, 1e-4), (1, 1, 50), (0, 1, 9), (1, 0, 2)):
            quantizer.enable_observer(observes), quantizer.enable_fake_quant(quantizes)
            backward(quantizer(leaf(6, 4, 3, 3, device=device) * size))


def fixed_grids(device):
    x, scales = leaf(5, 6, 7, device=device), torch.rand(6, device=device) / 10 + 0.01
    zero_points = torch.randint(-3, 3, (6,), device=device, dtype=torch.int32)
    ties = torch.arange(-9.5, 9, device=device) * 0.3
    torch.fake_quantize_per_tensor_affine(ties, 0.3, 1, -8, 7)
    backward(torch.fake_quantize_per_tensor_affine(x, scales[0], zero_points[0], -8, 7))
    backward(torch.fake_quantize_per_channel_affine(x, scales, zero_points, 1, -8, 7))


ANYWHERE = {
    **{
        f"attention {variant}": (partial(attention, variant=variant), "flash_attention")
        for variant in ("plain", "causal", "grouped")
    },
    "lstm": (partial(recurrent, bidirectional=True), "rnn"),
    "lstm no bias": (partial(recurrent, bias=False), "rnn"),
    "batch norm": (batch_norm, "batch_norm"),
    "batch norm half": (partial(batch_norm, dtype=torch.float16, memory_format=torch.channels_last), "batch_norm"),
    "ctc": (ctc, "_ctc_loss"),
    "foreach adamw": (partial(optimizer, kind=torch.optim.AdamW, foreach=True), "_foreach_addcdiv"),
    "fused adamw": (partial(optimizer, kind=torch.optim.AdamW, fused=True, amsgrad=True), "_fused_adamw"),
    "fused adam bfloat16": (partial(optimizer, kind=torch.optim.Adam, fused=True, dtype=torch.bfloat16), "_fused_adam"),
    "fused sgd": (partial(optimizer, kind=torch.optim.SGD, fused=True, momentum=0.9), "_fused_sgd"),
    "fp8": (fp8, "_scaled_mm"),
    "grouped": (grouped, "_grouped_mm"),
    "spatial transformer": (spatial_transformer, "grid_sampler"),
    "sparse": (sparse, "aten.mm"),
    "complex": (complex_numbers, "_fft_c2c"),
    "fake quantizers": (fake_quantizers, "_fused_moving_avg_obs_fq_helper"),
    "fixed grids": (fixed_grids, "fake_quantize"),
}
ON_CPU = {
    **ANYWHERE,
    **{
        f"attention {dtype} masked": (partial(attention, dtype=dtype, variant="masked"), "flash_attention")
        for dtype in (torch.float32, torch.float16)
    },
}
_BACKENDS = [
    (SDPBackend.FLASH_ATTENTION, "flash", [torch.float16], "causal dropout"),
    (SDPBackend.EFFICIENT_ATTENTION, "efficient", [torch.float32, torch.bfloat16], "plain causal dropout masked bias"),
    (SDPBackend.CUDNN_ATTENTION, "cudnn", [torch.bfloat16], "plain causal grouped dropout masked"),
]
ON_CUDA = {
    **ANYWHERE,
    **{
        f"attention {name} {dtype} {variant}": (
            partial(attention, backend=backend, dtype=dtype, variant=variant, length=128),
            f"{name}_attention",
        )
        for backend, name, dtypes, variants in _BACKENDS
        for dtype, variant in itertools.product(dtypes, variants.split())
    },
    "lstm half packed": (partial(recurrent, dtype=torch.float16, packed=True), "_cudnn_rnn"),
    "lstm projected": (partial(recurrent, proj_size=8), "_cudnn_rnn"),
    "gru": (partial(recurrent, kind=nn.GRU), "_cudnn_rnn"),
    "rnn": (partial(recurrent, kind=nn.RNN, nonlinearity="relu"), "_cudnn_rnn"),
    "lstm cell": (partial(cell, kind=nn.LSTMCell), "_thnn_fused_lstm"),
    "gru cell": (partial(cell, kind=nn.GRUCell), "_thnn_fused_gru"),
    "synchronized batch norm": (synchronized_batch_norm, "batch_norm_"),
    "rms norm": (rms_norm, "_fused_rms_norm"),
    "rms norm bfloat16": (partial(rms_norm, dtype=torch.bfloat16), "_fused_rms_norm"),
    "cudnn ctc": (partial(ctc, cudnn=True), "_cudnn_ctc"),
    "fp8 rowwise": (partial(fp8, rowwise=True, fast=True), "_scaled_mm"),
    "wider product": (wider_product, "mm.dtype"),
}
