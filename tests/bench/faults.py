"""Plants faults in the ops of real training steps, and counts what dispatchdbg and `assert_close` each say.

python -m tests.bench.faults [--device cuda] [--jobs N] [--precisions float32 ...] [MODEL ...]

Each op of a step runs as it is and is judged: an alarm there is false. It is then run again with a seeded fault in one
of its floating outputs, as it is ("large") or with its first argument scaled by 2**-20 ("tiny"), and judged on its own
inputs, so that an alarm names that very op. Where a large tensor is sampled, a fault that the slices
miss is judged again as --exhaustive would, and counted apart. A fault is above rounding if it moves some element by
more than 16 roundings of that element plus the output's root mean square, in the coarsest type that the op works in.
`assert_close` gets its default tolerances and the CPU's result in the same dtype.
"""

import argparse
import os
import random
import sys
import time
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dispatchdbg.model.events import Access, Role
from dispatchdbg.ops import dispatch, flags, reference
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.check import Check, ReferenceDevices
from dispatchdbg.ops.generators import drawing_from, random_state
from dispatchdbg.ops.operator import operator_of
from dispatchdbg.ops.precision import Precision
from tests import crew
from tests.bench.models import MODELS, PRECISIONS, training


def lose_element(flat, rows, chooser):
    flat[chooser.randrange(len(flat))] = 0


def flip_sign(flat, rows, chooser):
    flat[chooser.randrange(len(flat))] *= -1


def stale_tail(flat, rows, chooser):
    count = chooser.randint(1, min(32, len(flat) // 2))
    flat[-count:] = flat[:count].clone()


def swap_rows(flat, rows, chooser):
    pair = chooser.sample(range(len(rows)), 2)
    rows[pair] = rows[pair[::-1]]


def one_percent(flat, rows, chooser):
    flat *= 1.01


FAULTS = (lose_element, flip_sign, stale_tail, swap_rows, one_percent)
RATIOS = (1, 1.25, 1.5, 2, 3, 4, 8)  # to choose where a note ends and a finding begins
SIZES = {"large": 1, "tiny": 2.0**-20}


def on_the_cpu(call):
    """The results in the op's own dtype. None where the CPU has no such kernel, or the op is random."""
    try:
        return None if call.draws else reference.snapshot(call).run()
    except RuntimeError:
        return None


def assert_close_fires(outputs, expected):
    try:
        for name in outputs.keys() & (expected or {}).keys():
            torch.testing.assert_close(outputs[name].cpu(), expected[name], equal_nan=True)
    except AssertionError:
        return True
    return False


def is_above_rounding(wrong, right, unit):
    exact = right.double()
    limit = 16 * unit * (exact.abs() + exact.square().mean().sqrt()) + torch.finfo(right.dtype).tiny
    return bool(((wrong.double() - exact).abs() > limit).any())


class Planter(TorchDispatchMode):
    def __init__(self, device, seed):
        super().__init__()
        self.device, self.chooser = device, random.Random(seed)
        self.counts, self.remarks = Counter(), Counter()
        self.devices = ReferenceDevices()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        op, kwargs = operator_of(func), kwargs or {}
        if op.role != Role.COMPUTE:
            return func(*args, **kwargs)
        call = Call(op, op.bind(args, kwargs))
        settings = flags.current(self.device, op)
        with dispatch.unobserved():
            self.plant(call, settings)
            check, expected = Check(call, settings, self.device, devices=self.devices, reruns=True), on_the_cpu(call)
        result = func(*args, **kwargs)
        with dispatch.unobserved():
            outputs = call.outputs(result)
            judgement, theirs = check.judge(outputs), assert_close_fires(meaningful(call, outputs), expected)
        self.counts.update(healthy=1, checked=int(not judgement.unchecked), alarms=int(bool(judgement.mismatch)))
        self.counts.update(f"healthy above {ratio}" for ratio in RATIOS if (judgement.divergence or 0) > ratio)
        self.counts.update(their_checked=int(expected is not None), their_alarms=int(theirs))
        if judgement.unchecked:
            self.remarks[f"unchecked {op.name}: {judgement.unchecked}"] += 1
        if found := judgement.mismatch:
            inputs = [(name, tensor.dtype, tensor.shape, tensor.stride()) for name, tensor in call.tensors()]
            self.remarks[f"false alarm: {op.name} {found.headline} {found.details} {inputs[:6]} {settings}"] += 1
        return result

    def plant(self, call, settings):
        size, first = self.chooser.choice(list(SIZES)), next(iter(call.arguments), None)
        if "flatten_weight" in call.op.name:  # it points the model's weights at its result
            return

        def copy(name, tensor):
            if name == first and tensor.is_floating_point() and call.access(name) in (Access.READ, Access.UPDATE):
                return tensor * SIZES[size]
            return tensor if call.access(name) == Access.READ else tensor.clone()

        before = call.map(copy)
        state, outputs = random_state(call.device), before.run_on_copies()
        names = [name for name, x in meaningful(call, outputs).items() if x.is_floating_point() and x.numel() >= 4]
        if not names:
            return
        name = self.chooser.choice(names)
        right, wrong = outputs[name], outputs[name].clone(memory_format=torch.contiguous_format)
        fault = self.chooser.choice(FAULTS if right.dtype == torch.float32 else FAULTS[:-1])
        width = wrong.shape[-1] if wrong.numel() > wrong.shape[-1] else 1
        fault(wrong.view(-1), wrong.view(-1, width), self.chooser)
        dtypes = {right.dtype, *(tensor.dtype for _, tensor in call.tensors())}
        if not is_above_rounding(wrong, right, max(map(Precision.of(call.op, settings).unit, dtypes))):
            self.counts["within rounding"] += 1
            return
        outputs[name] = wrong
        with drawing_from(call.device, state):  # a check is made before its op, and sees the generator as the op will
            check = Check(before, settings, self.device, devices=self.devices, reruns=True)
        judgement = check.judge(outputs)
        found = thorough = bool(judgement.mismatch)
        self.counts.update(f"planted above {ratio}" for ratio in RATIOS if (judgement.divergence or 0) > ratio)
        if judgement.sampled and not found:
            thorough = bool(Check(before, settings, self.device, exhaustive=True).judge(outputs).mismatch)
        # Only the spoiled output: an alarm on another would not be for the fault.
        theirs = assert_close_fires({name: wrong}, on_the_cpu(before))
        for key, count in {"planted": 1, "found": found, "exhaustive": thorough, "theirs": theirs}.items():
            self.counts.update({key: int(count), f"{key} {size}": int(count)})
        if judgement.mismatch and "rerun" in judgement.mismatch.evidence:
            self.remarks[f"found only by a second run, in {call.op.name}"] += 1
        if not found:
            why = " (found if exhaustive)" if thorough else ""
            self.remarks[f"missed {fault.__name__}, {size}, in {name}{list(right.shape)} of {call.op.name}{why}"] += 1


def meaningful(call, outputs):
    scratch = reference.scratch_names(call)
    return {name: tensor for name, tensor in outputs.items() if name not in scratch}


def measure(name, precision, device):
    started = time.monotonic()
    with training(name, device, precision) as step:
        step()  # the optimizer's state is then not zero
        with Planter(device, f"{name} {precision}") as planter:
            step()
    return planter.counts, planter.remarks, time.monotonic() - started


def table(counts):
    def row(label, total, *keys):
        cells = (f"{counts[key]:,} ({counts[key] / max(counts[total], 1):.1%})" if key else "" for key in keys)
        return f"{label:<32}{counts[total]:>7,}" + "".join(f"{cell:>18}" for cell in cells)

    lines = [f"{'':<32}{'of':>7}{'dispatchdbg':>18}{'--exhaustive':>18}{'assert_close':>18}"]
    for label, size in [("faults found", ""), ("  on large values", " large"), ("  on tiny values", " tiny")]:
        lines.append(row(label, *(key + size for key in ("planted", "found", "exhaustive", "theirs"))))
    lines.append(row("healthy ops checked", "healthy", "checked", None, "their_checked"))
    lines.append(row("false alarms on healthy ops", "healthy", "alarms", None, "their_alarms"))
    lines.append(f"{'error over tolerance above':<39}{'planted faults':>18}{'healthy ops':>18}")
    for ratio in RATIOS:
        planted, healthy = counts[f"planted above {ratio}"], counts[f"healthy above {ratio}"]
        lines.append(f"{ratio:<39}{planted:>10,} ({planted / max(counts['planted'], 1):.1%}){healthy:>18,}")
    return "\n".join([*lines, f"{counts['within rounding']:,} more faults were within rounding"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, help="by default, all that the device has")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes")
    options, total = parser.parse_args(), Counter()
    precisions = options.precisions or [one for one in PRECISIONS if one != "tf32" or options.device != "cpu"]
    tasks = [(name, precision, options.device) for name in options.models for precision in precisions]
    if ("lstm", "bfloat16", "cpu") in tasks and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        print("lstm bfloat16: left out, since torch cannot run it on this CPU")
        tasks.remove(("lstm", "bfloat16", "cpu"))
    for (name, precision, _), result in crew.results(measure, tasks, min(options.jobs, len(tasks))):
        if isinstance(result, str):
            total["failed"] += 1
            print(name, precision, result, flush=True)
            continue
        counts, remarks, seconds = result
        total.update(counts)
        print(f"{name} {precision}: {counts['found']} of {counts['planted']} found, in {seconds:.0f} s")
        print(*(f"    {count} x {remark}\n" for remark, count in remarks.items()), sep="", end="", flush=True)
    print(table(total))
    return bool(total["failed"] or total["alarms"] or total["found"] < 0.99 * total["planted"])


if __name__ == "__main__":
    sys.exit(main())
