"""What the checks of ops, regions, CUDA graphs and kernels share as they go through a trace."""

from collections.abc import Callable

from dispatchdbg.analysis.scope import EVERYTHING
from dispatchdbg.model.digest import Digest
from dispatchdbg.model.errors import describe
from dispatchdbg.model.events import Event
from dispatchdbg.model.findings import Conclusions, Finding
from dispatchdbg.ops.call import Outputs
from dispatchdbg.replay.numerics.mismatch import MismatchClassifier
from dispatchdbg.replay.runtime.digests import Digests, are_close
from dispatchdbg.replay.runtime.indexed import IndexedPart
from dispatchdbg.replay.runtime.memory import Trust
from dispatchdbg.replay.runtime.replayer import DeviceDied, Replayer
from dispatchdbg.replay.runtime.setup import Setup
from dispatchdbg.store.reader import Trace

_MOST_CAUSES = 1000


class CheckState:
    """Owns the Replayer and the conclusions reached so far, and keeps each storage's trust and cause up to date."""

    def __init__(self, trace: Trace, setup: Setup, replayer: Replayer) -> None:
        self.conclusions = Conclusions()
        self.outcomes: dict[int, str | None] = {}  # of ops that failed in the run: the replay's error, or None
        self.causes: dict[int, int] = {}  # of ops that went wrong: an earlier finding that their inputs descend from
        self.divergences: dict[int, float] = {}  # of ops that were checked: the worst ratio of error to tolerance
        self.trace, self.setup, self.replayer = trace, setup, replayer
        self.memory = self.replayer.memory
        self.classifier = MismatchClassifier(trace, setup, self.memory)
        self.scope = EVERYTHING
        self._drift_noted = self._has_causes = False

    def note(self, event: Event, text: str) -> None:
        if not any(note.startswith(f"{event.name} {text}") for note in self.conclusions.notes):
            self.conclusions.notes.append(f"{event.name} {text} ({event.place})")

    def _cause_of(self, event: Event) -> int | None:
        if not self._has_causes:
            return None
        causes = (self.memory.slot(ref).cause for ref in event.inputs if ref.is_read)
        return min((cause for cause in causes if cause is not None), default=None)

    def rerun(self, event: Event, work: Callable[[], object]) -> None:
        """For an event that failed in the run: note whether it raises again. Raises DeviceDied."""
        if event.device not in self.setup.cpu_fallback and event.index != self.trace.info.hang.get("index"):
            try:
                work()
                self.outcomes[event.index] = None
            except DeviceDied:
                raise
            except Exception as error:
                self.outcomes[event.index] = describe(error)

    def note_cause(self, event: Event) -> None:
        if (cause := self._cause_of(event)) is not None and len(self.causes) < _MOST_CAUSES:
            self.causes[event.index] = cause

    def bind(self, event: Event, outputs: Outputs, scratch: set[str], part: IndexedPart | None = None) -> Digests:
        return Digests.of(event, self.place(event, outputs, part), scratch, in_part=part is not None)

    def place(self, event: Event, outputs: Outputs, part: IndexedPart | None = None) -> dict[str, Digest]:
        """Keep an op's outputs for the ops that follow. Gives the digests of those that have the recorded shape."""
        placed = ((ref, self.memory.bind(ref, outputs)) for ref in event.outputs if ref.storage)
        return {
            ref.name: part.digest() if part else self.setup.digest(tensor, ref.digest)
            for ref, tensor in placed
            if tensor is not None
        }

    def count(self, event: Event, digests: Digests, trust: Trust, finding: Finding | None) -> None:
        coverage = self.conclusions.coverage
        if not digests.differing:
            coverage.matched += bool(digests.matching) or (not event.outputs and trust == Trust.EXACT)
        elif all(
            ref.any_digest and are_close(ref.any_digest, digests.replayed[ref.name], ref.digested_numel)
            for ref in digests.differing
        ):
            coverage.close += 1
        elif not (
            self._drift_noted or finding or self._cause_of(event) is not None or event.device in self.setup.cpu_fallback
        ):
            self._drift_noted = True
            self.conclusions.notes.append(
                f"the replay drifts from the recording, first at {event.name} ({event.place}); "
                "ops that depend on it are still checked, but on the replay's values"
            )

    def propagate(self, event: Event, digests: Digests, trust: Trust, finding: Finding | None) -> None:
        """Set the trust and the cause of an op's outputs, for the ops that read them."""
        cause = self._cause_of(event)
        if cause is not None and (finding or any(ref.shows_non_finite for ref in event.outputs)):
            self.note_cause(event)
        self._has_causes |= finding is not None
        matching, differing = {ref.name for ref in digests.matching}, {ref.name for ref in digests.differing}
        for ref in event.outputs:
            slot, whole = self.memory.slot(ref), (ref.name[0].isdigit() or ref.fills_storage) and not ref.part
            if ref.part or (whole and ref.name in matching):
                slot.written_in_part = event if ref.part else None
            # With no digest to compare (scratch, a converted download), an output is as good as its inputs.
            own = Trust.EXACT if ref.name in matching else Trust.DRIFTED if ref.name in differing else trust
            slot.trust = Trust.LOST if ref.name not in digests.replayed else own if whole else max(own, slot.trust)
            slot.cause = cause if cause is not None else event.index if finding else None if whole else slot.cause
