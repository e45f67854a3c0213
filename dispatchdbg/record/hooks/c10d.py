"""What a collective adds to the trace: its group, its number there, and the wait for it. Nothing here communicates."""

import contextlib
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.devices.base import NO_STREAM
from dispatchdbg.model.collectives import OF, SENT, WAIT_TENSOR, WAITER, Waiter
from dispatchdbg.model.events import Sync
from dispatchdbg.model.identity import Identity
from dispatchdbg.ops.operator import Operator
from dispatchdbg.record.callsite import frames
from dispatchdbg.record.core import Observer, OpenEvent
from dispatchdbg.record.hooks.front_end import FrontEnd, Run
from dispatchdbg.record.hooks.payloads import Delivery, Payloads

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
_PYTHON_API = (
    "torch.distributed.distributed_c10d",
    "torch.distributed.c10d_logger",
    "typing_extensions",
    "contextlib",
    "torch._ops",
    "torch._library.",
)


@dataclass(eq=False)
class _Handle:
    """What a Work, or its future, stands for."""

    index: int
    delivery: Delivery | None
    tensors: list[torch.Tensor]  # until the wait. The Work itself holds them for as long
    is_pending: bool  # the trace has yet to say that the program waited


class CollectiveHooks(Observer):
    """Owns the count of each group's collectives, and their handles. The front end records the ops themselves."""

    def __init__(self, front_end: FrontEnd) -> None:
        self._front_end, self._recorder, self._session = front_end, front_end.recorder, front_end.session
        self._counts: Counter[tuple[Any, ...]] = Counter()
        self._lock = threading.Lock()
        self._is_observing = False
        self._payloads = None if self._session.options.light else Payloads(self._recorder)
        self._described: dict[OpenEvent, dict[str, Any]] = {}  # between `before` and the call
        self._handles: weakref.WeakKeyDictionary[Any, _Handle] = weakref.WeakKeyDictionary()
        # The caller gets the same Python object for a Work only if that is still alive. By thread, until its next op.
        self._latest: dict[int, Any] = {}

    def runner(self, op: Operator, caller: FrameType | None, run: Run) -> Run:
        if not self._is_observing:  # a program with no collectives pays nothing for each op
            self._is_observing = True
            self._recorder.add_observer(self)
        return partial(self._run, op, _waiter(op, caller), run)

    def before(self, event: OpenEvent, inputs: list[torch.Tensor]) -> None:
        self._latest.pop(threading.get_ident(), None)
        is_settled = not self._payloads or self._payloads.about_to_use(event)
        if (op := event.plan.op) and op.is_collective:
            arguments = op.bind(event.args, event.kwargs)
            call = self._described[event] = self._describe(op, arguments, event.plan.device)
            if self._payloads and is_settled and (me := _place_in(op, call)) is not None:
                probe = self._payloads.digest_sent(event, call, me, arguments)
                call |= {} if probe is None else {SENT: probe}

    def _run(self, op: Operator, waiter: Waiter | None, run: Run, event: OpenEvent) -> Any:
        call, arguments = self._described.pop(event, None), op.bind(event.args, event.kwargs)
        if event.index < 0:  # the recording has ended
            return run(event)
        with self._session.guarded():  # before the call, which may never return
            call = self._describe(op, arguments, event.plan.device) if call is None else call
            if call and waiter and event.runs and arguments.get("async_op", True):
                call[WAITER] = waiter
            if call:
                self._recorder.annotate(event, **call)
            if arguments.get("async_op", op.namespace == "c10d"):
                self._recorder.memory.writes_later(event)
        result = run(event)
        if event.runs and self._session.active:
            with self._session.guarded():
                self._returned(op, event, call or {}, arguments, result)
        return result

    def _returned(
        self, op: Operator, event: OpenEvent, call: dict[str, Any], arguments: dict[str, Any], result: Any
    ) -> None:
        delivery = None
        if self._payloads and op.name == WAIT_TENSOR:
            self._payloads.tensor_arrived(result, event.at)
        elif self._payloads and (me := _place_in(op, call)) is not None:
            is_awaited = WAITER not in call and op.namespace == "c10d"
            delivery = self._payloads.expect(event, result, call, me, arguments, is_awaited)
        boxed = result[-1] if isinstance(result, tuple) else result
        has_work = arguments.get("async_op", True) or call.get("backend") == "gloo"  # NCCL has none for a blocking call
        if has_work and isinstance(boxed, torch.ScriptObject) and (work := torch.distributed.Work.unbox(boxed)):
            self._handles[work] = _Handle(event.index, delivery, event.mutated, WAITER in call)
            self._latest[threading.get_ident()] = work

    # The hooks of the table's group
    def waited(self, original: Callable[..., bool], work: Any, /, *args: Any, **kwargs: Any) -> bool:
        with self._front_end.suspended():  # gloo finishes some with a copy from its own buffer
            done = original(work, *args, **kwargs)
        self._recorder.memory.late_writes_arrived()
        self._note(Sync.WORK_WAIT, work, has_arrived=True)
        return done

    def polled(self, original: Callable[..., bool], work: Any) -> bool:
        if (done := original(work)) and work in self._handles:
            self._note(Sync.WORK_WAIT, work)
        return done

    def handed_over(self, original: Callable[..., Any], work: Any, /, *args: Any, **kwargs: Any) -> Any:
        """For the other ways to wait for a Work, or to let C++ do it."""
        self._note(Sync.WORK_WAIT, work)
        return original(work, *args, **kwargs)

    def future_taken(self, original: Callable[..., Any], work: Any) -> Any:
        future = original(work)
        if handle := self._handles.get(work):
            self._handles[future] = handle
        self._note(Sync.WORK_FUTURE if handle else Sync.WORK_WAIT, work)
        return future

    def future_waited(self, original: Callable[..., Any], future: Any) -> Any:
        value = original(future)
        if future in self._handles:
            self._recorder.memory.late_writes_arrived()
            self._note(Sync.WORK_WAIT, future)
        return value

    def futures_collected(self, original: Callable[..., Any], futures: list[Any]) -> Any:
        collected = original(futures)
        for future in (future for future in futures if future in self._handles):
            self._note(Sync.WORK_WAIT, future)
        return collected

    def callback_added(self, original: Callable[..., Any], future: Any, callback: Callable[[Any], Any]) -> Any:
        """A comm hook's callback may run on a thread of gloo's, where its ops would write the bucket unseen."""
        front_end = self._front_end

        def recorded(done: Any) -> Any:
            if not front_end.live or front_end.is_on_here():
                return callback(done)
            with front_end.on_for_a_while():
                return callback(done)

        if future in self._handles:
            self._note(Sync.WORK_WAIT, future)
        return original(future, recorded if self._is_observing and front_end.is_recording_here() else callback)

    def _note(self, what: Sync, work: Any, *, has_arrived: bool = False) -> None:
        self._latest.pop(threading.get_ident(), None)
        if not (self._is_observing and self._session.recording):
            return
        with self._session.guarded():
            handle, at = self._handles.get(work), self._front_end.locator.position(sys._getframe())
            if handle is None:  # as of a batch of messages, it may stand for any
                self._recorder.note_sync(what, "cpu", NO_STREAM, at)
                if self._payloads:
                    self._payloads.all_awaited()
                return
            if handle.is_pending:
                self._recorder.note_sync(what, "cpu", NO_STREAM, at, **{OF: handle.index})
                handle.is_pending = what == Sync.WORK_FUTURE
            if self._payloads and handle.delivery:
                self._payloads.arrived(handle.delivery, handle.tensors if has_arrived else [], at)
            handle.tensors = []

    def _describe(self, op: Operator, arguments: dict[str, Any], device: torch.device) -> dict[str, Any]:
        """The event's detail. A send or receive is numbered among those of its sender, receiver and tag."""
        name = op.base.replace("_", "")
        family = next((family for start, family in _FAMILIES.items() if name.startswith(start)), None)
        group = _group_of(arguments) if family else None
        if group is None:
            return {}
        ranks = _ranks_of(group)
        detail: dict[str, Any] = {"collective": family, "group": group.group_name, "ranks": ranks}
        if backend := _backend_of(group, device):
            detail["backend"] = backend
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
                self._session.journal.update_metadata(environment=Identity.current().to_json())
            if key not in self._counts and family not in ("send", "recv"):
                self._session.journal.update_metadata(
                    environment={"missed_collectives": {group.group_name: _issued_so_far(group)}}
                )
            self._counts[key] += 1
            return {**detail, "sequence": self._counts[key]}


def _waiter(op: Operator, caller: FrameType | None) -> Waiter | None:
    """Who gets the handle of a call. None where that is torch's own C++, or a tensor that waits by itself."""
    frame = caller
    while frame and str(frame.f_globals.get("__name__")).startswith(_PYTHON_API):
        frame = frame.f_back
    is_the_programs = frame is not None and not frames.is_internal(frame.f_code.co_filename)
    if op.namespace != "c10d":
        return Waiter.PROGRAM if is_the_programs else None
    if frame is not caller:
        return Waiter.PROGRAM if is_the_programs else Waiter.ANY
    return Waiter.ANY if is_the_programs else None  # a method of the group, or an extension


def _place_in(op: Operator, call: dict[str, Any]) -> int | None:
    """This rank's position in the group, for a call whose tensors can be digested."""
    if not call or call["collective"] == "barrier" or op.namespace not in ("c10d", "_c10d_functional"):
        return None
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else None
    return int(call["ranks"].index(rank)) if rank in call["ranks"] else None


def _backend_of(group: Any, device: torch.device) -> str | None:
    try:
        return torch_compat.backend_name(group, device)
    except (RuntimeError, AttributeError):
        return None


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
