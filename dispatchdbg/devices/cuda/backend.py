"""CUDA: marks, digests and captures are all queued on the op's own stream, and land in host memory."""

import contextlib
import ctypes
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from dispatchdbg.devices.base import Listener
from dispatchdbg.devices.cuda.capture import CaptureRing
from dispatchdbg.devices.cuda.digests import DigestRing
from dispatchdbg.devices.cuda.driver import Context, DriverError
from dispatchdbg.devices.cuda.mapped import MappedMemory
from dispatchdbg.devices.cuda.plain import PlainCudaBackend
from dispatchdbg.devices.layout import Layout
from dispatchdbg.model.digest import Digest
from dispatchdbg.model.indexed import Selection
from dispatchdbg.store.journal import Segment
from dispatchdbg.store.lifecycle import SHARED_MEMORY, marker_buffer_path
from dispatchdbg.store.markers import MARK_BYTES, MARK_SLOTS, MARKER_BUFFER_BYTES

_COLLECT_EVERY_S = 0.02  # values, which a killed process would lose
_ROUNDS_FOR_DIGESTS = 5  # they outlive the process, and collecting them takes the GIL from the program
_NON_BLOCKING = 1  # among a stream's flags
_LONG_WAIT_S = 5
_OPEN: weakref.WeakSet["CudaBackend"] = weakref.WeakSet()
_UNRELEASED: list["CudaBackend"] = []  # their devices may still write to their memory


class CudaBackend(PlainCudaBackend):
    marks = True

    def __init__(self, device: torch.device, listener: Listener | None, *, light: bool) -> None:
        super().__init__(device, listener)
        self.context = Context(device.index)
        self._call, self._alone = self.context.call, self.context.alone
        self._write = self.context.driver.cuStreamWriteValue32_v2
        self.digest_ring: DigestRing | None = None
        self._captures: CaptureRing | None = None
        self.value_rings: list[Any] = []  # that one, and the native front end's
        self._streams: set[int] = set()
        self._stop = threading.Event()
        self._collector: threading.Thread | None = None
        self._marker_buffer = self._open_marker_buffer()
        self.marks_address = self._marker_buffer.device
        try:
            self._call(self._write, 0, self.marks_address, 0, 0)  # some drivers refuse stream writes
        except DriverError:
            self._marker_buffer.close()
            raise
        if not light:
            self._open_rings()
        _OPEN.add(self)

    def _warn(self, message: str) -> None:
        if self.listener:
            self.listener.warn(message)

    def _open_marker_buffer(self) -> MappedMemory:
        if self.listener:
            try:
                if not SHARED_MEMORY.is_dir():
                    raise DriverError(f"there is no {SHARED_MEMORY}")
                return MappedMemory(
                    self.context, MARKER_BUFFER_BYTES, marker_buffer_path(self.listener.run, self.device.index)
                )
            except DriverError as error:
                self._warn(f"marks on {self.name} will survive a CUDA error but not the death of the process ({error})")
        return MappedMemory(self.context, MARKER_BUFFER_BYTES)

    def _open_rings(self) -> None:
        try:
            self.digest_ring = DigestRing(self.context, self._marker_buffer)
            self.digests_freely = True
        except DriverError as error:
            self._warn(f"no digests on {self.name} without sync, so bisect cannot see what the run computed ({error})")
        if self.listener:
            try:
                self._captures = CaptureRing(self.context)
                self.value_rings.append(self._captures)
            except DriverError as error:
                self._warn(f"storing a value on {self.name} waits for the device ({error})")
            self._collector = threading.Thread(target=self._collect_until_stopped, name="dispatchdbg", daemon=True)
            self._collector.start()

    def is_capturing(self, stream: int) -> bool:
        capturing = super().is_capturing(stream)
        if not capturing and stream not in self._streams:  # even asking for its flags would spoil a capture
            self._meet(stream)
        return capturing

    def _meet(self, stream: int) -> None:
        """A stream that torch did not make may be of the kind that waits for the default stream, and it for that."""
        self._streams.add(stream)
        flags = ctypes.c_uint(_NON_BLOCKING)
        with contextlib.suppress(DriverError):
            self._call(self.context.driver.cuStreamGetFlags, stream, ctypes.byref(flags))
        if self.listener and not flags.value & _NON_BLOCKING:
            self.listener.journal.update_metadata(devices={self.name: {"blocking_streams": [stream]}})

    def meet_stream(self, stream: int) -> int:
        """Before the native front end first uses a stream. Gives the digest kernel's scratch memory for it."""
        if stream > 0 and stream not in self._streams:
            self._meet(stream)
        return self.digest_ring.scratch_of(stream) if self.digest_ring else 0

    def check_status(self, status: int) -> None:
        """Of a call that the native front end made."""
        self.context.check("queueing a mark or a digest", status)

    def begin(self, index: int, stream: int) -> None:
        slot = self.marks_address + index % MARK_SLOTS * MARK_BYTES
        if not self._alone or self._write(stream, slot, index + 1, 0):  # the direct call saves a frame for each mark
            self._call(self._write, stream, slot, index + 1, 0)

    def end(self, index: int, stream: int) -> None:
        slot = self.marks_address + index % MARK_SLOTS * MARK_BYTES + 4
        if not self._alone or self._write(stream, slot, index + 1, 0):
            self._call(self._write, stream, slot, index + 1, 0)

    def plan(self, layouts: list[Layout]) -> Any:
        return self.digest_ring.plan(layouts) if self.digest_ring else layouts

    def digest(
        self,
        plan: Any,
        segment: Segment,
        index: int,
        stream: int,
        tensors: Sequence[torch.Tensor],
        addresses: list[int],
    ) -> None:
        ring = self.digest_ring
        if ring is None:
            self.end(index, stream)
            super().digest(plan, segment, index, stream, tensors, addresses)
            return
        if not plan:
            self.end(index, stream)
        for launch in plan:
            if ring.has_room() or self._wait_until(ring.has_room, stream, "for room for digests"):
                ring.launch(launch, index, stream, addresses)

    def plan_indexed(self, selection: Selection, on_host: list[bool]) -> Any:
        return self.digest_ring.plan_indexed(selection, on_host) if self.digest_ring else None

    def digest_indexed(self, plan: Any, segment: Segment, index: int, stream: int, addresses: list[int]) -> None:
        ring = self.digest_ring
        assert ring is not None
        if ring.has_room() or self._wait_until(ring.has_room, stream, "for room for digests"):
            ring.launch_indexed(plan, index, stream, addresses)

    def digest_now(self, tensor: torch.Tensor, layout: Layout) -> Digest:
        address = tensor.untyped_storage().data_ptr()
        digest = self.digest_ring.digest_now(layout, self.stream(), address) if self.digest_ring else None
        return digest or super().digest_now(tensor, layout)

    def capture(self, segment: Segment, index: int, storage: torch.UntypedStorage, start: int, stop: int) -> None:
        ring, stream = self._captures, self.stream()
        if not self.context.can_address(storage.data_ptr() + start, stop - start):
            return  # a dangling tensor: the op is about to fault on it, and our read must not be what does
        if ring is None:
            super().capture(segment, index, storage, start, stop)
            return
        for offset in range(start, stop, ring.largest_piece):
            length = min(ring.largest_piece, stop - offset)
            put = partial(ring.put, segment, index, offset - start, storage.data_ptr() + offset, length, stream)
            if not put() and not self._wait_until(put, stream, "for room for values"):
                return

    def _wait_until(self, ready: Callable[[], bool], stream: int, reason: str) -> bool:
        """False if the context died instead, or another that this one may be waiting for."""
        self._waited(reason)
        long = time.monotonic() + _LONG_WAIT_S
        while True:
            self._collect()
            if ready():
                return True
            if self.context.is_dead(stream):
                return False
            if time.monotonic() > long and any(other.fault(other.stream()) for other in list(_OPEN)):
                return False
            time.sleep(0.0005)

    def _collect(self, *, digests_can_wait: bool = False) -> None:
        if self.digest_ring and self.listener and (self.digest_ring.is_filling() or not digests_can_wait):
            self.digest_ring.collect(self.listener.journal.segments)
        for ring in self.value_rings:
            ring.collect()

    def _collect_until_stopped(self) -> None:
        try:
            rounds = itertools.cycle(range(_ROUNDS_FOR_DIGESTS))
            while not self._stop.wait(_COLLECT_EVERY_S):
                self._collect(digests_can_wait=next(rounds) > 0)
        except Exception as error:
            assert self.listener
            self.listener.abandon(error)

    def settle(self, stream: int) -> None:
        self._call(self.context.driver.cuStreamSynchronize, stream)

    def is_busy(self) -> bool:
        return self.context.is_busy(self.stream())

    def fault(self, stream: int) -> str | None:
        return self.context.fault if self.context.is_dead(stream) else None

    def error(self) -> str | None:
        return self.context.synchronize()

    def close(self, *, release: bool = True) -> None:
        _OPEN.discard(self)
        if not release:
            _UNRELEASED.append(self)
        self._stop.set()
        if self._collector:
            self._collector.join()
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._marker_buffer.unlink)
            for resource in (self._marker_buffer, self.digest_ring, *self.value_rings):
                if resource and release:
                    cleanup.callback(resource.close)
            if self.listener:
                self.listener.journal.save_marker_buffer(self.device.index, self._marker_buffer.bytes.data)
            for ring in self.value_rings:
                ring.collect(final=True)
