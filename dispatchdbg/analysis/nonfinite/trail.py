"""Where a non-finite value came from, where it lies, and where it arrived."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from dispatchdbg.analysis.nonfinite.rows import Place, Ref
from dispatchdbg.model.events import Phase
from dispatchdbg.model.overlap import share_bytes

_MOST_REGIONS = 64  # of one storage


class Cause(Enum):
    COMPUTED = auto()  # by this op's arithmetic
    WRITTEN = auto()  # the program passed it as a scalar
    OUTSIDE = auto()  # it was in an input that no op of the trace wrote
    OPAQUE = auto()  # it was in an input that work outside the dispatcher wrote
    UNWRITTEN = auto()  # it is what uninitialized memory happened to hold
    UNKNOWN = auto()  # this op returned it, and an input's contents are not in the trace


class Sink(Enum):
    """Where it matters."""

    LOSS = auto()
    GRADIENT = auto()
    PARAMETER = auto()
    STATE = auto()  # what an optimizer keeps from step to step
    HOST = auto()
    CHOICE = auto()  # argmax or the like returned indices that depend on it
    THRESHOLD = auto()  # a comparison such as `logits > 0` turned it into False
    CAST = auto()  # it became an integer
    USE = auto()  # the program used such indices or integers
    FAILURE = auto()  # an op that raised or asserted
    EXCEPTION = auto()  # a check by the program, which then raised


class Arrival(NamedTuple):
    place: Place
    turned: Place | None
    is_nan: bool


@dataclass(slots=True, eq=False)
class Origin:
    place: Place
    tensor: str  # the output that holds it; for a value from elsewhere, the input
    cause: Cause
    is_nan: bool
    mask: "Origin | None" = None  # the deliberate Inf that it was made from
    arrivals: dict[Sink, Arrival] = field(default_factory=dict)
    unscaled: bool = False  # a GradScaler found it
    tested: bool = False  # the program itself looked for it

    @property
    def is_mask(self) -> bool:
        return not self.is_nan and self.cause in (Cause.WRITTEN, Cause.OUTSIDE)


class Trail(NamedTuple):
    origin: Origin
    turned: Place | None = None  # where an Inf became NaN, or a deliberate value first went into a total
    may_be_mask: bool = False  # such as log(0)
    negated: bool = False  # as a log-probability is on its way into a loss
    totalled: bool = False  # it went into a sum, a mean or a loss that has one element
    in_loss: bool = False  # a loss op returned it

    @property
    def is_fault(self) -> bool:
        return self.origin.cause is not Cause.UNWRITTEN and not self.origin.is_mask

    @property
    def is_sentinel(self) -> bool:
        """Whether it was put there to mark missing elements, and still marks only those."""
        return self.origin.cause in (Cause.WRITTEN, Cause.OUTSIDE) and not self.turned

    @property
    def is_loss(self) -> bool:
        """A total of log-probabilities is a score, and -inf is a valid one. Its negative is a loss."""
        return self.origin.cause is not Cause.UNWRITTEN and (self.in_loss or (self.negated and self.totalled))

    @property
    def is_unintended(self) -> bool:
        return self.is_loss or (self.is_fault and not (self.may_be_mask or self.is_sentinel))

    def rank(self) -> tuple[int, ...]:
        """Of several trails that meet, the least goes on: a known fault, the gradient's, then the oldest."""
        origin = self.origin
        deliberate, in_backward = origin.cause is Cause.WRITTEN, origin.place.phase == Phase.BACKWARD
        harmless = not self.is_fault, not origin.arrivals, not self.is_loss, deliberate, self.may_be_mask
        return *harmless, not in_backward, origin.place.at


@dataclass(slots=True)
class Region:
    """Bytes of a storage among which an op left non-finite elements."""

    writer: Place
    ref: Ref
    nan: Trail | None
    inf: Trail | None
    start: int
    stop: int
    overwritten: int = 0  # bytes, at most
    merged: bool = False  # it stands for several writes, and `ref` is only one of them
    used: bool = False
    indexed: int = 0  # elements, at most, that later writes reached at places that the trace does not show
    indexed_at: int = -1  # the last such write

    @property
    def trail(self) -> Trail:
        trail = self.nan or self.inf
        assert trail is not None
        return trail

    @property
    def intact(self) -> bool:
        return not (self.overwritten or self.merged or self.may_be_gone)

    @property
    def may_be_gone(self) -> bool:
        return not self.outlasts(0)

    def outlasts(self, more: int) -> bool:
        """Whether a non-finite element is sure to be left, once this many more elements are indexed."""
        return self.indexed + more < max(self._distinct(self.ref.nan + self.ref.inf), 1)

    def _distinct(self, count: int) -> int:
        """At least. A digest counts an element as often as it was indexed."""
        return count if self.ref.indexed is None else min(count, 1)

    @property
    def is_full(self) -> bool:
        return self.ref.nan + self.ref.inf - self.indexed >= self.ref.numel

    def meets(self, ref: Ref) -> bool:
        """Two columns of a matrix span the same bytes, and share none."""
        if not (self.start < ref.stop and ref.start < self.stop):
            return False
        own = self.ref
        if not (own.has_gaps or ref.has_gaps) or self.merged or _includes(own, ref) or _includes(ref, own):
            return True
        return share_bytes(own.view(), ref.view())

    def is_within(self, ref: Ref) -> bool:
        """Whether a tensor is sure to include the non-finite elements, or some of them."""
        return self.intact and ((self.is_full and _includes(self.ref, ref)) or _includes(ref, self.ref))

    def is_spanned_by(self, ref: Ref) -> bool:
        return _includes(ref, self.ref)

    def least_share(self, ref: Ref, count: int) -> float:
        """Given `count` marked elements at unknown positions here, the share of a tensor that is sure to be marked."""
        own = self.ref
        if self.merged or not ref.size:
            return 0
        marked = (self._distinct(count) - self.indexed) * own.size / own.numel - self.overwritten
        return max(marked - (own.size - common_bytes(own, ref)), 0) / ref.size


def _includes(outer: Ref, inner: Ref) -> bool:
    if not outer.has_gaps:
        return outer.start <= inner.start and inner.stop <= outer.stop
    return (outer.start, outer.stop, outer.size) == (inner.start, inner.stop, inner.size)


def common_bytes(left: Ref, right: Ref) -> int:
    """Of two slices of one array, such as a column and a block. It is 0 if their strides fit no one array."""
    if _includes(left, right) or _includes(right, left):
        return min(left.size, right.size)
    views = left.view(), right.view()
    itemsize = views[0].itemsize
    sizes = [
        {step: size for size, step in zip(one.shape, one.stride, strict=True) if size > 1 and step} for one in views
    ]
    offsets, common, outer = [left.start // itemsize, right.start // itemsize], itemsize, math.inf
    for step in sorted({1, *sizes[0], *sizes[1]}, reverse=True):
        firsts, offsets = [offset // step for offset in offsets], [offset % step for offset in offsets]
        ends = [first + size.get(step, 1) for first, size in zip(firsts, sizes, strict=True)]
        if (max(ends) - 1) * step >= outer or views[1].itemsize != itemsize:
            return 0
        common, outer = common * max(min(ends) - max(firsts), 0), step
    return common


class Memory:
    def __init__(self) -> None:
        self.regions: dict[int, list[Region]] = {}

    def under(self, ref: Ref) -> list[Region]:
        regions = self.regions.get(ref.storage)
        return [one for one in regions if one.meets(ref)] if regions else []

    def write(self, ref: Ref, region: Region | None) -> None:
        """Without a digest, what the bytes hold now is open, so they keep their trails."""
        kept = []
        for old in self.regions.pop(ref.storage, ()):
            if ref.indexed is not None:
                old.indexed += ref.indexed if old.meets(ref) else 0
            elif old.meets(ref):
                if ref.nan >= 0 and not old.merged and _includes(ref, old.ref):
                    continue
                old.overwritten += ref.size
                if ref.nan >= 0 and not ref.has_gaps:
                    if ref.start <= old.start:
                        old.start = ref.stop
                    elif old.stop <= ref.stop:
                        old.stop = ref.start
            if old.start < old.stop:
                kept.append(old)
        if region:
            kept.append(region)
        if len(kept) > _MOST_REGIONS:  # a buffer filled row by row must not make each write cost more
            oldest, merged = sorted(kept[:2], key=lambda one: one.trail.rank())
            oldest.start, oldest.stop = min(oldest.start, merged.start), max(oldest.stop, merged.stop)
            oldest.nan, oldest.inf = oldest.nan or merged.nan, oldest.inf or merged.inf
            oldest.merged = True
            kept[:2] = [oldest]
        if kept:
            self.regions[ref.storage] = kept
