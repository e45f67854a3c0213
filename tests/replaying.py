"""Replaying without the child process, whose start costs seconds."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dispatchdbg
from dispatchdbg.analysis import evidence
from dispatchdbg.ops import flags
from dispatchdbg.replay.engine import Engine
from dispatchdbg.replay.setup import Setup
from dispatchdbg.replay.unwritten import verdict
from dispatchdbg.replay.unwritten.follow import follow
from dispatchdbg.replay.unwritten.tally import Tally


def replay_here(path):
    trace, before = dispatchdbg.load(path), flags.current("cpu") | flags.current("cuda")
    engine = Engine(trace, Setup(trace.info, None, []), lambda *_: None)
    try:
        with torch.random.fork_rng():
            engine.run()
    finally:
        flags.apply(before)
    return engine.conclusions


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


def follow_unwritten_here(path):
    """What the trace itself shows, together with what two patterns in unwritten memory show."""
    trace, before = dispatchdbg.load(path), flags.current("cpu") | flags.current("cuda")
    found = evidence.examine(trace)
    tally = Tally(trace, [finding.index for finding in found.findings], lambda _: None)
    try:
        with torch.random.fork_rng():
            follow(trace, Setup(trace.info, None, []), tally, 2**62)
    finally:
        flags.apply(before)
    verdict.merge(found, tally.to_json())
    return found
