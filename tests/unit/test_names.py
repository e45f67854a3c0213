"""A tensor of the trace has the name that the program gives it."""

import gc
import weakref

import pytest
import torch
from torch import nn

import dispatchdbg
from tests.replaying import Spoiler
from tests.support import ROOT, in_process


def small():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))


def train(model, optimizer, steps=2):
    for _ in range(steps):
        model(torch.randn(5, 3)).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def names_in(path, op, side="inputs"):
    """For each call of an op, the names of its tensors."""
    events = [event for event in dispatchdbg.load(path).events() if event.name == f"aten.{op}"]
    return [[ref.named and str(ref.named) for ref in getattr(event, side)] for event in events]


def test_parameters_gradients_buffers_and_state(path):
    model = small()
    with dispatchdbg.trace(path):
        train(model, torch.optim.Adam(model.parameters()))
    assert names_in(path, "addmm") == [["0.bias", None, "0.weight"], ["2.bias", None, "2.weight"]] * 2
    assert names_in(path, "native_batch_norm")[0][3:] == ["1.running_mean", "1.running_var"]
    updates = [[f"exp_avg of {name}", f"{name}.grad"] for name, _ in model.named_parameters()]
    assert names_in(path, "lerp_.Scalar") == updates * 2
    assert names_in(path, "mm", "outputs") == [[None], ["2.weight.grad"], ["0.weight.grad"]] * 2
    assert names_in(path, "mean", "outputs") == [["loss"]] * 2
    assert not any("names" in event.details for event in dispatchdbg.load(path).events())


@pytest.mark.parametrize("trains", [True, False])
def test_a_parameter_that_moves_keeps_its_name(path, trains):
    model = nn.Linear(3, 1)
    with dispatchdbg.trace(path):
        model(torch.randn(5, 3))
        model.double()
        for _ in range(20 if trains else 1):
            loss = model(torch.randn(5, 3).double()).sum()
            if trains:
                loss.backward()
                model.weight.data = model.weight.data - model.weight.grad
    assert {tuple(names) for names in names_in(path, "addmm")} == {("bias", None, "weight")}


def test_tied_weights_and_flat_buffers(path):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    with dispatchdbg.trace(path):
        model(torch.randn(5, 3))
        flat.neg()
        model[0].weight[1].neg()
    assert names_in(path, "addmm") == [["0.bias", None, "0.weight"], ["1.bias", None, "0.weight"]]
    assert names_in(path, "neg") == [["a buffer that holds 0.weight and 2 more"], ["part of 0.weight"]]


def test_autocast(path):
    model = nn.Linear(3, 2)
    with dispatchdbg.trace(path), torch.autocast("cpu"):
        model(torch.randn(5, 3)).sum().backward()
    assert names_in(path, "addmm") == [["a cast of bias", None, "a cast of weight"]]
    assert names_in(path, "mm", "outputs") == [["weight.grad, before its cast"]]


def test_several_models_go_by_their_variables(path):
    generator, critic = nn.Linear(3, 3), nn.ModuleDict({"head": nn.Linear(3, 1)})
    with dispatchdbg.trace(path):
        critic["head"](generator(torch.randn(5, 3)))
    assert [names[2] for names in names_in(path, "addmm")] == ["generator.weight", "critic.head.weight"]


def test_a_compiled_model(path):
    model = torch.compile(small(), backend="eager")
    with dispatchdbg.trace(path):
        train(model, torch.optim.SGD(model.parameters(), 0.1), 1)
    assert ["0.weight", "0.weight.grad"] in names_in(path, "add_.Tensor")


@pytest.mark.parametrize("has_optimizer", [True, False])
def test_parameters_in_no_module(path, has_optimizer):
    slope = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.SGD([slope], 0.1)
    with dispatchdbg.trace(path):
        for _ in range(2):
            slope.square().sum().backward()
            if has_optimizer:
                optimizer.step()
            else:
                slope.data.add_(slope.grad, alpha=-0.1)
            slope.grad = None
    assert names_in(path, "add_.Tensor") == [["slope", "slope.grad"]] * 2


def test_naming_keeps_nothing_alive(path):
    with dispatchdbg.trace(path):
        model, batch = small(), torch.randn(5, 3)
        train(model, torch.optim.Adam(model.parameters()))
        torch.utils.swap_tensors(model[0].bias, nn.Parameter(torch.ones(4)))
        watched = [weakref.ref(thing) for thing in (model, model[0].weight, batch)]
        del model, batch
        gc.collect()
        assert [ref() for ref in watched] == [None] * 3


def test_tensors_of_torch_func_in_a_module(path):
    model = nn.Linear(3, 1)
    stacked = {name: torch.stack([value, value]) for name, value in model.named_parameters()}
    with dispatchdbg.trace(path) as recording:
        torch.vmap(lambda one: torch.func.functional_call(model, one, torch.ones(3)))(stacked).sum().backward()
    assert not recording.report.notes


def test_names_outlive_dropped_segments(path):
    model = nn.Linear(3, 1)
    with dispatchdbg.trace(path, max_size="16MB"):
        for _ in range(20):
            for _ in range(4):
                torch.from_numpy(torch.zeros(1 << 15).numpy()).sum()
            train(model, torch.optim.SGD(model.parameters(), 0.1), 1)
    assert dispatchdbg.load(path).info.segments[0]["first"] > 0
    assert {tuple(names) for names in names_in(path, "addmm")} == {("bias", None, "weight")}


def test_reports_show_and_diff_give_names(tmp_path):
    a, b = tmp_path / "a.arrow", tmp_path / "b.arrow"
    for path in (a, b):
        model, batch = small(), torch.ones(5, 3)
        with dispatchdbg.trace(path):
            model(batch)
    assert "in `self` (0.bias)" in dispatchdbg.diff(a, b).findings[0].message
    index = next(event.index for event in dispatchdbg.load(a).events() if event.name == "aten.addmm")
    assert "mat2: float32[3, 4] (0.weight) on cpu" in in_process("show", a, "--op", index)[1]
    with Spoiler("aten.lerp_.Scalar"), dispatchdbg.trace(a, shadow=True, only="lerp_") as recording:
        train(model, torch.optim.Adam(model.parameters()), 1)
    assert "`self` is exp_avg of 0.weight" in recording.report.findings[0].notes


def test_an_old_trace_has_no_names():
    trace = dispatchdbg.load(ROOT / "traces" / "healthy_training.arrow")
    assert {ref.named for event in trace.events() for ref in event.inputs} == {None}
