"""What the frames of a fatal exception know and no row does. Reading them runs none of the program's code."""

import dis
import itertools
from collections import deque
from collections.abc import Iterator
from types import FrameType, ModuleType, TracebackType
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.model.errors import describe, is_out_of_memory, is_stale_save
from dispatchdbg.model.events import Access
from dispatchdbg.model.run import Failure, KeptGraph, Operand, Saved
from dispatchdbg.record.callsite import frames
from dispatchdbg.record.callsite.locator import Locator
from dispatchdbg.record.core import Recorder

_MOST_OPERANDS = 16
_MOST_NODES = 500_000  # of autograd's graph that are visited
_MOST_ITEMS = 50_000  # in one variable
_MOST_GRAPHS = 3
_CONTAINERS: tuple[Any, ...] = (list, tuple, deque, dict)
_LOADS_A_VARIABLE = ("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF", "STORE_FAST_LOAD_FAST")


class PostMortem:
    """Adds to a Failure whichever of its optional parts that kind of error calls for."""

    def __init__(self, recorder: Recorder, locator: Locator) -> None:
        self._recorder, self._locator = recorder, locator

    def examine(self, error: BaseException, failure: Failure) -> None:
        entries = list(_entries(error.__traceback__))
        if is_out_of_memory(failure.error):
            if failure.index is None:
                self._recorder.census.ran_out(None)
            failure.graphs = self._kept_graphs([entry.tb_frame for entry in entries])
        elif is_stale_save(failure.error):
            engines = [entry.tb_frame for entry in entries if entry.tb_frame.f_code is torch_compat.RUN_BACKWARD]
            failure.saved = self._stale_save(engines[-1], failure.error) if engines else None
        elif failure.index is None and entries and _is_torchs(error, entries[-1]):
            failure.operands = [self._operand(*named) for named in _tensors_at_hand(entries)]

    def _operand(self, name: str, tensor: torch.Tensor) -> Operand:
        storage, it = self._recorder.memory.describe(tensor, Access.NONE)
        return Operand(name, it.dtype, it.device, list(it.shape), list(it.stride), it.offset, storage)

    def _stale_save(self, engine: FrameType, description: str) -> Saved | None:
        """The first node, in the engine's order, that raises this same error when it unpacks a tensor."""
        for node in reversed(_graph(torch_compat.engine_roots(engine))):
            for tensor, version, unpack in torch_compat.saved_by(node):
                if f"{list(tensor.shape)}]" in description and f"is at version {version};" in description:
                    try:
                        unpack()
                    except RuntimeError as again:
                        if describe(again).partition("Hint")[0] == description.partition("Hint")[0]:
                            return Saved(node.name(), self._locator.event_of(node), self._operand("", tensor))
        return None

    def _kept_graphs(self, stack: list[FrameType]) -> list[KeptGraph]:
        """The largest, among the variables of the user's own frames."""
        graphs, seen, budget = [], set[int](), _MOST_NODES
        for frame in (frame for frame in stack if frames.is_users_own(frame.f_code)):
            for name, value in _variables(frame):
                if id(value) in seen or budget <= 0:
                    continue
                seen.add(id(value))
                roots = [tensor.grad_fn for _, tensor in _tensors_in(name, value, 3) if tensor.grad_fn is not None]
                if nodes := _graph(roots):
                    budget -= len(nodes)
                    ends = (self._locator.event_of(node) for node in (nodes[0], nodes[-1]))
                    graphs.append(KeptGraph(name, len(roots), len(nodes), *ends))
        return sorted(graphs, key=lambda graph: -graph.nodes)[:_MOST_GRAPHS]


def _entries(traceback: TracebackType | None) -> Iterator[TracebackType]:
    while traceback:
        if not frames.is_ours(traceback.tb_frame.f_code.co_filename):
            yield traceback
        traceback = traceback.tb_next


def _instructions(entry: TracebackType) -> list[dis.Instruction]:
    """Up to the one that failed."""
    return [one for one in dis.get_instructions(entry.tb_frame.f_code) if one.offset <= entry.tb_lasti]


def _is_torchs(error: BaseException, innermost: TracebackType) -> bool:
    """Its Python code raised it, or a call of its C++ code did."""
    if frames.is_torch(innermost.tb_frame.f_code.co_filename):
        return True
    is_its_kind = isinstance(error, RuntimeError) or str(error).startswith("Dimension out of range")
    return is_its_kind and _instructions(innermost)[-1].opname not in ("RAISE_VARARGS", "RERAISE")


def _tensors_at_hand(entries: list[TracebackType]) -> list[tuple[str, torch.Tensor]]:
    """Innermost first: all that torch's own frames have, and those that the call into torch names."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for entry in reversed(entries):
        is_torch = frames.is_torch(entry.tb_frame.f_code.co_filename)
        for name, value in (*_named_in_expression(entry), *(entry.tb_frame.f_locals.items() if is_torch else ())):
            for path, tensor in _tensors_in(name, value, 2):
                found.setdefault(id(tensor), (path, tensor))
        if not is_torch:
            break
    return list(found.values())[:_MOST_OPERANDS]


def _named_in_expression(entry: TracebackType) -> list[tuple[str, object]]:
    """The variables, with any attributes that follow them, in the source span of the instruction that failed."""
    *earlier, failed = _instructions(entry)
    scope, (start, stop) = {**entry.tb_frame.f_globals, **entry.tb_frame.f_locals}, _span(failed)
    named: list[tuple[str, object]] = []
    for one in (one for one in earlier if start <= _span(one)[0] and _span(one)[1] <= stop):
        if one.opname.startswith(_LOADS_A_VARIABLE):  # Python 3.13 loads two with one instruction
            names = one.argval if isinstance(one.argval, tuple) else [one.argval]
            named += [(name, scope.get(name)) for name in names["STORE" in one.opname :]]
        elif one.opname == "LOAD_ATTR" and named and not _is_tensor(named[-1][1]):
            name, value = named.pop()
            named.append((f"{name}.{one.argval}", torch_compat.attributes_of(value).get(one.argval)))
    return named


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    at = instruction.positions or dis.Positions()
    return (at.lineno or 0, at.col_offset or 0), (at.end_lineno or 0, at.end_col_offset or 0)


def _is_tensor(value: object) -> bool:
    """By its type, since isinstance would wake a lazy proxy."""
    return issubclass(type(value), torch.Tensor)


def _tensors_in(name: str, value: Any, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    """Each with the expression that gives it."""
    if _is_tensor(value):
        yield name, value
    elif depth and (kind := next((one for one in _CONTAINERS if issubclass(type(value), one)), None)):
        items = dict.items(value) if kind is dict else enumerate(kind.__iter__(value))
        for key, item in list(itertools.islice(items, _MOST_ITEMS)):
            yield from _tensors_in(f"{name}[{repr(key) if type(key) in (int, str) else '...'}]", item, depth - 1)


def _variables(frame: FrameType) -> Iterator[tuple[str, object]]:
    """With the attributes of each, such as a meter's `sum`."""
    for name, value in {**frame.f_globals, **frame.f_locals}.items():
        if not (name.startswith(("__", "<")) or issubclass(type(value), ModuleType | type)):
            yield name, value
            yield from ((f"{name}.{inner}", item) for inner, item in torch_compat.attributes_of(value).items())


def _graph(roots: list[Any]) -> list[Any]:
    """The nodes that can be reached, oldest first, without those of leaves."""
    seen, pending = set[Any](), list(roots)
    while pending and len(seen) < _MOST_NODES:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    inner = (node for node in seen if torch_compat.sequence_number_of(node) < 2**63)
    return sorted(inner, key=torch_compat.sequence_number_of)
