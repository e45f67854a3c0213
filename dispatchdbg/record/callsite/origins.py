"""From an autograd node to the forward op that made it, by sequence number."""

import bisect
import operator
import threading
from collections import deque
from typing import Any, NamedTuple

import torch

from dispatchdbg import torch_compat
from dispatchdbg.record.core import Launch, Observer, OpenEvent, Results, Site

next_sequence_number = torch_compat.next_sequence_number
MOST_ORIGINS = 1 << 17
MOST_ENDED_THREADS = 32
_NUMBER = operator.itemgetter(0)  # of an origin


class _Here(threading.local):
    """A thread's id would not do, since autograd's own thread may get that of one that has ended."""

    def __init__(self) -> None:
        self.thread = object()


_here = _Here()


class Origin(NamedTuple):
    """The event that made the autograd node with this sequence number."""

    number: int
    event: int
    site: Site
    task: int  # the backward pass during which the node was made, or -1
    # C++ can ask a node which thread made it, and needs none of these.
    op: str = ""  # empty inside a custom function
    gpu: int | None = None
    thread: object = None


class Origins(Observer):
    """The forward events that made autograd nodes. Each thread counts alone; the first to see a number wins."""

    def __init__(self) -> None:
        self._seen = {threading.get_ident(): next_sequence_number()}
        self._last: tuple[object, Origin | None] = (None, None)
        self._by_thread: dict[int, list[Origin]] = {}
        self._ended: deque[list[Origin]] = deque(maxlen=MOST_ENDED_THREADS)

    def begun(self, event: OpenEvent) -> None:
        """Autograd makes the node of an op, or of a compiled or custom function, just before the call."""
        upcoming, thread = next_sequence_number(), threading.get_ident()
        if upcoming != self._seen.get(thread, 0) and (name := name_of_origin(event)) is not None:
            self._add(thread, upcoming, event, name)

    def made_inside(self, event: OpenEvent, first: int) -> None:
        """A compiled region has made the nodes from this number on, during its call."""
        self._add(threading.get_ident(), first + 1, event, "")
        self._seen[threading.get_ident()] = next_sequence_number()

    def _add(self, thread: int, upcoming: int, event: OpenEvent, op: str) -> None:
        self._seen[thread] = upcoming
        origins = self._by_thread.setdefault(thread, [])
        if origins and origins[-1].number >= upcoming:  # a new thread with an old one's id
            self._ended.append(origins)
            origins = self._by_thread[thread] = []
        task = torch_compat.current_backward_pass()
        op = op if torch.is_grad_enabled() else ""
        fields = (upcoming - 1, event.index, event.at.site, task, op, event.plan.device.index, _here.thread)
        origins.append(tuple.__new__(Origin, fields))  # a named tuple's own constructor is a call of Python
        if len(origins) > MOST_ORIGINS:
            del origins[: MOST_ORIGINS // 2]

    def find(self, node: Any, task: int) -> Origin | None:
        """The op with its number or, for nodes that autograd adds after an op, the nearest below it.

        `task` is the backward pass that runs the node.
        """
        number = torch_compat.sequence_number_of(node)
        if number >= 2**63:  # AccumulateGrad
            return None
        alone = len(self._by_thread) == 1 and not self._ended
        key = (number, task) if alone else (number, task, node.name(), threading.get_ident())
        if (last := self._last)[0] == key:  # a node runs several ops
            return last[1]
        candidates = []
        for origins in (*self._by_thread.values(), *self._ended):
            # Numbers rise by at least one, so the answer lies no further back than this.
            earliest = max(len(origins) - 1 - (origins[-1].number - number), 0) if origins else 0
            at = bisect.bisect_right(origins, number, min(earliest, len(origins)), key=_NUMBER) - 1
            if at >= 0 and origins[at].task != task:  # a node does not run in the backward pass that made it
                candidates.append(origins[at])
        best = _likeliest(node, candidates) if len(candidates) > 1 else next(iter(candidates), None)
        self._last = (key, best)
        return best


def name_of_origin(event: OpenEvent) -> str | None:
    """None for a launch that autograd knows nothing of."""
    if not isinstance(work := event.work, Launch):
        return work.base
    return None if work.results == Results.UNKNOWN else ""


def _likeliest(node: Any, candidates: list[Origin]) -> Origin:
    """Threads repeat each other's numbers. A node is named after its op, and runs with that op's GPU current.

    On the CPU it runs in the thread that called `backward`, which has most likely made it.
    """
    is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
    name = "" if is_custom else node.name().partition("Backward")[0].lower()
    gpu = torch_compat.current_cuda_device() if torch.cuda.is_initialized() else None
    return max(
        candidates,
        key=lambda one: (
            one.number,
            one.op.replace("_", "") == name,
            one.gpu == gpu,
            one.thread is _here.thread,
            one.event,
        ),
    )
