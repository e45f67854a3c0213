"""Comparing rebuilt tensors with those that the program itself saw."""

import warnings

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

import dispatchdbg


def copies(value):
    with _disable_current_modes():
        return [leaf.detach().to("cpu", copy=True) for leaf in tree_leaves(value) if torch.is_tensor(leaf)]


class Witness(TorchDispatchMode):
    """Keeps each op's arguments from before it ran, and its arguments and results from after."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        before = copies([args, kwargs])
        result = func(*args, **(kwargs or {}))
        self.calls.append((str(func), before, copies([args, kwargs, result])))
        return result


def is_among(tensor, seen):
    alike = (one for one in seen if (one.dtype, one.shape) == (tensor.dtype, tensor.shape))
    return any(torch.equal(one.to_dense().nan_to_num(7), tensor.to_dense().nan_to_num(7)) for one in alike)


def training(device, steps=3):
    """Buffers, dropout, an array that the program refills, partial writes, and an optimizer's lists."""
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(0.3), nn.Linear(8, 3))
    optimizer = torch.optim.AdamW(model.to(device).parameters(), foreach=True)
    array, log = np.zeros((5, 6), np.float32), torch.zeros(steps, 2, device=device)
    for step in range(steps):
        array[:] = np.random.default_rng(step).normal(size=array.shape)
        batch = torch.from_numpy(array).to(device) * 2
        with torch.autocast(device, torch.bfloat16, enabled=step == 1):
            logits = model(batch)
        loss = nn.functional.cross_entropy(logits.float(), torch.randint(3, (5,), device=device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log[step, 1] = loss.detach()
    (log.t()[1].expand(2, steps) + torch.ones(steps, dtype=torch.complex64, device=device).mul(1j).conj()).abs()


def assert_values_are_the_programs(path, work, order=list):
    """Of every op that computes, and of every view. Gives how many tensors were compared."""
    torch.manual_seed(0)
    with dispatchdbg.trace(path), Witness() as witness:
        work()
    trace, calls, pairs = dispatchdbg.load(path), iter(witness.calls), []
    events = [event for event in trace.events() if event.kind == "op"]
    names = {event.op for event in events} & {name for name, *_ in witness.calls} - {"aten.detach.default"}
    for event in (event for event in events if event.op in names):
        pairs.append((event, next(call for call in calls if call[0] == event.op)))
    count = 0
    for event, (_, before, after) in order([pair for pair in pairs if pair[0].role != "allocate"]):
        for side, seen in (("inputs", before), ("outputs", after)):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                try:
                    tensors = getattr(trace, side)(event.index)
                except dispatchdbg.TraceError as error:
                    assert not event.computes and "ask an op that reads it" in str(error)
                    continue
            doubts = "".join(str(warning.message) for warning in caught)
            assert "bits" not in doubts
            for ref in getattr(event, side):
                if f"`{ref.name}`" in doubts:
                    assert not (ref.is_read or (event.computes and side == "outputs")), doubts
                    continue
                tensor, count = tensors[ref.name], count + 1
                assert (str(tensor.dtype), tensor.device.type) == (f"torch.{ref.dtype}", "cpu")
                assert tensor.is_sparse or tensor.stride() == ref.stride
                assert "." in ref.name or is_among(tensor, seen), (event.name, event.place, side, ref.name)
    return count


def assert_compiled_values_are_the_programs(path, device):
    """Gives the trace, and its last forward region."""
    torch.manual_seed(0)
    torch.compiler.reset()
    weight, seen = torch.randn(4, 4, device=device, requires_grad=True), []
    block = torch.compile(lambda x, w: (x @ w).tanh() * torch.rand_like(x))
    with dispatchdbg.trace(path):
        for _ in range(3):
            x = torch.randn(5, 4, device=device)
            y = block(x, weight)
            (gradient,) = torch.autograd.grad(y.sum(), weight)
            seen.append(copies([x, weight, y, gradient]))
            with torch.no_grad():
                weight -= gradient
    trace = dispatchdbg.load(path)
    regions = [event for event in trace.events() if event.op == "inductor.compiled_region"]
    for forward, backward, (x, w, y, gradient) in reversed([*zip(regions[::2], regions[1::2], seen, strict=True)]):
        assert [is_among(one, trace.inputs(forward.index).values()) for one in (x, w)] == [True, True]
        assert torch.equal(trace.outputs(forward.index)["0[0]"], y)
        assert is_among(gradient, trace.outputs(backward.index).values())
    return trace, regions[-2]
