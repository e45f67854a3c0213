"""Placing findings about whole regions and CUDA graphs on the ops inside them, with the stage and the ways out."""

import contextlib
import time
from typing import Any

from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.errors import DispatchdbgError
from dispatchdbg.model.events import CAPTURE, COMPILED_REGION, GRAPH, GRAPH_REPLAY, Phase, short_name
from dispatchdbg.model.findings import Conclusions, Finding, FindingKind, Related, add_once
from dispatchdbg.replay.ipc.client import OutOfTime, Worker, WorkerDied
from dispatchdbg.replay.narrow.client import IsolatedRegion
from dispatchdbg.replay.narrow.messages import Variant
from dispatchdbg.replay.narrow.search import Narrowing
from dispatchdbg.report.progress import progress_bar
from dispatchdbg.report.text import counted
from dispatchdbg.store.reader import Trace

SECONDS = 150  # for all findings together
UNCONFIRMED = "unconfirmed"  # evidence key of a finding that stands only if its region fails again by itself
_FOR_WAYS_OUT = 0.25  # of the time that is left when a finding's turn comes
_FAILURES = (FindingKind.WRONG_RESULT, FindingKind.DEVICE_FAULT, FindingKind.CRASH, FindingKind.OP_ERROR)
_MOST_NAMED = 8  # ops
# The first back end that is wrong, what it adds to the one before, and the stage's name in the evidence.
_STAGES = (
    ("aot_eager", "AOT autograd, which derives the backward and removes mutation", "aot-autograd"),
    ("aot_eager_decomp_partition", "Inductor's decompositions", "inductor"),
    ("inductor", "Inductor's passes or the code that it generates", "inductor"),
)


def add_to(trace: Trace, found: Conclusions, worker: Worker, seconds: float = SECONDS) -> None:
    deadline, findings, found.findings = time.monotonic() + seconds, found.findings, []
    for position, finding in enumerate(findings):
        try:
            _explain(trace, finding, worker, deadline)
        except (DispatchdbgError, WorkerDied) as reason:
            finding.notes.append(f"the ops inside it were not searched: {reason}")
        except KeyboardInterrupt:  # the findings are still worth showing
            finding.notes.append("the search inside it was interrupted")
            found.findings += [one for one in findings[position:] if _stands(trace, one, found)]
            return
        if _stands(trace, finding, found):
            add_once(found.findings, finding)


def _stands(trace: Trace, finding: Finding, found: Conclusions) -> bool:
    # A wrong match of draws to ops would look the same, and only a single random op rules that out.
    draws = finding.evidence.pop("random_nodes", finding.evidence.pop("draws", 0))
    if draws > 1 and finding.kind == FindingKind.WRONG_RESULT and finding.evidence.get("stage") != "kernel":
        assert finding.index is not None
        if (event := trace.event(finding.index)).phase != Phase.BACKWARD:
            found.coverage.checked -= 1
            found.coverage.skip(Reason.UNMATCHED_DRAWS, event)
            return False
    return UNCONFIRMED not in finding.evidence


def _explain(trace: Trace, finding: Finding, worker: Worker, deadline: float) -> None:
    region = next((place.index for place in finding.related if place.role == "region"), None)
    index = finding.index if finding.op in (COMPILED_REGION, GRAPH_REPLAY) else region
    if (
        index is None
        or "stage" in finding.evidence
        or not {GRAPH, CAPTURE} & (event := trace.event(index)).details.keys()
    ):
        return
    if finding.kind == FindingKind.NON_FINITE and finding.evidence.get("cause") in ("computed", "unknown"):
        request = {"index": index, "tensor": finding.evidence["tensor"]}
        if origin := worker.ask("nonfinite", request, lambda _: None):
            _move(finding, Finding.from_json(origin), with_words=True)
        else:
            finding.notes.append("run op by op in the replay, it makes no such value")
    elif finding.kind in _FAILURES and GRAPH in event.details and time.monotonic() < deadline:
        with progress_bar("narrowing", None):
            _narrow(finding, IsolatedRegion(worker, index, deadline))


def _move(finding: Finding, place: Finding, *, with_words: bool = False) -> None:
    finding.op, finding.file, finding.line = place.op, place.file, place.line
    finding.module, finding.phase = place.module, place.phase
    finding.related = place.related + [one for one in finding.related if one.role not in ("caller", "region")]
    finding.evidence |= place.evidence
    if with_words:
        finding.message, finding.details, finding.help = place.message, place.details, place.help


def _narrow(finding: Finding, region: IsolatedRegion) -> None:
    if "recorded" in finding.evidence:
        _place_by_outputs(finding, region)
        return
    deadline = region.deadline
    region.deadline -= _FOR_WAYS_OUT * (deadline - time.monotonic())
    try:
        symptom = region.attempt(Variant())
    except OutOfTime:
        return
    if not symptom.kind:
        finding.notes.append(f"compiled again by itself, it {symptom.text or 'does not fail'}")
        return
    if finding.evidence.pop(UNCONFIRMED, None):
        finding.kind, finding.message = (
            FindingKind(symptom.kind),
            f"{short_name(finding.op or '')} {symptom.text}",
        )
    search = Narrowing(region, symptom)
    search.run()
    region.deadline, name = deadline, short_name(finding.op or "")
    _move(finding, region.place(search.kept))
    finding.evidence |= {"narrowed": search.finished, "variant": search.variant._asdict(), "reproduced": True}
    if "fake" in finding.evidence:
        _blame_fake(finding, name)
        return
    subject = f"{'the backward of ' * (finding.phase == Phase.BACKWARD)}{short_name(finding.op or '')}"
    if finding.kind == FindingKind.WRONG_RESULT:
        finding.message = f"{subject} is compiled wrongly: {finding.message.replace(name, 'its region', 1)}"
    else:
        finding.message = f"{subject} is compiled wrongly: {finding.message}"
    ops = finding.evidence["nodes"]
    listed = ", ".join(ops[:_MOST_NAMED]) + ", ..." * (len(ops) > _MOST_NAMED)
    finding.notes.append(
        f"{len(ops):,} of the region's {counted(region.loaded.nodes, 'op')} {'is' if len(ops) == 1 else 'are'} enough"
        f"{'' if search.finished else ', and the time to look for fewer was spent'}: {listed}"
    )
    if not search.variant.static:
        finding.notes.append("it takes dynamic shapes")
    with contextlib.suppress(OutOfTime):
        _try_ways_out(finding, region, search, _find_stage(finding, region, search))


def _blame_fake(finding: Finding, region: str) -> None:
    finding.notes.append(f"as a result, {finding.message.replace(region, 'its region', 1)}")
    fault = finding.evidence["fake"]
    finding.message = f"{short_name(finding.op or '')} does not return what its fake function says: {fault}"
    finding.evidence["stage"] = "kernel"
    finding.help.append("make the op and its register_fake function agree; torch.library.opcheck tests that")


def _place_by_outputs(finding: Finding, region: IsolatedRegion) -> None:
    if stale := region.ask("stale", wrong=finding.evidence["wrong_outputs"]):
        _move(finding, region.place([stale[0]]))
        finding.message, finding.help = (
            f"{short_name(finding.op or '')} is stale in its compiled region: {stale[1]}",
            [],
        )
        finding.notes = [
            "it goes wrong in the capture: the code was made for an earlier call, and no guard saw the change"
        ]
        finding.notes.append("compiled anew for this call, the region is right")
        finding.evidence["stage"] = "capture"
    elif suspects := region.ask("suspects", wrong=finding.evidence["wrong_outputs"]):
        place = region.place(suspects)
        if not any(one.role == "fused" for one in place.related):
            _move(finding, place)
            finding.notes.append("only this line's ops lead to the wrong result and to no right one")
        else:
            last = Related("fused", f"with {short_name(place.op or '')}", place.index, place.op, place.file, place.line)
            finding.related += [*(one for one in place.related if one.role == "fused"), last]
            finding.notes.append("the ops of these lines lead to the wrong result and to no right one")


def _find_stage(finding: Finding, region: IsolatedRegion, search: Narrowing) -> str | None:
    """Gives the last back end that is right."""
    right = None
    for backend, what, stage in _STAGES:
        symptom = search.symptom if backend == "inductor" else region.attempt(search.variant._replace(backend=backend))
        if symptom.unchecked:
            break
        if symptom.kind:
            finding.evidence["stage"] = stage
            finding.notes.append(f"it goes wrong in {what}")
            break
        right = backend
    return right


def _try_ways_out(finding: Finding, region: IsolatedRegion, search: Narrowing, backend: str | None) -> None:
    """On the few ops first, since that is quick. Only what then works on the whole region is offered."""
    results: dict[str, Any] = finding.evidence.setdefault("ways_out", {})

    def works(words: str, **change: Any) -> bool:
        symptoms = (region.attempt(variant._replace(**change)) for variant in (search.variant, Variant()))
        symptom = next((one for one in symptoms if one.kind or one.unchecked), None)
        result = "works" if symptom is None else "fails" if symptom.kind else "not tried"
        results[words] = {"result": result, "detail": f"it {symptom.text}" if symptom else "its results are right"}
        if symptom is None:
            finding.help.append(f"this region is right with {words}")
        return symptom is None

    try:
        if backend:
            works('torch.compile(backend="aot_eager")', backend="aot_eager")
        if search.variant.static or not works("torch.compile(dynamic=False)", static=True):
            any(works(option_line(options), options=options) for options in region.loaded.options)
    finally:
        if useless := [words for words, outcome in results.items() if outcome["result"] == "fails"]:
            finding.help.append(
                f"tried, and no way out: {', '.join(words.rpartition('config.')[2] for words in useless)}"
            )


def option_line(options: dict[str, Any]) -> str:
    modules = {"inductor": "torch._inductor.config", "aot": "torch._functorch.config"}
    parts = (name.partition(".") for name in options)
    return "; ".join(
        f"{modules[part]}.{name} = {value!r}" for (part, _, name), value in zip(parts, options.values(), strict=True)
    )
