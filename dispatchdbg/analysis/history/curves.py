"""A history as curves to draw, in a terminal or on the page."""

from typing import NamedTuple

import numpy as np

from dispatchdbg.analysis.arrays import Array
from dispatchdbg.analysis.history.series import ALL, History
from dispatchdbg.model.names import TensorRole
from dispatchdbg.store.step_summaries import ROLES


class Curve(NamedTuple):
    name: str
    role: str
    rows: Array

    @property
    def values(self) -> Array:
        """A loss with its sign, and any other tensor's mean magnitude. NaN where no element is finite."""
        rows = self.rows
        with np.errstate(invalid="ignore"):
            values = np.copysign(rows["abs_mean"], rows["max"]) if self.role == TensorRole.LOSS else rows["abs_mean"]
        return np.where(rows["min"] > rows["max"], np.nan, values)

    @property
    def is_faulty(self) -> Array:
        """An Inf in a module's output may be a mask."""
        faults: Array = self.rows["nan"] + self.rows["inf"] * (self.role != TensorRole.ACTIVATION) > 0
        return faults


def curves_of(history: History) -> list[Curve]:
    """Each role begins with all of its tensors together, which reaches back into the steps that were dropped."""
    curves = []
    for role in ROLES:
        own = [Curve(*one, history.rows_of(at)) for at, one in enumerate(history.series) if one.role == role]
        overall = Curve(ALL, role, history.overall(role))
        if role == TensorRole.LOSS and len(own) <= 1:
            own, overall = [], overall._replace(name="loss")
        has_more = len(overall.rows) > max((len(one.rows) for one in own), default=0)
        is_wanted = len(history.dropped) or not own if role == TensorRole.LOSS else has_more or len(own) > 1
        curves += [overall] * bool(is_wanted and len(overall.rows)) + own
    return curves
