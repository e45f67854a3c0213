"""Bisecting several processes: each trace is replayed alone, and the findings are then put together."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from dispatchdbg.analysis import evidence, ranks
from dispatchdbg.model.errors import TraceError, UsageError
from dispatchdbg.replay.ipc.pool import Pool
from dispatchdbg.replay.numerics.client import need_of
from dispatchdbg.report.job import JobReport
from dispatchdbg.report.progress import part_of_bar, progress_bar
from dispatchdbg.report.report import Report
from dispatchdbg.store.naming import traces_in
from dispatchdbg.store.paths import TracePaths, shown
from dispatchdbg.store.reader import Trace

Bisect = Callable[[Path, Pool], Report]


def bisect_each(
    given: Sequence[str | os.PathLike[str]], bisect: Bisect, device: str | None = None, *, replays: bool = True
) -> Report:
    if not given:
        raise UsageError("there is nothing to bisect: name a trace, several, or their folder")
    paths, named = traces_in(given), {TracePaths.of(one).trace for one in given}
    with Pool() as pool:
        if len(paths) == 1 and paths[0] in named:
            return bisect(paths[0], pool)
        pool.sharers = min(len(paths), pool.cores) if replays else 1
        outcomes = _Ranks(paths, named, bisect, device, pool).run()
    parts = [outcome for outcome in outcomes if isinstance(outcome, Report)]
    if not parts:
        raise next((outcome for outcome in reversed(outcomes) if isinstance(outcome, TraceError)), KeyboardInterrupt)
    members = [ranks.Member(Trace(part._path), part._conclusions) for part in parts]
    for member, part in zip(members, parts, strict=True):
        member.trace.info.options = part._info.options  # with what `ignore` adds to the recording's
    unreadable = [
        str(outcome or f"the bisect was interrupted before {shown(path)}")
        for path, outcome in zip(paths, outcomes, strict=True)
        if not isinstance(outcome, Report)
    ]
    with members[0].trace.on_trust(*(member.trace for member in members[1:])):
        found = ranks.combine(members)
    found.inconclusive_reasons += unreadable
    return JobReport(parts, found)


class _Ranks:
    """Bisects the traces in their order, as many at a time as the pool has seats for."""

    def __init__(self, paths: list[Path], named: set[Path], bisect: Bisect, device: str | None, pool: Pool) -> None:
        self._paths, self._named, self._bisect, self._device, self._pool = paths, named, bisect, device, pool
        self._waiting = deque(paths)
        self._outcomes: dict[Path, Report | TraceError] = {}
        self._done = dict.fromkeys(paths, 0)

    def run(self) -> list[Report | TraceError | None]:
        if self._pool.sharers == 1:
            for path in self._paths:
                with self._tolerating(path):
                    self._outcomes[path] = self._bisect(path, self._pool)
        else:
            with progress_bar("replaying", sum(map(_ops_in, self._paths))) as progress:
                self._pool.run([partial(self._work, progress)] * self._pool.sharers)
        return [self._outcomes.get(path) for path in self._paths]

    def _work(self, progress: Callable[[int], None]) -> None:
        def update(done: int) -> None:
            self._done[path] = done
            progress(sum(self._done.values()))

        while not self._pool.interrupted:
            try:
                path = self._waiting.popleft()
            except IndexError:
                return
            with self._tolerating(path), part_of_bar("replaying", update):
                with (trace := Trace(path)).on_trust():
                    need = need_of(trace, self._device)
                with self._pool.seat(need) as is_seated:
                    if is_seated:
                        self._outcomes[path] = self._bisect(path, self._pool)

    @contextmanager
    def _tolerating(self, path: Path) -> Iterator[None]:
        """One rank's damaged file, or another program's in the folder, must not hide what the rest show."""
        try:
            yield
        except TraceError as error:
            if path in self._named:
                raise
            self._outcomes[path] = error


def _ops_in(path: Path) -> int:
    try:
        return sum(evidence.COMPUTING.all(Trace(path)))
    except TraceError:
        return 0
