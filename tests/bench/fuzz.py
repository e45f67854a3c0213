"""Seeded mutations of recorded traces: python -m tests.bench.fuzz [CASES [FIRST_SEED]]

Each case changes a trace, its values or its journal, and then shows, bisects, diffs and replays it. It must end in
an answer or a one-line error, in time, and must not print a control code or touch the file or module that it names.
"""

import collections
import contextlib
import io
import json
import math
import os
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import pyarrow as pa
import torch

import dispatchdbg
from dispatchdbg.ops import flags
from dispatchdbg.replay.numerics.checker import Checker
from dispatchdbg.replay.runtime.setup import Setup
from dispatchdbg.store import container, schema
from dispatchdbg.store.paths import TracePaths
from tests import crafting, support, workloads

CPU_SECONDS = 20
BAIT = "planted_bait"
NUMBERS = [0, 1, -1, 2, 3, 7, 64, 127, 255, 2**31 - 1, 2**32 + 1, 2**47, 2**62, 2**63 - 1, -(2**63)]
TEXTS = [
    *("", BAIT, f"{BAIT}.py", f"{BAIT}.run.default", f"{BAIT}:0", "\x1b]0;title\x07\x9b2J\r\u202e", "[/bold]", "\0"),
    *("aten.from_file.default", "aten._print.default", "aten._reshape_alias.default", "cuda:7", "meta", "xla"),
]
OTHERS = [None, True, 0.5, math.inf, -math.inf, math.nan, [], {}, [[]], {"tensor": 0}, {"tensor": 9}, {"device": BAIT}]
CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e]")


def training():
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(), torch.nn.LayerNorm(4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=True)
    loss = torch.nn.functional.cross_entropy(model(torch.randn(2, 3)), torch.tensor([0, 3]))
    loss.backward()
    optimizer.step()
    loss.item()


def overflow():
    gain = torch.ones(3, requires_grad=True)
    (gain * torch.tensor([1.0, 200, 3])).exp().softmax(0).sum().backward()
    torch.multinomial(gain.grad, 1)


def bad_index():
    torch.nn.functional.embedding(torch.arange(6).view(2, 3).t() + 1, torch.rand(4, 2))


def unusual():
    workloads.sparse("cpu")
    (torch.ones(2, dtype=torch.cfloat).conj() * 2j).real.masked_fill(torch.ones(2) > 0, -math.inf)


def record_originals(folder):
    """Each trace comes with the journal that it had just before its end."""
    paths = []
    for work, options in ((training, {}), (overflow, {}), (bad_index, {"shadow": True}), (unusual, {})):
        torch.manual_seed(0)
        paths.append(path := folder / f"{work.__name__}.arrow")
        with contextlib.suppress(RuntimeError, IndexError), dispatchdbg.trace(path, **options):
            try:
                work()
            finally:
                shutil.copytree(TracePaths(path).journal, path.with_suffix(".kept"))
                shutil.copy(path, path.with_suffix(".stub"))
    return [*paths, support.ROOT / "traces" / "bad_label.arrow"]


def places(value):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield value, key
        yield from places(item)


def mutate(value, chooser, pool):
    """Change one thing anywhere inside a value: to an extreme, to a neighbour, or to what stands elsewhere."""
    if not (found := list(places(value))):
        return
    owner, key = chooser.choice(found)
    old, roll = owner[key], chooser.random()
    if key in ("args", "flags", "detail") and isinstance(old, str) and roll < 0.8:
        with contextlib.suppress(ValueError):
            mutate(parsed := json.loads(old), chooser, pool)
            owner[key] = json.dumps(parsed)
    elif roll < 0.08:
        del owner[key]
    elif roll < 0.4 and pool.get(key):
        owner[key] = json.loads(chooser.choice(pool[key]))
    elif roll < 0.85 and isinstance(old, int | float):
        owner[key] = chooser.choice([*NUMBERS, *[old + 1, old - 1, old * 2] * 3])
    elif roll < 0.85 and isinstance(old, str):
        owner[key] = chooser.choice(TEXTS)
    else:
        owner[key] = chooser.choice([*OTHERS, *NUMBERS[:3], *TEXTS[:2]])


class Original:
    def __init__(self, path):
        self.path, self.text = path, json.dumps(crafting.contents(path))
        self.pool = collections.defaultdict(list)
        for owner, key in places(json.loads(self.text)):
            self.pool[key] += [json.dumps(owner[key])] * isinstance(key, str)


def change_rows(original, path, chooser, keys=None):
    while True:
        info, rows = json.loads(original.text)
        for _ in range(chooser.choice([1, 1, 2, 5])):
            row = chooser.choice(rows)
            part = {key: row.pop(key) for key in keys or list(row) if key in row}
            mutate(part, chooser, original.pool)
            row |= part
        with contextlib.suppress(pa.ArrowException, OverflowError, TypeError):  # it does not fit the column's type
            return crafting.write(path, info, rows, original.path)


def change_calls(original, path, chooser):
    change_rows(original, path, chooser, chooser.choice([["args"], ["args"], ["op", "flags", "detail"]]))


def change_description(original, path, chooser):
    info, rows = json.loads(original.text)
    mutate(info, chooser, original.pool)
    crafting.write(path, info, rows, original.path)


def change_values(original, path, chooser):
    shutil.copy(original.path, path)
    values = container.CheckedFile(TracePaths(original.path).values, "values", schema.VALUES)
    rows = [row for message in values.batches for row in values.decode(message).to_pylist()]
    for row in chooser.sample(rows, min(len(rows), 2)):
        key = chooser.choice(["index", "offset", "data", "data"])
        noise = [chooser.randbytes(len(row["data"]))] * 3 + [b"", row["data"] * 2]
        row[key] = chooser.choice([None, *(noise if key == "data" else NUMBERS)])
    batch = pa.RecordBatch.from_pylist(rows, schema.VALUES)
    container.write_file(TracePaths(path).values, "values", schema.VALUES, values.info, [batch], None)


def scribble(data, start, stop, chooser):
    for _ in range(chooser.choice([1, 1, 3])):
        at = chooser.randrange(start, stop)
        if chooser.random() < 0.5 or at + 8 > stop:
            data[at] ^= 1 << chooser.randrange(8)
        else:
            data[at // 8 * 8 : at // 8 * 8 + 8] = chooser.choice(NUMBERS).to_bytes(8, "little", signed=True)


def change_bytes(original, path, chooser, resealed=True):
    shutil.copy(original.path, path), shutil.copy(TracePaths(original.path).values, TracePaths(path).values)
    target = chooser.choice([path, path, TracePaths(path).values])
    data = bytearray(target.read_bytes())
    start, stop = chooser.choice(crafting.messages(data))
    scribble(data, start, stop, chooser)
    if resealed:
        crafting.reseal(data, start)
    target.write_bytes(data[: chooser.randrange(len(data))] if chooser.random() < 0.1 else data)


def damage(original, path, chooser):
    """With no new checksum, what is read must be what was written."""
    change_bytes(original, path, chooser, resealed=False)
    with contextlib.suppress(dispatchdbg.TraceError):
        table = dispatchdbg.load(path).table
        assert json.dumps(table.to_pylist()) == json.dumps(json.loads(original.text)[1][: len(table)]), "misread"


def change_journal(original, path, chooser):
    if not original.path.with_suffix(".kept").exists():
        return change_rows(original, path, chooser)
    shutil.copy(original.path.with_suffix(".stub"), path)
    journal = shutil.copytree(original.path.with_suffix(".kept"), TracePaths(path).journal)
    (journal / "heartbeat").unlink()  # its recording is over, though the process lives
    target = chooser.choice(sorted(file for file in journal.rglob("*") if file.is_file() and file.stat().st_size))
    data = bytearray(target.read_bytes())
    scribble(data, 0, max(len(data.rstrip(b"\0")), 1), chooser)
    return target.write_bytes(data)


CHANGES = [*[change_rows] * 3, *[change_calls] * 2, change_description, change_values, change_bytes, damage]
CHANGES += [change_journal]


def run(*words):
    status, out, err = support.in_process(*words)
    assert not CONTROL.search(out + err), "a control code was printed"
    assert status in (0, 1, 2, 125) and (status != 2 or err.count("dispatchdbg: error") == 1)
    return status, err


def exercise(path, original, chooser, say):
    errors, one_op = "", ["show", "--op", chooser.randrange(12)]
    for words in (["show"], ["bisect", "--no-replay"], ["show", "--op", "*"], one_op, ["diff", original]):
        status, error = run(words[0], path, *words[1:])
        errors += error * (status == 2 and "has no op" not in error)
        if errors:
            return "refused late" if "makes no sense" in errors else "refused", errors
    defaults = flags.current("cpu")
    say(replaying=True)
    try:
        trace = dispatchdbg.load(path)
        Checker(trace, Setup(trace.info, None, []), lambda *_: None).run()
    except dispatchdbg.TraceError:
        return "refused", ""
    except Exception:  # the worker reports it, and the verdict is inconclusive
        return "ended the replay", traceback.format_exc(-2)
    finally:
        flags.apply(defaults)
    return "replayed", ""


def work(originals, folder, seeds, channel):
    """In a forked child, which a kernel may kill as it could the replay's worker."""

    def say(**message):
        os.write(channel, json.dumps(message).encode() + b"\n")

    touched = []
    sys.addaudithook(lambda event, args: event in ("open", "import") and BAIT in str(args[0]) and touched.append(args))
    os.chdir(folder)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGESIZE")
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (3 << 29),) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for seed in seeds:
        chooser, path = random.Random(seed), folder / "case" / "trace.arrow"
        shutil.rmtree(path.parent, ignore_errors=True)
        path.parent.mkdir()
        say(seed=seed, replaying=False)
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            chooser.choice(CHANGES)(original := chooser.choice(originals), path, chooser)
            outcome, detail = exercise(path, original.path, chooser, say)
            assert not touched and not list(folder.glob(f"{BAIT}*")), "the bait was taken"
        except Exception:
            outcome, detail = "FAILED", traceback.format_exc()
        say(outcome=outcome, detail=detail)


def fuzz(cases, first=0):
    """For each outcome, its seeds and what was said."""
    outcomes, seeds = collections.defaultdict(dict), range(first, first + cases)
    with tempfile.TemporaryDirectory() as name:
        with contextlib.redirect_stderr(io.StringIO()):
            originals = [Original(path) for path in record_originals(Path(name))]
        while seeds:
            reading, writing = os.pipe()
            if not (child := os.fork()):
                try:
                    work(originals, Path(name), seeds, writing)
                finally:
                    os._exit(0)
            os.close(writing)
            state = {}
            with os.fdopen(reading) as messages:
                for message in map(json.loads, messages):
                    state |= message
                    if "outcome" in message:
                        outcomes[state["outcome"]][state["seed"]] = state["detail"]
            if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
                outcome = "killed the replay" if state["replaying"] and status != -signal.SIGPROF else "FAILED"
                outcomes[outcome][state["seed"]] = f"ended with status {status}, replaying: {state['replaying']}"
            seeds = range(state["seed"] + 1, seeds.stop)
    return outcomes


def main(cases=1200, first=1000):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    outcomes = fuzz(cases, first)
    for outcome in outcomes.keys() - {"refused", "replayed"}:
        for detail, seed in {detail: seed for seed, detail in outcomes[outcome].items()}.items():
            print(f"seed {seed} {outcome}: {detail.strip()}", file=sys.stderr)
    print(json.dumps({outcome: len(seeds) for outcome, seeds in sorted(outcomes.items())}))
    sys.exit("FAILED" in outcomes)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
