"""`bisect --steps` and `--only`, several workers, and the finding that is shown early."""

import shutil
import subprocess
import sys
import time

import pytest
import torch

import dispatchdbg
from dispatchdbg.analysis import gaps
from dispatchdbg.analysis.scope import Scope
from dispatchdbg.model import machine
from dispatchdbg.model.findings import Conclusions, Finding, Related
from dispatchdbg.record.core import budget
from dispatchdbg.replay.ipc import client, peers
from dispatchdbg.replay.ipc.pool import Need, Pool
from dispatchdbg.report import early
from dispatchdbg.report.progress import Estimate
from tests import small_ops, support


def record(path):
    """Six steps. One call of `sin`, in step 3, is wrong in the run alone."""
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with small_ops.WrongOnce("cpu"), dispatchdbg.trace(path, recorder="python"):
        for step in range(6):
            model(torch.full((8, 8), 34.0 + step).sin()).square().mean().backward()
            optimizer.step()
    return dispatchdbg.load(path)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """In many segments."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(budget, "SEGMENT_BYTES", 0)
        trace = record(tmp_path_factory.mktemp("job") / "trace.arrow")
    assert len(trace.info.segments) >= 6
    return trace.path


@pytest.fixture
def cores(monkeypatch):
    """Sets how many are free, and gives the list of the workers that were started."""

    def have(count):
        started, real = [], client.Worker._start
        monkeypatch.setattr(machine, "core_limit", lambda: count)
        monkeypatch.setattr(machine, "idle_cores", lambda: count)
        monkeypatch.setattr(peers.Peers, "count", lambda _: 1)
        monkeypatch.setattr(client.Worker, "_start", lambda worker: started.append(worker) or real(worker))
        return started

    return have


def test_what_is_left_out_does_not_stand_in_the_way_of_clean(job):
    status, out, _ = support.in_process("bisect", job, "--steps", "0-2", "--steps", "5", "--only", "addmm,sin")
    assert status == 0 and "checked 12 of" in out
    assert out.endswith("left out at your request: all but steps 0-2,5; all but addmm,sin\n")


@pytest.mark.parametrize("scope", [{"steps": 5}, {"only": "addmm"}], ids=str)
def test_a_wrong_op_that_is_left_out_but_needed_stands_in_the_way_of_clean(path, scope):
    record(path)
    report = dispatchdbg.bisect(path, **scope)
    assert report.verdict == "inconclusive" and "aten.sin (step 3, " in str(report)
    assert dispatchdbg.bisect(path, **scope | {"steps": 2}).verdict == "clean"


def test_only_what_the_wanted_ops_depend_on_is_run(path):
    trace, scope = record(path), Scope("3", ["1"])
    (span,) = scope.spans(trace)
    names = [event.name for event in map(trace.event, sorted(scope.needed(trace, span))) if event.step == 3]
    assert names[:4] == ["aten.full", "aten.sin", "aten.addmm", "aten.tanh"] and names[-1] == "aten.tanh_backward"
    assert names.count("aten.mm") == 1  # and no gradient of a weight

    def narrow(checker):
        checker.scope, checker.needed = scope, scope.needed(trace, span)

    for queued in (True, False):
        checker, _ = small_ops.replayed(path, queued=queued, prepare=narrow)
        # The run's `sin` was wrong, so these ops had other inputs there, and must not be blamed.
        assert (checker.conclusions.findings, checker.conclusions.coverage.checked) == ([], 2)


def test_a_scope_that_names_nothing_is_not_clean(job):
    assert "it has steps 0 to 5" in str(report := dispatchdbg.bisect(job, steps=range(7, 9)))
    assert report.verdict == "inconclusive"
    assert "did you mean addmm?" in str(dispatchdbg.bisect(job, only="adm"))
    with pytest.raises(dispatchdbg.UsageError, match="use steps such as"):
        dispatchdbg.bisect(job, steps="3:4")


def test_a_finding_in_another_step_is_named_in_a_note():
    trace = support.ROOT / "traces/bad_label.arrow"
    assert dispatchdbg.bisect(trace, replay=False, steps=1).findings
    report = dispatchdbg.bisect(trace, replay=False, steps=0)
    assert not report.findings and any("leaves out a finding in step 1" in note for note in report.notes)


def test_segments_that_were_dropped_before_the_wanted_steps_do_not_matter(path):
    trace = record(path)
    first = next(event.index for event in trace.events() if event.step == 2)
    trace.info.segments = [{"segment": 1, "first": first, "last": len(trace) - 1}]
    trace.info.rows -= first
    for steps, matters in (("2-3", True), ("3-", False)):
        found = Conclusions(inconclusive_reasons=[gaps.dropped(trace)])
        Scope(steps).apply(trace, found)
        assert any("were dropped" in reason for reason in found.inconclusive_reasons) == matters


def test_several_workers_give_the_report_of_one(job, cores):
    reports = []
    for count in (1, 2):
        started = cores(count)
        reports.append(dispatchdbg.bisect(job).to_json())
        assert len(set(started)) == count
    assert reports[0] == reports[1] and [finding["step"] for finding in reports[0]["findings"]] == [3]


def test_traces_are_bisected_side_by_side(job, cores, tmp_path):
    for name in ("a", "b"):
        for suffix in (".arrow", ".values.arrow"):
            shutil.copy(job.with_suffix(suffix), tmp_path / f"{name}{suffix}")
    (tmp_path / "c.arrow").write_bytes(job.read_bytes()[:100])
    cores(2)
    report = dispatchdbg.bisect(tmp_path, steps=3)
    assert [(finding.step, finding.count) for finding in report.findings] == [(3, 2)]
    assert "c.arrow" in report.notes[0]


def test_a_worker_waits_for_memory_on_the_host_and_on_its_gpu(cores, monkeypatch):
    cores(8)
    monkeypatch.setattr(machine, "free_memory", lambda: 100)
    with Pool() as pool, pool.seat(Need(10, {0: 60})):
        assert not pool._fits(Need(10, {1: 1}))  # it is not yet known that there is a second GPU
        pool.report(2, {0: 100})
        fitting = [
            pool._fits(need) for need in (Need(10, {0: 40}), Need(10, {0: 41}), Need(10, {1: 500}), Need(91, {}))
        ]
        assert fitting == [True, False, True, False]


def test_cores_are_limited_by_quota_variable_and_other_bisects(tmp_path, monkeypatch):
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr(machine, "_groups", lambda root, _: [root])
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for quota, expected in (("max 100000", 16), ("450000 100000", 4), ("50000 100000", 1), ("1200000 100000", 12)):
        (tmp_path / "cpu.max").write_text(quota)
        assert machine.core_limit(tmp_path) == expected
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert machine.core_limit(tmp_path) == 3
    monkeypatch.setattr(peers.tempfile, "tempdir", str(tmp_path))
    source = "from dispatchdbg.replay.ipc.peers import Peers; held = Peers(); print(flush=True); input()"
    command, env = [sys.executable, "-c", source], {"TMPDIR": str(tmp_path), "PYTHONPATH": str(support.ROOT)}
    own = peers.Peers()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env) as other:
        other.stdout.readline()
        assert own.count() == 2
        other.kill()
    assert own.count() == 1
    own.close()


def test_the_first_finding_is_shown_early_and_not_on_stdout(job, monkeypatch):
    monkeypatch.setattr(early, "DELAY_S", 0)
    status, out, err = support.in_process("bisect", job, "--json")
    assert (status, out[0], err.count("error[unstable-result]: aten.sin")) == (1, "{", 1) and "withdrawn" not in err


@pytest.mark.parametrize(("related", "fate"), [([], "is withdrawn"), ([Related("symptom", "", 7)], "gives its cause")])
def test_an_early_finding_that_the_report_lacks_is_accounted_for(capsys, monkeypatch, related, fate):
    monkeypatch.setattr(early, "DELAY_S", 0)
    with early.announcing() as announcement:
        early.offer(Finding("non-finite", "a NaN", 7), lambda *_: None)
        while "a NaN" not in capsys.readouterr().err:
            time.sleep(0.01)
        announcement.account_for([Finding("race", "", 3, related=related)])
    assert fate in capsys.readouterr().err


def test_the_time_left_leaves_out_the_start():
    estimate = Estimate(1000)
    times = [(0, 0), (10, 5), (110, 7), (120, 60)]
    assert [estimate.left(*at) for at in times] == ["", "", "18 s left", "7 min left"]
