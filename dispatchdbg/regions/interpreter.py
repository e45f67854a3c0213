"""Running a stored graph, node by node. The graph is untrusted: it can only pick allowed ops and pass them data."""

import itertools
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import fx

from dispatchdbg import compiler_compat, torch_compat
from dispatchdbg.compiler_compat import tree_leaves
from dispatchdbg.devices.base import own_work
from dispatchdbg.model.graph import HIGHER_ORDER, Graph, Node, tagged
from dispatchdbg.ops import arguments, dispatch
from dispatchdbg.ops.arguments import DTYPES, Undecodable
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.operator import Operator, operator_of
from dispatchdbg.regions import settings, symbols
from dispatchdbg.regions.symbols import Symbols

STORED_HIGHER_ORDER = (
    "autograd_function_apply", "flex_attention", "cond", "while_loop", "map_impl", "scan", "associative_scan",
)  # fmt: skip
# A compiler writes messages and options into the code that it generates. An einsum equation needs no more than these.
_UNSAFE_TEXT = re.compile(r"[^A-Za-z0-9_ ,.>-]")
_T = TypeVar("_T")


class MissingOp(Exception):
    """A node's op is not registered in this process, or may not run."""


class Mode(torch_compat.TorchDispatchMode):
    """A mode that is handed each op that is not composite. A higher-order op runs with the mode off."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def handle(self, call: Call, run: Callable[[], Any]) -> Any:
        raise NotImplementedError

    def handle_higher_order(self, name: str, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        return run()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch_compat.OpOverload):
            return self.handle_higher_order(func.name(), args, kwargs, lambda: func(*args, **kwargs))
        op = operator_of(func)
        if op.is_composite and dispatch.runs_as_parts(op, args):
            return dispatch.call_parts(self, op, args, kwargs)
        return self.handle(Call(op, op.bind(args, kwargs)), partial(dispatch.call_faithfully, op, *args, **kwargs))


@dataclass
class Program:
    """A graph, with the ops and devices that its names stand for in this process."""

    graph: Graph
    operator: Callable[[str], Operator | None]
    device: Callable[[str], torch.device]

    def missing_op(self) -> Node | None:
        for node in self.graph.all_nodes():
            if node.op.removeprefix(HIGHER_ORDER) not in STORED_HIGHER_ORDER and self.operator(node.op) is None:
                return node
        return None


class Interpreter:
    """Runs a program once. A subclass overrides `call` to watch or change what each node does."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.values: dict[int, Any] = {}  # of the outermost graph, while they are needed
        self.symbols: Symbols = {}

    def call(self, node: Node, target: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        return target(*args, **kwargs)

    def node_settings(self, node: Node) -> dict[str, Any]:
        return node.settings

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        return list(self._run(self.program.graph, inputs, self.values, self.symbols))

    def _run(self, graph: Graph, inputs: Sequence[Any], values: dict[int, Any], known: Symbols) -> Any:
        known |= bind_symbols(graph, inputs)
        values |= {item.value: given for item, given in zip(graph.inputs, inputs, strict=True)}
        last_uses = {value: node for node in graph.nodes for value in node.reads}
        for value in tagged(graph.outputs, "tensor"):
            last_uses.pop(value, None)
        decode = partial(self._decode, graph, values, known)
        for changed, nodes in itertools.groupby(graph.nodes, self.node_settings):
            with settings.applied(changed):
                for node in nodes:
                    self._run_node(node, decode, values, known)
                    for value in {value for value in node.reads if last_uses.get(value) is node}:
                        del values[value]
        return decode(graph.outputs)

    def _run_node(self, node: Node, decode: Callable[..., Any], values: dict[int, Any], known: Symbols) -> None:
        keeps_text = not node.op.startswith(("aten.", "prims.", HIGHER_ORDER))  # a custom op is called, not generated
        args = [decode(item, keeps_text) for item in node.args]
        kwargs = {name: decode(item, keeps_text) for name, item in node.kwargs.items()}
        result = self.call(node, self._target(node, args, kwargs), args, kwargs)
        values.update(zip(node.results, tree_leaves(result), strict=True))
        for name, (value, *dim) in node.binds.items():
            known[name] = values[value].shape[dim[0]] if dim else values[value]

    def _target(self, node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if (name := node.op.removeprefix(HIGHER_ORDER)) in STORED_HIGHER_ORDER:
            return compiler_compat.higher_order_op(name)
        if (op := self.program.operator(node.op)) is None:
            raise MissingOp(node.op)
        # torch parses a string given for a device argument, and imports that device's module.
        texts = (name for name, value in op.bind(tuple(args), kwargs).items() if isinstance(value, str))
        if not all(name in op.parameters and "str" in str(op.parameters[name].type) for name in texts):
            raise Undecodable
        return op.func

    def _decode(self, graph: Graph, values: dict[int, Any], known: Symbols, item: Any, keeps_text: bool = False) -> Any:
        decode = partial(self._decode, graph, values, known, keeps_text=keeps_text)
        match item:
            case list():
                return [decode(one) for one in item]
            case str():
                return item if keeps_text else _UNSAFE_TEXT.sub(" ", item)
            case {"tuple": list(items)}:
                return tuple(map(decode, items))
            case {"dict": dict(items)}:
                return {re.sub(r"\W", "_", name): _as_word(decode(one)) for name, one in items.items()}
            case {"symbol": _} | {"call": _}:
                return symbols.evaluate(item, known)
            case {"graph": int(number)}:
                body = graph.bodies[number]
                return as_module(lambda *inputs: self._run(body, inputs, {}, dict(known)), len(body.inputs))
            case {"constant": list(numbers), "dtype": str(dtype), "shape": list(shape), "device": str(device)}:
                with torch_compat.no_modes():  # a compiler folds only a real tensor
                    constant = torch.tensor(decode(numbers), dtype=DTYPES[dtype], device=self.program.device(device))
                    return constant.view(shape).clone()
        return arguments.decode(item, values.__getitem__, self.program.device)


def _as_word(value: Any) -> Any:
    """A kernel's options become Python statements."""
    return re.sub(r"\W", "_", value) if isinstance(value, str) else value


def bind_symbols(graph: Graph, inputs: Sequence[Any]) -> Symbols:
    known: Symbols = {}
    for item, given in zip(graph.inputs, inputs, strict=True):
        pairs = [(item.number, given)]
        if torch.is_tensor(given):
            pairs = [*zip(item.shape, given.shape, strict=False), *zip(item.stride, given.stride(), strict=False)]
        for tree, number in pairs:
            if name := symbols.name_of(tree):
                known.setdefault(name, number)
    return known


def on_own_thread(work: Callable[[], _T]) -> _T:
    """Away from the caller's modes, autocast, autograd hooks and dispatch keys, all of which belong to a thread."""
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1

    def run() -> _T:
        with torch.cuda.device(gpu), own_work():
            return work()

    with ThreadPoolExecutor(1, "dispatchdbg") as pool:
        return pool.submit(run).result()


def as_module(function: Callable[..., Any], inputs: int, outputs: int | None = None) -> fx.GraphModule:
    """Compilers and higher-order ops want a GraphModule. Its code is one call, with no text from the trace."""

    def run_nodes(*given: Any) -> Any:
        return function(*given)

    graph = fx.Graph()
    result: Any = fx.Proxy(graph.call_function(run_nodes, tuple(graph.placeholder(f"x{at}") for at in range(inputs))))
    graph.output(result.node if outputs is None else tuple(result[at].node for at in range(outputs)))
    return fx.GraphModule({}, graph)
