"""Digests of what a compiled region or an exchange returns, so that a NaN can be followed into it and out again."""

import threading
from collections.abc import Iterator
from typing import Any

import torch

from dispatchdbg.devices.base import Backend
from dispatchdbg.model.events import Access, Source, Status, is_floating
from dispatchdbg.ops.operator import leaves
from dispatchdbg.record.ledger import Ledger
from dispatchdbg.record.signatures import Described, describe
from dispatchdbg.record.storages import Storages, StorageState
from dispatchdbg.store.journal import Record, Table

_MOST_PLANS = 1000


class _Digested(list[int]):
    """As a storage's `ranges`: replay has none of its bytes, but the region that wrote them left a digest."""


def undigested(inputs: list[Described], states: list[StorageState]) -> Iterator[tuple[int, int, int]]:
    """The inputs that could bring a NaN in unseen, with their extents. Activations between regions cannot."""
    for number, (item, state) in enumerate(zip(inputs, states, strict=True)):
        digested = isinstance(state.ranges, _Digested) and state.epoch == state.place.epoch
        floats = state.id and is_floating(item.dtype) and item.access != Access.WRITE
        if floats and not digested and state.whole != state.place.epoch and state.lacks(*item.extent):
            yield number, *item.extent


class Results:
    """Of one call. It holds the inputs that the region mutates, and no others: those may be freed as it runs."""

    def __init__(
        self, storages: Storages, named: dict[str, tuple[torch.Tensor, Access]], plans: dict[Any, Any], reuses: bool
    ) -> None:
        self._storages, self._plans = storages, plans
        self._mutated = [(name, how, tensor) for name, (tensor, how) in named.items() if how != Access.READ]
        # A forward graph hands its weights on to backward. A backward one may put a result in an input's place.
        kept = () if reuses else (tensor for tensor, access in named.values() if access == Access.READ)
        self._untouched = {storages.state_of(tensor).id for tensor in kept}

    def end(self, ledger: Ledger, index: int, digesting: list[Backend], result: Any) -> None:
        """End the event. Results on other devices than these get no digests."""
        returned = [(name, Access.WRITE, value) for name, value in leaves("0", result) if torch.is_tensor(value)]
        every = ((*one, self._storages.state_of(one[2])) for one in (*self._mutated, *returned))
        found = [one for one in every if one[3].id and one[3].id not in self._untouched]
        self._mutated = []
        described, states = tuple(describe(*one) for one in found), [state for *_, state in found]
        for state in states:
            state.forget(Source.OPAQUE)
        for backend in digesting:
            members = [at for at, state in enumerate(states) if state.place.device == backend.device]
            if not members:
                continue
            key = (threading.get_ident(), backend.name, described)
            if (plan := self._plans.get(key)) is None:
                if len(self._plans) > _MOST_PLANS:  # dynamic shapes
                    self._plans.clear()
                plan = self._plans[key] = backend.plan([described[at].layout(at) for at in members])
            tensors, addresses = [found[at][2] for at in members], [states[at].address for at in members]
            backend.digest(plan, ledger.segment, index, backend.stream(), tensors, addresses)
            for at in members:
                states[at].ranges = _Digested()
        entry = ledger._once(Table.OUTCOME, described, lambda: {"status": Status.RETURNED, "outputs": described})
        ledger.segment.write(Record.END, (index, entry, *(word for state in states for word in state.ref)))
