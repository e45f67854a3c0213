"""Which ops have a rule, what their traits are, and what becomes of an op that has none."""

from pathlib import Path

import pytest
import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

from dispatchdbg.model import traits
from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.events import Role
from dispatchdbg.ops import defects, flags, reference
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.check import Check
from dispatchdbg.ops.comparison import MARGIN
from dispatchdbg.ops.operator import operator_of
from dispatchdbg.ops.precision import Precision
from dispatchdbg.ops.registry import is_classified, is_elementwise, uses_libraries
from tests import opinfo
from tests.judging import assert_right, judge

aten = torch.ops.aten
DENSE = (DispatchKey.CPU, DispatchKey.CUDA, DispatchKey.CompositeExplicitAutograd)


def computing_ops():
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        base, _, overload = name.partition(".")
        if namespace == "aten" and hasattr(aten, base):
            op = operator_of(getattr(getattr(aten, base), overload or "default"))
            if op.role == Role.COMPUTE and (not op.is_composite or any(map(op.has_kernel, DENSE))):
                yield op


def test_the_ops_of_this_torch_that_have_no_rule_are_listed():
    """A new release brings new ops. Give each a rule, or list it, in which case it is never blamed on tolerance."""
    listed = set(Path(__file__).with_name("unclassified_ops.txt").read_text().split())
    ops = list(computing_ops())
    assert sorted({op.family for op in ops if not is_classified(op)} - listed) == []
    assert sorted({op.family for op in ops if is_classified(op)} & listed) == []


def test_every_overload_of_a_pointwise_op_can_be_divided():
    ops = list(computing_ops())
    pointwise = {op.family for op in ops if op.pointwise}
    assert [op.name for op in ops if op.family in pointwise and not is_elementwise(op)] == []


def test_an_op_with_no_rule_is_blamed_only_if_a_second_run_sides_with_float64():
    op, x = aten._add_relu.Tensor, torch.rand(9)
    assert not is_classified(operator_of(op))
    assert_right(judge(op, x, x))
    assert judge(op, x, x, gives=x).mismatch
    # On another device, the CPU's second run is no witness: both answers may be right.
    on_a_gpu = Check(Call(operator_of(op), {"self": x, "other": x}), {}, "cuda").judge({"0": x})
    assert (on_a_gpu.unchecked, on_a_gpu.mismatch) == (Reason.UNCLASSIFIED, None)


@torch.library.custom_op("classified::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


@torch.library.custom_op("classified::normalize", mutates_args=())
def normalize(x: torch.Tensor, bits: int) -> torch.Tensor:
    return x / (x.norm() + 2.0 ** (bits - 23) * (x.dtype == torch.float32))


@torch.library.custom_op("classified::safe_log", mutates_args=())
def safe_log(x: torch.Tensor) -> torch.Tensor:
    return x.clamp_min(torch.finfo(x.dtype).eps).log()


def test_an_imported_op_that_asks_for_its_dtypes_limits_is_not_held_to_float64():
    judgement = judge(torch.ops.classified.safe_log.default, torch.zeros(4))
    assert (judgement.unchecked, judgement.mismatch) == (Reason.UNCLASSIFIED, None)


def test_a_distance_that_needs_no_matrix_product_gets_no_tf32_tolerance():
    x = torch.arange(100.0).view(10, 10)
    call = (torch.ops.aten._cdist_forward.default, x, x + 1, 1.0, None)
    torch.set_float32_matmul_precision("high")
    try:
        assert_right(judge(*call))
        assert judge(*call, spoil=lambda outputs: outputs["0"].mul_(1.001)).mismatch
    finally:
        torch.set_float32_matmul_precision("highest")


def test_an_imported_op_is_blamed_only_for_a_gross_error_that_repeats():
    x, op = torch.rand(9), torch.ops.classified.normalize.default
    assert_right(judge(op, x, 0))
    slight = judge(op, x, 13)
    assert (slight.unchecked, slight.mismatch) == (Reason.UNCLASSIFIED, None)
    assert "differs from its float64 result (worst output[" in slight.note
    assert judge(op, x, 23).mismatch
    assert judge(torch.ops.classified.jitter.default, x).unchecked == Reason.RANDOM


NEW_OPS = {
    "_foreach_mm": lambda: ("default", [torch.randn(64, 2048)], [torch.randn(2048, 64)]),
    "_upsample_lanczos2d_aa": lambda: ("default", torch.randn(2, 3, 150, 130), [97, 201], False),
    "_upsample_lanczos2d_aa_backward": lambda: (
        "default",
        torch.randn(2, 3, 97, 201),
        [97, 201],
        [2, 3, 150, 130],
        False,
    ),
    "linalg_polar": lambda: ("default", torch.randn(3, 40, 5) @ torch.randn(5, 30)),
    "_philox_uniform": lambda: ("default", torch.empty(5000), torch.tensor([7, 0], dtype=torch.uint64), 2.0, 3.0),
    "_philox_normal": lambda: ("default", torch.empty(5000), torch.tensor([7, 0], dtype=torch.uint64)),
    "_standard_gamma": lambda: ("default", torch.rand(5000) * 20 + 0.6),
    "_sample_dirichlet": lambda: ("default", torch.rand(5000, 3) + 0.6),
    "binomial": lambda: ("default", torch.full((5000,), 3.0), torch.rand(5000)),
}


@pytest.mark.parametrize("name", NEW_OPS)
def test_ops_that_need_a_rule(name):
    torch.manual_seed(0)
    overload, *arguments = NEW_OPS[name]()
    try:
        op = getattr(getattr(aten, name), overload)
        op(*arguments)
    except (AttributeError, NotImplementedError):
        pytest.skip("this torch has no CPU kernel for it")
    judgement = judge(op, *arguments)
    assert_right(judgement)
    assert judgement.note is None
    assert judge(op, *arguments, spoil=lambda outputs: next(iter(outputs.values())).mul_(1.5).add_(0.5)).mismatch


def test_only_products_get_the_tolerance_of_tf32():
    coarse = dict.fromkeys(traits.settings_named(), "tf32")
    for op in (
        aten.lgamma.default,
        aten.upsample_bilinear2d.default,
        aten.cummax.default,
        aten.linalg_vector_norm.default,
    ):
        assert Precision.of(operator_of(op), coarse).float32 == 2.0**-24
    for op in (aten.addmm_.default, aten.convolution.default, aten.affine_grid_generator.default):
        assert Precision.of(operator_of(op), coarse).float32 == 2.0**-11


class Flipper(TorchDispatchMode):
    """Runs each op that is not known to use a library under other settings too."""

    def __init__(self):
        super().__init__()
        self.obeying, self.usual = set(), flags.current("cpu")
        self.other = {"mkldnn": False, "nnpack": False, "mkldnn_matmul_precision": "bf16"}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        call = Call(op := operator_of(func), op.bind(args, kwargs or {}))
        if op.role == Role.COMPUTE and not (uses_libraries(op) or op.random):
            usual = call.run_on_copies()
            flags.apply(self.other)
            other = call.run_on_copies()
            flags.apply(self.usual)
            for name in usual.keys() - reference.scratch_names(call):
                if usual[name].layout == torch.strided and not usual[name].isclose(other[name], 0, 0, True).all():
                    self.obeying.add(op.name)
        return func(*args, **(kwargs or {}))


def test_no_other_op_obeys_the_settings_of_libraries():
    cases = list(opinfo.samples("cpu", torch.float32, each=1))
    with Flipper() as flipper:
        for _, run in cases:
            run()
    assert flipper.obeying == set()


def test_an_error_just_above_the_tolerance_is_a_note():
    x = torch.rand(50) + 1
    tolerance = judge(aten.sqrt.default, x, gives=x.sqrt() * 1.001).divergence / 0.001

    def off_by(ratio):
        return judge(aten.sqrt.default, x, gives=x.sqrt() * (1 + ratio / tolerance))

    assert (off_by(0.8).mismatch, off_by(0.8).note) == (None, None)
    assert off_by(1.2).mismatch is None and "times its tolerance" in off_by(1.2).note
    assert off_by(1.2 * MARGIN).mismatch


def test_a_known_defect_says_so_with_its_workaround():
    def step(dtype):
        weights, options = (
            [torch.ones(64, dtype=dtype)],
            {"weight_decay": 0.0, "momentum": 0.0, "lr": 0.5, "dampening": 0.0},
        )
        options |= dict.fromkeys(("nesterov", "maximize", "is_first_step"), False)
        gradients = [weights[0].clone()]
        return judge(
            aten._fused_sgd_.default, weights, gradients, [], spoil=lambda _: weights[0][:32].fill_(1), **options
        )

    known = step(torch.bfloat16).mismatch
    assert "known defect on cpu in bfloat16" in known.notes[-1] and "fused=False" in known.help[0]
    assert step(torch.float32).mismatch.help == []


def test_each_known_defect_is_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs" / "wrong-result.md").read_text().partition("## Defects")[2]
    assert [defect.ops for defect in defects._DEFECTS if f"`{defect.ops.split()[0]}`" not in manual] == []
