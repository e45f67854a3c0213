"""How many cores and how much memory a check may take here and now."""

import contextlib
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_SAMPLE_S = 0.1


def _numbers(path: Path) -> list[int]:
    """Empty if the file is missing, or says that there is no limit."""
    try:
        return [number for number in map(int, path.read_text().split()) if number >= 0]
    except (OSError, ValueError):
        return []


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control group and those above it, in either version of cgroups. Each one's limit holds."""
    with contextlib.suppress(OSError, ValueError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(name.lstrip("/"))
                yield from (root / controllers / folder for folder in (group, *group.parents))


def core_limit(root: Path = _CGROUPS) -> int:
    limits = [len(os.sched_getaffinity(0))]
    for group in _groups(root, "cpu"):
        pair = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us") + _numbers(
            group / "cpu.cfs_period_us"
        )
        limits += [pair[0] // pair[1]] if len(pair) == 2 and pair[1] else []
    if (asked := os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()).isdecimal() and int(asked):
        limits.append(int(asked))
    return max(min(limits), 1)


def _ticks() -> tuple[int, int, int]:
    """Idle and all, of the cores that this process may use, and how many those are."""
    names = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    rows = [words for line in Path("/proc/stat").read_text().splitlines() if (words := line.split())[0] in names]
    return sum(int(row[4]) + int(row[5]) for row in rows), sum(sum(map(int, row[1:9])) for row in rows), len(rows)


def idle_cores() -> float:
    """Measured, since the load average still counts the job that has just ended. Infinite if nothing tells."""
    with contextlib.suppress(OSError, ValueError, IndexError, ZeroDivisionError):
        idle, total, _ = _ticks()
        time.sleep(_SAMPLE_S)
        later_idle, later_total, count = _ticks()
        return count * (later_idle - idle) / (later_total - total)
    return math.inf


def free_memory(root: Path = _CGROUPS) -> int:
    lines = (line.split() for line in Path("/proc/meminfo").read_text().splitlines())
    free = [int(words[1]) << 10 for words in lines if words[0] == "MemAvailable:"]
    for group in _groups(root, "memory"):
        for limit, usage in (("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes")):
            if len(pair := _numbers(group / limit) + _numbers(group / usage)) == 2:
                free.append(pair[0] - pair[1] + _cached(group))
    return min(free, default=0)


def share_of_free_memory() -> int:
    """The ranks on one host reach the same op at the same time. torchrun says how many they are."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return free_memory() // (max(int(ranks), 1) if ranks.isdecimal() else 1)


def _cached(group: Path) -> int:
    """Pages of files, such as the trace that was just written, which count as used but are given up on demand."""
    with contextlib.suppress(OSError, ValueError):
        counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        return int(counts.get("inactive_file", 0)) + int(counts.get("active_file", 0))
    return 0
