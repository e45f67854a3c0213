"""Following one property of a tensor, such as its dtype, back to the op that gave it that."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from dispatchdbg.analysis.uses import events_on
from dispatchdbg.model.events import Access, Event, Kind, TensorRef
from dispatchdbg.store.reader import Trace

LIFT = "aten.lift_fresh"  # it announces a tensor that was made from a list or an array
RESHAPES = ("aten.view", "aten._unsafe_view")
_MOST_HOPS = 2000
_MOST_LOOKED_AT = 200  # events on one storage, in search of the view that has a layout


class Hop(NamedTuple):
    """An event, the tensor that it gave, and the input from which that has the property."""

    event: Event
    result: TensorRef
    source: TensorRef | None
    is_made: bool = True  # if not, no op made the tensor, and this event is the first that has it


def _layout(ref: TensorRef) -> tuple[object, ...]:
    return ref.storage, ref.dtype, ref.device, ref.shape, *((ref.stride, ref.offset) if ref.storage else ())


def _maker(trace: Trace, ref: TensorRef, before: int) -> tuple[Event, TensorRef, bool] | None:
    """A tensor with no storage, such as one on the meta device, is taken for the latest that looks like it."""
    first = next(events_on(trace, ref.storage, before=before), None) if ref.storage else None
    if first is None or _layout(ref) not in map(_layout, (*first.inputs, *first.outputs)):
        earlier = events_on(trace, ref.storage, before=before, backward=True, outputs=True)
        for _, event in zip(range(_MOST_LOOKED_AT), earlier, strict=False):
            if _layout(ref) in map(_layout, event.outputs) and _layout(ref) not in map(_layout, event.inputs):
                return event, ref, True
    if first is None:
        return None
    made = next((one for one in first.outputs if one.storage == ref.storage), None)
    if made and (first.name == LIFT or all(one.storage != ref.storage for one in first.inputs)):
        return first, made, True
    return first, ref, False


def follow(
    trace: Trace, ref: TensorRef, before: int, inherits: Callable[[TensorRef, TensorRef], bool]
) -> Iterator[Hop]:
    """Latest first. Unless the chain is too long, the last hop has no source: it is where the property began."""
    for _ in range(_MOST_HOPS):
        if (found := _maker(trace, ref, before)) is None:
            return
        event, ref, is_made = found
        has_it = partial(inherits, ref)
        given = event.inputs if is_made and event.kind != Kind.VALUE and event.name != LIFT else []
        # A number that is wrapped as a tensor promotes nothing, and lives on the CPU whatever the others do.
        sources = sorted(
            filter(has_it, given), key=lambda one: (not one.shape, one.shape != ref.shape, not one.is_read)
        )
        source = next((one for one in sources if one.access != Access.WRITE or one.storage == ref.storage), None)
        before = event.index
        if source is None and event.name in RESHAPES and (flattened := _before_flattening(trace, event, has_it)):
            source, before = flattened
        yield Hop(event, ref, source, is_made)
        if source is None:
            return
        ref = source


def _before_flattening(
    trace: Trace, reshape: Event, has_it: Callable[[TensorRef], bool]
) -> tuple[TensorRef, int] | None:
    """`linear` and `matmul` fold leading dimensions into one, multiply, and unfold them: that makes no new size."""
    product = _maker(trace, reshape.inputs[0], reshape.index)
    if not (product and product[0].name.endswith("mm")):
        return None
    makers = filter(None, (_maker(trace, operand, product[0].index) for operand in product[0].inputs))
    folds = (event for event, _, is_made in makers if is_made and event.name in RESHAPES)
    return next(((fold.inputs[0], fold.index) for fold in folds if has_it(fold.inputs[0])), None)
