"""The rows of the page's table: all ops of a short run, and of a long one those that bear on its findings."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dispatchdbg.analysis.diff.columns import Run
from dispatchdbg.analysis.selection import is_one_of
from dispatchdbg.export.subject import Subject
from dispatchdbg.export.timeline import rounded
from dispatchdbg.model.events import Event, Kind, TensorRef
from dispatchdbg.report import listing

AROUND = 150  # events on each side of a finding
_MOST_ROWS = 5000
_MOST_ANCESTORS = 200  # of one finding
_MOST_TENSORS = 24
_ENDS = 300  # ops at each end of a long run


def _ancestors(subject: Subject, index: int) -> list[int]:
    """The ops that this one's inputs were computed from, nearest first."""
    run, row = subject.run, subject.row_of(index)
    rows = [] if row is None else [row]
    for current in rows:
        for read in run.reads_of(current):
            for write in run.history(read)[:1]:
                if (op := int(run.writes.op[write])) >= 0 and op not in rows and len(rows) < _MOST_ANCESTORS:
                    rows.append(op)
    return [int(run.ops.index[op]) for op in rows]


def _by_importance(subject: Subject, drawn: tuple[list[int], ...]) -> Iterator[list[int]]:
    run = subject.run
    listed = [run.ops.index] if run.ops.size else [np.zeros(0, np.int64)]
    for batch in run.trace.batches(["index", "kind"]):
        listed.append(batch["index"].filter(is_one_of(batch["kind"], Kind.SYNC, Kind.ACCESS)).to_numpy())
    indices = np.sort(np.concatenate(listed))
    places = [subject.indices_in(run, finding) for finding in subject.report.findings]
    yield from places
    for found in places:
        yield _ancestors(subject, found[0]) if found else []
        for index in found:
            yield indices[slice(*np.searchsorted(indices, [index - AROUND, index + AROUND + 1]))].tolist()
    if len(indices) > _MOST_ROWS:
        indices = np.concatenate([indices[:_ENDS], indices[-_ENDS:]])
    yield indices.tolist()
    yield from drawn


def rows(subject: Subject, *drawn: list[int]) -> Iterator[dict[str, Any]]:
    """The most telling first, so that the caller may stop when the page is full. A chart shows the `drawn` ops."""
    seen: set[int] = set()
    for group in _by_importance(subject, drawn):
        for index in sorted(set(group) - seen)[: _MOST_ROWS - len(seen)]:
            seen.add(index)
            yield _row(subject, subject.run.trace.event(index))


def _tensor(ref: TensorRef) -> dict[str, Any]:
    return {"name": ref.name, "type": str(ref), "values": ref.summary()}


def _range(run: Run, write: int, read: int) -> str | None:
    """What an input's latest write left there."""
    writes = run.writes
    if not writes.digested[write]:
        return None
    low, high, count = writes.min[write], writes.max[write], int(writes.nonfinite[write])
    parts = [f"min {low:.4g}, max {high:.4g}"] * bool(low <= high) + [f"{count:,} NaN or Inf"] * bool(count)
    is_whole = (writes.start[write], writes.stop[write]) == (run.reads.start[read], run.reads.stop[read])
    return ", ".join(parts + ["in what that op wrote"] * (not is_whole)) if parts else None


def _row(subject: Subject, event: Event) -> dict[str, Any]:
    run, row = subject.run, subject.row_of(event.index)
    inputs = [_tensor(ref) for ref in event.inputs if row is None or ref.is_read][:_MOST_TENSORS]
    for item, read in zip(inputs, () if row is None else run.reads_of(row), strict=False):
        made = [write for write in run.history(read) if run.writes.op[write] >= 0]
        item["from"] = int(run.writes.index[made[0]]) if made else None
        item["values"] = _range(run, made[0], read) if made else None
    result = {
        "index": event.index,
        "op": event.name,
        "step": event.step,
        "phase": event.phase,
        "device": event.device,
        "module": event.module,
        "place": event.location if event.file else "",
        "source": (run.trace.info.source(event.file, event.line) or "").strip(),
        "arguments": listing.arguments_text(event) if event.kind == Kind.OP else event.detail,
        "forward": event.forward,
        "remarks": listing.remarks_on(event),
        "inputs": inputs,
        "outputs": [_tensor(ref) for ref in event.outputs[:_MOST_TENSORS]],
        "more": max(len(event.inputs), len(event.outputs)) > _MOST_TENSORS,
        "error": None if row is None else rounded(float(subject.errors[row])),
    }
    if subject.other and row is not None:
        partner = subject.partner(row)
        outputs = [_tensor(ref) for ref in partner.outputs[:_MOST_TENSORS]] if partner else []
        result["partner"] = partner and {"index": partner.index, "op": partner.name, "outputs": outputs}
        if not partner:
            result["remarks"] = [*listing.remarks_on(event), f"only in {run.label.upper()}"]
    return result
