"""`dispatchdbg run -- COMMAND`, and the file that each process gets."""

import os
import pty
import signal
import socket
import subprocess
import sys

import pytest
import torch

import dispatchdbg
from dispatchdbg.model.identity import Identity
from dispatchdbg.store.naming import Template
from tests import support

SERVER = """
    import multiprocessing as mp, os, subprocess, sys, threading
    import sitecustomize, torch

    class Items(torch.utils.data.Dataset):
        def __init__(self):
            self.data = torch.arange(2.0)

        def __len__(self):
            return 2

        def __getitem__(self, item):
            return self.data[item].tan()

    def work(name):
        getattr(torch.ones(2), name)()
        if name == "cos":
            torch.ones(2) @ torch.ones(3)  # culprit

    def in_worker(method, name):
        worker = mp.get_context(method).Process(target=work, args=(name,))
        worker.start()
        worker.join()

    if __name__ == "__main__":
        print(sitecustomize.OWNER, [folder for folder in sys.path if "startup" in folder])
        in_worker("fork", "sin")
        first = threading.Thread(target=work, args=("exp",))
        first.start()
        first.join()
        in_worker("fork", "cos")
        in_worker("spawn", "tanh")
        for method in ("fork", "spawn"):
            list(torch.utils.data.DataLoader(Items(), num_workers=1, multiprocessing_context=method))
        subprocess.run([sys.executable, "-c", "pass"])
        os.chdir("/")
        torch.ones(2).log() + torch.ones(3)  # last
"""


def test_each_process_that_runs_ops_gets_a_trace_and_loader_workers_do_not(tmp_path):
    program, out = support.script(tmp_path, SERVER), tmp_path / "out"
    support.script(tmp_path, "OWNER = 'theirs'", "sitecustomize.py")
    env = {"PYTHONPATH": os.pathsep.join([str(support.ROOT), str(tmp_path)])}
    done = support.cli("run", "--light", "-o", "out/t.arrow", "--", sys.executable, program, cwd=tmp_path, env=env)
    assert (done.returncode, done.stdout) == (1, "theirs []\n"), done.stderr
    traces = [dispatchdbg.load(path) for path in out.iterdir()]
    marks = {f"aten.{name}.default": name for name in ("sin", "cos", "tanh", "exp", "log", "tan")}
    seen = [sorted({marks[op] for op in trace.table["op"].to_pylist() if op in marks}) for trace in traces]
    assert sorted(seen) == [["cos"], ["exp", "log"], ["sin"], ["tanh"]]
    assert {(trace.info.state, trace.info.options["light"]) for trace in traces} == {("ended", True)}
    lines = {finding.line for finding in dispatchdbg.bisect(out).findings}
    assert lines == {support.line_of(program), support.line_of(program, "last")}
    assert "in 4 traces; 2 findings" in done.stderr
    assert f"{os.sep}record{os.sep}" not in done.stderr.rpartition("Traceback")[2]


def test_recording_nothing_is_said_loudly_and_the_status_is_the_commands(tmp_path):
    done = support.cli("run", "--", sys.executable, "-c", "import sys; sys.exit(7)", "--", cwd=tmp_path)
    assert (done.returncode, list(tmp_path.iterdir())) == (7, [])
    assert "NOTHING WAS RECORDED" in done.stderr


def test_a_schedulers_signal_reaches_the_command(tmp_path):
    program = "import sys; print(flush=True); sys.stdin.read()"
    command = [sys.executable, "-m", "dispatchdbg", "run", "-o", tmp_path / "t", "--", sys.executable, "-c", program]
    with subprocess.Popen(command, cwd=support.ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as launcher:
        launcher.stdout.readline()
        launcher.terminate()
        assert launcher.wait() == 128 + signal.SIGTERM


COUNTING = """
    import os, signal, sys, time
    seen, told = os.pipe()
    os.set_blocking(told, False)
    signal.set_wakeup_fd(told)  # a byte for each delivery
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    print("ready", flush=True)
    while line := sys.stdin.readline().strip():
        received = os.read(seen, 1)
        time.sleep(0.2)
        os.write(told, b"\\0")
        print("got", line, *received, *os.read(seen, 9)[:-1], flush=True)
"""
# Makes the terminal on stdin that of a new session, as a login does.
LOGIN = "import os, sys; os.login_tty(0); os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"


@pytest.mark.parametrize("how", [["--", sys.executable], ["--bisect"]])
def test_a_signal_arrives_once_however_it_was_sent(tmp_path, how):
    ours, theirs = pty.openpty()
    words = ["-m", "dispatchdbg", "run", "-o", tmp_path / "t.arrow", *how, support.script(tmp_path, COUNTING)]
    launcher = subprocess.Popen([sys.executable, "-c", LOGIN, *words], cwd=support.ROOT, stdin=theirs)
    os.close(theirs)
    senders = {
        "group": (signal.SIGTERM, lambda number: os.killpg(launcher.pid, number)),
        "alone": (signal.SIGTERM, launcher.send_signal),
        "keyboard": (signal.SIGINT, lambda _: os.write(ours, b"\x03")),
        "interrupt": (signal.SIGINT, launcher.send_signal),
    }
    with launcher, os.fdopen(ours) as terminal:
        try:
            assert terminal.readline() == "ready\n"
            for name, (number, send) in senders.items():
                send(number)
                os.write(ours, f"{name}\n".encode())
                assert next(line for line in terminal if "got" in line).split()[1:] == [name, str(number.value)]
        finally:
            os.killpg(launcher.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--", "no-such-launcher"], "there is no such command"),
        (["sh", "-c", "true"], "dispatchdbg run -- sh"),
        (["-o", "{node}.arrow", "--", "true"], "not {node}"),
        (["-o", f"{__file__}/{{rank}}.arrow", "--", "true"], "Not a directory"),
    ],
)
def test_commands_that_cannot_work(tmp_path, words, cause):
    done = support.cli("run", *words, cwd=tmp_path)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("output", "me", "name"),
    [
        ("t.arrow", Identity(), "t.arrow"),
        ("t.arrow", Identity(0, 1), "t.arrow"),
        ("t.arrow", Identity(3, 4, restart=2), "t.rank3.restart2.arrow"),
        ("{job}-{rank}.arrow", Identity(3, 4, job="a/b"), "a_b-3.arrow"),
        ("{host}.arrow", Identity(3, 4), f"{socket.gethostname()}.rank3.arrow"),
        ("{pid}.arrow", Identity(3, 4, restart=2), "{pid}.arrow"),
    ],
)
def test_names(output, me, name):
    assert Template(output).for_process(me, shared=True).trace.name == name.format(pid=os.getpid())


def test_a_folder_with_a_field_is_made(tmp_path, monkeypatch):
    for name, value in {"SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "8", "SLURM_JOB_ID": "77"}.items():
        monkeypatch.setenv(name, value)
    with dispatchdbg.trace(tmp_path / "{job}" / "{rank}.arrow") as recording:
        torch.ones(1)
    assert recording.path == tmp_path / "77" / "5.arrow"
    assert dispatchdbg.bisect(tmp_path, replay=False).notes[0] == "no trace of ranks 0-4, 6, 7, of 8"


CROWD = """
    import multiprocessing as mp, torch, dispatchdbg
    from dispatchdbg.record import attachment, recording

    def work(number):
        together.wait()
        with dispatchdbg.trace("same.arrow"):
            torch.full((1,), number).neg()
            together.wait()

    together = mp.get_context("fork").Barrier(6, timeout=300)
    crowd = [mp.get_context("fork").Process(target=work, args=(number,)) for number in range(6)]
    [worker.start() for worker in crowd], [worker.join() for worker in crowd]
    print([worker.exitcode for worker in crowd])
"""


def test_processes_given_one_path_at_one_moment_each_get_a_whole_trace(tmp_path):
    done = support.python(support.script(tmp_path, CROWD), cwd=tmp_path)
    assert (done.stdout, done.stderr.count("belongs to another process")) == (f"{[0] * 6}\n", 5), done.stderr
    files = sorted(tmp_path.glob("same*"))
    traces = [dispatchdbg.load(file) for file in files if "values" not in file.name]
    assert len(files) == 12 and all(trace.values() for trace in traces)
    assert sorted(next(trace.events()).arguments["fill_value"] for trace in traces) == list(range(6))
