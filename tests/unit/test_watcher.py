"""The watcher: when it first looks at a journal, and that the program cannot see it."""

import shutil
import signal
import subprocess
import threading
from types import SimpleNamespace

import pytest

from dispatchdbg.record.watchdog import watcher
from dispatchdbg.store.paths import TracePaths
from dispatchdbg.store.processes import Process
from tests import support


@pytest.mark.parametrize(("segments", "looks"), [(0, False), (1, False), (2, True)])
def test_it_looks_early_once_a_segment_could_be_dropped(path, monkeypatch, segments, looks):
    paths = TracePaths.of(path)
    for number in range(segments):
        (paths.journal / f"{number:06}").mkdir(parents=True)
    pauses = iter([False] * 3)
    gone = SimpleNamespace(wait=lambda _: next(pauses, True))
    monkeypatch.setattr(watcher, "_FIRST_LOOK_S", 1e9)
    assert watcher._lasts(paths, gone, urgent=False) == looks


def test_a_journal_may_vanish_while_it_counts(path):
    paths, counts = TracePaths.of(path), set()

    def come_and_go():
        for _ in range(500):
            (paths.journal / "000000").mkdir(parents=True)
            shutil.rmtree(paths.journal)

    (program := threading.Thread(target=come_and_go)).start()
    while program.is_alive():
        counts.add(watcher._segment_count(paths))
    assert counts <= {0, 1}


REAPING = """
    import ctypes, os, signal, dispatchdbg
    signal.alarm(60)
    signal.signal(signal.SIGCHLD, lambda *_: print("SIGCHLD"))
    ctypes.CDLL(None).prctl(36, ctypes.c_ulong(1))  # it adopts orphans, as a supervisor does
    with dispatchdbg.trace() as recording:
        watcher = recording._session._watcher._process
        try:
            os.wait()
        except ChildProcessError:
            print(watcher.is_running())
    os.system("true")
"""


def test_it_is_no_child_of_the_program(tmp_path):
    done = support.python(support.script(tmp_path, REAPING), cwd=tmp_path)
    assert done.stdout.split() == ["True", "SIGCHLD"], done.stderr


def test_a_reused_pid_gets_no_signal():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        process = Process.of(child.pid)
        process._replace(started=process.started - 1).send_signal(signal.SIGKILL)
        process.send_signal(signal.SIGTERM)
        assert child.wait() == -signal.SIGTERM
