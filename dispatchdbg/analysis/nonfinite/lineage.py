"""For one non-finite output: which input it came from, or that this op is its origin."""

import json
import re
from typing import NamedTuple

from dispatchdbg.analysis.nonfinite.operators import Traits
from dispatchdbg.analysis.nonfinite.reasons import has_singularities
from dispatchdbg.analysis.nonfinite.rows import Ref, Row
from dispatchdbg.analysis.nonfinite.stored import StoredValues
from dispatchdbg.analysis.nonfinite.trail import Cause, Memory, Origin, Region, Trail
from dispatchdbg.analysis.stored_values import Layout
from dispatchdbg.model.events import COMPILED_REGION, Source, is_floating
from dispatchdbg.model.indexed import overwrites

_MAKES_MASKS = frozenset({"log", "log2", "log10", "log1p", COMPILED_REGION})  # whose Inf may be meant as a mask
_CAUSES: dict[str, Cause] = {Source.UNWRITTEN: Cause.UNWRITTEN, Source.OPAQUE: Cause.OPAQUE}
_KEEPS_MARKERS = frozenset({"abs", "neg", "round", "floor", "ceil", "trunc", "clamp", "clamp_min", "clamp_max"})
_NEGATED = {"neg": "self", "rsub": "self", "sub": "other"}  # the argument
_NEGATIVE_SCALAR = re.compile(r'"other": ?-')

Sources = list[tuple[Ref, Region]]


class Lineage(NamedTuple):
    nan: Trail | None
    inf: Trail | None


def _first(trails: list[Trail]) -> Trail | None:
    return min(trails, key=Trail.rank) if len(trails) > 1 else trails[0] if trails else None


def strongest(sources: Sources) -> Lineage:
    return Lineage(
        _first([region.nan for _, region in sources if region.nan]),
        _first([region.inf for _, region in sources if region.inf]),
    )


class Tracer:
    def __init__(self, memory: Memory, stored: StoredValues) -> None:
        self._memory, self._stored = memory, stored
        self._entered: dict[tuple[int, bool], Trail] = {}  # by value event, and whether it is the NaN

    def sources(self, inputs: list[Ref]) -> Sources:
        return [(ref, region) for ref in inputs for region in self._memory.under(ref)]

    def from_elsewhere(self, row: Row, inputs: list[Ref]) -> tuple[Sources, bool]:
        """Non-finite inputs that no op computed, and whether some input's contents are unknown."""
        found, unknown, at = [], False, row.place.at
        for ref in inputs:
            if not (ref.numel and is_floating(ref.dtype)):
                continue
            unknown = unknown or not ref.storage
            if ref.storage not in self._stored:
                continue
            view = ref.view()
            stored = self._stored.find(ref.storage, ref.start, ref.stop, Layout(ref.dtype, view.shape, view.stride), at)
            if stored is None or (stored.contents and not (stored.contents.nan or stored.contents.inf)):
                continue
            if self._stored.is_stale(stored, ref.storage, ref.start, ref.stop, at):
                continue
            if stored.contents is None:
                unknown = True
                continue
            cause, (nan, inf, *_) = _CAUSES.get(stored.source, Cause.OUTSIDE), stored.contents
            trails = [
                self._entered.setdefault(
                    (stored.event, is_nan), Trail(Origin(row.place, ref.name, cause, is_nan), may_be_mask=not is_nan)
                )
                if count
                else None
                for count, is_nan in ((nan, True), (inf, False))
            ]
            held = ref._replace(nan=nan, inf=inf)
            indexed = self._stored.indexed_between(ref.storage, stored.event, at)
            found.append((ref, Region(row.place, held, trails[0], trails[1], ref.start, ref.stop, indexed=indexed)))
        return found, unknown

    def trace(self, row: Row, traits: Traits, inputs: list[Ref], sources: Sources, output: Ref) -> Lineage:
        if output.indexed is not None and overwrites(row.place.op, json.loads(row.args or "{}")):
            # The digest covers only what the op put there.
            inputs, sources = inputs[1:], [one for one in sources if one[0].name != output.name]
        nan, inf = self._inherit(row, traits, inputs, sources, output)
        totals = output.numel == 1 and (traits.loss or (traits.base in ("sum", "mean", "dot") and inputs[0].numel > 1))
        negates = _negates(row, traits, sources)
        if not (totals or negates or traits.loss):
            return Lineage(nan, inf)

        def marked(trail: Trail) -> Trail:
            return trail._replace(
                negated=trail.negated != negates,
                totalled=trail.totalled or totals,
                in_loss=trail.in_loss or traits.loss,
            )

        return Lineage(nan and marked(nan), inf and marked(inf))

    def _inherit(self, row: Row, traits: Traits, inputs: list[Ref], sources: Sources, output: Ref) -> Lineage:
        sources, is_open = _telling(row, traits, sources)
        nan, inf = strongest(sources)
        args, cause = (row.args or "") if traits.writes_scalars else "", Cause.UNKNOWN if is_open else Cause.COMPUTED
        writes_inf, writes_nan = 'inf"}' in args, '"nan"}' in args
        masks_only = inf is None or (not inf.is_fault and traits.pointwise and _grew(sources, output))
        if (output.nan and not (nan or writes_nan)) or (output.inf and masks_only and not writes_inf):
            known = {ref.name for ref, _ in sources}
            entering, unknown = self.from_elsewhere(row, [ref for ref in inputs if ref.name not in known])
            sources, is_open = _telling(row, traits, sources + entering)
            nan, inf = strongest(sources)
            cause = Cause.UNKNOWN if unknown or is_open else cause

        def begin(cause: Cause, is_nan: bool, mask: Origin | None = None) -> Trail:
            may_be_mask = not is_nan and (cause is Cause.UNKNOWN or traits.base in _MAKES_MASKS)
            return Trail(Origin(row.place, output.name, cause, is_nan, mask), may_be_mask=may_be_mask)

        made = None
        if not output.nan:
            nan = None
        elif nan:
            if nan.is_sentinel and not (traits.moves or traits.pointwise or traits.base in _KEEPS_MARKERS):
                nan = nan._replace(turned=row.place)
        elif writes_nan:
            nan = begin(Cause.WRITTEN, True)
        elif inf is None:
            written = Origin(row.place, output.name, Cause.WRITTEN, False) if writes_inf else None
            nan = made = begin(cause, True, written)
        elif inf.origin.is_mask or (inf.may_be_mask and (traits.softmax or traits.base == COMPILED_REGION)):
            nan = made = begin(cause, True, inf.origin)
        else:
            nan = Trail(inf.origin, row.place)

        if not output.inf:
            return Lineage(nan, None)
        if inf and inf.is_fault:
            # The Infs that came in may be the very ones that the mask replaces.
            masked = writes_inf or (traits.cleans and any(one.inf and one.inf.origin.is_mask for _, one in sources))
            return Lineage(nan, inf._replace(may_be_mask=True) if masked else inf)
        if writes_inf:
            return Lineage(nan, begin(Cause.WRITTEN, False))
        if inf is None or traits.swallows_masks or (traits.pointwise and _grew(sources, output)):
            return Lineage(nan, made or begin(cause, False))
        if not inf.turned and not traits.moves and (output.numel == 1 or traits.loss):
            inf = inf._replace(turned=row.place)
        return Lineage(nan, inf)


def _telling(row: Row, traits: Traits, sources: Sources) -> tuple[Sources, bool]:
    """Without what indexed writes may have replaced, if this op could make the same by itself; and whether any was."""
    if traits.moves or not any(region.indexed for _, region in sources):
        return sources, False
    makes_nan = has_singularities(row.place.op)
    kept = [(ref, one) for ref, one in sources if not one.may_be_gone or (one.nan and not makes_nan)]
    return kept, len(kept) < len(sources)


def _negates(row: Row, traits: Traits, sources: Sources) -> bool:
    if traits.base in ("mul", "div"):
        return bool(_NEGATIVE_SCALAR.search(row.args or ""))
    return traits.base in _NEGATED and bool(sources) and all(ref.name == _NEGATED[traits.base] for ref, _ in sources)


def _grew(sources: Sources, output: Ref) -> bool:
    """Whether a pointwise op returned more Infs than its inputs can account for."""
    most = 0.0
    for ref, region in sources:
        if region.inf:
            if not region.intact or region.ref.size != ref.size:
                return False
            most += region.ref.inf * output.numel / region.ref.numel
    return output.inf > most + 0.5
