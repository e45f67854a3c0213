"""The traces of one job, and the collectives that tie them together."""

import contextlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

import pyarrow.compute as pc

from dispatchdbg.analysis import flow
from dispatchdbg.model.collectives import PASSES_ON
from dispatchdbg.model.events import Event, Kind, TensorRef
from dispatchdbg.model.findings import Conclusions, Finding
from dispatchdbg.model.identity import Identity
from dispatchdbg.model.intervals import consecutive_runs
from dispatchdbg.store.paths import shown
from dispatchdbg.store.reader import Trace


class Channel(NamedTuple):
    """Calls are numbered within one of these."""

    group: str
    ranks: tuple[int, ...]
    route: tuple[int | None, ...]  # empty for collectives; sender, receiver and tag for a message


class Call(NamedTuple):
    channel: Channel
    sequence: int
    family: str
    root: int | None
    reduction: str | None
    event: Event

    @property
    def title(self) -> str:
        noun = "message" if self.channel.route else "collective"
        return f"{noun} {self.sequence} of group {self.channel.group}"


def _call_of(event: Event, rank: int | None) -> Call | None:
    match event.details:
        case {"collective": str(family), "group": str(group), "ranks": list(ranks), "sequence": int(sequence)} as all_:
            peer, tag, root = (all_[key] if type(all_.get(key)) is int else None for key in ("peer", "tag", "root"))
            route = {"send": (rank, peer, tag), "recv": (peer, rank, tag)}.get(family, ())
            channel = Channel(group, tuple(one for one in ranks if isinstance(one, int)), route)
            return Call(channel, sequence, family, root, all_.get("reduction") and str(all_["reduction"]), event)
    return None


@dataclass(eq=False)
class Member:
    """One process: its trace, and what that shows by itself."""

    trace: Trace
    found: Conclusions

    @cached_property
    def identity(self) -> Identity:
        return Identity.of(self.trace.info.environment)

    @property
    def rank(self) -> int | None:
        return self.identity.rank

    @property
    def name(self) -> str:
        return shown(self.trace.path) if self.rank is None else f"rank {self.rank}"

    @cached_property
    def calls(self) -> dict[Channel, dict[int, Call]]:
        calls: dict[Channel, dict[int, Call]] = {}
        for event in self.trace.where(["detail"], lambda batch: pc.match_substring(batch["detail"], '"collective"')):
            if call := _call_of(event, self.rank):
                calls.setdefault(call.channel, {})[call.sequence] = call
        return calls

    def delivery_of(self, event: Event, ref: TensorRef) -> Call | None:
        """The collective that an input has its bytes from, if it was one."""
        for earlier, written in flow.changes(self.trace, ref, event.index):
            if written and earlier.kind in (Kind.OP, Kind.LAUNCH) and earlier.op not in PASSES_ON:
                return _call_of(earlier, self.rank)
        return None

    def add(self, finding: Finding) -> None:
        finding.rank = self.rank
        self.found.findings.append(finding)


def jobs_among(members: Iterable[Member]) -> list[list[Member]]:
    """Those that ran together, by rank. A folder may also hold earlier attempts, and processes with no rank."""
    jobs: dict[tuple[object, ...], list[dict[int, Member]]] = {}
    alone = []
    for member in sorted(members, key=lambda one: str(one.trace.info.environment.get("started")), reverse=True):
        me = member.identity
        if me.rank is None or not me.has_peers:
            alone.append([member])
            continue
        alike = jobs.setdefault((me.job, me.rendezvous, me.world_size, me.restart), [])
        job = next((job for job in alike if me.rank not in job), None)
        if job is None:
            alike.append(job := {})
        job[me.rank] = member
    together = [[job[rank] for rank in sorted(job)] for alike in jobs.values() for job in alike]
    return sorted([*reversed(together), *reversed(alone)], key=lambda job: job[0].identity.restart)


def ran_together(job: list[Member]) -> bool:
    """Not if one rank's recording had ended before another's began, as when a folder mixes two runs."""
    starts, ends = [-math.inf], [math.inf]
    for environment in (member.trace.info.environment for member in job):
        with contextlib.suppress(ValueError, OverflowError):
            starts.append(datetime.fromisoformat(str(environment.get("started"))).timestamp())
            ends.append(float(str(environment.get("ended"))))
    return max(starts) <= min(ends)


def named(ranks: Iterable[int | None]) -> str:
    """Such as "rank 3", or "ranks 0, 2-7"."""
    numbers = sorted({rank for rank in ranks if rank is not None})
    runs = consecutive_runs(numbers)
    text = ", ".join(
        str(first) if first == last else f"{first}{', ' if last == first + 1 else '-'}{last}" for first, last in runs
    )
    return f"rank{'s' * (len(numbers) != 1)} {text}"
