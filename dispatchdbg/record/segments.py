"""The flight recorder: moving on to a new segment, and storing values within the budget."""

import threading
from collections.abc import Callable

import torch

from dispatchdbg import torch_compat
from dispatchdbg.devices.base import Backend
from dispatchdbg.record import nesting
from dispatchdbg.record.budget import Budget
from dispatchdbg.record.ledger import Ledger, Position
from dispatchdbg.record.session import Session
from dispatchdbg.record.storages import Storages, StorageState

_LOOK_EVERY = 256  # events


class Segments:
    def __init__(
        self, session: Session, storages: Storages, backend_of: Callable[[torch.device], Backend | None]
    ) -> None:
        self._session, self._storages, self._backend_of = session, storages, backend_of
        self.ledger = Ledger(session.journal).take_over()
        self.look_at = _LOOK_EVERY  # the index at which `look` is due
        self._next: Ledger | None = None
        self._budget = Budget(session)
        self._lock = threading.RLock()

    def store(
        self, ledger: Ledger, tensor: torch.Tensor, state: StorageState, start: int, stop: int, at: Position,
        *, wanted: bool = False,
    ) -> None:  # fmt: skip
        span = range(start, min(stop, state.nbytes))  # a storage may have been shrunk under its tensor
        if span and (backend := self._backend_of(state.place.device)):
            with self._lock:
                kept = self._budget.admits(ledger.segment, tensor.dtype, len(span), wanted=wanted)
            ledger.store(backend, tensor, state, span, at, kept=kept)
            self.look_at -= 1 + len(span) // 4096

    def look(self, index: int | None = None) -> None:
        """After an op, or with no index after a step. In mid-step, the next segment has to store activations too."""
        if index is not None:
            self.look_at = index + _LOOK_EVERY
        session = self._session
        with session.guarded(), self._lock:
            if session.recording and self._budget.is_full(self.ledger.segment, 1.0 if index is None else 1.5):
                self._next = self._next or Ledger(session.journal, self.ledger)
                if not nesting.others_are_starting_ops():  # they would put later events in the older segment
                    old, self.ledger, self._next = self.ledger, self._next.take_over(), None
                    self._storages.forget_all()
                    self._budget.retire(old.segment)
        if torch_compat.current_autograd_node() is None:
            session.stop_if_asked()
