"""What the trace knows of an op's inputs: their ranges, from the digests of the ops that wrote them."""

from typing import NamedTuple

from dispatchdbg.analysis import flow
from dispatchdbg.analysis.nonfinite.operators import element_of, traits_of
from dispatchdbg.analysis.nonfinite.stored import Contents, StoredValues
from dispatchdbg.analysis.stored_values import Layout
from dispatchdbg.model.events import Event, Source, TensorRef, is_dense
from dispatchdbg.store.reader import Trace

_MOST_OPERANDS = 4


class Operand(NamedTuple):
    ref: TensorRef | None  # None for a Python number
    contents: Contents | None
    exact: bool  # if not, the contents are those of a larger tensor that this is a part of
    writer: Event | None = None

    @property
    def has_zero(self) -> bool:
        return self.exact and self.contents is not None and 0 in (self.contents.low, self.contents.high)

    @property
    def lacks_zero(self) -> bool:
        return self.contents is not None and (self.contents.low > 0 or self.contents.high < 0)

    def __str__(self) -> str:
        if self.contents is None:
            return "values not recorded"
        return summary(self.contents) + ("" if self.exact else ", in the tensor that it is a part of")


def summary(contents: Contents) -> str:
    nan, inf, low, high, *_ = contents
    parts = [f"{count:,} {name}" for count, name in ((nan, "NaN"), (inf, "Inf")) if count]
    if low <= high:
        span = f"{low:.4g}" if low == high else f"{low:.4g} to {high:.4g}"
        parts.append(f"the rest {span}" if parts else span)
    return ", ".join(parts) or "empty"


def operands_of(trace: Trace, stored: StoredValues, event: Event, tensor: str) -> dict[str, Operand]:
    """By argument name. Of an op on lists, only the elements that go with the given tensor."""
    element = element_of(tensor) if traits_of(event.op or "").per_element else None
    refs = [ref for ref in event.inputs if ref.is_read and (element is None or element_of(ref.name) in ("", element))]
    refs.sort(key=lambda ref: ref.name != tensor)
    found = {ref.name.removesuffix(element or ""): operand(trace, stored, event, ref) for ref in refs[:_MOST_OPERANDS]}
    for name, value in event.arguments.items():
        if element and isinstance(value, list) and (position := int(element[1:-1])) < len(value):
            value = value[position]
        if type(value) in (int, float):
            found[name] = Operand(None, Contents(0, 0, value, value), True)
    return found


def operand(trace: Trace, stored: StoredValues, event: Event, ref: TensorRef) -> Operand:
    if not ref.storage or not ref.numel:
        return Operand(ref, Contents(0, 0, 1, -1) if ref.storage else None, True)
    for earlier, made in flow.changes(trace, ref, event.index):
        if made is None:
            if earlier.details["source"] == Source.RESULT:
                continue
            break
        if not earlier.computes:  # an allocation, so what it holds was stored if anything read it
            break
        exact = made.extent == ref.extent and _distinct(made) == _distinct(ref)
        inside = made.extent[0] <= ref.extent[0] and ref.extent[1] <= made.extent[1]
        if made.digest and made.dtype == ref.dtype and (exact or (inside and is_dense(made.shape, made.stride))):
            return Operand(ref, Contents(*made.digest[1:7], made.numel), exact, earlier)
        return Operand(ref, None, False, earlier)
    layout = Layout(ref.dtype, ref.shape, ref.stride)
    value = stored.find(ref.storage, *ref.extent, layout, event.index)
    return Operand(ref, value.contents if value else None, True)


def _distinct(ref: TensorRef) -> int:
    count = 1
    for size, step in zip(ref.shape, ref.stride, strict=True):
        count *= size if step else 1
    return count
