"""The values that each of a rank's parameters had, in order."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
import xxhash

from dispatchdbg.analysis import gaps
from dispatchdbg.analysis.arrays import numbers
from dispatchdbg.analysis.diff.columns import Tensors
from dispatchdbg.analysis.ranks.members import Member
from dispatchdbg.analysis.selection import is_computing, matching
from dispatchdbg.model.events import Kind, Source
from dispatchdbg.model.names import TensorRole
from dispatchdbg.store.names import SYMBOL

_Span = tuple[int, int, int]  # a storage, and a tensor's first byte in it and the one after its last


class Version(NamedTuple):
    index: int  # type: ignore[assignment]  # of the event that wrote it
    storage: int
    start: int
    value: object  # equal on two ranks only if the bytes are. None if that cannot be told
    is_constant: bool = False  # as zeros or ones are, which the shards of a tensor have in common too
    is_stored: bool = False  # it was there before the trace


@dataclass(eq=False)
class Parameter:
    member: Member
    name: str
    path: str  # without its model's name, which a rank has only if it has several
    spans: set[_Span] = field(default_factory=set)
    versions: list[Version] = field(default_factory=list)

    @property
    def final(self) -> object:
        return self.versions[-1].value


def parameters_of(member: Member) -> list[Parameter]:
    """Those that were written in the trace. What precedes a gap in the trace says nothing of what follows it."""
    trace, by_name = member.trace, dict[str, Parameter]()
    by_storage: dict[int, dict[tuple[int, int], Parameter]] = defaultdict(dict)
    is_parameter = np.array([one.role == TensorRole.PARAMETER for one in trace.names.symbols], bool)
    for number in range(len(trace.keys) * bool(is_parameter.any())):
        named = trace.names.bindings(number)
        for symbol, storage, start, stop in np.unique(named[is_parameter[named[:, SYMBOL]], SYMBOL:], axis=0).tolist():
            name = trace.names.all[symbol].name
            parameter = by_name.setdefault(name, Parameter(member, name, trace.names.symbols[symbol].path))
            parameter.spans.add((storage, start, stop))
            by_storage[storage][start, stop] = parameter
    if not by_name:
        return []
    after = max(gaps.resumptions(trace), default=0)
    calls = {call.event.index: call for calls in member.calls.values() for call in calls.values()}
    for batch in trace.batches(["index", "role", "outputs", "detail"]):
        is_wanted = pc.and_(is_computing(batch), pc.greater_equal(batch["index"], after))
        batch = batch.filter(is_wanted)
        wanted = np.isin(numbers(batch["outputs"].flatten().field("storage")), list(by_storage))
        writes = Tensors(batch["outputs"], wanted)
        digest = writes.flat.field("digest")
        in_part = numbers(pc.match_substring(batch["detail"], "digested_elements"))[writes.row]
        columns = (
            numbers(batch["index"])[writes.row], writes.storage, writes.start, writes.stop,
            numbers(digest.is_valid()) & ~in_part, numbers(digest.field("hash")),
            numbers(digest.field("min")) == numbers(digest.field("max")),
        )  # fmt: skip
        for index, storage, start, stop, is_digested, bits, is_constant in zip(
            *(one.tolist() for one in columns), strict=True
        ):
            exact, call = by_storage[storage].get((start, stop)), calls.get(index)
            value: object = (bits, stop - start) if is_digested else None
            if call and call.family in ("broadcast", "all_reduce", "all_gather"):  # every rank gets the same
                value = (call.channel, call.sequence)
            near = {(start, stop): exact} if exact else by_storage[storage]
            for (first, last), parameter in near.items():
                is_new = not parameter.versions or parameter.versions[-1].index != index
                if max(first, start) < min(last, stop) and is_new:
                    # Ranks may keep different slices of what one collective delivered.
                    known = (value, first - start) if call and value else value if exact else None
                    parameter.versions.append(Version(index, storage, first, known, is_constant and is_digested))
    return [parameter for parameter in by_name.values() if parameter.versions]


def add_stored_values(member: Member, parameters: list[Parameter]) -> None:
    """Put first the value that a parameter had before the trace, where one was stored."""
    values, after = member.trace.values(), max(gaps.resumptions(member.trace), default=0)
    by_storage: dict[int, list[Parameter]] = defaultdict(list)
    for parameter in parameters:
        by_storage[parameter.versions[0].storage].append(parameter)
    before = max((parameter.versions[0].index for parameter in parameters), default=0)
    if values is None:
        return
    for event in matching(member.trace, kind=Kind.VALUE, after=after - 1, before=before):
        detail = event.details
        if not event.inputs or detail.get("source") != Source.OUTSIDE:
            continue
        span = (event.inputs[0].storage, detail["start"], detail["stop"])
        for parameter in by_storage.get(span[0], ()):
            is_first = span in parameter.spans and event.index < parameter.versions[0].index
            if is_first and (pieces := values.pieces(event.index, span[2] - span[1])):
                data = np.concatenate([np.frombuffer(piece, np.uint8) for piece in pieces])
                value, is_constant = xxhash.xxh3_128_hexdigest(data.data), bool((data[8:] == data[:-8]).all())
                parameter.versions.insert(0, Version(event.index, *span[:2], value, is_constant, is_stored=True))
