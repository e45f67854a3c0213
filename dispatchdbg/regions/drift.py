"""How far a compiled sum may drift. Inductor may keep one running total where an eager kernel keeps many.

Noise on the terms averages out when they have one sign. The total's own roundings do not, least of all for alike terms.
"""

import math

import torch

from dispatchdbg.model.events import Access
from dispatchdbg.ops import repetition
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.precision import is_inexact
from dispatchdbg.ops.registry import is_elementwise, rule_for
from dispatchdbg.ops.tolerance import SHORT_SUM
from dispatchdbg.regions.eager import is_strided

_MOST_ROUNDINGS = 1 << 16  # caps a drift at 0.4% in float32, so that a very long sum cannot hide a large error


def relative_drifts(call: Call, outputs: Outputs, accumulator: float) -> dict[str, float]:
    """For the outputs that come from a long sum. Products are left to the libraries that eager mode uses too."""
    rule, read = rule_for(call.op), [tensor for _, tensor in call.tensors(Access.READ, Access.UPDATE)]
    if is_elementwise(call.op) or rule.products or not read or not all(map(is_strided, read)):
        return {}
    summed = {name: one for name, one in outputs.items() if is_strided(one) and is_inexact(one.dtype) and one.numel()}
    lengths = {name: terms for name, one in summed.items() if (terms := _terms(call, read, one)) > SHORT_SUM}
    if not lengths:
        return {}
    alike = repetition.multiplicity(call, max(lengths.values()), accumulator, in_one_total=True)
    return {
        name: min(2 * math.sqrt(terms * alike), terms, _MOST_ROUNDINGS) * accumulator for name, terms in lengths.items()
    }


def _terms(call: Call, read: list[torch.Tensor], output: torch.Tensor) -> float:
    if longest := rule_for(call.op).longest:
        return longest(call)
    if call.op.base.endswith("softmax") and output.dim():
        return output.shape[int(call["dim"])]
    if "target" in call.op.parameters:  # a loss has one term for each target
        read = [call["target"]]
    return max(tensor.numel() for tensor in read) / output.numel()
