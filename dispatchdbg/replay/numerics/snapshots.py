"""Copies of many small tensors, side by side, so that one transfer brings them to the host and one op widens them.

Only raw bytes are copied. A kernel that rearranged them could have the very fault that is being looked for.
"""

import torch

from dispatchdbg.devices.base import as_bytes
from dispatchdbg.devices.host import digest_memory, hash_memory, memory
from dispatchdbg.model.digest import Digest
from dispatchdbg.ops.precision import widened
from dispatchdbg.replay.runtime.templates import Form


class Arena:
    """Snapshots of one dtype from one device. After `land`, they can be read on the host."""

    def __init__(self, device: torch.device, dtype: torch.dtype, capacity: int) -> None:
        self.used, self._itemsize = 0, dtype.itemsize
        self._host = torch.empty(capacity * dtype.itemsize, dtype=torch.uint8, device="cpu")
        self._staged = None if device.type == "cpu" else torch.empty_like(self._host, device=device)
        self.address = self._host.data_ptr()
        self._bytes = memory(self.address, len(self._host))
        self.native = self._host.view(dtype)
        self.wide = torch.empty_like(self.native, dtype=widened(dtype))

    def take(self, storage: torch.UntypedStorage, offset: int, span: int) -> int:
        """Queue a copy of some elements, and give its position. It waits for no device."""
        position, itemsize = self.used, self._itemsize
        self.used += span
        start, length = position * itemsize, span * itemsize
        if self._staged is None:
            self._bytes[start : start + length] = memory(storage.data_ptr() + offset * itemsize, length)
        elif length:
            self._staged.narrow(0, start, length).copy_(as_bytes(storage).narrow(0, offset * itemsize, length))
        return position

    def land(self) -> None:
        if self._staged is not None:
            length = self.used * self._itemsize
            self._host[:length].copy_(self._staged[:length])

    def widen(self) -> None:
        """`wide` is a copy, which a reference may overwrite."""
        self.wide[: self.used].copy_(self.native[: self.used])


class Snapshot:
    __slots__ = ("arena", "form", "position")

    def __init__(self, arena: Arena, position: int, form: Form) -> None:
        self.arena, self.position, self.form = arena, position, form

    def digest(self, likely: Digest | None) -> Digest:
        layout = self.form.layout
        address = self.arena.address + self.position * layout.itemsize
        return likely if likely and likely.hash == hash_memory(address, layout) else digest_memory(address, layout)

    def native(self) -> torch.Tensor:
        """With the strides of the original."""
        return self.arena.native.as_strided(self.form.shape, self.form.stride, self.position)

    def wide(self) -> torch.Tensor:
        """Contiguous, so that the reference takes another path than the kernel did."""
        tensor = self.arena.wide.as_strided(self.form.shape, self.form.stride, self.position)
        return tensor if self.form.is_contiguous else tensor.clone(memory_format=torch.contiguous_format)

    def restore(self, storage: torch.UntypedStorage, offset: int) -> None:
        itemsize = self.form.layout.itemsize
        source = self.arena.native[self.position : self.position + self.form.span].view(torch.uint8)
        as_bytes(storage).narrow(0, offset * itemsize if len(source) else 0, len(source)).copy_(source)
