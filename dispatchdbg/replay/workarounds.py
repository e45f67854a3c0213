"""Trying the usual workarounds on an op that fails or is wrong, and reporting which of them work."""

import time
from collections.abc import Sequence

from dispatchdbg.analysis.errors import mismatch
from dispatchdbg.model.errors import DispatchdbgError
from dispatchdbg.model.events import COMPILED_REGION, GRAPH_REPLAY
from dispatchdbg.model.findings import Finding, FindingKind
from dispatchdbg.replay.ipc.client import OutOfTime, Worker
from dispatchdbg.replay.isolate.client import IsolatedOp
from dispatchdbg.replay.isolate.messages import Symptom, Workaround

SECONDS = 60  # for all findings together
_FATAL = (FindingKind.DEVICE_FAULT, FindingKind.CRASH)
_HOW: dict[str, str] = {
    Workaround.FLOAT64: "in float64: call .double() on its inputs",
    Workaround.CONTIGUOUS: "on contiguous inputs: call .contiguous() on them",
    Workaround.CPU: "on the CPU: call .cpu() on its inputs",
    Workaround.NO_CUDNN: "with cuDNN off: set torch.backends.cudnn.enabled = False",
}
# Of one workaround: `result` is "works", "fails", "unchecked" (it ran) or "not tried", and `detail` says why.
Result = dict[str, str]


def add_to(findings: Sequence[Finding], worker: Worker, seconds: float = SECONDS) -> None:
    deadline = time.monotonic() + seconds
    for finding in filter(_fails_alone, findings):
        if mismatch.is_in_the_arguments(finding):  # a cast or a move of every input would only hide the mistake
            continue
        try:
            results = _try_all(finding, worker, deadline)
        except (DispatchdbgError, OutOfTime) as reason:
            finding.notes.append(f"no way out was tried: {str(reason) or 'the time for that was spent'}")
        except KeyboardInterrupt:  # the findings are still worth showing
            finding.notes.append("the search for a way out was interrupted")
            return
        else:
            finding.evidence["ways_out"] = results
            _describe(finding, results)


def _fails_alone(finding: Finding) -> bool:
    is_launch = finding.op in (COMPILED_REGION, GRAPH_REPLAY) or (finding.op or "").startswith("triton.")
    if is_launch or "stage" in finding.evidence or any(place.role == "region" for place in finding.related):
        return False
    if finding.kind == FindingKind.WRONG_RESULT:
        return finding.index is not None and "recorded" not in finding.evidence
    return finding.kind in (*_FATAL, FindingKind.OP_ERROR) and bool(finding.evidence.get("reproduced"))


def _try_all(finding: Finding, worker: Worker, deadline: float) -> dict[str, Result]:
    assert finding.index is not None
    if time.monotonic() >= deadline:
        raise OutOfTime
    with IsolatedOp(worker, finding.index, may_be_fatal=finding.kind in _FATAL) as isolated:
        loaded = isolated.load()
        if loaded.cpu_fallback:
            raise DispatchdbgError("the recorded device is not here")
        # A workaround proves nothing unless the op fails without it. For a fatal op, the replay just showed that.
        confirm = finding.kind not in _FATAL and None in loaded.workarounds.values()
        symptom = isolated.attempt(seconds=deadline - time.monotonic()) if confirm else None
        if symptom and symptom.kind != finding.kind:
            raise DispatchdbgError("run again by itself, the op does not fail")
        results = {
            workaround: {"result": "not tried", "detail": reason} if reason else _try(isolated, workaround, deadline)
            for workaround, reason in loaded.workarounds.items()
        }
    # An error that no other kernel changes comes from torch's check of the arguments.
    if symptom and symptom.kind == FindingKind.OP_ERROR and all(one == _result(symptom) for one in results.values()):
        return {}
    return results


def _try(isolated: IsolatedOp, workaround: str, deadline: float) -> Result:
    try:
        if (left := deadline - time.monotonic()) > 0:
            return _result(isolated.attempt(workaround=workaround, seconds=left))
    except OutOfTime:
        pass
    return {"result": "not tried", "detail": "the time for ways out was spent"}


def _result(symptom: Symptom) -> Result:
    if symptom.kind not in (None, FindingKind.NON_FINITE) or (symptom.kind and symptom.unchecked):
        return {"result": "fails", "detail": f"it {symptom.text}"}
    if symptom.unchecked:
        return {"result": "unchecked" if not symptom.text else "not tried", "detail": symptom.unchecked}
    return {"result": "works", "detail": "its result agrees with the reference"}


def _describe(finding: Finding, results: dict[str, Result]) -> None:
    for workaround, outcome in results.items():
        if outcome["result"] == "works":
            finding.help.append(f"this op is right {_HOW[workaround]}")
        elif outcome["result"] == "unchecked":
            finding.help.append(f"this op runs {_HOW[workaround]} (its result was not checked: {outcome['detail']})")
        elif outcome["result"] == "not tried":
            finding.notes.append(f"not tried as a way out: {workaround} ({outcome['detail']})")
    if useless := [workaround for workaround, outcome in results.items() if outcome["result"] == "fails"]:
        finding.help.append(f"tried, and no way out: {', '.join(useless)}")
