import ctypes
import os
import signal
import sys
from dataclasses import replace

import pytest
import torch

import dispatchdbg
from dispatchdbg.devices.guards import REACH, HostGuards, Placement
from dispatchdbg.model.errors import UsageError
from dispatchdbg.model.findings import Conclusions
from dispatchdbg.ops import flags
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.operator import operator_of
from dispatchdbg.replay.ipc.client import Worker
from dispatchdbg.replay.memcheck import client as memcheck
from dispatchdbg.replay.memcheck import sanitizer
from dispatchdbg.replay.memcheck.guard_pages import GuardedCall
from dispatchdbg.replay.memcheck.worker import MemcheckWorker
from dispatchdbg.replay.runtime.setup import Setup
from tests import support, workloads

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|Warning only once)")
CPU = torch.device("cpu")


def call_of(func, **arguments):
    return Call(operator_of(func), arguments)


def guarded_call(at_end, guarded=lambda _: True, output_sizes=()):
    return GuardedCall({"cpu": HostGuards()}, output_sizes, at_end, guarded)


def faults(address):
    """Whether reading this byte kills a process."""
    if not (child := os.fork()):
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        os.write(os.open(os.devnull, os.O_WRONLY), ctypes.string_at(address, 1).hex().encode())
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGSEGV


@pytest.mark.parametrize("at_end", [False, True])
def test_only_the_guarded_end_of_the_guarded_view_faults(at_end):
    base = torch.arange(4096.0).view(4, 1024)  # a row is a whole page, so both of its ends could lie at a guard
    call = call_of(torch.ops.aten.add.Tensor, self=base[1], other=base[2, 3:8])
    moved = guarded_call(at_end, lambda number: number == 0).move(call)
    row, piece = moved["self"], moved["other"]
    assert row.equal(base[1]) and piece.equal(base[2, 3:8])
    assert (faults(row.data_ptr() - 1), faults(row.data_ptr() + row.nbytes)) == (not at_end, at_end)
    assert not faults(piece.data_ptr() + (piece.nbytes + REACH - 1 if at_end else -REACH))


def test_an_output_that_a_kernel_allocates_is_guarded_and_named():
    call = replace(call_of(torch.ops.aten.neg.default, self=torch.ones(7)), through=lambda x: torch.empty(7).copy_(-x))
    guarded = guarded_call(True, output_sizes={28})
    (output,) = guarded.run(CPU, guarded.move(call).run).values()
    assert [(block.name, block.tensor) for block in guarded.blocks] == [
        ("self", "float32[7]"),
        ("output", "float32[7]"),
    ]
    assert faults(output.data_ptr() + 28) and not guarded.missed_an_output
    assert torch.empty(7).untyped_storage().resizable()  # torch has its own kernel back


def test_moving_keeps_strides_and_the_overlap_of_a_written_argument():
    base = torch.arange(60.0).view(6, 10)
    moved = guarded_call(True).move(call_of(torch.ops.aten.add_.Tensor, self=base[1:4, ::2], other=base[1:4, 1::2]))
    assert (moved["self"].stride(), moved["other"].data_ptr() - moved["self"].data_ptr()) == ((10, 2), 4)
    assert moved.run()["self"].equal(base[1:4, ::2] + base[1:4, 1::2])
    assert base.equal(torch.arange(60.0).view(6, 10))


@pytest.mark.parametrize("nbytes", [1, 20, 512, REACH, 2 * REACH - 4, 2 * REACH + 20])
def test_padding_keeps_the_alignment_that_the_guard_gave(nbytes):
    for at_end in (False, True):
        margins = []
        for guarded in (True, False):
            placement = Placement(at_end, guarded, 16)
            mapped = placement.mapped(nbytes, 2 * REACH)
            before = placement.offset(nbytes, mapped)
            margins.append((mapped - before - nbytes, before) if at_end else (before, mapped - before - nbytes))
            assert before % 16 == 0 and margins[-1][1] >= REACH
        assert margins[0][0] < 16 and margins[1][0] == margins[0][0] + REACH


def test_healthy_workloads_run_against_guard_pages(path):
    with dispatchdbg.trace(path):
        for work, _ in workloads.ON_CPU.values():
            work("cpu")
        torch.add(torch.ones(3), 1, out=torch.empty(0))
    trace, said, before = dispatchdbg.load(path), {}, flags.current("cpu")
    with torch.random.fork_rng():
        assert MemcheckWorker(trace, said.update).sweep(Setup(trace.info, None, []), []) is None
    flags.apply(before)
    # A per-channel observer's first call resizes its scale, which memory against a guard page does not allow.
    assert said["counts"].pop("that raise when their tensors are moved") == 1
    assert set(said["counts"]) == {"all", "arguments"}


def test_one_bisect_finds_an_unwritten_buffer_and_a_planted_out_of_bounds_read(path, monkeypatch):
    monkeypatch.setenv("DEV", "cpu"), monkeypatch.setenv("HEALTHY", "")
    with dispatchdbg.trace(path):
        torch.empty(3).sum().item()
        torch.rand(6, 100)[2].cummax(0)
    report = dispatchdbg.bisect(path, memory=True, imports=[support.PROGRAMS / "stray_read.py"])
    unwritten, stray = report.findings
    assert (unwritten.kind, stray.kind, stray.op) == ("uninitialized-read", "out-of-bounds", "aten.cummax.default")
    assert (stray.evidence["tensor"], stray.evidence["side"]) == ("self", "end")
    assert memcheck.NOT_SEARCHED not in report.notes


def test_an_op_that_faults_anyway_is_not_accused_and_the_search_goes_on(tmp_path, path):
    with dispatchdbg.trace(path):
        torch.rand(5).cummin(0).values.sum()
    source = """
        import ctypes, torch
        library = torch.library.Library("aten", "IMPL")
        real = torch.library.get_kernel("aten::cummin", "CPU")
        def cummin(keys, values, dim):
            if not values.untyped_storage().resizable():  # whenever it was moved, to a guard or to padding
                ctypes.string_at(8, 1)
            return real.call_boxed(keys, values, dim)
        library.impl("cummin", cummin, "CPU", with_keyset=True)
    """
    found = Conclusions()
    with Worker(path, None, [str(support.script(tmp_path, source))], guarded=True) as worker:
        memcheck.add_to(dispatchdbg.load(path), found, worker)
    assert not found.findings
    assert "also fails with padding in place of the guard pages (killed by SIGSEGV)" in found.inconclusive_reasons[0]
    assert found.inconclusive_reasons[1].startswith("2 of 3 ops ran against guard pages")


def test_memory_needs_a_replay(path):
    with pytest.raises(UsageError, match="cannot go with --no-replay"):
        dispatchdbg.bisect(path, memory=True, replay=False)
    with dispatchdbg.trace(path, light=True):
        torch.ones(2).sum()
    assert any("were not looked for" in note for note in dispatchdbg.bisect(path, memory=True).notes)


@pytest.mark.parametrize(
    ("frame", "access"),
    [
        ("void k<float>(float *, long)+0x1b0", "Access to"),
        ("void k<float>(float *, long)+0x70 in /src/k.cu:12", "Access at"),
        ("0x70 in void k<float>(float *, long)", "Address"),
    ],
)
def test_the_sanitizers_log_gives_the_kernel_and_the_address(tmp_path, frame, access):
    lines = ["COMPUTE-SANITIZER", "Invalid __global__ read of size 8 bytes", f"    at {frame}"]
    lines += ["    by thread (0,0,0) in block (0,0,0)", f"    {access} 0x7f00001fffe0 is out of bounds"]
    log = "".join(f"========= {line}\n" for line in lines)
    program = support.script(
        tmp_path,
        f"""
        #!{sys.executable} -S
        import os, sys
        at = sys.argv.index("--log-file")
        open(sys.argv[at + 1], "w").write({log!r})
        os.execvp(sys.argv[at + 2], sys.argv[at + 2 :])
        """,
    )
    program.chmod(0o755)
    text, answer = sanitizer.run(str(program), ["cat"], [{"answer": 1}, {"answer": 2}], tmp_path)
    assert (sanitizer.parse(text), answer) == (("read", 8, "void k<float>(float *, long)", 0x7F00001FFFE0), 2)
    assert sanitizer.parse("========= Error: Device not supported\n") is None
