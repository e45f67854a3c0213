"""A mismatch of dtype, device or shape: which operands disagree, and the line where each got that property."""

import itertools
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from dispatchdbg.analysis.errors.lineage import LIFT, RESHAPES, Hop, follow
from dispatchdbg.analysis.errors.places import actor, point_at
from dispatchdbg.analysis.selection import matching
from dispatchdbg.model.events import Access, Event, Kind, Role, TensorRef, is_floating
from dispatchdbg.model.findings import Finding
from dispatchdbg.model.run import Failure
from dispatchdbg.store.reader import Trace

_ABOUT_DEVICES = re.compile(r"device|\bcuda\b|\bmeta\b", re.IGNORECASE)
_ABOUT_DTYPES = re.compile(r"type|not implemented for '")
_ABOUT_SHAPES = re.compile(r"size|shape|dimension|\bdim\b|channels|elements|broadcast|\b\d-?D\b|length", re.IGNORECASE)
_ABOUT_VALUES = re.compile(r"out of bounds|index out of range|invalid values|\bnan\b|\binf\b", re.IGNORECASE)
_LACKS_KERNEL = re.compile(
    r"(not implemented|unsupported|not supported).*(half|bfloat16|float8)|in half precision", re.IGNORECASE
)
_DTYPE_WORDS = {
    "float32": "float", "float64": "double", "float16": "half", "int64": "long", "int32": "int", "int16": "short",
    "int8": "char", "uint8": "byte", "complex64": "complexfloat", "complex128": "complexdouble",
}  # fmt: skip
_PRODUCT = re.compile(r"\(\d+x(\d+) and (\d+)x\d+\)")
_SHAPE = re.compile(r"\[[-\d, *]*\]|\([-\d, ]+\)")
_NOT_A_SIZE = re.compile(r"(dimension|dim|number|entry|operand|groups|argument) ?[=#]? ?-?\d+|\d+-?(D|dimensional)\b")
_INDICES = ("target", "index", "indices")
_MOST_OPERANDS = 2
_MOST_CHANGES = 2  # of shape, that are shown for each
_MOST_TRAILING = 64  # ops of the failing line


class _Odd(NamedTuple):
    """An operand, and one side of the disagreement."""

    ref: TensorRef
    aspect: str  # dtype, device or shape
    value: str | int | None  # of a shape, the size that the message names, if it names one

    def is_inherited(self, result: TensorRef, other: TensorRef) -> bool:
        """Whether an op's result has the property from this input."""
        if self.aspect == "shape" and self.value is None:
            return other.shape == self.ref.shape
        if self.aspect == "shape":  # a slice may get a size that another dimension happens to have
            is_slice = other.storage == result.storage and other.numel > result.numel
            return other.shape.count(self.value) >= (result.shape.count(self.value) if is_slice else 1)
        return bool(getattr(other, self.aspect) == self.value) and (self.aspect != "device" or bool(other.shape))


def add_to(finding: Finding, trace: Trace, failure: Failure, event: Event | None, error: str) -> bool:
    """False if the error is of another kind, or the operands do not show what it says."""
    refs = event.inputs if event else _operands_of(trace, failure)
    text = error.partition(": ")[2]
    odd = [] if _ABOUT_VALUES.search(text) else _devices(refs, text) or _dtypes(refs, text) or _shapes(refs, text)
    known = len(finding.related)
    for one in odd[:_MOST_OPERANDS]:
        hops = list(follow(trace, one.ref, event.index if event else 2**62, one.is_inherited))
        told = {(finding.file, finding.line, finding.module)}
        story = _story(one, hops)
        for hop, message in (*story[:1], *_before_reshape(trace, one, hops), *story[1:]):
            if (place := (hop.event.file, hop.event.line, hop.event.module)) not in told or hop.source is None:
                told.add(place)
                point_at(finding, hop.event, "origin", message if one.ref.storage else f"probably, {message}")
    if odd:
        finding.evidence["mismatch"] = odd[0].aspect
    if not event:
        width = max((len(one.ref.name) for one in odd), default=0)
        finding.details = [f"{one.ref.name:<{width}}  {one.ref} on {one.ref.device}" for one in odd[:_MOST_OPERANDS]]
    return len(finding.related) > known


def is_in_the_arguments(finding: Finding) -> bool:
    """Whether the call itself is wrong. It is not if torch only lacks a kernel for its low precision."""
    return "mismatch" in finding.evidence and not _LACKS_KERNEL.search(finding.message)


def _operands_of(trace: Trace, failure: Failure) -> list[TensorRef]:
    """The tensors that the failing call names, and then the unnamed results that its own line had just computed."""
    refs = [
        TensorRef(name, Access.READ, dtype, 0, device, tuple(shape), tuple(stride), offset, "", storage, 0, 0)
        for name, dtype, device, shape, stride, offset, storage in failure.operands
    ]
    latest = itertools.islice(matching(trace, kind=Kind.OP, backward=True), _MOST_TRAILING if refs else 0)
    used: set[tuple[object, ...]] = set()
    for event in itertools.takewhile(lambda event: event.stack == failure.stack, latest):
        results = (ref for ref in event.outputs[:1] if event.inputs and (ref.storage, ref.shape) not in used)
        refs += [replace(ref, name=f"{event.name.split('.')[1]}(...)") for ref in results]
        used.update((ref.storage, ref.shape) for ref in event.inputs)
    return refs


def _one_of_each(odd: Iterable[_Odd], first: Callable[[_Odd], bool] = lambda _: True) -> list[_Odd]:
    """The first operand with each value. Those that `first` picks come first."""
    chosen: dict[object, _Odd] = {}
    for one in odd:
        chosen.setdefault(one.ref.shape if one.value is None else one.value, one)
    return sorted(chosen.values(), key=lambda one: not first(one))


def _devices(refs: list[TensorRef], text: str) -> list[_Odd]:
    odd = (_Odd(ref, "device", ref.device) for ref in refs if ref.shape or ref.device != "cpu")
    each = _one_of_each(odd, lambda one: one.value == "cpu")
    return each if len(each) > 1 and _ABOUT_DEVICES.search(text) else []


def _dtypes(refs: list[TensorRef], text: str) -> list[_Odd]:
    if not _ABOUT_DTYPES.search(text):
        return []
    words = set(re.findall(r"\w+", re.sub("tensor|cpu|cuda", " ", text.lower().replace("unsigned char", "byte"))))
    quoted = [ref for ref in refs if not words.isdisjoint((name := ref.name.partition("[")[0], f"{name}s"))]
    named = [ref for ref in (*quoted, *refs) if words & {ref.dtype, _DTYPE_WORDS.get(ref.dtype)}]
    # If it wants indices, other operands may rightly have the dtype that it refuses.
    if words & {"long", "int64"} or "_index" in text:
        named = [ref for ref in refs if ref.name.startswith(_INDICES) and ref.dtype != "int64"] or named
    if any(is_floating(ref.dtype) for ref in named):  # many messages name only one side
        named += [ref for ref in refs if is_floating(ref.dtype) and ref.shape]
    odd = (_Odd(ref, "dtype", ref.dtype) for ref in named or quoted[:1])
    return _one_of_each(odd, lambda one: one.value != "float32")


def _shapes(refs: list[TensorRef], text: str) -> list[_Odd]:
    refs = [ref for ref in refs if ref.shape or "[]" in text]
    if not _ABOUT_SHAPES.search(text):
        return []
    if product := _PRODUCT.search(text):
        pairs = zip(refs[-2:], map(int, product.groups()), strict=False)
        return [_Odd(ref, "shape", size) for ref, size in pairs if size in ref.shape]
    quoted = [[int(size) for size in re.findall(r"-?\d+", shape)] for shape in _SHAPE.findall(text)]
    named = [int(size) for size in re.findall(r"\b\d{1,18}\b", _NOT_A_SIZE.sub("", _SHAPE.sub("", text)))]
    own: dict[tuple[int, ...], list[int]] = {}
    if not named and len(quoted) > 1:  # it quotes two shapes, so take the last dimension in which they differ
        aligned = zip(reversed(quoted[0]), reversed(quoted[-1]), strict=False)
        named = next(([left, right] for left, right in aligned if left != right), [])
        own = {tuple(quoted[0]): named[:1], tuple(quoted[-1]): named[1:]}
    if len(named) == 2 and not any(ref.shape in own for ref in refs):
        own = _where_they_differ(refs, named)
    odd: list[_Odd] = []
    for ref in refs:
        taken = {one.value for one in odd}
        sizes = [size for size in own.get(ref.shape, named) if size in ref.shape]
        size = min(sizes, key=lambda size: (size in taken, sum(size in other.shape for other in refs)), default=None)
        if size is not None or list(ref.shape) in quoted:
            odd.append(_Odd(ref, "shape", size))
    mentioned = (ref for ref in refs if ref is refs[0] or re.search(rf"\b{re.escape(ref.name)}\b", text.lower()))
    return _one_of_each(odd or (_Odd(ref, "shape", None) for ref in mentioned))


def _where_they_differ(refs: list[TensorRef], sizes: list[int]) -> dict[tuple[int, ...], list[int]]:
    """Two shapes that have these sizes in one dimension, counted from the last as in a broadcast, each with its own."""
    for left, right in itertools.combinations(dict.fromkeys(ref.shape for ref in refs), 2):
        for one, other in zip(reversed(left), reversed(right), strict=False):
            if one != other and {one, other} == set(sizes):
                return {left: [one], right: [other]}
    return {}


def _before_reshape(trace: Trace, odd: _Odd, hops: list[Hop]) -> list[tuple[Hop, str]]:
    """A reshape only multiplies or divides sizes, so the one that is wrong may be older."""
    if not (odd.aspect == "shape" and hops and (last := hops[-1]).source is None and last.event.name in RESHAPES):
        return []
    given = _Odd(last.event.inputs[0], "shape", None)
    earlier = list(follow(trace, given.ref, last.event.index, given.is_inherited))[-1:]
    text = f"before that, `{odd.ref.name}` had the shape {list(given.ref.shape)} because of"
    return [
        (hop, f"{text} {_origin(hop, given)}")
        for hop in earlier
        if hop.source is None and hop.event.stack != last.event.stack
    ]


def _story(odd: _Odd, hops: list[Hop]) -> list[tuple[Hop, str]]:
    """The hops that matter, with a sentence for each: where the property began comes first."""
    name, story = f"`{odd.ref.name}`", []
    has = {
        "dtype": f"is {odd.value}",
        "device": f"is on {odd.value}",
        "shape": f"has the shape {list(odd.ref.shape)}" if odd.value is None else f"has the size {odd.value}",
    }[odd.aspect]
    if hops and (last := hops[-1]).source is None:
        story.append((last, f"{name} {has} because of {_origin(last, odd)}"))
    for hop in hops:
        if hop.source and odd.aspect == "shape" and hop.source.shape != hop.result.shape:
            story.append((hop, f"on the way to {name}, {actor(hop.event)} turned {hop.source} into {hop.result}"))
        elif hop.source and odd.aspect == "dtype" and (other := _promoted(hop)):
            story.append((hop, f"on the way to {name}, {actor(hop.event)} promoted {other} to {odd.value}"))
    by_place: dict[object, tuple[Hop, str]] = {}
    for hop, message in story:
        by_place.setdefault((hop.event.file, hop.event.line, hop.event.module), (hop, message))
    return list(by_place.values())[: _MOST_CHANGES + 2]


def _promoted(hop: Hop) -> TensorRef | None:
    others = (ref for ref in hop.event.inputs if ref.is_read and ref.dtype != hop.result.dtype and ref.shape)
    return next((ref for ref in others if is_floating(ref.dtype) == is_floating(hop.result.dtype)), None)


def _origin(hop: Hop, odd: _Odd) -> str:
    def shown(ref: TensorRef) -> str:
        return f"{ref} on {ref.device}" if odd.aspect == "device" else str(ref)

    if not hop.is_made:
        return f"a tensor that no recorded op made, {shown(hop.result)}; it was first used here"
    if hop.event.name == LIFT:
        return f"this line, which made {shown(hop.result)} from an array or a list"
    given = max((ref for ref in hop.event.inputs if ref.shape), key=lambda ref: len(ref.shape) > 1, default=None)
    if hop.event.role == Role.ALLOCATE and not given:
        return f"this line, which allocated {shown(hop.result)}"
    return f"{actor(hop.event)}, which made {shown(hop.result)}" + (f" from {shown(given)}" if given else "")
