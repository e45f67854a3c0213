"""Real ranks, with gloo on loopback."""

import shutil
import sys

import pytest
import torch

import dispatchdbg
from dispatchdbg.analysis import ranks
from dispatchdbg.analysis.ranks.members import named
from dispatchdbg.model.findings import Conclusions, Finding
from tests import jobs, loopback, support
from tests.replaying import replay_here

HEALTHY = ["ddp", "scaled", "fsdp", "dtensor", "pipeline", "asynchronous"]
POISONED = {"ddp-nan": "gate", "fsdp-nan": "gate", "dtensor-nan": "gate", "pipeline-nan": "sender"}


def the_finding(*paths):
    report = dispatchdbg.bisect(*paths, replay=False)
    assert len(report.findings) == 1, report
    return report.findings[0]


@pytest.mark.parametrize("way", ["command", "module"])
def test_a_nan_on_one_of_four_ranks_is_traced_to_it(tmp_path, way):
    program, ours = jobs.HERE / "averaging.py", ["-m", "dispatchdbg", "run"]
    words = [*ours, "--", sys.executable, *loopback.torchrun(4)] if way == "command" else [*loopback.torchrun(4), *ours]
    done = support.python(*words, program, cwd=tmp_path, env=jobs.QUIET | {"POISON": "2"})
    assert (done.returncode, done.stdout.count("nan")) == (0, 8), done.stderr
    files = sorted(tmp_path.iterdir())
    assert [file.name for file in files[::2]] == [f"trace.rank{rank}.arrow" for rank in range(4)]
    for given in ([tmp_path], files, [tmp_path / "trace.rank*.arrow"]):
        finding = the_finding(*given)
        assert (finding.kind, finding.rank) == ("non-finite", 2)
        assert (finding.line, finding.evidence["spread_to"]) == (support.line_of(program), [0, 1, 3])
    if way == "command":
        assert done.stderr.count("error[") == 1 and "(rank 2, " in done.stderr
        return
    assert "next: dispatchdbg bisect 'trace.rank*.arrow'" in done.stderr
    alone = the_finding(tmp_path / "trace.rank0.arrow")
    assert alone.rank == 0 and "another rank may have made it" in alone.message and alone.file == str(program)
    (tmp_path / "trace.rank2.arrow").unlink()
    report = support.bisect(tmp_path, "--no-replay")
    (finding,) = report["findings"]
    assert "no trace of rank 2, of 4" in report["notes"]
    assert finding["evidence"]["ranks"] == [0, 1, 3] and "rank 2" in finding["help"][0]


def test_ddp_fsdp_dtensor_and_messages(tmp_path):
    program = jobs.HERE / "sharded.py"
    jobs.run_sharded(tmp_path, 2, [*HEALTHY, *POISONED, "disagreeing"], DEV="cpu")
    for name in HEALTHY:
        report = dispatchdbg.bisect(tmp_path / name, replay=False)
        assert [finding.kind for finding in report.findings] == ["race"] * (name == "asynchronous"), (name, report)
        for rank in range(2):
            found = replay_here(tmp_path / name / f"rank{rank}.arrow")
            assert (found.verdict, set(found.coverage.unchecked)) == ("clean", {"opaque"}), (name, found)
            assert found.coverage.matched == found.coverage.checked, (name, found)
    for name, marker in POISONED.items():
        finding = the_finding(tmp_path / name)
        assert (finding.rank, finding.line) == (1, support.line_of(program, marker)), name
        assert finding.evidence["spread_to"] == [0], name

    events = dispatchdbg.load(tmp_path / "asynchronous" / "rank0.arrow").events()
    (call,) = [event.details for event in events if event.op == "c10d.allgather_.default"]
    assert call.items() >= {"collective": "all_gather", "group": "0", "ranks": [0, 1], "sequence": 2}.items()
    finding = the_finding(tmp_path / "disagreeing")
    assert finding.line == support.line_of(program, "disagreeing")
    assert finding.evidence["calls"] == {"0": "all_reduce(float32[4], sum)", "1": "all_reduce(float32[4], max)"}

    assert support.bisect(tmp_path / "pipeline")["verdict"] == "clean"
    (tmp_path / "half").mkdir()
    for file in (tmp_path / "pipeline").glob("rank0*"):
        shutil.copy(file, tmp_path / "half")
    assert dispatchdbg.bisect(tmp_path / "half", replay=False).notes[0] == "no trace of rank 1, of 2"


def test_ranks_that_stop_because_another_did_are_not_blamed(tmp_path):
    program = jobs.HERE / "forked.py"
    support.python(program, tmp_path, env=jobs.QUIET)
    for name, kinds, rank in (("raises", "bad-input op-error", 1), ("leaves", "hang", 0), ("crashes", "crash", 1)):
        finding = the_finding(tmp_path / name)
        assert finding.kind in kinds.split(), finding
        assert (finding.line, finding.evidence["ranks"]) == (support.line_of(program, name), [rank]), finding
    assert the_finding(tmp_path / "leaves").evidence["absent"] == [1]


def test_ranks_are_named_in_runs():
    assert [named(ranks) for ranks in ([3], [1, 0], [0, 2, 3, 4, 9])] == ["rank 3", "ranks 0, 1", "ranks 0, 2-4, 9"]


def test_findings_that_name_no_op_come_last_whether_or_not_they_have_a_step(path):
    with dispatchdbg.trace(path):
        torch.ones(2)
    findings = [
        Finding("corrupted-tensor", "changed", step=3),
        Finding("device-fault", "one of several ops"),
        Finding("non-finite", "made NaN", index=0, step=4),
    ]
    found = ranks.combine([ranks.Member(dispatchdbg.load(path), Conclusions(findings=findings))])
    assert [finding.kind for finding in found.findings] == ["non-finite", "device-fault", "corrupted-tensor"]
