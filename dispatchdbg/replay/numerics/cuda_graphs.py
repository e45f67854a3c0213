"""Checking a CUDA graph's replay: its captured ops are checked one by one, and together they count as one op."""

from collections.abc import Iterator
from contextlib import contextmanager

from dispatchdbg.model.coverage import Coverage, Reason, Unchecked
from dispatchdbg.model.events import CAPTURE, FREED, Event, Progress
from dispatchdbg.replay.numerics.state import CheckState
from dispatchdbg.replay.runtime.digests import are_close
from dispatchdbg.replay.runtime.memory import Trust


class GraphChecker:
    """Owns the rows of each capture until the graph's first replay, with which they are counted."""

    def __init__(self, state: CheckState) -> None:
        self._state, self._captured = state, dict[int, Event]()
        self.may_vary = False  # an op of the graph that is being replayed need not repeat its bits

    def captured(self, event: Event) -> None:
        self._captured[event.index] = event

    def finish(self) -> None:
        for event in self._captured.values():
            self._state.conclusions.coverage.skip(Reason.NEVER_RAN, event)
        self._captured.clear()

    @contextmanager
    def around(self, replay: Event) -> Iterator[None]:
        found, trust = self._state.conclusions, self._state.replayer.trust_in(replay)
        outer, inner, self.may_vary = found.coverage, Coverage(), False
        found.coverage = inner
        try:
            yield
        finally:
            found.coverage = outer
        outer.graph_nodes += inner.total + inner.graph_nodes
        outer.graph_nodes_checked += inner.checked + inner.graph_nodes_checked
        first, last = replay.details[CAPTURE]
        count = 1 + len([self._captured.pop(index) for index in list(self._captured) if first <= index <= last])
        unchecked = next((one for one in inner.unchecked_ops if one.prevents_clean), None)
        if FREED in replay.details or replay.progress == Progress.STARTED:
            unchecked = Unchecked(Reason.BAD_INPUT if FREED in replay.details else Reason.FAILED, replay.op)
        elif not (unchecked or inner.checked) and (left_out := self._state.scope.leaves_out(replay)):
            self._is_as_recorded(replay, trust)  # for the trust in its outputs
            unchecked = Unchecked(left_out)
        elif not unchecked and not self._is_as_recorded(replay, trust):
            unchecked = Unchecked(Reason.NOT_REPRODUCED, replay.op, replay.file, replay.line, index=replay.index)
        if unchecked:
            outer.skip_as(unchecked, count)
        else:
            outer.checked += count

    def _is_as_recorded(self, replay: Event, trust: Trust) -> bool:
        """False if the run had other results than these ops give, and nothing explains that."""
        state = self._state
        digests = state.bind(replay, {ref.name: state.memory.tensor(ref) for ref in replay.outputs}, set())
        for ref in digests.differing:
            state.memory.slot(ref).trust = max(state.memory.slot(ref).trust, Trust.DRIFTED)
        for ref in (ref for ref in digests.matching if ref.fills_storage):
            state.memory.slot(ref).trust = Trust.EXACT
        state.count(replay, digests, trust, None)
        if trust != Trust.EXACT or self.may_vary or state.setup.differences.get(replay.device or ""):
            return True
        far = (
            ref
            for ref in digests.differing
            if not (ref.digest and are_close(ref.digest, digests.replayed[ref.name], ref.numel))
        )
        return all(state.memory.slot(ref).cause is not None for ref in far)
