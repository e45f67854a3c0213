"""What hooks and observers may ask or tell the core about tensors' memory, apart from an event's own effects."""

import contextlib
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dispatchdbg.devices.base import NO_STREAM
from dispatchdbg.model.events import Access, Boundary, Kind, Source, Status
from dispatchdbg.record.core.devices import Devices
from dispatchdbg.record.core.events import OpenEvent
from dispatchdbg.record.core.position import BACKWARD, Position
from dispatchdbg.record.core.segments import Segments
from dispatchdbg.record.core.storages import Storages, StorageState
from dispatchdbg.record.core.tensors import TensorMetadata
from dispatchdbg.store.journal import keep_segment

_MOST_IN_FLIGHT = 256
_MOST_PROBE_PLANS = 20_000


class MemoryTracker:
    """The only way to change a storage's state from outside the core. It is `Recorder.memory`."""

    def __init__(self, storages: Storages, devices: Devices, segments: Segments) -> None:
        self._storages, self._devices, self._segments = storages, devices, segments
        self.storage_of, self.name_gradients = storages.ref_of, storages.name_gradients
        self._in_flight: deque[StorageState] = deque(maxlen=_MOST_IN_FLIGHT)
        self._probe_plans: dict[tuple[Any, ...], Any] = {}
        self._watchers: Counter[int] = Counter()  # by storage
        self._lending: set[int] = set()  # threads
        self.addresses_taken = 0  # of device memory, each a sign of a launch that is not recorded

    @property
    def newest_storage(self) -> int:
        """It grows with each storage that the program makes."""
        return self._storages.newest

    def is_unwritten(self, tensor: torch.Tensor) -> bool:
        """Whether it is still as `empty` left it."""
        state = self._storages.state_of(tensor)
        return state.source == Source.UNWRITTEN and not state.ranges

    def describe(self, tensor: torch.Tensor, access: Access) -> tuple[int, TensorMetadata]:
        """The id of its storage, and its layout."""
        state = self._storages.state_of(tensor)
        return state.id, TensorMetadata.of("", access, tensor, state)

    def part_of(self, tensor: torch.Tensor) -> tuple[TensorMetadata, StorageState]:
        """What `digest_parts` needs of a tensor. It keeps nothing alive."""
        state = self._storages.state_of(tensor)
        return TensorMetadata.of("", Access.NONE, tensor, state), state

    @contextlib.contextmanager
    def lending(self) -> Iterator[None]:
        """An address that this thread takes meanwhile is not kept, and the caller says what was written."""
        self._lending.add(threading.get_ident())
        try:
            yield
        finally:
            self._lending.discard(threading.get_ident())

    def share(self, tensor: torch.Tensor) -> bool:
        """Code outside the dispatcher has its address. True if it is on a device, where writes cannot be watched."""
        if threading.get_ident() in self._lending:
            return False
        state = self._storages.state_of(tensor)
        state.share()
        self.addresses_taken += not state.memory.is_host
        if not state.memory.is_host:  # so it is stored again once
            state.invalidate(Source.SHARED)
        return not state.memory.is_host

    def invalidate(self, tensor: torch.Tensor) -> None:
        """Code that is not recorded has written it."""
        self._storages.state_of(tensor).invalidate(Source.OUTSIDE)

    def watch(self, state: StorageState) -> None:
        """From now on, observers hear of each op on this storage, under either front end."""
        self._watchers[state.id] += 1
        self._storages.watch(state, True)

    def unwatch(self, state: StorageState) -> None:
        """Undo one call of `watch`."""
        self._watchers[state.id] -= 1
        if not self._watchers[state.id]:
            del self._watchers[state.id]
            self._storages.watch(state, False)

    def invalidate_device(self, device: torch.device) -> None:
        """Opaque work may write any tensor there."""
        self._storages.memory_of(device).invalidate(Source.OPAQUE)

    def writes_later(self, event: OpenEvent) -> None:
        """The event's results will arrive after it has returned, as an asynchronous collective's do."""
        self._in_flight.extend(event.states[number] for number in event.plan.written)

    def late_writes_arrived(self) -> None:
        """A result is stored when it is first read. If that was before it arrived, it must be stored again."""
        for _ in range(len(self._in_flight)):
            with contextlib.suppress(IndexError):  # another thread waits too
                state = self._in_flight.popleft()
                if state.ranges or state.fingerprints:
                    state.invalidate(Source.OPAQUE)
                else:
                    self._in_flight.append(state)

    def note_access(self, how: str, access: Access, tensor: torch.Tensor, at: Position) -> None:
        """The program read a tensor, or took its address, with no op."""
        refs: list[int] = []
        states = self._storages.observe([tensor], [], refs, False)
        if len(states) == 1 and (state := states[0]).id:
            backend, columns = self._devices.backends.get(state.memory.device), {"kind": Kind.ACCESS, "op": how}
            inputs, stream = (
                [TensorMetadata.of("self", access, tensor, state)],
                backend.stream() if backend else NO_STREAM,
            )
            self._segments.writer.instant(columns | {"device": state.memory.name}, at, stream, inputs, refs)

    def note_boundary(self, boundary: Boundary, tensors: dict[str, torch.Tensor], at: Position, **detail: Any) -> int:
        """Gives the index of its event. Gradients that a replay would lack are stored now, and not when first read."""
        states, refs, inputs = list(map(self._storages.state_of, tensors.values())), list[int](), []
        for (name, tensor), state in zip(tensors.items(), states, strict=True):
            refs += state.ref
            inputs.append(item := TensorMetadata.of(name, Access.READ, tensor, state))
            if at.phase == BACKWARD and state.id and not self.is_unwritten(tensor):
                self._segments.store_if_lacking(tensor, state, item.extent, at)
        return self._segments.writer.instant(
            {"kind": Kind.BOUNDARY, "op": boundary}, at, NO_STREAM, inputs, refs, **detail
        )

    def store_inputs_again(self, event: OpenEvent, tensors: list[torch.Tensor]) -> None:
        """All of them, whatever their size, and keep their segment. For an observer's `before`."""
        keep_segment(event.writer.segment.folder)
        for number, _, _ in event.plan.reads:
            event.states[number].invalidate(Source.OUTSIDE)
        self._segments.store_inputs(event, tensors, regardless=True)

    def probe(
        self, event: OpenEvent, when: str, named: list[tuple[str, torch.Tensor]],
        widen: Callable[[TensorMetadata, int], TensorMetadata],
    ) -> None:  # fmt: skip
        """Digest tensors on the event's stream, as an event of its own.

        `widen` gets each one's metadata and the size of its storage, and gives the view of that storage to digest.
        """
        chosen = []
        for name, tensor in named if event.backend else ():
            state = self._storages.state_of(tensor)
            item = TensorMetadata.of(name, Access.NONE, tensor, state)
            is_here = state.id and state.memory.device == event.plan.device and 0 < item.extent[1] <= state.nbytes
            # Others may write memory whose address they hold, or that torch does not own.
            if is_here and state.tag[1] != "shared" and tensor.untyped_storage().resizable():
                chosen.append((widen(item._replace(traits=""), state.nbytes), state))
        self.digest_parts(when, event.at, chosen)

    def digest_parts(
        self, when: str, at: Position, parts: list[tuple[TensorMetadata, StorageState]], **detail: int
    ) -> int | None:
        """Digest live memory of one device on its current stream, as a probe. Gives the probe's index, if it can."""
        backend, writer = (
            self._devices.backends.get(parts[0][1].memory.device) if parts else None,
            self._segments.writer,
        )
        if backend is None or not backend.digests_freely:
            return None
        if any(state.memory.device != backend.device or item.extent[1] > state.nbytes for item, state in parts):
            return None
        if (stream := backend.stream()) > 0 and backend.is_capturing(stream):
            return None
        items, states = zip(*parts, strict=True)
        if (plan := self._probe_plans.get(key := (threading.get_ident(), *items))) is None:
            if len(self._probe_plans) > _MOST_PROBE_PLANS:
                self._probe_plans.clear()
            layouts = [item.layout(number) for number, item in enumerate(items)]
            plan = self._probe_plans[key] = backend.plan(layouts)
        index = writer.begin({"kind": Kind.PROBE, "op": when, "device": backend.name}, at, stream, [], [])
        if detail:
            writer.segment.amend(index, **detail)
        backend.digest(plan, writer.segment, index, stream, (), [state.address for state in states])
        writer.end(index, Status.RETURNED, items, [word for state in states for word in state.ref])
        return index
