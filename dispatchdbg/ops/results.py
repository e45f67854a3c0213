"""What one comparison is about: a call that is small enough to hold in float64, and the outputs that it gave."""

from typing import NamedTuple

import torch

from dispatchdbg.ops import reference
from dispatchdbg.ops.call import CPU, Call, Outputs
from dispatchdbg.ops.mismatch import Positions
from dispatchdbg.ops.precision import Precision, widened
from dispatchdbg.ops.registry import rule_for


class Results(NamedTuple):
    own: Call  # a snapshot of the call
    made: Call  # the call that `own` only condenses, for its dtypes and the length of its sums; or `own` again
    outputs: Outputs  # in their own dtypes
    positions: dict[str, Positions]  # where the slices of an output lie in the whole
    has_several_outputs: bool  # of the whole call
    precision: Precision
    on_cpu: bool  # of the op under test
    device: torch.device  # where `own` and `outputs` lie

    @property
    def dtypes(self) -> dict[str, torch.dtype]:
        return {name: tensor.dtype for name, tensor in self.outputs.items()}

    def for_the_reference(self) -> tuple[Call, Outputs]:
        """On the op's own device, a wider type is what makes the reference take another path than the op took."""
        rule = rule_for(self.own.op)
        if rule.own_dtype or (rule.exact and not self.on_cpu and self.device == CPU):
            return self.own, self.outputs
        wide = {name: tensor.to(widened(tensor.dtype)) for name, tensor in self.outputs.items()}
        return reference.widen(self.own, self.outputs), wide
