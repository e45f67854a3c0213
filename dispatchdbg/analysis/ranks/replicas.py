"""Parameters that were equal across a data-parallel group, and then parted for good.

Equal values prove little: the shards of a bias of zeros are equal too. Two parameters are replicas if the same
elements of one broadcast or all_reduce went into both. They part on purpose if their values are exchanged again, as
under local SGD, `ZeroRedundancyOptimizer` and `join`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from dispatchdbg.analysis.ranks import agreement, parting
from dispatchdbg.analysis.ranks.dataflow import Dataflow, Source
from dispatchdbg.analysis.ranks.members import Call, Member, named, ran_together
from dispatchdbg.analysis.ranks.parameters import Parameter, Version, add_stored_values, parameters_of
from dispatchdbg.analysis.ranks.parting import Parting
from dispatchdbg.model.events import is_floating
from dispatchdbg.model.findings import Conclusions, Finding, FindingKind
from dispatchdbg.model.run import State

_ENDS = 4  # how many of a parameter's first and last updates are traced back
_MOST_VERSIONS = 64  # before the first update
_MOST_EXPLAINED = 32
_LARGEST_METRIC = 16  # elements
_TIES = ("broadcast", "all_reduce")
_REDUCTIONS = ("all_reduce", "reduce")
_PLAIN = {"all_reduce", "broadcast", "barrier"}  # the collectives of data parallelism
_EXPLAINS_IT = (FindingKind.RACE, FindingKind.WRONG_RESULT, FindingKind.UNSTABLE_RESULT, FindingKind.CORRUPTED_TENSOR)


class _Replicas(NamedTuple):
    parameters: list[Parameter]
    call: Call | None  # that ties them together. None if only their seed does


def examine(job: list[Member], found: Conclusions) -> None:
    if any(finding.kind in _EXPLAINS_IT for member in job for finding in member.found.findings):
        return
    parameters = [parameter for member in job for parameter in parameters_of(member)]
    finals = Counter((parameter.path, parameter.final) for parameter in parameters)
    # In a healthy data-parallel job, this leaves none.
    apart = [one for one in parameters if one.final is not None and finals[one.path, one.final] < len(job)]
    if apart and ran_together(job):
        _Search(job, parameters, apart, found).run()


def _is_bookkeeping(call: Call) -> bool:
    """A gather of a metric, of objects, or of the sizes that DDP compares when it starts."""
    sent = (ref for ref in call.event.inputs if ref.is_read and is_floating(ref.dtype))
    return call.family in ("all_gather", "gather") and sum(ref.numel for ref in sent) <= _LARGEST_METRIC


class _Search:
    def __init__(self, job: list[Member], every: list[Parameter], apart: list[Parameter], found: Conclusions) -> None:
        self._job, self._every, self._found = job, every, found
        self._flow, self._sent = cache(Dataflow), cache(self._last_sent)
        self._sources, self._ties = cache(self._sources_at_the_ends), cache(self._ties_if_data_parallel)
        calls = [call for member in job for calls in member.calls.values() for call in calls.values()]
        self._families = {call.family for call in calls if not _is_bookkeeping(call)}
        # Tracing values back is the costly part, and a sharded job may reduce nothing but its loss.
        if not self._families <= _PLAIN:
            largest = max((ref.numel for call in calls if call.family in _TIES for ref in call.event.inputs), default=0)
            if {"reduce_scatter", "all_gather"} <= self._families:
                for call in self._flow(job[0]).two_step_reductions.values():
                    largest = max(largest, sum(ref.numel for ref in call.event.inputs))
            apart = [
                one for one in apart if largest > 1 and min(stop - start for _, start, stop in one.spans) <= 8 * largest
            ]
        by_member: dict[Member, list[Parameter]] = defaultdict(list)
        for parameter in apart:
            by_member[parameter.member].append(parameter)
        for member, own in by_member.items():
            add_stored_values(member, own)
        self._by_path: dict[str, list[Parameter]] = defaultdict(list)
        for parameter in apart:
            self._by_path[parameter.path].append(parameter)

    def run(self) -> None:
        partings: list[tuple[Parting, _Replicas]] = []
        never_equal = []
        for alike in self._by_path.values():
            if len({one.final for one in alike}) == 1:
                continue
            holders = Counter(value for one in alike for value in {version.value for version in one.versions})
            finals = Counter(one.final for one in alike)
            if any(holders[old.value] > finals[one.final] for one in alike for old in one.versions if old.value):
                for replicas in self._classes(alike):
                    partings += [(one, replicas) for one in self._partings(replicas)]
            else:
                never_equal.append(alike)
        partings.sort(key=lambda pair: pair[0].position)
        notes: list[str] = []
        for one, replicas in partings[:_MOST_EXPLAINED]:
            outcome = self._judge(one, replicas)
            if isinstance(outcome, Finding):
                paths = {other.sides[0].path for other, _ in partings}
                parting.add_extent(outcome, [other for other, own in partings if own is replicas], len(paths))
                next(member for member in self._job if member.rank == outcome.rank).add(outcome)
                return
            notes += filter(None, [outcome])
        self._found.notes += notes[:1] or self._note_never_equal(never_equal)

    def _sources_at_the_ends(self, parameter: Parameter) -> list[tuple[Version, Source]]:
        flow, found = self._flow(parameter.member), dict[Version, Source]()
        written = [version for version in parameter.versions if not version.is_stored]
        for versions in (written[:_MOST_VERSIONS], written[: -_MOST_VERSIONS - 1 : -1]):
            count = 0
            for version in versions:
                write = flow.write_at(version.index, version.storage, version.start)
                if source := found.get(version) or flow.source(write, version.start):
                    found[version] = source
                    is_shard = source.call and source.call.family == "reduce_scatter"
                    if (count := count + 1) == _ENDS or is_shard:
                        break
        return sorted(found.items(), key=lambda item: item[0].index)

    def _classes(self, alike: list[Parameter]) -> Iterator[_Replicas]:
        tied: dict[object, dict[Parameter, Call]] = defaultdict(dict)
        for parameter in alike:
            for _, (call, offset) in self._sources(parameter):
                if call and call.family in _TIES:
                    tied[call.channel, call.sequence, offset][parameter] = call
        classes: dict[frozenset[Parameter], Call] = {}
        for members in tied.values():
            classes.setdefault(frozenset(members), next(iter(members.values())))
        for members_, call in classes.items():
            yield _Replicas([one for one in alike if one in members_], call)
        if not tied and self._families <= _PLAIN:  # or they may be stages, shards or experts from one seed
            yield _Replicas(alike, None)

    def _partings(self, replicas: _Replicas) -> list[Parting]:
        """Of one parameter with each other final value, against one with the most common."""
        by_final_value: dict[object, list[Parameter]] = defaultdict(list)
        for parameter in replicas.parameters:
            by_final_value[parameter.final].append(parameter)
        if len(by_final_value) == 1 or any(map(self._is_exchanged, replicas.parameters)):
            return []
        usual, *others = sorted(by_final_value.values(), key=lambda equal: (-len(equal), -len(equal[0].versions)))
        found = [parting.between(usual, equal, self._first_update(usual[0])) for equal in others]
        if any(one and one.met_again for one in found):
            return []
        return [
            one
            for one in found
            if one and (replicas.call or not one.common.is_constant or self._ties_of_the_others(replicas))
        ]

    def _first_update(self, parameter: Parameter) -> int:
        sources = self._sources(parameter)
        return next((old.index for old, (call, _) in sources if not call or call.family in _REDUCTIONS), 2**62)

    def _is_exchanged(self, parameter: Parameter) -> bool:
        """Whether its value, and not just its gradient, was sent or received once training had begun."""
        began, sent = self._first_update(parameter), self._sent(parameter.member)
        later = (call for version, (call, _) in self._sources(parameter) if version.index > began)
        return any(call and call.family not in _REDUCTIONS for call in later) or any(
            sent.get(storage, -1) > began for storage, _, _ in parameter.spans
        )

    def _last_sent(self, member: Member) -> dict[int, int]:
        """By storage. A gather may only serve to compare or to save, and a gradient may hold its weight's decay."""
        flow, sent = self._flow(member), dict[int, int]()
        own = {storage for one in self._every if one.member is member for storage, _, _ in one.spans}
        for call in self._each_kind_of_call(member):
            source = flow.source_of(flow.reads_at(call.event.index), own) if call.family == "all_reduce" else None
            if call.family not in ("all_gather", "gather") and not (source and source.call is None):
                sent |= dict.fromkeys(flow.sent_storages(call), call.event.index)
        return sent

    def _each_kind_of_call(self, member: Member) -> list[Call]:
        """Of the calls from each place, those of the last step in which it made any."""
        calls = sorted(self._flow(member).calls.values(), key=lambda call: call.event.index)
        last = {(call.family, *call.event.stack): call.event.step for call in calls}
        return [call for call in calls if last[(call.family, *call.event.stack)] == call.event.step]

    def _judge(self, one: Parting, replicas: _Replicas) -> Finding | str | None:
        """A finding, a note, or nothing."""
        flows = self._flow(one.sides[0].member), self._flow(one.sides[1].member)
        if None in one.next_versions:
            return parting.stopped_early(one, flows) if self._ran_to_the_end(one) else None
        if one.was_undone():
            return None
        cause = parting.Cause.of(one, flows)
        still_reduced = all(
            any(
                old.index >= new.index and call and call.family == "all_reduce"
                for old, (call, _) in self._sources(side)
            )
            for side, new in zip(one.sides, filter(None, one.next_versions), strict=True)
        )
        if still_reduced or (cause.is_local_gradient and replicas.call):
            # Experts may be broadcast with the rest of a model, and then each learns from its own tokens.
            is_excused = not still_reduced and ("all_to_all" in self._families or cause.is_rounding)
        elif cause.is_local_gradient:
            # Beside a broadcast of the others, it may have been left out on purpose, as a head for each rank is.
            is_seed_enough = self._ties_of_the_others(replicas) == {"all_reduce"} and not one.common.is_constant
            is_excused = cause.is_rounding or not is_seed_enough
        else:
            return None
        finding = cause.finding(replicas.call)
        return f"{finding.message}; that may be on purpose" if is_excused else finding

    def _ran_to_the_end(self, one: Parting) -> bool:
        for trace in (side.member.trace for side in one.sides):
            info = trace.info
            if info.state != State.ENDED or info.failure or trace.truncated or info.options.get("steps"):
                return False
        return all(agreement.numbers_alike(group[0]) for group in agreement.aligned(self._job) if group)

    def _ties_of_the_others(self, replicas: _Replicas) -> set[str]:
        return self._ties(replicas.parameters[0].member, frozenset(one.member.rank for one in replicas.parameters))

    def _ties_if_data_parallel(self, member: Member, ranks: frozenset[int | None]) -> set[str]:
        """The kinds of collective that go into a rank's parameters. Empty unless this is plain data parallelism."""
        flow = self._flow(member)
        for call in self._each_kind_of_call(member):
            is_metric = sum(ref.numel for ref in call.event.inputs) <= _LARGEST_METRIC
            if call.family == "all_reduce" and not (is_metric or flow.source_of(flow.reads_at(call.event.index))):
                return set()
        own = (parameter for parameter in self._every if parameter.member is member)
        ties = [tie for parameter in own for _, (tie, _) in self._sources(parameter) if tie]
        families = {tie.family for tie in ties}
        return families if "all_reduce" in families and all(set(tie.channel.ranks) == ranks for tie in ties) else set()

    def _note_never_equal(self, never_equal: list[list[Parameter]]) -> list[str]:
        if "all_reduce" not in self._families:
            return []
        for alike in never_equal[:_ENDS]:
            for parameters, call in self._classes(alike):
                differ = len({one.final for one in parameters}) > 1
                if call and call.family == "all_reduce" and differ and not any(map(self._is_exchanged, parameters)):
                    return [
                        f"{named(one.member.rank for one in parameters)} update `{alike[0].name}` with one reduced "
                        "gradient, but it is never equal on them in these traces: was it broadcast, or seeded alike?"
                    ]
        return []
