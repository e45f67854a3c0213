"""Turning what happened to each tracked allocation into findings, inconclusive reasons and notes."""

from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any, NamedTuple

from dispatchdbg.analysis.selection import is_computing
from dispatchdbg.model.events import Event, Role, TensorRef
from dispatchdbg.model.findings import Conclusions, Finding, FindingKind, Related
from dispatchdbg.model.violation import aligned, bracketed
from dispatchdbg.store.reader import Trace

_MOST_REMARKS = 3
_Site = tuple[str | None, str | None, int | None]


class Read(NamedTuple):
    """The first op that computed with unwritten memory."""

    event: Event
    ref: TensorRef
    elements: int  # how many of the argument's were unwritten
    position: tuple[int, ...]  # of the first of them


class Provenance(NamedTuple):
    """Where a tainted value comes from."""

    origin: Event  # the op that left the memory unwritten
    read: Read | None = None  # None while it has only been copied


def _site(event: Event) -> _Site:
    return event.op, event.file, event.line


def _fills_meta_tensor(event: Event) -> bool:
    return any(ref.traits == "meta" for ref in event.inputs)


class Collector:
    """Owns initcheck's results, one for each allocating line, and calls `changed` after each new finding.

    `symptoms` are the ops of other findings, which uninitialized memory may explain.
    """

    def __init__(self, trace: Trace, symptoms: Collection[int], changed: Callable[["Collector"], None]) -> None:
        self._trace, self._symptoms, self._changed = trace, set(symptoms), changed
        self._last_symptom = max(symptoms, default=-1)
        self._findings: dict[_Site, Finding] = {}
        self._maybe_extension: dict[_Site, str] = {}
        self._lost: dict[_Site, str] = {}
        self._unused: dict[_Site, str] = {}
        self._reached: dict[int, _Site] = {}

    def is_settled(self, origin: Event, now: Event) -> bool:
        """Whether tracking an allocation any further can add nothing."""
        return now.index > self._last_symptom and (
            _site(origin) in self._findings or _site(origin) in self._maybe_extension
        )

    @cached_property
    def _last(self) -> int:
        computing = self._trace.where(["role"], is_computing, backward=True)
        return next(computing).index

    def is_last(self, event: Event) -> bool:
        return event.index == self._last

    def reached(self, provenance: Provenance, event: Event) -> None:
        if event.index in self._symptoms:
            self._reached[event.index] = _site(provenance.origin)

    def depends(self, provenance: Provenance, event: Event, what: str) -> None:
        origin, extensions = provenance.origin, self._trace.info.extensions
        # A native extension may fill a buffer without an op. Memory from to_empty is not such a buffer.
        if extensions and not (origin.computes or _fills_meta_tensor(origin)):
            text = (
                f"a result depends on memory from {origin.name} ({origin.place}) that no op wrote: "
                f"either a native extension ({', '.join(extensions[:3])}) wrote it, or it is uninitialized"
            )
            self._maybe_extension.setdefault(_site(origin), text)
        elif _site(origin) not in self._findings:
            self._findings[_site(origin)] = _finding(provenance, event, what)
            self._changed(self)

    def lost(self, provenance: Provenance, event: Event) -> None:
        text = f"{_computed(provenance)}, and whether a result depends on it could not be followed past {event.place}"
        self._lost.setdefault(_site(provenance.origin), text)

    def unused(self, provenance: Provenance, event: Event) -> None:
        text = (
            f"{_computed(provenance)}; no op uses the result of {event.place}, but it is arbitrary if the program does"
        )
        self._unused.setdefault(_site(provenance.origin), text)

    def to_json(self) -> dict[str, Any]:
        def open_ones(remarks: dict[_Site, str], *answered: Collection[_Site]) -> list[str]:
            kept = [text for site, text in remarks.items() if not any(site in some for some in answered)]
            return kept[:_MOST_REMARKS]

        found = self._findings
        conclusions = Conclusions(list(found.values()), open_ones(self._maybe_extension))
        lost = open_ones(self._lost, found, self._maybe_extension)
        # An extension's writes are invisible. That alone must not make every run with one inconclusive.
        (conclusions.notes if self._trace.info.extensions else conclusions.inconclusive_reasons).extend(lost)
        conclusions.notes += open_ones(self._unused, found, self._maybe_extension, self._lost)
        causes = {index: found[site].index for index, site in self._reached.items() if site in found}
        return {"conclusions": conclusions.to_json(), "causes": causes}


def _computed(provenance: Provenance) -> str:
    memory = f"memory that {provenance.origin.name} ({provenance.origin.place}) left unwritten"
    return (
        f"{provenance.read.event.name} computed with {memory}"
        if provenance.read
        else f"{memory} was copied to the host"
    )


def _finding(provenance: Provenance, result: Event, what: str) -> Finding:
    origin, read = provenance
    assert read is not None
    if origin.computes:
        message = f"a result depends on a part of an output that {origin.name} leaves unwritten"
        advice = "that output is scratch space for the backward op: use only the part that the op defines"
    elif origin.role == Role.VIEW:
        message = f"a result depends on memory that {origin.name} left unwritten"
        advice = "resize_ does not fill new elements: write them before they are read"
    else:
        message = f"a result depends on memory that {origin.name} allocated, and that no op wrote"
        advice = "write all of it before it is read, or allocate it with zeros"
        if _fills_meta_tensor(origin):
            advice = "after to_empty, set what the checkpoint lacks, such as buffers with persistent=False"
    finding = Finding.at(origin, FindingKind.UNINITIALIZED_READ, message, help=[advice])
    where = f", the first at {bracketed(read.position)}" if read.position else ""
    rows = [] if origin.computes else [("memory", f"{origin.outputs[0]} on {origin.outputs[0].device}")]
    amount = f"{read.elements:,} of {read.ref.numel:,} elements unwritten{where}"
    finding.details = aligned(*rows, ("read as", f"{read.ref.name} {read.ref}, with {amount}"))
    finding.evidence = {"argument": read.ref.name, "unwritten": read.elements, "first": list(read.position)}
    within = f", in {read.event.module}" if read.event.module else ""
    finding.related += [
        Related.at(read.event, "read", f"{read.event.name} was the first to read it{within}"),
        Related.at(result, "result", f"replayed with two patterns in that memory, {what} differs"),
    ]
    return finding
