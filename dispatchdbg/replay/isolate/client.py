"""The parent's side of isolating an op. An attempt may kill the worker; the next one starts a new process."""

import tempfile
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dispatchdbg.model.errors import UsageError
from dispatchdbg.model.findings import Finding, FindingKind
from dispatchdbg.replay.ipc.client import Worker, WorkerDied, ending
from dispatchdbg.replay.ipc.messages import Message
from dispatchdbg.replay.isolate.messages import Axis, LoadedOp, Symptom, Window


class IsolatedOp(AbstractContextManager["IsolatedOp"]):
    """Runs one op in the worker. If it may be fatal, this owns a folder that saves its inputs for the next worker."""

    def __init__(self, worker: Worker, index: int, *, may_be_fatal: bool) -> None:
        self._worker, self._index = worker, index
        self._folder = tempfile.TemporaryDirectory(prefix="dispatchdbg-") if may_be_fatal else None
        self._running = False

    def __exit__(self, *_: object) -> None:
        if self._folder:
            self._folder.cleanup()

    def load(self) -> LoadedOp:
        """Call this first."""
        loaded = LoadedOp(*self._ask("load", index=self._index, folder=self._folder.name if self._folder else None))
        return loaded._replace(axes=[Axis(*axis) for axis in loaded.axes])

    def attempt(
        self,
        windows: list[Window] | None = None,
        workaround: str | None = None,
        seconds: float | None = None,
        *,
        judged: bool = True,
    ) -> Symptom:
        """Run the op: as recorded, cut to a window on each axis, or with a workaround. Raises OutOfTime."""
        if not self._worker.alive:
            self.load()
        self._running = False
        request = {"windows": windows, "workaround": workaround, "judged": judged}
        try:
            symptom = Symptom(**self._worker.ask("attempt", request, self._listen, seconds))
        except WorkerDied as death:
            if not self._running:
                return Symptom(unchecked=f"the worker ended outside the op ({death})", text="could not be tried")
            how = ending(self._worker.status)
            return Symptom(FindingKind.CRASH, how, f"ends the process: {how}")
        if symptom.is_fatal:
            self._worker.stop()
        return symptom

    def write(self, windows: list[Window] | None, symptom: Symptom, folder: Path, imports: list[str]) -> list[str]:
        if not self._worker.alive:
            self.load()
        return list(self._ask("write", windows=windows, symptom=asdict(symptom), folder=str(folder), imports=imports))

    def write_confirmation(self, windows: list[Window] | None, finding: Finding, folder: Path) -> None:
        by_digest = "recorded" in finding.evidence
        self._ask("confirm", windows=windows, kind=finding.kind, by_digest=by_digest, folder=str(folder))

    def _listen(self, message: Message) -> None:
        self._running = message["running"]

    def _ask(self, request: str, **arguments: Any) -> Any:
        try:
            return self._worker.ask(request, arguments, self._listen)
        except WorkerDied as death:
            raise UsageError(f"the replay ended while it prepared op {self._index} ({death})") from None
