"""Two GPUs in one process. On a machine with one, they are two contexts on it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import dispatchdbg
from tests import support
from tests.gpu import pair


@pytest.fixture(scope="session")
def two(tmp_path_factory):
    """The environment for that."""
    if torch.cuda.device_count() != 1:
        return {}
    if not shutil.which("cc") or "CUDA_VISIBLE_DEVICES" in os.environ:
        pytest.skip("needs two GPUs, or a C compiler and CUDA_VISIBLE_DEVICES unset")
    return pair.two_contexts(tmp_path_factory.mktemp("pair"))


class Run:
    def __init__(self, folder, env, program, *flags, healthy=False):
        self.path, self.env = folder / "trace.arrow", env | {"HEALTHY": "1" if healthy else ""}
        self.words = [pair.PROGRAMS, *program.split()]
        self.done = support.cli("run", "-o", self.path, *flags, *self.words, env=self.env)
        print(self.done.stdout, self.done.stderr[-5000:])
        assert "recording stopped" not in self.done.stderr

    def bisect(self, *flags, env=None):
        done = support.cli("bisect", self.path, "--json", *flags, env=env or self.env)
        print(done.stdout, done.stderr)
        return json.loads(done.stdout)

    def finding(self, *flags):
        (finding,) = self.bisect(*flags)["findings"]
        return finding

    def events(self):
        return list(dispatchdbg.load(self.path).events())


def line(marker):
    return support.line_of(pair.PROGRAMS, marker)


def lines(finding):
    return {place["role"]: place["line"] for place in finding["related"]}


@pytest.mark.parametrize(
    ("program", "flags"),
    [
        *(("split", flags) for flags in ("", "--shadow", "--check-inputs --stress")),
        *((f"race {kind}", "") for kind in ("staging", "source", "target", "relayed")),
        *(("data_parallel", flags) for flags in ("", "--check-inputs", "--shadow")),
        *((name, "") for name in ("only_the_second", "graph", "nccl_by_hand", "compiled", "fault_before_a_copy op")),
        ("graph", "--shadow"),
        ("exchange_after_a_fault", ""),
        ("transformer", ""),
    ],
)
def test_a_healthy_program_runs_unchanged_and_is_clean(tmp_path, two, program, flags):
    run = Run(tmp_path, two, program, *flags.split(), healthy=True)
    plain = support.python(*run.words, env=run.env)
    assert plain.returncode == 0, plain.stderr
    assert (run.done.returncode, run.done.stdout) == (0, plain.stdout)
    assert "dispatchdbg: warning" not in run.done.stderr
    fused = {"graph": "graph_replay", "compiled": "compiled_region"}.get(program)
    report = run.bisect(*(["--ignore", fused] if fused else []))
    assert report["verdict"] == "clean", report["notes"]
    assert set(report["coverage"]["unchecked"]) <= {"opaque", "that never ran"}
    assert not [note for note in report["notes"] if "drifts" in note or "may race" in note]
    ran = [one for one in run.events() if one.computes and one.device != "cpu" and not one.details.get("captured")]
    assert {one.progress for one in ran} == {"finished"}
    assert all(ref.digest for one in ran for ref in one.outputs if one.role == "compute" and ref.device != "cpu")


@pytest.mark.parametrize(
    ("program", "flags", "kind", "op", "marker"),
    [
        ("split token", "", "bad-input", "aten.embedding.default", "token"),
        ("split label", "", "bad-input", "aten.nll_loss_forward.default", "label"),
        ("split label", "--light", "device-fault", "aten.nll_loss_forward.default", "label"),
        ("split nan", "", "non-finite", "aten.sqrt.default", "nan"),
        ("fault_before_a_copy op", "--light", "device-fault", "aten.gather.default", "gather"),
        ("exchange_after_a_fault", "--light", "device-fault", "aten.gather.default", "before-exchange"),
        ("graph", "", "bad-input", "aten.gather.default", "graph"),
        ("data_parallel", "", "non-finite", "aten.div.Tensor", "root"),
        ("compiled", "--light", "device-fault", "triton.", "compiled"),
        ("compiled", "", "bad-input", "aten.index.Tensor", "compiled"),
    ],
)
def test_a_fault_on_one_is_one_finding(tmp_path, two, program, flags, kind, op, marker):
    finding = Run(tmp_path, two, program, *flags.split()).finding()
    assert (finding["kind"], finding["line"]) == (kind, line(marker))
    assert finding["op"].startswith(op)


def test_a_copy_that_waited_is_not_blamed_for_a_launch_that_is_no_op(tmp_path, two):
    finding = Run(tmp_path, two, "fault_before_a_copy unseen").finding()
    assert (finding["kind"], finding["op"], finding["evidence"]["device"]) == ("device-fault", None, "cuda:1")
    assert (lines(finding)["after"], lines(finding)["before"]) == (line("gather"), line("copy-after-fault"))


def test_a_wrong_kernel_is_replayed_and_reproduced_on_its_own_gpu(tmp_path, two):
    run = Run(tmp_path, two, "wrong_kernel")
    finding = run.finding("--import", pair.PROGRAMS)
    assert (finding["kind"], finding["line"]) == ("wrong-result", line("wrong-kernel"))
    folder = tmp_path / "repro"
    support.cli("repro", run.path, "--op", finding["index"], "--import", pair.PROGRAMS, "-o", folder, env=run.env)
    (script,) = folder.glob("*.py")
    assert 'DEVICE = "cuda:1"' in script.read_text()
    statuses = [support.python(script, pair.PROGRAMS, env=two | {"HEALTHY": flag}).returncode for flag in ("", "1")]
    assert statuses == [1, 0]


@pytest.mark.parametrize("kind", ["staging", "source", "target", "relayed"])
def test_a_race_around_a_copy_between_them(tmp_path, two, kind):
    finding = Run(tmp_path, two, f"race {kind}").finding("--no-replay")
    named = (finding["kind"], lines(finding)["conflict"], finding["line"])
    assert named == ("race", line(f"{kind}-first"), line(f"{kind}-then"))
    assert f"current_stream({int(kind in ('staging', 'target'))}).wait_stream" in finding["help"][0]


@pytest.mark.parametrize("launch", ["op", "unseen"])
def test_a_hang_is_not_blamed_on_the_copy_that_waits_for_it(tmp_path, two, launch):
    command = [sys.executable, "-m", "dispatchdbg", "run", "--hang-timeout", "10", pair.PROGRAMS, "stuck", launch]
    env = {**os.environ, "PYTHONPATH": str(support.ROOT), **two}
    with subprocess.Popen(command, cwd=tmp_path, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            live = next(text for text in process.stderr if text.startswith("error[hang]"))
        finally:
            process.kill()
        print(live, process.stderr.read())
    (finding,) = dispatchdbg.bisect(tmp_path / "trace.arrow", replay=False).to_json()["findings"]
    if launch == "op":
        assert (finding["message"], finding["line"]) == ("demo.slow did not finish in 10 s on cuda:1", line("slow"))
    else:
        assert (finding["kind"], finding["op"], lines(finding)["after"]) == ("hang", None, line("slow"))


def test_the_trace_is_written_though_a_gpu_stays_busy_after_the_other_died(tmp_path, two):
    run = Run(tmp_path, two, "stranded")
    info = dispatchdbg.load(run.path).info
    assert (run.done.returncode, info.state, info.device_errors) == (0, "ended", {"cuda:1": "pretended"})
    assert [event.progress for event in run.events() if event.op == "aten.neg.default"] == ["finished", "queued"]
    assert not list(Path("/dev/shm").glob(f"*{info.run}*"))


def test_backward_ops_of_replicas_have_their_own_forward_lines(tmp_path, two):
    events = Run(tmp_path, two, "data_parallel", healthy=True).events()
    backward = [event for event in events if event.phase == "backward" and event.computes]
    assert {event.line for event in backward if event.op == "aten.mm.default"} == {line("inner"), line("outer")}
    assert {event.line for event in backward if event.op in ("aten.sin.default", "aten.cos.default")} == {line("loss")}
    forward = {event.index: event for event in events}
    assert all(forward[event.forward].device == event.device for event in backward if event.op == "aten.mm.default")


def test_guard_pages_and_a_replay_on_one_gpu_accuse_nothing(tmp_path, two):
    run = Run(tmp_path, two, "split", healthy=True)
    assert run.bisect("--memory")["verdict"] == "clean"
    report = run.bisect(env={"CUDA_VISIBLE_DEVICES": "0"})
    assert (report["verdict"], report["coverage"]["unchecked"]) == ("clean", {})
