"""Building the native front end. A script stands in for the compiler, and hands over a library that is built."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import dispatchdbg
from dispatchdbg.record.native import library
from dispatchdbg.torch_compat import HANDS_OUT_KERNELS
from tests import support

pytestmark = pytest.mark.skipif(not HANDS_OUT_KERNELS, reason="this torch has only the mode")

PROGRAM = "import torch\nprint(torch.ones(3).sum().item())\n"
BUILDING = "building the native recorder"


@pytest.fixture
def machine(tmp_path):
    class Machine:
        env = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "DISPATCHDBG_RECORDER": ""}  # noqa: RUF012
        calls = tmp_path / "calls"

        def compiler(self, work):
            script = support.script(tmp_path, f"#!/bin/sh\necho >> {self.calls}\nfor out; do :; done\n{work}\n", "cxx")
            script.chmod(0o755)
            self.env["CXX"] = str(script)

        def run(self, *flags, name="trace.arrow"):
            done = support.cli("run", "-o", name, *flags, "program.py", cwd=tmp_path, env=self.env)
            trace = tmp_path / name
            return done, dispatchdbg.load(trace).info.environment["recorder"] if trace.exists() else None

    support.script(tmp_path, PROGRAM)
    return Machine()


def test_ranks_that_start_together_build_once_and_later_runs_need_no_compiler(machine):
    machine.compiler(f'sleep 2; cp {library.load().__file__} "$out"')
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda rank: machine.run(name=f"{rank}.arrow"), range(3)))
    assert [(done.stdout, recorder) for done, recorder in runs] == [("3.0\n", "native")] * 3
    assert sum(done.stderr.count(BUILDING) for done, _ in runs) == 1
    machine.env |= {"CXX": "", "PATH": ""}
    done, recorder = machine.run()
    assert (recorder, "warning" in done.stderr, machine.calls.read_text()) == ("native", False, "\n")


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        ("echo 'In file x:' >&2; echo 'x:1: error: too old' >&2; exit 1", "the compiler failed: x:1: error: too old"),
        ('echo nonsense > "$out"', "its self-test failed"),
    ],
)
def test_after_a_failed_build_the_mode_records_and_only_a_demand_builds_again(machine, work, cause):
    machine.compiler(work)
    for attempt in range(2):
        done, recorder = machine.run()
        assert (done.stdout, recorder, done.stderr.count(BUILDING)) == ("3.0\n", "python", 1 - attempt)
        assert "slower" in done.stderr and cause in done.stderr
    done, recorder = machine.run("--recorder", "native", name="demanded.arrow")
    assert (done.returncode, done.stdout, recorder) == (2, "", None)
    assert cause in done.stderr.splitlines()[-1] and "Traceback" not in done.stderr
    assert machine.calls.read_text() == "\n\n"


@pytest.mark.skipif(not shutil.which("c++"), reason="the missing compiler would be the cause")
def test_a_cache_that_cannot_be_written(machine, tmp_path):
    (tmp_path / "cache").touch()  # root could write to a folder, whatever its mode
    done, recorder = machine.run()
    assert (done.stdout, recorder) == ("3.0\n", "python")
    assert "cannot be written" in done.stderr and "XDG_CACHE_HOME" in done.stderr


def test_asking_for_the_mode_builds_nothing_and_warns_of_nothing(machine):
    machine.compiler("exit 1")
    done, recorder = machine.run("--recorder", "Python")
    assert (recorder, "warning" in done.stderr, machine.calls.exists()) == ("python", False, False)


def test_a_command_that_demands_it_fails_with_the_cause(machine, tmp_path):
    machine.env["CXX"] = "no-such-compiler"
    done = support.cli("run", "--recorder", "native", "--", "program.py", cwd=tmp_path, env=machine.env)
    assert done.returncode and not done.stdout
    assert "CXX names no-such-compiler" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [({"recorder": "c++"}, "use auto, native or python"), ({"recorder": "native", "sync": True}, "`sync` works on")],
)
def test_options_that_make_no_sense(path, options, message):
    with pytest.raises(dispatchdbg.UsageError, match=message):
        dispatchdbg.trace(path, **options)
