"""Applying a workaround to a call."""

import re
from dataclasses import replace

import torch

from dispatchdbg.ops import flags, reference
from dispatchdbg.ops.call import CPU
from dispatchdbg.ops.precision import widened
from dispatchdbg.ops.registry import rule_for
from dispatchdbg.replay.isolate.case import Case
from dispatchdbg.replay.isolate.messages import Workaround

_MAY_USE_CUDNN = re.compile(r"_?convolution(_backward)?|.*cudnn.*")
_MOST_WIDENED = 2**26  # elements, for a float64 copy or a run on the CPU
_MOST_COPIED = 2**30


def applicable(case: Case, output_elements: int) -> dict[str, str | None]:
    """The workarounds that would change the call, each with the reason if it cannot be tried."""
    tensors, rule = [tensor for _, tensor in case.call.tensors()], rule_for(case.call.op)
    elements = max(sum(tensor.numel() for tensor in tensors), output_elements)
    too_large = f"the op's tensors have {elements:,} elements"
    workarounds: dict[str, str | None] = {}
    if not rule.own_dtype and any(widened(tensor.dtype) != tensor.dtype for tensor in tensors):
        workarounds[Workaround.FLOAT64] = too_large if elements > _MOST_WIDENED else None
    if not rule.own_layout and (scattered := [tensor for tensor in tensors if _is_scattered(tensor)]):
        workarounds[Workaround.CONTIGUOUS] = (
            too_large if sum(tensor.numel() for tensor in scattered) > _MOST_COPIED else None
        )
    if case.device.type != "cpu":
        workarounds[Workaround.CPU] = too_large if elements > _MOST_WIDENED else None
    if case.device.type == "cuda" and case.settings.get("cudnn", True) and _MAY_USE_CUDNN.fullmatch(case.call.op.base):
        chosen = "cudnn" in case.call.op.base
        workarounds[Workaround.NO_CUDNN] = (
            "the program would call another op, so run it that way to see" if chosen else None
        )
    return workarounds


def _is_scattered(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_contiguous()


def variant(case: Case, workaround: Workaround) -> Case:
    match workaround:
        case Workaround.FLOAT64:
            return replace(case, call=reference.widen(case.call, {}))
        case Workaround.CONTIGUOUS:
            return replace(case, call=case.call.map(lambda _, item: item.contiguous() if _is_scattered(item) else item))
        case Workaround.CPU:
            call = case.call.map(lambda _, tensor: tensor.cpu()).map(lambda *_: CPU, torch.device)
            return Case(call, CPU, flags.current("cpu", call.op))
        case Workaround.NO_CUDNN:
            settings = {**case.settings, "cudnn": False}
            call = case.call.with_arguments(cudnn_enabled=False) if case.call.get("cudnn_enabled") else case.call
            return replace(case, call=call, settings=settings)
