"""A CUDA graph's replay stands for the ops that were recorded during its capture."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from dispatchdbg.analysis.selection import with_detail
from dispatchdbg.model.events import CAPTURE, Event
from dispatchdbg.store.reader import Trace


class Captures:
    """Owns the captured events of a trace."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    @cached_property
    def _events(self) -> list[Event]:
        return list(with_detail(self._trace, "captured"))

    @cached_property
    def storages(self) -> set[int]:
        """Those that a graph may use at any later time, whether or not the program still holds them."""
        return {ref.storage for event in self._events for ref in (*event.inputs, *event.outputs)}

    def ops_of(self, replay: Event) -> Iterator[Event]:
        """As if they ran now. Each keeps its own index, and names the replay in its `detail`."""
        first, last = replay.details[CAPTURE]
        for event in self._events:
            if first <= event.index <= last:
                detail = {name: value for name, value in event.details.items() if name != "captured"}
                yield replace(
                    event, detail=json.dumps(detail | {"replay": replay.index}), step=replay.step, thread=replay.thread
                )
