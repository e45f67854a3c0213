"""Replaying without the child process, whose start costs seconds."""

import json
import linecache

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dispatchdbg
from dispatchdbg.analysis import evidence
from dispatchdbg.ops import flags
from dispatchdbg.replay.backward import client as backward
from dispatchdbg.replay.backward import worker as backward_worker
from dispatchdbg.replay.initcheck import client as initcheck
from dispatchdbg.replay.initcheck.collector import Collector
from dispatchdbg.replay.initcheck.taint import track
from dispatchdbg.replay.ipc.messages import Replayed
from dispatchdbg.replay.numerics.checker import Checker
from dispatchdbg.replay.runtime.setup import Setup


def replay_here(path):
    trace, before = dispatchdbg.load(path), flags.current("cpu") | flags.current("cuda")
    checker = Checker(trace, Setup(trace.info, None, []), lambda *_: None)
    try:
        with torch.random.fork_rng():
            checker.run()
    finally:
        flags.apply(before)
    return checker.conclusions


class Spoiler(TorchDispatchMode):
    """Sits below the recorder as a faulty kernel would, and negates the first output of ops with a given name."""

    def __init__(self, name):
        super().__init__()
        self.name = name

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        output = next((leaf for leaf in tree_leaves((result, args)) if torch.is_tensor(leaf)), None)
        if self.name == str(func) and output.dtype not in (torch.float64, torch.complex128):
            (output if output.layout == torch.strided else output._values()).neg_()
        return result


def assert_checked_and_caught(path, work, device, fragment):
    """A workload is clean with every op checked, and each op of interest is found once it is spoiled."""
    torch.manual_seed(0)
    with dispatchdbg.trace(path):
        work(device)
    found = replay_here(path)
    assert not found.findings, [(finding.message, finding.details) for finding in found.findings]
    assert (found.inconclusive_reasons, dict(found.coverage.unchecked)) == ([], {})
    names = {event.op for event in dispatchdbg.load(path).events() if event.computes and fragment in event.op}
    assert names
    for name in sorted(names - {"aten._cudnn_rnn_flatten_weight.default"}):  # the weights are views of its output
        torch.manual_seed(0)
        with Spoiler(name), dispatchdbg.trace(path, shadow=True) as recording:
            work(device)
        hidden_mask = any("by bounds" in note for note in recording.report.notes) and "backward" not in name
        assert hidden_mask or name in [finding.op for finding in recording.report.findings]


def initcheck_here(path):
    """What the trace itself shows, together with what two patterns in unwritten memory show."""
    trace, before = dispatchdbg.load(path), flags.current("cpu") | flags.current("cuda")
    found = evidence.examine(trace)
    collector = Collector(trace, [finding.index for finding in found.findings], lambda _: None)
    try:
        with torch.random.fork_rng():
            track(trace, Setup(trace.info, None, []), collector, 2**62)
    finally:
        flags.apply(before)
    initcheck.merge(found, collector.to_json())
    return found


class _WorkerHere:
    def __init__(self, trace, setup):
        self.trace, self.setup = trace, setup

    def ask(self, _request, arguments, _listen):
        return json.loads(json.dumps(backward_worker.check(self.trace, self.setup, **arguments)))


def backward_here(path, setup=None):
    """What the trace itself shows, together with the checks of backwards, saved tensors and recomputations."""
    trace, before = dispatchdbg.load(path), flags.current("cpu") | flags.current("cuda")
    found, worker = evidence.examine(trace), _WorkerHere(trace, setup or Setup(trace.info, None, []))
    try:
        with torch.random.fork_rng():
            backward.add_to(trace, found, worker, Replayed(finished=True), False)
    finally:
        flags.apply(before)
    return found


def backward_of(folder, work, *, is_compared=True, **options):
    """Record some work, which must compute the same as with no recording, and check its backward passes."""
    torch.manual_seed(0)
    expected = work()
    torch.manual_seed(0)
    with dispatchdbg.trace(folder / "trace.arrow", **options):
        result = work()
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    found = backward_here(folder / "trace.arrow")
    assert bool(found.inconclusive_reasons) != is_compared, found.inconclusive_reasons
    return found


def only_finding(found):
    """It must be on a line that is marked as the culprit."""
    assert len(found.findings) == 1, ([finding.message for finding in found.findings], found.notes)
    (finding,) = found.findings
    assert linecache.getline(finding.file, finding.line).rstrip().endswith("# culprit"), finding
    return finding
