"""Finding the op inside a region or a CUDA graph that made a NaN or an Inf."""

import json
from dataclasses import replace
from typing import Any

import torch

from dispatchdbg.analysis.nonfinite import reasons, verdicts
from dispatchdbg.analysis.nonfinite.operands import Operand
from dispatchdbg.analysis.nonfinite.stored import Contents
from dispatchdbg.model.events import GRAPH, Access, Phase, TensorRef, short_name
from dispatchdbg.model.findings import Finding, FindingKind
from dispatchdbg.ops import arguments
from dispatchdbg.regions.nonfinite import Origin
from dispatchdbg.replay.isolate.inside import Located, origin_in
from dispatchdbg.replay.runtime.replayer import Replayer, Skipped
from dispatchdbg.replay.runtime.setup import Setup
from dispatchdbg.store.reader import Trace

_MOST_OPERANDS = 4


def locate(trace: Trace, setup: Setup, index: int, tensor: str) -> dict[str, Any] | None:
    """A finding at the origin of what this output of the event holds, if a replay makes that again."""
    replayer, event = Replayer(trace, setup), trace.event(index)
    try:
        origin = origin_in(replayer, replayer.advance_to(event), tensor)
    except Skipped:
        return None
    if origin is None:
        return None
    finding = _finding(origin)
    if GRAPH in event.details:
        from dispatchdbg.regions.findings import part_of

        finding.related.append(part_of(event))
    return finding.to_json()


def _described(name: str, tensor: torch.Tensor) -> Operand:
    layout = (tensor.itemsize, str(tensor.device), tuple(tensor.shape), tensor.stride(), 0, "", 0, 0, 0)
    ref = TensorRef(name, Access.READ, arguments.dtype_name(tensor.dtype), *layout)
    values = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()
    finite = values[values.isfinite()]
    low, high = (float(finite.min()), float(finite.max())) if finite.numel() else (1.0, -1.0)
    counts = int(values.isnan().sum()), int(values.isinf().sum())
    return Operand(ref, Contents(*counts, low, high, float(finite.sum()), float(finite.abs().sum()), ref.numel), True)


def _finding(origin: Origin[Located]) -> Finding:
    (event, forward), call = origin.place, origin.call
    read = [pair for pair in call.tensors(Access.READ, Access.UPDATE) if pair[1].layout == torch.strided]
    operands = {name: _described(name, tensor) for name, tensor in read[:_MOST_OPERANDS]}
    result, refs = _described(origin.name, origin.output), [one.ref for one in operands.values() if one.ref]
    for name, value in call.arguments.items():
        if type(value) in (int, float):
            operands[name] = Operand(None, Contents(0, 0, value, value), True)
    assert result.ref is not None
    encoded = json.dumps({name: arguments.encode(value, lambda _: 0) for name, value in call.arguments.items()})
    event = replace(event, args=encoded, inputs=refs, outputs=[result.ref])
    case = reasons.Case(event, result.ref, operands, origin.is_nan)
    reason, value = (
        (reasons.explain_mask if origin.from_mask else reasons.explain)(case),
        "NaN" if origin.is_nan else "Inf",
    )
    name = f"{event.name}, in the backward of {short_name(forward)}," if forward else event.name
    finding = Finding.at(event, FindingKind.NON_FINITE, f"{name} made {value}: {reason.text}")
    finding.details = verdicts.details_of(case, result.contents)
    finding.evidence = {"value": value, "reason": reason.why.value}
    is_singular = forward and reason.why is not reasons.Why.OVERFLOW
    advice = reasons.gradient_help(replace(event, op=forward, phase=Phase.FORWARD)) if is_singular else None
    finding.help += filter(None, [advice or reason.help])
    return finding
