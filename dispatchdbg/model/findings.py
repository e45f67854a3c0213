"""What an analysis concludes."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any, Self

from dispatchdbg.model.coverage import Coverage
from dispatchdbg.model.events import COMPILED_REGION, GRAPH, GRAPH_REPLAY, Event, project_frame


class FindingKind(StrEnum):
    """Where several kinds fit one fault, the first in this order is reported."""

    RACE = "race"
    BAD_INPUT = "bad-input"
    OUT_OF_BOUNDS = "out-of-bounds"
    CORRUPTED_TENSOR = "corrupted-tensor"
    DEVICE_FAULT = "device-fault"
    HANG = "hang"
    CRASH = "crash"
    WRONG_RESULT = "wrong-result"
    UNINITIALIZED_READ = "uninitialized-read"
    UNSTABLE_RESULT = "unstable-result"
    NON_FINITE = "non-finite"
    OP_ERROR = "op-error"


class Verdict(StrEnum):
    CLEAN = "clean"
    FOUND = "found"
    INCONCLUSIVE = "inconclusive"


@dataclass
class Related:
    """Another place that belongs to a finding."""

    role: str
    message: str
    index: int | None = None
    op: str | None = None
    file: str | None = None
    line: int | None = None

    @classmethod
    def at(cls, event: Event, role: str, message: str) -> Self:
        return cls(role, message, event.index, event.op, event.file, event.line)


@dataclass
class Finding:
    kind: str
    message: str
    index: int | None = None
    op: str | None = None
    file: str | None = None
    line: int | None = None
    module: str | None = None
    phase: str | None = None
    step: int | None = None
    rank: int | None = None
    related: list[Related] = field(default_factory=list)
    evidence: dict[str, Any] = field(default_factory=dict)
    details: list[str] = field(default_factory=list)  # lines shown under the source line
    notes: list[str] = field(default_factory=list)  # facts
    help: list[str] = field(default_factory=list)  # fixes
    count: int = 1

    @classmethod
    def at(cls, event: Event, kind: StrEnum, message: str, **more: Any) -> Self:
        place = (event.index, event.op, event.file, event.line, event.module, event.phase, event.step)
        finding = cls(kind.value, message, *place, **more)
        if caller := project_frame(event.stack):
            called = Related("caller", "called from your code", event.index, event.op, caller.file, caller.line)
            finding.related.insert(0, called)
        if "replay" in event.details:
            finding.related.append(Related("replay", "it ran in a CUDA graph", event.details["replay"], GRAPH_REPLAY))
        if event.op == COMPILED_REGION and GRAPH not in event.details:
            finding.help.append("record again with --eager to check each op inside this compiled function")
        return finding

    @property
    def spans_ops(self) -> bool:
        """Whether its op is right by itself, and only marks the line where several ops or ranks disagree."""
        is_across_ranks = self.kind == FindingKind.WRONG_RESULT and {"replicas", "collective"} & self.evidence.keys()
        return bool(is_across_ranks) or self.evidence.get("stage") in ("backward", "recomputation")

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        return cls(**{**data, "related": [Related(**place) for place in data["related"]]})


@dataclass
class Conclusions:
    """What one or more analyses established, and what kept them from calling the run clean."""

    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    inconclusive_reasons: list[str] = field(default_factory=list)
    coverage: Coverage = field(default_factory=Coverage)
    ending: str | None = None  # how the program died, where no finding explains that
    left_out: list[str] = field(default_factory=list)  # by the user's options, which the report's last line repeats

    @property
    def all_inconclusive_reasons(self) -> list[str]:
        return [*filter(None, [self.ending]), *self.inconclusive_reasons]

    @property
    def verdict(self) -> Verdict:
        if self.findings:
            return Verdict.FOUND
        is_clean = self.coverage.is_complete and not self.all_inconclusive_reasons
        return Verdict.CLEAN if is_clean else Verdict.INCONCLUSIVE

    def to_json(self) -> dict[str, Any]:
        findings = [finding.to_json() for finding in self.findings]
        data = {**vars(self), "findings": findings, "coverage": self.coverage.to_json()}
        data["doubts"] = data.pop("inconclusive_reasons")  # the key that traces store
        return data

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        findings = [Finding.from_json(finding) for finding in data["findings"]]
        fields = {**data, "findings": findings, "coverage": Coverage.from_json(data["coverage"])}
        return cls(inconclusive_reasons=fields.pop("doubts", []), **fields)


def add_once(findings: list[Finding], finding: Finding) -> bool:
    """Append a finding, or count it as a repeat of the same fault. True if it is new."""
    for earlier in findings:
        if _fault(earlier) == _fault(finding):
            earlier.count += finding.count
            return False
    findings.append(finding)
    return True


def _fault(finding: Finding) -> Iterable[object]:
    # A faulty kernel is one fault, from however many lines it is called. A miscompile depends on the code
    # around its op, so two that narrow to one op may have nothing in common.
    is_miscompile = finding.evidence.get("stage") != "kernel" and "nodes" in finding.evidence
    is_whole = finding.op in (COMPILED_REGION, GRAPH_REPLAY)
    if finding.kind == FindingKind.WRONG_RESULT and not (is_miscompile or is_whole or finding.spans_ops):
        return finding.kind, finding.op, finding.rank
    return finding.kind, finding.op, finding.file, finding.line, finding.rank
