"""The compiled regions of a run that is compared with an eager one, and what their graphs say."""

import re
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from dispatchdbg.analysis.arrays import Array
from dispatchdbg.analysis.diff.columns import Run
from dispatchdbg.model import traits
from dispatchdbg.model.events import GRAPH, Frame, TensorRef
from dispatchdbg.model.graph import Graph, Node, is_backward, position_in, tagged
from dispatchdbg.store.graphs import StoredGraphs

# Their result holds each element of their first argument once.
_REARRANGES = re.compile(
    r"aten\.(t|transpose|permute|movedim|swapaxes|m?T|numpy_T|(_unsafe_)?view(_as)?|reshape(_as)?|(un)?flatten"
    r"|(un)?squeeze|contiguous|detach|alias)\..*"
)
_TAKES_PART = re.compile(r"aten\.(slice|select|narrow|\w*split\w*|chunk|unbind|diagonal|as_strided)\..*")


class Maker(NamedTuple):
    node: Node
    frame: Frame  # its innermost
    is_last: bool  # whether no other node reads what it makes


class Regions:
    """`side` is the compiled run's, and `ops` are the rows of its regions' calls, forward and backward."""

    def __init__(self, runs: tuple[Run, Run], side: int) -> None:
        self.side, self.compiled, self.eager = side, runs[side], runs[1 - side]
        self.ops = np.flatnonzero(self.compiled.is_region)
        self.events = {op: self.compiled.event(op) for op in self.ops.tolist()}
        self._stored = StoredGraphs(self.compiled.trace)
        self._graphs: dict[int, Graph | None] = {}
        self._makers: dict[tuple[int, str], Maker | None] = {}  # by a graph's event and an output's name

    @classmethod
    def of_one(cls, runs: tuple[Run, Run]) -> Self | None:
        """None unless just one of the runs is compiled."""
        sides = [side for side, run in enumerate(runs) if run.is_region.any()]
        return cls(runs, sides[0]) if len(sides) == 1 else None

    def graph(self, op: int) -> Graph | None:
        index = self.events[op].details.get(GRAPH) if op in self.events else None
        if type(index) is not int:
            return None
        if index not in self._graphs:
            # The digests are compared without it too, so a graph that is lost or damaged is no error.
            self._graphs[index] = self._stored.if_readable(index)
        return self._graphs[index]

    @cached_property
    def lines(self) -> Array | None:
        """Those of all graphs' nodes, as `Run.ops` has lines. None if a graph is missing."""
        graphs = {id(graph): graph for graph in map(self.graph, self.events)}.values()
        if not all(graphs):
            return None
        frames = {site.stack[0] for graph in graphs if graph for site in graph.sites if site.stack}
        return np.array([self.line_of(frame) for frame in frames], np.uint32)

    def line_of(self, frame: Frame) -> int:
        return self.compiled.line(frame.file, frame.line) & 0xFFFFFFFF

    @cached_property
    def glue(self) -> Array:
        """The compiled run's ops that exist because of a region: its kernels, and autograd's sums and copies."""
        ops = self.compiled.ops
        return ops.within | (ops.backward & ((ops.forward < 0) | np.isin(ops.forward, ops.index[self.ops])))

    def may_pair(self, side: int, by_line: bool) -> Array:
        """The ops that the alignment may give a partner."""
        if side == self.side:
            return ~self.compiled.is_region & ~self.glue
        ops = self.eager.ops
        # Gradients reach `.grad` one by one in eager mode, and together, in another order, after a region.
        free: Array = ~(ops.backward & (ops.forward < 0))
        if by_line:
            return free
        # An op in a region's place must not pass for a like op next to the region.
        return free & (False if self.lines is None else ~np.isin(ops.line, self.lines))

    def output(self, write: int) -> TensorRef:
        writes = self.compiled.writes
        op = int(writes.op[write])
        event = self.events.get(op) or self.compiled.event(op)
        return event.outputs[write - int(np.searchsorted(writes.index, event.index))]

    def node(self, write: int) -> Maker | None:
        """The node that makes a forward's result, or last writes its input, and that node's line."""
        op = int(self.compiled.writes.op[write])
        graph = self.graph(op)
        if graph is None or is_backward(self.events[op]):
            return None
        key = self.events[op].details[GRAPH], self.output(write).name
        if key not in self._makers:
            self._makers[key] = _maker(graph, key[1])
        return self._makers[key]

    def is_whole_result(self, write: int) -> bool:
        """Not a part of a larger tensor, nor what may be a saved activation of a region with no graph."""
        event = self.events.get(int(self.compiled.writes.op[write]))
        if event is None or GRAPH not in event.details:
            return False
        ref, made = self.output(write), self.node(write)
        return ref.numel * ref.itemsize >= ref.nbytes and not (made and _TAKES_PART.fullmatch(made.node.op))


def _maker(graph: Graph, name: str) -> Maker | None:
    makers, views = {value: node for node in graph.nodes for value in node.results}, list[Node]()
    try:
        if name.startswith("input"):
            node = _last_writer(graph, graph.inputs[position_in(name)].value)
        else:
            node = makers.get(next(tagged(graph.outputs[position_in(name)], "tensor"), -1))
    except (LookupError, TypeError, ValueError):  # the graph is not that of this event
        return None
    while node and node not in views and _REARRANGES.fullmatch(node.op) and node.reads and node.reads[0] in makers:
        views.append(node)
        node = makers[node.reads[0]]
    if not (node and (stack := graph.sites[node.site].stack)):
        return None
    values = {value for one in (node, *views) for value in one.results}
    return Maker(node, stack[0], all(one in views for one in graph.nodes if values.intersection(one.reads)))


def _last_writer(graph: Graph, value: int) -> Node | None:
    names, found = {value}, None
    for node in graph.nodes:
        if node.reads and node.reads[0] in names:
            in_place = traits.is_in_place(node.op)
            found = node if in_place else found
            if in_place or _REARRANGES.fullmatch(node.op) or _TAKES_PART.fullmatch(node.op):
                names.update(node.results)
    return found
