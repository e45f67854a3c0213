"""Follows the integers that a NaN or Inf decided, to see whether the program used them or threw them away.

A digest has counts, not positions. So each tensor carries the least number of its elements that were decided, in the
place of its count of NaNs. A slice or a mask takes off all that it leaves out. Padding thus comes to 0, and what
remains above 0 is certain. An op that is in none of the tables may be a mask too.
"""

import json
from dataclasses import dataclass

from dispatchdbg.analysis.nonfinite import rows
from dispatchdbg.analysis.nonfinite.decisions import Decision, least_count
from dispatchdbg.analysis.nonfinite.masks import MASKING, masked_share
from dispatchdbg.analysis.nonfinite.operators import HOST_READS, traits_of
from dispatchdbg.analysis.nonfinite.rows import Place, Ref, Row
from dispatchdbg.analysis.nonfinite.sweep import Sweep
from dispatchdbg.analysis.nonfinite.trail import Memory, Region, Sink, common_bytes
from dispatchdbg.model.events import Access, is_floating
from dispatchdbg.store.reader import Trace

# Each element, or each row, of the result depends on the same one of the input. So it is with any op on one tensor
# of floats. Of integers, a maximum or a comparison is often a check of their range, which decides nothing.
_SPREADS = frozenset(
    {"_to_copy", "copy", "clone", "repeat", "flip", "roll", "sum", "mean", "cumsum", "sub", "rsub", "div", "neg", "abs"}
    | {"pow", "floor_divide", "remainder", "bitwise_not", "logical_not", "mse_loss"}
)
_SPREADS_FROM = {
    ("addmm", "mat1"),
    *((base, "input") for base in ("convolution", "native_layer_norm", "native_group_norm", "_fused_rms_norm")),
    *((base, "target") for base in ("nll_loss_forward", "nll_loss2d_forward")),
}
_TESTS = ("all", "any")  # of a comparison, they check a range
_CLAMPS = ("clamp", "clamp_min", "clamp_max")
_JOINS = ("cat", "stack")
_DROPS = ("tril", "triu", "constant_pad_nd")
_SELECTS = ("index", "masked_select", "index_select", "gather", "take", "embedding")
_SCATTERS = {("scatter", "index"), ("scatter", "src"), ("index_put", "values")}
_INDEX_ARGUMENTS = ("index", "indices", "target")
_MOST_MASKS = 500  # each costs a search of the trace


@dataclass(slots=True)
class _Decided(Region):
    decision: Decision | None = None
    read_to: int = 0  # the byte up to which the host has read it piece by piece
    read: int = 0  # bytes


def connect(trace: Trace, sweep: Sweep) -> None:
    if sweep.decisions.made:
        _Walk(trace, sweep).run()


class _Walk:
    def __init__(self, trace: Trace, sweep: Sweep) -> None:
        self._trace, self._sweep, self._made = trace, sweep, sweep.decisions.made
        self._memory, self._masks = Memory(), 0
        self._downloads: dict[int, tuple[Decision, Place]] = {}  # by storage: those that no op has read since

    def run(self) -> None:
        for row in rows.downstream(self._trace, self._made, self._memory.regions):
            self._visit(row)
        for decision, place in self._downloads.values():
            self._arrive(decision, place)

    def _arrive(self, decision: Decision, place: Place) -> None:
        self._sweep.arrive(decision.sink, decision.place, decision.trail, decision.is_nan)
        self._sweep.arrive(Sink.USE, place, decision.trail, decision.is_nan)

    def _visit(self, row: Row) -> None:
        base = traits_of(row.place.op).base
        on_host = row.place.op in HOST_READS or base == "_local_scalar_dense"
        results: list[tuple[Ref, int, Decision]] = []
        for position, ref in enumerate(row.inputs):
            if ref.access not in (Access.READ, Access.UPDATE) and not row.seeds_backward:
                continue
            self._downloads.pop(ref.storage, None)
            share, decision = self._share(ref, on_host)
            if not decision:
                continue
            if on_host and _may_be_trimmed(decision, ref, share):
                decision.left_as_padding = True
            elif on_host or row.seeds_backward or (_is_index(ref) and share >= 1):
                self._arrive(decision, row.place)
            elif not row.outputs or (decision.sink is Sink.THRESHOLD and base in _TESTS):
                continue
            elif base in _JOINS:
                results.append((_place_in_join(row, position), least_count(share, ref.numel), decision))
            elif count := self._passed(row, base, ref, share, decision):
                results.append((row.outputs[0], count, decision))
        for output in row.outputs:
            self._memory.write(output, None)
        if own := self._made.get(row.place.at):
            results = [(row.outputs[-1], own.count, own)]
        for result in sorted(results, key=lambda one: one[1]):  # where they coincide, the largest count stays
            self._write(row, *result)

    def _write(self, row: Row, output: Ref, count: int, decision: Decision) -> None:
        if not output.storage:
            return
        ref = output._replace(nan=count, inf=0)
        self._memory.write(ref, _Decided(row.place, ref, decision.trail, None, ref.start, ref.stop, decision=decision))
        if count and row.direction == "device_to_host":
            if _may_be_trimmed(decision, ref, count / ref.numel):
                decision.left_as_padding = True
            else:
                self._downloads[ref.storage] = decision, row.place

    def _share(self, ref: Ref, on_host: bool) -> tuple[float, Decision | None]:
        """How much of a tensor is sure to have been decided, and by what."""
        total, first = 0.0, None
        for region in self._memory.under(ref):
            assert isinstance(region, _Decided) and region.decision
            decision, own = region.decision, region.ref
            decision.was_read = True
            if Sink.USE in decision.trail.origin.arrivals:
                continue
            share = region.least_share(ref, own.nan)
            if not share and own.nan and region.intact:
                if decision.leads and region.writer == decision.place and _has_first_column(ref, own):
                    share = least_count(own.nan / own.numel, own.numel // own.view().shape[-1]) / ref.numel
                elif on_host and region.read_to <= ref.start:
                    region.read_to, region.read = ref.stop, region.read + common_bytes(own, ref)
                    share = float((own.size - region.read) * own.numel < own.nan * own.size)
            if share:
                total, first = total + share, first or decision
        return total, first

    def _passed(self, row: Row, base: str, ref: Ref, share: float, decision: Decision) -> int:
        """The least number of elements of an op's result that depend on the decided share of one input."""
        numel, count, alone = row.outputs[0].numel, least_count(share, ref.numel), len(row.inputs) == 1
        if (base, ref.name) in _SCATTERS or (base == "bincount" and alone):
            return min(numel, 1)  # they may all land on one element
        if base in MASKING and not alone:
            self._masks += 1
            if self._masks > _MOST_MASKS:
                return 0
            event = self._trace.event(row.place.at)
            masked = masked_share(self._trace, self._sweep.stored, event, base, ref.name, decision.classes)
            return least_count(share - masked, numel)
        if base in _SELECTS and ref.name == "self" and all(one.dtype == "bool" for one in row.inputs[1:]):
            return max(count - (ref.numel - numel), 0) if numel <= ref.numel else 0
        if base in _CLAMPS:  # it makes the integer of log(0) a proper lower bound
            return least_count(share, numel) if decision.trail.is_unintended else 0
        if base in _DROPS:
            return min(numel, int(share >= 1))
        spreads = base in _SPREADS or (base, ref.name) in _SPREADS_FROM or (_is_index(ref) and base in _SELECTS)
        if spreads or (alone and (base in MASKING or is_floating(ref.dtype))):
            return least_count(share, numel)
        if share < 1:
            return 0
        return numel if alone or base in _SELECTS else min(numel, 1)


def _may_be_trimmed(decision: Decision, ref: Ref, share: float) -> bool:
    """A fully masked row gives NaN. In a batch of sequences, such rows are the padding."""
    return decision.trail.origin.mask is not None and share < 1 and sum(size > 1 for size in ref.view().shape) > 1


def _is_index(ref: Ref) -> bool:
    return ref.name.partition("[")[0] in _INDEX_ARGUMENTS and not (ref.dtype == "bool" or is_floating(ref.dtype))


def _place_in_join(row: Row, position: int) -> Ref:
    """New tokens are appended to a prompt, which is later sliced off. Their place must outlast that."""
    joined = row.outputs[0]
    dim = json.loads(row.args or "{}").get("dim", 0) % len(shape := joined.view().shape)
    per_index = joined.numel // shape[dim]
    before = sum(ref.numel for ref in row.inputs[:position])
    return joined.part(dim, before // per_index, row.inputs[position].numel // per_index)


def _has_first_column(part: Ref, whole: Ref) -> bool:
    ours, theirs = part.view(), whole.view()
    rank = len(theirs.shape) - 1
    same_lanes = (ours.shape[:rank], ours.stride[:rank]) == (theirs.shape[:rank], theirs.stride[:rank])
    return rank >= 0 and part.numel > 0 and part.start == whole.start and same_lanes
