"""The storages of a replay. Each input is built afresh from its recorded layout, so views need no replaying."""

import weakref
from dataclasses import dataclass, field
from enum import IntEnum

import torch

from dispatchdbg import torch_compat
from dispatchdbg.devices.base import as_bytes
from dispatchdbg.devices.host import memory
from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.events import Event, Source, TensorRef
from dispatchdbg.ops import sparse
from dispatchdbg.ops.arguments import DTYPES, Undecodable
from dispatchdbg.ops.call import Outputs

POISON = 0xFF  # NaN in every float type, and -1 in signed integers
_MOST_VIEWS = 16  # that are kept of one storage
_ALIGNMENTS = {"cpu": 64, "cuda": 256}  # that torch's allocators give at least


class Skipped(Exception):
    """An event cannot be run."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason.summary)
        self.reason = reason


class Trust(IntEnum):
    """How well a replayed storage matches what the recorded run held."""

    EXACT = 0  # the bytes are the recorded ones
    DRIFTED = 1  # sound values, but not the recorded ones
    LOST = 2  # replay does not have them


@dataclass
class Slot:
    storage: torch.UntypedStorage | None
    trust: Trust
    cause: int | None = None  # the finding that its values descend from, by event index
    escaped_to: str | None = None  # the last op that got it and may write to it without declaring so
    written_in_part: Event | None = None  # the last op to write it since the run was seen to hold the same bytes
    views: dict[tuple[object, ...], torch.Tensor] = field(default_factory=dict)  # see `Memory.view`


def _allocate(ref: TensorRef, device: torch.device) -> torch.UntypedStorage:
    """Keep the recorded alignment: libraries pick kernels by it, and weights mapped from a file can have any."""
    alignment = _ALIGNMENTS.get(ref.device.partition(":")[0], 1)
    shift = ref.address % alignment
    storage = torch.empty(shift + ref.nbytes, dtype=torch.uint8, device=device).untyped_storage()
    return storage[shift:] if shift else storage


def _view_key(ref: TensorRef) -> tuple[object, ...]:
    return ref.dtype, ref.shape, ref.stride, ref.offset, ref.traits


class Memory:
    """Owns a replay's storages, by recorded storage id, and tracks how far each can be trusted."""

    def __init__(self, devices: dict[str, torch.device]) -> None:
        self._devices = devices
        self._slots: dict[int, Slot] = {}
        self._bound: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def device(self, name: str) -> torch.device:
        """Where a recorded device's work is replayed."""
        if name in self._devices:
            return self._devices[name]
        for known in self._devices:  # plain "cuda" means the first GPU
            if known.startswith(name):
                return self._devices[known]
        raise Undecodable

    def slot(self, ref: TensorRef) -> Slot:
        # A new storage starts as EXACT: the recorder stored every byte that is read before an op writes it.
        return self._slots.get(ref.storage) or self._slots.setdefault(ref.storage, Slot(None, Trust.EXACT))

    def trust(self, ref: TensorRef) -> Trust:
        return self.slot(ref).trust if ref.numel and ref.storage else Trust.EXACT

    def mark_escaped(self, event: Event) -> None:
        for ref in event.inputs:
            if ref.storage:
                self.slot(ref).escaped_to = f"{event.name} ({event.place})"

    def lose(self, storage: int) -> None:
        self._slots.setdefault(storage, Slot(None, Trust.LOST)).trust = Trust.LOST

    def release(self, storages: list[int]) -> None:
        """Give back their memory, and keep what is known of them until `free`."""
        for slot in filter(None, map(self._slots.get, storages)):
            slot.storage, slot.views = None, {}

    def free(self, storages: list[int]) -> None:
        for storage in storages:
            self._slots.pop(storage, None)

    def storage(self, ref: TensorRef) -> torch.UntypedStorage:
        slot = self.slot(ref)
        if slot.storage is None:
            slot.storage = _allocate(ref, self.device(ref.device))
            self._bound.add(slot.storage)
        return slot.storage

    def tensor(self, ref: TensorRef) -> torch.Tensor:
        if not ref.storage or ref.dtype not in DTYPES:
            raise Undecodable
        tensor = torch.empty(0, dtype=DTYPES[ref.dtype], device=self.device(ref.device))
        tensor.set_(self.storage(ref), ref.offset, ref.shape, ref.stride)
        if traits := ref.traits.split():
            torch_compat.set_lazy_bits(tensor, conj="conj" in traits, neg="neg" in traits)
        return tensor

    def view(self, ref: TensorRef) -> torch.Tensor:
        """Like `tensor`, but it may give the same object again. It is for ops that leave its layout as it is."""
        views, key = self.slot(ref).views, _view_key(ref)
        if (tensor := views.get(key)) is None:
            if len(views) >= _MOST_VIEWS:
                views.clear()
            tensor = views[key] = self.tensor(ref)
        return tensor

    def keep_view(self, ref: TensorRef, tensor: torch.Tensor) -> None:
        """Let `view` give a tensor that `bind` gave, and that nothing else will use."""
        if not (views := self.slot(ref).views):
            views[_view_key(ref)] = tensor

    def load(self, event: Event, pieces: list[memoryview] | None) -> None:
        """Apply a value event. With no pieces, its bytes never reached the file."""
        if pieces is not None:
            self.write(event, pieces)
            self.mark_loaded(event)
        elif event.details["source"] != Source.RESULT:
            self.slot(event.inputs[0]).trust = Trust.LOST

    def write(self, event: Event, pieces: list[memoryview]) -> None:
        storage, position = self.storage(event.inputs[0]), event.details["start"]
        device = storage.device.type
        for piece in pieces:
            if device == "cpu" and position + len(piece) <= storage.nbytes():
                memory(storage.data_ptr() + position, len(piece))[:] = piece
            else:
                staged = torch.empty(len(piece), dtype=torch.uint8, device="cpu")
                memory(staged.data_ptr(), len(piece))[:] = piece
                # CUDA has read pageable memory by the time that it returns, so there is no need to wait.
                as_bytes(storage)[position : position + len(piece)].copy_(staged, non_blocking=device == "cuda")
            position += len(piece)

    def mark_loaded(self, event: Event) -> None:
        ref, details = event.inputs[0], event.details
        slot = self.slot(ref)
        if details["first"] or (details["start"], details["stop"]) == (0, ref.nbytes):
            slot.trust, slot.written_in_part = Trust.EXACT, None

    def bind(self, ref: TensorRef, outputs: Outputs) -> torch.Tensor | None:
        """Make a replayed output the contents of its recorded storage. None if it has another shape or dtype."""
        if (tensor := outputs.get(ref.name)) is None and (whole := ref.name.partition(".")[0]) in outputs:
            tensor = dict(sparse.with_parts(whole, outputs[whole])).get(ref.name)
        if tensor is None or tensor.shape != ref.shape or tensor.dtype != DTYPES.get(ref.dtype):
            return None
        slot, storage = self.slot(ref), tensor.untyped_storage()
        layout = (tensor.stride(), tensor.storage_offset(), tensor.is_conj(), tensor.is_neg(), tensor.device)
        recorded = (ref.stride, ref.offset, "conj" in ref.traits, "neg" in ref.traits, self.device(ref.device))
        as_recorded = layout == recorded
        if as_recorded and slot.storage is storage:
            return tensor
        # On another device an op may return its input, where the recorded one made a copy.
        if as_recorded and slot.storage is None and storage.nbytes() >= ref.nbytes and storage not in self._bound:
            slot.storage = storage
            self._bound.add(storage)
            return tensor
        placed = self.tensor(ref)
        spread = tuple(
            slice(None) if step or not size else slice(1) for size, step in zip(ref.shape, ref.stride, strict=True)
        )
        placed[spread].copy_(tensor[spread])
        return placed

    def poison(self, event: Event, pattern: int = POISON) -> None:
        """Fill and free blocks of the outputs' sizes. The allocator reuses them, so an unwritten output shows."""
        fresh = [ref for ref in event.outputs if ref.storage and ref.name[0].isdigit() and ref.device in self._devices]
        blocks = [
            torch.full((ref.nbytes,), pattern, dtype=torch.uint8, device=self.device(ref.device)) for ref in fresh
        ]
        del blocks
