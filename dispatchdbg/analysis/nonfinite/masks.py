"""How much of an operand an op may mask away, from the range and the sums of the tensor that masks it."""

import math
from collections.abc import Callable

from dispatchdbg.analysis.nonfinite.operands import operand
from dispatchdbg.analysis.nonfinite.stored import Contents, StoredValues
from dispatchdbg.model.events import Event
from dispatchdbg.store.reader import Trace


def _zeros(mask: Contents) -> float:
    if mask.low > 0 or mask.high < 0:
        return 0
    return mask.numel - mask.abs_total / (max(-mask.low, mask.high) or 1)


def _ones(mask: Contents) -> float:
    return mask.abs_total


def _ignored(labels: Contents) -> float:
    """No index equals a label such as -100, so a comparison masks those positions."""
    return (labels.total - labels.abs_total) / 2 / labels.low if labels.low < 0 else 0


# By op and masked argument: the argument that masks it, and at most how many of its elements do so.
_MASKS: dict[tuple[str, str], tuple[str, Callable[[Contents], float]]] = {
    ("where", "self"): ("condition", _zeros),
    ("where", "other"): ("condition", _ones),
    ("masked_fill", "self"): ("mask", _ones),
    ("masked_scatter", "self"): ("mask", _ones),
    ("index_put", "self"): ("indices", _ones),
} | {
    (base, masked): (mask, count)
    for bases, count in (
        (("mul", "bitwise_and", "logical_and"), _zeros),
        (("bitwise_or", "logical_or"), _ones),
        (("eq", "ne"), _ignored),
    )
    for base in bases
    for masked, mask in (("self", "other"), ("other", "self"))
}
MASKING = frozenset(base for base, _ in _MASKS)


def masked_share(trace: Trace, stored: StoredValues, event: Event, base: str, argument: str) -> float:
    """At most. It is 1 where the trace does not tell, and for the mask itself."""
    if (base, argument) not in _MASKS:
        return 1
    name, count = _MASKS[base, argument]
    masks = [ref for ref in event.inputs if ref.name.partition("[")[0] == name]
    if not masks:  # a Python number
        return float(count is _zeros and event.arguments.get(name) == 0)
    if len(masks) > 1 or (name == "indices" and masks[0].dtype != "bool"):
        return 1
    _, contents, exact, _ = operand(trace, stored, event, masks[0])
    if contents is None:
        return 1
    distinct = (size for size, step in zip(masks[0].shape, masks[0].stride, strict=True) if step)
    return count(contents) / max(contents.numel if exact else math.prod(distinct), 1)
