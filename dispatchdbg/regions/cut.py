"""Some of a region's nodes as a region of their own, on the values that the whole one gives them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.model.graph import OF_OUTPUT, Input, Node, tagged
from dispatchdbg.ops.arguments import dtype_name
from dispatchdbg.regions.call import RegionCall, copies
from dispatchdbg.regions.eager import EagerRun


class _Collector(EagerRun):
    """Copies each value that the kept nodes take from others, as it is when the first of them reads it."""

    def __init__(self, call: RegionCall, kept: list[Node]) -> None:
        super().__init__(replace(call, tangents=None), None)
        self._kept, self._made = set(map(id, kept)), {value for node in kept for value in node.results}
        self._flat: dict[Any, torch.Tensor] = {}
        self.taken: dict[int, tuple[torch.Tensor, bool]] = {}  # with whether it requires grad

    def call(self, node: Node, target: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        if id(node) in self._kept:
            for value in node.reads:
                if value not in self._made and value not in self.taken:
                    tensor = self.values[value]
                    with torch_compat.no_modes():
                        self.taken[value] = copies([tensor], made=self._flat)[0], tensor.requires_grad
        return super().call(node, target, args, kwargs)


class _Writes(EagerRun):
    def run(self, inputs: Sequence[Any]) -> list[Any]:
        self.results = super().run(inputs)
        self.mutated = [
            at for at, one in enumerate(inputs) if torch.is_tensor(one) and one.untyped_storage() in self.written
        ]
        return self.results


def live_results(call: RegionCall, kept: Sequence[int]) -> list[int]:
    """The values of the kept nodes that the rest of the graph needs."""
    graph, inside = call.graph, set(kept)
    needed = {value for at, node in enumerate(graph.nodes) if at not in inside for value in node.reads}
    needed.update(tagged(graph.outputs, "tensor"))
    return [value for at in kept for value in graph.nodes[at].results if value in needed]


def cut(call: RegionCall, kept: Sequence[int], outputs: list[int], *, dynamic: bool) -> RegionCall:
    """A backward stays one, with seeded gradients for the new outputs."""
    graph, nodes = call.graph, [call.graph.nodes[at] for at in kept]
    collector = _Collector(call, nodes)
    collector.evaluate()
    sizes = {
        number: name for name, number in collector.symbols.items() if dynamic and type(number) is int and number > 1
    }
    inputs = [_input(value, tensor, requires_grad, sizes) for value, (tensor, requires_grad) in collector.taken.items()]
    given: list[Any] = [tensor for tensor, _ in collector.taken.values()]
    used = tagged([[node.args, node.kwargs] for node in nodes] + [[one.shape, one.stride] for one in inputs], "symbol")
    bound = {name for node in nodes for name in node.binds}
    for name in dict.fromkeys(name for name in used if name not in bound):
        inputs.append(Input(-len(inputs) - 1, number={"symbol": name}))
        given.append(collector.symbols[name])
    part = replace(graph.part(kept, inputs, outputs), hints=dict(collector.symbols))
    smaller = RegionCall(replace(call.program, graph=part), call.device, given, call.generator)
    trial = _Writes(smaller, None)
    trial.evaluate()
    part.mutated = trial.mutated
    for at, item in enumerate(inputs):
        item.is_leaf = at not in part.mutated or not item.requires_grad
    if call.tangents is None:
        return smaller
    generator = torch.Generator().manual_seed(0)
    tangents = {
        f"{OF_OUTPUT}[{at}]": torch.randn(result.shape, generator=generator, device="cpu").to(
            result.device, result.dtype
        )
        for at, result in enumerate(trial.results)
        if torch.is_tensor(result) and result.requires_grad
    }
    return replace(smaller, tangents=tangents)


def _input(value: int, tensor: torch.Tensor, requires_grad: bool, sizes: dict[int, str]) -> Input:
    """A size that equals a symbol is taken for that symbol, where the strides can follow."""
    shape: list[Any] = [{"symbol": sizes[size]} if size in sizes else size for size in tensor.shape]
    stride: list[Any] = list(tensor.stride())
    step, factors = 1, [1]
    for dim in sorted(range(tensor.dim()), key=lambda dim: (tensor.stride(dim), -dim)):
        if tensor.shape[dim] != 1 and tensor.stride(dim) != step:
            shape, stride = list(tensor.shape), list(tensor.stride())
            break
        stride[dim] = {"call": "Mul", "of": list(factors)}
        step, factors = step * tensor.shape[dim], [*factors, shape[dim]]
    return Input(value, dtype_name(tensor.dtype), str(tensor.device), shape, stride, requires_grad, not requires_grad)
