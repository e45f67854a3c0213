"""How much of its tolerance a GPU's fast algorithm uses. Run with -s to see the shares."""

import pytest
import torch

from tests.algorithms import SMOOTH_GRADIENTS, batch_norm_call
from tests.bench.alarms import opposed
from tests.judging import judge

aten = torch.ops.aten


def assert_all_right(judgements):
    print({name: judgement.divergence for name, judgement in judgements.items()})
    assert not {name: one for name, one in judgements.items() if one.mismatch or one.unchecked}


@pytest.mark.parametrize("func", [aten._linalg_svd.default, aten._linalg_eigh.default], ids=str)
def test_jacobi_solvers(func):
    torch.manual_seed(0)
    judgements = {}
    for size in (4, 32, 96, 512):
        full, thin = torch.randn(size, size, device="cuda"), torch.randn(size, 2, device="cuda")
        for kind, matrix in {"normal": full + full.T, "positive": full.abs(), "rank 2": thin @ thin.T}.items():
            judgements[size, kind] = judge(func, matrix)
    assert_all_right(judgements)


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_convolutions(precision, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", precision)
    judgements = {}
    for channels, side, width in [(3, 32, 3), (64, 28, 3), (256, 8, 3), (32, 16, 5)]:
        images = torch.randn(16, channels, side, side, device="cuda").relu()
        weight = torch.randn(64, channels, width, width, device="cuda")
        rest = ([1, 1], [width // 2] * 2, [1, 1], False, [0, 0], 1)
        gradient = torch.randn(16, 64, side, side, device="cuda")
        judgements[channels, "forward"] = judge(aten.convolution.default, images, weight, None, *rest)
        judgements[channels, "backward"] = judge(
            aten.convolution_backward.default, gradient, images, weight, None, *rest, [True, True, False]
        )
    assert_all_right(judgements)


def test_running_means_and_totals_of_ramps():
    judgements = {}
    for shape in [(16, 512, 16), (4096, 64, 1), (64, 4096, 1), (1, 512, 4096), (1, 2**20, 1)]:
        ramp = torch.linspace(0, 1, torch.Size(shape).numel(), device="cuda").view(shape)
        for func in (aten.var.correction, aten.std_mean.correction):
            judgements[shape, str(func)] = judge(func, ramp, [1])
        judgements[shape, "cumsum"] = judge(aten.cumsum.default, ramp[-1, :, ::8], 0)
    assert_all_right(judgements)


def test_the_gradient_of_gamma_draws():
    torch.manual_seed(0)
    shapes = {least: least * (1 + torch.rand(100_000, device="cuda") / 4) for least in (0.05, 1, 7, 8, 100)}
    gradient = aten._standard_gamma_grad.default
    assert_all_right({least: judge(gradient, one, torch._standard_gamma(one)) for least, one in shapes.items()})


def test_the_partial_sums_of_batch_norm():
    cases = {**SMOOTH_GRADIENTS, "after a global pool": ((256, 2048, 7, 7), (0,))}
    assert_all_right({name: judge(*batch_norm_call(*case, "cuda")) for name, case in cases.items()})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sorted_terms_that_cancel(dtype):
    torch.manual_seed(0)
    judgements = {}
    for rows, columns in [(8192, 32), (65536, 256)]:
        terms = opposed((rows, columns)).to("cuda", dtype)
        judgements[rows, "mm"] = judge(aten.mm.default, terms.T, torch.rand_like(terms))
        judgements[rows, "sum"] = judge(aten.sum.dim_IntList, terms, [0])
        judgements[rows, "pool"] = judge(aten.avg_pool2d.default, terms[None], [rows, 2])
        first = torch.zeros(rows, dtype=torch.long, device="cuda")
        judgements[rows, "index_add"] = judge(aten.index_add.default, terms[:1].float(), 0, first, terms.float())
    assert_all_right(judgements)
