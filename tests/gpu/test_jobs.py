"""Ranks and threads. Ranks share a GPU if there are too few."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import dispatchdbg
from tests import jobs, support
from tests.replaying import replay_here


def assert_each_replays_clean(folder):
    report = dispatchdbg.bisect(folder, replay=False)
    assert not report.findings, str(report)
    for path in folder.glob("rank?.arrow"):
        found = replay_here(path)
        assert (found.verdict, set(found.coverage.unchecked) - {"opaque"}) == ("clean", set()), (path, found)


def assert_traced_to_rank_1(folder, marker):
    report = dispatchdbg.bisect(folder, replay=False)
    line = support.line_of(jobs.HERE / "sharded.py", marker)
    assert [(finding.rank, finding.line) for finding in report.findings] == [(1, line)], str(report)


def test_nccl(tmp_path):
    names = ["ddp", "scaled", "fsdp", "dtensor"]
    jobs.run_sharded(tmp_path, 1, names, DEV="cuda", BACKEND="nccl")
    for name in names:
        assert_each_replays_clean(tmp_path / name)
    details = [event.details for event in dispatchdbg.load(tmp_path / "ddp" / "rank0.arrow").events()]
    assert [one["ranks"] for one in details if one.get("collective") == "all_reduce"] == [[0]] * 3


def test_nccl_between_two_ranks(tmp_path):
    healthy, faulty = ["ddp", "scaled", "fsdp", "dtensor", "pipeline"], ["ddp", "fsdp", "dtensor", "pipeline"]
    jobs.run_sharded(tmp_path, 2, [*healthy, *(f"{name}-nan" for name in faulty)], DEV="cuda", BACKEND="nccl")
    for name in healthy:
        assert_each_replays_clean(tmp_path / name)
    for name in faulty:
        assert_traced_to_rank_1(tmp_path / f"{name}-nan", "sender" if name == "pipeline" else "gate")


@pytest.mark.parametrize("name", ["all_reduce", "reduce", "all_gather", "reduce_scatter"])
@pytest.mark.parametrize("value", [1, -1])
def test_a_nan_is_followed_through_nccl_in_one_process(path, name, value):
    with dispatchdbg.trace(path):
        sent, received = torch.full((4,), value, device="cuda").sqrt(), torch.empty(4, device="cuda")
        getattr(torch.cuda.nccl, name)([sent], received if name == "reduce" else [received])
        torch.cuda.nccl.broadcast([received])
        received.sum().item()
    launched = [event.op for event in dispatchdbg.load(path).events() if event.kind == "launch"]
    assert launched == [f"cuda.nccl_{name}", "cuda.nccl_broadcast"]
    report = dispatchdbg.bisect(path, replay=False)
    assert [finding.op for finding in report.findings] == ["aten.sqrt.default"] * (value < 0), str(report)


def communicator(name=b"torch.cuda.nccl.Communicator"):
    """What torch.cuda.nccl.init_rank gives. In torch 2.11 on Python 3.12, that raises SystemError."""
    handle = ctypes.c_void_p()
    assert ctypes.CDLL("libnccl.so.2").ncclCommInitAll(ctypes.byref(handle), 1, None) == 0
    wrap = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    return wrap(("PyCapsule_New", ctypes.pythonapi))(handle, name, None)


def test_nccl_with_a_communicator_of_the_programs_own(path):
    comm = communicator()
    with dispatchdbg.trace(path):
        total = torch.zeros(4, device="cuda")
        torch.cuda.nccl.all_reduce([torch.ones(4, device="cuda")], [total], comms=[comm])
        assert total.sum().item() == 4
    report = dispatchdbg.bisect(path)
    assert (report.verdict, dict(report.coverage.unchecked)) == ("clean", {"opaque": 1}), str(report)


def test_gloo_with_cuda_tensors(tmp_path):
    jobs.run_sharded(tmp_path, 2, ["ddp", "ddp-nan"], DEV="cuda")
    assert_each_replays_clean(tmp_path / "ddp")
    assert_traced_to_rank_1(tmp_path / "ddp-nan", "gate")


def test_a_command_whose_first_op_starts_cuda(tmp_path):
    program = support.PROGRAMS / "label_past_end.py"
    done = support.cli("run", "--", sys.executable, program, cwd=tmp_path, env={"DEV": "cuda", "HEALTHY": ""})
    findings = dispatchdbg.bisect(tmp_path, replay=False).findings
    assert [(one.kind, one.line) for one in findings] == [("bad-input", support.line_of(program))], done.stderr


def test_threads_and_the_pinning_thread(path):
    def work(batch):
        return (batch.cuda(non_blocking=True) + 1).sum().item(), batch.is_pinned()

    with dispatchdbg.trace(path), ThreadPoolExecutor(2, "worker") as pool:
        loader = torch.utils.data.DataLoader(torch.ones(16, 4), 4, num_workers=1, pin_memory=True)
        assert list(pool.map(work, loader)) == [(32, True)] * 4
    threads = {event.thread for event in dispatchdbg.load(path).events() if event.op == "aten.sum.default"}
    assert threads and all(name.startswith("worker") for name in threads)
    report = dispatchdbg.bisect(path)
    assert report.verdict == "clean", str(report)


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_collectives_and_their_waits(tmp_path, backend):
    races = ["never_waited", "bucket_reused", "future_waited_late", "raw_functional", "comm_hook"]
    only_nccl = ["every_form", "only_the_last-faulty"] * (backend == "nccl")
    jobs.record_each(
        "tests.jobs.collectives", tmp_path, 2, [*jobs.with_twins(races), *only_nccl], DEV="cuda", BACKEND=backend
    )
    for name in races:
        jobs.assert_found_and_twin_is_not(tmp_path, "collectives", name, "race")
    for name in ["never_waited", "comm_hook", *only_nccl[:1]]:
        found = jobs.bisect_here(tmp_path / name)
        assert (found.verdict, found.coverage.unchecked_ops) == ("clean", []), (name, found)
    for name in only_nccl[1:]:
        assert not dispatchdbg.bisect(tmp_path / name, replay=False).findings


def test_replicas(tmp_path):
    faulty, healthy = ["bypassed", "skipped", "scheduled"], ["local_sgd", "zero_redundancy", "joined"]
    jobs.record_each(
        "tests.jobs.replicas", tmp_path, 2, [*jobs.with_twins(faulty), *healthy], DEV="cuda", BACKEND="nccl"
    )
    for name in faulty:
        jobs.assert_found_and_twin_is_not(tmp_path, "replicas", name, "wrong-result")
    for name in healthy:
        report = dispatchdbg.bisect(tmp_path / name, replay=False)
        assert not report.findings, str(report)
