"""Running the real command on real programs."""

import contextlib
import io
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from dispatchdbg.cli.main import main

ROOT = Path(__file__).parents[1]
PROGRAMS = ROOT / "tests" / "programs"


def python(*words, cwd=None, env=None, **options):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": paths, **(env or {})}
    command = [sys.executable, *map(str, words)]
    return subprocess.run(
        command, cwd=cwd, env=env, capture_output=True, text=True, timeout=540, check=False, **options
    )


def cli(*words, **options):
    return python("-m", "dispatchdbg", *words, **options)


def in_process(*words):
    """A command's exit status, stdout and stderr, without the cost of a process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as ending:
        main(*map(str, words))
    return ending.value.code, out.getvalue(), err.getvalue()


def script(folder, source, name="program.py"):
    path = folder / name
    path.write_text(textwrap.dedent(source).lstrip())
    return path


def line_of(path, marker="culprit"):
    (number,) = [n for n, text in enumerate(Path(path).read_text().splitlines(), 1) if text.endswith(f"# {marker}")]
    return number


def record(folder, program, *flags, device="cpu", healthy=False, env=None):
    """The trace, and the finished process."""
    trace = folder / "trace.arrow"
    env = {"DEV": device, "HEALTHY": "1" if healthy else "", **(env or {})}
    if device == "cpu":  # the other tests record with pandas at hand
        env["WITHOUT_PANDAS"] = "1"
    return trace, cli("run", "-o", trace, *flags, program, env=env)


def bisect(trace, *flags, device="cpu", healthy=False):
    done = cli("bisect", trace, "--json", *flags, env={"DEV": device, "HEALTHY": "1" if healthy else ""})
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert done.returncode == {"clean": 0, "found": 1, "inconclusive": 125}[report["verdict"]]
    return report


def expectations(program):
    """A program's header: `# finds: KIND in OP`, `# devices: ...` and `# bisect: FLAGS`."""
    header = dict(
        line[2:].split(": ", 1) for line in program.read_text().splitlines() if line.startswith("# ") and ": " in line
    )
    flags = header.get("bisect", "").replace("{self}", str(program)).split()
    return header["finds"].split(" in "), header["devices"].split(), flags


def programs_for(device):
    return [path for path in sorted(PROGRAMS.glob("*.py")) if device in expectations(path)[1]]


def assert_fault_is_found(folder, program, device):
    (kinds, op), _, flags = expectations(program)
    trace, _ = record(folder, program, device=device)
    report = bisect(trace, *flags, device=device)
    assert len(report["findings"]) == 1, report
    (finding,) = report["findings"]
    assert finding["kind"] in kinds.split(" or "), finding
    assert (finding["op"].split(".")[1], finding["file"], finding["line"]) == (op, str(program), line_of(program))


def assert_twin_is_clean(folder, program, device):
    trace, done = record(folder, program, device=device, healthy=True)
    assert done.returncode == 0, done.stderr
    report = bisect(trace, *expectations(program)[2], device=device, healthy=True)
    assert (report["verdict"], report["coverage"]["unchecked"]) == ("clean", {}), report
