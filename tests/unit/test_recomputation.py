"""Activation checkpointing: a recomputation must give what the first run gave."""

import contextlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import dispatchdbg
from tests.functions import Gelu
from tests.replaying import backward_here, backward_of, only_finding


class ByHand(torch.autograd.Function):
    @staticmethod
    def forward(ctx, block, keeps_generator, keeps_autocast, x):
        ctx.block, ctx.state = block, torch.get_rng_state() if keeps_generator else None
        ctx.autocast = keeps_autocast and torch.is_autocast_enabled("cpu")
        ctx.save_for_backward(x)
        return block(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.random.fork_rng([]), torch.enable_grad(), torch.autocast("cpu", enabled=ctx.autocast):
            if ctx.state is not None:
                torch.set_rng_state(ctx.state)
            y = ctx.block(x)
        y.backward(grad)
        return None, None, None, x.grad


def by_hand(block, x, preserve_rng_state=True, keeps_autocast=True):
    return ByHand.apply(block, preserve_rng_state, keeps_autocast, x)


def selective(block, x, saved=(torch.ops.aten.addmm.default,), **options):
    contexts = partial(create_selective_checkpoint_contexts, list(saved))
    return checkpoint(block, x, use_reentrant=False, context_fn=contexts, **options)


KINDS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "not reentrant": partial(checkpoint, use_reentrant=False),
    "by hand": by_hand,
    "selective": selective,
}
each_kind = pytest.mark.parametrize("kind", list(KINDS))
whole_kinds = pytest.mark.parametrize("kind", list(KINDS)[:3])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down, self.scale = nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 8), 2.0

    def forward(self, x):
        hidden = self.up(self.norm(x))  # culprit
        hidden = Gelu.apply(hidden * self.scale, None)  # culprit
        hidden = F.dropout(hidden, 0.25, self.training)  # culprit
        return x + self.down(hidden.tanh())  # culprit


class Model(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.layers = run, nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for layer in self.layers:
            x = self.run(layer, x)
        return x


def train(run, between=lambda _: None, around=contextlib.nullcontext):
    model, x = Model(run), torch.randn(6, 8, requires_grad=True)
    with around():
        loss = model(x).float().square().mean()
    between(model)
    loss.backward()
    return x.grad


@each_kind
@pytest.mark.parametrize(
    "around", [contextlib.nullcontext, partial(torch.autocast, "cpu"), torch.autograd.graph.save_on_cpu]
)
def test_a_faithful_recomputation_is_quiet(tmp_path, kind, around):
    found = backward_of(tmp_path, partial(train, KINDS[kind], around=around))
    assert not found.findings


@pytest.mark.parametrize("recorder", ["auto", "python"])
@whole_kinds
def test_recomputed_ops_keep_their_modules(tmp_path, kind, recorder):
    with dispatchdbg.trace(tmp_path / "trace.arrow", recorder=recorder):
        train(lambda layer, x: KINDS[kind](lambda x: layer(x).sin(), x))
    events = list(dispatchdbg.load(tmp_path / "trace.arrow").events())

    def modules(op):
        return [event.module for event in events if event.op == f"aten.{op}.default"]

    assert modules("native_batch_norm") == [f"layers.{at}.norm" for at in (0, 1, 1, 0)]
    assert modules("exp") == ["layers.1", "layers.0"]  # in a custom backward
    assert set(modules("sin")) == {"Model"}


@each_kind
def test_another_dropout_mask(tmp_path, kind):
    finding = only_finding(backward_of(tmp_path, partial(train, partial(KINDS[kind], preserve_rng_state=False))))
    assert (finding.op, finding.module) == ("aten.bernoulli_.float", "layers.1")
    assert "other random numbers" in finding.message


def test_another_autocast_state(tmp_path):
    work = partial(train, partial(by_hand, keeps_autocast=False), around=partial(torch.autocast, "cpu"))
    finding = only_finding(backward_of(tmp_path, work))
    assert finding.module == "layers.1.up"
    assert "in bfloat16 the first time, and in float32 now" in finding.message


@whole_kinds
def test_changed_weights(tmp_path, kind):
    def nudge(model):
        model.layers[0].up.weight.data.mul_(1.001)

    finding = only_finding(backward_of(tmp_path, partial(train, KINDS[kind], nudge)))
    assert finding.module == "layers.0.up"
    assert [place.op for place in finding.related if place.role == "write"] == ["aten.mul_.Tensor"]


@whole_kinds
def test_a_changed_number(tmp_path, kind):
    work = partial(train, KINDS[kind], lambda model: setattr(model.layers[0], "scale", 3.0))
    assert "`other` was 2.0 the first time, and is 3.0 now" in only_finding(backward_of(tmp_path, work)).message


def test_eval_before_backward(tmp_path):
    work = partial(train, KINDS["reentrant"], lambda model: setattr(model.layers[0], "training", False))
    finding = only_finding(backward_of(tmp_path, work))
    assert (finding.op, finding.module) == ("aten.tanh.default", "layers.0")
    assert "another tensor" in finding.message


@pytest.mark.parametrize("kind", list(KINDS)[:2])
def test_a_closure_over_the_loop_variable(tmp_path, kind):
    def work():
        x = first = torch.randn(4, 8, requires_grad=True)
        for layer in [nn.Linear(8, 8), nn.Linear(8, 8)]:
            x = KINDS[kind](lambda x: layer(x).tanh(), x)  # noqa: B023  # culprit
        x.sum().backward()
        return first.grad

    assert "another tensor" in only_finding(backward_of(tmp_path, work)).message


@pytest.mark.parametrize("kind", list(KINDS)[:2])
def test_a_fault_in_the_last_op_of_a_block(tmp_path, kind):
    def work(is_healthy):
        masks = [torch.rand(8)]
        y = KINDS[kind](lambda x: x.sin() * masks[-1], x := torch.randn(8, requires_grad=True))  # culprit
        masks += [torch.rand(8)] * (not is_healthy)
        y.backward(x.detach() * 2) if is_healthy else y.square().sum().backward()

    assert "`other` is another tensor" in only_finding(backward_of(tmp_path, partial(work, False))).message
    assert not backward_of(tmp_path, partial(work, True)).findings


@pytest.mark.parametrize(
    ("at_first", "words"), [(True, "only the first run has it"), (False, "only the recomputation")]
)
def test_a_last_op_that_only_one_run_has(tmp_path, at_first, words):
    def work():
        dropout = nn.Dropout().train(at_first)
        y = checkpoint(lambda x: dropout(x.sin()), torch.randn(64, requires_grad=True), use_reentrant=True)  # culprit
        dropout.train(not at_first)
        y.sum().backward()

    assert words in only_finding(backward_of(tmp_path, work)).message


def test_a_buffer_that_only_the_first_run_fills(tmp_path):
    def work():
        calls = []

        def block(x):
            buffer = torch.empty(8)
            if not calls:
                calls.append(buffer.uniform_(5, 6))
            return (x + buffer).sin()

        checkpoint(block, torch.randn(8, requires_grad=True), use_reentrant=False).sum().backward()

    assert "never filled" in backward_of(tmp_path, work).findings[0].message


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_side_effects_and_nesting_are_quiet(tmp_path):
    def work():
        total, attention = torch.zeros(()), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        table = nn.Embedding(4, 8, max_norm=1.0)

        def block(x):
            x = x + table(torch.arange(4))
            total.add_(x.detach().mean() + total.sin())
            return checkpoint(attention, checkpoint(attention, x, use_reentrant=False), use_reentrant=True)

        for mode in (True, False):  # with no grad, the layer then takes its fused path
            attention.train(mode)
            checkpoint(block, torch.randn(2, 4, 8, requires_grad=True), use_reentrant=True).square().sum().backward()

    assert not backward_of(tmp_path, work).findings


def test_a_kernel_that_does_not_repeat_is_quiet(tmp_path):
    calls = []

    def unsteady(x):
        calls.append(None)
        return (1 + (-x).exp()).reciprocal() * (1 + 2e-7 * len(calls))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("sigmoid", unsteady, "CPU")
        with dispatchdbg.trace(tmp_path / "trace.arrow"):
            x = torch.randn(64, requires_grad=True)
            checkpoint(
                lambda x: (x.sigmoid() * 1e7).sin().topk(4).values.exp(), x, use_reentrant=False
            ).sum().backward()
    assert not backward_here(tmp_path / "trace.arrow").findings


@whole_kinds
def test_a_number_that_changes_a_little(tmp_path, kind):
    work = partial(train, KINDS[kind], lambda model: setattr(model.layers[1], "scale", 2.01))
    assert "`other` was 2.0 the first time, and is 2.01 now" in only_finding(backward_of(tmp_path, work)).message


def test_a_result_that_is_only_made_for_a_gradient(tmp_path):
    """As cuDNN's attention has one, which the first run of a reentrant checkpoint leaves out."""

    def scaled(x, for_backward):
        return x * 2, x * 0 + 2 if for_backward else None, torch.zeros(1, dtype=torch.long)

    with torch.library._scoped_library("recomputed", "DEF") as library:
        library.define("scaled(Tensor x, bool for_backward) -> (Tensor, Tensor?, Tensor)")
        library.impl("scaled", scaled, "CPU")
        torch.library.register_autograd(
            "recomputed::scaled",
            lambda ctx, grad, *_: (grad * ctx.saved_tensors[0], None),
            setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
            lib=library,
        )

        def block(x):
            return torch.ops.recomputed.scaled(x, torch.is_grad_enabled())[0].sin()

        def work():
            checkpoint(block, torch.randn(8, requires_grad=True), use_reentrant=True).sum().backward()

        assert not backward_of(tmp_path, work).findings
