"""Recording what orders CUDA work, for the race analysis."""

import itertools
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.devices.base import NO_STREAM, Backend, own_work
from dispatchdbg.devices.cuda import waits
from dispatchdbg.devices.cuda.driver import DriverError
from dispatchdbg.model.events import Sync
from dispatchdbg.ops.arguments import stream_handle
from dispatchdbg.record.core import Observer
from dispatchdbg.record.hooks import table
from dispatchdbg.record.hooks.front_end import FrontEnd
from dispatchdbg.torch_compat import hide_from_dynamo

hide_from_dynamo(waits.SyncCallbacks._heard)
_ON_A_STREAM = (Sync.EVENT_WAIT, Sync.STREAM_SYNCHRONIZE)


class _Tag:
    """Rides on an event, and goes with it. A weak reference to a torch.cuda.Event itself ends in a segfault."""

    def __init__(self, number: int) -> None:
        self.number = number


def _reserved(device: int) -> int:
    try:
        return torch.cuda.memory_reserved(device)
    except RuntimeError:  # a pluggable allocator keeps no statistics
        return 0


class SyncHooks(Observer):
    """Records the program's waits, polls and CUDA events, from when the first GPU is used. It numbers those events."""

    def __init__(self, front_end: FrontEnd, undo: ExitStack) -> None:
        self._recorder, self._session, self._locator, self._undo = (
            front_end.recorder,
            front_end.session,
            front_end.locator,
            undo,
        )
        self._sync_callbacks = front_end.sync_callbacks
        self._hears: bool | None = None  # None until it has tried
        self._tags: weakref.WeakValueDictionary[int, _Tag] = weakref.WeakValueDictionary()  # by handle, which is reused
        self._next_id = itertools.count(1).__next__

    def device_opened(self, backend: Backend) -> None:
        if backend.device.type == "cuda":
            if self._hears is None:
                self._hears = self._listen(backend.device)
            self._session.journal.update_metadata(devices={backend.name: {"waits": self._hears}})

    def _listen(self, device: torch.device) -> bool:
        """On a device that is in use. Any other, even the current one, must not be given a context."""
        try:
            with own_work(), torch.cuda.device(device):
                self._waits = self._sync_callbacks()
                self._waits.listen(self._on_wait)
        except (DriverError, RuntimeError) as error:
            self._session.warn(f"races will not be found: {error}")
            return False
        self._undo.callback(self._stop_listening)
        table.install(table.Group.CUDA_SYNC, self, self._undo, self._session.note_missing_hook)
        return True

    def _stop_listening(self) -> None:
        if not self._waits.stop() and self._session.active:
            self._session.journal.update_metadata(unseen_waits=["torch's stream sanitizer"])

    def _note(self, what: Sync, device: int, stream: int = NO_STREAM, event: int | None = None) -> None:
        if own_work.depth or not self._session.recording:
            return
        with self._session.guarded():
            detail = {"event": tag.number} if (tag := self._tags.get(event or 0)) else {}
            at = self._locator.position(sys._getframe(1))
            self._recorder.note_sync(what, f"cuda:{device}", stream, at, **detail)

    def _on_wait(self, what: Sync, event: int, stream: int) -> None:
        # torch has made the stream's device current, and each device calls its default stream 0.
        self._note(
            what,
            torch_compat.current_cuda_device(),
            stream if what in _ON_A_STREAM else NO_STREAM,
            event if what in (Sync.EVENT_WAIT, Sync.EVENT_SYNCHRONIZE) else None,
        )

    def event_recorded(self, original: Callable[..., None], event: Any, stream: Any = None) -> None:
        original(event, stream)
        with self._session.guarded():
            if event.cuda_event not in self._tags:
                self._tags[event.cuda_event] = event._dispatchdbg = _Tag(self._next_id())
            stream = stream if stream is not None else torch.cuda.current_stream()
            self._note(Sync.EVENT_RECORD, stream.device_index, stream_handle(stream), event.cuda_event)

    def event_polled(self, original: Callable[..., bool], event: Any) -> bool:
        done = original(event)
        # An event that was never recorded is done, and has no handle.
        handle = event.cuda_event if isinstance(event, torch.cuda.Event) else event.event_id
        if done and handle:
            self._note(Sync.EVENT_QUERY, torch_compat.current_cuda_device(), event=handle)
        return done

    def stream_polled(self, original: Callable[..., bool], stream: Any) -> bool:
        done = original(stream)
        if done and stream.device.type == "cuda":
            self._note(Sync.STREAM_QUERY, stream.device_index, stream_handle(stream))
        return done

    def work_polled(self, original: Callable[..., bool], work: Any) -> bool:
        done = original(work)
        if done:
            self._note(Sync.EVENT_QUERY, torch_compat.current_cuda_device())
        return done

    def cache_emptied(self, original: Callable[[], None]) -> None:
        """Giving memory back to the driver waits for the device."""
        devices = [device.index for device in self._recorder.gpus]
        before = list(map(_reserved, devices))
        original()
        for device, reserved in zip(devices, before, strict=True):
            if _reserved(device) < reserved:
                self._note(Sync.DEVICE_SYNCHRONIZE, device)
