""" "Modified by an inplace operation": the line that saved the tensor, and the line that overwrote it."""

import itertools
import re
from collections.abc import Iterator

from dispatchdbg.analysis.errors.places import actor, point_at
from dispatchdbg.analysis.selection import matching
from dispatchdbg.analysis.uses import events_on
from dispatchdbg.model.events import Access, Event, Kind, Phase, Role, TensorRef
from dispatchdbg.model.findings import Finding, FindingKind, Related
from dispatchdbg.model.run import Failure
from dispatchdbg.store.reader import Trace

_MESSAGE = re.compile(r"\[\S+ (\[[\d, ]*\])\].* is at version (\d{1,18}); expected version (\d{1,18})")
_MOST_WRITES = 1000  # that are looked at
_MOST_OTHER_LINES = 2


def explain(trace: Trace, failure: Failure) -> Finding | None:
    if not (said := _MESSAGE.search(failure.error)):
        return None
    shape, count, saved = said[1], int(said[2]) - int(said[3]), failure.saved
    saver = next(matching(trace, index=saved.event), None) if saved and saved.event is not None else None
    if saved and saved.tensor.storage and saved.event is not None:
        storage, after = saved.tensor.storage, saved.event
    elif guess := _saved_in_a_view(trace, shape):
        saver, storage = guess
        after = saver.index
    elif only := _only_candidate(trace, shape):
        storage, after = only
    else:
        return None
    # Each write raises the version by one. Any earlier ones were inside the custom function that saved the tensor.
    writes = [*itertools.islice(_writes(trace, storage, after), min(max(count, 1), _MOST_WRITES))][::-1]
    if not writes:
        return None
    first, ref = writes[0]
    what = f"{saved.tensor.dtype}{saved.tensor.shape}" if saved else f"{ref.dtype}{shape}"
    what = f"{what} ({ref.label})" if ref.label else what
    by = saved.node if saved else "autograd"
    finding = Finding.at(
        first, FindingKind.OP_ERROR, f"{first.name} overwrote {what}, which {by} had saved for backward"
    )
    finding.evidence = {"error": failure.error, "version": int(said[2]), "saved_version": int(said[3])}
    if saver:
        _add_saver(finding, saver, is_custom=bool(saved and not saved.node[-1:].isdigit()))
    others = {
        (event.file, event.line): event for event, _ in writes if (event.file, event.line) != (first.file, first.line)
    }
    for event in list(others.values())[:_MOST_OTHER_LINES]:
        point_at(finding, event, "overwritten", f"{actor(event)} wrote it too")
    for frame in failure.stack[:1]:
        message = "backward needed it, and raised: modified by an inplace operation"
        finding.related.append(Related("surfaced", message, file=frame.file, line=frame.line))
    finding.help.append(_remedy(first))
    return finding


def _add_saver(finding: Finding, saver: Event, *, is_custom: bool) -> None:
    """A custom function's node is linked to the first op of its `forward`, and the frame beyond that applied it."""
    callers = [outer for inner, outer in itertools.pairwise(saver.stack) if inner.function == "forward"]
    if is_custom and saver.kind == Kind.OP and callers:
        message = "it was saved by the custom function that is applied here"
        finding.related.append(Related("saved", message, saver.index, saver.op, *callers[0][:2]))
        point_at(finding, saver, "function", "its forward begins here")
    else:
        point_at(finding, saver, "saved", f"it was saved here, by {actor(saver)} (step {saver.step}, op {saver.index})")


def _written(event: Event, storage: int | None = None) -> TensorRef | None:
    """An in-place view op, such as `unsqueeze_`, raises the version too."""
    if event.kind not in (Kind.OP, Kind.LAUNCH):
        return None
    is_in_place_view = event.role == Role.VIEW and (event.op or "").rpartition(".")[0].endswith("_")
    changed = (ref for ref in event.inputs if is_in_place_view or ref.access in (Access.WRITE, Access.UPDATE))
    return next((ref for ref in changed if storage in (None, ref.storage)), None)


def _writes(trace: Trace, storage: int, after: int) -> Iterator[tuple[Event, TensorRef]]:
    """Latest first."""
    for event in events_on(trace, storage, after=after, backward=True, outputs=True):
        if ref := _written(event, storage):
            yield event, ref


def _saved_in_a_view(trace: Trace, shape: str) -> tuple[Event, int] | None:
    """The node of an in-place op on a view hides what it saved. But it had just cloned its gradient when it raised."""
    last = next(matching(trace, kind=Kind.OP, backward=True), None)
    if not (last and last.name == "aten.clone" and last.forward is not None):
        return None
    if not ((saver := next(matching(trace, index=last.forward), None)) and _written(saver)):
        return None
    storages = (ref.storage for ref in saver.inputs if str(list(ref.shape)) == shape)
    return next(((saver, storage) for storage in storages if any(_writes(trace, storage, saver.index))), None)


def _only_candidate(trace: Trace, shape: str) -> tuple[int, int] | None:
    """For a trace that does not say which node raised: a storage, and an index before the write to it.

    It takes the latest ops, back to an earlier backward pass, and needs all that write such a shape to be on one line.
    """
    latest = matching(trace, kind=Kind.OP, backward=True)
    events = itertools.dropwhile(lambda event: event.phase == Phase.BACKWARD, latest)
    forward = list(itertools.islice(itertools.takewhile(lambda one: one.phase != Phase.BACKWARD, events), _MOST_WRITES))
    used, lines, found = set[int](), set[object](), None
    for event in reversed(forward):
        ref = _written(event)
        if ref and ref.storage in used and str(list(ref.shape)) == shape:
            lines.add((event.file, event.line))
            found = ref.storage, event.index - 1
        if event.computes and event.inputs and any(one.is_read for one in event.inputs):
            used.update(one.storage for one in (*event.inputs, *event.outputs))
    return found if len(lines) == 1 and len(forward) < _MOST_WRITES else None


def _remedy(writer: Event) -> str:
    if writer.phase != Phase.OPTIMIZER:
        return "compute a new tensor there (x = x + y for x += y, inplace=False), or write to a clone"
    return "detach what is computed before this step and used after it, or call every backward before the step"
