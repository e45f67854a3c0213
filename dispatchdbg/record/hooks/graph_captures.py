"""What the ops of a CUDA graph read and write, gathered while it is captured. It keeps no tensor alive."""

import sys
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.model.events import Access, Frame, Sync, project_frame
from dispatchdbg.record.core import Observer, OpenEvent, TensorMetadata, is_pinned
from dispatchdbg.record.hooks.front_end import FrontEnd


class _Memory:
    """One storage that a graph uses, and where the program let go of it."""

    def __init__(self, storage: torch.UntypedStorage, number: int, front_end: FrontEnd, reader: int) -> None:
        self.number, self.reader, self.address = number, reader, torch_compat.storage_address(storage)
        self.is_allocated = storage.resizable() and storage.device.type == "cuda"  # by torch, which may reuse it
        self.freed_at: Frame | None = None
        self.is_in_pool: bool | None = None
        self._front_end = weakref.ref(front_end)
        self.storage = weakref.ref(storage, self._freed)

    def _freed(self, _: object) -> None:
        if (front_end := self._front_end()) and front_end.session.recording:
            stack = front_end.locator.position(sys._getframe()).site.stack
            self.freed_at = project_frame(stack) or next(iter(stack), None)

    @property
    def is_lost(self) -> bool:
        """For one that is gone. A graph's own pool keeps its memory whether or not a tensor is there."""
        if self.is_in_pool is None:
            self.is_in_pool = any(
                any(segment["segment_pool_id"]) and 0 <= self.address - segment["address"] < segment["total_size"]
                for segment in torch.cuda.memory_snapshot()
            )
        return self.is_allocated and not self.is_in_pool


@dataclass
class Use:
    """One view that a graph's ops touch, and the positions among them of the first and the last that do."""

    name: str
    memory: _Memory
    dtype: torch.dtype
    layout: TensorMetadata
    access: Access
    first: int
    last: int


class GraphCapture:
    def __init__(self, observer: "CaptureObserver", first: int) -> None:
        self.observer, self.span = observer, [first, first]
        self.is_whole = True  # every op of it was recorded
        self.is_replayed = True  # and any replay can run them
        self.draws = self.has_raw_launches = False
        self.count = 0  # of ops so far
        self.uses: dict[tuple[Any, ...], Use] = {}
        self.memories: dict[int, _Memory] = {}
        self.results: dict[int, Use] = {}  # by storage: those that its ops made
        # Of CUDA events, each with the count of ops before it and its number. These order work outside the graph.
        self.records: list[tuple[int, int]] = []
        self.waits: list[tuple[int, int]] = []

    def tensors(self) -> tuple[list[tuple[Use, torch.Tensor]], list[dict[str, Any]]]:
        """The views whose storages are alive, and a description of each storage that was freed under the graph."""
        live, freed = [], {}
        with torch_compat.no_torch_function(), torch_compat.no_torch_dispatch():
            for use in self.uses.values():
                memory, layout = use.memory, use.layout
                if (storage := memory.storage()) is not None and torch_compat.storage_address(
                    storage
                ) == memory.address:
                    tensor = torch.empty(0, dtype=use.dtype, device=storage.device)
                    live.append((use, tensor.set_(storage, layout.offset, layout.shape, layout.stride)))
                elif memory.is_lost and (memory.number not in freed or use.access != Access.READ):
                    place = memory.freed_at._asdict() if memory.freed_at else {}
                    freed[memory.number] = {"storage": memory.number, "op": memory.reader, "access": use.access}
                    freed[memory.number] |= {"file": place.get("file"), "line": place.get("line")}
        return live, list(freed.values())


class CaptureObserver(Observer):
    """Owns the captures that are open. Two at once, on different threads, cannot be told apart."""

    def __init__(self, front_end: FrontEnd) -> None:
        self._front_end, self._recorder = front_end, front_end.recorder
        self._open: list[GraphCapture] = []
        self._shared_before = 0

    def begin(self) -> GraphCapture:
        self._open.append(capture := GraphCapture(self, self._recorder.next_index))
        for one in self._open:
            one.is_whole &= len(self._open) == 1
        self._shared_before = self._recorder.memory.addresses_taken
        self._recorder.keep_segment()  # each replay needs the captured ops, however much later it is
        return capture

    def end(self, capture: GraphCapture) -> None:
        if capture in self._open:
            self._open.remove(capture)
            capture.span[1] = self._recorder.next_index - 1
            capture.is_whole &= self._front_end.session.recording
            capture.has_raw_launches = self._recorder.memory.addresses_taken > self._shared_before
            capture.uses = {
                key: use
                for key, use in capture.uses.items()
                if use.memory.storage() or use.memory.number not in capture.results
            }
            self._recorder.keep_segment()

    def captured(self, event: OpenEvent, inputs: list[torch.Tensor]) -> None:
        for capture in self._open[:1]:
            capture.is_replayed &= event.plan.is_replayed or event.outer is not None
            capture.draws |= event.plan.op.random if event.plan.op else event.work.draws  # type: ignore[union-attr]
            for tensor, layout, state in zip(inputs, event.plan.inputs, event.states, strict=True):
                if not state.id:
                    capture.is_replayed = False
                elif state.id in capture.results:
                    capture.results[state.id].last = capture.count
                elif layout.access != Access.NONE and tensor.numel() and (not tensor.is_cpu or is_pinned(tensor)):
                    self._use(capture, event, tensor, layout, state.id)

    def _use(
        self, capture: GraphCapture, event: OpenEvent, tensor: torch.Tensor, layout: TensorMetadata, number: int
    ) -> Use:
        if number not in capture.memories:
            capture.memories[number] = _Memory(tensor.untyped_storage(), number, self._front_end, event.index)
        key, access = (number, layout.dtype, layout.shape, layout.stride, layout.offset), Access(layout.access)
        new = Use(
            f"tensor[{len(capture.uses)}]", capture.memories[number], tensor.dtype, layout, access, capture.count, 0
        )
        use = capture.uses.setdefault(key, new)
        use.access = Access.UPDATE if use.access == Access.READ and access != Access.READ else use.access
        use.last = capture.count
        return use

    def ended(self, event: OpenEvent, result: Any, outputs: list[torch.Tensor]) -> None:
        for capture in self._open[:1] if not (event.runs or event.plan.is_view) else ():
            for tensor in outputs:
                number, layout = self._recorder.memory.describe(tensor, Access.WRITE)
                if number > event.newest_storage and tensor.numel() and (not tensor.is_cpu or is_pinned(tensor)):
                    capture.results[number] = self._use(capture, event, tensor, layout, number)
                    capture.memories[number].is_in_pool = True
            capture.count += 1

    def synced(self, what: Sync, number: int | None) -> None:
        if number is None or not self._open or not torch_compat.is_stream_capturing():
            return
        for capture in self._open[:1]:
            inside = [record for record in capture.records if record[1] == number]
            if what == Sync.EVENT_RECORD:
                capture.records.append((capture.count, number))
            elif what == Sync.EVENT_WAIT and inside:  # it only forks or joins the graph's own streams
                capture.records.remove(inside[-1])
            elif what == Sync.EVENT_WAIT:
                capture.waits.append((capture.count, number))
