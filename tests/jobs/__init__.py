"""Programs of several processes, and starting them on loopback."""

from pathlib import Path

import dispatchdbg
from dispatchdbg.analysis import ranks
from tests import support
from tests.loopback import LOOPBACK
from tests.replaying import replay_here

HERE = Path(__file__).parent
QUIET = {**LOOPBACK, "OMP_NUM_THREADS": "1"}


def run_sharded(folder, size, names, **env):
    done = support.python(HERE / "sharded.py", folder, size, *names, env=QUIET | env)
    assert done.returncode == 0, done.stderr[-6000:]
    return folder


def record_each(module, folder, size, names, **env):
    """Gives the folder, in which each name has one of its own with the ranks' traces."""
    done = support.python("-m", "tests.jobs.ranks", module, folder, size, *names, env=QUIET | env)
    assert done.returncode == 0, done.stderr[-6000:]
    return folder


def with_twins(names):
    return [name + ending for name in names for ending in ("", "-faulty")]


def assert_found_and_twin_is_not(folder, module, marker, kind, name=None):
    name = name or marker
    report = dispatchdbg.bisect(folder / f"{name}-faulty", replay=False)
    line = support.line_of(HERE / f"{module}.py", marker)
    assert [(finding.kind, finding.line) for finding in report.findings] == [(kind, line)], str(report)
    healthy = dispatchdbg.bisect(folder / name, replay=False)
    assert (healthy.findings, healthy.notes) == ([], []), str(healthy)
    return report.findings[0]


def bisect_here(folder):
    """The conclusions on a whole job, without a replay process for each rank."""
    paths = sorted(folder.glob("rank*[0-9].arrow"))
    return ranks.combine([ranks.Member(dispatchdbg.load(path), replay_here(path)) for path in paths])
