"""What a collective adds to its event: its group, and its number within that group. Nothing here communicates."""

import contextlib
import threading
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.model.events import Access, Source, is_floating
from dispatchdbg.model.identity import Identity
from dispatchdbg.ops.operator import Operator
from dispatchdbg.record.signatures import Signature
from dispatchdbg.record.storages import StorageState
from dispatchdbg.store.journal import Journal, Segment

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
_MOST_IN_FLIGHT = 256


class Collectives:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._counts: Counter[tuple[Any, ...]] = Counter()
        self._in_flight: deque[StorageState] = deque(maxlen=_MOST_IN_FLIGHT)
        self._lock = threading.Lock()

    def note(
        self, signature: Signature, arguments: dict[str, Any], states: list[StorageState], segment: Segment, index: int
    ) -> None:
        """Before the call, which may never return."""
        if detail := self._describe(signature.op, arguments):
            segment.amend(index, **detail)
        if arguments.get("async_op", signature.op.namespace == "c10d"):
            self._in_flight.extend(states[number] for number in signature.written)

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

    def waited(self) -> None:
        """A result is stored when it is first read. If that was before the wait, it must be stored again."""
        for _ in range(len(self._in_flight)):
            with contextlib.suppress(IndexError):  # another thread waits too
                state = self._in_flight.popleft()
                if state.ranges or state.fingerprints:
                    state.forget(Source.OPAQUE)
                else:
                    self._in_flight.append(state)


def sent_from_outside(signature: Signature, states: list[StorageState]) -> list[tuple[int, int, int]]:
    """The inputs to store. Replay needs none, but a NaN is traced by what each rank sent.

    What opaque work wrote is left out: it may be an earlier collective's result, still on its way.
    """
    return [
        (number, *item.extent)
        for number, (item, state) in enumerate(zip(signature.inputs, states, strict=True))
        if item.access in (Access.READ, Access.UPDATE) and is_floating(item.dtype)
        if state.id and state.source in (Source.OUTSIDE, Source.SHARED) and state.epoch == state.place.epoch
    ]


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
