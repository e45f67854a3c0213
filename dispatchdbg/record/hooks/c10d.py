"""What a collective adds to its event: its group, and its number within that group. Nothing here communicates."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.model.identity import Identity
from dispatchdbg.ops.operator import Operator
from dispatchdbg.record.core import OpenEvent
from dispatchdbg.record.hooks.front_end import FrontEnd

# By how an op's name begins, without underscores. Ranks may reach one collective through different ops.
_FAMILIES = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "sharddimalltoall": "all_to_all",
    "monitoredbarrier": "barrier",
    "isend": "send",
    "irecv": "recv",
    **{name: name for name in ("broadcast", "reduce", "gather", "scatter", "barrier", "send", "recv")},
}
_REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")


class CollectiveHooks:
    """Owns the count of each group's collectives. The dispatch mode records the ops themselves."""

    def __init__(self, front_end: FrontEnd) -> None:
        self._front_end, self._recorder, self._journal = front_end, front_end.recorder, front_end.session.journal
        self._counts: Counter[tuple[Any, ...]] = Counter()
        self._lock = threading.Lock()

    def collective_begun(self, op: Operator, event: OpenEvent) -> None:
        """Before the call, which may never return."""
        arguments = op.bind(event.args, event.kwargs)
        if detail := self._describe(op, arguments):
            self._recorder.annotate(event, **detail)
        if arguments.get("async_op", op.namespace == "c10d"):
            self._recorder.memory.writes_later(event)

    def waited(self, original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        with self._front_end.suspended():  # gloo finishes some with a copy from its own buffer
            done = original(*args, **kwargs)
        self._recorder.memory.late_writes_arrived()
        return done

    def _describe(self, op: Operator, arguments: dict[str, Any]) -> dict[str, Any]:
        """The event's detail. A send or receive is numbered among those of its sender, receiver and tag."""
        name = op.base.replace("_", "")
        family = next((family for start, family in _FAMILIES.items() if name.startswith(start)), None)
        group = _group_of(arguments) if family else None
        if group is None:
            return {}
        ranks = _ranks_of(group)
        detail: dict[str, Any] = {"collective": family, "group": group.group_name, "ranks": ranks}
        key: tuple[Any, ...] = (group.group_name, *ranks)
        other = next((arguments[name] for name in ("root_rank", "src", "dst") if name in arguments), None)
        other = ranks[other] if isinstance(other, int) and 0 <= other < len(ranks) else None
        if family in ("send", "recv"):
            detail |= {"peer": other, "tag": arguments.get("tag", 0)}
            key += (family, other, detail["tag"])
        elif other is not None:
            detail["root"] = other
        if "reduce_op" in arguments:
            detail["reduction"] = _reduction(arguments["reduce_op"])
        with self._lock:
            if not self._counts:  # a program may choose its rank after the recording has begun
                self._journal.update_metadata(environment=Identity.current().to_json())
            if key not in self._counts and family not in ("send", "recv"):
                self._journal.update_metadata(
                    environment={"missed_collectives": {group.group_name: _issued_so_far(group)}}
                )
            self._counts[key] += 1
            return {**detail, "sequence": self._counts[key]}


def _group_of(arguments: dict[str, Any]) -> Any:
    """None where the op is about to raise."""
    given = arguments.get("process_group", arguments.get("group_name"))
    with contextlib.suppress(RuntimeError, TypeError):
        if isinstance(given, str):
            return torch_compat.process_group_named(given)
        return torch.distributed.ProcessGroup.unbox(given) if isinstance(given, torch.ScriptObject) else given
    return None


def _ranks_of(group: Any) -> list[int]:
    try:
        return torch.distributed.get_process_group_ranks(group)
    except (KeyError, ValueError, RuntimeError):  # a group that was made by hand
        return []


def _issued_so_far(group: Any) -> int:
    """Ranks whose traces begin at different points number their collectives differently."""
    try:
        return torch_compat.collectives_issued(group)
    except (RuntimeError, ValueError, AttributeError):
        return 0


def _reduction(given: Any) -> str | None:
    if isinstance(given, str):
        return given.lower()
    number: Callable[[], int] | None = getattr(given, "op", None)
    return dict(enumerate(_REDUCTIONS)).get(number()) if number else None
