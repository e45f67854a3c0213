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

_CASTS = {"_to_copy": "self", "copy": "src"}  # and the argument that is cast
_THRESHOLDS = ("gt", "ge", "lt", "le")
_SEARCHES = ("bucketize", "searchsorted")
# Whether each picks the largest element or puts it first, unless an argument says otherwise.
_CHOICES = dict.fromkeys(("argmax", "max", "cummax", "topk"), True) | dict.fromkeys(
    ("argmin", "min", "cummin", "sort", "kthvalue", "median", "mode"), False
)
_MOST_PER_SITE = 256  # padding gives the same decision in every step, and following each costs time


@dataclass(slots=True)
class Decision:
    sink: Sink
    place: Place
    trail: Trail
    is_nan: bool
    count: int  # elements of the op's last output that it is sure to have decided
    leads: bool = False  # those come first along the last dimension, as after a descending sort
    classes: float = math.inf  # every index is below this
    was_read: bool = False
    left_as_padding: bool = False  # it reached the host among sequences, which the program may trim there


def least_count(share: float, numel: int) -> int:
    """The margin keeps a share that is 0 but for rounding from becoming one element."""
    return min(max(math.ceil(share * numel - 1e-4), 0), numel)


class Decisions:
    def __init__(self, trace: Trace, stored: StoredValues) -> None:
        self._trace, self._stored = trace, stored
        self._per_site = Counter[tuple[object, ...]]()
        self._overflows: dict[tuple[object, ...], bool] = {}
        self.made: dict[int, Decision] = {}  # by the op's index
        self.thresholded: dict[int, Place] = {}  # by storage: the comparison that read a NaN there

    def visit(self, row: Row, traits: Traits, sources: Sources) -> None:
        base, output = traits.base, row.outputs[-1]
        if row.place.phase != Phase.FORWARD:
            return
        if base in _THRESHOLDS and output.numel > 1:
            self._visit_threshold(row, sources)
        if not (base in _CASTS or base in _CHOICES or base in _SEARCHES):
            return
        sources = [(ref, region) for ref, region in sources if ref.name == _CASTS.get(base, "self")]
        if is_floating(output.dtype) or output.dtype == "bool" or not (output.numel and sources):
            return
        nan, inf = strongest(sources)
        if nan and nan.is_unintended:
            trail, share = nan, sum(one.least_share(ref, one.ref.nan) for ref, one in sources if one.nan == nan)
        elif inf and inf.is_fault and (base in _CASTS or (inf.is_unintended and self._overflowed(inf.origin))):
            trail, share = inf, sum(one.least_share(ref, one.ref.inf) for ref, one in sources if one.inf == inf)
        elif nan and nan.is_sentinel:
            trail, share = nan, 0
        else:
            return
        sink = Sink.CAST if base in _CASTS else Sink.CHOICE
        decision = Decision(sink, row.place, trail, trail is nan, least_count(share, output.numel))
        if base in _CHOICES and not (decision.is_nan and trail.is_sentinel):
            _count_chosen(decision, row, base, sources[0][0], share)
        self._add(decision)

    def _visit_threshold(self, row: Row, sources: Sources) -> None:
        """Where some values are NaN, the comparison may be there to leave those out. Where all are, it predicts."""
        nan, _ = strongest(sources)
        if nan and nan.is_unintended:
            self.thresholded |= {ref.storage: row.place for ref, one in sources if one.nan == nan}
            is_all = any(one.nan == nan and one.least_share(ref, one.ref.nan) >= 1 for ref, one in sources)
            self._add(Decision(Sink.THRESHOLD, row.place, nan, True, row.outputs[-1].numel * is_all))

    def _add(self, decision: Decision) -> None:
        site = (decision.place[1:4], decision.trail.origin.place[1:4], decision.count > 0)
        self._per_site[site] += 1
        if self._per_site[site] <= _MOST_PER_SITE:
            self.made[decision.place.at] = decision

    def _overflowed(self, origin: Origin) -> bool:
        """Any other Inf has its proper place in an order. So has an overflow of negative values, as a rule."""
        if origin.cause is not Cause.COMPUTED:
            return False
        if (site := origin.place[1:4]) not in self._overflows:
            event = self._trace.event(origin.place.at)
            output = next(ref for ref in event.outputs if ref.name == origin.tensor)
            case = reasons.Case(event, output, operands_of(self._trace, self._stored, event, origin.tensor), False)
            digest = output.digest
            is_negative = digest is not None and digest.max < 0 and 2 * digest.inf <= output.numel
            self._overflows[site] = not is_negative and reasons.is_plain_overflow(case)
        return self._overflows[site]


def _count_chosen(decision: Decision, row: Row, base: str, source: Ref, share: float) -> None:
    """A NaN counts as the largest element in a sort, and wins in both argmax and argmin."""
    arguments, shape = json.loads(row.args or "{}"), source.view().shape or (1,)
    largest = bool(arguments.get("largest", arguments.get("descending", _CHOICES[base])))
    dim = arguments.get("dim", None if len(row.outputs) == 1 else -1)
    decision.classes = length = source.numel if dim is None else shape[dim]
    if not decision.is_nan and (decision.trail.negated or not largest):
        # An infinite distance loses, unless its lane has nothing else.
        lanes = source.numel // length
        full_lanes = max(least_count(share, source.numel) - (source.numel - lanes), 0)
        decision.count = full_lanes * row.outputs[-1].numel // lanes
    elif len(row.outputs) > 1:
        values = row.outputs[0]  # they show exactly what was chosen
        decision.count = max(values.nan if decision.is_nan else values.inf, 0)
        decision.leads = largest and base in ("sort", "topk") and dim in (-1, len(shape) - 1)
