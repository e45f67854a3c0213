"""From origins and their arrivals to findings and notes."""

from dispatchdbg.analysis.nonfinite import reasons
from dispatchdbg.analysis.nonfinite.operands import operands_of, summary
from dispatchdbg.analysis.nonfinite.reasons import Case, Reason, Why
from dispatchdbg.analysis.nonfinite.rows import Place
from dispatchdbg.analysis.nonfinite.scaling import Scaling
from dispatchdbg.analysis.nonfinite.stored import Contents
from dispatchdbg.analysis.nonfinite.sweep import Sweep
from dispatchdbg.analysis.nonfinite.trail import Cause, Origin, Sink
from dispatchdbg.model.events import COMPILED_REGION, GRAPH_REPLAY, Event, Phase, short_name
from dispatchdbg.model.findings import Conclusions, Finding, FindingKind, Related
from dispatchdbg.store.reader import Trace

_MOST_SITES = 12  # each costs a few searches of the trace
_MOST_NOTES = 3
_ARRIVALS = {
    Sink.LOSS: ("loss", "the loss that backward starts from is {value}"),
    Sink.GRADIENT: ("gradient", "the {value} reached a gradient"),
    Sink.PARAMETER: ("parameter", "{op} wrote the {value} into a parameter"),
    Sink.STATE: ("state", "{op} left the {value} in the optimizer's state, which later steps start from"),
    Sink.HOST: ("host", "the {value} reached the host"),
    Sink.CHOICE: ("decision", "the {value} decided the indices that {op} returned"),
    Sink.THRESHOLD: ("decision", "{op} compared the {value}, which gives False whatever the threshold"),
    Sink.CAST: ("decision", "{op} turned the {value} into an arbitrary integer"),
    Sink.USE: ("use", "the program used what the {value} had decided"),
    Sink.FAILURE: ("symptom", "the {value} reached {op}, which failed"),
    Sink.EXCEPTION: ("check", "the program tested the {value} here, and then raised"),
}
_ELSEWHERE = {
    Cause.OUTSIDE: Reason(
        Why.OPEN,
        "it comes from outside the trace",
        "check the data, the checkpoint or the numpy code behind this tensor, or start the trace earlier",
    ),
    Cause.OPAQUE: Reason(
        Why.OPEN,
        "work that the trace cannot see into wrote it",
        "look at the compiled region, kernel or collective that wrote this tensor; run it eagerly to see its ops",
    ),
    Cause.WRITTEN: Reason(
        Why.OPEN,
        "the program passed it as a scalar",
        "if it marks missing values, leave those out before any arithmetic",
    ),
    Cause.UNKNOWN: Reason(Why.OPEN, "the trace lacks the values of an input, which may have held it already"),
}

_Site = tuple[str, str | None, int | None, Cause]


def conclude(trace: Trace, sweep: Sweep, found: Conclusions) -> None:
    scaling, writer = Scaling(trace, sweep), _Writer(trace, sweep)
    sites: dict[tuple[_Site, bool], list[Origin]] = {}
    for origin in sorted(sweep.origins, key=lambda one: one.place.at):
        place = origin.place
        sites.setdefault(((place.op, place.file, place.line, origin.cause), scaling.covers(origin)), []).append(origin)
    findings: list[Finding] = []
    skipped: list[Origin] = []
    unwritten: list[Origin] = []
    described = 0
    for (_, scaled), origins in sites.items():
        first = origins[0]
        if first.cause is Cause.UNWRITTEN:
            unwritten += [origin for origin in origins if origin.arrivals.keys() - {Sink.HOST}]
        elif scaled and not writer.is_singular(first):
            skipped.append(first)
        elif described < _MOST_SITES or any(Sink.FAILURE in origin.arrivals for origin in origins):
            described += 1
            _add(findings, writer.finding(origins, scaled))
    if findings:
        from dispatchdbg.analysis.nonfinite import start  # few runs need its imports

        start.add_to(trace, findings[0])
    found.findings += findings
    if described >= _MOST_SITES:
        found.notes.append(f"only the first {_MOST_SITES} places that made a NaN or Inf were examined")
    if skipped:
        found.notes.append(
            f"scaled gradients overflowed, first in {_named(skipped[0].place)}; loss scaling skips such steps"
        )
    if unwritten:
        found.notes.append(f"{_named(unwritten[0].place)} read a NaN or Inf from memory that no op had written")
    if sweep.stopped:
        found.notes.append(f"by op {sweep.stopped.at} the NaN was everywhere, so it was followed no further")
    elif not findings:
        _note_decisions(sweep, found)
        _note_leftovers(sweep, scaling, found)
        if sweep.may_have_left:
            place, region = sweep.may_have_left
            found.inconclusive_reasons.append(
                f"{_named(place)} read a tensor that held {'a NaN' if region.nan else 'an Inf'} from "
                f"{_named(region.trail.origin.place)}; indexed writes may have replaced it since, "
                "which --check-inputs would show"
            )


def _named(place: Place) -> str:
    return f"{short_name(place.op)} ({Event(place.at, '', file=place.file, line=place.line).place})"


def _related(place: Place, role: str, message: str) -> Related:
    return Related(role, message, place.at, place.op, place.file, place.line)


def _add(findings: list[Finding], new: Finding) -> None:
    """A line that fails in forward often fails again in backward, and a run that diverges overflows all over."""
    for earlier in findings:
        same_line = (earlier.file, earlier.line) == (new.file, new.line)
        diverged = bool(new.step) and earlier.evidence["reason"] == new.evidence["reason"] == Why.OVERFLOW
        if same_line and earlier.op == new.op:
            earlier.count += new.count
        elif diverged or (same_line and new.phase == Phase.BACKWARD):
            if not any(place.role == "later" for place in earlier.related):
                earlier.related.append(Related("later", f"later, {new.message}", new.index, new.op, new.file, new.line))
        else:
            continue
        roles = {place.role for place in earlier.related} | {"caller", "mask", "nan"}
        earlier.related += [place for place in new.related if place.role not in roles]
        return
    findings.append(new)


def _note_decisions(sweep: Sweep, found: Conclusions) -> None:
    """Those that were not seen to matter. They may be of padding, which the program throws away."""
    for decision in sorted(sweep.decisions.made.values(), key=lambda one: not one.left_as_padding):
        if (decision.was_read or decision.left_as_padding) and decision.sink is not Sink.THRESHOLD:
            (found.inconclusive_reasons if decision.left_as_padding else found.notes).append(
                f"{_named(decision.place)} made integers from values with {'a NaN' if decision.is_nan else 'an Inf'} "
                f"that goes back to {_named(decision.trail.origin.place)}; whether the program used those is not known"
            )
            return


def _note_leftovers(sweep: Sweep, scaling: Scaling, found: Conclusions) -> None:
    """Values that no op went on to use. On the CPU they can be saved, or used through numpy, unseen."""
    told: set[tuple[str, str | None, int | None]] = set()
    left = [region for regions in sweep.memory.regions.values() for region in regions if not region.used]
    for region in sorted(left, key=lambda one: -one.writer.at):
        trail, origin, writer = region.trail, region.trail.origin, region.writer
        if not trail.is_unintended or region.overwritten or region.merged or origin.arrivals or origin.unscaled:
            continue
        if writer.phase == Phase.BACKWARD or origin.place[1:4] in told or scaling.covers(origin):
            continue
        if (decision := sweep.decisions.made.get(writer.at)) and decision.was_read:  # only the indices were wanted
            continue
        told.add(origin.place[1:4])
        value = "NaN" if region.nan else "Inf"
        text = f"the result of {_named(writer)} {'may still hold' if region.may_be_gone else 'holds'} {value}"
        if origin.place != writer:
            text += f", which goes back to {_named(origin.place)}"
        if threshold := sweep.decisions.thresholded.get(region.ref.storage):
            found.inconclusive_reasons.append(f"{text}; {_named(threshold)} compared it, and nothing else read it")
        elif region.ref.storage not in sweep.on_cpu:
            found.notes.append(f"{text}; nothing computed with it")
        else:
            text += "; whether the program used it outside torch, as through numpy, is not known"
            is_final = region.nan and sweep.scanner.last_computing in (writer.at, region.indexed_at)
            (found.inconclusive_reasons if is_final else found.notes).append(text)
        if len(told) == _MOST_NOTES:
            return


class _Writer:
    def __init__(self, trace: Trace, sweep: Sweep) -> None:
        self._trace, self._stored = trace, sweep.stored

    def _explain(self, origin: Origin) -> tuple[Case, Reason]:
        event = self._trace.event(origin.place.at)
        refs = event.inputs if origin.cause in (Cause.OUTSIDE, Cause.OPAQUE) else event.outputs
        tensor = next((ref for ref in refs if ref.name == origin.tensor), (refs or event.inputs)[0])
        case = Case(event, tensor, operands_of(self._trace, self._stored, event, origin.tensor), origin.is_nan)
        if event.op in (COMPILED_REGION, GRAPH_REPLAY) and origin.cause is Cause.COMPUTED:
            return case, Reason(Why.OPEN, "it began in one of its ops")
        return case, _ELSEWHERE.get(origin.cause) or (reasons.explain_mask if origin.mask else reasons.explain)(case)

    def is_singular(self, origin: Origin) -> bool:
        """Whether it would happen at any loss scale."""
        if origin.cause is not Cause.COMPUTED:
            return False
        suspect = origin.is_nan if origin.mask else reasons.has_singularities(origin.place.op)
        return suspect and self._explain(origin)[1].why not in (Why.OVERFLOW, Why.OPEN)

    def finding(self, origins: list[Origin], scaled: bool) -> Finding:
        origin = origins[0]
        case, reason = self._explain(origin)
        event, value = case.event, "NaN" if origin.is_nan else "Inf"
        forward = self._trace.event(event.forward) if event.forward is not None else None
        name = f"{event.name}, in the backward of {forward.name}," if forward else event.name
        verb = {Cause.COMPUTED: "made", Cause.WRITTEN: "wrote", Cause.UNKNOWN: "returned"}.get(
            origin.cause, "was given"
        )
        finding = Finding.at(event, FindingKind.NON_FINITE, f"{name} {verb} {value}: {reason.text}")
        finding.count = len({one.place.at for one in origins})
        finding.details = details_of(case, Contents(*digest[1:5]) if (digest := case.output.any_digest) else None)
        finding.related += self._chain(origins)
        finding.evidence = {
            "value": value,
            "cause": origin.cause.name.lower(),
            "reason": reason.why.value,
            "tensor": origin.tensor,
            "reached": [sink.name.lower() for sink in Sink if any(sink in one.arrivals for one in origins)],
        }
        advice = reasons.gradient_help(forward) if forward and reason.why is not Why.OVERFLOW else None
        finding.help += filter(None, [advice or reason.help])
        in_backward = any(one.turned and one.turned.phase == Phase.BACKWARD for one in origin.arrivals.values())
        masked_too_late = origin.arrivals.keys() & {Sink.GRADIENT} and not origin.arrivals.keys() & {Sink.LOSS}
        if masked_too_late and in_backward and event.phase == Phase.FORWARD:
            finding.help.append("masking the result leaves 0 * Inf in backward: mask this op's input as well")
        if scaled:
            finding.notes.append("loss scaling skips such a step, but no smaller scale will cure this")
        return finding

    def _label_at(self, place: Place) -> str | None:
        """Of the first non-finite tensor that an op wrote. A view, such as a new gradient's `detach`, has no digest."""
        outputs = self._trace.event(place.at).outputs if self._trace.info.names else []
        return next((ref.label for ref in outputs if (ref.shows_non_finite or not ref.any_digest) and ref.label), None)

    def _chain(self, origins: list[Origin]) -> list[Related]:
        origin, chain = origins[0], []
        if mask := origin.mask:
            made = (
                "comes from outside the trace, and was first read" if mask.cause is Cause.OUTSIDE else "was put there"
            )
            if mask.place != origin.place:
                chain.append(_related(mask.place, "mask", f"the Inf {made} by {short_name(mask.place.op)}"))
        arrivals = {sink: arrival for one in reversed(origins) for sink, arrival in one.arrivals.items()}
        turns = [arrival.turned for arrival in origin.arrivals.values() if arrival.turned]
        if turns and not origin.is_nan:
            turned = min(turns)
            where = " in the backward of this line" if turned.phase == Phase.BACKWARD else ""
            chain.append(_related(turned, "nan", f"{short_name(turned.op)} turned the Inf into NaN{where}"))
        for sink, (place, _, is_nan) in sorted(arrivals.items(), key=lambda item: item[1].place.at):
            role, text = _ARRIVALS[sink]
            text = text.format(value="NaN" if is_nan else "Inf", op=short_name(place.op))
            if sink is Sink.EXCEPTION and self._trace.info.failure:
                text += f" {self._trace.info.failure.error.partition(':')[0]}"
            if sink in (Sink.GRADIENT, Sink.PARAMETER, Sink.STATE) and (label := self._label_at(place)):
                text += f" ({label})"
            if place.step != origin.place.step:
                text += f", in step {place.step}"
            chain.append(_related(place, role, text))
        return chain


def details_of(case: Case, result: Contents | None) -> list[str]:
    lines = [(name, f"{operand.ref}  {operand}") for name, operand in case.operands.items() if operand.ref]
    lines += [
        (name, str(operand))
        for name, operand in case.operands.items()
        if not operand.ref and name in ("other", "exponent", "scalar", "scalars", "ignore_index")
    ]
    if result:
        lines.append(("result", f"{case.output}  {summary(result)}"))
    width = max((len(name) for name, _ in lines), default=0)
    return [f"{name:<{width}}  {text}" for name, text in lines]
