"""Records and replays torch's OpInfo samples, forward and backward, and prints each alarm and what went unchecked.

python -m tests.sweep [--device cuda --jobs 16] [--dtypes float32 ...] [--each N] [--part I/N] [OP ...]

It exits 1 on any alarm, doubt or failed batch. Each alarm comes with the op's arguments and settings.
"""

import argparse
import contextlib
import io
import json
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import torch

import dispatchdbg
from dispatchdbg.ops import flags
from dispatchdbg.replay.runtime.replayer import Replayer, Skipped
from dispatchdbg.replay.runtime.setup import Setup
from tests import crew, opinfo
from tests.replaying import replay_here

BATCHES = 96  # of each dtype; one trace each


def sweep(path, cases):
    """The conclusions of a replay of all the cases."""
    with contextlib.redirect_stderr(io.StringIO()), dispatchdbg.trace(path):
        for _, run in cases:
            torch.empty(0, 0, 7, 7)  # a signpost
            with contextlib.suppress(RuntimeError):
                run()
    with warnings.catch_warnings(action="ignore"):
        return replay_here(path)


def owner(trace, cases, index):
    posts = (event for event in trace.events() if event.op == "aten.empty.memory_format" and event.index < index)
    return cases[sum(event.outputs[0].shape == (0, 0, 7, 7) for event in posts) - 1][0]


def values(tensor):
    flat = (tensor if tensor.layout == torch.strided else tensor.to_dense()).detach().cpu().flatten()
    shown = " ".join(f"{value:.6g}" for value in flat[:48].tolist())
    return shown if len(flat) <= 48 else f"{shown} ... (magnitudes up to {flat.abs().max().item():.6g})"


def describe(trace, cases, finding):
    event, before = trace.event(finding.index), flags.current("cpu") | flags.current("cuda")
    lines = [f"[{owner(trace, cases, event.index)}] x{finding.count} {finding.kind}: {finding.message}"]
    lines += [*finding.details, *finding.notes, f"settings {event.settings}"]
    try:
        replayer = Replayer(trace, Setup(trace.info, None, []))
        call = replayer.prepare(replayer.advance_to(event))
        lines.append(f"arguments {call.map(lambda *_: '...').arguments}")
        lines += [f"{name} {x.dtype}{list(x.shape)} {_strides(x)}: {values(x)}" for name, x in call.tensors()]
        if finding.kind == "wrong-result":
            lines += [f"result {name} {x.dtype}{list(x.shape)}: {values(x)}" for name, x in call.run().items()]
    except (Skipped, RuntimeError) as error:
        lines.append(f"its inputs {event.inputs} could not be shown: {error!r}")
    flags.apply(before)
    return "\n    ".join(lines)


def _strides(tensor):
    return f"strides {tensor.stride()}" if tensor.layout == torch.strided else tensor.layout


def batch(device, dtype, part, each, only):
    """Counts, and the text of each alarm."""
    started = time.process_time()
    cases = list(opinfo.samples(device, getattr(torch, dtype), each=each, part=part, only=only))
    if not cases:
        return Counter(), []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.arrow")
        found = sweep(path, cases)
        alarms = [describe(dispatchdbg.load(path), cases, finding) for finding in found.findings]
    counts = Counter(samples=len(cases), ops=found.coverage.total, checked=found.coverage.checked)
    counts.update({f"unchecked {reason}": count for reason, count in found.coverage.unchecked.items()})
    counts.update(alarms=len(alarms), doubts=len(found.inconclusive_reasons), cpu_seconds=time.process_time() - started)
    return counts, [*alarms, *(f"doubt: {doubt}" for doubt in found.inconclusive_reasons)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ops", nargs="*", help="names in OpInfo; all of them by default")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16", "float16"])
    parser.add_argument("--each", type=int, help="at most this many samples of each op")
    parser.add_argument("--part", default="0/1", help="only every Nth batch, starting at the Ith")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no batch after this long")
    options = parser.parse_args()
    first, step = map(int, options.part.split("/"))
    parts = [(0, 1)] if options.ops else [(number, BATCHES) for number in range(first, BATCHES, step)]
    tasks = [(options.device, dtype, part, options.each, options.ops) for part in parts for dtype in options.dtypes]
    totals = {dtype: Counter() for dtype in options.dtypes}
    for (_, dtype, (number, _), *_), result in crew.results(batch, tasks, options.jobs, options.seconds):
        counts, texts = (Counter(batches_failed=1), [result]) if isinstance(result, str) else result
        totals[dtype].update(counts)
        for text in texts:
            print(f"{dtype} batch {number}: {text}", flush=True)
    for dtype, counts in totals.items():
        share = counts["checked"] / max(counts["ops"], 1)
        print(f"{dtype}: {share:.2%} checked", json.dumps({key: round(count) for key, count in counts.items()}))
    return any(counts["alarms"] or counts["doubts"] or counts["batches_failed"] for counts in totals.values())


if __name__ == "__main__":
    sys.exit(main())
