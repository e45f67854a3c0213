"""Everything that a trace shows with no replay."""

import copy

from dispatchdbg.analysis import autotuning, corruption, cuda_graphs, faults, gaps, inputs, nonfinite, races, ranking
from dispatchdbg.analysis.backward import derivatives
from dispatchdbg.analysis.passes import Summary
from dispatchdbg.analysis.selection import is_computing
from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.findings import Conclusions
from dispatchdbg.model.run import State
from dispatchdbg.store.paths import shown
from dispatchdbg.store.reader import Trace

COMPUTING = Summary(["role"], lambda batch: int(is_computing(batch).true_count))


def examine_until_interrupted(trace: Trace) -> tuple[Conclusions, bool]:
    """What was found, and whether Ctrl-C cut the search short."""
    found = copy.deepcopy(trace.info.shadow) or Conclusions()
    try:
        return examine(trace, found), False
    except KeyboardInterrupt:
        found.inconclusive_reasons.append(
            "the search was interrupted before the replay, so an earlier cause may have been missed"
        )
        found.findings = ranking.cause_first(found.findings, {})
        return found, True


def examine(trace: Trace, found: Conclusions | None = None) -> Conclusions:
    info = trace.info
    found = found or copy.deepcopy(info.shadow) or Conclusions()
    found.notes += info.notes
    if trace.truncated:
        found.inconclusive_reasons.append(
            f"{shown(trace.path)} is truncated: it holds {len(trace):,} of {info.rows:,} events"
        )
    if info.state == State.ABANDONED:
        found.inconclusive_reasons.append(
            "the recording stopped before the program did, so later ops are not in the trace"
        )
    if info.state == State.LIVE:
        found.inconclusive_reasons.append("the program is still running, so this covers the ops up to now")
    found.findings = inputs.from_shadow(trace, found.findings)
    races.examine(trace, found)
    corruption.examine(trace, found)
    cuda_graphs.examine(trace, found)
    autotuning.examine(trace, found)
    derivatives.examine(trace, found)
    faults.examine(trace, found)
    shadowed = {(finding.kind, finding.index) for finding in found.findings}
    found.findings += [finding for finding in inputs.examine(trace) if (finding.kind, finding.index) not in shadowed]
    nonfinite.examine(trace, found)
    gaps.examine(trace, found)
    total = sum(COMPUTING.all(trace))
    by_the_shadow = Reason.UNFINISHED if info.options.get("shadow") else Reason.NOT_SAMPLED
    found.coverage.skip_many(by_the_shadow if info.shadow else Reason.NOT_REPLAYED, total - found.coverage.total)
    if not total and (steps := info.options.get("steps")):
        found.inconclusive_reasons.append(f"no op that computes was recorded in steps {steps}")
    elif not total and not trace.truncated:
        found.inconclusive_reasons.append(
            "no op that computes was recorded; if they run in other processes, use: dispatchdbg run -- COMMAND"
        )
    found.findings = ranking.cause_first(found.findings, {})
    return found
