"""Compiling a stored graph again, as the program's `torch.compile` did. That gives the run's code and bits."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from dispatchdbg import compiler_compat
from dispatchdbg.model.graph import Graph, Input, Node, tagged
from dispatchdbg.ops.arguments import DTYPES
from dispatchdbg.ops.call import Outputs
from dispatchdbg.regions import settings, symbols
from dispatchdbg.regions.call import RegionCall
from dispatchdbg.regions.draws import DrawLog, SeedLog, SeedsDrawn, UnmatchedDraws
from dispatchdbg.regions.eager import EagerRun
from dispatchdbg.regions.interpreter import Interpreter, as_module, bind_symbols


class _Tracing(Interpreter):
    def call(self, node: Node, target: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        compiler_compat.mark_for_recomputation(node.checkpoint)
        return target(*args, **kwargs)


class _Code(NamedTuple):
    function: Callable[..., Any]
    fake_mode: compiler_compat.FakeTensorMode
    symbols: symbols.Symbols


class Compiled:
    """One graph under one back end. It owns the code, which is compiled again where a call's sizes need that."""

    def __init__(self, backend: str = "inductor", options: Mapping[str, Any] | None = None, *, static: bool = False):
        self._backend, self._options, self._static = backend, options or {}, static
        self._codes: dict[tuple[Any, ...], list[_Code]] = {}

    def run_op_by_op(self, call: RegionCall) -> None:
        """For code that may be fatal. Raises OpFailed if an op fails by itself, with eager's draws or with its own."""
        EagerRun(call, None).evaluate()
        if call.graph.draws:
            with contextlib.suppress(UnmatchedDraws):
                EagerRun(call, self.first_draw(call)).evaluate()

    def first_draw(self, call: RegionCall) -> DrawLog:
        with contextlib.suppress(SeedsDrawn):
            self.run(call, log := SeedLog())
        return log

    def run(self, call: RegionCall, into: DrawLog | None = None) -> tuple[Outputs, DrawLog]:
        log = into or DrawLog()

        def function(inputs: list[Any]) -> Any:
            compiled = self._code_for(call, inputs).function
            with log:
                return compiled(*inputs)

        with settings.compiler_set_to(call.graph.compiler | dict(self._options)):
            return call.run(function), log

    def _code_for(self, call: RegionCall, inputs: list[Any]) -> _Code:
        graph, values = call.graph, symbol_values(call.graph, inputs)
        shared = _shared_with_mutated(graph, inputs)
        # Only fake tensors that are made from real ones share storages, and those have fixed sizes.
        is_static = self._static or bool(shared)
        codes = self._codes.setdefault((*shared, *(values.items() if is_static else ())), [])
        for code in codes:
            if compiler_compat.guards_hold(code.fake_mode, [(code.symbols[name], values[name]) for name in values]):
                return code
        # Inductor tunes its kernels for the sizes that it first sees.
        hints = values if codes else {name: graph.hints.get(name) or value for name, value in values.items()}
        codes.append(self._compile(call, inputs, None if is_static else hints))
        return codes[-1] if hints == values or is_static else self._code_for(call, inputs)

    def _compile(self, call: RegionCall, inputs: list[Any], hints: symbols.Symbols | None) -> _Code:
        mode, known = compiler_compat.new_fake_mode(), symbol_values(call.graph, inputs)
        program = replace(call.program, graph=(graph := _without_unused_floats(call.graph)))
        unused = _floats(call.graph).keys() - _floats(graph).keys()
        known |= {
            name: compiler_compat.new_symbol(mode, f"s{at}", hint)
            for at, (name, hint) in enumerate((hints or {}).items())
            if name not in unused
        }
        fakes = [_fake(mode, item, given, known) for item, given in zip(graph.inputs, inputs, strict=True)]
        for name, position in _floats(graph).items():
            fakes[position].item_memo = known[name] if hints else None
        module = as_module(lambda *given: _Tracing(program).run(given), len(fakes), len(graph.outputs))
        with compiler_compat.compiling_in(mode):
            return _Code(compiler_compat.BACKENDS[self._backend](module, fakes), mode, known)


def _floats(graph: Graph) -> dict[str, int]:
    """Dynamo passes a float that varies as a tensor, and the graph begins by reading it. Gives each one's position."""
    positions = {item.value: at for at, item in enumerate(graph.inputs)}
    return {
        name: positions[node.reads[0]]
        for node in graph.nodes
        for name in node.binds
        if isinstance(graph.hints.get(name), float) and node.op == "aten.item.default" and node.reads[0] in positions
    }


def _without_unused_floats(graph: Graph) -> Graph:
    """Dynamo may go on reading a float that it has made a constant. The compiler would ask it to start again."""
    arguments = [graph.outputs, *([node.args, node.kwargs] for node in graph.all_nodes())]
    unused, read = _floats(graph).keys() - tagged(arguments, "symbol"), set(tagged(arguments, "tensor"))
    nodes = [node for node in graph.nodes if unused.isdisjoint(node.binds) or read.intersection(node.results)]
    return replace(graph, nodes=nodes)


def symbol_values(graph: Graph, inputs: Sequence[Any]) -> symbols.Symbols:
    return bind_symbols(graph, inputs) | {name: inputs[at].item() for name, at in _floats(graph).items()}


def _shared_with_mutated(graph: Graph, inputs: Sequence[Any]) -> list[tuple[int, ...]]:
    storages = [value.untyped_storage() if torch.is_tensor(value) else None for value in inputs]
    written = {storages[at] for at in graph.mutated}
    return [
        (at, storages.index(storage), inputs[at].storage_offset())
        for at, storage in enumerate(storages)
        if storage is not None and storage in written and storages.count(storage) > 1
    ]


def _fake(mode: compiler_compat.FakeTensorMode, item: Input, given: Any, known: symbols.Symbols) -> Any:
    if item.dtype is None:
        return symbols.evaluate(item.number, known)
    shape, stride = ([symbols.evaluate(size, known) for size in sizes] for sizes in (item.shape, item.stride))
    if not any(isinstance(size, torch.SymInt) for size in (*shape, *stride)):
        return mode.from_tensor(given, static_shapes=True)
    with mode, torch.enable_grad():
        fake = torch.empty_strided(shape, stride, dtype=DTYPES[item.dtype], device=given.device)
        if item.is_leaf or 0 in given.stride():
            return fake.requires_grad_(item.requires_grad)
        return fake.copy_(torch.empty_like(fake, requires_grad=True))
