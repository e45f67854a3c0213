"""The other GPUs that one piece of work runs on, such as the source of a copy."""

from collections.abc import Callable, Iterable

import torch

from dispatchdbg.devices.base import Backend
from dispatchdbg.model.events import OTHER_STREAMS
from dispatchdbg.store.journal import Segment


class Peers(list[Backend]):
    @classmethod
    def among(cls, devices: Iterable[torch.device], backend_of: Callable[[torch.device], Backend | None]) -> "Peers":
        return cls(filter(None, map(backend_of, devices)))

    def is_capturing(self) -> bool:
        return any((stream := backend.stream()) > 0 and backend.is_capturing(stream) for backend in self)

    def begin(self, segment: Segment, index: int) -> None:
        """Each gets a begin mark too. Until all have reached theirs, the work only waits, and is not to blame."""
        streams = {backend.name: backend.stream() for backend in self}
        segment.amend(index, **{OTHER_STREAMS: streams})
        for backend in self:
            backend.begin(index, streams[backend.name])
