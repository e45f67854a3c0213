"""When an in-place indexed write has only the elements that it indexed digested, and queueing that digest."""

import json
import math
from typing import Any, NamedTuple

from dispatchdbg.devices.base import Backend
from dispatchdbg.model.indexed import DIGESTED_ELEMENTS, is_indexed_write, selection_of
from dispatchdbg.ops.operator import Operator
from dispatchdbg.record.core.events import OpenEvent
from dispatchdbg.record.core.plans import CallPlan

# Of the written tensor. A smaller one is digested whole in little more time than Python takes to record the call.
LEAST_BYTES_TO_DIGEST_IN_PART = {"cpu": 16_000_000, "cuda": 250_000_000}
_LEAST_SAVING = 32  # times fewer elements. One that is found through an index costs several that are read in a row


def may_digest_in_part(op: Operator) -> bool:
    """Whether some calls of this op are. The tensor that it writes is its first argument."""
    return is_indexed_write(op.name)


class IndexedDigest(NamedTuple):
    """What a call plan needs to digest the indexed elements."""

    backend: Backend
    prepared: Any  # by that back end
    starts: list[tuple[int, int]]  # of the written tensor and each index: which input it is, and its first byte
    detail: bytes

    def queue(self, event: OpenEvent) -> None:
        """It is the event's end mark too. The detail goes first, so that no crash leaves the digest without it."""
        segment, addresses = event.writer.segment, [event.states[at].address + start for at, start in self.starts]
        segment.amend_as_json(b"[%d,%b]" % (event.index, self.detail))
        self.backend.digest_indexed(self.prepared, segment, event.index, event.stream, addresses)


def plan_digest(plan: CallPlan, backend: Backend) -> IndexedDigest | None:
    """None if the output is to be digested whole."""
    if not (plan.op and may_digest_in_part(plan.op) and plan.is_replayed):
        return None
    target = plan.inputs[0]
    numel = math.prod(target.shape)
    if (
        numel * target.itemsize < LEAST_BYTES_TO_DIGEST_IN_PART.get(plan.device_type, math.inf)
        or target.device != backend.name
    ):
        return None
    arguments = json.loads("0".join(plan.arguments))  # no float says where an op writes
    selection = selection_of(plan.op.name, arguments, plan.inputs)
    if selection is None or selection.numel * _LEAST_SAVING > numel:
        return None
    used = [0, *(index.input for index in selection.indices)]
    devices = [plan.inputs[at].device for at in used[1:]]
    if not {*devices} <= {backend.name, "cpu"}:
        return None
    if (prepared := backend.plan_indexed(selection, [device == "cpu" for device in devices])) is None:
        return None
    starts = [(at, plan.inputs[at].offset * plan.inputs[at].itemsize) for at in used]
    return IndexedDigest(backend, prepared, starts, json.dumps({DIGESTED_ELEMENTS: selection.numel}).encode())
