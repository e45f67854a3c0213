"""What one comparison is about: a call that is small enough to hold in float64, and the outputs that it gave."""

from collections.abc import Container
from typing import NamedTuple

import torch

from dispatchdbg.model import traits
from dispatchdbg.ops import reference
from dispatchdbg.ops.call import CPU, Call, Outputs
from dispatchdbg.ops.mismatch import Positions
from dispatchdbg.ops.precision import Precision, widened
from dispatchdbg.ops.registry import rule_for


class Results(NamedTuple):
    own: Call  # a snapshot of the call
    made: Call  # has the dtypes and sum lengths that the op was given, where `own` is a smaller stand-in for it
    outputs: Outputs  # in their own dtypes
    positions: dict[str, Positions]  # where the slices of an output lie in the whole
    has_several_outputs: bool  # of the whole call
    precision: Precision
    on_cpu: bool  # of the op under test
    device: torch.device  # where `own` and `outputs` lie

    @property
    def dtypes(self) -> dict[str, torch.dtype]:
        return {name: tensor.dtype for name, tensor in self.outputs.items()}

    def for_the_reference(self, kept_dtypes: Container[torch.dtype] = ()) -> tuple[Call, Outputs]:
        """The call and its outputs, usually widened to float64.

        On the op's own device, even an exact op is widened, so that the reference runs another kernel than it did.
        An output with one of `kept_dtypes` stays as it is, unless the op's rule computes with it.
        """
        rule = rule_for(self.own.op)
        if rule.own_dtype or (rule.exact and not self.on_cpu and self.device == CPU):
            return self.own, self.outputs
        kept = () if rule.claims and not traits.is_copy(self.own.op.name) else kept_dtypes
        wide = {name: one if one.dtype in kept else one.to(widened(one.dtype)) for name, one in self.outputs.items()}
        return reference.widen(self.own, self.outputs), wide
