"""dispatchdbg doctor. Each check records a small real program in a process of its own, and reads the answer back."""

import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import click

from dispatchdbg.model.children import python_command
from dispatchdbg.model.options import IN_PYTHON
from dispatchdbg.model.version import OLDEST_TORCH, VERSION, release_of, untested_torch
from dispatchdbg.record.native import availability
from dispatchdbg.report import console

_TIMEOUT_S = 180
_SURVEY = "import torch; print(torch.__version__, torch.cuda.get_device_name() if torch.cuda.is_available() else '')"
_HEALTHY = "import torch\ntorch.nn.Linear(64, 64).to({0!r})(torch.randn(8, 64).to({0!r})).relu().sum().backward()"
_DYING = "import os, torch\ntorch.ones(8, device={0!r}).sum().item()\nos._exit(9)"
_ASSERTING = (
    "import torch\nx = torch.ones(4, device={0!r})\ny = x[torch.tensor([9], device={0!r})]\n(y + 1).sum().item()"
)


def _record(folder: str, program: str) -> Path:
    script, trace = Path(folder, "check.py"), Path(folder, "check.arrow")
    script.write_text(program)
    command = python_command("dispatchdbg.cli.main", "run", "-o", str(trace), str(script))
    subprocess.run(command, capture_output=True, timeout=_TIMEOUT_S, check=False)
    return trace


def _replays(folder: str, device: str) -> str | None:
    from dispatchdbg import api
    from dispatchdbg.replay.memcheck.client import NOT_SEARCHED

    trace = api.load(_record(folder, _HEALTHY.format(device)))
    report = api.bisect(trace.path)
    harmless = {NOT_SEARCHED, untested_torch(str(trace.info.environment.get("torch")))}
    harmless |= {note for note in trace.info.notes if note.startswith(IN_PYTHON)}
    is_exact = report.verdict == "clean" and report.coverage.matched == report.coverage.total
    if is_exact and harmless.issuperset(trace.info.notes):
        return None
    reasons = [*(finding.message for finding in report.findings), *trace.info.notes, *report.notes]
    return next((reason for reason in reasons if reason not in harmless), "the replay gave other bits than the run")


def _outlives(folder: str, device: str) -> str | None:
    from dispatchdbg import api

    trace = api.load(_record(folder, _DYING.format(device)))
    last = [event for event in trace.events() if event.computes][-1:]
    if not last or (device == "cuda" and last[0].progress != "finished"):
        return next(iter(trace.info.notes), "the last op is not in the trace")
    return None


def _pins(folder: str, device: str) -> str | None:
    from dispatchdbg import api

    report = api.bisect(_record(folder, _ASSERTING.format(device)), replay=False)
    return (
        None if report.findings and report.findings[0].line == 3 else next(iter(report.notes), "it named another line")
    )


_CHECKS: list[tuple[str, Callable[[str, str], str | None]]] = [
    ("record, digest and replay", _replays),
    ("the trace outlives its process", _outlives),
    ("an error is pinned to its op", _pins),
]


def _say(word: str, text: str) -> None:
    colour = {"ok": "green", "FAILED": "red"}.get(word, "yellow")
    console.write([[(f"{word:<8}", f"bold {colour}"), (text, "")]], sys.stdout)


@click.command()
def doctor() -> int:
    """Try what works on this machine. Exits 1 if something that should work does not."""
    from dispatchdbg.model.errors import DispatchdbgError

    survey = subprocess.run([sys.executable, "-P", "-c", _SURVEY], capture_output=True, text=True, check=False)
    if survey.returncode:
        _say("FAILED", f"torch cannot be imported: {''.join(survey.stderr.strip().splitlines()[-1:])}")
        return 1
    version, _, gpu = survey.stdout.splitlines()[-1].partition(" ")
    _say("ok", f"dispatchdbg {VERSION}, torch {version}, Python {platform.python_version()}, {sys.platform}")
    if warning := untested_torch(version):
        _say("warning", warning)
    elif release_of(version) < OLDEST_TORCH:
        _say("warning", "this torch cannot compile while it is recorded, so torch.compile runs eager")
    hooks = subprocess.run(
        python_command("dispatchdbg.record.hooks.table"), capture_output=True, text=True, check=False
    )
    missing = hooks.stdout.strip() or "".join(hooks.stderr.strip().splitlines()[-1:] if hooks.returncode else ())
    failed = bool(missing)
    _say(
        "FAILED" if failed else "ok", "torch has each function that a recording hooks" + f", except: {missing}" * failed
    )
    if cause := availability.why_not():
        _say("warning", f"no native recorder, so recording is several times slower: {cause}")
    else:
        _say("ok", "the native recorder is built, and has passed its self-test")
    for device in ("cpu", "cuda") if gpu else ("cpu",):
        for title, check in _CHECKS:
            with tempfile.TemporaryDirectory() as folder:
                try:
                    problem = check(folder, device)
                except (DispatchdbgError, subprocess.TimeoutExpired) as error:
                    problem = str(error)
            failed |= problem is not None
            _say(
                "FAILED" if problem else "ok",
                f"{gpu if device == 'cuda' else device}: {title}" + (f": {problem}" if problem else ""),
            )
    if not gpu:
        _say("absent", "CUDA: torch sees no GPU here. A GPU trace still gives its recorded findings")
    return int(failed)
