"""Running a written script in a fresh process, and telling the user what came of it."""

import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dispatchdbg.model.findings import FindingKind
from dispatchdbg.replay.ipc.client import ending
from dispatchdbg.replay.isolate.messages import Symptom, Window
from dispatchdbg.report.console import Line, labelled, note_line
from dispatchdbg.store.paths import shown

# How a script's own lines begin.
BEGINS, FAILED, PASSED = "calling", "FAILED: ", "PASSED: "
_SECONDS = 600


def command(script: str, imports: Sequence[str]) -> str:
    return shlex.join(["python", script, *imports])


def run_script(script: Path, imports: Sequence[str], symptom: Symptom) -> tuple[bool, str]:
    """Whether the script shows this very failure, and how it ended."""
    try:
        done = subprocess.run(
            [sys.executable, str(script.absolute()), *imports],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return False, f"it was stopped after {_SECONDS} s"
    lines = [*done.stdout.splitlines(), *done.stderr.splitlines()]
    if verdict := next((line for line in reversed(lines) if line.startswith((FAILED, PASSED))), None):
        return bool(done.returncode) and _is_same(verdict.removeprefix(FAILED), symptom), verdict
    how = ending(done.returncode)
    if done.returncode and any(line.startswith(f"{BEGINS} ") for line in lines):
        return symptom.kind == FindingKind.BAD_INPUT or symptom == Symptom(FindingKind.CRASH, how), how
    return False, ": ".join([how, *done.stderr.strip().splitlines()[-1:]])


def _is_same(verdict: str, symptom: Symptom) -> bool:
    if symptom.kind == FindingKind.OP_ERROR:
        return re.sub(r"\d+", "#", verdict).startswith(symptom.identity)
    if symptom.kind == FindingKind.DEVICE_FAULT:
        return symptom.identity in verdict
    return symptom.kind != FindingKind.CRASH


@dataclass
class Outcome:
    """The result of `repro`: the symptom, the path of the script, and whether the script reproduced the failure."""

    subject: str  # the op and its place
    script: Path
    imports: Sequence[str]
    symptom: Symptom = field(default_factory=Symptom)
    flaky: bool = False  # it failed at least once, and not every time
    reproduced: bool = False  # by the script, in a fresh process
    ending: str = ""  # of that process
    inputs: list[str] = field(default_factory=list)
    windows: list[Window] | None = None  # what the inputs were cut to
    notes: list[str] = field(default_factory=list)

    def lines(self) -> list[Line]:
        if self.reproduced and not self.flaky:
            headline = labelled("reproduced", "bold green", f"{self.subject} {self.symptom.text}")
        elif self.symptom.kind:
            headline = labelled("flaky", "bold yellow", f"{self.subject} {self.symptom.text}, but not every time")
        else:
            unchecked = f"runs, and its result could not be checked ({self.symptom.unchecked})"
            state = unchecked if self.symptom.unchecked else "is right"
            headline = labelled("did not reproduce", "bold yellow", f"run by itself, {self.subject} {state}")
        more = [f"and {len(self.inputs) - 6} more"] if len(self.inputs) > 6 else []
        details = [f"inputs  {', '.join([*self.inputs[:6], *more])}"] if self.inputs else []
        details.append(f"script  {shown(self.script)}, in a fresh process: {self.ending}")
        return [
            headline,
            *([(f"   {detail}", "")] for detail in details),
            *(note_line(note) for note in self.notes),
            labelled("next", "bold", command(shown(self.script), self.imports)),
        ]
