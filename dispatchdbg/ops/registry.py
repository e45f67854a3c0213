"""The one place where knowledge about particular ops is looked up. Its entries are in `rules/`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch

from dispatchdbg.model import traits
from dispatchdbg.model.coverage import Reason
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.mismatch import Positions
from dispatchdbg.ops.operator import Operator


class Claim(NamedTuple):
    """Two tensors that are equal, but for rounding, if the op is right."""

    actual: torch.Tensor
    expected: torch.Tensor
    scale: torch.Tensor | float | None = None  # the size that rounding is relative to, beyond the element's own
    slack: torch.Tensor | float | None = None  # a tolerance that is not rounding, such as sampling error


Claims = dict[str, Claim]  # one named as an output is about that very output
Scale = torch.Tensor | float | Outputs  # for all outputs, or for each


class Chunk(NamedTuple):
    """Two small tensors that are exactly equal if a huge call is right."""

    name: str  # of an output, or of a property of the outputs
    actual: torch.Tensor
    expected: torch.Tensor
    positions: Positions | None = None


class NoReference(Exception):
    """This call cannot be checked."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason.summary)
        self.reason = reason


@dataclass(frozen=True)
class Axis:
    """A dimension along which an op's work is independent: slicing its inputs there slices its outputs."""

    size: int
    dims: Mapping[str, int]  # by input or output name. An input that is not named is passed whole
    resize: Callable[[Call, int], Call] | None = None  # where an argument repeats the size
    cost: float = 1  # work per element, where that is far more than reading it
    costly: str | None = None  # the tensor whose elements cost that, if not all do
    # Where a range of the outputs needs more than the same range of the inputs, such as a halo or an offset. It gives
    # the call for that range, and so slices the inputs itself. Such an axis is used only if the others do not suffice.
    cut: Callable[[Call, range], Call] | None = None
    padded: str | None = None  # an output that may be longer than the axis


@dataclass(frozen=True)
class Split:
    """Axes that can be sliced together. An op needs several splits if no axis runs through all of its outputs."""

    axes: list[Axis]
    outputs: frozenset[str] | None = None  # those that it checks; None for all
    arguments: Mapping[str, Any] = field(default_factory=dict)  # changes that spare computing the others
    members: int = 0  # the length of its lists, if each position in them is independent


class Place(NamedTuple):
    """Where a reference is computed, and how many elements of one tensor it holds at a time."""

    device: torch.device
    piece: int


@dataclass(frozen=True)
class Rule:
    # These get the call on the CPU in float64, and `claims` the outputs under test too.
    reference: Callable[[Call], Outputs] | None = None  # where the op's own CPU kernel will not do
    claims: Callable[[Call, Outputs], Claims] | None = None  # where more than one answer is right
    scale: Callable[[Call], Scale] | None = None  # the size of terms that cancel inside it
    wide_scale: Callable[[Call], Scale] | None = None  # the same, where they cancel in float32
    slow_scale: Callable[[Call], Scale] | None = None  # a `wide_scale` that takes long, and so is tried last
    spread: Callable[[Call, torch.Tensor, float], torch.Tensor] | None = None  # see `sensitivity.of_products`
    norms: Callable[[Call], Outputs] | None = None  # see `sensitivity.of_norms`
    origin: Callable[[Call], float] | None = None  # the size of what it adds to its `coordinates`, if not 1
    blocks: Callable[[Call], list[list[int]]] | None = None  # see `sensitivity.by_noise`
    # These get the call as it was made.
    equivalent: Callable[[Call], Call | None] | None = None  # a call with the same outputs that is cheaper to check
    prepare: Callable[[Call], Call] | None = None  # pins the defaults that depend on the dtype
    mixed_dims: Callable[[Call], list[int]] | None = None  # further dimensions along which it is `normwise`
    terms: Callable[[Call], int] | None = None  # the length of its longest sum
    longest: Callable[[Call], int] | None = None  # the most terms in one running total, where `terms` is far from it
    summands: Callable[[Call], torch.Tensor] | None = None  # what it adds up, where its inputs do not show that
    thinned: Callable[[Call], Call] | None = None  # the call on fewer terms, whose norm is a lower bound
    splits: Callable[[Call], list[Split]] | None = None  # how to check it on slices
    condense: Callable[[Call, Place], Call | None] | None = None  # a small call with a huge reduction's result
    chunks: Callable[[Call, Outputs], Iterator[Chunk]] | None = None  # see `ops/chunks.py`
    unwritten: Callable[[Call], tuple[int, ...]] | None = None  # results that are scratch in this call only
    rerun: Callable[[Call], list[str]] | None = None  # the outputs that a second run must repeat; see `ops/rerun.py`
    rounds_once: Callable[[Call, str], bool] | None = None  # whether that device type's kernel rounds only its results
    full_precision: Callable[[Call], bool] | None = None  # whether this call ignores the settings that allow TF32
    caveat: Callable[[Call], str | None] | None = None  # what its check cannot see

    elementwise: bool = False  # as if it had torch's pointwise tag
    exact: bool = False  # it moves values, so not even rounding may differ
    own_dtype: bool = False  # float64 would change what it means
    own_layout: bool = False  # its result depends on strides or offsets
    narrow: tuple[str, ...] = ()  # arguments that must keep their dtype
    compared: tuple[str, ...] = ()  # arguments that it only compares, so that a tie has one right answer
    exact_tensors: bool = False  # only a scalar operand is rounded on its way in, so only that can cross a step
    coordinates: tuple[str, ...] = ()  # arguments that it shifts, so that their rounding is absolute
    normwise: bool = False  # its error follows the largest element of a matrix, not each element
    products: bool = False  # each element is a sum of products of input elements
    needs_no_noise: bool = False  # its `norms` are its whole sensitivity, so noisy runs are skipped
    lean: bool = False  # its reference holds few tensors at once, so that its pieces can be larger
    pairwise: bool = False  # its kernels keep many short totals, which lose no small terms
    centres: bool = False  # it subtracts a mean before it sums, so zeros become terms too
    gathers: tuple[str, ...] = ()  # indices that choose its terms, so that a repeated index repeats a term
    asserts: bool = False  # a GPU's kernel kills its context on a value that a nudge can reach
    unrepeatable: bool = False  # its last bits may differ from call to call


_GENERAL = Rule()
_RULES: dict[str, Rule] = {}
_DEFINED: dict[str, Rule] = {}
_Function = TypeVar("_Function", bound=Callable[..., Any])


def declare(names: str, **fields: Any) -> None:
    """Set traits for ops, named without namespace, and seldom with an overload. An in-place form shares the rule."""
    for name in names.split():
        _RULES[name] = replace(_RULES.get(name, _GENERAL), **fields)


def provides(trait: str, names: str, **fields: Any) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        declare(names, **{trait: function}, **fields)
        return function

    return register


def define(family: str, reference: Callable[[Call], Outputs]) -> None:
    """A user's definition of an op of their own. Nothing else is known of that op, so it stays unclassified."""
    _DEFINED[family] = Rule(reference=reference)


def rule_for(op: Operator) -> Rule:
    return _RULES.get(f"{op.family}.{op.overload}") or _RULES.get(op.family) or _DEFINED.get(op.family, _GENERAL)


def claims_of(call: Call) -> Callable[[Call, Outputs], Claims] | None:
    """What judges its outputs, if equality with a reference does not."""
    return (call.part.claims if call.part else None) or rule_for(call.op).claims


def is_classified(op: Operator) -> bool:
    """Whether its rule, be it the general one, is known to hold for a healthy kernel."""
    return op.family in _RULES


def uses_libraries(op: Operator) -> bool:
    """Whether the settings of oneDNN, cuDNN or a BLAS may change its result."""
    return op.family in traits.USES_LIBRARIES or not is_classified(op)


def is_elementwise(op: Operator) -> bool:
    return op.pointwise or rule_for(op).elementwise
