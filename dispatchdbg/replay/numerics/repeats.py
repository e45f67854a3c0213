"""Calls that were checked before: the same op on the same values, with the same result."""

from collections.abc import Hashable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dispatchdbg.model.events import Event, Role
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.check import Judgement
from dispatchdbg.ops.registry import is_classified
from dispatchdbg.replay.runtime.memory import Memory
from dispatchdbg.replay.runtime.setup import Setup
from dispatchdbg.replay.runtime.templates import form_of
from dispatchdbg.store.reader import Trace

_MOST_KEPT = 1 << 14


class Passed(NamedTuple):
    judgement: Judgement
    scratch: set[str]


class Repeats:
    """Owns what was concluded of the calls that passed, and that were replayed to the recorded bits."""

    def __init__(self, trace: Trace, setup: Setup, memory: Memory) -> None:
        self._trace, self._setup, self._memory = trace, setup, memory
        self.passed: dict[Hashable, Passed] = {}

    @cached_property
    def _recurring(self) -> set[int]:
        """The hashes that several outputs have. No other call can be a repeat, so only these pay for a key."""
        digests = (batch["outputs"].flatten().field("digest").drop_null() for batch in self._trace.batches(["outputs"]))
        hashes = np.concatenate([np.empty(0, np.int64), *(some.field("hash").to_numpy() for some in digests)])
        distinct, counts = np.unique(hashes.view(np.uint64), return_counts=True)
        return set(distinct[counts > 1].tolist())

    def key(self, event: Event, call: Call) -> Hashable | None:
        """Before the op runs. None for a call that nothing repeats."""
        results = [ref.digest.hash if ref.digest else None for ref in event.outputs]
        if event.role != Role.COMPUTE or call.op.random or not is_classified(call.op):
            return None
        if not (results and all(map(form_of, event.inputs)) and self._recurring.issuperset(results)):
            return None
        layouts = [(ref.dtype, ref.shape, ref.stride, ref.offset) for ref in (*event.inputs, *event.outputs)]
        values = [self._setup.hash(self._memory.tensor(ref)) for ref in event.inputs if ref.is_read]
        return event.op, event.args, event.flags, event.device, *layouts, *values, *results

    def add(self, key: Hashable, passed: Passed) -> None:
        if len(self.passed) < _MOST_KEPT:
            self.passed[key] = passed
