"""The values inside a compiled region, from its graph run op by op. Importing this imports torch's compiler."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from dispatchdbg.model.events import Event, Role
from dispatchdbg.model.graph import is_backward
from dispatchdbg.ops.arguments import dtype_name
from dispatchdbg.ops.call import Call
from dispatchdbg.regions.eager import EagerRun, OpFailed, Place
from dispatchdbg.regions.findings import event_at
from dispatchdbg.replay.runtime.replayer import Replayer
from dispatchdbg.replay.values import summary


def ops_inside(replayer: Replayer, event: Event) -> list[list[str]]:
    """For each op that computes: its name, first output, line, module and values. They end at an op that fails."""
    prepared, rows = replayer.prepare_region(event), []
    log = replayer.run_region(event, prepared).log if prepared.call.graph.draws else None

    def watch(place: Place, call: Call, run: Callable[[], Any]) -> Any:
        result = run()
        output = next(iter(call.outputs(result).values()), None)
        is_wanted = call.op.role not in (Role.VIEW, Role.ALLOCATE) and place.is_backward == is_backward(event)
        if is_wanted and output is not None and output.layout == torch.strided:
            op, layout = event_at(event, prepared.call.graph, place), f"{dtype_name(output.dtype)}{list(output.shape)}"
            rows.append([op.name, layout, op.location, op.module or "", summary.brief(output)])
        return result

    with contextlib.suppress(OpFailed):
        EagerRun(prepared.call, log, watch).evaluate()
    return rows
