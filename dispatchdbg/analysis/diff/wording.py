"""The findings of a comparison, in words."""

import json
from collections.abc import Callable
from enum import StrEnum
from functools import partial
from pathlib import PurePath
from typing import Any

from dispatchdbg.analysis.diff.columns import SOURCES, Run
from dispatchdbg.analysis.diff.inputs import Input
from dispatchdbg.analysis.diff.pairs import Pairs
from dispatchdbg.model.events import Event, Source, TensorRef
from dispatchdbg.model.findings import Finding, Related

_MOST_ARGUMENTS = 6
_ORIGINS: dict[str, str] = {
    Source.OUTSIDE: "it was made before the trace began, or outside the dispatcher, as a checkpoint or a batch is",
    Source.SHARED: "its memory is shared with numpy or other code outside the dispatcher",
    Source.OPAQUE: "it was written by a collective, a compiled region or a custom kernel",
    Source.UNWRITTEN: "it was allocated, as by torch.empty, and no op wrote it: it holds whatever that memory held",
}


class Cause(StrEnum):
    """The kinds of finding that a comparison gives."""

    DATA = "different-data"
    RANDOM = "different-random-state"
    ARGUMENTS = "different-arguments"
    FLAGS = "different-flags"
    CONTROL_FLOW = "different-control-flow"
    NONDETERMINISTIC = "nondeterministic-kernel"
    RESULT = "different-result"


def label(ref: TensorRef) -> str:
    return f"`{ref.name}`" + (f" ({name})" if (name := ref.named) else "")


def contrast(a: Event, b: Event) -> tuple[str, str]:
    """Two ops, each with just enough about it to tell them apart."""
    aspects: list[Callable[[Event], str]] = [
        lambda event: "",
        lambda event: f" on {', '.join(map(str, event.inputs[:_MOST_ARGUMENTS])) or 'no tensor'}",
        lambda event: f" to make {', '.join(map(str, event.outputs[:_MOST_ARGUMENTS])) or 'no tensor'}",
        lambda event: f" in {event.module or 'no module'}",
        lambda event: f" in the {event.phase} phase",
        *(partial(_called_from, depth) for depth in range(max(len(a.stack), len(b.stack)))),
        lambda event: f" with {event.args}"[:200],
    ]
    texts = ((a.name + aspect(a), b.name + aspect(b)) for aspect in aspects)
    return next((pair for pair in texts if pair[0] != pair[1]), (a.name, f"another call of {b.name}, on other values"))


def _called_from(depth: int, event: Event) -> str:
    frames = event.stack[depth : depth + 1]
    return "".join(f" {'from' if depth else 'at'} {PurePath(one.file).name}:{one.line}" for one in frames)


def _output(event: Event, position: int) -> str:
    if position < len(event.outputs):
        ref = event.outputs[position]
        return f"{ref}  {ref.summary()}" if ref.any_digest else str(ref)
    details = event.details
    return str(details["result"] if "result" in details else details.get("error", event.status))


class Wording:
    def __init__(self, pairs: Pairs) -> None:
        self._pairs = pairs
        self.sources: dict[tuple[str | None, int | None], str | None] = {}  # the two runs' files may differ

    def quote(self, run: Run, place: Finding | Related) -> None:
        self.sources.setdefault((place.file, place.line), run.trace.info.source(place.file, place.line))

    def finding(self, run: Run, op: int, cause: Cause, message: str, **more: Any) -> Finding:
        event = run.event(op)
        finding = Finding.at(event, cause, message, **more)
        finding.evidence = {"run": run.label, run.label: event.index, **finding.evidence}
        self.quote(run, finding)
        for place in finding.related:
            self.quote(run, place)
        return finding

    def relate(self, finding: Finding, run: Run, event: Event, role: str, message: str) -> None:
        finding.related.append(Related.at(event, role, f"{message} (op {event.index} of {run.label.upper()})"))
        finding.evidence.setdefault("related_runs", {})[role] = run.label
        self.quote(run, finding.related[-1])

    def at_both(self, ops: tuple[int, int], cause: Cause, message: str, side: int = 0, **more: Any) -> Finding:
        """At one run's op, showing what each of the two made."""
        runs = self._pairs.runs
        events = [run.event(op) for run, op in zip(runs, ops, strict=True)]
        finding = self.finding(runs[side], ops[side], cause, message, **more)
        finding.evidence |= {"a": events[0].index, "b": events[1].index}
        finding.details += self._results(events)
        if events[0].location != events[1].location:
            self.relate(finding, runs[1 - side], events[1 - side], "counterpart", "the other run's op is here")
        return finding

    @staticmethod
    def _results(events: list[Event]) -> list[str]:
        """The first outputs that differ, taking results before mutated arguments."""
        named = [{ref.name: (at, ref) for at, ref in enumerate(event.outputs)} for event in events]
        shared = sorted((name for name in named[0] if name in named[1]), key=lambda name: not name[0].isdigit())
        hashes = {
            name: {ref.digest and ref.digest.hash for _, ref in (named[0][name], named[1][name])} for name in shared
        }
        name = next((name for name in shared if len(hashes[name]) > 1), None)
        return [
            f"{run}  op {event.index}  {f'{event.name}  ' * (events[0].op != events[1].op)}"
            + _output(event, outputs[name][0] if name else 0)
            for run, event, outputs in zip("AB", events, named, strict=True)
        ]

    def data(self, ops: tuple[int, int], found: Input) -> Finding:
        (left, right), difference, event = found.refs, found.difference, self._pairs.a.event(ops[0])
        evidence: dict[str, Any] = {"input": left.name}
        details = [f"input {left.name}  {left} in A, {right} in B"] if left.shape != right.shape else []
        if difference:
            how = (
                "the same values in other places" if difference.reordered else f"relative error {difference.error:.2g}"
            )
            details = [
                f"{left.name}  {left}  differs in {difference.count:,} of {difference.total:,} elements: {how}",
                f"the first is {difference.position or 'its one element'}: "
                f"{difference.values[0]:.9g} in A, {difference.values[1]:.9g} in B",
            ]
            evidence |= {"differing": difference.count, "position": difference.position}
            evidence["reordered"] = difference.reordered
        message = f"{event.name} is given different data or weights in {label(left)}"
        finding = self.at_both(ops, Cause.DATA, message, details=details, evidence=evidence)
        run, write = next(
            (run, write) for run, write in zip(self._pairs.runs, found.writes, strict=True) if run.writes.op[write] < 0
        )
        source = SOURCES[run.writes.source[write]]
        finding.notes.append(_ORIGINS.get(source, _ORIGINS[Source.OUTSIDE]))
        if source in (Source.OUTSIDE, Source.SHARED):
            finding.help.append("if it is drawn or shuffled, seed numpy and Python's random as well as torch")
        earlier = int(run.previous[write])
        if source != Source.OUTSIDE and earlier >= 0 and run.writes.op[earlier] >= 0:
            writer = run.event(int(run.writes.op[earlier]))
            self.relate(finding, run, writer, "origin", f"the last write that was seen is by {writer.name}")
        elif (first := run.trace.event(int(run.writes.index[write]))).location != event.location:
            self.relate(finding, run, first, "origin", "it was first read here")
        return finding

    def settings(self, ops: tuple[int, int], cause: Cause, changed: dict[str, list[Any]]) -> Finding:
        name, what = self._pairs.a.event(ops[0]).name, "flags" if cause == Cause.FLAGS else "arguments"
        shown = list(changed.items())[:_MOST_ARGUMENTS]
        details = [f"{key}  {_setting(values[0])} in A, {_setting(values[1])} in B" for key, values in shown]
        message = f"{name} runs with different {what}: {', '.join(key for key, _ in shown)}"
        return self.at_both(ops, cause, message, details=details, evidence={what: changed})


def _setting(value: Any) -> str:
    if isinstance(value, dict) and len(value) == 1:
        return "a tensor" if "tensor" in value else str(*value.values())
    return "not given" if value is None else json.dumps(value)[:200] if isinstance(value, list) else str(value)[:200]
