"""From a judgement to coverage, notes and a finding, the same way for the shadow and the replay."""

from dispatchdbg.model.events import Event
from dispatchdbg.model.findings import Conclusions, Finding, FindingKind
from dispatchdbg.ops.check import Judgement


def tally(judgement: Judgement, event: Event, device: str, conclusions: Conclusions) -> Finding | None:
    """Count the op. The finding, if there is one, is the caller's to add."""
    if judgement.note and not any(note.startswith(f"{event.name} ") for note in conclusions.notes):
        conclusions.notes.append(f"{event.name} {judgement.note} ({event.place})")
    if judgement.unchecked:
        conclusions.coverage.skip(judgement.unchecked, event)
        return None
    conclusions.coverage.checked += 1
    conclusions.coverage.sampled += judgement.sampled
    if (found := judgement.mismatch) is None:
        return None
    message = f"{event.name} on {device} {found.headline}"
    return Finding.at(
        event,
        FindingKind.WRONG_RESULT,
        message,
        details=found.details,
        evidence=found.evidence,
        notes=found.notes,
        help=found.help,
    )
