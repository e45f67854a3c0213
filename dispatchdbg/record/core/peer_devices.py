"""GPUs that depend on each other: those that one piece of work runs on, such as both ends of a copy."""

import time

from dispatchdbg.devices.base import Backend
from dispatchdbg.model.events import OTHER_STREAMS
from dispatchdbg.store.journal import Segment

PATIENCE_S = 10.0


class PeerDevices(list[Backend]):
    """Their back ends."""

    def is_capturing(self) -> bool:
        return any((stream := backend.stream()) > 0 and backend.is_capturing(stream) for backend in self)

    def begin(self, segment: Segment, index: int) -> None:
        """Each gets a begin mark too. Until all have reached theirs, the work only waits, and is not to blame."""
        streams = {backend.name: backend.stream() for backend in self}
        segment.amend(index, **{OTHER_STREAMS: streams})
        for backend in self:
            backend.begin(index, streams[backend.name])

    def end(self, index: int) -> None:
        """For an exchange, whose parts end apart. A copy is over when it is over on its target."""
        for backend in self:
            backend.end(index, backend.stream())

    def stuck(self) -> list[Backend]:
        """Wait for each one's current stream, and give those that stay busy after another has died.

        They may be in an exchange with it, and then a wait for them would never end.
        """
        deadline = None
        while len(self) > 1 and (busy := [backend for backend in self if backend.is_busy()]):
            if deadline is None and any(backend.fault(backend.stream()) for backend in self):
                deadline = time.monotonic() + PATIENCE_S
            if deadline and time.monotonic() > deadline:
                return busy
            time.sleep(0.001)
        return []
