import math
import random

import pytest
import torch
from torch.nn import functional

import dispatchdbg
from dispatchdbg.ops import stock
from dispatchdbg.ops.reference_devices import Accelerator, ReferenceDevices
from tests import oversized
from tests.fourier import assert_uneven_batches_are_judged
from tests.indivisible import assert_long_indexed_sums_are_judged, assert_undivided_calls_are_judged, calls, judge_twins
from tests.judging import held_up_to, planted, sliced_above
from tests.sparse_tables import assert_a_table_is_judged_without_a_dense_gradient
from tests.unit.test_chunks import movements, rows_with_ties, selections

aten = torch.ops.aten


class SmallPieces(ReferenceDevices):
    def __init__(self, piece):
        super().__init__(allowance=0)
        self._accelerator = Accelerator(torch.device("cuda", 0), piece)

    def _accelerator_of(self, device):
        return self._accelerator


def assert_twins(listed, piece):
    chooser, problems = random.Random(0), []
    with sliced_above(piece // 2):
        for func, args, kwargs in listed:
            *healthy, faulty = judge_twins(func, args, kwargs, SmallPieces(piece), chooser)
            problems += [(func, one) for one in healthy if one.unchecked or one.mismatch or one.sampled]
            problems += [(func, "missed")] * (not faulty.mismatch)
    assert not problems, "\n".join(map(str, problems))


@pytest.mark.parametrize("part", range(4))
def test_one_wrong_element_is_found_in_calls_that_have_no_independent_axis(part):
    assert_twins(calls("cuda")[part::4], 256)


def test_indexed_sums_that_are_too_long_to_hold_are_divided():
    assert_long_indexed_sums_are_judged("cuda", lambda: SmallPieces(256))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("kind", oversized.KINDS)
def test_a_channel_row_or_plane_that_is_too_large_to_hold_is_divided(kind, dtype):
    for seed in range(2):
        calls = oversized.calls_of(*oversized.draw(kind, seed, "cuda", dtype))
        oversized.assert_twins(calls, lambda: SmallPieces(256), random.Random(seed), must_find=dtype == torch.float32)


def test_a_call_that_has_no_pieces_is_held_whole():
    assert_undivided_calls_are_judged("cuda", ReferenceDevices)


def test_exact_ops_with_one_huge_row_are_checked_by_chunks():
    x = rows_with_ties(torch.float32, nans=False).cuda()
    with held_up_to(100):
        assert_twins([*selections(x), *movements(x)], 32)


@pytest.mark.parametrize("kind", ["efficient", "flash", "cudnn"])
def test_attention_is_divided_along_its_queries_and_keys(kind):
    query, key, value, gradient = torch.randn(4, 1, 1, 200, 32, dtype=torch.float16, device="cuda")
    mask = torch.randn(1, 1, 200, 200, dtype=torch.float16, device="cuda")
    backend = getattr(torch.nn.attention.SDPBackend, f"{kind.upper()}_ATTENTION")
    listed = []

    class Listing(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "attention" in func.name():
                listed.append((func, args, kwargs or {}))
            return func(*args, **(kwargs or {}))

    with torch.nn.attention.sdpa_kernel(backend), Listing():
        options = {"attn_mask": mask} if kind == "efficient" else {"is_causal": True}
        leaves = [tensor.clone().requires_grad_() for tensor in (query, key, value)]
        functional.scaled_dot_product_attention(*leaves, **options).backward(gradient)
    assert len(listed) == 2
    with torch.no_grad():
        assert_twins(listed, 8192)


@pytest.mark.parametrize("option", ["shadow", "spot_check"])
@pytest.mark.parametrize("error", [1.0, math.nan, 0.0])
def test_one_wrong_element_of_a_large_tensor_is_found_as_the_program_runs(path, option, error):
    def spoil(result, *_):
        if result.numel() > 23_456_789:
            result.view(-1)[23_456_789] += error
        return result

    stock.remember()
    x = torch.randn(5000, 8000, device="cuda")
    with planted(aten.tanh.default, spoil, "CUDA"), dispatchdbg.trace(path, **{option: True}) as recording:
        x.tanh().mul_(2).softmax(-1).sum().item()
    report = recording.report
    wrong = [finding.evidence["position"] for finding in report.findings if finding.kind != "non-finite"]
    assert wrong == [list(divmod(23_456_789, 8000))] * (error != 0)
    assert (report.coverage.checked, report.coverage.sampled) == (5, 0)


def test_the_check_leaves_the_programs_cached_blocks_alone(path):
    def reused(**options):
        torch.cuda.empty_cache()
        with dispatchdbg.trace(path, **options):
            addresses = [torch.full((1 << 20,), 7.0, device="cuda").sqrt().data_ptr()]
            left = torch.empty(1 << 20, device="cuda")
        return left.data_ptr() - addresses[0], left.unique().tolist()

    assert reused(shadow=True) == reused()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_large_table_is_judged_without_a_dense_gradient(dtype):
    assert_a_table_is_judged_without_a_dense_gradient("cuda", dtype)


def test_ffts_of_signals_of_very_different_sizes_are_judged():
    assert_uneven_batches_are_judged("cuda", lambda: SmallPieces(1 << 12))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_an_encoders_fast_path_with_gelu_is_clean(path, dtype):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, activation="gelu", batch_first=True).to("cuda", dtype).eval()
    x = torch.randn(16, 64, 256, device="cuda", dtype=dtype)
    with torch.no_grad(), dispatchdbg.trace(path, shadow=True) as recording:
        layer(x)
    assert (recording.report.verdict, recording.report.notes, recording.report.coverage.checked) == ("clean", [], 1)
