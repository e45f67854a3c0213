"""Calling a compiled function's Python code again, to see whether it still does what the graph says.

A stale constant or a missing guard shows only here: the graph is compiled faithfully, but is no longer the function.
"""

import dataclasses
import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

import torch

from dispatchdbg.model.graph import Graph, Node, input_name, result_name
from dispatchdbg.ops.arguments import Undecodable
from dispatchdbg.ops.call import Outputs
from dispatchdbg.regions import symbols
from dispatchdbg.regions.compiler import symbol_values

_DEEPEST = 6  # levels of containers in what a function returns


def same_call(code: CodeType, frame: FrameType) -> Callable[[], list[torch.Tensor]]:
    """The original code, on the arguments of the frame that runs dynamo's version. It gives the tensors returned."""
    given, names, keywords = frame.f_locals, iter(code.co_varnames), {}
    args = [given[next(names)] for _ in range(code.co_argcount)]
    for name in (next(names) for _ in range(code.co_kwonlyargcount)):
        keywords[name] = given[name]
    args += given[next(names)] if code.co_flags & inspect.CO_VARARGS else ()
    keywords |= given[next(names)] if code.co_flags & inspect.CO_VARKEYWORDS else {}
    cells = tuple(CellType(given[name]) if name in given else CellType() for name in code.co_freevars)
    function = FunctionType(code, frame.f_globals, closure=cells)
    return lambda: list(_tensors_in(function(*args, **keywords), _DEEPEST))


def _tensors_in(value: Any, depth: int) -> Iterator[torch.Tensor]:
    if torch.is_tensor(value):
        yield value
    elif depth and (isinstance(value, Mapping | list | tuple) or dataclasses.is_dataclass(value)):
        items = (
            value
            if isinstance(value, list | tuple)
            else (value if isinstance(value, Mapping) else vars(value)).values()
        )
        for item in items:
            yield from _tensors_in(item, depth - 1)


class Lineage:
    """Numbers each value of a graph by how it is computed, so that two graphs can be compared with no arithmetic."""

    def __init__(self, graph: Graph, inputs: Sequence[Any]) -> None:
        self.graph, self._symbols = graph, symbol_values(graph, inputs)
        self._values = {
            item.value: hash((given.untyped_storage(), given.storage_offset(), given.shape, given.stride()))
            for item, given in zip(graph.inputs, inputs, strict=True)
            if torch.is_tensor(given)
        }
        self.nodes: list[int] = []
        for node in graph.nodes:
            self.nodes.append(hash(json.dumps([node.op, self._plain(node.args), self._plain(node.kwargs)])))
            self._values |= {value: hash((self.nodes[-1], at)) for at, value in enumerate(node.results)}

    def _plain(self, item: Any) -> Any:
        match item:
            case list(items) | {"tuple": list(items)}:
                return list(map(self._plain, items))
            case {"tensor": int(value)}:
                return self._values.get(value)
            case {"symbol": _} | {"call": _}:
                try:
                    return symbols.evaluate(item, self._symbols)
                except Undecodable:  # it depends on data
                    return item
            case dict():
                return {name: self._plain(one) for name, one in item.items()}
        return item

    def first_not_in(self, other: "Lineage", leading_to: str | None = None) -> Node | None:
        """The first node that the other graph lacks, of all or of those that an output comes from."""
        theirs, outputs = set(other.nodes), {result_name(at): one for at, one in enumerate(self.graph.outputs)}
        candidates = [*self.graph.leading_to(outputs.get(leading_to or "")), *range(len(self.nodes))]
        return next((self.graph.nodes[at] for at in candidates if self.nodes[at] not in theirs), None)


def matched(expected: Outputs, inputs: Sequence[torch.Tensor], results: Sequence[Any]) -> Outputs:
    """Dynamo's code puts the graph's results into what the function returns, so each is taken for the nearest."""
    actual = {input_name(at): tensor for at, tensor in enumerate(inputs)}
    tensors = list(filter(torch.is_tensor, results))

    def distance(one: torch.Tensor, wanted: torch.Tensor) -> tuple[bool, bool, float]:
        gap = (
            (one.to(wanted.device) != wanted)
            * (one.to(wanted.device, torch.complex128) - wanted.to(torch.complex128)).abs()
            if one.shape == wanted.shape
            else None
        )
        return gap is None, one.dtype != wanted.dtype, 0.0 if gap is None else float(gap.nan_to_num(0.0, 0.0).sum())

    for name, wanted in expected.items():
        if name not in actual and tensors:
            actual[name] = min(tensors, key=lambda one: distance(one.detach(), wanted)).detach()
    return actual
