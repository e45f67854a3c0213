"""The ring of digests on the marker buffer: launching into it, and collecting from it."""

import threading

import numpy as np
import torch

from dispatchdbg.devices.cuda import indexed, kernel
from dispatchdbg.devices.cuda.driver import Context
from dispatchdbg.devices.cuda.mapped import MappedMemory
from dispatchdbg.devices.layout import Layout
from dispatchdbg.model.counter import Counter
from dispatchdbg.model.digest import POSITION_BITS, RECORD, Digest
from dispatchdbg.model.indexed import Selection
from dispatchdbg.store.journal import Segment
from dispatchdbg.store.markers import DIGEST_SLOTS, digest_slots

_STREAMS_PER_POOL = 64
DIGEST_ROOM = DIGEST_SLOTS - 64 * kernel.MAX_ITEMS  # other threads may launch between a test for room and its launch


class DigestRing:
    def __init__(self, context: Context, marker_buffer: MappedMemory) -> None:
        self._context, self._marker_buffer = context, marker_buffer
        self.function, self.function_for_few, self._indexed_function = kernel.load(context.index)
        self._launch_kernel = context.driver.cuLaunchKernelEx
        processors = torch.cuda.get_device_properties(context.index).multi_processor_count
        self.grid = min(kernel.BLOCKS_PER_SM * processors, kernel.MAX_BLOCKS - kernel.MAX_ITEMS)
        self._slots = digest_slots(marker_buffer.bytes)
        self.issued, self.collected = Counter(), Counter()  # tickets
        self._lock = threading.Lock()
        self._scratch: dict[int, int] = {}
        self._pools = [self._new_pool()]

    def _new_pool(self) -> int:
        return self._context.create(self._context.driver.cuMemAlloc_v2, _STREAMS_PER_POOL * kernel.SCRATCH_BYTES)

    def scratch_of(self, stream: int) -> int:
        with self._lock:
            if stream not in self._scratch:
                pool, place = divmod(len(self._scratch), _STREAMS_PER_POOL)
                if pool == len(self._pools):
                    self._pools.append(self._new_pool())
                address = self._pools[pool] + place * kernel.SCRATCH_BYTES
                self._context.call(self._context.driver.cuMemsetD8Async, address, 0, 128, stream)
                self._scratch[stream] = address
            return self._scratch[stream]

    def plan(self, layouts: list[Layout]) -> list[kernel.Launch]:
        members = [number for number, layout in enumerate(layouts) if kernel.fits(layout)]
        groups = (members[start : start + kernel.MAX_ITEMS] for start in range(0, len(members), kernel.MAX_ITEMS))
        return [kernel.Launch(layouts, group, self._marker_buffer.device, self.grid) for group in groups]

    def has_room(self) -> bool:
        return self.issued.next - self.collected.next < DIGEST_ROOM

    def is_filling(self) -> bool:
        return self.issued.next - self.collected.next > DIGEST_ROOM // 8

    def launch(self, launch: kernel.Launch, index: int, stream: int, addresses: list[int]) -> None:
        scratch = self._scratch.get(stream) or self.scratch_of(stream)
        count = len(launch.members)
        if count != len(addresses):
            addresses = [addresses[member] for member in launch.members]
        ticket = self.issued.take(count)
        launch.pack_head(launch.buffer, 0, index, ticket, scratch, *addresses)
        launch.config.stream = stream
        self._context.call(self._launch_kernel, launch.config_address, self.function, launch.parameters, None)

    def plan_indexed(self, selection: Selection, on_host: list[bool]) -> indexed.IndexedLaunch | None:
        if not indexed.fits(selection, on_host):
            return None
        return indexed.IndexedLaunch(selection, on_host, self._marker_buffer.device, self.grid)

    def launch_indexed(self, launch: indexed.IndexedLaunch, index: int, stream: int, addresses: list[int]) -> None:
        scratch = self._scratch.get(stream) or self.scratch_of(stream)
        launch.pack(index, self.issued.take(), scratch, addresses)
        launch.config.stream = stream
        self._context.call(self._launch_kernel, launch.config_address, self._indexed_function, launch.parameters, None)

    def digest_now(self, layout: Layout, stream: int, address: int) -> Digest | None:
        slot = self.issued.next % DIGEST_SLOTS
        for launch in self.plan([layout]):
            self.launch(launch, 0, stream, [address])
            self._context.call(self._context.driver.cuStreamSynchronize, stream)
            if self._slots["ticket"][slot] == self.issued.next:
                return Digest(*RECORD.unpack(self._slots["record"][slot].tobytes())[1:])
        return None

    def collect(self, segments: list[Segment]) -> None:
        """Move the digests that have arrived, oldest first, to the segments of their events. Makes no CUDA call."""
        with self._lock:
            tickets = np.arange(self.collected.next, self.issued.next, dtype=np.uint64)
            arrived = self._slots["ticket"][tickets % DIGEST_SLOTS] == tickets + 1
            count = len(tickets) if arrived.all() else int(arrived.argmin())
            if not count:
                return
            slots = tickets[:count] % DIGEST_SLOTS
            records = self._slots["record"][slots]
            indices = records.view("<i8")[:: RECORD.size // 8] >> POSITION_BITS
            owners = np.searchsorted([segment.first for segment in segments], indices, side="right") - 1
            for owner in np.unique(owners[owners >= 0]):
                segments[owner].append_digests(records[owners == owner].tobytes())
            self._slots["ticket"][slots] = 0
            self.collected.take(count)

    def close(self) -> None:
        for pool in self._pools:
            self._context.call(self._context.driver.cuMemFree_v2, pool)
