"""Running a call on storages with margins, so that a stray access shows and harms nothing."""

from dataclasses import dataclass
from typing import Self

import torch

from dispatchdbg.devices.base import as_bytes
from dispatchdbg.ops.call import Call

MARGIN = 1 << 16  # bytes on each side of a storage
PATTERN = 0x5A


@dataclass
class WithMargins:
    """A call on copies of its storages, each with a margin that shows stray writes. It owns the copies."""

    call: Call
    blocks: dict[str, tuple[torch.Tensor, torch.Tensor]]  # by a tensor's name: the block, and the bytes that it had
    margin: int
    pattern: int

    @classmethod
    def of(cls, call: Call, margin: int = MARGIN, pattern: int = PATTERN) -> Self:
        made: dict[torch.UntypedStorage, torch.Tensor] = {}
        blocks = {}

        def place(name: str, tensor: torch.Tensor) -> torch.Tensor:
            original = as_bytes(storage := tensor.untyped_storage())
            if storage not in made:
                made[storage] = original.new_full([len(original) + 2 * margin], pattern)
                made[storage][margin:-margin] = original
            blocks[name] = made[storage], original
            inner = made[storage].untyped_storage()[margin:-margin]
            return tensor.new_empty(0).set_(inner, int(tensor.storage_offset()), tensor.shape, tensor.stride())

        return cls(call.map_leaves(place), blocks, margin, pattern)

    def stray_write(self, name: str) -> tuple[str, int] | None:
        """The side of a tensor's storage that was written, and how many bytes."""
        block = self.blocks[name][0]
        for side, margin in (("before", block[: self.margin]), ("after", block[-self.margin :])):
            if count := int((margin != self.pattern).sum()):
                return side, count
        return None

    def has_changed(self, name: str) -> bool:
        block, original = self.blocks[name]
        return not torch.equal(block[self.margin : -self.margin], original)
