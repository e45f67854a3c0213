"""The elements that a replayed op indexed, where the recorded digest covers only those."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Self

import torch

from dispatchdbg.devices import indexed
from dispatchdbg.devices.base import as_bytes
from dispatchdbg.model.digest import Digest
from dispatchdbg.model.events import Event, TensorRef
from dispatchdbg.model.indexed import Selection, selection_of
from dispatchdbg.replay.runtime.memory import Memory


class IndexedPart:
    """Finds an event's indexed elements in the replay's memory. It copies the indices when it is made."""

    def __init__(self, event: Event, memory: Memory, selection: Selection) -> None:
        self._event, self._memory, self._selection = event, memory, selection
        self._indices = [self._bytes(event.inputs[index.input]).to("cpu", copy=True) for index in selection.indices]

    @classmethod
    def of(cls, event: Event, memory: Memory) -> Self | None:
        """None if the digest is of the whole output, or if the event's arguments do not fit it."""
        if not (event.outputs and (part := event.outputs[0].part)):
            return None
        selection = selection_of(event.op or "", event.arguments, event.inputs)
        if selection is None or not selection.numel == part.numel <= event.inputs[0].numel:
            return None
        return cls(event, memory, selection)

    def _bytes(self, ref: TensorRef) -> torch.Tensor:
        return as_bytes(self._memory.tensor(ref).untyped_storage())[slice(*ref.extent)]

    def _locate(self, selection: Selection) -> indexed.Places:
        return indexed.locate(selection, [index.data_ptr() for index in self._indices])

    @cached_property
    def _places(self) -> indexed.Places:
        return self._locate(self._selection)

    def elements(self) -> torch.Tensor:
        """All that lies within the written tensor's extent, with a row of bytes for each element. It is a view."""
        return self._bytes(self._event.inputs[0]).view(-1, self._selection.itemsize)

    @property
    def offsets(self) -> torch.Tensor:
        """The rows of `elements` that were indexed."""
        return torch.tensor(self._places.offsets, device=self._memory.device(self._event.inputs[0].device))

    def digest(self) -> Digest:
        gathered = self.elements().index_select(0, self.offsets).cpu()
        return indexed.digest_gathered(self._selection, gathered.data_ptr(), self._places)

    def taken_from(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same elements of another tensor, which broadcasts to the shape of the written one."""
        target, *others = self._event.inputs
        row_major = replace(
            target, stride=tuple(math.prod(target.shape[dim + 1 :]) for dim in range(len(target.shape)))
        )
        selection = selection_of(self._event.op or "", self._event.arguments, [row_major, *others])
        assert selection is not None
        return tensor.expand(target.shape).take(torch.tensor(self._locate(selection).offsets, device=tensor.device))
