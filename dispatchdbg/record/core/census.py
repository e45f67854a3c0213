"""Which storages are alive, asked now and then. No row says when a storage dies, since watching for that costs time."""

from dispatchdbg.model.run import OUT_OF_MEMORY, Census
from dispatchdbg.record.core.segments import Segments
from dispatchdbg.record.core.storages import Storages
from dispatchdbg.record.session import Session

_GROWTH = 1.125  # at which the fullest census is written again, in case the process is killed
_STORAGES_PER_EVENT = 2  # that a census may look at, on average

_Taken = tuple[int, int, list[int]]  # the latest event, the bytes, and the storages


class CensusTaker:
    """Puts a few for each device in the run's metadata: the fullest, the latest, the final one, and one at an OOM."""

    def __init__(self, session: Session, storages: Storages, segments: Segments) -> None:
        self._session, self._storages, self._segments = session, storages, segments
        self._fullest: dict[str, _Taken] = {}
        self._written: dict[str, int] = {}  # the bytes of the fullest one that the journal has
        self._latest: dict[str, _Taken] = {}
        self._not_before = 0

    def _take(self, event: int | None = None) -> dict[str, _Taken]:
        event = self._segments.next_index - 1 if event is None else event
        return {device: (event, *alive) for device, alive in self._storages.alive().items() if alive[0]}

    def _write(self, occasion: str, taken: dict[str, _Taken]) -> None:
        if taken and self._session.active:
            censuses = {f"{occasion} {device}": vars(Census.of(device, *one)) for device, one in taken.items()}
            self._session.journal.update_metadata(censuses=censuses)

    def sample(self) -> None:
        if self._segments.next_index < self._not_before:
            return
        taken = self._latest = self._take()
        self._not_before = self._segments.next_index + sum(len(one[2]) for one in taken.values()) // _STORAGES_PER_EVENT
        for device, one in taken.items():
            if one[1] >= self._fullest.get(device, one)[1]:
                self._fullest[device] = one
            if one[1] > _GROWTH * self._written.get(device, 0):
                self._written[device] = one[1]
                self._write("fullest", {device: one})

    def ran_out(self, event: int | None) -> None:
        """With no event, the allocation that failed was no op's."""
        self._write(OUT_OF_MEMORY, self._take(event))

    def close(self) -> None:
        self._write("fullest", self._fullest)
        self._write("latest", self._latest)
        self._write("final", self._take())
