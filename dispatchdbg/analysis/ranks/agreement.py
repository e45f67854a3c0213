"""Ranks that made different calls for the same collective."""

from collections.abc import Iterator

from dispatchdbg.analysis.ranks.members import Call, Member, named
from dispatchdbg.model.events import Status
from dispatchdbg.model.findings import Conclusions, Finding, FindingKind, Related

_SAME_SIZE = ("all_reduce", "broadcast", "reduce", "reduce_scatter")

_Calls = list[tuple[Member, Call]]


def aligned(job: list[Member]) -> Iterator[list[_Calls]]:
    """For each group: collective by collective, the calls of the ranks that made it."""
    for channel in dict.fromkeys(channel for member in job for channel in member.calls if not channel.route):
        own = [(member, member.calls.get(channel, {})) for member in job]
        numbers = sorted({number for _, calls in own for number in calls})
        yield [[(member, calls[number]) for member, calls in own if number in calls] for number in numbers]


def numbers_alike(calls: _Calls) -> bool:
    """Not if the traces began at different points of the group's life."""
    told = [member.trace.info.environment.get("missed_collectives") for member, _ in calls]
    return len({str(one.get(calls[0][1].channel.group)) for one in told if isinstance(one, dict)}) <= 1


def _terms(call: Call) -> tuple[object, ...]:
    """What must be the same on every rank."""
    sent = [ref for ref in call.event.inputs if ref.is_read and call.family != "barrier"]
    # all_gather into a list, unlike that into one tensor, takes pieces of different sizes on some back ends.
    sized = call.family in _SAME_SIZE or (call.family == "all_gather" and call.event.op != "c10d.allgather_.default")
    dtypes = {ref.dtype for ref in call.event.inputs} if call.family != "barrier" else set()
    size = sum(ref.numel for ref in sent if "." not in ref.name) if sized else None
    return call.family, call.root, call.reduction, sorted(dtypes), size


def _differ(left: Call, right: Call) -> bool:
    return any(
        one != other and None not in (one, other) for one, other in zip(_terms(left), _terms(right), strict=True)
    )


def _described(call: Call) -> str:
    refs = [ref for ref in call.event.inputs if ref.is_read and call.family != "barrier"]
    words = [*map(str, refs[:2]), *["..."] * (len(refs) > 2), *filter(None, [call.reduction])]
    return f"{call.family}({', '.join(words + ([] if call.root is None else [f'root {call.root}']))})"


def examine(job: list[Member], found: Conclusions) -> bool:
    """True if ranks disagree. Only a group's first disagreement counts: all that follows it is out of step."""
    disagree = False
    for collectives in aligned(job):
        for calls in collectives:
            if not any(_differ(calls[0][1], call) for _, call in calls[1:]):
                if len({call.event.status == Status.RAISED for _, call in calls}) > 1:
                    break  # it may never have been issued, and later numbers are then off by one
                continue
            if numbers_alike(calls):
                disagree = True
                _report(calls)
            else:
                found.inconclusive_reasons.append(
                    f"the traces begin at different collectives of group {calls[0][1].channel.group}, so its calls "
                    "were not compared: start every rank's recording at the same point"
                )
            break
    return disagree


def _report(calls: _Calls) -> None:
    variants: list[_Calls] = []
    for member, call in calls:
        variant = next((variant for variant in variants if not _differ(variant[0][1], call)), None)
        if variant is None:
            variants.append(variant := [])
        variant.append((member, call))
    variants.sort(key=lambda variant: (len(variant), -(variant[0][0].rank or 0)))
    said = [f"{named(member.rank for member, _ in variant)} called {_described(variant[0][1])}" for variant in variants]
    member, call = variants[0][0]
    finding = Finding.at(call.event, FindingKind.BAD_INPUT, f"ranks disagree about {call.title}: {'; '.join(said[:4])}")
    finding.related += [
        Related.at(variant[0][1].event, "peer", text) for variant, text in zip(variants[1:8], said[1:], strict=False)
    ]
    finding.evidence = {
        "collective": {"group": call.channel.group, "sequence": call.sequence},
        "calls": {str(one.rank): _described(own) for one, own in calls},
    }
    if len(variants[0]) == len(variants[1]):
        finding.notes.append("as many ranks made one call as the other, so either may be the wrong one")
    finding.help.append("every rank of a group must make the same collectives in the same order; look for a branch")
    member.add(finding)
