"""How precise a call is entitled to be."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from dispatchdbg.model import traits
from dispatchdbg.ops import stock
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.operator import Operator
from dispatchdbg.ops.registry import is_classified, rule_for

_FLOAT32 = 2.0**-24
_REDUCED = {"tf32": 2.0**-11, "float16": 2.0**-11, "bf16": 2.0**-8, "bfloat16": 2.0**-8}


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def roundoff(dtype: torch.dtype) -> float:
    """The relative error of one rounding."""
    return torch.finfo(dtype).eps / 2 if is_inexact(dtype) else 0.0


def roundings(unit: float) -> int:
    """How many roundings a correct kernel may lose. Narrow types are computed in float32 and rounded seldom."""
    return 16 if unit <= _FLOAT32 else 4


@dataclass(frozen=True)
class Precision:
    float32: float = _FLOAT32  # coarser where the settings let this op round its float32 operands
    float64: float = 2.0**-48  # the reference has no more digits than the op, so both err
    half_sums: bool = False  # the user asked for float16 accumulators
    autocast: bool = False  # it applies to the ops that this op calls, so the results may have its dtype
    rounds_once: bool = False  # the kernel reads half types exactly, works in float32, and rounds only its results

    @classmethod
    def of(cls, op: Operator, flags: Mapping[str, Any], call: Call | None = None) -> "Precision":
        names = traits.precision_settings(op.name) if is_classified(op) else traits.settings_named()
        if call and (full_precision := rule_for(op).full_precision) and full_precision(call):
            names = ()
        settings = [flags.get(name) for name in (*names, "autocast")]
        float32 = max(_REDUCED.get(str(setting), _FLOAT32) for setting in settings)
        half_sums = bool(names and (flags.get("fp16_accumulation") or flags.get("fp16_reduction_cpu")))
        return cls(float32, half_sums=half_sums, autocast=bool(flags.get("autocast")))

    def on(self, device_type: str, call: Call) -> "Precision":
        """With what is known of torch's own kernel for this call on that type of device."""
        rounds_once = rule_for(call.op).rounds_once
        if rounds_once and rounds_once(call, device_type):
            return replace(self, rounds_once=not stock.is_any_replaced(call.op.family, device_type.upper()))
        return self

    @classmethod
    def of_any_op(cls, flags: Mapping[str, Any]) -> "Precision":
        """For work whose ops are not known."""
        return cls(max(_REDUCED.get(str(flags.get(name)), _FLOAT32) for name in traits.settings_named(("matmul",))))

    def unit(self, dtype: torch.dtype) -> float:
        if dtype in (torch.float64, torch.complex128):
            return self.float64
        return self.float32 if dtype in (torch.float32, torch.complex64) else roundoff(dtype)

    def inner_unit(self, dtype: torch.dtype) -> float:
        """One rounding of such a value on its way through the kernel."""
        return min(self.unit(dtype), _FLOAT32) if self.rounds_once else self.unit(dtype)

    def at_most_float32(self) -> "Precision":
        return replace(self, float64=_FLOAT32)

    def accumulator(self, dtype: torch.dtype) -> float:
        return roundoff(dtype) if self.half_sums and dtype == torch.float16 else min(self.unit(dtype), _FLOAT32)
