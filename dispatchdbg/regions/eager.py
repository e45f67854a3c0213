"""Running a region's graph op by op in its own dtypes, as the program would run without the compiler."""

import bisect
import contextlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from dispatchdbg import compiler_compat, torch_compat
from dispatchdbg.compiler_compat import tree_leaves
from dispatchdbg.model.events import Access
from dispatchdbg.model.graph import FUNCTION, HIGHER_ORDER, Graph, Node, tagged
from dispatchdbg.model.violation import Violation
from dispatchdbg.ops import domains
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.precision import roundoff
from dispatchdbg.regions.call import RegionCall
from dispatchdbg.regions.draws import DrawLog, Draws
from dispatchdbg.regions.interpreter import Interpreter, Mode


class Place(NamedTuple):
    """An op inside a region: part of what a node does, or of its backward."""

    node: Node
    op: str
    is_backward: bool


Watch = Callable[[Place, Call, Callable[[], Any]], Any]  # runs an op, which it is given as a function, and returns


class OpFailed(Exception):
    """An op of the definition was given a bad input, or raised the exception that is this one's cause."""

    def __init__(self, place: Place, violation: Violation | None = None, call: Call | None = None) -> None:
        super().__init__(violation.message if violation else place.op)
        self.place, self.violation, self.call = place, violation, call


class _Handing(Mode):
    def __init__(self, run: "OpByOp") -> None:
        super().__init__()
        self._run = run

    def handle(self, call: Call, run: Callable[[], Any]) -> Any:
        return self._run.handle(call, run)

    def handle_higher_order(self, name: str, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        return self._run.after_higher_order(run())


class OpByOp(Interpreter):
    """Runs a call once, and knows for each op below autograd which node it belongs to.

    With a log, random ops give the numbers in it.
    """

    def __init__(self, call: RegionCall, log: DrawLog | None) -> None:
        super().__init__(call.program)
        self.region, self._mode = call, _Handing(self)
        self._draws = Draws(log, self._mode) if log else None
        self._node: Node | None = None
        self._numbers: list[int] = []  # autograd's sequence number when each node began
        self._nodes: list[Node] = []
        # A `cond` runs as a plain `if`, so that its ops are in sight. Its seeds would not be in the graph's order.
        conds = (node for node in call.graph.all_nodes() if node.op == f"{HIGHER_ORDER}cond")
        self._branching = set() if any(body.draws for body in call.graph.bodies) else set(map(id, conds))
        self._traced = _in_traced_bodies(call.graph, self._branching)

    def evaluate(self, **how: Any) -> Outputs:
        with contextlib.ExitStack() as stack:

            def function(inputs: list[Any]) -> list[Any]:
                stack.enter_context(self._mode)  # it stays on for the backward
                return self.run(inputs)

            outputs = self.region.run(function, **how)
        if self._draws:
            self._draws.finish()
        return outputs

    def place(self, op: str) -> Place | None:
        """None outside the graph, as while its results are gathered."""
        node, derivative = self._node, torch_compat.current_autograd_node()
        if node is None and derivative is not None:
            at = bisect.bisect_right(self._numbers, torch_compat.sequence_number_of(derivative)) - 1
            node = self._nodes[at] if at >= 0 else None
        return Place(node, op, derivative is not None) if node else None

    def call(self, node: Node, target: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        if id(node) in self._traced:
            return self.call_traced(target, args, kwargs)
        if id(node) in self._branching:
            predicate, if_true, if_false, operands = args
            return (if_true if predicate else if_false)(*operands)
        if self._node is None and torch_compat.current_autograd_node() is None:
            self._numbers.append(torch_compat.next_sequence_number())
            self._nodes.append(node)
        outer, self._node = self._node, node
        # As under the compiler, dropout then draws a mask, and not the factors that the CPU's kernel multiplies by.
        try:
            with compiler_compat.enable_python_dispatcher() if node.draws else contextlib.nullcontext():
                return self.call_node(node, target, args, kwargs)
        except (RuntimeError, IndexError, ValueError, AssertionError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise OpFailed(Place(node, node.op, False)) from error
        finally:
            self._node = outer

    def call_node(self, node: Node, target: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        return target(*args, **kwargs)

    def call_traced(self, target: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        return target(*args, **kwargs)

    def handle(self, call: Call, run: Callable[[], Any]) -> Any:
        if (place := self.place(call.op.name)) is None:
            return run()
        # On a GPU, a bad index or a failed assertion would kill the context.
        if violation := domains.violation(call):
            raise (
                OpFailed(place, violation, call.map(lambda _, one: one.detach()))
                if domains.out_of_range(call)
                else OpFailed(place)
            )
        if call.op.base == "_assert_async" and not call.first:
            raise AssertionError(call.get("assert_msg", "an assertion failed"))
        # The backward of attention is tagged as random, but is given the state that its forward drew from.
        if call.draws and not call.op.base.endswith("_backward") and (draws := self._draws):
            return self.run_op(place, call, lambda: draws.answer(call, run))
        return self.run_op(place, call, run)

    def run_op(self, place: Place, call: Call, run: Callable[[], Any]) -> Any:
        return run()

    def after_higher_order(self, result: Any) -> Any:
        return result


def _in_traced_bodies(graph: Graph, branching: set[int], is_traced: bool = False) -> set[int]:
    """The ids of the nodes that a higher-order op may run under vmap or on fake tensors."""
    found = {id(node) for node in graph.nodes if is_traced}
    for node in graph.nodes:
        for body in tagged([node.args, node.kwargs], "graph"):
            is_called = node.op == FUNCTION or id(node) in branching
            found |= _in_traced_bodies(graph.bodies[body], branching, is_traced or not is_called)
    return found


class Result(NamedTuple):
    dtype: torch.dtype
    stride: tuple[int, ...]
    is_fresh: bool  # it shares no memory with the node's arguments


@dataclass
class NodeFacts:
    """What a node's tensors are like in the program's own dtypes. Each list has None for a non-tensor leaf."""

    arguments: list[torch.dtype | None]
    results: list[Result | None]


class EagerRun(OpByOp):
    """Besides its results, it gives what a run in float64 needs to know of the program's dtypes and strides."""

    def __init__(self, call: RegionCall, log: DrawLog | None, watch: Watch | None = None) -> None:
        super().__init__(call, log)
        self._watch = watch
        self.written: set[torch.UntypedStorage] = set()
        self.facts: dict[int, NodeFacts] = {}  # by a node's id
        self.coarsest: dict[tuple[int, bool], torch.dtype] = {}  # that it rounds to, in forward and in backward
        self.drifts: dict[Hashable, dict[str, float]] = {}  # of its sums, cached for the float64 runs

    def call_node(self, node: Node, target: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        given = tree_leaves([args, kwargs])
        result = target(*args, **kwargs)
        storages = {item.untyped_storage() for item in given if is_strided(item)}
        self.facts[id(node)] = NodeFacts(
            [item.dtype if torch.is_tensor(item) else None for item in given],
            [
                Result(item.dtype, item.stride(), item.untyped_storage() not in storages) if is_strided(item) else None
                for item in tree_leaves(result)
            ],
        )
        return result

    def run_op(self, place: Place, call: Call, run: Callable[[], Any]) -> Any:
        self.written.update(
            one.untyped_storage() for _, one in call.tensors(Access.WRITE, Access.UPDATE) if is_strided(one)
        )
        result = self._watch(place, call, run) if self._watch else run()
        self._note(place, list(call.outputs(result).values()))
        return result

    def after_higher_order(self, result: Any) -> Any:
        if place := self.place(""):
            self._note(place, list(filter(torch.is_tensor, tree_leaves(result))))
        return result

    def _note(self, place: Place, outputs: list[torch.Tensor]) -> None:
        key = (id(place.node), place.is_backward)
        dtypes = [tensor.dtype.to_real() for tensor in outputs if roundoff(tensor.dtype) and tensor.numel()]
        if dtypes := dtypes + ([self.coarsest[key]] if key in self.coarsest else []):
            self.coarsest[key] = max(dtypes, key=roundoff)


def is_strided(item: Any) -> bool:
    return torch.is_tensor(item) and item.layout == torch.strided
