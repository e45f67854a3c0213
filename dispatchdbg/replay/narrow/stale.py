"""Testing whether a run's wrong results are those of code that was compiled for an earlier call.

The replay compiles a graph anew where a call differs, so it does not repeat a missing guard. Each guess here is the
graph with one such fault put in, and it stands only if it gives the recorded digests.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from dispatchdbg.model.graph import Graph, Node, input_name, tagged
from dispatchdbg.ops.call import Outputs
from dispatchdbg.regions.call import RegionCall, copies
from dispatchdbg.regions.compiler import symbol_values
from dispatchdbg.regions.eager import EagerRun, OpFailed

_MOST_GUESSES = 16


class Guess(NamedTuple):
    call: RegionCall
    node: int  # its position
    text: str


def confirmed(call: RegionCall, others: list[Graph], is_recorded: Callable[[Outputs], bool]) -> Guess | None:
    guesses = itertools.chain(_without_overlap(call), _with_first_values(call), _from_a_cache(call, others))
    for guess in itertools.islice(guesses, _MOST_GUESSES):
        try:
            if is_recorded(EagerRun(guess.call, None).evaluate()):
                return guess
        except OpFailed:
            continue
    return None


def _with_nodes(call: RegionCall, nodes: list[Node]) -> RegionCall:
    return replace(call, program=replace(call.program, graph=replace(call.graph, nodes=nodes)))


def _from_a_cache(call: RegionCall, others: list[Graph]) -> Iterator[Guess]:
    """Two graphs that differ only in their constants may have been given the same code."""
    ours = call.graph.nodes
    for other in others:
        if other.inputs == call.graph.inputs and [(one.op, one.reads) for one in other.nodes] == [
            (one.op, one.reads) for one in ours
        ]:
            pairs = enumerate(zip(ours, other.nodes, strict=True))
            for at in [at for at, (mine, theirs) in pairs if (mine.args, mine.kwargs) != (theirs.args, theirs.kwargs)][
                :1
            ]:
                text = "it has the constants of an earlier graph of this function, whose code a cache gave for this one"
                yield Guess(_with_nodes(call, other.nodes), at, text)


def _with_first_values(call: RegionCall) -> Iterator[Guess]:
    graph = call.graph
    for name, value in symbol_values(graph, call.inputs).items():
        if (old := graph.hints.get(name)) is None or old == value:
            continue
        users = [at for at, node in enumerate(graph.nodes) if name in tagged([node.args, node.kwargs], "symbol")]
        for frozen in [[at] for at in users] + [users] * (len(users) > 1):
            nodes = [
                replace(node, args=_fixed(node.args, name, old), kwargs=_fixed(node.kwargs, name, old))
                if at in frozen
                else node
                for at, node in enumerate(graph.nodes)
            ]
            stale = _with_nodes(call, nodes)
            yield Guess(
                stale,
                frozen[0],
                f"it still computes with {old:g}, the value that it was compiled for, and not {value:g}",
            )


def _fixed(item: Any, name: str, number: float) -> Any:
    if isinstance(item, dict):
        return number if item == {"symbol": name} else {key: _fixed(one, name, number) for key, one in item.items()}
    return [_fixed(one, name, number) for one in item] if isinstance(item, list) else item


def _without_overlap(call: RegionCall) -> Iterator[Guess]:
    graph, inputs = call.graph, call.inputs
    for written in graph.mutated:
        for at, other in enumerate(inputs):
            if (
                at != written
                and torch.is_tensor(other)
                and other.untyped_storage() is inputs[written].untyped_storage()
            ):
                readers = (number for number, node in enumerate(graph.nodes) if graph.inputs[at].value in node.reads)
                apart = replace(call, inputs=[*inputs[:at], *copies([other]), *inputs[at + 1 :]])
                text = f"it reads {input_name(at)} as if that did not overlap {input_name(written)}, which it writes"
                yield from (Guess(apart, reader, text) for reader in itertools.islice(readers, 1))
