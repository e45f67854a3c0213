"""Healthy jobs, as users write them: python -m tests.bench.healthy [--device cuda --jobs 8] [NAME_OR_GLOB ...]

Each script in jobs/ runs untraced, runs again under `dispatchdbg run`, and is bisected, all with default options. It
must print the same both times, and be `clean`. This exits 1 if one does not. A script's header may hold:

    # unchecked: REASON   `inconclusive` is right too, if this is the only reason in `coverage.unchecked_ops`
    # devices: cuda       the job is skipped on other devices
    # ranks: 2            torchrun starts so many, on loopback. Only rank 0 may print
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatch
from itertools import takewhile, zip_longest
from pathlib import Path

from tests.loopback import LOOPBACK, torchrun

ROOT = Path(__file__).resolve().parents[3]
JOBS = Path(__file__).resolve().with_name("jobs")
STDERR_LINES = 12

SAME, CHANGED, UNREPEATABLE = "same output", "the trace changed the output", "the job itself does not repeat"


@dataclass
class Result:
    job: str
    uncheckable: list[str]  # reasons
    verdict: str = "error"  # that of bisect, or what kept the job from getting one
    output: str = "output not compared"
    seconds: dict[str, float] = field(default_factory=dict)  # by stage
    details: list[str] = field(default_factory=list)
    report: dict | None = None

    @property
    def passed(self):
        unchecked = self.report["coverage"]["unchecked_ops"] if self.verdict == "inconclusive" else []
        excused = {one["reason"] for one in unchecked if one["remedy"]} == set(self.uncheckable) != set()
        return self.output == SAME and (self.verdict == "clean" or excused)

    @property
    def counts(self):
        """The ops that were checked, and all that compute."""
        coverage = self.report["coverage"] if self.report else {"checked": 0, "unchecked": {}}
        return coverage["checked"], coverage["checked"] + sum(coverage["unchecked"].values())


class Children:
    """Each child leads a process group, so that a timeout also ends the workers that it started."""

    def __init__(self, device):
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        self._env = {**os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "2", "DEV": device, "HF_HUB_OFFLINE": "1"}
        self._env |= LOOPBACK
        self._running = set()
        self._stopped = False
        self._lock = threading.Lock()

    def python(self, words, folder, timeout):
        """The finished process. Its `returncode` is None if it ran out of time."""
        command = [sys.executable, *map(str, words)]
        # Files, because a worker that outlives the child would hold a pipe open.
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            with self._lock:
                if self._stopped:
                    raise InterruptedError
                child = subprocess.Popen(
                    command,
                    cwd=folder,
                    env=self._env,
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=err,
                    process_group=0,
                )
                self._running.add(child)
            try:
                status = child.wait(timeout)
            except subprocess.TimeoutExpired:
                status = None
                kill_group(child)
            with self._lock:
                self._running.remove(child)
            return subprocess.CompletedProcess(command, status, text_of(out), text_of(err))

    def stop(self):
        with self._lock:
            self._stopped = True
            for child in self._running:
                kill_group(child)


def kill_group(child):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()


def text_of(file):
    file.seek(0)
    return file.read().decode(errors="replace")


def header(script):
    return list(takewhile(lambda line: line.startswith("#"), script.read_text().splitlines()))


def runs_on(script, device):
    return all(device in line.split() for line in header(script) if line.startswith("# devices:"))


def launch(script):
    """The words after `python`."""
    ranks = [line.split()[-1] for line in header(script) if line.startswith("# ranks:")]
    return [*torchrun(ranks[0]), script] if ranks else [script]


def ending(done):
    return [f"exit status {done.returncode}", *done.stderr.strip().splitlines()[-STDERR_LINES:]]


def first_difference(untraced, other, label):
    for expected, got in zip_longest(untraced.stdout.splitlines(), other.stdout.splitlines()):
        if expected != got:
            return [f"untraced: {expected}", f"{label}: {got}"]
    return []


def measure(script, result, children, folder, seconds):
    """Fill in `result` stage by stage, so that a timeout leaves what is known by then."""
    deadline = time.monotonic() + seconds

    def stage(name, *words):
        start = time.monotonic()
        done = children.python(words, folder, deadline - start)
        result.seconds[name] = round(time.monotonic() - start, 1)
        if done.returncode is None:
            raise TimeoutError(f"the job's {seconds:g} s ran out in stage `{name}`", *ending(done)[1:])
        return done

    untraced = stage("untraced", *launch(script))
    if untraced.returncode:
        result.verdict, result.details = "fails untraced", ending(untraced)
        return

    trace = folder / "trace.arrow"
    has_ranks = len(command := launch(script)) > 1
    traced = stage("run", "-m", "dispatchdbg", "run", "-o", trace, *["--", sys.executable] * has_ranks, *command)
    if traced.returncode:
        result.output, result.details = CHANGED, ending(traced)
    elif traced.stdout == untraced.stdout:
        result.output = SAME
    else:
        result.details += first_difference(untraced, traced, "traced")
        again = stage("again", *launch(script))
        repeats = (again.returncode, again.stdout) == (0, untraced.stdout)
        result.output = CHANGED if repeats else UNREPEATABLE
        result.details += ending(again) if again.returncode else first_difference(untraced, again, "untraced again")

    bisected = stage("bisect", "-m", "dispatchdbg", "bisect", folder if has_ranks else trace, "--json")
    try:
        result.report = json.loads(bisected.stdout)
    except ValueError:
        result.verdict = "no report"
        result.details += ending(bisected)
    else:
        result.verdict = result.report["verdict"]


def run_job(script, children, options):
    result = Result(script.stem, [line.split()[-1] for line in header(script) if line.startswith("# unchecked:")])
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            measure(script, result, children, Path(folder), options.seconds)
        except TimeoutError as error:
            result.verdict = "timeout"
            result.details += error.args
        if options.keep and not result.passed and any(Path(folder).iterdir()):
            shutil.copytree(folder, options.keep / script.stem, dirs_exist_ok=True)
    return result


def report_lines(report):
    for finding in report["findings"]:
        yield f"{finding['kind']}: {finding['message']}"
        yield f"  {finding['op']}, op {finding['index']}, at {finding['file']}:{finding['line']}"
        yield from (f"  {line}" for line in (*finding["details"], *finding["notes"]))
    yield from (f"note: {note}" for note in report["notes"])
    yield from (f"unchecked: {count:,} {reason}" for reason, count in report["coverage"]["unchecked"].items())


def describe(result):
    checked, total = result.counts
    stages = ", ".join(f"{name} {seconds:.0f} s" for name, seconds in result.seconds.items())
    mark = "ok  " if result.passed else "FAIL"
    line = f"{mark} {result.job}: {result.verdict}; {checked:,} of {total:,} checked; {stages}; {result.output}"
    explained = report_lines(result.report) if result.report and result.verdict != "clean" else ()
    return "\n".join([line, *(textwrap.indent(text, "       ") for text in (*result.details, *explained))])


def summarize(results, planned, skipped, device):
    def tally(words):
        return ", ".join(f"{count} {word}" for word, count in Counter(words).most_common()) or "none"

    checked, total = (sum(result.counts[column] for result in results) for column in (0, 1))
    print(f"\n{sum(result.passed for result in results)} of {planned} jobs passed on {device}; {skipped} skipped")
    print(f"verdicts: {tally(result.verdict for result in results)}")
    print(f"outputs: {tally(result.output for result in results)}")
    print(f"ops: {checked:,} of {total:,} checked")
    coverages = [result.report["coverage"] for result in results if result.report]
    if nodes := sum(coverage["graph_nodes"] for coverage in coverages):
        print(f"graph nodes: {sum(coverage['graph_nodes_checked'] for coverage in coverages):,} of {nodes:,} checked")
    if failed := sorted(result.job for result in results if not result.passed):
        print("failed:", *failed)
    if len(results) < planned:
        print(f"cut short, with {planned - len(results)} unfinished")


def parse_options():
    parser = argparse.ArgumentParser(
        prog="python -m tests.bench.healthy", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=["*"], metavar="NAME_OR_GLOB")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="how many run at once (default: 1)")
    parser.add_argument("--seconds", type=float, default=540, metavar="S", help="limit for each job (default: 540)")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the trace of each job that fails")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write a line of JSON as each job ends")
    options = parser.parse_args()
    if options.jobs < 1 or options.seconds <= 0:
        parser.error("--jobs and --seconds must be positive")
    options.scripts = []
    for name in options.names:
        matches = [script for script in sorted(JOBS.glob("*.py")) if fnmatch(script.stem, name)]
        if not matches:
            parser.error(f"no job matches {name}")
        options.scripts += [script for script in matches if script not in options.scripts]
    return options


def main():
    options = parse_options()
    scripts = [script for script in options.scripts if runs_on(script, options.device)]
    children, results = Children(options.device), []
    # A signal to this process group does not reach the children, so `timeout` must unwind as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (options.json or Path(os.devnull)).open("w") as log, ThreadPoolExecutor(options.jobs) as pool:
        try:
            for future in as_completed([pool.submit(run_job, script, children, options) for script in scripts]):
                results.append(result := future.result())
                print(json.dumps({**asdict(result), "passed": result.passed}), file=log, flush=True)
                print(describe(result), flush=True)
        except KeyboardInterrupt:
            # `timeout` sends its signal twice: to this process, and to the group.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        finally:
            children.stop()
    summarize(results, len(scripts), len(options.scripts) - len(scripts), options.device)
    return 0 if sum(result.passed for result in results) == len(scripts) else 1


if __name__ == "__main__":
    sys.exit(main())
