import os
import pty
import subprocess
import sys

import pytest

from dispatchdbg.cli import doctor
from tests import support

LIKE_PYTHON = """
    import os, sys
    print(sys.argv, __name__, __file__, sys.path[0], sys.stdin.read(), "torch" in sys.modules)
    os.environ["OMP_NUM_THREADS"] = "1"
    import torch
    print(torch.get_num_threads(), torch.ones(2).sum())
    {ending}
"""


@pytest.mark.parametrize(
    "ending",
    [
        "",
        "sys.exit(7)",
        "sys.exit('why')",
        "raise EOFError",
        "raise KeyboardInterrupt",
        "torch.ones(2) @ torch.ones(3)",
    ],
)
def test_run_behaves_as_python(tmp_path, ending):
    support.script(tmp_path, LIKE_PYTHON.format(ending=ending))
    words = ("program.py", "--sync", "-o", "--help")
    plain, recorded = (
        support.python(*start, *words, cwd=tmp_path, input="typed") for start in ((), ("-m", "dispatchdbg", "run"))
    )
    assert (recorded.returncode, recorded.stdout) == (plain.returncode, plain.stdout)
    assert plain.stderr in recorded.stderr
    assert "next: dispatchdbg bisect trace.arrow" in recorded.stderr


def test_run_a_module(tmp_path):
    support.script(tmp_path, LIKE_PYTHON.format(ending=""))
    plain, recorded = (
        support.python(*start, "-m", "program", "-x", cwd=tmp_path, input="")
        for start in ((), ("-m", "dispatchdbg", "run"))
    )
    assert (recorded.returncode, recorded.stdout) == (0, plain.stdout)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["gone.py"], "gone.py does not exist"),
        (["-m", "gone"], "no module named gone"),
        (["--shadows", "x"], "No such option"),
    ],
)
def test_run_with_nothing_to_run(tmp_path, words, cause):
    done = support.cli("run", *words, cwd=tmp_path)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert cause in done.stderr


def test_recording_nothing_is_said(tmp_path):
    trace, done = support.record(tmp_path, support.script(tmp_path, "pass"))
    assert "no op that computes was recorded" in done.stderr
    assert support.bisect(trace)["verdict"] == "inconclusive"


@pytest.mark.parametrize(
    ("name", "status", "kind"), [("stale_once", 0, "unstable-result"), ("fatal_solver", 134, "crash")]
)
def test_run_goes_straight_on_to_bisect(tmp_path, name, status, kind):
    _, done = support.record(tmp_path, support.PROGRAMS / f"{name}.py", "--bisect")
    assert done.returncode == status
    assert f"error[{kind}]" in done.stderr and "dispatchdbg: found: 1 finding" in done.stderr
    if status == 0:  # after a crash it is the watcher that reports, and it cannot know that its launcher lives
        assert "next: dispatchdbg bisect" not in done.stderr
    assert "next: dispatchdbg " in done.stderr.partition("dispatchdbg: found")[2]


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return support.record(tmp_path_factory.mktemp("cli"), support.PROGRAMS / "stale_once.py")[0]


def test_help_show_and_no_replay_do_not_import_torch(trace):
    for words in (
        ["--help"],
        ["run", "--help"],
        ["show", trace],
        ["show", trace, "--op", 5],
        ["bisect", trace, "--no-replay"],
    ):
        done = support.python("-X", "importtime", "-m", "dispatchdbg", *words)
        assert done.stdout and " torch\n" not in done.stderr and " click\n" in done.stderr
        assert "pandas.core" not in done.stderr


def test_keeping_pandas_out_lets_the_replay_load_dynamo():
    """Decompositions load it, as for the clone of a tensor of integers."""
    program = (
        "from dispatchdbg.model.children import keep_pandas_out; keep_pandas_out();"
        "import sys, pyarrow, torch._dynamo; print(pyarrow.array([1]).to_pylist(), 'pandas' in sys.modules)"
    )
    done = support.python("-c", program)
    assert done.stdout == "[1] False\n", done.stderr


def test_json_has_the_promised_fields(trace):
    report = support.bisect(trace)
    assert report.keys() == {"version", "verdict", "findings", "notes", "coverage"}
    promised = {
        "kind",
        "message",
        "index",
        "op",
        "file",
        "line",
        "module",
        "phase",
        "step",
        "rank",
        "related",
        "evidence",
    }
    assert promised <= report["findings"][0].keys()
    assert {"checked", "sampled", "unchecked"} <= report["coverage"].keys()


def test_show(trace):
    index = support.bisect(trace)["findings"][0]["index"]
    assert "aten.linalg_inv_ex" in support.cli("show", trace).stdout
    one = support.cli("show", trace, "--op", index).stdout
    assert "A: float32[3, 4, 4] on cpu" in one and "from aten.add.Tensor" in one and "torch.linalg.inv(matrices)" in one
    missing = support.cli("show", trace, "--op", 10**6)
    assert missing.returncode == 2 and "has no op 1000000" in missing.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--device", "cuda:99"], "not available"),
        (["--device", "gpu"], "not available"),
        (["--import", "gone.py"], "no such file"),
        (["--import", "gone"], "No module named"),
    ],
)
def test_bad_bisect_options(trace, flags, cause):
    done = support.cli("bisect", trace, *flags)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert cause in done.stderr


def test_a_terminal_gets_a_progress_bar_and_colour(trace):
    ours, theirs = pty.openpty()
    env = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | {"TERM": "xterm"}
    with subprocess.Popen(
        [sys.executable, "-m", "dispatchdbg", "bisect", trace], cwd=support.ROOT, env=env, stdout=theirs, stderr=theirs
    ):
        os.close(theirs)
        seen = b""
        while b"next" not in seen:
            seen += os.read(ours, 4096)
    os.close(ours)
    assert b"replaying" in seen and b"\x1b[1;31merror[unstable-result]" in seen


def test_doctor():
    done = support.cli("doctor")
    assert done.returncode == 0, done.stdout
    assert "ok      cpu: the trace outlives its process" in done.stdout


@pytest.mark.parametrize("replaced", [False, True])
def test_doctor_says_why_a_replay_differs(tmp_path, monkeypatch, replaced):
    program = f"""
import torch
library = torch.library.Library("aten", "IMPL")
if {replaced}:
    library.impl("index_add", lambda x, dim, index, source: x + source.double().sum().float(), "CPU")
torch.zeros(1).index_add(0, torch.zeros(50, dtype=torch.int64), torch.full((50,), 0.1))
"""
    monkeypatch.setattr(doctor, "_HEALTHY", program)
    assert doctor._replays(tmp_path, "cpu") == ("the replay gave other bits than the run" if replaced else None)
