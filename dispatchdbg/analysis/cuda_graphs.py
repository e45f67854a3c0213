"""Two faults of a program that uses CUDA graphs: freeing what a graph uses, and keeping what it overwrites."""

import itertools

from dispatchdbg.analysis.selection import matching, with_detail
from dispatchdbg.model.events import FREED, GRAPH_REPLAY, OVERWRITTEN, Access, Event, TensorRef
from dispatchdbg.model.findings import Conclusions, Finding, FindingKind, Related, add_once
from dispatchdbg.store.reader import Trace

_MOST_EXAMINED = 100


def examine(trace: Trace, found: Conclusions) -> None:
    for replay in itertools.islice(with_detail(trace, FREED), _MOST_EXAMINED):
        add_once(found.findings, _uses_freed_memory(trace, replay))
    for reader in itertools.islice(with_detail(trace, OVERWRITTEN), _MOST_EXAMINED):
        if finding := _overwrites_a_result(trace, reader):
            add_once(found.findings, finding)


def _uses_freed_memory(trace: Trace, replay: Event) -> Finding:
    freed = replay.details[FREED]
    verb = "reads" if freed[0]["access"] == Access.READ else "writes"
    finding = Finding.at(replay, FindingKind.BAD_INPUT, f"a CUDA graph {verb} memory that was freed after its capture")
    for one in freed[:3]:
        how = "the tensor was freed here" if one["file"] else "the tensor was resized, or freed where no line is known"
        finding.related.append(Related("freed", how, file=one["file"], line=one["line"]))
        if captured := next(matching(trace, index=one["op"]), None):
            ref = next((ref for ref in captured.inputs if ref.storage == one["storage"]), None)
            finding.details += [f"tensor  {ref} on {ref.device}"] if ref else []
            finding.related.append(Related.at(captured, "captured", f"{captured.name} was captured with its address"))
    finding.evidence = {"freed": len(freed)}
    finding.notes.append(
        "a graph keeps addresses and not tensors, so it uses whatever the allocator has put there since"
    )
    finding.help.append("keep a reference to that tensor and update it with copy_(), or capture the graph again")
    return finding


def _written(replay: Event | None, ref: TensorRef) -> TensorRef | None:
    return next((one for one in replay.outputs if one.storage == ref.storage), None) if replay else None


def _overwrites_a_result(trace: Trace, reader: Event) -> Finding | None:
    """No harm is done if the two replays gave the same."""
    detail = reader.details[OVERWRITTEN]
    ref = next(ref for ref in reader.inputs if ref.name == detail["input"])
    first, latest = (next(matching(trace, index=detail[name]), None) for name in ("replay", "latest"))
    wanted, got = _written(first, ref), _written(latest, ref)
    if not (first and wanted and got and wanted.digest and got.digest) or wanted.digest.hash == got.digest.hash:
        return None
    second = next(one for one in matching(trace, op=GRAPH_REPLAY, after=first.index) if _written(one, ref))
    message = "a CUDA graph overwrites a result of its last replay that the program has kept"
    finding = Finding.at(second, FindingKind.CORRUPTED_TENSOR, message)
    finding.details = [
        f"tensor  {ref} on {ref.device}",
        f"was     {wanted.digest.summary()}",
        f"is      {got.digest.summary()}",
    ]
    finding.related.append(
        Related.at(reader, "symptom", f"{reader.name} reads the kept result here, and gets the latest one")
    )
    finding.evidence = {"kept": first.index, "read": reader.index}
    finding.help.append("clone() a result that must outlive the next replay")
    return finding
