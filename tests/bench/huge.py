"""Faults past element 2**32, and in one huge row, under the shadow: python -m tests.bench.huge [NAME ...]

Each op runs as it is, and then with one element of its result wrong, through a kernel that is planted in the
dispatcher. Some kernels of torch's are wrong at this size as they are. It needs a GPU with 60 GB free.
"""

import contextlib
import io
import operator
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import dispatchdbg
from dispatchdbg.ops import stock
from tests.judging import planted

aten = torch.ops.aten
SIDE = 65_792
LENGTH = SIDE**2  # 33.6 million more than 2**32
PLACE = 2**32 + 12_345_678


def arange():
    return aten.arange.start_out, (PLACE,), lambda: torch.arange(LENGTH, dtype=torch.float32, device="cuda")


def full():
    return aten.full.default, (PLACE,), lambda: torch.full((LENGTH,), 3.0, dtype=torch.float16, device="cuda")


def causal_attention():
    query, key, value = torch.randn(3, 1, 1, SIDE, 16, dtype=torch.float16, device="cuda")

    def run():
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return functional.scaled_dot_product_attention(query, key, value, is_causal=True)

    return aten._scaled_dot_product_flash_attention.default, (0, 0, PLACE // SIDE, 3), run


def masked_attention():
    query, key, value = torch.randn(3, 1, 1, SIDE, 16, dtype=torch.float16, device="cuda")
    mask = torch.randn(SIDE, SIDE, dtype=torch.float16, device="cuda")

    def run():
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            return functional.scaled_dot_product_attention(query, key, value, mask)

    return aten._scaled_dot_product_efficient_attention.default, (0, 0, PLACE // SIDE, 3), run


def convolution():
    image, weight = (torch.randn(1, 1, side, side, dtype=torch.float16, device="cuda") for side in (SIDE, 3))
    return aten.convolution.default, (0, 0, *divmod(PLACE, SIDE)), lambda: functional.conv2d(image, weight, padding=1)


def scan():
    terms = torch.randn(LENGTH, device="cuda")
    return aten.cumsum.default, (PLACE,), lambda: terms.cumsum(0)


def softmax():
    """Of one row, which is too long to hold in float64 but short enough for torch's kernel."""
    scores = torch.randn(2**29, device="cuda")
    return aten._log_softmax.default, (2**28 + 12_345,), lambda: scores.log_softmax(0)


def indexed_sum():
    terms, places = torch.randn(2**28, device="cuda"), torch.randint(2**26, (2**28,), device="cuda")
    return aten.index_add.default, (2**25 + 12_345,), lambda: terms[: 2**26].index_add(0, places, terms)


def group_norm():
    """Of one sample, as in the decoder of a latent diffusion model."""
    features = torch.randn(1, 256, 1024, 1024, device="cuda")
    return aten.native_group_norm.default, (0, 131, 500, 7), lambda: functional.group_norm(features, 32)


def pooling():
    plane = torch.randn(1, 1, 2**15, 2**14, device="cuda")
    return aten.max_pool2d_with_indices.default, (0, 0, 9_001, 77), lambda: functional.max_pool2d(plane, 3, 2)


def warping():
    """Of one volume, as in image registration."""
    volume, theta = torch.rand(1, 1, 360, 360, 360, device="cuda"), torch.eye(3, 4, device="cuda")[None] * 0.9

    def run():
        return functional.grid_sample(volume, functional.affine_grid(theta, volume.shape, False), align_corners=False)

    return aten.grid_sampler_3d.default, (0, 0, 133, 72, 11), run


def fourier():
    """Of one volume, which has no pieces."""
    volume = torch.randn(520, 520, 520, device="cuda")
    return aten._fft_r2c.default, (192, 208, 11), lambda: torch.fft.rfftn(volume)


def shadowed(run):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        began = time.perf_counter()
        with dispatchdbg.trace(Path(folder, "trace.arrow"), shadow=True, light=True) as recording:
            run()
        report = recording.report
        counts = (
            f"{report.coverage.checked} checked, {report.coverage.sampled} on slices, {dict(report.coverage.unchecked)}"
        )
        print(f"  {time.perf_counter() - began:.1f} s; {counts}", *report.notes[1:], sep="\n    ", flush=True)
        for finding in report.findings:
            print("   ", finding.message, *finding.details, sep="\n      ", flush=True)
        return report.findings


def main():
    stock.remember()
    missed = []
    past_32_bits = (arange, full, causal_attention, masked_attention, convolution, scan)
    for make in (*past_32_bits, softmax, indexed_sum, group_norm, pooling, warping, fourier):
        if sys.argv[1:] and make.__name__ not in sys.argv[1:]:
            continue
        func, at, run = make()

        def spoil(result, *_, at=at):
            tensor = result[0] if isinstance(result, tuple) else result
            if tensor.dtype not in (torch.float64, torch.complex128) and all(map(operator.lt, at, tensor.shape)):
                tensor[at] = -6e4
            return result

        print(make.__name__, "as it is:")
        shadowed(run)
        print(make.__name__, f"with element {list(at)} wrong:")
        with planted(func, spoil, "CUDA"):
            missed += [make.__name__] * (not shadowed(run))
        del run
        torch.cuda.empty_cache()
    print("missed:", ", ".join(missed) or "none")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
