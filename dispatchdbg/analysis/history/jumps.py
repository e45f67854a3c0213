"""The steps in which a series leaves its usual range."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dispatchdbg.analysis.arrays import Array
from dispatchdbg.analysis.history.series import History
from dispatchdbg.analysis.history.writes import peaks
from dispatchdbg.model.names import TensorRole
from dispatchdbg.store.step_summaries import ROLES

_WINDOW = 20  # steps that show the usual range
LEAST_STEPS = 3  # of those
FACTOR = 10  # over the largest of them, for a tensor
_MOVES, _LOSS_FACTOR = 5, 1.5  # a loss is above them by that many times its largest move, and by that factor
_SURE_STEPS, _SURE_FACTOR = 10, 50  # with no failure to explain, a spike needs that many steps or that factor
_WHAT = {
    TensorRole.PARAMETER: "the largest parameter",
    TensorRole.GRADIENT: "the largest gradient",
    TensorRole.ACTIVATION: "the largest output of a module",
}


class Jump(NamedTuple):
    what: str
    step: int
    at: int  # the op that wrote the value, or -1 if its step was dropped
    value: float
    usual: float  # the largest in the steps before
    steps_before: int

    def __str__(self) -> str:
        return f"{self.what} jumped to {self.value:.4g} in step {self.step}, from at most {self.usual:.4g}"


def _values(rows: Array, role: str) -> Array:
    return rows["max"] if role == TensorRole.LOSS else peaks(rows)


def _jumps(rows: Array, role: TensorRole, name: str = "loss") -> list[Jump]:
    rows = rows[rows["min"] <= rows["max"]]
    if len(values := _values(rows, role)) <= LEAST_STEPS:
        return []
    windows = sliding_window_view(np.append(np.full(_WINDOW, values[0]), values[:-1]), _WINDOW)
    high = windows.max(1)
    with np.errstate(over="ignore", invalid="ignore"):
        if role == TensorRole.LOSS:
            is_jump = (values - high > _MOVES * abs(np.diff(windows)).max(1)) & (values > _LOSS_FACTOR * abs(high))
        else:
            is_jump = (values > FACTOR * high) & (high > 0)
    # After a stretch that was not recorded, the steps before it say little.
    steps = rows["step"]
    is_jump[2:] &= np.diff(steps)[1:] <= _WINDOW * np.diff(steps)[:-1]
    what = _WHAT.get(role, f"the {name}")
    found = np.flatnonzero(is_jump[LEAST_STEPS:]) + LEAST_STEPS
    return [Jump(what, int(steps[at]), int(rows["index"][at]), values[at], high[at], at) for at in found.tolist()]


def spikes(history: History) -> Iterator[Jump]:
    """Of each loss, once for each stretch of steps. One that stays far below the first losses is only a hard batch."""
    losses = [(one.name, history.rows_of(at)) for at, one in enumerate(history.series) if one.role == TensorRole.LOSS]
    for name, rows in losses if len(losses) > 1 else [("loss", history.overall(TensorRole.LOSS))]:
        last, first = -_WINDOW, peaks(rows[:LEAST_STEPS])
        for jump in _jumps(rows, TensorRole.LOSS, name):
            is_sure = jump.steps_before >= _SURE_STEPS or jump.value > _SURE_FACTOR * abs(jump.usual)
            if is_sure and jump.value > np.median(first) / 2:
                if jump.steps_before >= last + _WINDOW:
                    yield jump
                last = jump.steps_before


def just_before(history: History, spike: Jump) -> Jump | None:
    """An update that was too large shows in the parameters, and in the loss only one step later."""
    found = []
    for role in _WHAT:
        rows = history.overall(role)
        found += _jumps(rows[rows["step"] <= spike.step][-2 * _WINDOW :], role)
    near = (one for one in found if one.step >= spike.step - 1 and 0 <= one.at < spike.at)
    return min(near, key=lambda one: one.at, default=None)


def lasting_until(history: History, step: int, index: int) -> Iterator[Jump]:
    """The jumps after which the run never came back to its usual range, before it failed at this step and op."""
    series = {role: history.overall(role) for role in ROLES}
    found = [jump for role, rows in series.items() for jump in _jumps(rows, role) if jump.step <= step]
    for jump in sorted((one for one in found if one.at < index), key=lambda one: one.step):
        steps, abnormal = set[int](), set[int]()
        for role, rows in series.items():
            before, after = rows[rows["step"] < jump.step][-_WINDOW:], rows[rows["step"] > jump.step]
            after = after[after["step"] < step]
            steps.update(after["step"].tolist())
            if len(before):
                is_high = _values(after, role) > 2 * abs(_values(before, role).max())
                abnormal.update(after["step"][is_high | (after["min"] > after["max"])].tolist())
        if abnormal == steps:
            yield jump
