"""An indexed write must leave the rest of its tensor as it was. This checks that for every element.

A recorded digest may say nothing of the rest, and the reference looks at only a sample of a large tensor.
"""

import cmath

import torch

from dispatchdbg.ops.arguments import dtype_name
from dispatchdbg.ops.check import Judgement
from dispatchdbg.ops.mismatch import Mismatch
from dispatchdbg.replay.runtime.indexed import IndexedPart


class Unindexed:
    """Keeps a copy of the written tensor's bytes. Make it before the op runs."""

    def __init__(self, part: IndexedPart) -> None:
        self._part, self._before = part, part.elements().clone()

    def judge(self, by_reference: Judgement) -> Judgement:
        """After the op. What the reference found comes first, since it says more."""
        if by_reference.mismatch:
            return by_reference
        after, offsets = self._part.elements(), self._part.offsets
        self._before.index_copy_(0, offsets, after.index_select(0, offsets))
        return by_reference if torch.equal(self._before, after) else Judgement(mismatch=self._mismatch(after))

    def _mismatch(self, after: torch.Tensor) -> Mismatch:
        target, changed = self._part.target, (self._before != after).any(1)
        count, first = int(changed.count_nonzero()), int(changed.view(torch.uint8).argmax())
        was, now = (side[first].cpu().clone().view(target.dtype).item() for side in (self._before, after))
        position = self._position(first)
        where = f"at {position}" if position is not None else "between the tensor's own, in its storage"
        found = Mismatch(
            f"changed {count:,} {'element' if count == 1 else 'elements'} that its indices do not select",
            [f"self  {dtype_name(target.dtype)}{list(target.shape)}", f"the first is {where}: was {was}, is {now}"],
            {"output": "self", "unindexed": count},
        )
        if position is not None and cmath.isfinite(was):  # what a repro script needs to test that element
            found.evidence |= {"position": position, "expected": str(was) if target.is_complex() else was, "allowed": 0}
        return found

    def _position(self, offset: int) -> list[int] | None:
        shape, stride = self._part.target.shape, self._part.target.stride()
        position = [0] * len(shape)
        for dim in sorted(range(len(shape)), key=lambda dim: -stride[dim]):
            if stride[dim] and shape[dim] > 1:
                position[dim], offset = divmod(offset, stride[dim])
        return position if not offset and all(at < size for at, size in zip(position, shape, strict=True)) else None
