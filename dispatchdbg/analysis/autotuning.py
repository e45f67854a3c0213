"""A Triton autotuner whose trial runs change the kernel's result, seen from the digests of its first two trials."""

from dispatchdbg.analysis.selection import matching, with_detail
from dispatchdbg.model.digest import Digest
from dispatchdbg.model.events import TRIAL, Event, TensorRef
from dispatchdbg.model.findings import Conclusions, Finding, FindingKind, add_once
from dispatchdbg.store.reader import Trace

# How far two runs of a kernel may differ through the order of its atomic additions.
_NOISE = {"float64": 2.0**-40, "float32": 2.0**-16, "float16": 2.0**-7, "bfloat16": 2.0**-4}
_NOISE_UNDER_A_HOOK = 0.25  # the program resets something itself, and a sum from zero may cancel


def examine(trace: Trace, found: Conclusions) -> None:
    first: dict[str | None, Event] = {}  # by thread
    for trial in with_detail(trace, TRIAL):
        if trial.details[TRIAL]["run"] == 1:
            first[trial.thread] = trial
        elif before := first.pop(trial.thread, None):
            changed = (pair for pair in zip(before.outputs, trial.outputs, strict=False) if _builds_up(trial, *pair))
            if (pair := next(changed, None)) and (finding := _finding(trace, trial, *pair)):
                add_once(found.findings, finding)


def _builds_up(trial: Event, once: TensorRef, twice: TensorRef) -> bool:
    tuner = trial.details[TRIAL]
    if once.name in tuner["reset"] or not (once.digest and twice.digest and once.digest.finite):
        return False
    noise = _NOISE_UNDER_A_HOOK if tuner["has_hook"] else _NOISE.get(once.dtype, 0.0)
    # Integers may be places that atomic additions handed out in another order.
    sums = ("sum", "abs_sum", *(("probe_a", "probe_b") if once.dtype in _NOISE else ()))
    return any(_moved(once.digest, twice.digest, name) > noise * once.digest.abs_sum for name in sums)


def _moved(once: Digest, twice: Digest, name: str) -> float:
    return float(abs(getattr(twice, name) - getattr(once, name)))


def _finding(trace: Trace, trial: Event, once: TensorRef, twice: TensorRef) -> Finding | None:
    launches = matching(trace, op=trial.op, thread=trial.thread, after=trial.index)
    launch = next((event for event in launches if TRIAL not in event.details), None)
    final = next((ref for ref in launch.outputs if ref.storage == once.storage), None) if launch else None
    if not (launch and final and final.digest and once.digest and twice.digest):
        return None
    message = f"{launch.name} builds on what `{once.name}` holds, and its autotuner's trial runs are left in it"
    finding = Finding.at(launch, FindingKind.WRONG_RESULT, message)
    finding.details = [
        f"{once.name}  {once}",
        f"one run       {once.digest.summary()}",
        f"two runs      {twice.digest.summary()}",
        f"after tuning  {final.digest.summary()}",
    ]
    finding.evidence = {"output": once.name, "recorded": final.digest.summary()}
    finding.notes.append("only the launch that tunes is wrong: the first for each new key")
    finding.help.append(f"give triton.autotune restore_value=[{once.name!r}], or reset_to_zero if it starts from zeros")
    return finding
