"""Recording what orders CUDA work, for the race analysis."""

import itertools
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.devices.base import NO_STREAM, own_work
from dispatchdbg.devices.cuda import waits
from dispatchdbg.devices.cuda.driver import DriverError
from dispatchdbg.model.events import Kind, Sync
from dispatchdbg.ops.arguments import stream_handle
from dispatchdbg.record import nesting
from dispatchdbg.record.patching import replaced
from dispatchdbg.torch_compat import hide_from_dynamo

if TYPE_CHECKING:
    from dispatchdbg.record.recorder import Recorder

hide_from_dynamo(waits.Tap._heard)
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


class Ordering:
    def __init__(self, recorder: "Recorder") -> None:
        self._recorder, self._session = recorder, recorder.session
        self._undo = ExitStack()
        self._tried = self.heard = False
        self._tags: weakref.WeakValueDictionary[int, _Tag] = weakref.WeakValueDictionary()  # by handle, which is reused
        self._next_id = itertools.count(1).__next__

    def start(self, device: torch.device) -> None:
        """Once a CUDA device is in use. Any other, even the current one, must not be given a context."""
        if self._tried:
            return
        self._tried = True
        try:
            with own_work(), torch.cuda.device(device):
                waits.tap().listen(self._on_wait)
        except (DriverError, RuntimeError) as error:
            self._session.warn(f"races will not be found: {error}")
            return
        self.heard = True
        self._undo.callback(self._stop_listening)
        hooks: list[tuple[Any, str, Callable[..., Any]]] = [
            (torch.cuda.Event, "record", self._record),
            *((owner, "query", self._poll_event) for owner in (torch.cuda.Event, torch.Event)),
            *((owner, "query", self._poll_stream) for owner in (torch.cuda.Stream, torch.Stream)),
            *((torch._C, name, self._release) for name in ("_cuda_emptyCache", "_accelerator_emptyCache")),
        ]
        if torch.distributed.is_available():
            hooks.append((torch.distributed.Work, "is_completed", self._poll_work))
        for owner, name, around in hooks:
            if hasattr(owner, name):
                self._undo.enter_context(replaced(owner, name, around))

    def stop(self) -> None:
        self._undo.close()

    def _stop_listening(self) -> None:
        if not waits.tap().stop() and self._session.active:
            self._session.journal.update_metadata(unseen_waits=["torch's stream sanitizer"])

    def _note(self, what: Sync, device: int, stream: int = NO_STREAM, event: int | None = None) -> None:
        if own_work.depth or not self._session.recording:
            return
        with self._session.guarded():
            recorder, frame = self._recorder, sys._getframe(1)
            tag = self._tags.get(event or 0)
            detail = {"event": tag.number if tag else None, "within": nesting.enclosing()[0]}
            columns = {"kind": Kind.SYNC, "op": what, "device": f"cuda:{device}"}
            known = {name: value for name, value in detail.items() if value is not None}
            recorder.segments.ledger.note(columns, recorder.position(frame), stream, [], [], **known)

    def _on_wait(self, what: Sync, event: int, stream: int) -> None:
        # torch has made the stream's device current, and each device calls its default stream 0.
        self._note(
            what,
            torch_compat.current_cuda_device(),
            stream if what in _ON_A_STREAM else NO_STREAM,
            event if what in (Sync.EVENT_WAIT, Sync.EVENT_SYNCHRONIZE) else None,
        )

    def _record(self, original: Callable[..., None], event: Any, stream: Any = None) -> None:
        original(event, stream)
        with self._session.guarded():
            if event.cuda_event not in self._tags:
                self._tags[event.cuda_event] = event._dispatchdbg = _Tag(self._next_id())
            stream = stream if stream is not None else torch.cuda.current_stream()
            self._note(Sync.EVENT_RECORD, stream.device_index, stream_handle(stream), event.cuda_event)

    def _poll_event(self, original: Callable[..., bool], event: Any) -> bool:
        done = original(event)
        # An event that was never recorded is done, and has no handle.
        handle = event.cuda_event if isinstance(event, torch.cuda.Event) else event.event_id
        if done and handle:
            self._note(Sync.EVENT_QUERY, torch_compat.current_cuda_device(), event=handle)
        return done

    def _poll_stream(self, original: Callable[..., bool], stream: Any) -> bool:
        done = original(stream)
        if done and stream.device.type == "cuda":
            self._note(Sync.STREAM_QUERY, stream.device_index, stream_handle(stream))
        return done

    def _poll_work(self, original: Callable[..., bool], work: Any) -> bool:
        done = original(work)
        if done:
            self._note(Sync.EVENT_QUERY, torch_compat.current_cuda_device())
        return done

    def _release(self, original: Callable[[], None]) -> None:
        """Giving memory back to the driver waits for the device."""
        devices = [device.index for device in self._recorder.backends if device.type == "cuda"]
        before = list(map(_reserved, devices))
        original()
        for device, reserved in zip(devices, before, strict=True):
            if _reserved(device) < reserved:
                self._note(Sync.DEVICE_SYNCHRONIZE, device)
