"""The contents that storages had near the last question, so that the next one need not replay from the start."""

from typing import NamedTuple

import torch

from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.events import Event, TensorRef
from dispatchdbg.replay.runtime.memory import Trust
from dispatchdbg.replay.values.plan import Version

_HOST_BYTES = 4 << 30
_MOST_VERSIONS = 100_000


class Flaw(NamedTuple):
    """Why a storage does not hold the recorded bits, and the event at which that began."""

    trust: Trust
    event: Event
    reason: Reason | None = None  # if it could not run
    is_far: bool = False  # if it gave other bits: whether they were far from the recorded ones


class Kept(NamedTuple):
    ref: TensorRef  # any tensor on the storage
    data: torch.UntypedStorage | None
    flaw: Flaw | None


class Versions:
    """Owns copies that no replay writes. The oldest go when they outgrow a part of the devices' memory."""

    def __init__(self, devices: set[torch.device]) -> None:
        self._room = min(
            [torch.cuda.mem_get_info(one)[0] // 3 for one in devices if one.type == "cuda"] or [_HOST_BYTES]
        )
        self._kept: dict[Version, Kept] = {}
        self._bytes = 0

    def __contains__(self, version: object) -> bool:
        return version in self._kept

    def __getitem__(self, version: Version) -> Kept:
        return self._kept[version]

    def fits(self, nbytes: int) -> bool:
        return nbytes <= self._room // 2

    def put(self, version: Version, kept: Kept) -> None:
        self._drop(version)
        self._kept[version] = kept
        self._bytes += kept.ref.nbytes
        while self._bytes > self._room or len(self._kept) > _MOST_VERSIONS:
            self._drop(next(iter(self._kept)))

    def _drop(self, version: Version) -> None:
        if (old := self._kept.pop(version, None)) is not None:
            self._bytes -= old.ref.nbytes
