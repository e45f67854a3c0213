"""From conflicts to findings: both lines, both streams, and the call to add."""

from collections import Counter
from typing import NamedTuple

from dispatchdbg.analysis.races.clocks import HOST, Timeline
from dispatchdbg.analysis.races.detector import MOST_COMPARED, Conflict, Detector
from dispatchdbg.analysis.races.steps import Touch
from dispatchdbg.model.events import Event, Kind, project_frame
from dispatchdbg.model.findings import Conclusions, Finding, FindingKind, Related
from dispatchdbg.store import schema
from dispatchdbg.store.reader import Trace

_MOST_FINDINGS = 10
_MOST_NOTES = 3
_VERBS = {"repr": "print", "reduce_ex": "torch.save or pickle", "dlpack": "DLPack", "to_dlpack": "DLPack"}


class _Side(NamedTuple):
    event: Event
    touch: Touch
    names_gpu: bool

    @property
    def stream(self) -> str:
        timeline = self.touch.timeline
        if timeline == HOST:
            return "the host"
        name = f"stream {timeline.stream:#x}" if timeline.stream else "the default stream"
        return f"{name} of {timeline.device}" if self.names_gpu else name

    @property
    def current_stream(self) -> str:
        return f"torch.cuda.current_stream({self.touch.timeline.device.partition(':')[2] * self.names_gpu})"

    @property
    def name(self) -> str:
        if self.event.kind == Kind.VALUE:
            return "numpy or other outside code"
        return _VERBS.get(self.event.name, self.event.name) if self.event.kind == Kind.ACCESS else self.event.name

    @property
    def verb(self) -> str:
        return "writes" if self.touch.writes else "reads"

    @property
    def tensor(self) -> str:
        name = self.touch.view.name
        return "its result" if name[0].isdigit() else "it" if self.event.kind == Kind.ACCESS else f"`{name}`"

    @property
    def line(self) -> str:
        view = self.touch.view
        label = next((ref.label for ref in (*self.event.inputs, *self.event.outputs) if ref.name == view.name), None)
        shown = f"{view.dtype}[{', '.join(map(str, view.shape))}]{f' ({label})' if label else ''} on {view.device}"
        return f"{self.name} {self.verb} {shown}, from {self.stream}"


def conclude(trace: Trace, detector: Detector, found: Conclusions) -> None:
    table = trace.columns("index", "file", "line") if detector.conflicts else schema.EVENTS.empty_table()
    indices = table["index"].to_numpy()

    def line_of(touch: Touch) -> tuple[object, ...]:
        row = int(indices.searchsorted(touch.index))
        return table["file"][row].as_py(), table["line"][row].as_py()

    # A loop makes the same two lines race again, and often in the other order too.
    first: dict[object, Conflict] = {}
    counts: Counter[object] = Counter()
    for conflict in detector.conflicts:
        key: object = (frozenset(map(line_of, conflict[:2])), bool(conflict.unsure))
        first.setdefault(key, conflict)
        counts[key] += 1
    unseen = " or ".join(trace.info.unseen_waits)
    findings, notes = list[Finding](), list[str]()
    for key, conflict in first.items():
        unsure = conflict.unsure or (unseen and f"a wait or a poll through {unseen} may have ordered them")
        if len(notes) < _MOST_NOTES if unsure else len(findings) < _MOST_FINDINGS:
            earlier, later = (
                _Side(trace.event(touch.index), touch, len(trace.info.gpus) > 1) for touch in conflict[:2]
            )
            if unsure:
                pair = " and ".join(f"{side.name} ({side.event.place})" for side in (earlier, later))
                notes.append(f"{pair} may race, but {unsure}")
            else:
                findings.append(_finding(earlier, later, conflict.freed_on))
                findings[-1].count = counts[key]
    if len(findings) == _MOST_FINDINGS:
        notes.append(f"only the first {_MOST_FINDINGS} races are shown")
    if detector.crowded:
        notes.append(
            f"from op {detector.crowded.index} on, races may have been missed among more than {MOST_COMPARED} "
            "interleaved views of one tensor"
        )
    found.findings += findings
    found.notes += notes


def _finding(earlier: _Side, later: _Side, freed_on: Timeline | None) -> Finding:
    theirs, ours = earlier.stream, later.stream
    wait_stream = (
        f"before {later.event.location}, call {later.current_stream}.wait_stream(s), "
        f"where s is the stream of {earlier.event.location}"
    )
    synchronize = (
        f"after the copy, call done = {earlier.current_stream}.record_event(), and before {later.event.location}, "
        "done.synchronize()"
    )
    at, other = later, earlier
    if freed_on is not None and earlier.touch.timeline != freed_on:
        at, other = earlier, later
        message = f"a tensor is freed and its memory handed out again while {earlier.name} on {theirs} may still use it"
        note = f"{later.name} got the same memory, and {later.verb} it on {ours}"
        advice = f"before it is freed, call record_stream(s) on {earlier.tensor}, where s is the stream of this line"
    elif freed_on is not None:
        message = f"{later.name} on {ours} {later.verb} new memory whose last owner may still be in use on {theirs}"
        note, advice = f"{earlier.name} {earlier.verb} that memory, as another tensor", wait_stream
    elif later.touch.timeline != HOST:
        message = f"{later.name} on {ours} {later.verb} a tensor that {theirs} {earlier.verb}, with no wait between"
        note, advice = f"{earlier.name} {earlier.verb} it on {theirs}", wait_stream
    elif earlier.touch.writes:
        at, other = earlier, later
        how = "overwritten" if later.touch.writes else "read"
        message = f"a non_blocking download is {how} before it is known to have landed"
        note, advice = f"{later.name} {later.verb} it here, on the host", synchronize
    else:
        message = "pinned memory is written while its non_blocking upload may still be queued"
        note, advice = f"the upload was queued here, on {theirs}", synchronize
    finding = Finding.at(at.event, FindingKind.RACE, message, help=[advice])
    finding.details = [f"first  {earlier.line}", f"then   {later.line}"]
    finding.related.append(Related.at(other.event, "conflict", note))
    if caller := project_frame(other.event.stack):
        place = (other.event.index, other.event.op, caller.file, caller.line)
        finding.related.append(Related("conflict-caller", "that was called from your code", *place))
    if later.event.kind == Kind.VALUE:
        finding.notes.append("the write was made some time before this line, which found the bytes changed")
    finding.evidence = {
        "first": earlier.event.index,
        "then": later.event.index,
        "streams": [earlier.touch.timeline.stream, later.touch.timeline.stream],
        "reused": freed_on is not None,
    }
    return finding
