"""The definition of a compiled region: the graph that dynamo captured, as ATen ops. It is plain data, stored as JSON.

An argument is written as in an event's `args`, with these additions:

    {"tensor": n}                   the value with that id, which is an input or a node's result
    {"symbol": "s0"}                a dynamic size or number
    {"call": "Mul", "of": [...]}    arithmetic on symbols
    {"constant": [...], "dtype": "int64", "shape": [1], "device": "cpu"}
    {"graph": n}                    one of `bodies`, for a higher-order op
    {"tuple": [...]}, {"dict": {...}}
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property
from typing import Any, Self

from dispatchdbg.model.conformance import conforms
from dispatchdbg.model.events import Event, Frame

HIGHER_ORDER = "higher_order."
FUNCTION = f"{HIGHER_ORDER}autograd_function_apply"  # its bodies are an autograd.Function's forward and backward


@dataclass
class Input:
    """A tensor, or with no dtype a number. Sizes and strides may be symbolic."""

    value: int
    dtype: str | None = None
    device: str = "cpu"
    shape: list[Any] = field(default_factory=list)
    stride: list[Any] = field(default_factory=list)
    requires_grad: bool = False
    is_leaf: bool = True
    number: Any = None


@dataclass
class Node:
    """One call, as the program made it: before autograd has opened composite ops, and with autocast's casts."""

    op: str
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[int]  # a value id for each leaf of what it returns
    site: int
    settings: dict[str, Any] = field(default_factory=dict)  # those that differ from the graph's
    binds: dict[str, list[int]] = field(default_factory=dict)  # for a symbol: a value, and the dimension it is in
    draws: bool = False  # random numbers
    checkpoint: int = 0  # nodes with the same number are recomputed together in backward

    @cached_property
    def reads(self) -> list[int]:
        return list(tagged([self.args, self.kwargs], "tensor"))


@dataclass
class Site:
    """The frames from the compiled function inward, innermost first, and the module's path from there."""

    stack: list[Frame]
    module: str | None = None


@dataclass
class Graph:
    inputs: list[Input] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: Any = None
    bodies: list["Graph"] = field(default_factory=list)
    # A body leaves the rest empty, and uses those of the outermost graph.
    device: str = "cpu"  # the first other one that it uses, if any
    sites: list[Site] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)  # grad mode, autocast and flags, when it was compiled
    compiler: dict[str, Any] = field(default_factory=dict)  # Inductor's and AOT autograd's options
    custom_passes: list[str] = field(default_factory=list)  # options that held the program's own code
    hints: dict[str, Any] = field(default_factory=dict)  # each symbol's value when it was compiled
    mutated: list[int] = field(default_factory=list)  # positions among the inputs

    def all_nodes(self) -> Iterator[Node]:
        yield from self.nodes
        for body in self.bodies:
            yield from body.all_nodes()

    @property
    def draws(self) -> bool:
        return any(node.draws for node in self.all_nodes())

    @property
    def is_built_in(self) -> bool:
        """Whether it has no custom op and no collective."""
        return all(node.op.startswith(("aten.", "prims.", HIGHER_ORDER)) for node in self.all_nodes())

    def leading_to(self, output: Any) -> list[int]:
        """The positions of the nodes that an output is computed from, in order."""
        needed, found = set(tagged(output, "tensor")), []
        for at, node in reversed(list(enumerate(self.nodes))):
            if needed.intersection(node.results):
                found.append(at)
                needed.update(node.reads)
        return found[::-1]

    def following(self, value: int) -> Iterator[int]:
        """The positions of the nodes that are computed from a value, in order."""
        reached = {value}
        for at, node in enumerate(self.nodes):
            if reached.intersection(node.reads):
                reached.update(node.results)
                yield at

    def part(self, kept: Iterable[int], inputs: list[Input], outputs: list[int]) -> Self:
        """Some of its nodes, by position, as a graph of their own."""
        nodes = [self.nodes[position] for position in kept]
        return replace(self, inputs=inputs, nodes=nodes, outputs=[{"tensor": value} for value in outputs], mutated=[])

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self), separators=(",", ":")).encode()

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        """Raises ValueError if it is no graph."""
        try:
            graph = cls._build(data)
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError("its fields are not those of a graph") from error
        if not conforms(graph, cls):
            raise ValueError("a field has the wrong type")
        graph._check(len(graph.sites))
        return graph

    @classmethod
    def _build(cls, data: dict[str, Any]) -> Self:
        parts: dict[str, Any] = {
            "inputs": [Input(**item) for item in data["inputs"]],
            "nodes": [Node(**item) for item in data["nodes"]],
            "bodies": [cls._build(item) for item in data["bodies"]],
            "sites": [Site([Frame(*frame) for frame in item["stack"]], item["module"]) for item in data["sites"]],
        }
        return cls(**(data | parts))

    def _check(self, sites: int) -> None:
        known = {item.value for item in self.inputs}

        def are_known(arguments: Any) -> bool:
            values, bodies = tagged(arguments, "tensor"), tagged(arguments, "graph")
            return all(type(value) is int and value in known for value in values) and all(
                type(body) is int and body in range(len(self.bodies)) for body in bodies
            )

        for node in self.nodes:
            if not are_known([node.args, node.kwargs]) or node.site not in range(sites):
                raise ValueError("a node refers to something that does not come before it")
            known.update(node.results)
        if not are_known(self.outputs) or not all(position in range(len(self.inputs)) for position in self.mutated):
            raise ValueError("it returns or mutates a value that it does not have")
        for body in self.bodies:
            body._check(sites)


def tagged(argument: Any, tag: str) -> Iterator[Any]:
    """What stands under a tag, anywhere in an argument."""
    if isinstance(argument, dict) and tag in argument and len(argument) == 1:
        yield argument[tag]
    elif isinstance(argument, list | dict):
        for item in argument.values() if isinstance(argument, dict) else argument:
            yield from tagged(item, tag)


# A region's tensors, as its events and reports name them.
@cache
def input_name(position: int) -> str:
    return f"input[{position}]"


def result_name(position: int) -> str:
    """Of a forward, an output. Of a backward, the gradient of the input at that position."""
    return f"0[{position}]"


def position_in(name: str) -> int:
    return int(name.rpartition("[")[2].removesuffix("]"))


# The gradient that a backward is given is that of an output, of the tensor that an output views, or of a mutated input.
OF_OUTPUT, OF_BASE, OF_INPUT = TANGENTS = ("grad_output", "grad_base", "grad_input")


def is_backward(event: Event) -> bool:
    """Of a region's call. Not by its phase, which a forward shares when checkpointing runs it again."""
    return any(ref.name.startswith(TANGENTS) for ref in event.inputs)
