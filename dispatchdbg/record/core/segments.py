"""The flight recorder: moving on to a new segment, and storing values within the budget."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch

from dispatchdbg.model.counter import Counter
from dispatchdbg.model.events import Source
from dispatchdbg.record.core.budget import Budget
from dispatchdbg.record.core.devices import Devices
from dispatchdbg.record.core.events import OpenEvent
from dispatchdbg.record.core.plans import Stores
from dispatchdbg.record.core.position import Position
from dispatchdbg.record.core.storages import Storages, StorageState
from dispatchdbg.record.core.writer import RecordWriter
from dispatchdbg.record.session import Session

CHECK_EVERY = 256  # events
_FIRST_CHECK = 32  # checks begin close together, since each takes a census, and a short run needs some too


class Segments:
    """Owns the current segment's writer, the event counter and the size budget."""

    def __init__(self, session: Session, storages: Storages, devices: Devices, counter: Counter) -> None:
        self._session, self._storages, self._devices = session, storages, devices
        self._counter, self._budget, self._lock = counter, Budget(session), threading.RLock()
        self.switching: Callable[[], AbstractContextManager[None]] = nullcontext  # holds native threads off
        self._next: RecordWriter | None = None
        self._switch_to(RecordWriter(session.journal, self._counter))
        # A look at the sizes costs as much as fifty native ops. Only a stop or a small trace makes it urgent.
        is_urgent = session.options.stop_on_finding or session.options.max_size < 1 << 30
        self.check_every = CHECK_EVERY * (1 if is_urgent else 16)
        self.check_at = _FIRST_CHECK  # the index of the event after which the segment's size is checked

    def _switch_to(self, writer: RecordWriter) -> None:
        writer.segment.first = self._counter.next
        self.writer = writer

    @property
    def next_index(self) -> int:
        return self._counter.next

    def store_inputs(
        self, event: OpenEvent, tensors: list[torch.Tensor], *, regardless: bool = False, on_host: bool = False
    ) -> None:
        """Store the bytes that an event reads and a replay would lack. `regardless` ignores the budget."""
        plan, states = event.plan, event.states
        # A compiled region has hundreds of inputs, which the native front end sifts in one call.
        for number, start, stop in plan.reads if plan.op else self._storages.not_all_valid(states, plan.reads):
            state = states[number]
            if state.all_valid_in == state.memory.epoch or not _is_wanted(state, plan.stores):
                continue
            if (state.memory.is_host or not on_host) and not state.is_valid(start, stop):
                span = range(start, min(stop, state.nbytes))  # a storage may have been shrunk under its tensor
                self._store(event.writer, event.at, tensors[number], state, span, regardless)

    def store_if_lacking(
        self, tensor: torch.Tensor, state: StorageState, extent: tuple[int, int], at: Position
    ) -> None:
        if not (self._session.options.light or state.all_valid_in == state.memory.epoch or state.is_valid(*extent)):
            self._store(self.writer, at, tensor, state, range(extent[0], min(extent[1], state.nbytes)), False)

    def _store(
        self,
        writer: RecordWriter,
        at: Position,
        tensor: torch.Tensor,
        state: StorageState,
        span: range,
        regardless: bool,
    ) -> None:
        if span and (backend := self._devices.backend_of(state.memory.device)):
            with self._lock:
                kept = self._budget.admits(writer.segment, tensor.dtype, len(span), wanted=regardless)
            writer.store(backend, tensor, state, span, at, kept=kept)
            self.check_at -= 1 + len(span) // 4096

    def rotate_if_full(self, may_rotate: Callable[[], bool], *, between_steps: bool) -> None:
        """In mid-step, the next segment has to store activations too, so there the current one may grow further."""
        if not between_steps:
            self.check_at = self._counter.next + min(self.check_every, max(_FIRST_CHECK, self._counter.next // 4))
        with self._lock:
            if self._session.recording and self._budget.is_full(self.writer.segment, 1.0 if between_steps else 1.5):
                self._next = self._next or RecordWriter(self._session.journal, self._counter)
                if may_rotate():
                    full, following, self._next = self.writer.segment, self._next, None
                    with self.switching():
                        self._switch_to(following)
                        self._storages.invalidate_all()
                    self._budget.retire(full)


def _is_wanted(state: StorageState, stores: Stores) -> bool:
    if stores is Stores.FROM_OUTSIDE:
        return state.is_current and state.source in (Source.OUTSIDE, Source.SHARED)
    return stores is Stores.ALL or not (state.is_current and state.is_digested)
