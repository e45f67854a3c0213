"""Jobs of many small ops, which a replay queues and screens, on any device."""

from collections import Counter
from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import dispatchdbg
from dispatchdbg.devices import base
from dispatchdbg.ops import flags
from dispatchdbg.ops.check import Check
from dispatchdbg.replay.numerics.checker import Checker
from dispatchdbg.replay.runtime.setup import Setup


def train(device, steps, dtype=torch.float32, autocast=False):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
    model = nn.Sequential(nn.Embedding(20, 16), layer, nn.Flatten(), nn.Linear(96, 4)).to(device, dtype)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        tokens, labels = torch.randint(20, (4, 6)).to(device), torch.randint(4, (4,), device=device)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = nn.functional.cross_entropy(model(tokens), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def replayed(path, *, queued=True, mode=None, prepare=lambda checker: None):
    """The Checker after its run, and how many whole checks and waits for a device it made."""
    trace, before, counts = dispatchdbg.load(path), flags.current("cpu") | flags.current("cuda"), Counter()
    setup = Setup(trace.info, None, [])
    checker = Checker(trace, setup, lambda *_: None)
    checker.one_by_one = range(0 if queued else 2**62)
    prepare(checker)

    def counting(owner, name, what):
        real = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *given: counts.update([what]) or real(*given))

    backend: base.Backend = setup.backend(list(setup.devices.values())[-1])
    with counting(Check, "judge", "checks"), counting(backend, "synchronize", "waits"), mode or nullcontext():
        try:
            with torch.random.fork_rng():
                checker.run()
        finally:
            flags.apply(before)
    return checker, counts


def assert_training_is_screened(path, device, **options):
    with dispatchdbg.trace(path):
        train(device, 8, **options)
    checker, counts = replayed(path)
    found = checker.conclusions
    assert (found.findings, dict(found.coverage.unchecked)) == ([], {})
    assert counts["checks"] < found.coverage.total / 4 and counts["waits"] < found.coverage.total / 10, counts
    return found


def is_under_test(result, device):
    """A reference is in float64, or for another device's op on the CPU."""
    return result.dtype == torch.float32 and result.device.type == device


class WrongOnce(TorchDispatchMode):
    """Sits where a kernel would, and is 0.1% off in one element of one call of `sin`."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.sin.default and is_under_test(result, self.device) and args[0][0, 0] == 37:
            result[3, 2] *= 1.001
        return result


def sines(device):
    total = torch.zeros(8, 8, device=device)
    for number in range(60):
        total += (torch.arange(64.0, device=device).view(8, 8) + number).t().sin()


def forget_unseen_writers(checker):
    """A thread or a native extension that an earlier test has left in this process would excuse an unstable result."""
    checker.trace.info.extensions, checker.trace.info.unrecorded_threads = [], []


def assert_one_wrong_call_is_found(path, device):
    """As a wrong result if the replay repeats it, and as an unstable one if not. Queueing changes neither."""
    with WrongOnce(device), dispatchdbg.trace(path, recorder="python"):
        sines(device)
    culprit = [event.index for event in dispatchdbg.load(path).events() if event.op == "aten.sin.default"][37]
    for mode, kind in ((partial(WrongOnce, device), "wrong-result"), (nullcontext, "unstable-result")):
        replay = partial(replayed, path, prepare=forget_unseen_writers)
        queued, alone = (replay(queued=queued, mode=mode())[0].conclusions for queued in (True, False))
        assert [(finding.kind, finding.index) for finding in queued.findings] == [(kind, culprit)], queued.to_json()
        assert queued.to_json() == alone.to_json()
