"""The option `check_inputs`: digests between events, which show a tensor that changed though no op wrote it."""

from typing import Any

import torch

from dispatchdbg.model.events import Access, is_dense
from dispatchdbg.record.core import Observer, OpenEvent, Recorder, TensorMetadata

_SMALL_STORAGE = 1 << 20


class InputChecksums(Observer):
    """It digests whole storages where that is cheap, so that any two views of one storage can be compared."""

    def __init__(self, recorder: Recorder) -> None:
        self._memory = recorder.memory

    def before(self, event: OpenEvent, inputs: list[torch.Tensor]) -> None:
        named = zip(event.plan.inputs, inputs, strict=True)
        read = [(item.name, tensor) for item, tensor in named if item.access in (Access.READ, Access.UPDATE)]
        self._memory.probe(event, "before", read, _widened)

    def ended(self, event: OpenEvent, result: Any, outputs: list[torch.Tensor]) -> None:
        """For the outputs whose own digest is not that of their storage."""
        op = event.plan.op
        if op and event.runs and not (event.plan.blocks or op.is_collective):
            partial = [("output", tensor) for tensor in outputs if _is_part_of_a_storage(tensor)]
            self._memory.probe(event, "after", partial, _widened)


def _is_part_of_a_storage(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_nested:
        return False
    return not (tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes())


def _widened(item: TensorMetadata, storage_bytes: int) -> TensorMetadata:
    start, stop = item.extent
    if storage_bytes <= max(_SMALL_STORAGE, 4 * (stop - start)) and storage_bytes % item.itemsize == 0:
        return item._replace(shape=(storage_bytes // item.itemsize,), stride=(1,), offset=0)
    if is_dense(item.shape, item.stride):
        return item._replace(shape=((stop - start) // item.itemsize,), stride=(1,))
    return item
