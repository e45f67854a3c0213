"""The back ends of the devices that a recording has met."""

import contextlib
import threading
from collections.abc import Callable

import torch

from dispatchdbg.devices.base import Backend
from dispatchdbg.devices.cuda.plain import is_capturing_here
from dispatchdbg.model.events import START
from dispatchdbg.record.core.peer_devices import PeerDevices
from dispatchdbg.record.session import Session


class Devices:
    """Owns the back ends, and is their listener. `waited` writes an event for a wait of the tool's own."""

    def __init__(
        self, session: Session, open_backend: Callable[..., Backend], waited: Callable[[str, str], None],
        opened: Callable[[Backend], None],
    ) -> None:  # fmt: skip
        self._session, self._open, self._opened = session, open_backend, opened
        self.run, self.journal, self.warn, self.abandon = session.run, session.journal, session.warn, session.abandon
        self.waited = waited
        # These options read whole tensors at each op anyway, and are there to show a write that strays.
        self.digests_in_part = not (session.options.check_inputs or session.options.shadow)
        self.backends: dict[torch.device, Backend] = {}
        self.graphs_in_capture: set[int] = set()  # by id, on any thread
        self._opening = threading.RLock()

    def backend_of(self, device: torch.device) -> Backend | None:
        """None for the meta device, and for a GPU that is not there, in which case the op is about to raise."""
        if device.type == "meta" or (device.type == "cuda" and not _is_present(device)):
            return None
        with self._opening:
            if device not in self.backends:
                backend = self.backends[device] = self._open(device, self, light=self._session.options.light)
                self._drain(backend)
                able = {"marks": backend.marks, "waits": False, "digests": self.digesting(device) is not None}
                self.journal.update_metadata(devices={backend.name: {**backend.describe(), **able}})
                self._opened(backend)
        return self.backends[device]

    def digesting(self, device: torch.device) -> Backend | None:
        """The device's back end, if the recording takes digests there."""
        backend, options = self.backend_of(device), self._session.options
        return (
            backend if backend and not options.light and (backend.digests_freely or options.waits_after_ops) else None
        )

    def peers(self, devices: tuple[torch.device, ...]) -> PeerDevices:
        return PeerDevices(filter(None, map(self.backend_of, devices)))

    def is_capturing(self) -> bool:
        """Waiting for a device, or opening its back end, would invalidate a CUDA graph that is being captured."""
        return bool(self.graphs_in_capture) or is_capturing_here()

    def drain(self) -> None:
        """Wait for the work that was queued unrecorded, which must not race with the recorder's reads."""
        for backend in self.backends.values():
            self._drain(backend)

    def _drain(self, backend: Backend) -> None:
        if backend.device.type != "cpu":
            self.waited(backend.name, START)
            backend.error()

    def close(self, *, in_use: bool) -> None:
        """Wait for each device, so that a fault still on its way is caught, and release its back end.

        With `in_use`, another thread may still queue a mark, which would kill the context if its memory were gone.
        """
        session, busy = self._session, []
        with session.guarded():
            gpus = PeerDevices(backend for backend in self.backends.values() if backend.marks)
            busy = list(gpus) if self.is_capturing() else gpus.stuck()
        for backend in self.backends.values():
            if backend.device.type != "cpu":
                with contextlib.suppress(OSError):
                    self.waited(backend.name, "at the end")
            with session.guarded():
                if backend not in busy and (error := backend.error()):
                    session.device_died(backend.name, error)
            with session.guarded():
                backend.close(release=not (busy or in_use))  # freeing memory may wait for any GPU


def _is_present(device: torch.device) -> bool:
    return torch.cuda.is_initialized() and device.index < torch.cuda.device_count()
