"""The CPU: its work is over when the call returns, so it needs no marks and no rings."""

import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from dispatchdbg.devices.base import Backend
from dispatchdbg.devices.host import digest_memory, memory
from dispatchdbg.devices.indexed import digest_indexed
from dispatchdbg.devices.layout import Layout
from dispatchdbg.model.digest import POSITION_BITS, Digest
from dispatchdbg.model.indexed import Selection
from dispatchdbg.store.journal import Segment


def _processor() -> str:
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    except (OSError, StopIteration):
        return platform.machine()


class CpuBackend(Backend):
    digests_freely = True

    def describe(self) -> dict[str, Any]:
        return {"name": _processor(), "capability": torch.backends.cpu.get_cpu_capability()}

    def digest(
        self,
        plan: Any,
        segment: Segment,
        index: int,
        stream: int,
        tensors: Sequence[torch.Tensor],
        addresses: list[int],
    ) -> None:
        for layout, address in zip(plan, addresses, strict=True):
            segment.write_digest(index << POSITION_BITS | layout.position, self.digest_at(address, layout))

    def plan_indexed(self, selection: Selection, on_host: list[bool]) -> Any:
        return selection

    def digest_indexed(self, plan: Any, segment: Segment, index: int, stream: int, addresses: list[int]) -> None:
        segment.write_digest(index << POSITION_BITS, digest_indexed(plan, addresses))

    def digest_now(self, tensor: torch.Tensor, layout: Layout) -> Digest:
        return self.digest_at(tensor.untyped_storage().data_ptr(), layout)

    def digest_at(self, address: int, layout: Layout) -> Digest:
        return digest_memory(address, layout)

    def capture(self, segment: Segment, index: int, storage: torch.UntypedStorage, start: int, stop: int) -> None:
        segment.append_value(index, 0, memory(storage.data_ptr() + start, stop - start))

    def synchronize(self) -> None:
        pass
