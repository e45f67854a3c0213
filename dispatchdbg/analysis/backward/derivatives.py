"""Which calls of custom functions to differentiate, and the findings and notes that come of it."""

from collections import Counter
from collections.abc import Iterable, Iterator

from dispatchdbg.analysis import flow, muting
from dispatchdbg.analysis.backward import saved
from dispatchdbg.analysis.backward.accesses import Accesses
from dispatchdbg.analysis.backward.spans import FunctionCall, Spans
from dispatchdbg.analysis.selection import with_detail
from dispatchdbg.model.conformance import conforms
from dispatchdbg.model.derivatives import APPROXIMATION, DERIVATIVES, Agreement, Outcome
from dispatchdbg.model.errors import TraceError
from dispatchdbg.model.events import Event, Kind, Role, Source, TensorRef, is_dense
from dispatchdbg.model.findings import Conclusions, Finding, FindingKind, Related
from dispatchdbg.store.reader import Trace

Results = Iterable[tuple[FunctionCall, Outcome]]
_MOST_LINES = 6
_EARLY, _MOST_EARLY = 1000, 4  # within this many events, so many calls that are alike are checked


def choose(calls: list[FunctionCall], accesses: Accesses) -> list[FunctionCall]:
    """The replay must run what leads to a call, so later calls are left out unless they differ from earlier ones."""
    chosen, runs, seen = list[FunctionCall](), Counter[int](), Counter[object]()
    for call in calls:
        begin = call.forward.begin
        runs[begin.index] += 1
        seen[key := (call.name, begin.location, runs[begin.index] > 1, *_traits(call, accesses))] += 1
        # A second call in one step costs little, and shows what the calls share by mistake.
        is_second = seen[key] == 2 and chosen[-1].backward.end.step == call.backward.end.step
        if (
            seen[key] == 1
            or is_second
            or (seen[key] <= _MOST_EARLY and accesses.row_of(call.backward.end.index) < _EARLY)
        ):
            chosen.append(call)
    return chosen


def choose_again(calls: list[FunctionCall], results: list[tuple[FunctionCall, Outcome]]) -> list[FunctionCall]:
    """The last call of each function that is a little off. A fault that new weights hide grows as they train."""
    off = {call.name for call, outcome in results if APPROXIMATION in outcome.evidence}
    off -= {call.name for call, outcome in results if outcome.agreement == Agreement.WRONG}
    checked = {call.backward.begin.index for call, _ in results}
    last = {call.name: call for call in calls if call.name in off}
    return [call for call in last.values() if call.backward.begin.index not in checked]


def _traits(call: FunctionCall, accesses: Accesses) -> Iterator[object]:
    """Zeros and ones hide faults, as gradients or new weights. A strided gradient or another branch shows new ones."""
    for begin, end in call:
        yield len(set(accesses.rows["line"][accesses.row_of(begin.index) : accesses.row_of(end.index)].tolist()))
    for boundary in (call.forward.begin, *call.backward):
        for ref in boundary.inputs:
            constant = accesses.constant_of(ref, boundary.index)
            is_contiguous = is_dense(ref.shape, ref.stride) and sorted(ref.stride, reverse=True) == list(ref.stride)
            yield ref.name, ref.dtype, is_contiguous, constant if constant in (0, 1) else None


def examine(trace: Trace, found: Conclusions) -> None:
    """What the shadow found."""
    ends = with_detail(trace, DERIVATIVES) if trace.info.options.get("shadow") else ()
    if any(outcome.agreement != Agreement.RIGHT for end in ends for outcome in _from_shadow(end)):
        spans = Spans(trace)
        report(trace, spans, ((call, one) for call in spans.calls for one in _from_shadow(call.backward.end)), found)


def beyond_the_shadow(spans: Spans, results: Results) -> Results:
    """Of the replay's results, those that add to what the shadow said of the same function."""
    said = {(call.name, one.agreement) for call in spans.calls for one in _from_shadow(call.backward.end)}
    names = {name for name, _ in said}
    return [
        (call, one)
        for call, one in results
        if call.name not in names or (one.agreement == Agreement.WRONG and (call.name, one.agreement) not in said)
    ]


def _from_shadow(end: Event) -> list[Outcome]:
    stored = end.details.get(DERIVATIVES, [])
    try:
        outcomes = [Outcome(**one) for one in stored]
    except TypeError:
        outcomes = None
    if outcomes is None or not conforms(outcomes, list[Outcome]):
        raise TraceError(f"event {end.index} has a malformed result of the shadow")
    return outcomes


def report(trace: Trace, spans: Spans, results: Results, found: Conclusions) -> None:
    """One finding or note for each function. One that was compared once is not listed as unchecked."""
    findings: dict[str, Finding] = {}
    notes: dict[str, str] = {}
    compared, unchecked = set[str](), dict[str, tuple[FunctionCall, str]]()
    for call, outcome in results:
        subject = f"the backward of {call.name} ({call.forward.begin.location})"
        if outcome.agreement == Agreement.UNCHECKED:
            unchecked.setdefault(call.name, (call, f"{subject} was not compared with its forward: {outcome.text}"))
            continue
        compared.add(call.name)
        if outcome.agreement == Agreement.DELIBERATE:
            text = (
                f"{subject} does not give the derivative by `{outcome.input}`, which may be on purpose: {outcome.text}"
            )
            notes.setdefault(call.name, text)
        elif outcome.agreement == Agreement.WRONG:
            if call.name not in findings:
                findings[call.name] = _finding(trace, spans, call, outcome)
            elif outcome.input == (first := findings[call.name]).evidence["input"]:
                first.count += 1
            elif (note := f"the gradient of `{outcome.input}` is wrong too") not in first.notes:
                first.notes.append(note)
    found.findings += findings.values()
    found.notes += [text for name, text in notes.items() if name not in findings]
    for call, text in (one for name, one in unchecked.items() if name not in compared):
        # A kernel has its own entry in the coverage, which `--ignore` can accept.
        if any(event.role == Role.OPAQUE for event in spans.ops(call.forward)):
            found.notes.append(text)
        elif muting.has_line_of(call.forward.begin, trace.info):
            found.left_out.append(f"the backward of {call.name}")
        else:
            found.inconclusive_reasons.append(f"{text}. `--ignore {call.forward.begin.location}` accepts that")


def ancestors(ops: list[Event], refs: Iterable[TensorRef]) -> list[Event]:
    """The ops that some tensors depend on, in their order."""
    wanted, found = {ref.storage for ref in refs}, []
    for event in reversed(ops):
        if any(ref.storage in wanted for ref in event.outputs):
            found.append(event)
            wanted |= {ref.storage for ref in event.inputs if ref.is_read}
    return found[::-1]


def _finding(trace: Trace, spans: Spans, call: FunctionCall, outcome: Outcome) -> Finding:
    returned = [ref for ref in call.backward.end.inputs if ref.name == outcome.input]
    ops, forward = ancestors(spans.ops(call.backward), returned), call.forward.begin
    fault = f"the gradient of `{outcome.input}` {outcome.text}"
    if changed := _changed_since_forward(trace, spans, call, ops):
        finding = saved.finding(changed[0], forward, changed[1], owner=call.name)
        finding.notes.append(fault)
        finding.evidence["input"] = outcome.input
        return finding
    message = f"the backward of {call.name} is not the derivative of its forward: {fault}"
    finding = Finding.at(ops[-1] if ops else call.backward.begin, FindingKind.WRONG_RESULT, message)
    finding.details, finding.help = outcome.details, outcome.help
    finding.evidence = outcome.evidence | {"stage": "backward", "function": call.name, "input": outcome.input}
    lines = {
        (event.file, event.line): event for event in ops if (event.file, event.line) != (finding.file, finding.line)
    }
    finding.related += [
        Related.at(one, "backward", "the gradient depends on this line") for one in list(lines.values())[-_MOST_LINES:]
    ]
    finding.related.append(Related.at(forward, "forward", f"{call.name} is applied here"))
    return finding


def _changed_since_forward(
    trace: Trace, spans: Spans, call: FunctionCall, ops: list[Event]
) -> tuple[Event, Event] | None:
    """A write to one of the forward's tensors from outside the function, and the backward's op that reads it."""
    own = {ref.storage for one in (*call.forward, *spans.ops(call.forward)) for ref in (*one.inputs, *one.outputs)}
    for reader in ops:
        for ref in (ref for ref in reader.inputs if ref.is_read and ref.storage in own):
            for write, _ in flow.changes(trace, ref, call.backward.begin.index):
                if write.index < call.forward.end.index:
                    break
                if write.kind != Kind.VALUE or (
                    write.details["source"] == Source.SHARED and write.details.get("changed")
                ):
                    return write, reader
    return None
