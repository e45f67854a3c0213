"""Each collective against its definition, on the digests of what the ranks sent and received."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

import pyarrow.compute as pc

from dispatchdbg.analysis.ranks import agreement, definitions
from dispatchdbg.analysis.ranks.definitions import Expected, Payload
from dispatchdbg.analysis.ranks.members import Call, Channel, Member, named, ran_together
from dispatchdbg.analysis.selection import is_one_of, plain_values
from dispatchdbg.model import collectives
from dispatchdbg.model.collectives import Piece
from dispatchdbg.model.coverage import Reason
from dispatchdbg.model.digest import Digest
from dispatchdbg.model.events import Event, Kind, Status, is_dense
from dispatchdbg.model.findings import Conclusions, Finding, FindingKind, Related

_Pieces = dict[Piece, Payload]
_Calls = dict[int, tuple[Member, Call]]  # of one collective or message, by rank
_BYTES = ("uint8", "int8")  # any tensor may travel as these


class _Probes:
    """One rank's digests. Only these columns become Python objects, since a probe may have a tensor for each peer."""

    def __init__(self, member: Member) -> None:
        self._sent: dict[object, _Pieces] = defaultdict(dict)  # by the probe's index
        self._received: dict[object, _Pieces] = defaultdict(dict)  # by the collective's index
        self.passers: dict[int, list[Event]] = defaultdict(list)  # by storage: the ops that hand a result on
        trace, parse = member.trace, cache(Piece.parse)
        for batch in trace.batches(["index", "kind", "op", "detail", "outputs"]):
            is_ours = is_one_of(batch["op"], collectives.SENT, collectives.RECEIVED)
            probes = batch.filter(pc.and_(is_one_of(batch["kind"], Kind.PROBE), is_ours))
            owners = [
                self._sent[str(row["index"])]
                if row["op"] == collectives.SENT
                else self._received[str(json.loads(row["detail"] or "{}").get(collectives.OF))]
                for row in probes.select(["index", "op", "detail"]).to_pylist()
            ]
            refs, rows = probes["outputs"].flatten(), pc.list_parent_indices(probes["outputs"])
            refs, rows = refs.filter(valid := refs.field("digest").is_valid()), rows.filter(valid)
            layouts = (plain_values(refs.field(name)) for name in ("name", "dtype", "device", "shape", "stride"))
            digests = zip(
                *(refs.field("digest").field(name).to_numpy().tolist() for name in Digest._fields), strict=True
            )
            for row, digest, name, dtype, device, shape, stride in zip(
                rows.to_pylist(), digests, *layouts, strict=True
            ):
                if piece := parse(name):
                    owners[row][piece] = Payload(
                        dtype, math.prod(shape), device == "cpu", tuple(stride), Digest(*digest)
                    )
        for event in trace.where(["op"], lambda batch: is_one_of(batch["op"], *collectives.PASSES_ON)):
            for ref in event.inputs[:1]:
                self.passers[ref.storage].append(event)

    def sent(self, call: Call) -> _Pieces:
        return self._sent.get(str(call.event.details.get(collectives.SENT)), {})

    def received(self, call: Call) -> _Pieces:
        return self._received.get(str(call.event.index), {})


def examine(job: list[Member], found: Conclusions) -> None:
    checker = _Checker(job, found)
    for group in agreement.aligned(job):
        for calls in group:
            checker.check({member.rank or 0: (member, call) for member, call in calls})
    for calls_by_rank in _messages(job):
        checker.check(calls_by_rank)


def _messages(job: list[Member]) -> Iterator[_Calls]:
    """Each send with its receive. A route whose ends count differently may be out of step, and is left out."""
    by_rank = {member.rank: member for member in job}
    for receiver in job:
        from_anyone = {channel.group for channel in receiver.calls if channel.route and channel.route[0] is None}
        for channel, received in receiver.calls.items():
            if channel.route[1:2] != (receiver.rank,) or channel.group in from_anyone:
                continue
            sender = by_rank.get(channel.route[0])
            if sender and sender is not receiver and (sent := sender.calls.get(channel, {})).keys() == received.keys():
                for number, call in received.items():
                    yield {sender.rank or 0: (sender, sent[number]), receiver.rank or 0: (receiver, call)}


class _Checker:
    def __init__(self, job: list[Member], found: Conclusions) -> None:
        self._job, self._found = job, found
        self._probes = cache(_Probes)
        self._has_race = any(one.kind == FindingKind.RACE for member in job for one in member.found.findings)
        self._spoiled: set[Channel] = set()

    def check(self, calls: _Calls) -> None:
        first = next(iter(calls.values()))[1]
        if not first.channel.route and calls.keys() != set(first.channel.ranks):
            return
        if any(call.event.status != Status.RETURNED for _, call in calls.values()):
            return
        sent = {rank: self._probes(member).sent(call) for rank, (member, call) in calls.items()}
        expected: dict[Piece, Expected | None] = {}  # so that a sum is worked out once, and not for each rank
        places = {rank: place for place, rank in enumerate(first.channel.ranks)}
        only_send, any_checked = [], first.family == "barrier"
        for rank, (member, call) in calls.items():
            received, outcomes = self._probes(member).received(call), []
            for piece, got in received.items():
                part = Piece(piece.slot, places.get(rank) if call.family in collectives.SCATTERING else None)
                if call.family in ("all_reduce", "reduce", "reduce_scatter"):
                    if part not in expected:
                        terms = [own.get(part) for own in sent.values()]
                        alike = [one for one in terms if one and one[:2] == got[:2]]
                        expected[part] = definitions.reduced(call.reduction, alike) if alike == terms else None
                    outcomes.append(self._check_reduction(calls, rank, got, expected[part]))
                elif (source := _source(call, piece)) in sent and (original := sent[source].get(part)):
                    outcomes.append(self._check_copy(calls, rank, got, source, original))
                else:
                    outcomes.append(False)
            if outcomes and all(outcomes):
                peers = len({piece.peer for piece in received})
                self._count(member, call, sampled=call.family in collectives.GATHERING and peers < len(places))
                any_checked = True
            elif not received and _receives_nothing(call, rank):
                only_send.append((member, call))
        for member, call in only_send if any_checked or len(calls) == 1 else ():
            self._count(member, call, sampled=False)

    def _count(self, member: Member, call: Call, *, sampled: bool) -> None:
        member.found.coverage.checked_after_all(Reason.COLLECTIVE, call.event, sampled=sampled)
        for ref in call.event.outputs:
            for event in self._probes(member).passers.pop(ref.storage, ()):
                member.found.coverage.checked_after_all(Reason.COLLECTIVE, event)

    def _check_reduction(self, calls: _Calls, rank: int, got: Payload, expected: Expected | None) -> bool:
        if expected and (violation := expected.violation(got.digest)):
            call = calls[rank][1]
            message = f"{call.family} did not give rank {rank} the {call.reduction} of what {named(calls)} sent"
            details = [f"received  {got.digest.summary()}", violation]
            strides = {one.stride for member, own in calls.values() for one in self._probes(member).sent(own).values()}
            is_one_tensor = len(self._probes(calls[rank][0]).sent(call)) == 1
            return self._report(
                calls, rank, FindingKind.WRONG_RESULT, message, details, is_one_tensor and len(strides) > 1
            )
        return bool(expected and expected.is_complete)

    def _check_copy(self, calls: _Calls, rank: int, got: Payload, source: int, original: Payload) -> bool:
        family = calls[rank][1].family
        details = [
            f"{verb:<8}  {one.dtype}, {one.numel:,} elements: {one.digest.summary()}"
            for verb, one in (("sent", original), ("received", got))
        ]
        if got.dtype != original.dtype and got.dtype not in _BYTES and original.dtype not in _BYTES:
            message = f"{family} takes as {got.dtype} what rank {source} sent as {original.dtype}"
            return self._report(calls, rank, FindingKind.BAD_INPUT, message, details, False, source)
        if got[:2] != original[:2]:
            return False
        if got.digest.hash != original.digest.hash:
            message = f"{family} did not give rank {rank} what rank {source} sent"
            reordered = (got.digest.min, got.digest.max) == (original.digest.min, original.digest.max)
            reordered &= got.stride != original.stride
            return self._report(calls, rank, FindingKind.WRONG_RESULT, message, details, reordered, source)
        return True

    def _report(
        self, calls: _Calls, rank: int, kind: FindingKind, message: str, details: list[str], by_layout: bool,
        source: int | None = None,
    ) -> bool:  # fmt: skip
        """Whether the call counts as checked. Only the first of a group is reported: its results spoil later ones."""
        member, call = calls[rank]
        if self._has_race:  # the tensor changed between the digest and the transfer, and that is reported
            return False
        doubt = self._doubt(calls)
        if call.channel in self._spoiled:
            return not doubt
        self._spoiled.add(call.channel)
        if doubt:
            self._found.inconclusive_reasons.append(f"{message} ({call.event.place}), but {doubt}")
            return False
        finding = Finding.at(call.event, kind, message, details=details)
        finding.evidence["collective"] = {"group": call.channel.group, "sequence": call.sequence}
        if source is not None and source != rank:
            finding.related.append(Related.at(calls[source][1].event, "peer", f"rank {source} sent it here"))
        has_gaps = not all(is_dense(ref.shape, ref.stride) for _, own in calls.values() for ref in own.event.inputs)
        if by_layout or has_gaps:
            finding.notes.append("a tensor is not contiguous, and the back end moves memory as it lies")
            finding.help.append("pass contiguous tensors, on every rank")
        elif kind == FindingKind.WRONG_RESULT:
            finding.help.append(
                "look for a use of the tensor before its wait; else suspect the back end or the hardware"
            )
        member.add(finding)
        return True

    def _doubt(self, calls: _Calls) -> str | None:
        infos = [member.trace.info for member, _ in calls.values()]
        if not ran_together(self._job):
            return "by their clocks the traces are from different runs"
        if not agreement.numbers_alike(list(calls.values())):
            return "the traces may begin at different collectives: start every rank's recording at the same point"
        if any(info.options.get("steps") for info in infos):
            return "the ranks may have recorded different collectives: record without --steps"
        writer = next(filter(None, (info.unseen_writer for info in infos)), None)
        return writer and f"{writer} may have written the tensor"


def _source(call: Call, piece: Piece) -> int | None:
    """The rank whose tensor a piece is a copy of."""
    if piece.peer is not None:
        return call.channel.ranks[piece.peer] if piece.peer < len(call.channel.ranks) else None
    return call.channel.route[0] if call.channel.route else call.root


def _receives_nothing(call: Call, rank: int) -> bool:
    if call.family in collectives.TO_ROOT:
        return call.root != rank
    return call.family in ("send", "barrier") or (call.family == "broadcast" and call.root == rank)
