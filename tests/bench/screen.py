"""Whether the screen of small ops ever clears a result that the whole check blames.

python -m tests.bench.screen [--device cuda] [--faults N] [MODEL ...]

Each op of a training step gets faults in one element, seeded, from one rounding up to the element's whole size. Most
lie near the tolerance, where the two could disagree. The models are those of `tests.bench.faults`.
"""

import argparse
import random
import sys
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dispatchdbg.model.events import Role
from dispatchdbg.ops import dispatch, flags, reference
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.check import Check
from dispatchdbg.ops.operator import operator_of
from dispatchdbg.ops.precision import roundoff, widened
from dispatchdbg.ops.registry import rule_for
from dispatchdbg.ops.screen import Screen
from dispatchdbg.replay.numerics.backlog import SMALL
from tests.bench import models


class Comparer(TorchDispatchMode):
    def __init__(self, device, faults):
        super().__init__()
        self.device, self.faults, self.chooser, self.counts = device, faults, random.Random(0), Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        op, kwargs = operator_of(func), kwargs or {}
        call = Call(op, op.bind(args, kwargs))
        if op.role == Role.COMPUTE and Screen.serves(call) and not rule_for(op).own_dtype:
            with dispatch.unobserved(), torch.random.fork_rng(), torch.no_grad():
                self.compare(call.map(lambda _, tensor: tensor.detach()), flags.current(self.device, op))
        return func(*args, **kwargs)

    def compare(self, call, settings):
        if "flatten_weight" in call.op.name or any(tensor.numel() > SMALL for _, tensor in call.tensors()):
            return
        right, check = call.run_on_copies(), Check(call, settings, self.device)
        if any(tensor.numel() > SMALL for tensor in right.values()) or check.judge(right).unchecked:
            return
        covered = {name for name in right if check.covers(name)} - reference.scratch_names(call)
        screen = Screen(call, right, covered, settings, self.device)
        names = sorted(name for name in covered if right[name].is_floating_point() and right[name].numel())

        def wide():
            return reference.widen(reference.snapshot(call), right)

        for _ in range(self.faults if names else 0):
            name = self.chooser.choice(names)
            wrong = right[name].clone(memory_format=torch.contiguous_format)
            roundings = 2 ** self.chooser.uniform(0, self.chooser.choice([8, 8, 24]))
            wrong.view(-1)[self.chooser.randrange(wrong.numel())] *= 1 + min(roundings * roundoff(wrong.dtype), 1)
            outputs = right | {name: wrong}
            found = bool(Check(call, settings, self.device).judge(outputs).mismatch)
            on_host = {name: tensor.to("cpu", widened(tensor.dtype)) for name, tensor in outputs.items()}
            cleared = screen.clear(wide, on_host, wide) is not None
            self.counts.update({"planted": 1, "found": found, "cleared": cleared})
            self.counts.update(["cleared, but found", call.op.name] if found and cleared else [])


def compare(work, device, faults):
    with Comparer(device, faults) as comparer:
        work()
    return comparer.counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(models.MODELS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--faults", type=int, default=4, help="for each op")
    options, total = parser.parse_args(), Counter()
    for name in options.models:
        for precision in ("float32", "bfloat16"):
            with models.training(name, options.device, precision) as step:
                step()
                total.update(counts := compare(step, options.device, options.faults))
            print(name, precision, dict(counts), flush=True)
    print(dict(total))
    return bool(total["cleared, but found"])


if __name__ == "__main__":
    sys.exit(main())
