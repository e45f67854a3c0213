"""One fault is one finding. Causes come first, and absorb their symptoms."""

from collections.abc import Mapping

from dispatchdbg.model.events import COMPILED_REGION
from dispatchdbg.model.findings import Finding, FindingKind, Related

_PRECEDENCE = list(FindingKind)
# A wrong kernel is wrong whatever it is fed, so it is never another finding's symptom.
_OWN_CAUSE = (FindingKind.OUT_OF_BOUNDS, FindingKind.WRONG_RESULT, FindingKind.UNSTABLE_RESULT)
_CONSEQUENCES = ("surfaced", "symptom", "loss", "gradient", "parameter", "host")


def cause_first(findings: list[Finding], causes: Mapping[int, int]) -> list[Finding]:
    """`causes` gives, for an op's index, that of an earlier finding which its inputs descend from."""
    kept: list[Finding] = []
    for finding in sorted(
        findings, key=lambda one: (one.index is None, one.index, _PRECEDENCE.index(FindingKind(one.kind)))
    ):
        if same := next((earlier for earlier in kept if _same_fault(earlier, finding)), None):
            _merge(same, finding)
        elif cause := next((earlier for earlier in kept if _explains(earlier, finding, causes)), None):
            _absorb(cause, finding)
        else:
            kept.append(finding)
    return kept


def _same_fault(earlier: Finding, later: Finding) -> bool:
    if earlier.index is not None and earlier.index == later.index:
        return True
    # A kernel or a captured op is a part of another event.
    for part, whole in ((earlier, later), (later, earlier)):
        if any(place.role in ("region", "replay") and place.index == whole.index for place in part.related):
            return True
    if earlier.kind == FindingKind.BAD_INPUT and later.kind == FindingKind.DEVICE_FAULT:
        return any(place.role == "candidate" and place.index == earlier.index for place in later.related)
    # A later call of a kernel that is known to be wrong.
    is_same_code = earlier.op == later.op and (earlier.op != COMPILED_REGION or earlier.line == later.line)
    is_wrong_kernel = earlier.kind == FindingKind.WRONG_RESULT and not earlier.spans_ops
    return is_wrong_kernel and later.kind == FindingKind.NON_FINITE and is_same_code


def _explains(earlier: Finding, later: Finding, causes: Mapping[int, int]) -> bool:
    if later.kind in _OWN_CAUSE or later.index is None:
        return False
    if any(place.role == "symptom" and place.index == later.index for place in earlier.related):
        return True
    # The replay corrects an unstable result, so a failure that repeats there has a cause of its own.
    repeats = earlier.kind == FindingKind.UNSTABLE_RESULT and later.evidence.get("reproduced")
    return earlier.index is not None and causes.get(later.index) == earlier.index and not repeats


def _add_places(finding: Finding, places: list[Related]) -> None:
    known = {(place.role, place.index, place.line) for place in finding.related}
    finding.related += [place for place in places if (place.role, place.index, place.line) not in known]


def _merge(finding: Finding, lesser: Finding) -> None:
    _add_places(finding, [place for place in lesser.related if place.role in _CONSEQUENCES])
    if lesser.index is None:
        _add_places(finding, [one for one in lesser.related if one.role == "candidate" and one.index != finding.index])
    if (
        lesser.kind in (FindingKind.DEVICE_FAULT, FindingKind.CRASH, FindingKind.OP_ERROR)
        and lesser.kind != finding.kind
    ):
        finding.notes.append(lesser.message)


def _absorb(cause: Finding, symptom: Finding) -> None:
    place = (symptom.index, symptom.op, symptom.file, symptom.line)
    _add_places(cause, [Related("symptom", f"downstream of it, {symptom.message}", *place)])
    _add_places(cause, [place for place in symptom.related if place.role in ("surfaced", "symptom")])
