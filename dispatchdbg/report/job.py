"""The report on the traces of several processes."""

import os
from collections.abc import Sequence
from dataclasses import replace

from dispatchdbg.model.findings import Conclusions
from dispatchdbg.report import text
from dispatchdbg.report.report import Report
from dispatchdbg.store.naming import traces_in
from dispatchdbg.store.paths import shown

_MOST_PATHS = 4


class JobReport(Report):
    """`parts` are the reports on each trace alone. The one that holds the first finding gives the next command."""

    def __init__(self, parts: Sequence[Report], conclusions: Conclusions) -> None:
        first = conclusions.findings[0].evidence["trace"] if conclusions.findings else None
        vars(self).update(vars(next((part for part in parts if str(part._path) == first), parts[0])))
        self._conclude(conclusions)
        self._paths = [part._path for part in parts]
        sources: dict[str, dict[str, str]] = {}
        for part in parts:
            for file, lines in part._info.sources.items():
                sources.setdefault(file, {}).update(lines)
        self._info = replace(self._info, sources=sources)

    def _where(self) -> str:
        return text.counted(len(self._paths), "trace") if len(self._paths) > 1 else super()._where()

    def _next_command(self) -> str | None:
        if not self._replayed and not self._info.options.get("light"):
            return text.command("bisect", *self._all(), *self._replay_flags)
        if (
            self.findings and {"collective", "replicas"} & (first := self.findings[0]).evidence.keys()
        ):  # it cannot run alone
            return text.command("show", shown(self._path), "--op", first.index)
        return super()._next_command()

    def _all(self) -> list[str]:
        if len(self._paths) > _MOST_PATHS:
            folder = os.path.commonpath(self._paths)
            if len({path.parent for path in self._paths}) == 1 and set(traces_in([folder])) == set(self._paths):
                return [shown(folder)]
        return [shown(path) for path in self._paths]
