"""`bisect`: analyze the trace, replay it in the worker, and merge the findings of both."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

from dispatchdbg.analysis import capturing, evidence, faults, muting, ranking, ranks
from dispatchdbg.analysis.history import notes as history_notes
from dispatchdbg.analysis.scope import EVERYTHING, Scope, Span
from dispatchdbg.analysis.selection import matching
from dispatchdbg.model.coverage import Coverage, Reason
from dispatchdbg.model.errors import UsageError
from dispatchdbg.model.events import GRAPH, Source
from dispatchdbg.model.findings import Conclusions, Finding, FindingKind, add_once
from dispatchdbg.replay import workarounds
from dispatchdbg.replay.backward import client as backward
from dispatchdbg.replay.initcheck import client as initcheck
from dispatchdbg.replay.ipc.client import Worker
from dispatchdbg.replay.ipc.messages import Replayed
from dispatchdbg.replay.ipc.pool import Pool
from dispatchdbg.replay.memcheck import client as memcheck
from dispatchdbg.replay.narrow import explain
from dispatchdbg.replay.numerics import client as numerics
from dispatchdbg.replay.values import rows
from dispatchdbg.report import early
from dispatchdbg.report.progress import progress_bar
from dispatchdbg.report.report import Report
from dispatchdbg.store.paths import shown
from dispatchdbg.store.reader import Trace

_ENDINGS = (FindingKind.DEVICE_FAULT, FindingKind.HANG, FindingKind.CRASH, FindingKind.OP_ERROR)
_ASSERTION = re.compile(r"Assertion `.*` failed")


def bisect(
    path: str | os.PathLike[str],
    device: str | None,
    replay: bool,
    imports: Sequence[str],
    exhaustive: bool,
    memory: bool = False,
    ignore: Sequence[str] = (),
    scope: Scope = EVERYTHING,
    pool: Pool | None = None,
) -> Report:
    if scope.only and not replay:
        raise UsageError("--only narrows the replay, so it cannot go with --no-replay")
    if memory and not replay:
        raise UsageError("--memory replays the trace, so it cannot go with --no-replay")
    trace = Trace(path)
    muting.extend(trace.info, ignore)
    with trace.on_trust(), Worker(trace.files.trace, device, imports, exhaustive, ignore=ignore) as worker:
        if pool:
            pool.on_interrupt(worker.interrupt)
        found, replayed = investigate(trace, worker if replay else None, exhaustive, scope, pool)
        if replayed and not replayed.interrupted:
            initcheck.add_to(found, worker, replayed)
        capturing.advise(trace, muting.apply(found, trace.info))
        if replayed and not replayed.interrupted:
            explain.add_to(trace, found, worker)
            muting.apply(found, trace.info)  # a finding may have moved to a muted line
            workarounds.add_to(found.findings, worker)
            rows.add_to(trace, found.findings, worker)
        if not (replayed and replayed.interrupted):  # no single op is at fault in these, so they get no workarounds
            backward.add_to(trace, found, worker, replayed, exhaustive, scope)
            muting.apply(found, trace.info)
    if memory and replayed and not replayed.interrupted:
        with trace.on_trust(), Worker(trace.files.trace, device, imports, guarded=True) as worker:
            memcheck.add_to(trace, found, worker)
        muting.apply(found, trace.info)
    elif memory:
        found.inconclusive_reasons.append("stray reads and writes were not looked for, since that takes a whole replay")
    elif replayed:
        found.notes.append(memcheck.NOT_SEARCHED)
    with trace.on_trust():
        if not (replayed and replayed.interrupted):
            with contextlib.suppress(KeyboardInterrupt):  # the verdict stands without them
                history_notes.add_to(trace, found)
        found.notes += muting.unmatched(trace)
        scope.apply(trace, found)
        ranks.place(trace, found)
    flags = [*(["--device", device] if device else []), *["--exhaustive"] * exhaustive]
    flags += [word for name in imports for word in ("--import", name)]
    report = Report(trace, found, replayed=replay and not trace.info.options.get("light"), replay_flags=flags)
    report._divergences = {int(op): ratio for op, ratio in replayed.divergences.items()} if replayed else {}
    return report


def investigate(
    trace: Trace, worker: Worker | None, exhaustive: bool = False, scope: Scope = EVERYTHING, pool: Pool | None = None
) -> tuple[Conclusions, Replayed | None]:
    """The findings, and the replay if there was one."""
    if worker and len(trace) and not trace.info.options.get("light"):
        worker.start()
    with progress_bar("reading", None):
        found, interrupted = evidence.examine_until_interrupted(trace)
    if interrupted:
        return found, Replayed(interrupted=True)
    values = trace.values()
    if trace.info.options.get("light") or worker is None or not found.coverage.total:
        return found, None
    name = shown(trace.files.values)
    if values is None:
        found.notes.append(f"{name} is missing, so only ops that need no stored value were replayed")
    elif values.truncated:
        found.notes.append(f"{name} is truncated, so ops that need the rest of it were not replayed")
    everything, wanted = found.coverage.total, scope.spans(trace)
    spans = wanted if exhaustive else _spans_of_interest(trace, found, scope, wanted)
    if not spans:
        found.coverage = Coverage()
        found.coverage.skip_many(Reason.OTHER_STEPS if scope.steps else Reason.LEFT_OUT, everything)
        return found, None
    total = EVERYTHING.count_in_steps(trace, spans)
    replayed = Replayed(interrupted=True)  # in case Ctrl-C comes before the replay returns
    with contextlib.suppress(KeyboardInterrupt), progress_bar("replaying", total) as progress, _or_own(pool) as pool:
        replayed = numerics.replay(trace, worker, pool, scope, spans, partial(_listen, trace, found, scope, progress))
    replayed.wanted_before = Scope(scope.steps).spans(trace)[-1].stop if scope.steps else replayed.wanted_before
    _merge(trace, found, replayed, total)
    if (elsewhere := everything - found.coverage.total) > 0:
        in_steps = scope.count_in_steps(trace) - scope.count_in_steps(trace, spans)
        found.coverage.skip_many(
            Reason.OTHER_SEGMENTS if spans != wanted else Reason.LEFT_OUT, min(in_steps, elsewhere)
        )
        found.coverage.skip_many(Reason.OTHER_STEPS, elsewhere - in_steps)
    return found, replayed


def _or_own(pool: Pool | None) -> AbstractContextManager[Pool]:
    return contextlib.nullcontext(pool) if pool else Pool()


def _heard(trace: Trace, findings: Iterable[Finding], scope: Scope) -> Iterator[Finding]:
    return (one for one in findings if not muting.is_muted(one, trace.info) and scope.has_step(one.step or 0))


def _listen(
    trace: Trace, found: Conclusions, scope: Scope, progress: Callable[[int], None], news: numerics.News
) -> None:
    """A finding of the analyses is confirmed as the first once the replay has passed it with no earlier one."""
    progress(news.done)
    passed = (one for one in found.findings if one.index is not None and one.index < news.reached)
    if first := min(_heard(trace, [*news.findings, *passed], scope), key=lambda one: one.index or 0, default=None):
        early.offer(replace(first, rank=ranks.Member(trace, found).rank), trace.info.source)


def _spans_of_interest(trace: Trace, found: Conclusions, scope: Scope, spans: list[Span]) -> list[Span]:
    """The segment of the first finding. Its cause is likely near, and replaying all segments could take hours."""
    first = next((one.index for one in _heard(trace, found.findings, scope) if one.index is not None), None)
    for segment in trace.info.segments:
        if first is not None and segment["first"] <= first <= segment["last"]:
            return [span for span in spans if span.start <= segment["first"] < span.stop] or spans
    return spans


def _merge(trace: Trace, found: Conclusions, replayed: Replayed, total: int) -> None:
    new = replayed.conclusions
    for finding in new.findings:
        # The shadow or the digests may have shown the same fault. Keep the replay's finding: it has more detail.
        for earlier in found.findings:
            if (earlier.kind, earlier.index) == (finding.kind, finding.index):
                finding.related += [place for place in earlier.related if place.role in ("surfaced", "symptom")]
                finding.notes += [note for note in earlier.notes if note not in finding.notes]
                found.findings.remove(earlier)
                break
        add_once(found.findings, finding)
    found.notes += [note for note in new.notes if note not in found.notes]
    found.inconclusive_reasons += new.inconclusive_reasons
    _explain_ending(trace, found, replayed)
    ended_there = any(finding.index == replayed.at and finding.kind in _ENDINGS for finding in found.findings)
    new.coverage.skip_many(Reason.AFTER_FAULT if ended_there else Reason.NOT_REPLAYED, total - new.coverage.total)
    in_part = sum(one.count for one in new.coverage.unchecked_ops if one.in_region)  # regions, but for a custom op
    if trace.info.shadow is not None and found.coverage.checked >= new.coverage.checked + in_part:
        found.coverage.matched, found.coverage.close = new.coverage.matched, new.coverage.close
    else:
        found.coverage = new.coverage
    for name in replayed.cpu_fallback:
        found.notes.append(
            f"the CPU stood in for {name}: its kernels were judged by their recorded digests, and not run again"
        )
    found.notes += _how_far(trace, new.coverage) if replayed.cpu_fallback else []
    found.findings = ranking.cause_first(found.findings, {int(op): cause for op, cause in replayed.causes.items()})


def _how_far(trace: Trace, coverage: Coverage) -> list[str]:
    """Where the CPU stood in for a GPU: the first op that its digest could not clear."""
    lost = (one.index for one in coverage.unchecked_ops if one.reason == Reason.OTHER_DEVICE and one.index is not None)
    if (first := min(lost, default=None)) is None:
        return []
    event, before = trace.event(first), next(matching(trace, index=first - 1), None)
    draws = before is not None and before.details.get("source") == Source.GENERATOR
    why = "draws random numbers as only that GPU does" if draws else "is the first to differ by more than rounding"
    checked = f"{coverage.checked:,} of the {coverage.total:,} replayed ops could be checked"
    return [f"the digests led as far as {event.name} (step {event.step}, {event.place}), which {why}; {checked}"]


def _explain_ending(trace: Trace, found: Conclusions, replayed: Replayed) -> None:
    for finding in found.findings:
        if finding.kind in _ENDINGS and str(finding.index) in replayed.outcomes:
            error = replayed.outcomes[str(finding.index)]
            finding.evidence["reproduced"] = bool(error) and finding.kind == FindingKind.OP_ERROR
            finding.notes.append(
                f"replayed alone on the same inputs, it {f'raises {error}' if error else 'does not fail'}"
            )
    if not replayed.finished:
        _explain_early_stop(trace, found, replayed)


def _explain_early_stop(trace: Trace, found: Conclusions, replayed: Replayed) -> None:
    if replayed.at is None or replayed.interrupted or not replayed.running:
        where = "before its first op" if replayed.at is None else f"at op {replayed.at}"
        found.inconclusive_reasons.append(
            f"the replay {'was interrupted' if replayed.interrupted else f'failed ({replayed.failure})'} {where}"
        )
        return
    event, how = trace.event(replayed.at), replayed.device_error or replayed.failure
    finding = next(
        (finding for finding in found.findings if finding.index == event.index and finding.kind in _ENDINGS), None
    )
    if finding is None and replayed.device_error and trace.info.is_dead(event.device) and event.progress != "finished":
        # The progress marks did not single out an op, so blame the one that killed the replay.
        found.findings = [
            other for other in found.findings if other.kind != FindingKind.DEVICE_FAULT or other.index is not None
        ]
        finding = faults.device_fault_at(trace, event, replayed.device_error)
        found.findings.append(finding)
    if replayed.overdue:
        late = f"replayed alone on the same inputs, {event.name} had not finished after {replayed.overdue} s"
        (finding.notes if finding else found.inconclusive_reasons).append(late)
        return
    if finding is None:
        reason = f"{event.name} ({event.place}) ran in the recording, but ended the replay: {how}"
        found.inconclusive_reasons.append(reason)
        if GRAPH in event.details and "SIGKILL" not in str(how):  # generated code may write out of bounds
            message = f"{event.name} ended the replay: {how}"
            found.findings.append(Finding.at(event, FindingKind.CRASH, message, evidence={explain.UNCONFIRMED: True}))
        return
    finding.evidence["reproduced"] = True
    finding.notes.append(f"replayed alone on the same inputs, it fails again: {how}")
    if assertion := _ASSERTION.search(replayed.output):
        finding.notes.append(f"the kernel says: {assertion[0]}")
