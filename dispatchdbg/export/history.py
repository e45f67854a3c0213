"""A run's history for the page: each role's curve over some hundreds of steps, and every series in some of those."""

from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np

from dispatchdbg.analysis.arrays import Array, numbers
from dispatchdbg.analysis.history import jumps
from dispatchdbg.analysis.history.curves import Curve, curves_of
from dispatchdbg.analysis.history.series import ALL, History
from dispatchdbg.analysis.history.writes import lasts, peaks
from dispatchdbg.export.subject import Subject
from dispatchdbg.export.timeline import rounded
from dispatchdbg.model.names import TensorRole

_MOST_STEPS = 400
_MOST_CELLS = 24_000  # series times the steps in which each is given
_LEAST_DETAILED = 8
_MOST_MARKED = 3
_LOSS_DIGITS = 5  # in a short run, a loss may move by less than 1%


class HistoryCharts:
    def __init__(self, subject: Subject) -> None:
        self._trace, history = subject.run.trace, History(subject.run.trace)
        curves = curves_of(history)
        leads = {curve.role: curve for curve in reversed(curves)}
        self._leads = [curve for curve in curves if curve is leads[curve.role] or curve.role == TensorRole.LOSS]
        others = [curve for curve in curves if not any(curve is lead for lead in self._leads)]
        self._others = others[: _MOST_CELLS // _LEAST_DETAILED]
        self._left_out, self._marks = len(others) - len(self._others), _marks(subject, history)
        self._all = np.unique(np.concatenate([np.empty(0, np.int64), *(one.rows["step"] for one in self._leads)]))
        near = [step + offset for offset in (0, -1, 1, -2, 2) for step in self._marks]
        count = max(min(_MOST_CELLS // max(len(self._others), 1), _MOST_STEPS), _LEAST_DETAILED)
        self._detailed = self._choose(near[: count // 2], count)
        self._steps = np.union1d(self._detailed, self._choose([], _MOST_STEPS))

    def _choose(self, wanted: list[int], count: int) -> Array:
        """Those that are wanted, both ends, and of each stretch its worst step, so that no spike is lost."""
        steps = self._all
        if len(steps) <= count:
            return steps
        worst = np.zeros(len(steps))
        for curve in self._leads:
            sizes = peaks(curve.rows)
            with np.errstate(over="ignore"):
                share = np.where(curve.is_faulty, np.inf, sizes / (np.median(sizes) or 1))
            np.maximum.at(worst, steps.searchsorted(curve.rows["step"]), share)
        stretch = np.arange(len(steps)) * max(count - len(wanted) - 2, 1) // len(steps)
        order = np.lexsort((-steps, worst, stretch))
        return np.union1d(steps[order[lasts(stretch[order])]], np.intersect1d(steps, [*wanted, steps[0], steps[-1]]))

    @property
    def ops(self) -> list[int]:
        """Those that wrote the losses that are drawn."""
        losses = (self._rows(one, self._steps) for one in self._leads if one.role == TensorRole.LOSS)
        return [index for rows in losses for index in rows["index"].tolist() if index >= 0]

    @staticmethod
    def _rows(curve: Curve, steps: Array) -> Array:
        return curve.rows.compress(np.isin(curve.rows["step"], steps))

    def heading(self) -> dict[str, Any]:
        """All but the series."""
        marks = [[step, text] for step, text in self._marks.items()]
        totals = {"steps": len(self._all), "series": len(self._leads) + len(self._others) + self._left_out}
        return {"steps": self._steps.tolist(), "detailed": self._detailed.tolist(), "marks": marks, "totals": totals}

    def series(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """The leading curves first, and the lines that their cells refer to by position.

        A cell has its step, the value that is drawn, min, max, the counts of NaN and Inf, its op, and that op's line.
        """
        curves = [one._replace(rows=self._rows(one, self._steps)) for one in self._leads]
        curves += [one._replace(rows=self._rows(one, self._detailed)) for one in self._others]
        lines = self._lines(np.unique(np.concatenate([[-1], *(curve.rows["index"] for curve in curves)])))
        places = {line: at for at, line in enumerate(dict.fromkeys(lines.values()))}
        series = []
        for at, curve in enumerate(curves):
            columns = [curve.rows[name].tolist() for name in ("step", "min", "max", "nan", "inf", "index")]
            short = partial(rounded, digits=_LOSS_DIGITS) if curve.role == TensorRole.LOSS else rounded
            cells = [
                [step, short(value), *map(short, (low, high) if low <= high else (value, value)), nan, inf]
                + ([index, places[lines[index]]] if index in lines else [None, None])
                for value, step, low, high, nan, inf, index in zip(curve.values.tolist(), *columns, strict=True)
            ]
            flags = {"leads": at < len(self._leads), "together": curve.name == ALL}
            series.append({"name": curve.name, "role": curve.role, "cells": cells, **flags})
        source = self._trace.info.source
        return series, [
            {"place": f"{PurePath(file).name}:{line}" if file else "", "source": (source(file, line) or "").strip()}
            for file, line in places
        ]

    def _lines(self, indices: Array) -> dict[int, tuple[str | None, int | None]]:
        lines: dict[int, tuple[str | None, int | None]] = {}
        for batch in self._trace.batches(["index", "file", "line"]):
            rows = batch.filter(np.isin(numbers(batch["index"]), indices)).to_pydict()
            lines.update(zip(rows["index"], zip(rows["file"], rows["line"], strict=True), strict=True))
        return lines


def _marks(subject: Subject, history: History) -> dict[int, str]:
    """The steps to look at, the most telling first."""
    marks: dict[int, str] = {}
    for finding in subject.report.findings[:_MOST_MARKED]:
        if (index := subject.index_in(subject.run, finding)) is not None and len(history.steps):
            step = history.step_at(index, finding.phase)
            if (start := finding.evidence.get("start", {}).get("step", step)) != step:
                marks.setdefault(start, "first jump")
            marks.setdefault(step, finding.kind)
    for jump in list(jumps.spikes(history))[:_MOST_MARKED]:
        marks.setdefault(jump.step, "spike")
    return marks
