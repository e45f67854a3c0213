"""From the path that the user gave to a file for each process, and back from there to the files."""

import contextlib
import glob
import itertools
import os
import re
import socket
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from dispatchdbg.model.errors import TraceError, UsageError
from dispatchdbg.model.identity import Identity
from dispatchdbg.store import lifecycle, schema
from dispatchdbg.store.container import CheckedFile
from dispatchdbg.store.locks import exclusively
from dispatchdbg.store.paths import TracePaths, shown

_FIELD = re.compile(r"\{(\w+)\}")
_FIELDS = ("rank", "host", "pid", "job")
_COMPANIONS = (".values.arrow", ".prev.arrow")
_ANY_RANK = 10**18 - 1  # stands in a name for the number of a rank


def _with_part(path: Path, part: str) -> Path:
    stem = path.name.removesuffix(".arrow")
    return path.with_name(f"{stem}.{part}{path.name[len(stem) :]}")


def _as_rank(me: Identity, rank: int) -> Identity:
    return replace(me, rank=rank, world_size=rank + 2)


class Template:
    """An output path, which may hold {rank}, {host}, {pid} and {job}."""

    def __init__(self, output: str | os.PathLike[str]) -> None:
        self.path = TracePaths.of(output).trace
        self._fields = set(_FIELD.findall(os.fspath(output)))
        if unknown := sorted(self._fields - set(_FIELDS)):
            raise UsageError(f"cannot write {output}: a path takes {{{'}, {'.join(_FIELDS)}}}, not {{{unknown[0]}}}")

    def check(self, me: Identity) -> None:
        """For a launcher, which should fail before its job starts. It does not know which ranks the job will have."""
        with contextlib.suppress(OSError), lifecycle.writing(self.path):  # on a full disk, each process warns
            lifecycle.make_folder(next(folder for folder in self.path.parents if not _FIELD.search(str(folder))))
        for process in (me, *(_as_rank(me, rank) for rank in self._ranks_with_files(me))):
            paths = self.for_process(process, shared=True)
            with contextlib.suppress(OSError), lifecycle.writing(paths.trace):
                lifecycle.check_replaceable(paths)

    def _ranks_with_files(self, me: Identity) -> list[int]:
        stem = str(self.for_process(_as_rank(me, _ANY_RANK), shared=True).trace).removesuffix(".arrow")
        pattern = re.compile(re.escape(stem).replace(str(_ANY_RANK), "([0-9]+)"))
        names = glob.glob(glob.escape(stem).replace(str(_ANY_RANK), "[0-9]*") + "*")  # noqa: PTH207
        return sorted({int(found[1]) for found in map(pattern.match, names) if found and found.lastindex})

    def for_process(self, me: Identity, *, shared: bool) -> TracePaths:
        """`shared` says that every rank was given this same path, so each adds its number."""
        job = me.job or me.launch or "local"
        values = {"rank": me.rank or 0, "host": socket.gethostname(), "pid": os.getpid(), "job": job}
        safe = {name: re.sub(r"[^\w.-]", "_", str(values[name])) for name in self._fields}
        path = Path(_FIELD.sub(lambda field: safe.get(field[1], field[0]), str(self.path)))
        if "pid" not in self._fields and path.name:
            if shared and me.has_peers and "rank" not in self._fields:
                path = _with_part(path, f"rank{me.rank}")
            if me.restart and (shared or self._fields):
                path = _with_part(path, f"restart{me.restart}")
        return TracePaths(path)

    @contextlib.contextmanager
    def claimed(self, wanted: TracePaths, me: Identity) -> Iterator[TracePaths]:
        """The wanted path, or one beside it if another process has that. No other can take it inside the block."""
        with lifecycle.writing(wanted.trace):
            lifecycle.make_folder(wanted.trace.parent)
        parts = itertools.chain(
            [f"rank{me.rank}"] if me.has_peers and f"rank{me.rank}" not in wanted.trace.name else [],
            [f"pid{os.getpid()}"],
            (f"pid{os.getpid()}-{number}" for number in itertools.count(2)),
        )
        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError):  # if the folder cannot be written, creating the trace says so
                held.enter_context(exclusively(Path(f"{wanted.journal}.lock")))
            others = (TracePaths(_with_part(wanted.trace, part)) for part in parts)
            yield next(paths for paths in itertools.chain([wanted], others) if not _is_taken(paths, me))

    def written_by(self, launch: str) -> list[Path]:
        """The traces of the processes that one `dispatchdbg run` started."""
        pattern = _FIELD.sub("*", glob.escape(str(self.path).removesuffix(".arrow"))) + "*"
        candidates = _traces_among(map(Path, glob.glob(pattern)))  # noqa: PTH207
        return [path for path in candidates if Identity.of(_environment(path)).launch == launch]


def _is_taken(paths: TracePaths, me: Identity) -> bool:
    """By a recording that may be live, or by a finished one of this job. An earlier job's trace only moves aside."""
    with lifecycle.writing(paths.trace):
        if lifecycle.is_recording(paths) is not False:
            return True
    environment = _environment(paths.trace)
    if not environment or (environment.get("pid"), environment.get("host")) == (os.getpid(), socket.gethostname()):
        return False
    owner = Identity.of(environment)
    if me.launch and owner.launch == me.launch:
        return True
    same_job = (owner.job, owner.rendezvous, owner.world_size) == (me.job, me.rendezvous, me.world_size)
    return me.has_peers and same_job and (owner.rank != me.rank or owner.restart < me.restart)


def _environment(path: Path) -> dict[str, object]:
    try:
        environment = CheckedFile(path, "events", schema.EVENTS).info.get("environment") if path.is_file() else None
    except (TraceError, OSError):
        return {}
    return environment if isinstance(environment, dict) else {}


def _traces_among(paths: Iterable[Path]) -> list[Path]:
    def naturally(path: Path) -> list[str]:
        return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]

    return sorted((path for path in paths if path.is_file() and not path.name.endswith(_COMPANIONS)), key=naturally)


def traces_in(given: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Files, patterns with a `*`, and for a folder the traces in it or, failing that, in its subfolders."""
    found: list[Path] = []
    for path in (TracePaths.of(one).trace for one in given):
        if not path.is_dir():
            matches = _traces_among(path.parent.glob(path.name)) if "*" in path.name and not path.exists() else []
            found += matches or [path]
        elif inside := _traces_among(path.glob("*.arrow")) or _traces_among(path.glob("*/*.arrow")):
            found += inside
        else:
            raise TraceError(f"{shown(path)} is a folder with no trace in it")
    # The shell's `trace.*.arrow` also names the values and the earlier run.
    companions = {
        file for paths in map(TracePaths, found) for file in (paths.values, paths.previous.trace, paths.previous.values)
    }
    return [path for path in dict.fromkeys(found) if path not in companions]
