"""Where two replicas of a parameter part, and why."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dispatchdbg.analysis.ranks.dataflow import Dataflow
from dispatchdbg.analysis.ranks.members import Call, named
from dispatchdbg.analysis.ranks.parameters import Parameter, Version
from dispatchdbg.model import traits
from dispatchdbg.model.digest import Digest
from dispatchdbg.model.events import Event, TensorRef
from dispatchdbg.model.findings import Finding, FindingKind, Related

_MOST_STEPS = 64  # from a parameter's update back to what differs
_MOST_WRITES = 4  # of one update
_KERNEL_NOISE = 2.0**-5  # between gradients of the same data, in half precision. Other data gives about 1
_UNDONE = 2.0**-6  # of a difference, what the rounding of taking it back may leave
_Flows = tuple[Dataflow, Dataflow]
_NOT_REDUCED = (
    "reduce the gradient before the step. Under DDP, call the wrapper and not its `module`, make each parameter "
    "before wrapping, and keep the last backward pass of a step out of no_sync()"
)
_SKIPPED = "all ranks must skip a step together: decide on a value that has been reduced, such as found_inf or the loss"


class Parting(NamedTuple):
    sides: tuple[Parameter, Parameter]
    ranks: tuple[list[int | None], list[int | None]]  # those that end as each side does
    at: tuple[int, int]  # the position, among each side's versions, of the last that both had
    met_again: bool  # they had parted before that

    @property
    def common(self) -> Version:
        return self.sides[0].versions[self.at[0]]

    def later(self, side: int) -> list[Version]:
        return self.sides[side].versions[self.at[side] + 1 :]

    @property
    def next_versions(self) -> list[Version | None]:
        return [next(iter(self.later(side)), None) for side in (0, 1)]

    @property
    def position(self) -> int:
        """In the trace of the first side."""
        return (self.next_versions[0] or self.common).index

    def event(self, side: int, version: Version) -> Event:
        return self.sides[side].member.trace.event(version.index)

    def written(self, position: int) -> list[TensorRef]:
        """On each side, by the version at a position among the later ones."""
        versions = [self.later(side)[position] for side in (0, 1)]
        return [_output(self.event(side, one), one.storage, one.start) for side, one in enumerate(versions)]

    def was_undone(self) -> bool:
        """As when each rank perturbs its weights and subtracts that again, for sharpness-aware minimization."""
        return _distance(*self.written(-1)) < _UNDONE * _distance(*self.written(0))


def between(usual: list[Parameter], other: list[Parameter], first_update: int) -> Parting | None:
    """None if they were never equal, or if a write that was not digested leaves it open how they went on."""
    left, right = usual[0].versions, other[0].versions
    positions = {version.value: at for at, version in enumerate(right) if version.value is not None}
    shared = [at for at, version in enumerate(left) if version.value in positions]
    if not shared:
        return None
    at = shared[-1], positions[left[shared[-1]].value]
    if any(version.value is None for version in (*left[at[0] :], *right[at[1] :])):
        return None
    start = max((one for one in shared if left[one].index < first_update), default=shared[0])
    values = {version.value for version in left}
    met_again = any(version.value not in positions for version in left[start : at[0]]) and any(
        version.value not in values for version in right[positions[left[start].value] : at[1]]
    )
    ranks = [one.member.rank for one in usual], [one.member.rank for one in other]
    return Parting((usual[0], other[0]), ranks, at, met_again)


def _output(event: Event, storage: int, start: int) -> TensorRef:
    return next(ref for ref in event.outputs if ref.storage == storage and ref.extent[0] <= start < ref.extent[1])


def _distance(left: TensorRef, right: TensorRef) -> float:
    """An estimate of the relative difference."""
    a, b = left.digest, right.digest
    if not (a and b and a.finite and b.finite and (size := _norm(left, a) + _norm(right, b))):
        return math.nan
    return 2 * math.hypot(a.probe_a - b.probe_a, a.probe_b - b.probe_b) / size


def _norm(ref: TensorRef, digest: Digest) -> float:
    return digest.abs_sum / math.sqrt(ref.numel or 1)


@dataclass
class Cause:
    parting: Parting
    why: str
    advice: str | None = None
    side: int = 1  # whose op is blamed
    event: Event | None = None  # that op, if it is not the update
    related: list[Related] = field(default_factory=list)
    is_local_gradient: bool = False
    is_rounding: bool = False

    @staticmethod
    def of(parting: Parting, flows: _Flows) -> "Cause":
        return _Tracer(parting, flows).cause()

    def finding(self, tie: Call | None) -> Finding:
        parting, name = self.parting, self.parting.sides[0].name
        updates = [version and parting.event(side, version) for side, version in enumerate(parting.next_versions)]
        update = updates[self.side]
        assert update
        step = update.step
        message = f"the replicas of `{name}` part in step {step}: {self.why}"
        finding = Finding.at(self.event or update, FindingKind.WRONG_RESULT, message)
        finding.rank, finding.help = parting.sides[self.side].member.rank, list(filter(None, [self.advice]))
        if all(updates):
            written = parting.written(0)
            finding.details = [
                f"{named(parting.ranks[side])}  {ref}  {ref.summary()}" for side, ref in enumerate(written)
            ]
        if self.event and self.event.location != update.location:
            finding.related.append(Related.at(update, "update", f"`{name}` differs after this {update.name}"))
        finding.related += self.related
        if tie:
            how = (
                "it was broadcast here" if tie.family == "broadcast" else "an earlier or later gradient is reduced here"
            )
            finding.related.append(Related.at(tie.event, "collective", f"{how}, over {named(tie.channel.ranks)}"))
        else:
            finding.notes.append("it began equal, from one seed, and the other parameters' gradients are reduced")
        finding.evidence["replicas"] = {"parameter": name, "step": step}
        return finding


def add_extent(finding: Finding, partings: list[Parting], parameters: int) -> None:
    """`partings` are those of the finding's parameter, and `parameters` is how many part in all."""
    equal_ranks = [partings[0].ranks[0], *(one.ranks[1] for one in partings)]
    finding.evidence["replicas"] |= {"equal_ranks": equal_ranks, "parameters": parameters}
    if len(equal_ranks) > 2:
        finding.notes.append(
            f"it ends with {len(equal_ranks):,} different values on {named(itertools.chain(*equal_ranks))}"
        )
    if parameters > 1:
        finding.notes.append(f"{parameters:,} parameters part in all; this is the first")


def stopped_early(parting: Parting, flows: _Flows) -> Finding | None:
    """One side has no further version. That is a skipped step if it helped to reduce the gradient for the next."""
    side = int(parting.next_versions[0] is None)
    for version in parting.later(side)[:_MOST_WRITES]:
        if traits.is_copy(parting.event(side, version).op or "") and version is parting.next_versions[side]:
            return None  # it was loaded, and not updated
        source = flows[side].source(flows[side].write_at(version.index, version.storage, version.start))
        call = source and source.call
        theirs = parting.sides[1 - side].member.calls
        if call and call.family == "all_reduce" and call.sequence in theirs.get(call.channel, {}):
            return _skipped(parting, side, call).finding(call)
    return None


def _skipped(parting: Parting, side: int, call: Call) -> Cause:
    """`side` took the step."""
    took, skipped = named(parting.ranks[side]), named(parting.ranks[1 - side])
    return Cause(parting, f"{skipped} skipped the update that {took} made from {call.title}", _SKIPPED, side)


class _Tracer:
    """Walks back from both sides' updates, along the input that differs, to where the difference begins."""

    def __init__(self, parting: Parting, flows: _Flows) -> None:
        self._parting, self._flows = parting, flows
        self._who = [named(ranks) for ranks in parting.ranks]

    def cause(self) -> Cause:
        versions = zip(self._flows, filter(None, self._parting.next_versions), strict=True)
        writes = [flow.write_at(version.index, version.storage, version.start) for flow, version in versions]
        if cause := self._from_collectives(writes):
            return cause
        for _ in range(_MOST_STEPS):
            if isinstance(found := self._step(writes), Cause):
                return found
            writes = found
        return Cause(self._parting, "their updates differ")

    def _from_collectives(self, writes: list[int]) -> Cause | None:
        sources = [flow.source(write) for flow, write in zip(self._flows, writes, strict=True)]
        left, right = (source and source.call for source in sources)
        if left and right and left.family == "reduce" and left[:2] == right[:2]:
            why = f"its gradient is reduced onto rank {left.root} alone, and every rank steps"
            return Cause(self._parting, why, "use all_reduce", 1, right.event, is_local_gradient=True)
        if not (left and right and left.family == right.family == "all_reduce"):
            return None
        if left.channel != right.channel:
            groups = " and over ".join(named(call.channel.ranks) for call in (left, right))
            cause = Cause(self._parting, f"its gradient is reduced apart, over {groups}", "reduce over the whole group")
            cause.related.append(Related.at(right.event, "reduction", "this reduces it"))
            return cause
        side = int(right.sequence < left.sequence)
        return None if left.sequence == right.sequence else _skipped(self._parting, side, (left, right)[side])

    def _value(self, side: int, write: int) -> object:
        flow = self._flows[side]
        call = flow.calls.get(flow.writes.index[write])
        return call[:2] if call else int(flow.writes.hash[write])

    def _inputs(self, side: int, write: int, event: Event) -> dict[str, tuple[int, int | None]]:
        """By its name without a position: each read that goes into a write, and the write that it comes from."""
        flow = self._flows[side]
        names = dict(
            zip(flow.reads_at(event.index).tolist(), (ref.name for ref in event.inputs if ref.is_read), strict=True)
        )
        is_over_lists = flow.writes.slot[write] >= 0
        return {
            names[read].partition("[")[0] if is_over_lists else names[read]: (
                read,
                next(iter(flow.writers(read)), None),
            )
            for read in flow.inputs_of(write).tolist()
        }

    def _step(self, writes: list[int]) -> Cause | list[int]:
        flows, parting = self._flows, self._parting
        events = [flow.member.trace.event(int(flow.writes.index[at])) for flow, at in zip(flows, writes, strict=True)]
        for side in (1, 0):
            if flows[side].writes.is_gradient[writes[side]]:
                return self._local_gradient(side, writes, events)
        inputs = [self._inputs(side, writes[side], events[side]) for side in (0, 1)]
        if (events[0].op, events[0].location) != (events[1].op, events[1].location):
            return self._other_ops(writes, events, inputs)
        if traits.is_collective(events[0].op or ""):
            return Cause(parting, f"{events[1].name} gives the ranks different results", event=events[1])
        differing, outside = {}, []
        indices = {ref.name for ref in events[0].inputs if ref.dtype in ("int32", "int64")}  # a batch rightly differs
        for name in inputs[0].keys() & inputs[1].keys():
            (read, left), (_, right) = inputs[0][name], inputs[1][name]
            if left is None or right is None:
                outside += [name] * bool(flows[0].reads.storage[read] != parting.common.storage)
            elif self._value(0, left) != self._value(1, right):
                differing[name] = (flows[0].reads.numel[read] > 1 and name not in indices, [left, right])
        is_scalar = flows[0].writes.numel[writes[0]] == 1
        if tensors := [pair for is_large, pair in differing.values() if is_large or is_scalar]:
            return max(tensors)
        if differing:
            why = f"{events[1].name} is given another `{min(differing)}` on {self._who[1]} than on {self._who[0]}"
            return Cause(parting, why, "compute it from reduced values, so that all ranks agree", 1, events[1])
        return self._same_inputs(writes, events, sorted(outside))

    def _same_inputs(self, writes: list[int], events: list[Event], outside: list[str]) -> Cause:
        arguments = [_numbers(events[side], self._flows[side].writes.slot[writes[side]]) for side in (0, 1)]
        name, who = events[1].name, self._who
        if key := next((key for key, value in arguments[0].items() if arguments[1].get(key, value) != value), None):
            values = [_shown(own[key]) for own in arguments]
            why = f"their hyperparameters differ: {name} has {key}={values[0]} on {who[0]}, and {values[1]} on {who[1]}"
            advice = "give all ranks the same learning rate and options, and step the scheduler on each of them"
        elif outside:
            why = f"{name} reads `{outside[0]}`, which is data from outside the trace, and gives different results"
            advice = "load the same checkpoint and optimizer state on all ranks"
        elif "generator" in events[1].arguments or any(word in name for word in ("rand", "normal", "uniform", "bern")):
            why, advice = (
                f"{name} draws different random numbers",
                "draw them from a generator that all ranks seed alike",
            )
        else:
            why, advice = f"{name} gives different results from the same inputs", "compare the ranks' devices and flags"
        return Cause(self._parting, why, advice, 1, events[1])

    def _other_ops(
        self, writes: list[int], events: list[Event], inputs: list[dict[str, tuple[int, int | None]]]
    ) -> Cause | list[int]:
        flows, who = self._flows, self._who
        sources = [flow.source(write) for flow, write in zip(flows, writes, strict=True)]
        for side in (1, 0):  # an op of one side alone, on what the other side has as it is
            earlier = (write for _, write in inputs[side].values() if write is not None)
            is_extra = self._value(1 - side, writes[1 - side]) in [self._value(side, write) for write in earlier]
            if is_extra or (sources[1 - side] and not sources[side]):
                why = f"{events[side].name} runs on {who[side]}, and not on {who[1 - side]}"
                return Cause(self._parting, why, "do this on every rank, or broadcast the result", side, events[side])
        for side in (1, 0):
            if (source := sources[side]) and not source.call:
                return self._local_gradient(side, writes, events)
        why = f"{who[1]} computes it with {events[1].name}, and {who[0]} with {events[0].name} at {events[0].location}"
        return Cause(self._parting, why, None, 1, events[1])

    def _local_gradient(self, side: int, writes: list[int], events: list[Event]) -> Cause:
        refs = [
            _output(event, flow.writes.storage[write], flow.writes.start[write])
            for event, flow, write in zip(events, self._flows, writes, strict=True)
        ]
        cause = Cause(self._parting, "no collective reduced the gradient that updates it", _NOT_REDUCED, side)
        cause.related.append(
            Related.at(events[side], "gradient", "that gradient is of this line, on each rank's own data")
        )
        cause.is_local_gradient, cause.is_rounding = True, _distance(*refs) < _KERNEL_NOISE
        return cause


def _numbers(event: Event, slot: int) -> dict[str, Any]:
    """An op's arguments other than tensors. Of a list with one for each tensor, that at a position."""
    arguments = {
        name: value[slot] if isinstance(value, list) and 0 <= slot < len(value) else value
        for name, value in event.arguments.items()
    }
    return {name: value for name, value in arguments.items() if isinstance(value, int | float)}


def _shown(value: float) -> str:
    return f"{value:.9g}" if isinstance(value, float) else str(value)
