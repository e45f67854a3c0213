"""The generic back end, on a device of pure Python."""

import json

import pytest

import dispatchdbg
from dispatchdbg.replay.bisect import investigate
from dispatchdbg.replay.ipc.client import Worker
from tests import support
from tests.replaying import replay_here

JOBS = support.ROOT / "tests" / "toy_jobs.py"
MODES = ("plain", "sync", "shadow")


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    done = support.python("-m", "tests.toy_jobs", cwd=folder)
    assert done.returncode == 0, done.stderr
    assert "recording stopped" not in done.stderr
    return folder, json.loads(done.stdout)


def places(report):
    return [(finding["kind"], finding["op"].split(".")[1], finding["line"]) for finding in report["findings"]]


def test_every_mode_on_a_second_device(jobs, monkeypatch):
    folder, outcomes = jobs
    wrong = [("wrong-result", "tanh", support.line_of(JOBS, "wrong"))]
    for mode in MODES:
        healthy = outcomes[f"healthy-{mode}"]
        assert healthy["result"] == outcomes["untraced"] and not healthy["recorded"]["findings"]
        replayed = healthy["replayed"]
        assert (replayed["findings"], replayed["doubts"], replayed["coverage"]["unchecked"]) == ([], [], {})
        assert mode == "plain" or replayed["coverage"]["matched"] == replayed["coverage"]["checked"] > 10
        assert places(outcomes[f"wrong-{mode}"]["replayed"]) == wrong
    assert outcomes["healthy-shadow"]["recorded"]["verdict"] == "clean"
    assert places(outcomes["wrong-shadow"]["recorded"]) == wrong

    fatal = [("device-fault", "cos", support.line_of(JOBS, "fatal"))]
    for name in ("fatal-sync", "fatal-shadow", "fatal-sync-bare"):
        report = outcomes[name]["recorded"]
        assert places(report) == fatal, report
        assert report["findings"][0]["message"] == "aten.cos killed toy:0: toy: page fault"
    unsynchronized = outcomes["fatal-plain"]["recorded"]  # the error surfaced on an innocent line
    assert unsynchronized["verdict"] == "inconclusive" and "use --sync" in unsynchronized["notes"][0]

    # The replay finds the op that the recording could not.
    monkeypatch.setenv("FAULT", "fatal")
    monkeypatch.setenv("PYTHONPATH", str(support.ROOT))
    trace = dispatchdbg.load(folder / "fatal-plain.arrow")
    with Worker(trace.path, None, ["tests.toy_device"]) as worker:
        assert places(investigate(trace, worker)[0].to_json()) == fatal
    # Where the device is absent, as in this process, its digests convict the kernel.
    assert places(replay_here(folder / "wrong-sync.arrow").to_json()) == wrong
