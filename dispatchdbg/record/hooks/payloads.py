"""Digests of what a collective sends and of what it delivers, from which `bisect` checks it."""

import itertools
import math
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from dispatchdbg.model import collectives
from dispatchdbg.model.collectives import Piece
from dispatchdbg.model.events import GRAPH_REPLAY, Access
from dispatchdbg.record.core import OpenEvent, Position, Recorder, StorageState, TensorMetadata

_MOST_PEERS = 16  # whose pieces one call digests. In a larger group they take turns, or the job's cost is quadratic
_MOST_EXPECTED = 4096  # storages
_Part = tuple[TensorMetadata, StorageState]


@dataclass(eq=False)
class Delivery:
    """A collective's results, until they have been digested."""

    index: int
    step: int
    parts: list[_Part]
    is_awaited: bool  # the program has waited for it, or whatever uses it next will have


class Payloads:
    """Owns the deliveries that are expected.

    Not every wait can be seen, so a result is digested at the latest just before the first op that touches it. That op
    also proves that the memory is still there.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._memory, self._skips_steps = recorder.memory, bool(recorder.session.options.steps)
        self._expected: dict[int, list[Delivery]] = {}  # by storage, oldest first
        self._lock = threading.RLock()

    def digest_sent(self, event: OpenEvent, call: dict[str, Any], me: int, arguments: dict[str, Any]) -> int | None:
        """Gives the index of the probe. `call` is the collective's detail, and `me` this rank's place in the group."""
        if call["collective"] in collectives.FROM_ROOT and call.get("root") != call["ranks"][me]:
            return None
        given = zip(event.plan.inputs, event.states, strict=True)
        parts = [(item, state) for item, state in given if item.access in (Access.READ, Access.UPDATE)]
        if call["collective"] in collectives.SCATTERING:
            parts = _sample(_by_peer(parts, call, arguments.get("input_split_sizes")), call, me)
        else:
            parts = _whole(parts)
        return self._memory.digest_parts(collectives.SENT, event.at, parts)

    def expect(
        self, event: OpenEvent, result: Any, call: dict[str, Any], me: int, arguments: dict[str, Any], is_awaited: bool
    ) -> Delivery:
        family, is_root = call["collective"], call.get("root") == call["ranks"][me]
        parts = [(event.plan.inputs[at], event.states[at]) for at in event.plan.written]
        if family == "send" or (family in collectives.TO_ROOT and not is_root):
            parts = []
        elif not parts:  # a functional collective returns its results
            tensors = result if isinstance(result, list) else [result]
            parts = [self._memory.part_of(tensor) for tensor in tensors if torch.is_tensor(tensor)]
        elif family == "broadcast" and is_root:
            parts = []
        if family in collectives.GATHERING:
            parts = _sample(_by_peer(parts, call, arguments.get("output_split_sizes")), call, me)
        else:
            parts = _whole(parts)
        delivery = Delivery(event.index, event.at.step, parts, is_awaited)
        with self._lock:
            for number, state in {state.id: state for _, state in parts}.items():
                self._expected.setdefault(number, []).append(delivery)
                self._memory.watch(state)
            while self._expected:  # a result that nothing uses must not keep its storage's ops in Python for good
                number, deliveries = next(iter(self._expected.items()))
                if len(self._expected) <= _MOST_EXPECTED and deliveries[0].step + 1 >= event.at.step:
                    break
                self._take(deliveries[0], {number})
        return delivery

    def all_awaited(self) -> None:
        with self._lock:
            for delivery in itertools.chain.from_iterable(self._expected.values()):
                delivery.is_awaited = True

    def arrived(self, delivery: Delivery, tensors: list[torch.Tensor], at: Position) -> None:
        """The current stream has waited for it. `tensors` are those of the call, which may have been resized since."""
        delivery.is_awaited = True
        self._digest(delivery, self._take(delivery, {self._memory.part_of(tensor)[1].id for tensor in tensors}), at)

    def tensor_arrived(self, tensor: torch.Tensor, at: Position) -> None:
        for delivery in list(self._expected.get(self._memory.part_of(tensor)[1].id, ())):
            self.arrived(delivery, [tensor], at)

    def about_to_use(self, event: OpenEvent) -> bool:
        """False if the event touches a result that nothing has waited for."""
        if not self._expected or event.work.name in collectives.PASSES_ON:
            return True
        if event.work.name == GRAPH_REPLAY:  # it may write any tensor
            for delivery in [one for deliveries in list(self._expected.values()) for one in deliveries]:
                self._take(delivery, {state.id for _, state in delivery.parts})
        touched: dict[Delivery, set[int]] = {}
        for item, state in zip(event.plan.inputs, event.states, strict=False):
            for delivery in self._expected.get(state.id, ()):
                start, stop = item.extent
                extents = (part.extent for part, own in delivery.parts if own.id == state.id)
                if any(max(start, low) < min(stop, high) for low, high in extents):
                    touched.setdefault(delivery, set()).add(state.id)
        for delivery, storages in touched.items():
            parts = self._take(delivery, storages)
            if delivery.is_awaited and event.plan.op:  # a compiled region may do the waiting itself
                shared = {state.id for state in event.states if state.tag[1] == "shared"}  # others may have written it
                self._digest(delivery, [part for part in parts if part[1].id not in shared], event.at)
        return all(delivery.is_awaited for delivery in touched)

    def _take(self, delivery: Delivery, storages: set[int]) -> list[_Part]:
        """Its parts in some storages, which are then expected no longer."""
        with self._lock:
            taken = [part for part in delivery.parts if part[1].id in storages]
            delivery.parts = [part for part in delivery.parts if part[1].id not in storages]
            for number, state in {state.id: state for _, state in taken}.items():
                self._expected[number].remove(delivery)
                self._memory.unwatch(state)
                if not self._expected[number]:
                    del self._expected[number]
        return taken

    def _digest(self, delivery: Delivery, parts: list[_Part], at: Position) -> None:
        if not (self._skips_steps and at.step != delivery.step):  # an op of a step between may have written it
            self._memory.digest_parts(collectives.RECEIVED, at, parts, **{collectives.OF: delivery.index})


def _named(piece: Piece, item: TensorMetadata) -> TensorMetadata:
    return item._replace(name=str(piece), access=Access.NONE, traits="")


def _is_plain(part: _Part) -> bool:
    return bool(part[1].id) and part[0].traits in ("", "shared")


def _whole(parts: list[_Part]) -> list[_Part]:
    if not all(map(_is_plain, parts)):
        return []
    return [(_named(Piece(slot), item), state) for slot, (item, state) in enumerate(parts)]


def _by_peer(parts: list[_Part], call: dict[str, Any], rows: list[int] | None) -> Iterator[tuple[Piece, _Part]]:
    """A list has a tensor for each peer. One tensor is cut along its first dimension, evenly or by `rows`."""
    size = len(call["ranks"])
    for slot, (item, state) in enumerate(parts if all(map(_is_plain, parts)) else ()):
        place = [int(number) for number in re.findall(r"\[(\d+)\]", item.name)]
        if len(place) == 2:  # all_gather_coalesced has a list for each peer, and the others one for each tensor
            yield Piece(*place[:: -1 if item.name.startswith("output_lists") else 1]), (item, state)
        elif place and call["collective"] == "all_to_all":
            yield Piece(0, place[0]), (item, state)
        elif _is_row_major(item):
            counts = [count * math.prod(item.shape[1:]) for count in rows] if rows else None
            counts = counts or [math.prod(item.shape) // size] * size
            if sum(counts) == math.prod(item.shape) and min(counts) >= 0:  # or the op is about to raise
                for peer, (count, stop) in enumerate(zip(counts, itertools.accumulate(counts), strict=True)):
                    flat = item._replace(shape=(count,), stride=(1,), offset=item.offset + stop - count)
                    yield Piece(slot, peer), (flat, state)


def _is_row_major(item: TensorMetadata) -> bool:
    sizes, steps = item.shape, item.stride
    return 0 in sizes or all(size == 1 or steps[at] == math.prod(sizes[at + 1 :]) for at, size in enumerate(sizes))


def _sample(pieces: Iterator[tuple[Piece, _Part]], call: dict[str, Any], me: int) -> list[_Part]:
    """Both ends of a piece make the same choice."""
    turns = 1 if "root" in call else math.ceil(len(call["ranks"]) / _MOST_PEERS)
    shift = call["sequence"] + (0 if call["collective"] == "reduce_scatter" else me)
    return [(_named(piece, item), state) for piece, (item, state) in pieces if ((piece.peer or 0) + shift) % turns == 0]
