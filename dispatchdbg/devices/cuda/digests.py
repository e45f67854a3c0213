"""The ring of digests on the marker buffer: launching into it, and collecting from it."""

import threading

import numpy as np
import torch

from dispatchdbg.devices.cuda import indexed, kernel
from dispatchdbg.devices.cuda.driver import Context
from dispatchdbg.devices.cuda.mapped import MappedMemory
from dispatchdbg.devices.layout import Layout
from dispatchdbg.model.digest import POSITION_BITS, RECORD, Digest
from dispatchdbg.model.indexed import Selection
from dispatchdbg.store.journal import Segment
from dispatchdbg.store.markers import DIGEST_SLOTS, digest_slots

_STREAMS_PER_POOL = 64


class DigestRing:
    def __init__(self, context: Context, marker_buffer: MappedMemory) -> None:
        self._context, self._marker_buffer = context, marker_buffer
        self._function = kernel.load(context.index)
        self._indexed_function = kernel.load(context.index, b"digest_indexed")  # now, since loading may wait
        self._launch_kernel = context.driver.cuLaunchKernelEx
        self._grid = kernel.BLOCKS_PER_SM * torch.cuda.get_device_properties(context.index).multi_processor_count
        self._slots = digest_slots(marker_buffer.bytes)
        self._issued = self._collected = 0
        self._lock = threading.Lock()
        self._scratch: dict[int, int] = {}
        self._pools = [self._new_pool()]

    def _new_pool(self) -> int:
        return self._context.create(self._context.driver.cuMemAlloc_v2, _STREAMS_PER_POOL * kernel.SCRATCH_BYTES)

    def _new_scratch(self, stream: int) -> int:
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
        return [kernel.Launch(layouts, group, self._marker_buffer.device, self._grid) for group in groups]

    def has_room(self) -> bool:
        # The margin lets other threads launch between this test and our launch.
        return self._issued - self._collected < DIGEST_SLOTS - 64 * kernel.MAX_ITEMS

    def launch(self, launch: kernel.Launch, index: int, stream: int, addresses: list[int]) -> None:
        scratch = self._scratch.get(stream) or self._new_scratch(stream)
        count = len(launch.members)
        if count != len(addresses):
            addresses = [addresses[member] for member in launch.members]
        ticket = self._issued
        self._issued = ticket + count  # no call lies between the two lines, so no other thread runs there
        launch.pack_head(launch.buffer, 0, index, ticket, scratch, *addresses)
        launch.config.stream = stream
        self._context.call(self._launch_kernel, launch.config_address, self._function, launch.parameters, None)

    def plan_indexed(self, selection: Selection, on_host: list[bool]) -> indexed.IndexedLaunch | None:
        if not indexed.fits(selection, on_host):
            return None
        return indexed.IndexedLaunch(selection, on_host, self._marker_buffer.device, self._grid)

    def launch_indexed(self, launch: indexed.IndexedLaunch, index: int, stream: int, addresses: list[int]) -> None:
        scratch = self._scratch.get(stream) or self._new_scratch(stream)
        launch.pack(index, self._take_ticket(), scratch, addresses)
        launch.config.stream = stream
        self._context.call(self._launch_kernel, launch.config_address, self._indexed_function, launch.parameters, None)

    def _take_ticket(self) -> int:
        ticket = self._issued
        self._issued = ticket + 1  # no call lies between the two lines, so no other thread runs there
        return ticket

    def digest_now(self, layout: Layout, stream: int, address: int) -> Digest | None:
        slot = self._issued % DIGEST_SLOTS
        for launch in self.plan([layout]):
            self.launch(launch, 0, stream, [address])
            self._context.call(self._context.driver.cuStreamSynchronize, stream)
            if self._slots["ticket"][slot] == self._issued:
                return Digest(*RECORD.unpack(self._slots["record"][slot].tobytes())[1:])
        return None

    def collect(self, segments: list[Segment]) -> None:
        """Move the digests that have arrived, oldest first, to the segments of their events. Makes no CUDA call."""
        with self._lock:
            tickets = np.arange(self._collected, self._issued, dtype=np.uint64)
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
            self._collected += count

    def close(self) -> None:
        for pool in self._pools:
            self._context.call(self._context.driver.cuMemFree_v2, pool)
