"""Writes that autograd does not notice: into a gradient that another branch holds, and into a saved tensor."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.functions import Gelu
from tests.replaying import backward_of, only_finding


class Thrifty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, returns_it=True):
        ctx.save_for_backward(y := x.exp())
        ctx.returns_it = returns_it
        return y

    @staticmethod
    def backward(ctx, grad):
        grad.mul_(ctx.saved_tensors[0])  # culprit
        return grad if ctx.returns_it else grad.clone(), None


def hooked(x):
    y = x.exp()
    y.register_hook(lambda grad: grad.mul_(0.5))  # culprit
    return y


def through(block, reentrant=False):
    x, layer = torch.randn(2, 3, 8, requires_grad=True), nn.Linear(8, 8)
    hidden = x.tanh()
    out = checkpoint(block, hidden, layer, use_reentrant=True) if reentrant else block(hidden, layer)
    (out * torch.randn_like(out)).sum().backward()
    return x.grad


SHARED = {
    "residual": lambda x, layer: x + Thrifty.apply(layer(x)),
    "no layer between": lambda x, _: x + Thrifty.apply(x),
    "not returned": lambda x, layer: x + Thrifty.apply(layer(x), False),
    "two branches": lambda x, layer: layer(x).sin() + Thrifty.apply(x.cos()),
    "after a function": lambda x, _: x + Thrifty.apply(Gelu.apply(x, None)),
    "through a view": lambda x, layer: x + Thrifty.apply(layer(x).flatten()).view_as(x),
    "hook": lambda x, layer: x + hooked(layer(x)),
}
UNSHARED = {
    "before the branch": lambda x, layer: x + layer(Thrifty.apply(x)),
    "after the sum": lambda x, layer: Thrifty.apply(x + layer(x) + x.sin()),
    "the other branch is done": lambda x, layer: Thrifty.apply(layer(x)) + x.sin(),
    "the other needs none": lambda x, layer: x.detach() + Thrifty.apply(layer(x)),
    "parts of one gradient": lambda x, layer: torch.cat([x.sin(), Thrifty.apply(layer(x))], 2),
    "after a concatenation": lambda x, layer: Thrifty.apply(torch.cat([x.sin(), layer(x)], 2)),
    "twice": lambda x, layer: Thrifty.apply(Thrifty.apply(x * 0.1 + layer(x) * 0.1)),
    "hook": lambda x, layer: hooked(x + layer(x)),
}


@pytest.mark.parametrize("name", list(SHARED))
def test_a_shared_gradient_is_overwritten(tmp_path, name):
    finding = only_finding(backward_of(tmp_path, partial(through, SHARED[name])))
    assert finding.kind == "corrupted-tensor"
    assert "another branch still needs" in finding.message


@pytest.mark.parametrize("name", list(UNSHARED))
def test_a_gradient_of_its_own_may_be_overwritten(tmp_path, name):
    assert not backward_of(tmp_path, partial(through, UNSHARED[name])).findings


def test_inside_a_checkpoint(tmp_path):
    only_finding(backward_of(tmp_path, partial(through, SHARED["residual"], reentrant=True)))
    assert not backward_of(tmp_path, partial(through, UNSHARED["after the sum"], reentrant=True)).findings


def changing(change, is_late=False, use=torch.mm):
    x, weight = torch.randn(8, 8, requires_grad=True), nn.Parameter(torch.randn(8, 8))
    loss = use(x, weight).square().sum()  # culprit
    (loss.backward if is_late else partial(change, weight))()
    (partial(change, weight) if is_late else loss.backward)()
    return x.grad


def clamp(weight):
    weight.data.clamp_(-0.5, 0.5)  # culprit


def assign(weight):
    weight.data = weight.data - 0.1 * weight.data.sign()  # culprit


def by_numpy(weight):
    weight.detach().numpy()[0] = 7


@pytest.mark.parametrize("change", [clamp, assign, by_numpy])
def test_a_saved_tensor_changes(tmp_path, change):
    finding = only_finding(backward_of(tmp_path, partial(changing, change)))
    assert finding.kind == "corrupted-tensor"
    assert "the backward of aten.mm still needs" in finding.message
    assert not backward_of(tmp_path, partial(changing, change, is_late=True)).findings


def test_a_tensor_that_a_function_keeps_changes(tmp_path):
    finding = only_finding(backward_of(tmp_path, partial(changing, clamp, use=lambda x, w: x + Gelu.apply(w, None))))
    assert "the backward of Gelu still needs" in finding.message


@pytest.mark.parametrize(
    ("change", "use"),
    [
        (lambda weight: weight.data.clamp_(-99, 99), torch.mm),
        (lambda weight: weight.data.neg_().neg_(), torch.mm),
        (lambda weight: weight.data[4:].zero_(), lambda x, weight: x[:, :4] @ weight[:4]),
        (clamp, torch.add),
        (clamp, lambda x, weight: x[:4, :4] + nn.functional.avg_pool2d(weight[None], 2)),
    ],
)
def test_a_change_that_no_gradient_depends_on(tmp_path, change, use):
    assert not backward_of(tmp_path, partial(changing, change, use=use)).findings


def normalize(weight):
    weight.data.div_(weight.data.norm(dim=1, keepdim=True))


def assign_normalized(weight):
    weight.data = weight.data / weight.data.norm(dim=1, keepdim=True)


@pytest.mark.parametrize("change", [normalize, assign_normalized])
def test_a_weight_that_is_normalized_again_changes_only_by_rounding(tmp_path, change):
    def use(x, weight):
        change(weight)
        return x @ weight

    assert not backward_of(tmp_path, partial(changing, change, use=use)).findings
    assert backward_of(tmp_path, partial(changing, change)).findings


def test_running_statistics_and_packed_tensors_are_quiet(tmp_path):
    def work():
        model = nn.Sequential(
            nn.Linear(8, 8), nn.BatchNorm1d(8), nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        )
        with torch.autograd.graph.saved_tensors_hooks(lambda x: (x * 2, 2), lambda packed: packed[0] / packed[1]):
            loss = model(torch.randn(4, 8)).square().sum()
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x * 1, lambda x: x):
            loss = loss + model(torch.randn(4, 8)).square().sum()
        (loss + model(torch.randn(4, 8)).square().sum() + model(torch.randn(4, 8)).sum()).backward()

    assert not backward_of(tmp_path, work).findings


def distilling(is_swapped_back, teacher_of):
    model = nn.Sequential(nn.Conv1d(3, 8, 3), nn.GroupNorm(2, 8), nn.Conv1d(8, 4, 3))
    optimizer, teacher = torch.optim.Adam(model.parameters()), []

    def swap():
        for at, one in enumerate(model.parameters()):
            one.data, teacher[at] = teacher[at], one.data

    for step in range(3):
        teacher[:] = [teacher_of(one.data) if step else one.data for one in model.parameters()]
        loss = model(torch.randn(4, 3, 10)).square().sum()  # culprit
        swap()
        (swap if is_swapped_back else loss.backward)()
        (loss.backward if is_swapped_back else swap)()
        optimizer.step()


def test_parameters_are_swapped_for_others_during_backward(tmp_path):
    finding = only_finding(backward_of(tmp_path, partial(distilling, False, torch.randn_like)))
    assert "an assignment to `.data` of 2.weight replaces a tensor" in finding.message
    assert not backward_of(tmp_path, partial(distilling, True, torch.randn_like)).findings


@pytest.mark.filterwarnings("ignore:grad and param do not obey")
@pytest.mark.parametrize(
    "move", [torch.clone, lambda x: x * (1 + 1e-7), lambda x: x.transpose(0, -1).contiguous().transpose(0, -1)]
)
def test_parameters_that_only_move_are_quiet(tmp_path, move):
    assert not backward_of(tmp_path, partial(distilling, False, move)).findings


@pytest.mark.parametrize("step", [0.0, 0.1])
def test_parameters_become_views_of_one_vector(tmp_path, step):
    def work():
        model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
        loss = model(torch.randn(4, 8)).sin().sum()
        vector = nn.utils.parameters_to_vector(model.parameters()).detach() + step  # culprit
        nn.utils.vector_to_parameters(vector, model.parameters())
        loss.backward()

    found = backward_of(tmp_path, work)
    assert "replaces" in only_finding(found).message if step else not found.findings
