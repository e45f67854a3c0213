"""Ops that turn a NaN or Inf into valid integers, such as argmax and a cast, and how many of those it decided."""

import json
import math
from collections import Counter
from dataclasses import dataclass

from dispatchdbg.analysis.nonfinite import reasons
from dispatchdbg.analysis.nonfinite.lineage import Sources, strongest
from dispatchdbg.analysis.nonfinite.operands import operands_of
from dispatchdbg.analysis.nonfinite.operators import Traits
from dispatchdbg.analysis.nonfinite.rows import Place, Ref, Row
from dispatchdbg.analysis.nonfinite.stored import StoredValues
from dispatchdbg.analysis.nonfinite.trail import Cause, Origin, Sink, Trail
from dispatchdbg.model.events import Phase, is_floating
from dispatchdbg.store.reader import Trace

_CASTS = {"_to_copy": "self", "copy": "src", "quantize_per_tensor": "self", "quantize_per_channel": "self"}
_SEARCHES = ("bucketize", "searchsorted")
# Whether each picks the largest element or puts it first, unless an argument says otherwise.
_CHOICES = dict.fromkeys(("argmax", "max", "cummax", "topk"), True) | dict.fromkeys(
    ("argmin", "min", "cummin", "sort", "kthvalue", "median", "mode"), False
)
_MOST_PER_SITE = 32  # padding gives the same decision in every step, and following each costs time


@dataclass(slots=True)
class Decision:
    sink: Sink
    place: Place
    trail: Trail
    is_nan: bool
    count: int  # elements of the op's last output that it is sure to have decided
    leads: bool  # those come first along the last dimension, as after a descending sort
    was_read: bool = False


def least_count(share: float, numel: int) -> int:
    """The margin keeps a share that is 0 but for rounding from becoming one element."""
    return min(max(math.ceil(share * numel - 1e-4), 0), numel)


class Decisions:
    def __init__(self, trace: Trace, stored: StoredValues) -> None:
        self._trace, self._stored = trace, stored
        self._per_site = Counter[tuple[object, ...]]()
        self._overflows: dict[tuple[object, ...], bool] = {}
        self.made: dict[int, Decision] = {}  # by the op's index

    def visit(self, row: Row, traits: Traits, sources: Sources) -> None:
        base, output = traits.base, row.outputs[-1]
        if not (base in _CASTS or base in _CHOICES or base in _SEARCHES) or row.place.phase != Phase.FORWARD:
            return
        sources = [(ref, region) for ref, region in sources if ref.name == _CASTS.get(base, "self")]
        if is_floating(output.dtype) or output.dtype == "bool" or not (output.numel and sources):
            return
        nan, inf = strongest(sources)
        if nan and nan.is_unintended:
            trail, share = nan, sum(one.least_share(ref, one.ref.nan) for ref, one in sources if one.nan == nan)
        elif inf and inf.is_fault and (base in _CASTS or (inf.is_unintended and self._overflowed(inf.origin))):
            trail, share = inf, sum(one.least_share(ref, one.ref.inf) for ref, one in sources if one.inf == inf)
        else:
            return
        count, leads = least_count(share, output.numel), False
        if base in _CHOICES:
            count, leads = _chosen(row, base, sources[0][0], share, trail is nan, trail.negated)
        site = (row.place[1:4], trail.origin.place[1:4], count > 0)
        self._per_site[site] += 1
        if self._per_site[site] <= _MOST_PER_SITE:
            sink = Sink.CAST if base in _CASTS else Sink.CHOICE
            self.made[row.place.at] = Decision(sink, row.place, trail, trail is nan, count, leads)

    def _overflowed(self, origin: Origin) -> bool:
        """Any other Inf has its proper place in an order. So has an overflow of negative values, as a rule."""
        if origin.cause is not Cause.COMPUTED:
            return False
        if (site := origin.place[1:4]) not in self._overflows:
            event = self._trace.event(origin.place.at)
            output = next(ref for ref in event.outputs if ref.name == origin.tensor)
            case = reasons.Case(event, output, operands_of(self._trace, self._stored, event, origin.tensor), False)
            is_negative = output.digest is not None and output.digest.min <= output.digest.max < 0
            self._overflows[site] = not is_negative and reasons.is_plain_overflow(case)
        return self._overflows[site]


def _chosen(row: Row, base: str, source: Ref, share: float, is_nan: bool, negated: bool) -> tuple[int, bool]:
    """A NaN counts as the largest element in a sort, and wins in both argmax and argmin."""
    arguments, indices, shape = json.loads(row.args or "{}"), row.outputs[-1], source.view().shape or (1,)
    largest = bool(arguments.get("largest", arguments.get("descending", _CHOICES[base])))
    dim = arguments.get("dim", None if len(row.outputs) == 1 else -1)
    lanes = 1 if dim is None else source.numel // shape[dim]
    if not is_nan and (negated or not largest):
        # An infinite distance loses, unless its lane has nothing else.
        full_lanes = max(least_count(share, source.numel) - (source.numel - lanes), 0)
        return full_lanes * indices.numel // lanes, False
    if len(row.outputs) == 1:
        return least_count(share, indices.numel), False
    values = row.outputs[0]  # they show exactly what was chosen
    leads = largest and base in ("sort", "topk") and dim in (-1, len(shape) - 1)
    return max(values.nan if is_nan else values.inf, 0), leads
