import importlib
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode

import dispatchdbg
from dispatchdbg.analysis import capturing
from dispatchdbg.record.core import budget
from dispatchdbg.record.hooks.front_end import FrontEnd
from tests import support
from tests.replaying import Spoiler, replay_here


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def steps_of(path):
    return sorted({event.step for event in dispatchdbg.load(path).events() if event.computes})


def train(model, steps, width=4, each=lambda step: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for step in range(steps):
        each(step)
        model(torch.randn(2, width)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_old_segments_are_dropped_and_the_rest_replay(path):
    batch, state, largest = torch.zeros(50_000), torch.zeros(()), 0
    with dispatchdbg.trace(path, max_size="16MB") as recording:
        for number in range(150):  # no optimizer
            batch.numpy()[:] = number
            state = state * 0.5 + batch[:].sum()
            largest = max(largest, size_of(path.parent))
    assert largest <= 16e6 and 2e6 < size_of(path.parent) <= 8e6  # the trace is written beside the journal
    assert "dropped to stay under max_size" in str(recording.report)
    trace, found = dispatchdbg.load(path), replay_here(path)
    assert trace.info.segments[0]["first"] > 0
    assert (found.verdict, found.coverage.matched) == ("clean", found.coverage.total)


def test_only_the_segment_of_a_fault_is_replayed(path, monkeypatch):
    monkeypatch.setattr(budget, "SEGMENT_BYTES", (1 << 20) - 1)
    x = torch.ones(4)
    with pytest.raises(IndexError), dispatchdbg.trace(path) as recording:
        for _ in range(3):
            x.neg()
            recording.step()
        x.exp()
        nn.functional.nll_loss(x[None], torch.tensor([9]))  # label
    report = dispatchdbg.bisect(path)
    assert [(finding.kind, finding.line) for finding in report.findings] == [
        ("bad-input", support.line_of(__file__, "label"))
    ]
    assert report.coverage.unchecked["in other segments"] > report.coverage.checked > 0


def test_the_last_of_the_disk_is_left_alone(path, monkeypatch, capsys):
    usage = budget.shutil.disk_usage(path.parent)
    monkeypatch.setattr(budget.shutil, "disk_usage", lambda _: usage._replace(total=1 << 40, free=1 << 30))
    with dispatchdbg.trace(path) as recording:
        total = sum(torch.ones(()) for _ in range(300))
    assert total == 300
    assert capsys.readouterr().err.count("warning") == 1
    assert "the disk is nearly full" in str(dispatchdbg.bisect(path, replay=False))
    assert recording.report.verdict == "inconclusive"


def test_a_state_that_does_not_fit_is_left_out_until_one_op_is_captured(path, capsys):
    # Spoiler would import it later, and `sitecustomize` would then freeze the model out of the recorder's sight.
    importlib.import_module("torch._dynamo")
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(12)))

    def run(**options):
        torch.manual_seed(0)
        with Spoiler("aten.sin.default"), dispatchdbg.trace(path, max_size="16MB", **options) as recording:
            for _ in range(2):
                for layer in model:
                    (layer.weight * 1).sin()
                recording.step()
        return replay_here(path)

    found = run()
    warning, *_, closing, _ = capsys.readouterr().err.splitlines()
    assert "does not fit in the trace" in warning and closing.endswith("with --spot-check or --shadow")
    assert size_of(path.parent) < 1e5
    assert (found.findings, set(found.coverage.unchecked)) == ([], {"with inputs that were not stored"})
    wanted = [event for event in dispatchdbg.load(path).events() if event.op == "aten.sin.default"][12 + 2]
    assert "--capture 1:aten.sin.default@3 --steps 1" in capturing.advice(dispatchdbg.load(path), wanted)
    found = run(capture=f"1:{wanted.index}")
    assert dispatchdbg.load(path).info.options["capture"] == "1:aten.sin.default@3"
    assert [(finding.kind, finding.step) for finding in found.findings] == [("unstable-result", 1)]
    assert found.coverage.checked == 1
    with pytest.raises(dispatchdbg.UsageError, match="cannot be found again in step 0"):
        run(capture=f"0:{wanted.index}")
    run(capture="5:sin")
    assert "nothing was captured" in capsys.readouterr().err


def test_weighing_the_state_leaves_other_threads_alone(path):
    done, errors = threading.Event(), []

    def fill_tuples():
        try:
            while not all(tuple(done.wait(1e-4) for _ in range(3))):
                pass
        except SystemError as error:
            errors.append(error)

    thread, batch = threading.Thread(target=fill_tuples), torch.ones(1 << 19)
    thread.start()
    with dispatchdbg.trace(path, max_size="16MB"):
        batch.sum()
    done.set()
    thread.join()
    assert not errors


def test_other_steps_run_with_the_front_end_off(path):
    modes = []
    with dispatchdbg.trace(path, steps="2,4-5") as recording:
        train(nn.Linear(4, 4), 8, each=lambda _: modes.append(FrontEnd.current.is_on_here()))
    assert steps_of(path) == [2, 4, 5]
    assert modes[1:] == [False, True, False, True, True, False, False]
    assert _get_current_dispatch_mode() is None
    assert "only steps 2,4-5 were recorded" in recording.report.notes
    found = replay_here(path)
    assert (found.verdict, found.coverage.matched) == ("clean", found.coverage.total)


def test_steps_by_hand_and_steps_never_reached(path):
    for steps, recorded in ((range(1, 3), [1, 2]), ([0, 3], [0, 3]), (9, [])):
        with dispatchdbg.trace(path, steps=steps) as recording:
            for _ in range(4):
                torch.ones(2)
                recording.step()
        assert steps_of(path) == recorded
    assert "no op that computes was recorded in steps 9" in recording.report.notes


@pytest.mark.parametrize(("only", "found"), [("tanh", 1), ("1", 1), (["addmm", "2"], 0)])
def test_only_narrows_the_shadow(path, only, found):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    with Spoiler("aten.tanh.default"), dispatchdbg.trace(path, shadow=True, only=only) as recording:
        model(torch.ones(2, 4))
    assert len(recording.report.findings) == found
    assert recording.report.coverage.unchecked["left out by `only`"]


@pytest.mark.parametrize("ignore", ["non-finite", "aten.log", "unit/test_long_runs.py:{}", "race,exp,other.py:{}"])
def test_ignore_mutes_a_kind_an_op_or_a_line(path, ignore):
    with dispatchdbg.trace(path, ignore=ignore.format(support.line_of(__file__, "muted"))) as recording:
        torch.tensor(-1.0).log().item()  # muted
    for report in (recording.report, dispatchdbg.bisect(path, replay=False)):
        assert len(report.findings) == ("race" in ignore)
        assert ("`ignore` muted 1 finding (non-finite)" in report.notes) != ("race" in ignore)


def test_the_shadow_stops_at_the_op(path):
    after = []
    stopping = dispatchdbg.trace(path, shadow=True, stop_on_finding=True)
    with pytest.raises(SystemExit), Spoiler("aten.exp.default"), stopping:
        after.append(torch.ones(3).exp())
    assert (after, stopping.report.findings[0].kind) == ([], "wrong-result")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"steps": "5-2"}, "use steps such as"),
        ({"max_size": "lots"}, "use a size"),
        ({"max_size": 1000}, "at least 16MB"),
        ({"capture": "mm"}, "use STEP:OP"),
        ({"capture": "3:mm", "steps": 4}, "outside steps"),
        ({"hang_timeout": 0}, "positive number"),
        ({"only": "mm"}, "needs `shadow`"),
        ({"light": True, "check_inputs": True}, "leaves out"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(dispatchdbg.UsageError, match=words):
        dispatchdbg.trace(**options)


ENDLESS = """
    import itertools, os, signal, time, torch
    signal.alarm(150)  # or a finding that never comes would hang the test
    batch, scores = torch.zeros(50_000), torch.ones(1, 4)
    for number in itertools.count():
        batch.numpy()[:] = number
        batch[:4].sum()
        (scores - 2 * (number == 30)).log().sum().item()  # culprit
        if os.path.exists("fill"):
            batch.numpy()[:] = -number
            batch.max()
        else:
            time.sleep(0.02)  # the first segment must outlast the watcher's start, on a busy machine too
"""


def start(folder, source, *flags):
    program = support.script(folder, source)
    command = [sys.executable, "-m", "dispatchdbg", "run", *flags, program]
    env = {**os.environ, "PYTHONPATH": str(support.ROOT)}
    return program, subprocess.Popen(command, cwd=folder, env=env, stderr=subprocess.PIPE, text=True)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_finding_is_printed_while_the_job_runs_and_its_segment_is_kept(tmp_path):
    program, process = start(tmp_path, ENDLESS, "--max-size", "32MB")
    with process:
        try:
            assert process.stderr.readline().startswith("error[non-finite]")
            (tmp_path / "fill").touch()
            wait_until(lambda: any(int(one.stem) > 12 for one in (tmp_path / "trace.journal").glob("0*")))
        finally:
            process.terminate()
        process.stderr.read()  # until the watcher has finished the trace
    trace = dispatchdbg.load(tmp_path / "trace.arrow")
    assert trace.info.segments[0]["segment"] == 0 and trace.info.segments[1]["segment"] > 1
    finding = dispatchdbg.bisect(trace.path, replay=False).findings[0]
    assert (finding.kind, finding.line) == ("non-finite", support.line_of(program))


def test_stop_on_finding_ends_the_job(tmp_path):
    done = support.cli("run", "--stop-on-finding", support.script(tmp_path, ENDLESS), cwd=tmp_path)
    assert done.returncode == 1
    assert "stop_on_finding ended the program" in done.stderr and "Traceback" not in done.stderr


STUCK = """
    import ctypes, signal, time, torch
    signal.alarm(150)
    time.sleep(1.5)  # the watcher first meets a journal with no event

    @torch.library.custom_op("demo::stuck", mutates_args=())
    def stuck(x: torch.Tensor) -> torch.Tensor:
        ctypes.PyDLL(None).pause()  # it holds the GIL, as a blocked call may

    stuck(torch.ones(3))  # culprit
"""


def test_a_hang_is_reported_and_shown_while_the_program_is_blocked(tmp_path):
    program, process = start(tmp_path, STUCK, "--hang-timeout", "0.5")
    with process:
        try:
            assert process.stderr.readline() == "error[hang]: demo.stuck did not finish in 0.5 s\n"
            assert "thread MainThread: in demo.stuck" in support.cli("show", tmp_path / "trace.arrow").stdout
        finally:
            process.send_signal(signal.SIGKILL)
        process.stderr.read()
    (finding,) = dispatchdbg.bisect(tmp_path / "trace.arrow", replay=False).findings
    assert (finding.kind, finding.line) == ("hang", support.line_of(program))


def test_a_kill_at_any_moment_leaves_every_op_that_had_begun():
    done = support.python("-m", "tests.kills", 10)
    assert done.stdout.startswith("10 of 10"), done.stderr
