"""The parent's side of initcheck: sending the request, and merging the answer with the other findings."""

from dispatchdbg.analysis import ranking
from dispatchdbg.model.findings import Conclusions, Finding, FindingKind, Related
from dispatchdbg.replay.ipc.client import Worker, WorkerDied
from dispatchdbg.replay.ipc.messages import Message, Replayed

# If uninitialized memory led to one of these, that finding is reported, with the allocation as its origin.
_STRONGER = (FindingKind.BAD_INPUT, FindingKind.DEVICE_FAULT, FindingKind.CRASH)
_SYMPTOMS = (*_STRONGER, FindingKind.NON_FINITE, FindingKind.OP_ERROR)


def add_to(found: Conclusions, worker: Worker, replayed: Replayed) -> None:
    symptoms = [one.index for one in found.findings if one.kind in _SYMPTOMS and one.index is not None]
    # An op that ended the replay would end this one too, unless it is known to be fatal and so is not run.
    stop = replayed.wanted_before if replayed.finished else (replayed.at or 0) + (replayed.at in symptoms)
    state: Message = {}
    try:
        worker.ask("initcheck", {"symptoms": symptoms, "stop": stop}, state.update)
    except WorkerDied as death:
        state["failure"] = str(death)
    except KeyboardInterrupt:
        state["failure"], replayed.interrupted = "interrupted", True
    if "failure" in state:
        worker.stop()
    merge(found, state)


def merge(found: Conclusions, state: Message) -> None:
    if "failure" in state:
        found.inconclusive_reasons.append(
            f"the search for reads of uninitialized memory did not finish: {state['failure']}"
        )
    if "conclusions" not in state:
        return
    new = Conclusions.from_json(state["conclusions"])
    found.notes += new.notes
    found.inconclusive_reasons += new.inconclusive_reasons
    if own := [finding for finding in new.findings if not _fold(finding, found.findings)]:
        causes = {int(index): cause for index, cause in state["causes"].items()}
        found.findings = ranking.cause_first([*found.findings, *own], causes)


def _fold(finding: Finding, others: list[Finding]) -> bool:
    result = next(place.index for place in finding.related if place.role == "result")
    same = next((other for other in others if other.index == result and other.kind in _STRONGER), None)
    if same:
        message = "its input depends on memory that was left unwritten here: two patterns in it give two outcomes"
        same.related = [place for place in same.related if place.index != finding.index]
        same.related.append(Related("origin", message, finding.index, finding.op, finding.file, finding.line))
    return same is not None
