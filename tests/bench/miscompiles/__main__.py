"""Faults that a graph pass plants in five compiled models: python -m tests.bench.miscompiles [--device cuda --jobs 8]

Each fault is in one seeded choice among the nodes that Inductor is given, forward or backward. It is recorded with
default options, and bisected with `--import` of the program, so that the replay's compiler has the pass too.
A fault that changes no bit of the loss or the gradients is left out.
"""

import argparse
import itertools
import json
import random
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from tests import support

PROGRAM = Path(__file__).with_name("program.py")
MODELS = ("Transformer", "ConvNet", "Llama", "Recurrent", "GraphNetwork")
FAULTS = ("scaled", "negated", "reversed", "clipped")


def record(folder, env):
    done = support.cli("run", "-o", "trace.arrow", PROGRAM, cwd=folder, env=env)
    assert done.returncode == 0, done.stderr
    return done.stdout, torch.load(Path(folder, "results.pt"), map_location="cpu")


def bisect(folder, env, *flags):
    return json.loads(support.cli("bisect", "trace.arrow", "--json", *flags, cwd=folder, env=env).stdout)


def survey(env, count):
    """Some faults for one model. A node qualifies if all that are like it come from one line."""
    with tempfile.TemporaryDirectory() as folder:
        printed, healthy = record(folder, env)
    lines = defaultdict(set)
    for text in printed.splitlines():
        node, line = json.loads(text.removeprefix("site "))
        lines[json.dumps(node)].add(line)
    sites = [(json.loads(node), *found) for node, found in sorted(lines.items()) if len(found) == 1 and found != {None}]
    chooser = random.Random(f"{env['MODEL']} {env['DTYPE']}")
    return [
        (env | {"PLANT": json.dumps({"node": node, "fault": chooser.choice(FAULTS)})}, line, healthy)
        for node, line in chooser.sample(sites, min(count, len(sites)))
    ]


def trial(env, line, healthy):
    """Whether it was found and whether on its line, or None if it changed nothing."""
    with tempfile.TemporaryDirectory() as folder:
        results = record(folder, env)[1]
        if all(
            torch.allclose(ours, theirs, rtol=1e-5, atol=1e-8) for ours, theirs in zip(results, healthy, strict=True)
        ):
            return None
        report = bisect(folder, env, "--import", PROGRAM)
    first = next(iter(report["findings"]), {})
    outcome = first.get("kind") == "wrong-result", first.get("line") == line
    if not all(outcome):
        got = (
            f"line {first['line']}, {first['evidence'].get('nodes')}" if first else (report["verdict"], report["notes"])
        )
        print(env["MODEL"], env["DTYPE"], env["PLANT"], f"on line {line} gave", got, flush=True)
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--faults", type=int, default=4, help="for each model and dtype (default: 4)")
    parser.add_argument("--models", nargs="+", default=MODELS)
    options = parser.parse_args()
    common = {"DEV": options.device, "OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    setups = [
        common | {"MODEL": model, "DTYPE": dtype} for dtype in ("float32", "bfloat16") for model in options.models
    ]
    with ThreadPoolExecutor(options.jobs) as pool:
        plants = list(itertools.chain.from_iterable(pool.map(lambda env: survey(env, options.faults), setups)))
        outcomes = list(pool.map(lambda plant: trial(*plant), plants))
    for dtype in ("float32", "bfloat16"):
        kept = [
            outcome for outcome, (env, *_) in zip(outcomes, plants, strict=True) if outcome and env["DTYPE"] == dtype
        ]
        print(
            f"{dtype}: of {len(kept)} faults, {sum(one for one, _ in kept)} found, {sum(map(all, kept))} on their line"
        )


if __name__ == "__main__":
    main()
