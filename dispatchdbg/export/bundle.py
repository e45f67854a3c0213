"""The zip for a bug report, and the list of what it discloses."""

import io
import itertools
import json
import math
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dispatchdbg.analysis.diff.columns import Run
from dispatchdbg.export import excerpt, page
from dispatchdbg.export.subject import Subject
from dispatchdbg.model.errors import UsageError
from dispatchdbg.model.findings import Finding
from dispatchdbg.replay.repro import folder
from dispatchdbg.replay.repro.outcome import Outcome
from dispatchdbg.replay.repro.reproduce import confirm, reproduce
from dispatchdbg.report import console

LARGEST = 24_000_000  # bytes; mail and issue trackers take 25 MB
_FOR_EVENTS = 5_000_000  # of one run, before compression
_SHRINKING_SECONDS = 60
_LIST = "DISCLOSED.txt"


def _json(value: Any, indent: int | None = None) -> bytes:
    return json.dumps(value, indent=indent).encode() + b"\n"


def _strict(value: Any) -> Any:
    """A digest with no finite element has infinite bounds, which JSON lacks."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _around_findings(subject: Subject, run: Run) -> Iterator[tuple[int, bytes]]:
    """Nearest first. With no finding, the run's last events."""
    trace = run.trace
    centres = [index for finding in subject.report.findings for index in subject.indices_in(run, finding)]
    for centre in centres or ([int(run.ops.index[-1])] if run.ops.size else []):
        near = itertools.islice(trace.events(centre - excerpt.AROUND), 2 * excerpt.AROUND + 1)
        for _, _, event in sorted((abs(event.index - centre), event.index, event) for event in near):
            yield event.index, _json(_strict(asdict(event)))


def _events(subject: Subject, run: Run) -> bytes:
    lines, size = {}, 0
    for index, line in _around_findings(subject, run):
        size += len(line) * (index not in lines)
        if size > _FOR_EVENTS:
            break
        lines[index] = line
    return b"".join(lines[index] for index in sorted(lines))


class Bundle:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self.disclosed: dict[str, str] = {}  # by file
        self.notes: list[str] = []
        self._files: dict[str, bytes | Path] = {}
        report = subject.report
        quoted = "the findings, with file paths, source lines, module names and a few values"
        self._add("report.txt", f"{report}\n".encode(), quoted)
        self._add("report.json", _json(report.to_json(), 1), "the same, but for the source lines")
        listed = "the report and the environment; up to 5,000 ops with source lines, shapes, arguments and ranges"
        self._add("report.html", page.render(subject), listed)
        for run in subject.runs:
            info, suffix = run.trace.info, f"-{run.label}" if subject.other else ""
            facts = {"environment": info.environment, "devices": info.devices, "options": info.options}
            private = "the host's name, the command line, versions, devices and options"
            self._add(f"environment{suffix}.json", _json(facts, 1), private)
            events = "events around the findings: call stacks with full paths, arguments, shapes, digests and scalars"
            self._add(f"events{suffix}.jsonl", _events(subject, run), events)

    def _add(self, name: str, content: bytes | Path, discloses: str) -> None:
        self._files[name], self.disclosed[name] = content, discloses

    def _add_repro(self, scratch: Path, device: str | None, imports: Sequence[str]) -> None:
        findings = self._subject.report.findings
        if not findings or findings[0].index is None:
            raise UsageError("there is no finding about one op")
        path = str(self._subject.run.trace.path)
        outcome = reproduce(path, findings[0].index, scratch, _SHRINKING_SECONDS, device, imports, exhaustive=False)
        self._add_script("repro", scratch, "the failing call, with the values of small inputs", "an input")
        self.notes += [f"the repro {'shows' if outcome.reproduced else 'does not show'} the failure: {outcome.ending}"]
        self.notes += [f"the repro needs {name}, which is not included" for name in imports]
        on_a_gpu = self._subject.run.trace.event(findings[0].index).device != "cpu"
        if (on_a_gpu and (outcome.reproduced or "recorded" in findings[0].evidence)) or imports:
            self._add_confirmation(findings[0], outcome, scratch / "cpu", device)

    def _add_confirmation(self, finding: Finding, outcome: Outcome, scratch: Path, device: str | None) -> None:
        """Whoever gets the zip may have neither the GPU nor the program's code."""
        try:
            ending = confirm(self._subject.run.trace, finding, outcome, scratch, device)
        except UsageError as error:
            self.notes.append(f"the finding cannot be confirmed on a CPU alone: {error}")
        else:
            self._add_script("cpu", scratch, "the same for any CPU, with what the op gave", "an input or the result")
            self.notes.append(f"cpu/{folder.SCRIPT} confirms the finding with torch alone, and no GPU: {ending}")

    def _add_script(self, name: str, source: Path, discloses: str, tensor: str) -> None:
        self._add(f"{name}/{folder.SCRIPT}", source / folder.SCRIPT, discloses)
        for data in sorted(source.glob(folder.DATA.format("*"))):
            self._add(
                f"{name}/{data.name}", data, f"TENSOR VALUES: {tensor} of that call, which may be weights or data"
            )

    def listing(self) -> list[str]:
        width = max(map(len, self.disclosed))
        return [f"{name:<{width}}  {what}" for name, what in self.disclosed.items()]

    def pack(self, with_repro: bool, device: str | None, imports: Sequence[str]) -> bytes:
        with tempfile.TemporaryDirectory(prefix="dispatchdbg-") as scratch:
            try:
                if not with_repro:
                    raise UsageError("it takes the replay of one trace")
                self._add_repro(Path(scratch), device, imports)
            except UsageError as error:
                self.notes.append(f"there is no repro: {error}")
            # What does not fit is left out, the largest and least needed first.
            for prefix in ("cpu/", "repro/repro-", "events", "report.json", "report.txt", "environment"):
                if packed := self._zip():
                    return packed
                if dropped := [name for name in self._files if name.startswith(prefix)]:
                    self.notes.append(f"left out, to stay under 25 MB: {', '.join(dropped)}")
                    self.notes += ["the repro needs those files: `dispatchdbg repro` writes them"] * ("-" in prefix)
                for name in dropped:
                    del self._files[name], self.disclosed[name]
            if packed := self._zip():
                return packed
        raise UsageError("the report does not fit in 25 MB: export it as HTML")

    def _zip(self) -> bytes | None:
        if sum(item.stat().st_size for item in self._files.values() if isinstance(item, Path)) > 20 * LARGEST:
            return None
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            lines = ["What this archive discloses. The traces and their values files are not in it.", ""]
            lines += [*self.listing(), "", *self.notes]
            archive.writestr(_LIST, "\n".join(map(console.escaped, lines)) + "\n")
            for name, content in self._files.items():
                archive.writestr(name, content.read_bytes() if isinstance(content, Path) else content)
                if buffer.tell() > LARGEST:
                    return None
        return buffer.getvalue()
