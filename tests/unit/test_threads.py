"""Python threads that start under the trace."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import dispatchdbg
from dispatchdbg.record.core import recorder
from tests.replaying import replay_here


def test_threads_are_recorded_and_their_random_draws_replay(path):
    together = threading.Barrier(4)  # or one worker may take every task

    def draw(_):
        together.wait()
        return [torch.randn(20_000).exp() for _ in range(10)]

    with dispatchdbg.trace(path), ThreadPoolExecutor(4, "drawer") as pool:
        list(pool.map(draw, range(4)))
    names = {event.thread for event in dispatchdbg.load(path).events()}
    assert len(names) > 1 and all(name.startswith("drawer") for name in names)
    found = replay_here(path)
    assert (found.verdict, found.coverage.matched) == ("clean", 80)


def test_a_fault_in_a_thread_is_found_on_its_line(path):
    def work():
        torch.zeros(2).log().sum().mul(0).item()

    with dispatchdbg.trace(path) as recording, ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()
    assert [(one.op, one.line) for one in recording.report.findings] == [
        ("aten.log.default", work.__code__.co_firstlineno + 1)
    ]


def test_backward_ops_get_the_lines_of_their_own_threads(path):
    """Each thread numbers its autograd nodes from 0, and one that has ended leaves its id to the next."""
    x, results = torch.rand(3, requires_grad=True), []
    works = [
        lambda: results.append(x.sin().tanh()),
        lambda: results.append(x.cos().sigmoid()),
    ]
    with dispatchdbg.trace(path):
        for work in works:
            thread = threading.Thread(target=work)
            thread.start()
            thread.join()
        torch.autograd.backward(results, [torch.ones(3)] * 2)
    lines = {event.name: event.line for event in dispatchdbg.load(path).events() if event.phase == "backward"}
    first, second = (work.__code__.co_firstlineno for work in works)
    expected = {"aten.tanh_backward": first, "aten.cos": first, "aten.sigmoid_backward": second, "aten.sin": second}
    assert {name: lines[name] for name in expected} == expected


def test_threads_that_run_the_same_ops_keep_their_own_forward_ops(path):
    both = threading.Barrier(2)

    def work():
        y = torch.rand(3, requires_grad=True).sin().sum()
        both.wait()
        y.backward()

    with dispatchdbg.trace(path):
        threads = [threading.Thread(target=work) for _ in range(2)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    trace = dispatchdbg.load(path)
    links = [(one.thread, trace.event(one.forward).thread) for one in trace.events() if one.name == "aten.cos"]
    assert sorted(links) == sorted((thread.name, thread.name) for thread in threads)


def test_a_backward_thread_that_gets_an_ended_ones_id_does_not_get_its_forward_ops(path):
    """As autograd's own thread may under DataParallel, whose replicas have new threads in each step."""
    x, results, threads, done = torch.rand(3, requires_grad=True), [], [], threading.Event()

    def start(work):
        threads.append(threading.Thread(target=work))
        threads[-1].start()

    with dispatchdbg.trace(path):
        start(lambda: results.append(x.sin().sum()))
        threads[0].join()
        time.sleep(0.1)  # until the system has its stack back
        start(lambda: done.wait() and results[1].backward())
        start(lambda: results.append(x.sin().sum()))
        threads[2].join()
        done.set()
        threads[1].join()
    trace = dispatchdbg.load(path)
    (backward,) = (one for one in trace.events() if one.name == "aten.cos")
    assert trace.event(backward.forward).thread == threads[2].name


def test_a_thread_that_outlives_the_trace_goes_on_unrecorded(path, capsys):
    busy, stop = threading.Event(), threading.Event()

    def count():
        total, steps = torch.zeros(()), 0
        while not stop.is_set():
            total, steps = total + 1, steps + 1
            busy.set()
        return total.item() == steps

    with ThreadPoolExecutor(1) as pool:
        with dispatchdbg.trace(path):
            counted = pool.submit(count)
            busy.wait()
        busy.clear()
        busy.wait()
        stop.set()
        assert counted.result()
    assert {event.status for event in dispatchdbg.load(path).events()} == {"returned"}
    assert "warning" not in capsys.readouterr().err
    assert sorted(file.name for file in path.parent.iterdir()) == ["trace.arrow", "trace.values.arrow"]


def test_a_thread_stuck_in_an_op_does_not_hold_up_the_end(path, monkeypatch):
    monkeypatch.setattr(recorder, "PATIENCE_S", 0.01)
    inside, release = threading.Event(), threading.Event()
    library = torch.library.Library("stuck", "FRAGMENT")
    library.define("wait(Tensor x) -> Tensor")
    library.impl("wait", lambda x: (inside.set(), release.wait(), x + 1)[2], "CPU")
    with ThreadPoolExecutor(1) as pool:
        with dispatchdbg.trace(path) as recording:
            result = pool.submit(torch.ops.stuck.wait, torch.ones(1))
            inside.wait()
        release.set()
        assert result.result() == 2
    assert any("still inside an op" in note for note in recording.report.notes)


def test_the_references_own_thread_is_not_recorded(path):
    lstm = torch.nn.LSTM(3, 3)
    with dispatchdbg.trace(path, shadow=True):
        lstm(torch.ones(2, 3))[0].sum().backward()
    assert set(dispatchdbg.load(path).table["thread"].to_pylist()) == {"MainThread"}


def test_a_thread_that_gets_an_ended_ones_id_has_its_own_name_and_random_state(path):
    with dispatchdbg.trace(path):
        for number in range(6):
            worker = threading.Thread(target=lambda: torch.dropout(torch.ones(64), 0.5, True), name=f"worker{number}")
            worker.start()
            worker.join()
            time.sleep(0.02)  # its id is free only once the system's thread has gone too
    drawn = [event.thread for event in dispatchdbg.load(path).events() if event.op == "aten.bernoulli_.float"]
    assert drawn == [f"worker{number}" for number in range(6)]
    assert replay_here(path).verdict == "clean"
