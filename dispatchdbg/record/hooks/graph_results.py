"""Noticing that a program takes the results of two replays of a CUDA graph for two tensors, when they are one.

A trace has storages and layouts, but not which Python object an op was given. So that is followed here.
"""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.model.events import OVERWRITTEN, Access
from dispatchdbg.ops.operator import leaves
from dispatchdbg.record.core import Observer, OpenEvent, Recorder

_JOINS = ("cat", "stack")
_COMPARES = ("sub", "eq", "ne", "equal", "allclose", "dist", "mse_loss")
_MOST_KEPT = 4096  # views of one result, and replays that nothing read


@dataclass
class _Result:
    unread: deque[int] = field(default_factory=lambda: deque(maxlen=_MOST_KEPT))  # replays since it was last read
    latest: int = -1
    # By a tensor's identity: the replay after which it was taken, and the line that took it.
    views: dict[int, tuple[int, object]] = field(default_factory=dict)
    read: dict[tuple[Any, ...], int] = field(
        default_factory=dict
    )  # since the latest replay: a line's view, and its replay


class ResultObserver(Observer):
    """Owns what is known of each storage that a replay overwrites."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._results = recorder, dict[int, _Result]()

    def replayed(self, event: OpenEvent) -> None:
        for layout, state in zip(event.plan.inputs, event.states, strict=True):
            if layout.access == Access.WRITE:
                result = self._results.setdefault(state.id, _Result())
                self._recorder.memory.watch(state)
                result.unread.extend([event.index] * (result.latest != event.index))
                result.latest, result.read = event.index, {}
            elif other := self._results.get(state.id):  # another graph reads it
                other.unread.clear()

    def ended(self, event: OpenEvent, result: Any, outputs: list[torch.Tensor]) -> None:
        if not event.plan.op or self._results.keys().isdisjoint(state.id for state in event.states):
            return
        given = [item for _, item in leaves("", [event.args, list(event.kwargs.values())]) if torch.is_tensor(item)]
        if event.plan.is_view:
            self._viewed(event, given[0], outputs)
        elif len(given) == len(event.states):
            self._read(event, given)

    def _viewed(self, event: OpenEvent, base: torch.Tensor, views: list[torch.Tensor]) -> None:
        if result := self._results.get(event.states[0].id):
            if len(result.views) > _MOST_KEPT:
                result.views.clear()
            taken = result.views.get(torch_compat.identity_of(base), (result.latest, tuple(event.at.site.stack[:1])))
            result.views |= dict.fromkeys(map(torch_compat.identity_of, views), taken)

    def _read(self, event: OpenEvent, given: list[torch.Tensor]) -> None:
        inputs, family = list(zip(given, event.plan.inputs, event.states, strict=True)), event.plan.op.family  # type: ignore[union-attr]
        counts = Counter((state.id, layout[2:]) for _, layout, state in inputs)
        for tensor, layout, state in inputs:
            if (result := self._results.get(state.id)) is None or layout.access not in (Access.READ, Access.UPDATE):
                continue
            older, count = None, counts[state.id, layout[2:]]
            if view := result.views.get(torch_compat.identity_of(tensor)):
                other = result.read.setdefault((view[1], layout[2:]), view[0])
                older = min(other, view[0]) if other != view[0] else None
            # The tensor itself, kept once for each replay. A replay before those may have been a warm-up.
            elif 1 < count <= len(result.unread) and (
                family in _COMPARES or (family in _JOINS and (count > 2 or count == len(result.unread)))
            ):
                older = result.unread[-count]
            if older is not None:
                self._recorder.annotate(
                    event, **{OVERWRITTEN: {"input": layout.name, "replay": older, "latest": result.latest}}
                )
                break
        for _, _, state in inputs:
            if result := self._results.get(state.id):
                result.unread.clear()
