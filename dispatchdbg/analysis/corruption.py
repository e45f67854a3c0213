"""A tensor that changed though no op wrote it, from the digests that check_inputs takes between ops."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from dispatchdbg.analysis import concurrency, gaps
from dispatchdbg.model.digest import Digest
from dispatchdbg.model.events import START, TRIAL, Access, Event, Kind, Role, Source, TensorRef
from dispatchdbg.model.findings import Conclusions, Finding, FindingKind, Related, add_once
from dispatchdbg.store.reader import Trace

_MOST_EXAMINED = 20
_MOST_CANDIDATES = 5
_Key = tuple[str, int, tuple[int, ...], tuple[int, ...]]


class _Change(NamedTuple):
    good: int  # the index of its last good digest
    before: Digest
    probe: Event
    ref: TensorRef


def _key(ref: TensorRef) -> _Key:
    """A digest follows row-major order, so all contiguous shapes of the same bytes have the same one."""
    expected = 1
    for size, step in zip(reversed(ref.shape), reversed(ref.stride), strict=True):
        if size != 1 and step != expected:
            return ref.dtype, ref.offset, ref.shape, ref.stride
        expected *= size
    return ref.dtype, ref.offset, (ref.numel,), (1,)


def _changes(trace: Trace) -> list[_Change]:
    known: dict[int, dict[_Key, tuple[int, Digest]]] = {}
    exempt: set[int] = set()
    changes: list[_Change] = []
    resumptions, step = gaps.resumptions(trace)[::-1], None
    skips_steps = bool(trace.info.options.get("steps"))
    for event in trace.events():
        # Whatever was dropped, or not recorded, may have written any tensor.
        while resumptions and resumptions[-1] <= event.index:
            resumptions.pop()
            known.clear()
        if skips_steps and step is not None and event.step > step + 1:
            known.clear()
        step = event.step
        if event.kind == Kind.PROBE:
            for ref in event.outputs:
                if ref.digest is None:
                    continue
                good, before = known.setdefault(ref.storage, {}).get(_key(ref), (0, ref.digest))
                if before.hash != ref.digest.hash:
                    changes.append(_Change(good, before, event, ref))
                    known[ref.storage] = {}
                known[ref.storage][_key(ref)] = (event.index, ref.digest)
        elif _may_write_anything(event):
            known.clear()
        elif event.kind == Kind.VALUE:
            if event.inputs and event.details.get("source") not in (Source.OUTSIDE, Source.RESULT):
                known.pop(event.inputs[0].storage, None)
        elif event.computes:
            # Opaque work cannot be held to its schema, and a collective writes after it has returned.
            opaque = event.role == Role.OPAQUE
            for ref in (*event.inputs, *event.outputs):
                if opaque or ref.access in (Access.WRITE, Access.UPDATE):
                    known.pop(ref.storage, None)
                if "c10d" in (event.op or ""):
                    exempt.add(ref.storage)
            for ref in event.outputs:
                if ref.digest and ref.device == event.device and not ref.traits:
                    known.setdefault(ref.storage, {})[_key(ref)] = (event.index, ref.digest)
    return [change for change in changes if change.ref.storage not in exempt]


def _may_write_anything(event: Event) -> bool:
    if event.kind == Kind.LAUNCH:
        return (event.op or "").startswith(("cuda.graph", "higher_order.")) or TRIAL in event.details
    return event.kind == Kind.WAIT and event.details.get("reason") == START


def examine(trace: Trace, found: Conclusions) -> int | None:
    """Gives the index from which on recorded values cannot be trusted, if a tensor changed."""
    changes = _changes(trace) if trace.info.options.get("check_inputs") else []
    if not changes:
        return None
    # A whole storage is digested, and another stream may rightly be writing another part of it.
    contended = concurrency.contended_storages(trace, written=True)
    changes = [change for change in changes if change.ref.storage not in contended]
    for change in changes[:_MOST_EXAMINED]:
        reader = next(_between(trace, change.probe.index, 2**62), change.probe)
        if writer := trace.info.unseen_writer:
            found.inconclusive_reasons.append(
                f"`{change.ref.name}` of {reader.name} ({reader.place}) changed though no op wrote it, "
                f"but {writer} may have been given it to write"
            )
            break
        add_once(found.findings, _finding(trace, change, reader))
    return min((change.good for change in changes), default=None)


def _between(trace: Trace, after: int, before: int) -> Iterator[Event]:
    """Work, and places where an address was taken, which is the only sign of a raw launch."""
    events = itertools.takewhile(lambda event: event.index < before, trace.events(after + 1))
    return (event for event in events if event.computes or event.op == "data_ptr")


def _distance(event: Event, victim: TensorRef) -> tuple[int, bool, str]:
    """How far the nearest tensor that it may write lies from the victim, and on which side."""
    unseen = event.role != Role.COMPUTE
    start, stop = victim.address, victim.address + victim.nbytes
    options = []
    for ref in (*event.inputs, *event.outputs):
        if ref.storage and ref.device == victim.device and ref.storage != victim.storage:
            low, high = ref.address, ref.address + ref.nbytes
            gap, name = max(start - high, low - stop, 0), "its result" if ref.name[0].isdigit() else f"`{ref.name}`"
            side = f"ends {gap:,} bytes before it" if low < start else f"begins {gap:,} bytes after it"
            if unseen or ref.access != Access.READ:
                options.append((gap, not unseen, f"{'the tensor' if event.op == 'data_ptr' else name} {side}"))
        elif ref.storage == victim.storage:
            options.append((0, True, "it takes the tensor, but only to read"))
    return min(options, default=(2**63, not unseen, "its tensors are not known"))


def _finding(trace: Trace, change: _Change, reader: Event) -> Finding:
    good, before, probe, ref = change
    assert ref.digest
    candidates = [event for event in _between(trace, good, probe.index) if event.device == ref.device]
    ranked = sorted(((_distance(event, ref), event) for event in candidates), key=lambda pair: pair[0][:2])
    message = "a tensor changed though no op wrote it"
    if not ranked:
        message += ", and no launch was seen in between"
        finding = Finding(FindingKind.CORRUPTED_TENSOR.value, message, step=reader.step)
        finding.help.append("look for a kernel launched directly (CuPy, a C++ extension), or by another thread")
    else:
        (*_, where), nearest = ranked[0]
        name = "a launch that was given this address" if nearest.op == "data_ptr" else nearest.name
        which = (
            "is the only launch seen" if len(ranked) == 1 else f"is the nearest in memory of {len(ranked):,} launches"
        )
        finding = Finding.at(nearest, FindingKind.CORRUPTED_TENSOR, f"{message}; {name} {which} in between")
        finding.details.append(f"nearest {where}")
        finding.help.append("check that kernel's grid and masks against the size of its buffers")
    shown = next((item for item in reader.inputs if item.storage == ref.storage), ref)
    finding.details[:0] = [
        f"tensor  {shown} on {ref.device}",
        f"was     {before.summary()}",
        f"is      {ref.digest.summary()}",
    ]
    finding.evidence = {"last_good": good, "first_bad": reader.index, "candidates": len(ranked)}
    finding.related.append(Related.at(trace.event(good), "after", "the tensor was last seen intact here"))
    finding.related.append(Related.at(reader, "before", f"it had changed when {reader.name} read it as `{ref.name}`"))
    finding.related += [
        Related.at(event, "candidate", f"{event.name} ran in between too: {where}")
        for (*_, where), event in ranked[1:_MOST_CANDIDATES]
    ]
    return finding
