import pytest
import torch
from torch.nn import functional as F

import dispatchdbg
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.check import Check
from dispatchdbg.ops.operator import operator_of
from tests.judging import assert_right, judge, planted
from tests.replaying import replay_here

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def change(name, how):
    return lambda outputs: outputs.update({name: how(outputs[name])})


def put(name, index, value):
    return lambda outputs: outputs[name].__setitem__(index, value)


def test_a_wrong_shape():
    found = judge(aten.sum.dim_IntList, torch.randn(3, 4), [1], spoil=change("0", lambda x: x[:, None])).mismatch
    assert found.headline == "gives output the shape [3, 1], where [3] is right"


@pytest.mark.parametrize(
    ("func", "args", "wrong", "right"),
    [
        (aten.exp.default, [torch.ones(4)], torch.float64, "float32"),
        (aten.mm.default, [torch.eye(4), torch.eye(4)], torch.bfloat16, "float32"),
        (aten.sum.default, [torch.ones(4).half()], torch.bfloat16, "float16"),
        (aten.sum.default, [torch.ones(4, dtype=torch.int8)], torch.int8, "int64"),
        (aten.mean.default, [torch.ones(4)], torch.int64, "a floating type"),
        (aten.gt.Scalar, [torch.ones(4), 0], torch.uint8, "bool"),
    ],
)
def test_a_wrong_dtype_with_right_values(func, args, wrong, right):
    assert_right(judge(func, *args))
    found = judge(func, *args, spoil=change("0", lambda x: x.to(wrong))).mismatch
    assert found.evidence == {"actual_dtype": str(wrong).removeprefix("torch."), "expected_dtype": right}


def test_that_the_cpu_gives_the_same_values_does_not_excuse_another_device_s_dtype():
    call = Call(operator_of(aten.sum.default), {"self": torch.ones(4).half()})
    found = Check(call, {}, "cuda").judge({"0": torch.tensor(4.0).bfloat16()}).mismatch
    assert found.evidence["expected_dtype"] == "float16"


def test_a_dtype_that_was_asked_for():
    narrowed = change("0", torch.Tensor.half)
    found = judge(aten._to_copy.default, torch.ones(3).half(), dtype=torch.float32, spoil=narrowed).mismatch
    assert found.headline == "gives output the dtype float16, where float32 is right"


def test_mutated_arguments_are_compared_declared_or_not():
    def normalize(**options):
        statistics = (torch.zeros(3), torch.ones(3))
        return judge(
            aten.native_batch_norm.default, torch.randn(8, 3), None, None, *statistics, True, 0.1, 1e-5, **options
        )

    def add(**options):
        return judge(aten._foreach_add_.Scalar, [torch.randn(4), torch.randn(5)], 1.5, **options)

    assert_right(normalize())
    assert_right(add())
    assert normalize(spoil=put("running_var", 1, 1.0)).mismatch.headline == "is wrong in 1 of 3 elements of running_var"
    assert add(spoil=put("self[1]", 4, 0.0)).mismatch.headline == "is wrong in 1 of 5 elements of self[1]"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_copy_may_not_differ_in_its_last_bit(dtype):
    def nudge(outputs):
        (copied,) = outputs.values()
        copied[2] = torch.nextafter(copied[2], copied[2] + 1)

    x = torch.randn(8)
    for func, args, options in [
        (aten._to_copy.default, [x], {"dtype": dtype}),
        (aten.copy_.default, [torch.empty(8, dtype=dtype), x], {}),
    ]:
        assert_right(judge(func, *args, **options))
        assert judge(func, *args, **options, spoil=nudge).mismatch.evidence["position"] == [2]
    assert_right(judge(aten.exp.default, x, spoil=nudge))


def test_there_is_no_floor_but_underflow():
    tiny = torch.rand(64) * 1e-30
    assert judge(aten.mul.Tensor, tiny, 2.0, spoil=change("0", lambda x: x * 1.001)).mismatch
    assert_right(judge(aten.mul.Tensor, tiny, 1e-10, spoil=change("0", torch.zeros_like)))


def test_an_ill_conditioned_input_is_a_note(path):
    steps = torch.arange(6.0)
    hilbert, tame = 1 / (steps[:, None] + steps + 1), torch.eye(6) + torch.rand(6, 6) / 10
    with dispatchdbg.trace(path):
        torch.linalg.inv(hilbert)
    found = replay_here(path)
    (note,) = found.notes
    assert found.verdict == "clean" and "linalg_inv_ex" in note and "its input is ill-conditioned" in note
    assert judge(aten.linalg_inv_ex.default, tame).note is None
    assert judge(aten.linalg_inv_ex.default, tame, spoil=change("0", lambda x: x * 1.001)).mismatch


DECOMPOSITIONS = {
    "eigh": (aten._linalg_eigh.default, {"1": -1}),
    "svd": (aten._linalg_svd.default, {"0": -1, "2": -1}),
    "qr": (aten.linalg_qr.default, {"0": -1, "1": -1}),
    "eig": (aten.linalg_eig.default, {"1": 1j}),
    "lu": (aten.linalg_lu.default, {}),
    "lu_factor": (aten.linalg_lu_factor_ex.default, {}),
}


@pytest.mark.parametrize("name", DECOMPOSITIONS)
def test_a_decomposition_is_judged_by_its_residual(name):
    (func, phases), matrix = DECOMPOSITIONS[name], torch.randn(12, 12)
    turned = judge(func, matrix, spoil=lambda outputs: [outputs[key].mul_(by) for key, by in phases.items()])
    assert_right(turned)
    for position, result in enumerate(func(matrix)):
        if result.dim():
            assert judge(func, matrix, spoil=change(str(position), lambda x: x.roll(1, -1))).mismatch, position
        if result.is_floating_point() or result.is_complex():
            assert judge(func, matrix, spoil=change(str(position), lambda x: x * 1.001)).mismatch, position


def test_among_ties_any_index_is_right_and_no_other():
    x = torch.tensor([[1.0, 5, 5, 4.96875, 5]], dtype=torch.bfloat16)  # one value is a single step below the rest
    for func, args, name in [
        (aten.argmax.default, [x, 1], "0"),
        (aten.argmax.default, [x], "0"),
        (aten.max.dim, [x, 1], "1"),
        (aten.topk.default, [x, 1], "1"),
        (aten.max_pool2d_with_indices.default, [x[None], [1, 5]], "1"),
    ]:
        assert_right(judge(func, *args, spoil=put(name, ..., 4)))
        for wrong in (0, 3, 9):
            assert judge(func, *args, spoil=put(name, ..., wrong)).mismatch, (func, wrong)
    assert "repeated indices" in judge(aten.topk.default, x, 2, spoil=put("1", ..., 4)).mismatch.headline
    reordered = put("1", ..., torch.tensor([0, 3, 4, 2, 1]))
    assert_right(judge(aten.sort.default, x, spoil=reordered))
    assert judge(aten.sort.stable, x, stable=True, spoil=reordered).mismatch


def test_a_sum_in_half_precision_is_named_as_that():
    x = (torch.rand(8192, 16) / 2 + 0.25).half()
    stalled = torch.from_numpy(x.numpy().cumsum(0))  # numpy adds in the dtype
    assert_right(judge(aten.cumsum.default, x, 0))
    (note,) = judge(aten.cumsum.default, x, 0, gives=stalled).mismatch.notes
    assert "accumulated in float16 and not in float32" in note
    assert judge(aten.cumsum.default, x, 0, spoil=put("0", -1, 0)).mismatch.notes == []


def test_a_narrow_sum_is_named_where_its_output_is_wider_or_it_has_not_stalled():
    x, weight = torch.randn(512, 32).bfloat16(), torch.ones(32)
    _, mean, rstd = aten.native_layer_norm(x, [32], weight, weight, 1e-5)
    for upstream in (torch.ones_like(x), torch.randn_like(x)):
        arguments = (upstream, x, [32], mean, rstd, weight, weight, [True, False, True])
        narrow = change("2", lambda _, upstream=upstream: sum(upstream.unbind()).float())
        note, defect = judge(aten.native_layer_norm_backward.default, *arguments, spoil=narrow).mismatch.notes
        assert "accumulated in bfloat16 and not in float32" in note and "known defect" in defect


@pytest.mark.parametrize(
    ("index", "text"),
    [
        (slice(2**16, None), "output[:65536] agrees, output[65536:] differs: the error starts at index 2**16"),
        (slice(2**16 - 1, None), "output[:65535] agrees, output[65535:] differs: the error starts at index 2**16 - 1"),
        (slice(2**14, None), "output[:16384] agrees, output[16384:] differs: the error starts at element 2**16"),
        (slice(100), "output[100:] agrees, output[:100] differs"),
        ((slice(None), 3), "output[:, :3] agrees, output[:, 3] differs"),
        ((slice(5, 9), 2), "only within output[5:9, 2]"),
    ],
)
def test_the_wrong_region_is_described(index, text):
    found = judge(aten.clone.default, torch.ones(66_000, 4), spoil=put("0", index, 3.0)).mismatch
    assert found.details[0] == f"where     {text}"
    assert (found.evidence["actual"], found.evidence["expected"]) == (3, 1)


def test_an_infinity_excuses_only_what_is_computed_with_it():
    logits = torch.randn(4, 6)
    logits[0, 1] = -torch.inf
    assert_right(judge(aten._log_softmax.default, logits, 1, False))
    assert judge(aten._log_softmax.default, logits, 1, False, spoil=put("0", (2, 3), torch.nan)).mismatch
    images, weight = torch.randn(2, 1, 6, 6), torch.randn(1, 1, 3, 3)
    images[0, 0, 0, 0] = torch.inf
    args = (images, weight, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
    assert_right(judge(aten.convolution.default, *args, spoil=put("0", 0, torch.nan)))  # as an FFT would spread it
    assert judge(aten.convolution.default, *args, spoil=put("0", (1, 0, 0, 0), torch.nan)).mismatch


def test_a_masked_out_row_of_attention_excuses_no_other():
    query, mask = torch.randn(1, 1, 4, 8), torch.zeros(4, 4).index_fill(0, torch.tensor(0), -torch.inf)
    func = aten._scaled_dot_product_flash_attention_for_cpu.default
    assert_right(judge(func, query, query, query, attn_mask=mask, spoil=put("0", (0, 0, 0), torch.nan)))
    assert judge(func, query, query, query, attn_mask=mask, spoil=put("0", (0, 0, 1), torch.nan)).mismatch


def lose_the_last(result, *_):
    torch.atleast_1d(result[0] if isinstance(result, tuple) else result)[..., -1] = 0
    return result


@pytest.mark.parametrize(
    ("func", "work"),
    [
        (aten.mm.default, lambda x: x.double() @ x.double()),
        (aten.convolution.default, lambda x: F.conv1d(x, x[..., None])),
        (aten.topk.default, lambda x: x.topk(2)),
        (aten.gt.Scalar, lambda x: x > 0),  # the comparison uses these itself
        (aten.sqrt.default, lambda x: x.sqrt() @ x),
        (aten.cumsum.default, lambda x: (x > 0).long().cumsum(1)),
        (aten.avg_pool2d_backward.default, lambda x: F.avg_pool2d(x[None].requires_grad_(), 2).sum().backward()),
    ],
)
def test_a_replaced_kernel_that_is_wrong_in_float64_too(path, func, work):
    with dispatchdbg.trace(path, shadow=True) as recording, planted(func, lose_the_last):
        work(torch.rand(6, 6) + 1)
    assert [(finding.kind, finding.op) for finding in recording.report.findings] == [("wrong-result", str(func))]
    with dispatchdbg.trace(path, shadow=True) as recording, planted(func, lambda result, *_: result):
        work(torch.rand(6, 6) + 1)
    assert (recording.report.findings, recording.report.coverage.unchecked) == ([], {})


@pytest.mark.parametrize("func", [aten.nan_to_num.default, aten.nan_to_num.out])
def test_a_replaced_kernel_that_the_comparison_itself_calls(path, func):
    with dispatchdbg.trace(path, shadow=True) as recording, planted(func, lose_the_last):
        (torch.rand(6, 6) + 1).nan_to_num().softmax(-1).sum()
    assert [finding.op for finding in recording.report.findings] == ["aten.nan_to_num.default"]
    assert recording.report.coverage.unchecked == {}


def test_a_replaced_kernel_that_takes_numbers_for_tensors(path):
    with torch.library._scoped_library("aten", "IMPL") as library, dispatchdbg.trace(path, shadow=True) as recording:
        library.impl("mul.Tensor", lambda x, y: torch.div(x, 1 / y).conj_physical(), "CPU")
        (torch.rand(5) * 0.3).sum(), torch.randn(5, dtype=torch.complex64) * 2
    (finding,) = recording.report.findings
    assert (finding.op, finding.count, recording.report.coverage.unchecked) == ("aten.mul.Tensor", 1, {})


def test_a_value_near_an_edge_may_fall_in_either_bin_but_may_not_be_lost():
    x = torch.linspace(-9, 9, 125)
    assert_right(judge(aten.histc.default, x.bfloat16(), 100, -10, 10))
    assert judge(aten.histc.default, x + 0.001, 7, -10, 10, spoil=lambda outputs: outputs["0"][3].sub_(1)).mismatch
    assert_right(judge(aten.histogram.bin_ct, torch.tensor(-8.47837), 3, density=True))
    assert judge(aten.histogram.bin_ct, x, 3, density=True, spoil=change("0", lambda y: y * 1.001)).mismatch


def test_the_gradient_of_the_maximum_norm():
    left, right = torch.randn(5, 4) * 9, torch.randn(6, 4)
    args = (torch.randn(5, 6), left, right, torch.inf, torch.cdist(left, right, torch.inf))
    assert_right(judge(aten._cdist_backward.default, *args))
    assert judge(aten._cdist_backward.default, *args, spoil=change("0", lambda x: x * 1.001)).mismatch
