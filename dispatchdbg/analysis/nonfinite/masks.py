"""How much of an operand an op may mask away, from the range and the sums of the tensor that masks it."""

import math
from collections.abc import Callable

from dispatchdbg.analysis.nonfinite.operands import operand
from dispatchdbg.analysis.nonfinite.reasons import LEAST_MASK
from dispatchdbg.analysis.nonfinite.stored import Contents, StoredValues
from dispatchdbg.model.events import Event
from dispatchdbg.store.reader import Trace

_Count = Callable[[Contents, float], float]  # from a mask and the number of classes: its masking elements, at most


def _zeros(mask: Contents, _: float) -> float:
    if mask.low > 0 or mask.high < 0:
        return 0
    return mask.numel - mask.abs_total / (max(-mask.low, mask.high) or 1)


def _ones(mask: Contents, _: float) -> float:
    return mask.abs_total


def _ignored(labels: Contents, classes: float) -> float:
    """No index equals a label such as -100 or 255, so a comparison masks those positions."""
    below = (labels.total - labels.abs_total) / 2 / labels.low if labels.low < 0 else 0
    return below + (labels.abs_total // labels.high if labels.high >= classes else 0)


def _additive(term: Contents, _: float) -> float:
    return term.numel if term.inf or term.low <= -LEAST_MASK else 0


def _pooling(weights: Contents, _: float) -> float:
    """A layer's weights have both signs. A matrix that picks or averages rows has zeros, and nothing below."""
    return weights.numel if weights.low == 0 else 0


_SYMMETRIC: dict[str, _Count] = {
    **dict.fromkeys(("mul", "bitwise_and", "logical_and"), _zeros),
    **dict.fromkeys(("bitwise_or", "logical_or"), _ones),
    **dict.fromkeys(("eq", "ne"), _ignored),
    "add": _additive,
}
# By op and masked argument: the argument that masks it.
_MASKS: dict[tuple[str, str], tuple[str, _Count]] = {
    ("where", "self"): ("condition", _zeros),
    ("where", "other"): ("condition", _ones),
    ("masked_fill", "self"): ("mask", _ones),
    ("masked_scatter", "self"): ("mask", _ones),
    ("index_put", "self"): ("indices", _ones),
    ("mm", "self"): ("mat2", _pooling),
    **{(base, "self"): ("other", count) for base, count in _SYMMETRIC.items()},
    **{(base, "other"): ("self", count) for base, count in _SYMMETRIC.items()},
}
MASKING = frozenset(base for base, _ in _MASKS)


def masked_share(trace: Trace, stored: StoredValues, event: Event, base: str, argument: str, classes: float) -> float:
    """At most. It is 1 where the trace does not tell, and for the mask itself."""
    if (base, argument) not in _MASKS:
        return 1
    name, count = _MASKS[base, argument]
    masks = [ref for ref in event.inputs if ref.name.partition("[")[0] == name]
    if len(masks) != 1 or (name == "indices" and masks[0].dtype != "bool"):
        return 1
    _, contents, exact, _ = operand(trace, stored, event, masks[0])
    if contents is None:
        return 1
    distinct = (size for size, step in zip(masks[0].shape, masks[0].stride, strict=True) if step)
    return count(contents, classes) / max(contents.numel if exact else math.prod(distinct), 1)
