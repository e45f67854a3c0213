"""The parent's side of narrowing a region. An attempt may kill the worker; the next one starts a new process."""

import time
from typing import Any

from dispatchdbg.model.errors import UsageError
from dispatchdbg.model.findings import Finding, FindingKind
from dispatchdbg.replay.ipc.client import OutOfTime, Worker, WorkerDied, ending
from dispatchdbg.replay.ipc.messages import Message
from dispatchdbg.replay.isolate.messages import Symptom
from dispatchdbg.replay.narrow.messages import LoadedRegion, Variant


class IsolatedRegion:
    """Compiles variants of one region's call in the worker, until a deadline."""

    def __init__(self, worker: Worker, index: int, deadline: float) -> None:
        self._worker, self._index, self.deadline = worker, index, deadline
        self._running, self.attempts = False, 0
        self.loaded = self._load()

    def _load(self) -> LoadedRegion:
        return LoadedRegion(*self._request("load", index=self._index))

    def attempt(self, variant: Variant) -> Symptom:
        """Raises OutOfTime."""
        if time.monotonic() >= self.deadline:
            raise OutOfTime
        if not self._worker.alive:
            self._load()
        self._running, self.attempts = False, self.attempts + 1
        request = {"method": "attempt", "variant": variant}
        try:
            symptom = Symptom(
                **self._worker.ask("region", request, self._listen, max(self.deadline - time.monotonic(), 1))
            )
        except WorkerDied as death:
            if not self._running:
                return Symptom(unchecked=f"the worker ended outside the region ({death})", text="could not be tried")
            return Symptom(FindingKind.CRASH, "", f"ends the process: {ending(self._worker.status)}")
        if symptom.is_fatal:
            self._worker.stop()
        return symptom

    def place(self, kept: list[int]) -> Finding:
        return Finding.from_json(self.ask("place", kept=kept))

    def ask(self, method: str, **arguments: Any) -> Any:
        if not self._worker.alive:
            self._load()
        return self._request(method, **arguments)

    def _request(self, method: str, **arguments: Any) -> Any:
        try:
            return self._worker.ask("region", {"method": method, **arguments}, self._listen)
        except WorkerDied as death:
            raise UsageError(f"the replay ended while it prepared op {self._index} ({death})") from None

    def _listen(self, message: Message) -> None:
        self._running = message["running"]
