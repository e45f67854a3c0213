"""How a run ended badly: a dead device, a dead process, or an op that raised."""

import itertools
import re
from pathlib import PurePath

from dispatchdbg.analysis import errors, hangs
from dispatchdbg.analysis.progress import describe_inputs, enclosing, innermost, may_be_stuck, neighbours, stopped_apart
from dispatchdbg.analysis.selection import matching
from dispatchdbg.model.events import Event, Kind, Progress, Status
from dispatchdbg.model.findings import Conclusions, Finding, FindingKind, Related
from dispatchdbg.model.run import State
from dispatchdbg.store.reader import Trace

_DEVICE_ERROR = re.compile(
    r"CUDA|CUBLAS|CUDNN|CUSOLVER|CUSPARSE|CUFFT|NCCL|AcceleratorError|device-side", re.IGNORECASE
)
_MOST_NOTES = 3


def examine(trace: Trace, found: Conclusions) -> None:
    info = trace.info
    # Dead GPUs are one fault, and the program may hear of it on any of them.
    gpus = info.gpus
    first_gpu = next((device for device in info.device_errors if device in gpus), None)
    for device, error in info.device_errors.items():
        if device == first_gpu:
            _device_fault(trace, device, gpus, error, found)
        elif device not in gpus:
            _device_fault(trace, device, [device], error, found)
    hung = hangs.examine(trace, found)
    if info.state == State.DIED and not (info.device_errors or trace.truncated or hung):
        _crash(trace, found)
    fatal = info.failure.index if info.failure else None
    if info.failure and not info.device_errors:
        event = next(matching(trace, index=fatal), None) if fatal is not None else None
        if info.failure.error.partition(":")[0] == KeyboardInterrupt.__name__:
            found.notes.append("the program was interrupted")
        elif finding := errors.explain(trace, info.failure, event):
            found.findings.append(finding)
        else:
            where = "".join(f" at {PurePath(frame.file).name}:{frame.line}" for frame in info.failure.stack[:1])
            cause = f"an exception that no op raised{where}: {info.failure.error}"
            found.ending = f"the program, or a thread of it, ended with {cause}"
    survived = (
        event
        for event in matching(trace, status=Status.RAISED)
        if event.index != fatal and event.progress not in (Progress.STARTED, Progress.QUEUED)
        if not (info.device_errors and _is_device_error(event))
        if not any(error in event.details.get("error", "") for error in info.device_errors.values())
    )
    for event in itertools.islice(survived, _MOST_NOTES):
        found.notes.append(
            f"{event.name} ({event.place}) raised, and the program went on: {event.details.get('error')}"
        )


def _is_device_error(event: Event) -> bool:
    return bool(_DEVICE_ERROR.search(event.details.get("error", "")))


def device_fault_at(trace: Trace, event: Event, error: str) -> Finding:
    victim = "the CUDA context" if (event.device or "").startswith("cuda") else event.device
    finding = Finding.at(event, FindingKind.DEVICE_FAULT, f"{event.name} killed {victim}: {error}")
    finding.details, finding.evidence = describe_inputs(event), {"error": error, "device": event.device}
    if victim == event.device and error in event.details.get("error", ""):  # it raised on its own line
        return finding
    if event.status == Status.RAISED and not _is_device_error(event):
        finding.notes.append(f"it also raised {event.details.get('error')}")
    finding.related += enclosing(trace, event)
    _add_surfacing(trace, finding, event.index)
    return finding


def _add_surfacing(trace: Trace, finding: Finding, index: int) -> None:
    """Where the program heard of it, which is the line that the traceback shows."""
    raised = next(filter(_is_device_error, matching(trace, status=Status.RAISED, after=index - 1)), None)
    failure = trace.info.failure
    if raised and raised.index > index:
        later = sum(1 for _ in matching(trace, kind=Kind.OP, after=index, before=raised.index + 1))
        message = f"PyTorch raised the error {later:,} op{'s' * (later != 1)} later, in {raised.name}"
        finding.related.append(Related.at(raised, "surfaced", message))
    elif not raised and failure and failure.stack and _DEVICE_ERROR.search(failure.error):
        file, line, *_ = failure.stack[0]
        finding.related.append(
            Related("surfaced", "PyTorch raised the error later, on this line", file=file, line=line)
        )
    elif not raised and not failure:
        finding.notes.append("the program had not met the error yet when the recording ended; its next CUDA call will")


def _device_fault(trace: Trace, device: str, suspects: list[str], error: str, found: Conclusions) -> None:
    if not all(trace.info.devices.get(name, {}).get("marks") for name in suspects):
        failed = (event for event in matching(trace, status=Status.RAISED) if event.device in suspects)
        raised = next((one for one in failed if _is_device_error(one) or error in one.details.get("error", "")), None)
        if raised and (trace.info.options.get("sync") or trace.info.options.get("shadow")):
            found.findings.append(device_fault_at(trace, raised, error))
        else:
            found.inconclusive_reasons.append(
                f"{device} died ({error}), and it took no marks that would say in which op: use --sync"
            )
        return
    started = innermost(event for event in matching(trace, progress=Progress.STARTED) if event.device in suspects)
    gaps = stopped_apart(trace, suspects, started) if started else []
    if len(started) == 1 and not gaps:
        found.findings.append(device_fault_at(trace, started[0], error))
    elif started:
        found.findings.append(_one_of_several(trace, started, gaps, error))
    elif trace.info.paused:
        found.inconclusive_reasons.append(f"{device} died ({error}), in a step that was not recorded")
    elif trace.truncated or trace.info.state == State.ABANDONED:
        found.inconclusive_reasons.append(f"{device} died ({error}), in no op that this incomplete trace holds")
    else:
        stopped = [name for name in suspects if may_be_stuck(trace, name)]
        found.findings.append(_outside_the_dispatcher(trace, stopped or suspects, error))


def _one_of_several(trace: Trace, started: list[Event], gaps: list[str], error: str) -> Finding:
    who = started[0].name if len(started) == 1 else f"one of {len(started)} ops that were running on different streams"
    where, places = neighbours(trace, gaps)
    unseen = f", or a launch outside the dispatcher{where}," if gaps else ""
    message = f"{who}{unseen} killed the CUDA context: {error}"
    finding = Finding(FindingKind.DEVICE_FAULT.value, message, evidence={"error": error, "device": started[0].device})
    for event in started:
        of = f" of {event.device}" if len(trace.info.gpus) > 1 else ""
        finding.related.append(
            Related.at(event, "candidate", f"{event.name} was running on stream {event.stream:#x}{of}")
        )
    finding.related += places
    _add_surfacing(trace, finding, started[-1].index)
    return finding


def _outside_the_dispatcher(trace: Trace, devices: list[str], error: str) -> Finding:
    where, places = neighbours(trace, devices)
    message = f"a launch outside the dispatcher killed the CUDA context{where}: {error}"
    finding = Finding(FindingKind.DEVICE_FAULT.value, message, evidence={"error": error, "device": devices[0]})
    finding.related += places
    finding.help.append("look for a kernel launched directly (CuPy, a C++ extension), or by another thread")
    _add_surfacing(trace, finding, next((place.index or 0 for place in places if place.role == "after"), 0))
    return finding


def _went_on(trace: Trace, event: Event) -> bool:
    later = (other for other in matching(trace, thread=event.thread, after=event.index) if other.kind != Kind.WAIT)
    return any(other.details.get("within") != event.index for other in later)


def _crash(trace: Trace, found: Conclusions) -> None:
    running = [event for event in matching(trace, status=Status.RUNNING) if event.kind in (Kind.OP, Kind.LAUNCH)]
    # An op that a KeyboardInterrupt cut short looks the same, but its thread went on.
    running = [event for event in running if not _went_on(trace, event)]
    on_device = [
        Related.at(event, "running", f"{event.device} was running {event.name}")
        for event in matching(trace, progress=Progress.STARTED)
    ]
    if not running:
        last = next(matching(trace, kind=Kind.OP, backward=True), None)
        where = f"after {last.name} ({last.place})" if last else "before its first op"
        outside = "in a step that was not recorded" if trace.info.paused else "outside any op"
        found.ending = f"the process died {outside}, {where}"
        found.notes += [f"{place.message} (op {place.index})" for place in on_device]
        return
    event, *others = reversed(running)
    finding = Finding.at(event, FindingKind.CRASH, f"the process died in {event.name}", details=describe_inputs(event))
    finding.related += [
        Related.at(other, "candidate", f"thread {other.thread} was in {other.name}") for other in others
    ]
    finding.related += [place for place in on_device if place.index != event.index]
    found.findings.append(finding)
