"""Walks the ops that touch non-finite values, in order, and notes where those values arrive."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import pyarrow as pa

from dispatchdbg.analysis.nonfinite.decisions import Decisions
from dispatchdbg.analysis.nonfinite.lineage import Sources, Tracer, strongest
from dispatchdbg.analysis.nonfinite.operators import (
    EXPORTS,
    FUSED_OPTIMIZERS,
    HOST_READS,
    UNSCALE,
    Traits,
    element_of,
    traits_of,
)
from dispatchdbg.analysis.nonfinite.rows import COLUMNS, Place, Ref, Row, Scanner
from dispatchdbg.analysis.nonfinite.stored import StoredValues
from dispatchdbg.analysis.nonfinite.trail import Arrival, Cause, Memory, Origin, Region, Sink, Trail
from dispatchdbg.analysis.passes import Pass
from dispatchdbg.model.events import Access, Phase, Role, is_floating
from dispatchdbg.store.reader import Trace

_READS = (Access.READ.value, Access.UPDATE.value)
_BACKWARD, _OPTIMIZER, _VIEW = Phase.BACKWARD.value, Phase.OPTIMIZER.value, Role.VIEW.value
_ENOUGH_SYMPTOMS = 10_000  # ops that only spread a known fault, before the walk may stop


class _Pending(NamedTuple):
    """An arrival that counts unless the program goes on to mask the value away."""

    sink: Sink
    place: Place
    region: Region
    certain: bool = True


class Sweep(Pass):
    columns = COLUMNS

    def __init__(self, trace: Trace, failed: Collection[int] = ()) -> None:
        super().__init__(trace)
        self.stored, self.memory = StoredValues(trace), Memory()
        self.scanner = Scanner(self.stored, failed)
        self._tracer, self._failed = Tracer(self.memory, self.stored), failed
        self.decisions = Decisions(trace, self.stored)
        self._pending: dict[int, _Pending] = {}  # by storage
        self._promoted: dict[int, Origin] = {}
        self._symptoms = 0
        self._doubtful = 0  # regions that could count with no arrival: left unused, or in an optimizer's state
        self.origins: list[Origin] = []  # those that arrived somewhere
        self.readers: dict[int, tuple[Place, Trail, bool]] = {}  # ops that read one and failed, or gave no floats
        self.on_cpu: set[int] = set()  # storages
        self.carried: dict[int, Region] = {}  # by storage: what one optimizer step left, and a later one read
        self.may_have_left: tuple[Place, Region] | None = None  # a read by the host of what may be gone
        self.stopped: Place | None = None

    def add(self, batch: pa.RecordBatch, number: int) -> None:
        rows, computing = self.scanner.pick(batch)
        before = self._symptoms
        for row in rows:
            self._visit(row)
        if self._symptoms > _ENOUGH_SYMPTOMS and 3 * (self._symptoms - before) > computing:
            self.stopped = rows[-1].place

    @property
    def is_over(self) -> bool:
        return self.stopped is not None

    @property
    def signs(self) -> int:
        met = (self.origins, self._pending, self.decisions.made, self.readers)
        return self._doubtful + sum(map(len, met)) + bool(self.may_have_left)

    def finish(self) -> None:
        for pending in self._pending.values():
            self._settle(pending)

    def arrive(self, sink: Sink, place: Place, trail: Trail, is_nan: bool) -> None:
        origin, turned = trail.origin, trail.turned
        if origin.is_mask and sink is not Sink.STATE:
            if not (sink in (Sink.LOSS, Sink.GRADIENT) or (sink is Sink.HOST and trail.is_loss)):
                return
            # The mask is fine. The fault is the op that let it into a loss or a gradient.
            at, turned = turned or place, None
            origin = self._promoted.setdefault(at.at, Origin(at, "0", Cause.COMPUTED, False, origin))
        if not origin.arrivals:
            self.origins.append(origin)
        origin.arrivals.setdefault(sink, Arrival(place, turned, is_nan))

    def _settle(self, pending: _Pending) -> None:
        sink, place, region, certain = pending
        # With no `.grad` to tell, a result of backward that nothing read is one that `autograd.grad` returned.
        if certain or (region.trail.is_fault and place.step not in self.scanner.accumulating_steps):
            self.arrive(sink, place, region.trail, region.nan is not None)

    def _visit(self, row: Row) -> None:
        place, traits = row.place, traits_of(row.place.op)
        if place.op in HOST_READS:
            self._read_on_host(row)
            return
        if row.role == _VIEW or traits.base == "ones_like":
            self._visit_autograd(row, traits)
        inputs = [ref for ref in row.inputs if ref.access in _READS]
        sources = self._tracer.sources(inputs)
        if place.at in self._failed:
            self._note_reader(row, sources + self._tracer.from_elsewhere(row, inputs)[0])
        elif sources:
            self._read(row, traits, sources)
        if row.role == _VIEW:
            return
        groups = _by_element(inputs, sources) if traits.per_element else None
        regions = []
        for output in row.outputs:
            region = None
            if output.nan + output.inf > 0 and output.name not in traits.scratch:
                own = (inputs, sources) if groups is None else groups[element_of(output.name)]
                nan, inf = self._tracer.trace(row, traits, *own, output)
                region = Region(place, output, nan, inf, output.start, output.stop)
            regions.append(region)
        for output, region in zip(row.outputs, regions, strict=True):
            # What a collective overwrites has no digest, but holds nothing of what was there.
            received = "c10d" in place.op and output.access == Access.WRITE and not output.name[0].isdigit()
            self.memory.write(output._replace(nan=0, inf=0) if received else output, region)
            if region:
                self._wrote(row, traits, region)
        self._symptoms += any(region and region.nan and region.nan.origin.arrivals for region in regions)

    def _visit_autograd(self, row: Row, traits: Traits) -> None:
        """Backward ends by detaching each new `.grad`."""
        for ref, region in self._tracer.sources(row.inputs[:1]):
            if not region.is_within(ref):
                continue
            if row.seeds_backward:
                self.arrive(Sink.LOSS, row.place, region.trail, region.nan is not None)
            elif traits.base == "detach" and region.writer.phase == _BACKWARD:
                self._pending[ref.storage] = _Pending(Sink.GRADIENT, row.place, region)

    def _read(self, row: Row, traits: Traits, sources: Sources) -> None:
        place = row.place
        if traits.base == "_local_scalar_dense":
            self._read_scalar(row, sources)
        elif not all(is_floating(output.dtype) for output in row.outputs):
            self._note_reader(row, sources)
            self.decisions.visit(row, traits, sources)
        only_tests = bool(row.outputs) and row.outputs[0].dtype == "bool"
        for ref, region in sources:
            # An indexed write leaves the rest of its tensor where it is.
            indexed = next((output.indexed for output in row.outputs if output.name == ref.name), None)
            if indexed is None:
                region.used = region.used or not only_tests
            else:
                region.indexed_at = place.at
            if place.phase == region.writer.phase == _OPTIMIZER and place.step > region.writer.step:
                self.carried.setdefault(ref.storage, region)
            if only_tests and place.phase != _BACKWARD:
                for trail in filter(None, (region.nan, region.inf)):
                    trail.origin.tested = True
            pending = self._pending.get(ref.storage)
            if pending is None or only_tests:
                continue
            survives = any(output.nan + output.inf > 0 for output in row.outputs)
            survives = survives or (indexed is not None and region.outlasts(indexed))
            is_intermediate = pending.sink is Sink.GRADIENT and place.phase == _BACKWARD
            if is_intermediate or (traits.cleans and not survives):
                del self._pending[ref.storage]
            elif survives and (place.phase == _OPTIMIZER or traits.base == UNSCALE):
                self._settle(self._pending.pop(ref.storage))

    def _read_on_host(self, row: Row) -> None:
        for ref, region in self._tracer.sources(row.inputs):
            trail = region.trail
            if region.may_be_gone and trail.is_unintended and row.place.op not in EXPORTS and region.is_spanned_by(ref):
                self.may_have_left = self.may_have_left or (row.place, region)
            if not (region.is_within(ref) and trail.is_unintended):
                continue
            if row.place.op not in EXPORTS or trail.totalled or (trail.is_loss and region.is_full):
                self._pending.setdefault(ref.storage, _Pending(Sink.HOST, row.place, region))
            elif trail.may_be_mask or not trail.is_fault:  # downloaded losses of masked positions, to be left out
                self._pending.pop(ref.storage, None)

    def _read_scalar(self, row: Row, sources: Sources) -> None:
        detail, (nan, inf) = row.detail or "", strongest(sources)
        if "nan" in detail and nan:
            if not nan.is_sentinel:
                self.arrive(Sink.HOST, row.place, nan, True)
        elif "inf" in detail and inf:
            # One element of a tensor of log-probabilities, or the least of them, is no total.
            total = any(
                one.ref.numel == 1 and traits_of(one.writer.op).base not in ("min", "amin") for _, one in sources
            )
            if total or inf.is_loss or not inf.may_be_mask:
                self.arrive(Sink.HOST, row.place, inf, False)

    def _note_reader(self, row: Row, sources: Sources) -> None:
        nan, inf = strongest(sources)
        if (trail := nan or inf) and not trail.origin.is_mask:
            self.readers[row.place.at] = (row.place, trail, nan is not None)

    def _wrote(self, row: Row, traits: Traits, region: Region) -> None:
        place, ref, trail = row.place, region.ref, region.trail
        self._doubtful += trail.is_unintended or place.phase == _OPTIMIZER or traits.base == UNSCALE
        if row.device == "cpu":
            self.on_cpu.add(ref.storage)
        if traits.base == UNSCALE:
            if not trail.is_fault or trail.origin.cause is not Cause.COMPUTED:  # backward ran out of sight
                trail = Trail(Origin(place, ref.name, Cause.OPAQUE, region.nan is not None))
                region.nan, region.inf = region.nan and trail, region.inf and trail
            for found in filter(None, (region.nan, region.inf)):
                found.origin.unscaled = True
        elif row.direction == "device_to_host":
            if trail.is_unintended:
                self._pending[ref.storage] = _Pending(Sink.HOST, place, region)
        elif place.phase == _BACKWARD:
            if row.forward is None:
                self._pending[ref.storage] = _Pending(
                    Sink.GRADIENT, place, region, traits.base in ("add", "copy", "clone")
                )
            elif "_backward" in place.op or len(row.outputs) == 1:
                self._pending[ref.storage] = _Pending(Sink.GRADIENT, place, region, certain=False)
        elif place.phase == _OPTIMIZER and ref.name.startswith("self") and self._is_parameter(traits, ref):
            self.arrive(Sink.PARAMETER, place, trail, region.nan is not None)

    def _is_parameter(self, traits: Traits, ref: Ref) -> bool:
        """An optimizer also updates its own state and temporaries, which no forward op reads."""
        return traits.base in ("addcdiv", *FUSED_OPTIMIZERS) or self.scanner.used_in_forward(ref.storage)


def _by_element(inputs: list[Ref], sources: Sources) -> dict[str, tuple[list[Ref], Sources]]:
    """For each position in the op's lists: the inputs at that position, and those that are in no list."""
    common = (
        [ref for ref in inputs if not element_of(ref.name)],
        [one for one in sources if not element_of(one[0].name)],
    )
    groups: dict[str, tuple[list[Ref], Sources]] = defaultdict(lambda: (list(common[0]), list(common[1])))
    for ref in inputs:
        if element := element_of(ref.name):
            groups[element][0].append(ref)
    for source in sources:
        if element := element_of(source[0].name):
            groups[element][1].append(source)
    return groups
