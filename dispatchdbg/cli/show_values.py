"""One op's tensors, as `show --op N --values` prints them."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

from dispatchdbg.model.errors import TraceError
from dispatchdbg.model.events import TensorRef
from dispatchdbg.replay.values.client import ValueClient, event_of
from dispatchdbg.report import console, listing, text
from dispatchdbg.report.console import Line
from dispatchdbg.report.progress import progress_bar
from dispatchdbg.store.reader import Trace

_MOST_INSIDE = 200  # ops of a region. Beyond those, only the first few with a NaN or an Inf are listed
_MOST_NON_FINITE = 10


def show(trace: Trace, index: int, device: str | None, imports: Sequence[str]) -> None:
    event = event_of(trace, index)
    with contextlib.closing(ValueClient(device, imports)) as client, progress_bar("replaying", None):
        answer = client.describe(trace, event, listing.MOST_TENSORS)
    found = [*answer["inputs"].values(), *answer["outputs"].values()]
    if found and not any(one["lines"] for one in found):
        raise TraceError(f"cannot rebuild the tensors of {event.name} ({event.place}): {found[0]['problem']}")
    lines = listing.heading_lines(event, trace)
    for side in ("inputs", "outputs"):
        for ref in getattr(event, side)[: listing.MOST_TENSORS]:
            lines += _tensor(side.removesuffix("s"), ref, answer[side].get(ref.name))
    if max(len(event.inputs), len(event.outputs)) > listing.MOST_TENSORS:
        lines.append(console.note_line(f"only the first {listing.MOST_TENSORS} inputs and outputs are shown"))
    console.write(lines + _inside(answer["inside"]), sys.stdout)


def _tensor(side: str, ref: TensorRef, found: dict[str, Any] | None) -> list[Line]:
    lines = [listing.field(side, listing.tensor_text(ref))]
    if found and found["problem"]:
        label = "warning" if found["lines"] else "not rebuilt"
        lines.append([*listing.field("", ""), *console.labelled(label, "bold yellow", found["problem"])])
    return lines + [listing.field("", line) for line in (found["lines"] if found else ())]


def _inside(rows: list[list[str]]) -> list[Line]:
    if not rows:
        return []
    later = [row for row in rows[_MOST_INSIDE:] if row[-1].endswith(("NaN", "Inf"))][:_MOST_NON_FINITE]
    listed = rows[:_MOST_INSIDE] + later
    widths = [max(map(len, column)) for column in zip(*listed, strict=True)]
    lines = [listing.field("inside", "its graph, run op by op on those inputs; compiled code may round otherwise")]
    for row in listed:
        lines.append(
            listing.field("", "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width))
        )
    if left := len(rows) - len(listed):
        lines.append(listing.field("", f"and {text.counted(left, 'more op')}"))
    return lines
