"""The storages of a replay. Each input is built afresh from its recorded layout, so views need no replaying."""

import weakref
from dataclasses import dataclass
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


def _allocate(ref: TensorRef, device: torch.device) -> torch.UntypedStorage:
    """Keep the recorded alignment: libraries pick kernels by it, and weights mapped from a file can have any."""
    alignment = _ALIGNMENTS.get(ref.device.partition(":")[0], 1)
    shift = ref.address % alignment
    storage = torch.empty(shift + ref.nbytes, dtype=torch.uint8, device=device).untyped_storage()
    return storage[shift:] if shift else storage


class Memory:
    """Owns a replay's storages, by recorded storage id, and tracks how far each can be trusted."""

    def __init__(self, devices: dict[str, torch.device]) -> None:
        self._devices = devices
        self._slots: dict[int, Slot] = {}
        self._bound: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def device(self, name: str) -> torch.device:
        """Where a recorded device's work is replayed."""
        for known in (name, *self._devices):  # plain "cuda" means the first GPU
            if known in self._devices and known.startswith(name):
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

    def free(self, storages: list[int]) -> None:
        for storage in storages:
            self._slots.pop(storage, None)

    def _storage(self, ref: TensorRef) -> torch.UntypedStorage:
        slot = self.slot(ref)
        if slot.storage is None:
            slot.storage = _allocate(ref, self.device(ref.device))
            self._bound.add(slot.storage)
        return slot.storage

    def tensor(self, ref: TensorRef) -> torch.Tensor:
        if not ref.storage or ref.dtype not in DTYPES:
            raise Undecodable
        tensor = torch.empty(0, dtype=DTYPES[ref.dtype], device=self.device(ref.device))
        tensor.set_(self._storage(ref), ref.offset, ref.shape, ref.stride)
        traits = ref.traits.split()
        torch_compat.set_lazy_bits(tensor, conj="conj" in traits, neg="neg" in traits)
        return tensor

    def load(self, event: Event, pieces: list[memoryview] | None) -> None:
        """Apply a value event. With no pieces, its bytes never reached the file."""
        ref, details = event.inputs[0], event.details
        slot, position = self.slot(ref), details["start"]
        if pieces is None:
            if details["source"] != Source.RESULT:
                slot.trust = Trust.LOST
            return
        target = as_bytes(self._storage(ref))
        for piece in pieces:
            staged = torch.empty(len(piece), dtype=torch.uint8, device="cpu")
            memory(staged.data_ptr(), len(piece))[:] = piece
            target[position : position + len(piece)].copy_(staged)
            position += len(piece)
        if details["first"] or (details["start"], details["stop"]) == (0, ref.nbytes):
            slot.trust, slot.written_in_part = Trust.EXACT, None

    def bind(self, ref: TensorRef, outputs: Outputs) -> torch.Tensor | None:
        """Make a replayed output the contents of its recorded storage. None if it has another shape or dtype."""
        whole = ref.name.partition(".")[0]
        tensor = dict(sparse.with_parts(whole, outputs[whole])).get(ref.name) if whole in outputs else None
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
