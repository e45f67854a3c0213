"""A custom backward against the derivative of its forward."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import dispatchdbg
from dispatchdbg.replay.runtime.setup import Setup
from tests import functions
from tests.replaying import backward_here, backward_of, only_finding
from tests.support import ROOT, script

USES = {use.function.__name__: use for use in functions.USES}


def function(forward, backward):
    """`backward` gets the incoming gradient and the input."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return lambda x: Custom.apply(x)  # from torch 2.14 on, the recording does not see an `apply` that is bound now


def through(apply, dtype=torch.float32, weigh=torch.randn_like, prepare=lambda x: x):
    x = torch.randn(8, 16, dtype=dtype, requires_grad=True)
    y = apply(prepare(x))
    joined = torch.cat([y, y.detach()], -1)
    (joined * weigh(joined)).sum().backward()
    return x.grad


@pytest.mark.parametrize("name", list(USES))
def test_each_function_and_one_of_its_faults(tmp_path, name):
    use = USES[name]
    healthy = backward_of(tmp_path, partial(use.run, None, torch.bfloat16))
    assert (healthy.findings, healthy.notes) == ([], [])
    (finding,) = backward_of(tmp_path, partial(use.run, use.function.BUGS[1])).findings
    assert (finding.kind, finding.evidence["function"], finding.file) == ("wrong-result", name, functions.__file__)


@pytest.mark.parametrize(
    ("name", "bug", "words"),
    [
        ("Gelu", "sign", "`x` has the wrong sign"),
        ("LayerNorm", "weight averaged", "`weight` is 0.08333 (1/12) times"),
        ("LayerNorm", "n - 1", "`x` is 1.033 times"),
        ("ChunkedCrossEntropy", "weight unscaled", "`weight` ignores the incoming gradient"),
        ("Attention", "second output unused", "`query` ignores the incoming gradient of output 1"),
        ("SwiGlu", "read as contiguous", "`gate` is wrong only because the incoming gradient is strided"),
        ("Dropout", "new mask", "`x` uses other random numbers"),
    ],
)
def test_the_input_and_the_pattern_are_named(tmp_path, name, bug, words):
    (finding,) = backward_of(tmp_path, partial(USES[name].run, bug)).findings
    assert words in finding.message


def eight_bits(x):
    return (x * 4).to(torch.int8) / 4


def fixed_point(x):
    z = torch.zeros_like(x)
    for _ in range(6):
        z = (z / 2 + x).tanh()
    return z


DELIBERATE = {
    "straight through": (torch.round, lambda grad, _: grad),
    "scaled and clipped": (
        lambda x: (x / x.abs().max() * 7).round() * x.abs().max(),
        lambda grad, x: grad * (x.abs() < 1),
    ),
    "cast to float8": (lambda x: to_float8(x)[0].float(), lambda grad, x: grad * (x.abs() < 2)),
    "binary": (lambda x: x.sign() * x.abs().mean(), lambda grad, x: grad * (1 - x.tanh() ** 2)),
    "spike": (lambda x: (x > 0).float(), lambda grad, x: grad / (1 + x.abs()) ** 2),
    "reversal": (lambda x: x.view_as(x), lambda grad, _: -0.3 * grad),
    "scaled apart": (lambda x: x * 3, lambda grad, _: grad / 3),
    "clipping": (torch.clone, lambda grad, _: grad.clamp(-0.1, 0.1)),
    "guided": (torch.relu, lambda grad, x: grad.clamp(min=0) * (x > 0)),
    "clamp passed through": (lambda x: x.clamp(-0.5, 0.5), lambda grad, _: grad),
    "bounded": (lambda x: (3 * x).exp(), lambda grad, x: 3 * grad * (3 * x).clamp(max=2).exp()),
    "approximate": (F.gelu, lambda grad, x: torch.ops.aten.gelu_backward(grad, x, approximate="tanh")),
    "compressed": (torch.square, lambda grad, x: 2 * grad * eight_bits(x)),
    "leaky clamp": (lambda x: x.clamp(0, 1), lambda grad, x: grad * torch.where((x < 0) | (x > 1), 0.1, 1.0)),
    "implicit": (fixed_point, lambda grad, x: grad * (1 - fixed_point(x) ** 2)),
    "soft maximum": (lambda x: x.amax(1), lambda grad, x: grad[:, None] * x.softmax(1)),
    "shake-shake": (lambda x: x.sin() * torch.rand(8, 1), lambda grad, x: grad * x.cos() * torch.rand(8, 1)),
    "stopped": (torch.sin, lambda *_: None),
}


@pytest.mark.parametrize("name", list(DELIBERATE))
def test_a_difference_on_purpose_is_a_note(tmp_path, name):
    found = backward_of(tmp_path, partial(through, function(*DELIBERATE[name])))
    assert not found.findings
    assert [note for note in found.notes if "may be on purpose" in note]


REDRAWN = {
    "dropout": F.dropout,
    "drop path": lambda x: x * (torch.rand(8, 1) + 0.5).floor(),
    "noise": lambda x: x * torch.randn(8, 1),
}


@pytest.mark.parametrize("name", list(REDRAWN))
def test_a_mask_that_is_drawn_again_is_no_compression(tmp_path, name):
    apply = function(REDRAWN[name], lambda grad, _: REDRAWN[name](grad))
    (finding,) = backward_of(tmp_path, partial(through, apply)).findings
    assert "uses other random numbers" in finding.message


def test_a_compressed_input_that_needs_no_gradient(tmp_path):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight, data):
            ctx.data = eight_bits(data)
            return weight * data

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.data, None

    assert not backward_of(tmp_path, partial(through, lambda x: Product.apply(x, torch.randn(8, 16)))).findings


def four_bits(x):
    step = x.abs().amax(1, keepdim=True) / 7
    return (x / step).round() * step


def product(cast, operand):
    """A layer that rounds its weight. `operand` gives what its backward multiplies by, from the weight."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.weight, ctx.rounded, ctx.x = weight, cast(weight), x
            return x @ ctx.rounded.t()

        @staticmethod
        def backward(ctx, grad):
            return grad @ operand(ctx), grad.t() @ ctx.x  # culprit

    return Product


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("cast", [four_bits, eight_bits, torch.sign])
def test_an_input_that_is_not_rounded_beside_one_that_is(tmp_path, cast, is_trained):
    def check(operand):
        layer = product(cast, operand)
        work = partial(through, lambda x: layer.apply(x, torch.randn(16, 16, requires_grad=is_trained)))
        return backward_of(tmp_path, work)

    for operand in (lambda ctx: ctx.rounded, lambda ctx: ctx.weight, lambda ctx: cast(ctx.weight.t()).t()):
        assert not check(operand).findings
    for operand in (lambda ctx: ctx.rounded.t(), lambda ctx: cast(ctx.weight).t()):
        assert only_finding(check(operand)).evidence["input"] == "x"


def to_float8(x):
    scale = x.abs().max() / 448
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


@pytest.mark.parametrize("is_scaled", [False, True])
def test_float8_is_a_precision(tmp_path, is_scaled):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            (x, first), (weight, second) = ctx.saved = to_float8(x), to_float8(weight)
            return x.float() @ weight.float().t() * first * second

        @staticmethod
        def backward(ctx, grad):
            (x, first), (weight, second) = ctx.saved
            return grad @ weight.float() * (second if is_scaled else 1), grad.t() @ x.float() * first  # culprit

    found = backward_of(tmp_path, partial(through, lambda x: Product.apply(x, torch.randn(16, 16, requires_grad=True))))
    assert [one.evidence["pattern"] for one in found.findings] == ["factor"] * (not is_scaled)


@pytest.mark.parametrize("shadow", [False, True])
def test_a_function_that_marks_a_view_as_dirty(tmp_path, shadow):
    def check(factor):
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.mark_dirty(x)
                np.square(x.detach().numpy(), out=x.detach().numpy()) if shadow else x.square_()
                ctx.root = x.sqrt()
                return x

            @staticmethod
            def backward(ctx, grad):
                return factor * grad * ctx.root  # culprit

        return backward_of(tmp_path, partial(through, lambda x: Square.apply((x.abs() + 1)[:, 4:])), shadow=shadow)

    healthy = check(2)
    assert (healthy.findings, healthy.notes) == ([], [])
    assert only_finding(check(1)).evidence["pattern"] == "factor"


def root(matrix):
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values.sqrt() @ vectors.t()


def root_backward(grad, matrix):
    values, vectors = torch.linalg.eigh(matrix)
    return vectors @ (vectors.t() @ grad @ vectors / (values.sqrt()[:, None] + values.sqrt())) @ vectors.t()


# What makes the input, a forward, and a backward that is right for such an input only.
CONSTRAINED = {
    "is symmetric": (lambda x: x @ x.t(), root, root_backward),
    "sums to one": (lambda x: x.softmax(1), lambda x: (x * x.log()).sum(1), lambda grad, x: grad[:, None] * x.log()),
    "holds log-probabilities": (
        lambda x: x.log_softmax(1),
        lambda x: x[:, :2].sum(1),
        lambda grad, x: grad[:, None] * (F.pad(torch.ones(2), (0, 14)) - 2 * x.exp()),
    ),
    "has unit norm": (
        F.normalize,
        torch.sin,
        lambda grad, x: grad * x.cos() - x * (grad * x.cos() * x).sum(1, keepdim=True),
    ),
    "has zeros": (torch.tril, lambda x: x @ x.t(), lambda grad, x: ((grad + grad.t()) @ x).tril()),
}


@pytest.mark.parametrize("shadow", [False, True])
@pytest.mark.parametrize("name", list(CONSTRAINED))
def test_a_backward_may_rely_on_what_its_input_obeys(tmp_path, name, shadow):
    prepare, plain, backward = CONSTRAINED[name]
    forward = (lambda x: torch.from_numpy(plain(x).numpy().copy())) if shadow else plain
    healthy, faulty = (
        backward_of(tmp_path, partial(through, function(forward, one), prepare=prepare), shadow=shadow)
        for one in (backward, lambda grad, x: backward(grad.flip(0), x))
    )
    assert (len(healthy.findings), len(faulty.findings)) == (0, 1)
    assert [name in note for note in healthy.notes] == [True] * (not shadow)


def test_elements_that_the_forward_never_reads_are_not_taken_for_zeros(tmp_path):
    apply = function(lambda x: x[:, :8] * x[:, :8], lambda grad, x: (2 * grad * x[:, :8]).repeat(1, 2))  # culprit
    only_finding(backward_of(tmp_path, partial(through, apply)))


def softmax_backward(grad, x):
    return x.softmax(1) * (grad - (grad * x.softmax(1)).sum(1, keepdim=True))


ROUGH = {
    "at a kink": (function(torch.relu, lambda grad, x: grad * (x >= 0)), {"prepare": torch.relu}),
    "at a tie": (
        function(lambda x: x.amax(1), lambda grad, x: F.one_hot(x.argmax(1), 16) * grad[:, None]),
        {"prepare": torch.sign},
    ),
    "all cancels": (
        function(lambda x: x.softmax(1), softmax_backward),
        {"weigh": torch.ones_like, "dtype": torch.bfloat16},
    ),
    "saturated": (
        function(lambda x: (x + 5).tanh(), lambda grad, x: grad * (1 - (x + 5).tanh() ** 2)),
        {"dtype": torch.bfloat16},
    ),
    "expanded": (function(torch.sin, lambda grad, x: grad * x.cos()), {"prepare": lambda x: x[:1].expand(8, 16)}),
    "singular": (
        function(torch.sqrt, lambda grad, x: grad / (2 * x.sqrt() + 1e-6)),
        {"prepare": lambda x: x.abs() ** 6},
    ),
    "double backward": (
        lambda x: torch.autograd.grad(functions.Gelu.apply(x, None).square().sum(), x, create_graph=True)[0],
        {},
    ),
}


@pytest.mark.parametrize("name", list(ROUGH))
def test_a_right_backward_on_hard_inputs(tmp_path, name):
    apply, options = ROUGH[name]
    assert not backward_of(tmp_path, partial(through, apply, **options)).findings


def test_a_later_call_that_differs_is_checked(tmp_path):
    apply = function(lambda x: x.square().sum(), lambda _, x: 2 * x)  # culprit

    def work():
        x = torch.randn(8, requires_grad=True)
        for weight in [1.0] * 150 + [0.5]:
            (apply(x) * weight).backward()

    found = backward_of(tmp_path, work)
    assert "ignores the incoming gradient" in only_finding(found).message
    assert [note for note in found.notes if "of the 151 calls" in note]


@pytest.mark.parametrize("bug", [None, "weight unused"])
def test_a_fault_that_new_weights_hide(tmp_path, bug):
    def work():
        x, weight, bias = torch.randn(8, 16, requires_grad=True), torch.ones(16), torch.zeros(16)
        for _ in range(20):
            y = functions.LayerNorm.apply(x, weight, bias, bug)
            for _ in range(30):  # the rest of a model
                y = y.sin()
            y.sum().backward()
            weight += torch.linspace(-0.002, 0.008, 16)

    found = backward_of(tmp_path, work)
    assert [one.evidence["input"] for one in found.findings] == ["x"] * bool(bug)
    assert not [note for note in found.notes if "on purpose" in note]


def test_batched_gradients_and_transforms_run_as_they_would(tmp_path):
    def work():
        x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in [(2, 3), (3, 3), (3,)])
        y = functions.Gelu.apply(x, None)
        batched = torch.autograd.grad(y, x, torch.randn(4, 2, 3), is_grads_batched=True)
        return batched, torch.func.grad(lambda x: functions.Linear.apply(x, weight, bias, None).sum())(x)

    assert not backward_of(tmp_path, work).findings


def test_a_backward_whose_forward_was_not_recorded_gets_a_note(tmp_path):
    loss = functions.Gelu.apply(torch.randn(4, requires_grad=True), None).sum()
    with dispatchdbg.trace(tmp_path / "trace.arrow"):
        loss.backward()
    assert [note for note in backward_here(tmp_path / "trace.arrow").notes if "Gelu was not compared" in note]


def test_a_backward_that_cannot_be_compared_is_inconclusive_until_its_line_is_ignored(path):
    apply = function(
        lambda x: x / x.norm().item(), lambda grad, x: (grad - x * (grad * x).sum() / x.norm() ** 2) / x.norm()
    )
    with dispatchdbg.trace(path):
        through(apply)
    found = backward_here(path)
    (reason,) = found.inconclusive_reasons
    assert not found.findings and "computes outside torch's ops" in reason
    report = dispatchdbg.bisect(path, ignore=reason.partition("`--ignore ")[2].partition("`")[0])
    assert report.verdict == "clean" and "left out at your request: the backward of" in str(report)


def test_a_quantizer_that_takes_its_scale_as_a_number_is_deliberate(tmp_path):
    def quantize(x):
        step = x.abs().max().item() / 7
        return (x / step).round() * step

    found = backward_of(tmp_path, partial(through, function(quantize, lambda grad, x: grad)))
    assert not found.findings and "may be on purpose" in found.notes[0]


def in_numpy(x):
    return torch.from_numpy(np.sin(x.detach().numpy()))


def misreading(grad, x):
    return grad.as_strided(x.shape, x.stride()) * x.cos()  # culprit


def test_the_shadow_checks_a_forward_that_the_replay_cannot(tmp_path):
    work = partial(through, function(in_numpy, misreading))
    unchecked = backward_of(tmp_path, work, is_compared=False)
    assert not unchecked.findings
    assert [note for note in unchecked.inconclusive_reasons if "record with --shadow" in note]
    assert "the incoming gradient is strided" in only_finding(backward_of(tmp_path, work, shadow=True)).message
    healthy = backward_of(tmp_path, partial(through, function(in_numpy, lambda grad, x: grad * x.cos())), shadow=True)
    assert (healthy.findings, healthy.notes) == ([], [])


def test_the_shadow_leaves_a_forward_with_state_alone(tmp_path):
    def work():
        calls = torch.zeros(())
        through(function(lambda x: in_numpy(x) + calls.add_(1), misreading))
        return calls

    assert "cannot run again" in backward_of(tmp_path, work, shadow=True, is_compared=False).inconclusive_reasons[0]


OPS = """
    import numpy as np
    import torch

    @torch.library.custom_op("{name}::cube", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return {body}

    def backward(ctx, grad):
        return {factor} * grad * ctx.saved_tensors[0] ** 2  # culprit

    cube.register_autograd(backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
"""


@pytest.mark.parametrize("factor", [2, 3])
@pytest.mark.parametrize("body", ["x ** 3", "torch.from_numpy(x.numpy() ** 3)", "x * x.detach() ** 2"])
def test_a_registered_backward(tmp_path, body, factor):
    name = f"registered_{factor}_{len(body)}"
    source = OPS.format(name=name, body=body, factor=factor)
    setup = Setup(
        dispatchdbg.load(ROOT / "traces/formats/3/shadow.arrow").info,
        None,
        [str(script(tmp_path, source, f"{name}.py"))],
    )
    for shadow in (False, True):
        with dispatchdbg.trace(tmp_path / "trace.arrow", shadow=shadow):
            through(getattr(torch.ops, name).cube)
        found = backward_here(tmp_path / "trace.arrow", None if shadow else setup)
        if factor == 3:
            assert (found.findings, found.notes) == ([], [])
        else:
            assert (
                f"{name}.cube is not the derivative of its forward: the gradient of `x` is 0.66"
                in only_finding(found).message
            )


def test_two_wrong_backwards_that_end_in_one_op_stay_two_and_suggest_no_repro(tmp_path):
    with dispatchdbg.trace(tmp_path / "trace.arrow"):
        USES["Gelu"].run("no product rule")
        USES["LayerNorm"].run("no mean term")
    report = dispatchdbg.bisect(tmp_path)
    assert [(one.evidence["function"], one.op) for one in report.findings] == [
        (name, "aten.mul.Tensor") for name in ("Gelu", "LayerNorm")
    ]
    assert "next: dispatchdbg show" in str(report)
