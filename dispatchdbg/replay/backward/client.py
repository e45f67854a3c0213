"""The parent's side: the analyses of the rows, one request for what needs values, and the merged findings."""

import pyarrow.compute as pc

from dispatchdbg.analysis import ranking
from dispatchdbg.analysis.backward import derivatives, overwrites, recomputation, saved
from dispatchdbg.analysis.backward.accesses import Accesses
from dispatchdbg.analysis.backward.spans import FunctionCall, Spans
from dispatchdbg.model.derivatives import Outcome
from dispatchdbg.model.events import Phase
from dispatchdbg.model.findings import Conclusions, Finding
from dispatchdbg.replay.ipc.client import Worker, WorkerDied
from dispatchdbg.replay.ipc.messages import Replayed
from dispatchdbg.store.reader import Trace


def add_to(trace: Trace, found: Conclusions, worker: Worker, replayed: Replayed | None, exhaustive: bool) -> None:
    """With no replay, only what the rows prove."""
    if (
        trace.info.options.get("light")
        or not pc.any(pc.equal(trace.columns("phase")["phase"], Phase.BACKWARD.value)).as_py()
    ):
        return
    spans, new = Spans(trace), Conclusions()
    accesses = Accesses(trace, spans)
    recomputed = list(recomputation.examine(trace, spans, accesses))
    findings = [finding for _, finding in recomputed]
    findings += [*overwrites.examine(trace, spans, accesses), *saved.replaced(trace, accesses)]
    if replayed:
        stop = 2**62 if replayed.finished else replayed.at or 0  # an op that ended that replay would end this one
        # A wrong recomputation explains what is wrong with the gradients that come of it.
        blocks = {(run.first.begin.file, run.first.begin.line) for run, _ in recomputed}
        calls = [call for call in derivatives.choose(spans, accesses, exhaustive) if call.backward.end.index < stop]
        calls = [call for call in calls if not any(frame[:2] in blocks for frame in call.forward.begin.stack)]
        named = {(place.file, place.line) for finding in findings for place in finding.related if place.role == "write"}
        suspects = [one for one in saved.suspects(accesses) if one.reader < stop]
        suspects = [one for one in suspects if ((write := trace.event(one.write)).file, write.line) not in named]
        results = _replay(trace, worker, calls, suspects, findings, new)
        derivatives.report(trace, spans, derivatives.beyond_the_shadow(spans, results), new)
        if len(calls) < len(spans.calls) and not recomputed:
            new.notes.append(
                f"{len(calls):,} of the {len(spans.calls):,} calls of custom backwards were compared with their "
                "forwards: the first of each kind. --exhaustive takes all"
            )
    found.notes += new.notes
    found.inconclusive_reasons += new.inconclusive_reasons
    if own := _once_each([*findings, *new.findings]):
        found.findings = ranking.cause_first([*found.findings, *own], {})


def _replay(
    trace: Trace, worker: Worker, calls: list[FunctionCall], suspects: list[saved.Suspect],
    findings: list[Finding], new: Conclusions,
) -> list[tuple[FunctionCall, Outcome]]:  # fmt: skip
    if not (calls or suspects):
        return []
    boundaries = [[event.index for span in call for event in span] for call in calls]
    try:
        answer = worker.ask("backward", {"calls": boundaries, "suspects": suspects}, lambda _: None)
    except (WorkerDied, KeyboardInterrupt) as error:
        answer = {"failure": str(error) or "interrupted"}
    if "failure" in answer:
        new.inconclusive_reasons.append(f"the check of backwards and saved tensors did not finish: {answer['failure']}")
        return []
    for suspect in map(saved.Suspect._make, answer["confirmed"]):
        forward, write, reader = map(trace.event, suspect[:3])
        findings.append(saved.finding(write, forward, reader))
    outcomes = answer["outcomes"]
    return [(call, Outcome(**one)) for call in calls for one in outcomes.get(str(call.backward.begin.index), ())]


def _once_each(findings: list[Finding]) -> list[Finding]:
    """The op is not at fault here, so findings are the same by their line, and not by their op."""
    kept: dict[object, Finding] = {}
    for finding in findings:
        kept.setdefault((finding.kind, finding.file, finding.line, finding.evidence.get("function")), finding)
    return list(kept.values())
