"""The parent's side: the analyses of the rows, one request for what needs values, and the merged findings."""

from dispatchdbg.analysis import ranking
from dispatchdbg.analysis.backward import derivatives, overwrites, recomputation, saved
from dispatchdbg.analysis.backward.accesses import Accesses
from dispatchdbg.analysis.backward.spans import FunctionCall, Spans
from dispatchdbg.analysis.scope import EVERYTHING, Scope
from dispatchdbg.analysis.selection import matching
from dispatchdbg.model.derivatives import Outcome
from dispatchdbg.model.events import Phase
from dispatchdbg.model.findings import Conclusions, Finding
from dispatchdbg.replay.ipc.client import Worker, WorkerDied
from dispatchdbg.replay.ipc.messages import Replayed
from dispatchdbg.store.reader import Trace


def add_to(
    trace: Trace,
    found: Conclusions,
    worker: Worker,
    replayed: Replayed | None,
    exhaustive: bool,
    scope: Scope = EVERYTHING,
) -> None:
    """With no replay, only what the rows prove."""
    if trace.info.options.get("light") or not next(matching(trace, phase=Phase.BACKWARD), None):
        return
    spans, new = Spans(trace), Conclusions()
    accesses = Accesses(trace, spans)
    recomputed = list(recomputation.examine(trace, spans, accesses))
    new.findings = [finding for _, finding in recomputed]
    new.findings += [*overwrites.examine(trace, spans, accesses), *saved.replaced(trace, accesses)]
    if replayed:
        stop = 2**62 if replayed.finished else replayed.at or 0  # an op that ended that replay would end this one
        # A wrong recomputation explains what is wrong with the gradients that come of it.
        blocks = {(run.first.begin.file, run.first.begin.line) for run, _ in recomputed}
        named = {(place.file, place.line) for one in new.findings for place in one.related if place.role == "write"}
        calls = [
            call for call in spans.calls if call.backward.end.index < stop and not scope.leaves_out(call.backward.begin)
        ]
        calls = [call for call in calls if not any(frame[:2] in blocks for frame in call.forward.begin.stack)]
        chosen = calls if exhaustive else derivatives.choose(calls, accesses)
        suspects = [
            one
            for one in (*saved.suspects(accesses), *saved.swapped(trace, spans, accesses))
            if one.reader < stop and not scope.leaves_out(trace.event(one.reader))
        ]
        suspects = [one for one in suspects if ((write := trace.event(one.write)).file, write.line) not in named]
        if chosen or suspects:
            results = _replay(trace, worker, accesses, chosen, suspects, new)
            if again := derivatives.choose_again(calls, results):
                chosen, results = chosen + again, results + _replay(trace, worker, accesses, again, [], new)
            derivatives.report(trace, spans, derivatives.beyond_the_shadow(spans, results), new)
        if len(chosen) < len(calls):
            new.notes.append(
                f"{len(chosen):,} of the {len(calls):,} calls of custom backwards were compared with their "
                "forwards: the first of each kind. --exhaustive takes all"
            )
    found.notes += new.notes
    found.left_out += new.left_out
    found.inconclusive_reasons += new.inconclusive_reasons
    if new.findings:
        found.findings = ranking.cause_first([*found.findings, *_once_each(new.findings)], {})


def _replay(
    trace: Trace, worker: Worker, accesses: Accesses, calls: list[FunctionCall], suspects: list[saved.Suspect],
    new: Conclusions,
) -> list[tuple[FunctionCall, Outcome]]:  # fmt: skip
    boundaries = [[event.index for span in call for event in span] for call in calls]
    ops = [index for suspect in suspects for index in (suspect.forward, suspect.reader)]
    start = trace.info.segment_start(min([*ops, *(call[0] for call in boundaries)]))
    needed = accesses.needed_for([span for call in calls for span in call], ops, start)
    request = {"calls": boundaries, "suspects": suspects, "start": start, "needed": needed}
    try:
        answer = worker.ask("backward", request, lambda _: None)
    except (WorkerDied, KeyboardInterrupt) as error:
        answer = {"failure": str(error) or "interrupted"}
    if "failure" in answer:
        new.inconclusive_reasons.append(f"the check of backwards and saved tensors did not finish: {answer['failure']}")
        return []
    new.findings += saved.confirmed(trace, [saved.Suspect(*one) for one in answer["confirmed"]])
    outcomes = answer["outcomes"]
    return [(call, Outcome(**one)) for call in calls for one in outcomes.get(str(call.backward.begin.index), ())]


def _once_each(findings: list[Finding]) -> list[Finding]:
    """The op is not at fault here, so findings are the same by their line, and not by their op."""
    kept: dict[object, Finding] = {}
    for finding in findings:
        kept.setdefault((finding.kind, finding.file, finding.line, finding.evidence.get("function")), finding)
    return list(kept.values())
