"""One row for each step of each series: a loss, a parameter, a gradient or a module's output."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dispatchdbg.analysis.arrays import Array, numbers, positions
from dispatchdbg.analysis.history import writes as writing
from dispatchdbg.analysis.history.modules import ModuleOutputs
from dispatchdbg.analysis.history.named import NamedWrites, last_of_each_step
from dispatchdbg.analysis.history.writes import FORWARD, firsts, joined, lasts, peaks
from dispatchdbg.model.events import Phase
from dispatchdbg.model.names import TensorRole
from dispatchdbg.store import step_summaries
from dispatchdbg.store.container import refusing
from dispatchdbg.store.names import INDEX
from dispatchdbg.store.reader import Trace
from dispatchdbg.store.step_summaries import ROLES

ALL = "(all)"  # the name of all the tensors of a role, taken together
STATISTICS = ("min", "max", "abs_mean", "nan", "inf")
# `index` is the op that wrote the largest element, or -1. With no finite element, `min` is above `max`.
ROW = np.dtype(
    [
        *((name, np.int64) for name in ("series", "step", "index", "numel", "nan", "inf")),
        *((name, np.float64) for name in ("min", "max", "abs_mean")),
    ]
)
_MOST_REPEATED = 20_000_000  # rows of parameters that no op wrote in their step
_MOST_LOSSES = 8  # lines


class Series(NamedTuple):
    name: str
    role: str


class History:
    """Of a trace, or of some of its batches. `rows` are in the order of `series`, and then of steps."""

    def __init__(self, trace: Trace, batches: Sequence[int] | None = None) -> None:
        self.trace, self.series = trace, list[Series]()
        batches = range(len(trace.keys)) if batches is None else batches
        self.named, modules = NamedWrites(trace, batches), ModuleOutputs(trace)
        outputs, starts, last = [], [np.empty((0, 2), np.int64)], -1
        for number in batches:
            batch = trace.decode(number, (*writing.COLUMNS, "module"))
            self.named.add(writes := writing.writes_of(batch))
            results, codes = modules.add(batch, writes)
            outputs.append(_rows(results, codes))
            begins, last = firsts(steps := numbers(batch["step"])), batch["index"][-1].as_py()
            starts.append(np.column_stack([steps[begins], numbers(batch["index"])[begins]]))
        self.named.finish()
        self._find_steps(np.concatenate(starts), last)
        losses, scales = self.named.loss_values()
        gradients, codes, named_at = self.named.gradient_values(scales)
        activations = joined([*outputs, _rows(*modules.finish())], ROW)
        activations["step"] = self.step_of(activations["index"])
        met, first, which = np.unique(activations["series"], return_index=True, return_inverse=True)
        order, activations["series"] = met[np.argsort(first)], np.argsort(np.argsort(first))[which]  # as they return
        parts = [
            self._add(TensorRole.LOSS, *self._losses(losses)),
            self._add(TensorRole.PARAMETER, self.named.parameters, self._parameters()),
            self._add(
                TensorRole.GRADIENT,
                self.named.parameters,
                _rows(*last_of_each_step(gradients, codes, self._step_of_update(named_at))),
            ),
            self._add(TensorRole.ACTIVATION, [modules.paths[code] for code in order.tolist()], merged(activations)),
        ]
        self.rows = joined(parts, ROW)

    def _find_steps(self, starts: Array, last: int) -> None:
        """With no optimizer to end the steps, each backward pass is one."""
        losses = np.unique(self.named.losses[:, INDEX])
        self.counts_backward_passes = len(losses) > 1 and not starts[:, 0].any()
        if self.counts_backward_passes:
            self.steps, self._starts = np.arange(len(losses) + 1), np.append(starts[0, 1], losses + 1)
        else:
            self.steps, first = np.unique(starts[:, 0], return_index=True)
            self._starts = starts[first, 1]
        self._end = last + 1

    def step_of(self, indices: Array) -> Array:
        """Of forward ops."""
        return np.asarray(self.steps[np.maximum(self._starts.searchsorted(indices, "right") - 1, 0)], np.int64)

    def _step_of_update(self, indices: Array) -> Array:
        """Of the ops that follow a loss: backward, and what writes a parameter."""
        return np.asarray(np.maximum(self.step_of(indices) - self.counts_backward_passes, 0))

    def step_at(self, index: int, phase: str | None) -> int:
        return int((self.step_of if phase == Phase.FORWARD else self._step_of_update)(np.array([index]))[0])

    def span_of(self, step: int) -> tuple[int, int]:
        """The first index of a step, or of the next that the trace holds, and the first after it."""
        bounds = np.append(self._starts, self._end)
        return int(bounds[self.steps.searchsorted(step)]), int(bounds[self.steps.searchsorted(step, "right")])

    def _add(self, role: str, names: list[str], rows: Array) -> Array:
        """`series` has been a position among the names. Only those that have rows become a series."""
        codes, which = np.unique(rows["series"], return_inverse=True)
        rows["series"] = len(self.series) + which
        self.series += [Series(names[code], role) for code in codes.tolist()]
        return rows

    def _losses(self, losses: Array) -> tuple[list[str], Array]:
        """A program with several, as a GAN has, gets a series for each line."""
        lines, first, codes = np.unique(losses["line"], return_index=True, return_inverse=True)
        rows = _rows(losses, codes * (len(lines) <= _MOST_LOSSES))
        rows["step"] = self.step_of(rows["index"])
        if not 1 < len(lines) <= _MOST_LOSSES:
            return ["loss"], merged(rows)
        return [f"loss at {self.trace.event(index).location}" for index in losses["index"][first].tolist()], merged(
            rows
        )

    @cached_property
    def parameter_writes(self) -> tuple[Array, Array]:
        writes, codes = self.named.parameter_writes()
        writes["step"] = self._step_of_update(writes["index"])
        return writes, codes

    def _parameters(self) -> Array:
        """As each step left them. A value holds until the next write, or until steps are missing."""
        writes, codes = self.parameter_writes
        writes, codes = last_of_each_step(writes, codes, writes["step"])
        trained = self._step_of_update(self.named.writes["index"][self.named.writes["phase"] != FORWARD])
        steps = self.steps[self.steps <= max(trained.max(initial=0), writes["step"].max(initial=0))]
        at = steps.searchsorted(writes["step"])
        until = np.append(at[1:], 0)[: len(at)]
        until[lasts(codes)] = len(steps)
        gaps = np.append(np.flatnonzero(np.diff(steps) > 1) + 1, len(steps))
        counts = (np.minimum(until, gaps[gaps[:-1].searchsorted(at, "right")]) - at) * writes["is_known"]
        counts = counts if counts.sum() <= _MOST_REPEATED else np.minimum(counts, 1)
        rows = _rows(writes, codes).repeat(counts)
        rows["step"] = steps[np.repeat(at, counts) + positions(counts)]
        return rows

    def rows_of(self, series: int) -> Array:
        return self.rows[slice(*self._bounds[series : series + 2])]

    @cached_property
    def _bounds(self) -> list[int]:
        return list(self.rows["series"].searchsorted(np.arange(len(self.series) + 1)).tolist())

    @cached_property
    def totals(self) -> Array:
        """Each role's tensors taken together, in the steps that the trace holds. `series` is a position in ROLES."""
        rows = self.rows.copy()
        rows["series"] = np.array([ROLES.index(TensorRole(one.role)) for one in self.series], np.int64)[rows["series"]]
        return merged(rows)

    @cached_property
    def dropped(self) -> Array:
        """As `totals`, for the steps whose events were dropped."""
        with refusing(self.trace.path):
            kept = step_summaries.from_text(self.trace.info.step_summaries)
        held = self.totals["step"] * len(ROLES) + self.totals["series"]
        kept = kept[~np.isin(kept["step"] * len(ROLES) + kept["role"], held)]
        rows = np.zeros(len(kept), ROW)
        for name in ("step", *STATISTICS):
            rows[name] = kept[name]
        rows["series"], rows["index"], rows["numel"] = kept["role"], -1, rows["nan"] + rows["inf"] + 1
        return merged(rows)

    def overall(self, role: TensorRole) -> Array:
        """Of one role, in every step that anything is known of."""
        rows = joined([one[one["series"] == ROLES.index(role)] for one in (self.dropped, self.totals)], ROW)
        return rows[np.argsort(rows["step"])]

    def table(self) -> pa.Table:
        series = [*self.series, *(Series("loss" if role == TensorRole.LOSS else ALL, role) for role in ROLES)]
        dropped = self.dropped.copy()
        dropped["series"] += len(self.series)
        rows = joined([dropped, self.rows], ROW)
        order = np.argsort(rows["step"], kind="stable")
        columns = {name: np.ascontiguousarray(rows[name])[order] for name in ("step", "series", *STATISTICS)}
        is_empty, which = columns["min"] > columns["max"], columns["series"]
        return pa.table(
            {
                "step": columns["step"],
                "name": pa.array([_as_utf8(one.name) for one in series], pa.string()).take(which),
                "role": pa.array([str(one.role) for one in series], pa.string()).take(which),
                **{name: pa.array(columns[name], mask=is_empty) for name in ("min", "max", "abs_mean")},
                **{name: columns[name] for name in ("nan", "inf")},
            }
        )


def _as_utf8(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _rows(writes: Array, codes: Array) -> Array:
    rows = np.empty(len(writes), ROW)
    for name in ("step", "index", "numel", "nan", "inf", "min", "max"):
        rows[name] = writes[name]
    rows["series"], rows["abs_mean"] = codes, writes["abs_sum"] / np.maximum(_finite_count(writes), 1)
    return rows


def _finite_count(rows: Array) -> Array:
    counts: Array = np.maximum(rows["numel"] - rows["nan"] - rows["inf"], 0)
    return counts


def merged(rows: Array) -> Array:
    """One row for each series and step, as if its tensors were one."""
    if not len(rows):
        return rows
    rows = rows.take(np.lexsort((rows["step"], rows["series"])))
    starts = firsts(rows["series"], rows["step"])
    if len(starts) == len(rows):
        return rows
    sizes, finite = peaks(rows), _finite_count(rows)
    largest = np.repeat(np.fmax.reduceat(sizes, starts), np.diff(np.append(starts, len(rows))))
    result = rows[np.minimum.reduceat(np.where(sizes < largest, len(rows), np.arange(len(rows))), starts)]
    for name, combine in (("numel", np.add), ("nan", np.add), ("inf", np.add), ("min", np.fmin), ("max", np.fmax)):
        result[name] = combine.reduceat(rows[name], starts)
    with np.errstate(over="ignore", invalid="ignore"):
        total = np.add.reduceat(rows["abs_mean"] * finite, starts)
    result["abs_mean"] = total / np.maximum(np.add.reduceat(finite, starts), 1)
    return result
