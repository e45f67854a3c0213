"""The parent's side of memcheck: which op faults against guard pages, and at which tensor."""

import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dispatchdbg.analysis import ranking
from dispatchdbg.analysis.progress import describe_inputs
from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.errors import DispatchdbgError
from dispatchdbg.model.events import Event
from dispatchdbg.model.findings import Conclusions, Finding, FindingKind
from dispatchdbg.replay.ipc.client import Worker, WorkerDied
from dispatchdbg.replay.ipc.messages import Message
from dispatchdbg.replay.memcheck import sanitizer
from dispatchdbg.report.progress import progress_bar
from dispatchdbg.store.reader import Trace

NOT_SEARCHED = "stray reads and writes were not looked for; bisect --memory does that"
SECONDS = 60  # for finding the tensor
_MOST_EXEMPT = 3
_EVERY_BLOCK = -1
_GUARDED = ("all", "arguments")
# Ops left unguarded for these reasons get a note, and do not make the verdict inconclusive.
_HARMLESS = (Reason.OPAQUE.summary, Reason.RAISED.summary, Reason.NEVER_RAN.summary, "that copy between GPUs")
_LONGEST_KERNEL = 200


@dataclass
class _Sweep:
    """The fields of the worker's messages, each as it was last sent."""

    at: int | None = None  # the current op
    at_end: bool | None = None  # which end is guarded; None while no guarded op runs
    counts: dict[str, int] = field(default_factory=dict)
    death: str | None = None


class _ProbeFailed(Exception):
    """The worker died outside the op, so the probe shows nothing."""


def add_to(trace: Trace, found: Conclusions, worker: Worker) -> None:
    """`worker` must be a guarded one."""
    try:
        _search(trace, found, worker)
    except DispatchdbgError as error:
        found.inconclusive_reasons.append(f"the search for stray reads and writes failed: {error}")
    except KeyboardInterrupt:
        found.inconclusive_reasons.append("the search for stray reads and writes was interrupted")


def _search(trace: Trace, found: Conclusions, worker: Worker) -> None:
    exempt: list[str] = []
    while True:
        with progress_bar("guarding", found.coverage.total) as progress:
            sweep = _sweep(worker, exempt, progress)
        if sweep.death is None:
            _report_coverage(found, sweep.counts, "")
            return
        if sweep.at is None:
            raise DispatchdbgError(sweep.death)
        event = trace.event(sweep.at)
        if sweep.at_end is None:
            found.inconclusive_reasons.append(
                f"the search for stray reads and writes ended near {event.place}: {sweep.death}"
            )
            break
        with tempfile.TemporaryDirectory(prefix="dispatchdbg-") as folder:
            outcome = _FaultLocator(worker, event, Path(folder)).locate(sweep.at_end, sweep.death)
        worker.stop()
        if isinstance(outcome, Finding):
            found.findings = ranking.cause_first([*found.findings, outcome], {})
            break
        if known := next((finding for finding in found.findings if finding.index == event.index), None):
            known.notes.append(f"no out-of-bounds access was confirmed: {outcome}")
            break
        found.inconclusive_reasons.append(
            f"{event.name} ({event.place}) could not be checked with guard pages: {outcome}"
        )
        if len(exempt) == _MOST_EXEMPT:
            break
        exempt.append(event.op or "")
    _report_coverage(found, sweep.counts, f" before op {event.index}, where the search stopped")


def _sweep(worker: Worker, exempt: list[str], progress: Callable[[int], None]) -> _Sweep:
    sweep = _Sweep()

    def update(message: Message) -> None:
        vars(sweep).update(message)
        progress(sum(sweep.counts.values()))

    try:
        sweep.death = worker.ask("sweep", {"exempt": exempt}, update)
    except WorkerDied as death:
        sweep.death = str(death)
    worker.stop()
    return sweep


def _report_coverage(found: Conclusions, counts: dict[str, int], where: str) -> None:
    text = f"{sum(counts.get(key, 0) for key in _GUARDED):,} of {sum(counts.values()):,} ops ran against guard pages"
    text += where + (f" ({counts['arguments']:,} with only their arguments guarded)" if "arguments" in counts else "")
    missed = {reason: count for reason, count in counts.items() if reason not in _GUARDED}
    if missed:
        text += f"; not guarded: {', '.join(f'{count:,} {reason}' for reason, count in missed.items())}"
    (found.inconclusive_reasons if missed.keys() - set(_HARMLESS) else found.notes).append(text)


class _FaultLocator:
    """Finds the tensor at which an op faulted. The op is blamed only if it runs when padding replaces the guards."""

    def __init__(self, worker: Worker, event: Event, folder: Path) -> None:
        self._worker, self._event, self._folder = worker, event, folder
        self._sanitizer = sanitizer.find() if (event.device or "").startswith("cuda") else None
        # The sanitizer's worker finds the op's inputs in the folder, and so runs nothing else.
        self._load: Message = {"index": event.index, "folder": str(folder) if self._sanitizer else None}

    def _probe(self, at_end: bool, block: int | None) -> dict[str, Any]:
        request = {"index": self._event.index, "at_end": at_end, "block": block}
        messages: list[Message] = []
        try:
            if not self._worker.alive:
                self._worker.ask("load", self._load, lambda _: None)
            return dict(self._worker.ask("probe", request, messages.append))
        except WorkerDied as death:
            if not messages:
                raise _ProbeFailed(death) from None
            return {"error": None, "fault": str(death)}

    def locate(self, at_end: bool, death: str) -> Finding | str:
        """A finding, or why there is none."""
        try:
            control = self._probe(at_end, None)
            if failure := control["fault"] or control["error"]:
                return f"it also fails with padding in place of the guard pages ({failure})"
            # A library's first call also allocates its caches, so number the blocks by a second call.
            blocks = self._probe(at_end, None).get("blocks", [])
            block, fault = self._find_block(at_end, len(blocks))
            fault = fault or self._probe(at_end, _EVERY_BLOCK)["fault"]
        except _ProbeFailed as reason:
            return f"it faulted against guard pages ({death}), and could not be run again ({reason})"
        if not fault:
            return f"it faulted against guard pages once ({death}), and not again"
        return self._finding(at_end, fault, None if block is None else blocks[block], block)

    def _find_block(self, at_end: bool, count: int) -> tuple[int | None, str]:
        deadline = time.monotonic() + SECONDS
        for block in range(count):
            if time.monotonic() > deadline:
                break
            if fault := self._probe(at_end, block)["fault"]:
                return block, fault
        return None, ""

    def _finding(self, at_end: bool, fault: str, block: dict[str, Any] | None, number: int | None) -> Finding:
        event, side = self._event, "past the end" if at_end else "before the start"
        name = (block["name"] or "a temporary of its own") if block else "one of its tensors"
        evidence = {"tensor": block and block["name"], "side": "end" if at_end else "start", "error": fault}
        message = f"{event.name} reads or writes {side} of {name}"
        finding = Finding.at(event, FindingKind.OUT_OF_BOUNDS, message, evidence=evidence)
        finding.details = [f"{block['name'] or 'temporary'}  {block['tensor']}"] if block else describe_inputs(event)
        finding.notes.append(f"with a guard page there it faults ({fault}); with padding there it runs")
        if block and block["is_view"]:
            finding.notes.append(f"{name} is a view, so in the run the access may have landed in the rest of its base")
        finding.help.append("the fault is in this op's kernel: in a run it touches whatever lies next to the tensor")
        if self._sanitizer and number is not None:
            self._worker.stop()
            self._sanitize(self._sanitizer, finding, at_end, number, f"{side} of {name}")
        return finding

    def _sanitize(self, program: str, finding: Finding, at_end: bool, number: int, where: str) -> None:
        probe: Message = {"request": "probe", "index": self._event.index, "at_end": at_end}
        requests = [{"request": "load", **self._load}, probe | {"block": None}, probe | {"block": number}]
        try:
            log, answer = sanitizer.run(program, self._worker.command, requests, self._folder)
        except (OSError, subprocess.TimeoutExpired) as error:
            reason = error.strerror if isinstance(error, OSError) else f"it took over {sanitizer.SECONDS} s"
            finding.notes.append(f"compute-sanitizer gave no answer: {reason}")
            return
        invalid = sanitizer.parse(log)
        if invalid is None:
            messages = [text for line in log.splitlines()[1:] if (text := line.lstrip("= "))]
            finding.notes.append(f"compute-sanitizer named no kernel: {'; '.join(messages[:4]) or 'its log is empty'}")
            return
        finding.evidence |= {"kernel": invalid.kernel, "address": invalid.address, "access": invalid.access}
        text = f"compute-sanitizer saw a {invalid.size}-byte {invalid.access} at {invalid.address:#x}"
        if answer and number < len(answer["blocks"]):
            block = answer["blocks"][number]
            offset = finding.evidence["offset"] = invalid.address - block["address"]
            text += f", {offset - block['nbytes'] if at_end else -offset:,} bytes {where}"
        kernel = invalid.kernel[:_LONGEST_KERNEL] + "..." * (len(invalid.kernel) > _LONGEST_KERNEL)
        finding.notes.append(f"{text}, in the kernel {kernel}")
