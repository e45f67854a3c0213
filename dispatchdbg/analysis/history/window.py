"""The writes of a few steps: which are far above the same op's in the steps before, and which led to which."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dispatchdbg.analysis.arrays import Array, Texts, mix, numbers
from dispatchdbg.analysis.history import writes as writing
from dispatchdbg.analysis.history.series import History
from dispatchdbg.analysis.history.writes import FORWARD, OPTIMIZER, joined, peaks
from dispatchdbg.analysis.selection import as_mask
from dispatchdbg.model.events import Event

USUAL_STEPS = 8
FACTOR = 4  # over the same op in those steps. Only the ancestors of a jump are asked, so it may be small
_MOST_EVENTS = 400_000


class Ancestor(NamedTuple):
    at: int  # among the window's writes
    forward: int  # of a backward op, the index of its forward op; or -1


class Window:
    """From some steps before `step` up to the event at `last`."""

    def __init__(self, history: History, step: int, last: int) -> None:
        self._trace = trace = history.trace
        self.first = max(history.span_of(step - 1 - USUAL_STEPS)[0], last - _MOST_EVENTS)
        parts, modules, in_module = [], [np.empty(0, np.uint64)], [np.empty(0, bool)]
        for number in trace.batches_between(self.first, last):
            batch = trace.decode(number, (*writing.COLUMNS, "module"))
            writes = writing.writes_of(batch)
            parts.append(writes := writes[(self.first <= writes["index"]) & (writes["index"] <= last)])
            modules.append(Texts(batch["module"]).hashes()[writes["row"]])
            in_module.append(as_mask(batch["module"].is_valid())[writes["row"]])
        self.writes = writes = joined(parts)
        self.is_of_model = np.concatenate(in_module) | (writes["phase"] != FORWARD)
        counts = np.where(writes["phase"] == OPTIMIZER, writes["numel"], 0)  # one line updates every parameter
        columns = (writes[name] for name in ("op", "line", "phase", "position", "is_float"))
        self.keys = mix(*columns, np.concatenate(modules), counts)  # the same op has the same in each step
        self.is_earlier = writes["index"] < history.span_of(step - 1)[0]
        sizes = np.where(writes["is_float"] & writes["is_known"], peaks(writes), 0)
        distinct, which = np.unique(self.keys, return_inverse=True)
        usual = np.zeros(len(distinct))
        np.maximum.at(usual, which[self.is_earlier], sizes[self.is_earlier])
        self.usual = usual[which]
        self.has_jumped = ~self.is_earlier & (self.usual > 0) & (sizes / FACTOR > self.usual)

    def ancestors(self, event: Event, among: Array | bool = True) -> Iterator[Ancestor]:
        """Latest first, its own writes and those from which a chain of writes leads to it. `among` picks the links."""
        wanted, number = {ref.storage for ref in (*event.inputs, *event.outputs)}, -1
        links = np.flatnonzero(among & (self.writes["index"] <= event.index))[::-1]
        columns = (self.writes[name][links].tolist() for name in ("storage", "index", "row"))
        for at, storage, index, row in zip(links.tolist(), *columns, strict=True):
            if storage in wanted:
                if number != (number := self._trace.batches_between(index, index)[0]):
                    batch = self._trace.decode(number, ["inputs", "forward"])
                    bounds, forwards = numbers(batch["inputs"].offsets), batch["forward"].fill_null(-1).to_pylist()
                    storages = numbers(batch["inputs"].values.field("storage"))
                wanted.update(storages[bounds[row] : bounds[row + 1]].tolist())
                yield Ancestor(at, forwards[row])
