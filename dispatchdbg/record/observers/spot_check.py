"""The option `spot_check`: choosing the few calls that the shadow checks, so that a real job can run with it."""

import random
from collections import Counter
from collections.abc import Hashable

import torch

from dispatchdbg.ops.call import Call
from dispatchdbg.record.core import OpenEvent, Recorder

MEAN_GAP = 2500  # events between two samples. A check costs what some 35 to 200 events do
_MOST_SHAPES = 64  # of one op on one line. Decoding has new ones at every token
_MOST_REGION_INPUT = 1 << 24  # elements. A region is checked whole, with all its activations in float64
_MOST_REMEMBERED = 1 << 16


class SpotCheck:
    """Owns the calls that have been checked, and the index of the next sample."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._random = recorder, random.Random(0)
        self._met: set[Hashable] = set()
        self._shapes = Counter[Hashable]()
        self._draw()

    def _draw(self) -> None:
        self._next = self._recorder.next_index + round(self._random.expovariate(1 / MEAN_GAP))
        self._recorder.observe_from(self._next)

    def chooses(self, event: OpenEvent, inputs: list[torch.Tensor], *, is_region: bool) -> bool:
        if is_due := self._recorder.next_index >= self._next:
            self._draw()
        if is_region:
            return self._is_new(event.plan) and sum(tensor.numel() for tensor in inputs) <= _MOST_REGION_INPUT
        return (self._is_new(event.plan) and self._is_distinct(event, inputs)) or is_due

    def _is_distinct(self, event: OpenEvent, inputs: list[torch.Tensor]) -> bool:
        """A plan also goes by thread and offset, which choose no other kernel."""
        if (op := event.plan.op) and not self._is_new(Call(op, op.bind(event.args, event.kwargs)).signature()):
            return False
        self._shapes[line := (event.work.name, *event.at.site.stack[:1])] += 1
        if self._shapes[line] <= _MOST_SHAPES:
            return True
        return self._is_new((line, *(tensor.numel().bit_length() for tensor in inputs)))

    def _is_new(self, key: Hashable) -> bool:
        if key in self._met:
            return False
        if len(self._met) >= _MOST_REMEMBERED:
            self._met.clear()
        self._met.add(key)
        return True
