"""A GPU's random ops and sums repeat, so the shadow can hold them to a second run."""

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from dispatchdbg.ops import dispatch
from tests import reruns
from tests.judging import assert_right, judge

aten = torch.ops.aten
BACK_ENDS = [
    (SDPBackend.FLASH_ATTENTION, torch.bfloat16),
    (SDPBackend.EFFICIENT_ATTENTION, torch.bfloat16),
    (SDPBackend.EFFICIENT_ATTENTION, torch.float32),
    (SDPBackend.CUDNN_ATTENTION, torch.bfloat16),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", reruns.DRAWS)
def test_a_draw_that_the_op_could_have_made_but_did_not(name, dtype):
    reruns.assert_draw_is_held(name, "cuda", dtype)


def test_a_sum_that_is_all_rounding():
    reruns.assert_cancelling_sum_is_held("cuda")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_sums_that_several_blocks_share(dtype):
    torch.manual_seed(0)
    terms = torch.randn(64, 1024, 257, device="cuda").to(dtype)
    for x in (terms, terms.permute(2, 0, 1), terms[:, 1:, 1::2]):
        for dims in ([0], [2], [0, 1], [0, 2], [0, 1, 2]):
            for func in (aten.sum.dim_IntList, aten.mean.dim):
                assert_right(judgement := judge(func, x, dims, reruns=True))
                assert judgement.divergence <= 1


class Attending(TorchDispatchMode):
    """Judges each fused attention op as it is, and with one element lost."""

    def __init__(self):
        super().__init__()
        self.healthy, self.spoiled = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        def lose_element(outputs):
            row = outputs["0"][0, 0, -1]
            row[row.abs().argmax()] = 0

        if "_scaled_dot_product" in func.name():
            with dispatch.unobserved():
                self.healthy += [judge(func, *args, **(kwargs or {}), reruns=True) for _ in range(3)]
                self.spoiled.append(judge(func, *args, **(kwargs or {}), reruns=True, spoil=lose_element))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("keys", ["distinct", "alike"])
@pytest.mark.parametrize("length", [100, 1024])
@pytest.mark.parametrize(("back_end", "dtype"), BACK_ENDS, ids=str)
def test_attention_with_dropout(back_end, dtype, length, keys):
    """With alike keys, the query's gradient cancels, and the order of its atomic additions shows most."""
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 1, 2, length, 64, device="cuda", dtype=dtype)
    inputs = [one.clone().requires_grad_() for one in (query, key if keys == "distinct" else key / 256 + 1, value)]
    with sdpa_kernel(back_end), Attending() as attending:
        result = functional.scaled_dot_product_attention(*inputs, dropout_p=0.1, is_causal=True)
        result.backward(torch.randn_like(result))
    for judgement in attending.healthy:
        assert_right(judgement)
    forward, backward = attending.spoiled
    assert forward.mismatch
    assert backward.mismatch or keys == "alike"


def test_the_shadow_leaves_a_programs_numbers_as_they_are(path):
    def work():
        torch.manual_seed(0)
        x = torch.randn(2, 2, 128, 64, device="cuda", dtype=torch.bfloat16)
        results = [functional.dropout(x), functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1)]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = functional.dropout(x)
        for _ in range(2):
            graph.replay()
            results += [captured.clone(), functional.dropout(x)]
        lstm = torch.nn.LSTM(64, 64, 2, dropout=0.5).cuda()
        for _ in range(3):  # cuDNN seeds its dropout again whenever the generator has been set
            results.append(functional.dropout(lstm(x[0].float())[0]))
        return [*results, torch.cuda.get_rng_state()]

    findings, traced = reruns.shadow_findings(path, work)
    assert not findings
    assert all(map(torch.equal, traced, work()))
