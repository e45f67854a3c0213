"""An indexed write must leave the rest of its tensor as it was. The replay checks that for every element.

The recorded digest says nothing of the rest, and the reference may look at only a sample of so large a tensor.
"""

import torch

from dispatchdbg.model.events import Event
from dispatchdbg.ops.mismatch import Mismatch
from dispatchdbg.replay.runtime.indexed import IndexedPart


class Unindexed:
    """Keeps a copy of the written tensor's bytes. Make it before the op runs."""

    def __init__(self, event: Event, part: IndexedPart) -> None:
        self._target, self._part, self._before = event.inputs[0], part, part.elements().clone()

    def mismatch(self) -> Mismatch | None:
        """After the op: the elements that it changed and did not index."""
        after, offsets = self._part.elements(), self._part.offsets
        self._before.index_copy_(0, offsets, after.index_select(0, offsets))
        if torch.equal(self._before, after):
            return None
        changed = (self._before != after).any(1)
        count, first = int(changed.count_nonzero()), int(changed.view(torch.uint8).argmax())
        position = self._position(first)
        where = f"at {position}" if position is not None else "in the same storage, between the tensor's own"
        return Mismatch(
            f"changed {count:,} {'element' if count == 1 else 'elements'} that its indices do not select",
            details=[f"{self._target.name}  {self._target}", f"the first is {where}"],
            evidence={"output": self._target.name, "unindexed": count, "position": position},
        )

    def _position(self, offset: int) -> list[int] | None:
        shape, stride = self._target.shape, self._target.stride
        position = [0] * len(shape)
        for dim in sorted(range(len(shape)), key=lambda dim: -stride[dim]):
            if stride[dim] and shape[dim] > 1:
                position[dim], offset = divmod(offset, stride[dim])
        return position if not offset and all(at < size for at, size in zip(position, shape, strict=True)) else None
