"""Journals on a cluster's file system, where `flock` is local to a node or missing."""

import errno
import fcntl
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest

import dispatchdbg
from dispatchdbg.store import liveness, processes
from dispatchdbg.store.locks import exclusively
from tests import support

NO_FLOCK = """
    import errno, fcntl

    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    fcntl.flock = flock
"""
BLOCKED = """
    import sys, torch, dispatchdbg
    library = torch.library.Library("demo", "DEF")
    library.define("blocked(Tensor x) -> Tensor")
    library.impl("blocked", lambda x: print(watcher, flush=True) or sys.stdin.read(), "CPU")
    with dispatchdbg.trace(sys.argv[1]) as recording:
        watcher = recording._session._watcher._process.pid
        torch.ops.demo.blocked(torch.ones(2))
"""


def refuse(*_):
    raise OSError(errno.ENOLCK, "No locks available")


def become_another_machine(patch):
    patch.setattr(fcntl, "flock", lambda *_: None)
    patch.setattr(socket, "gethostname", lambda: "login-node")
    patch.setattr(processes, "_pid_space", lambda: "abc")


def start(path, source):
    command = [sys.executable, support.script(path.parent, source), path]
    env = {**os.environ, "PYTHONPATH": str(support.ROOT)}
    return subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def test_only_the_writers_machine_finishes_a_journal(path, monkeypatch):
    journal, copy = path.with_suffix(".journal"), path.parent / "copy"
    with start(path, BLOCKED) as program:
        watcher = int(program.stdout.readline())
        with monkeypatch.context() as patch:
            become_another_machine(patch)
            info = dispatchdbg.load(path).info
            assert info.state == "live" and "may not be visible from here" in info.notes[0]
            with dispatchdbg.trace(path) as second:
                assert second.path != path
        os.kill(watcher, signal.SIGKILL)
        program.kill()
    shutil.copytree(path.parent, copy)
    with monkeypatch.context() as patch:
        become_another_machine(patch)
        patch.setattr(liveness, "_LISTEN_S", 0.1)
        for trace in (path, copy / path.name):
            report = dispatchdbg.bisect(trace, replay=False)
            assert [finding.kind for finding in report.findings] == ["crash"]
            assert "cannot be proven from here" in report.notes[0] and trace.with_suffix(".journal").exists()
    monkeypatch.setattr(fcntl, "flock", refuse)
    assert dispatchdbg.load(path).info.state == "died" and not journal.exists()


def test_with_no_flock_at_all(path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", refuse)
    waiting = """
    import sys, dispatchdbg
    with dispatchdbg.trace(sys.argv[1]):
        print(flush=True)
        sys.stdin.read()
    """
    with start(path, NO_FLOCK + waiting) as program:
        program.stdout.readline()
        assert dispatchdbg.load(path).info.state == "live"
        with dispatchdbg.trace(path) as second:
            assert second.path != path
        assert dispatchdbg.load(second.path).info.state == "ended"
        program.kill()
        assert b"the process died" in program.stderr.read()
    assert not path.with_suffix(".journal").exists()


@pytest.mark.parametrize("is_stale", [False, True])
def test_the_mutex_admits_one_at_a_time_and_outlives_its_holder(tmp_path, is_stale):
    folder, inside, counts = tmp_path / "mutex", [], []
    if is_stale:
        folder.mkdir()
        (folder / str(processes.Process.of(os.getpid())._replace(started=1))).touch()

    def enter():
        with exclusively(folder):
            inside.append(None)
            time.sleep(0.005)
            counts.append(len(inside))
            inside.pop()

    crowd = [threading.Thread(target=enter) for _ in range(8)]
    [thread.start() for thread in crowd], [thread.join() for thread in crowd]
    assert counts == [1] * 8 and not folder.exists()
