"""Why an op made a NaN or an Inf, as far as its name and the ranges of its inputs settle it."""

import math
import re
from collections.abc import Callable
from enum import StrEnum
from typing import NamedTuple

from dispatchdbg.analysis.nonfinite.operands import Operand
from dispatchdbg.analysis.nonfinite.operators import FUSED_OPTIMIZERS, traits_of
from dispatchdbg.model.events import Event, Phase, TensorRef


class Why(StrEnum):
    OVERFLOW = "overflow"
    ZERO = "division by zero"
    DOMAIN = "outside the domain"
    MASK = "infinite mask"
    EMPTY = "too few elements"
    OPEN = "not established"


class Reason(NamedTuple):
    why: Why
    text: str  # follows "OP made NaN: "
    help: str | None = None


class Case(NamedTuple):
    event: Event
    output: TensorRef
    operands: dict[str, Operand]
    is_nan: bool

    def get(self, *names: str) -> Operand:
        return next((self.operands[name] for name in names if name in self.operands), Operand(None, None, False))


_LARGEST = {"float16": "65504", "bfloat16": "3.39e+38", "float32": "3.4e+38", "float64": "1.8e+308"}
LEAST_MASK = 1e4  # the smallest finite value that programs mask with
_DOMAINS = {
    "sqrt": "x >= 0",
    "acos": "-1 <= x <= 1",
    "asin": "-1 <= x <= 1",
    "acosh": "x >= 1",
    "atanh": "-1 < x < 1",
    "erfinv": "-1 < x < 1",
    "logit": "0 < x < 1",
}
_CAN_ONLY_OVERFLOW = re.compile(
    r"add|r?sub|mul|addcmul|lerp|exp2?|expm1|sinh|cosh|(add|b|badd|addb)?mm|(add)?mv|v?dot|convolution(_backward)?"
    r"|(nan|cum)?sum|mean|(cum)?prod|_to_copy|copy|mse_loss(_backward)?|(linalg_vector_)?norm|var|std|index_add"
    r"|scatter_add|embedding_dense_backward|_log_softmax(_backward_data)?|nll_loss(2d)?_(for|back)ward"
)
_SUMS_OF_PRODUCTS = re.compile(
    r"add|r?sub|mul|addcmul|(add|b|badd|addb)?mm|(add)?mv|v?dot|convolution(_backward)?|(cum)?sum|mean|_to_copy|copy"
)
DIVERGED = "if the values grew from step to step, training diverged: lower the learning rate or clip the gradients"
_AT_ZERO = "add a small epsilon, or clamp the input, before this op"
_SINGULAR_GRADIENTS = {
    r"sqrt|rsqrt|pow|log\w*|reciprocal": f"its derivative is infinite at 0: {_AT_ZERO}",
    r"acos|asin|atanh|acosh": "its derivative is infinite at 1 and -1: clamp the input to just inside that",
    r"\w*norm|std\w*|hypot|atan2|angle|\w*dist\w*": "it has no derivative where its input is all zero or constant: "
    "keep the input away from there, as in (x.square().sum() + eps).sqrt()",
    r"_?linalg_(svd|eigh?)": "its gradient divides by the gaps between the values of the spectrum, so they must differ",
}
_Rule = Callable[[Case], Reason | None]
_RULES: list[tuple[re.Pattern[str], _Rule]] = []


def _rule(pattern: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.append((re.compile(pattern), rule))
        return rule

    return register


def has_singularities(op: str) -> bool:
    """Whether it can fail on inputs of any scale."""
    return any(pattern.fullmatch(traits_of(op).base) for pattern, _ in _RULES)


def explain(case: Case) -> Reason:
    base = traits_of(case.event.op or "").base
    for pattern, rule in _RULES:
        if pattern.fullmatch(base) and (reason := rule(case)):
            return reason
    if _SUMS_OF_PRODUCTS.fullmatch(base) and _is_too_small_to_overflow(case):
        return Reason(Why.OPEN, "its inputs were finite, and too small to overflow", "suspect the kernel")
    accumulates = base in FUSED_OPTIMIZERS and (
        _has_huge_gradient(case) if case.is_nan else not case.output.name.startswith("self")
    )
    if accumulates or _CAN_ONLY_OVERFLOW.fullmatch(base):
        return _overflow(case)
    narrow = case.output.dtype == "float16"
    return Reason(Why.OPEN, "its inputs were finite", "float16 may overflow inside it: try float32" if narrow else None)


def explain_mask(case: Case) -> Reason:
    """The op was given a deliberate Inf."""
    traits = traits_of(case.event.op or "")
    finite = "mask with a finite value, such as torch.finfo(dtype).min"
    if not case.is_nan:
        advice = "check that no label is a masked class, and that no sum or label smoothing runs over masked positions"
        return Reason(Why.MASK, "it took in masked positions, which are infinite", advice)
    if traits.softmax:
        advice = f"leave one position of each row unmasked, or {finite}"
        return Reason(Why.MASK, "a row is fully masked with -inf, or holds +inf", advice)
    if traits.base == "mul":
        return Reason(Why.MASK, "it multiplied 0 by Inf", f"select with masked_fill or torch.where, or {finite}")
    if traits.base in ("add", "sub", "rsub"):
        return Reason(Why.MASK, "it subtracted Inf from Inf", finite)
    if has_singularities(case.event.op or "") and (reason := explain(case)).why in (Why.ZERO, Why.EMPTY):
        return reason
    if "attention" in traits.base or "transformer" in traits.base:
        return Reason(Why.OPEN, "it was given a mask of -inf", f"if a row can be fully masked, {finite}")
    return Reason(Why.OPEN, "an input holds Inf", f"keep the infinite elements out of this op, or {finite}")


def is_plain_overflow(case: Case) -> bool:
    """Whether real values overflowed. A finite mask such as finfo.min or -1e9 does so harmlessly, when it is scaled."""
    if explain(case).why is not Why.OVERFLOW:
        return False
    limits = {dtype: float(text) for dtype, text in _LARGEST.items()}
    for operand in case.operands.values():
        if not operand.contents or operand.contents.low > operand.contents.high:
            continue
        size = max(-operand.contents.low, operand.contents.high)
        is_limit = any(math.isclose(size, limit, rel_tol=0.005) for limit in limits.values())
        is_round = math.isclose(size, float(f"{size:.0e}"), rel_tol=1e-6)
        if is_limit or (is_round and size >= (LEAST_MASK if operand.ref else limits.get(case.output.dtype, 0))):
            return False
    return True


def gradient_help(forward: Event) -> str | None:
    base = traits_of(forward.op or "").base
    advice = next((text for pattern, text in _SINGULAR_GRADIENTS.items() if re.fullmatch(pattern, base)), None)
    return advice and f"{forward.name}: {advice}"


def _is_too_small_to_overflow(case: Case) -> bool:
    """No term is larger than the product of all the operands, and no sum is longer than the largest of them."""
    ranges = [operand.contents for operand in case.operands.values()]
    if case.output.dtype not in _LARGEST or not ranges or any(not one or one.nan or one.inf for one in ranges):
        return False
    term = math.prod(max(1.0, abs(one.low), abs(one.high)) for one in ranges if one)
    terms = 1 + max((operand.ref.numel for operand in case.operands.values() if operand.ref), default=1)
    return 2 * terms * term < float(_LARGEST[case.output.dtype])


def _has_huge_gradient(case: Case) -> bool:
    """Its square overflows, and CUDA's fused optimizers turn that Inf into NaN before they return."""
    gradient = case.operands.get("grads")
    contents = gradient.contents if gradient and gradient.exact else None
    return contents is not None and max(-contents.low, contents.high) > math.sqrt(float(_LARGEST["float32"]))


def _overflow(case: Case) -> Reason:
    dtype = case.output.dtype
    text = f"it overflowed {dtype}" + (f", whose largest value is {_LARGEST[dtype]}" if dtype in _LARGEST else "")
    if traits_of(case.event.op or "").base in ("exp", "exp2", "expm1"):
        advice = "clamp the input or subtract its maximum first; softmax, logsumexp and softplus do that for you"
    elif dtype == "float16":
        advice = "compute this in float32 or bfloat16, or scale its inputs down"
    elif case.event.step or case.event.phase == Phase.OPTIMIZER:
        advice = DIVERGED
    else:
        advice = "scale its inputs down, or work with logarithms"
    return Reason(Why.OVERFLOW, text, advice)


@_rule("div|reciprocal|addcdiv|remainder|fmod|floor_divide")
def _division(case: Case) -> Reason:
    divisor = case.get("tensor2", "other", "scalar", "scalars", "self")
    advice = "add a small epsilon to the divisor, or clamp it"
    if case.event.phase == Phase.OPTIMIZER and case.output.dtype == "float16":
        advice = "an eps below 6e-8 is 0 in float16: raise it to 1e-4, or keep the parameters in float32"
    if divisor.lacks_zero:
        return _overflow(case)
    if case.is_nan:
        return Reason(Why.ZERO, "it divided 0 by 0" if "div" in case.event.name else "it divided by zero", advice)
    if divisor.has_zero:
        return Reason(Why.ZERO, "it divided by zero", advice)
    return Reason(Why.OPEN, f"it divided by zero, or by so little that {case.output.dtype} overflowed", advice)


@_rule("log|log2|log10|log1p|xlogy|rsqrt")
def _logarithm(case: Case) -> Reason:
    root = "rsqrt" in case.event.name
    if case.is_nan:
        text = f"it took the {'square root' if root else 'logarithm'} of a negative number"
        return Reason(Why.DOMAIN, text, "clamp the input to a small positive value")
    if root:
        return Reason(Why.ZERO, "it divided by the square root of 0", _AT_ZERO)
    return Reason(
        Why.DOMAIN, "it took the logarithm of 0", f"{_AT_ZERO}; for probabilities, use log_softmax or logsigmoid"
    )


@_rule("|".join(_DOMAINS))
def _domain(case: Case) -> Reason:
    base = traits_of(case.event.op or "").base
    text = "it took the square root of a negative number" if base == "sqrt" else f"it needs {_DOMAINS[base]}"
    return Reason(Why.DOMAIN, text, f"clamp the input so that {_DOMAINS[base]}; rounding alone can take it outside")


@_rule("pow")
def _power(case: Case) -> Reason:
    base, exponent = case.get("self"), case.get("exponent").contents
    if case.is_nan:
        return Reason(
            Why.DOMAIN, "it raised a negative number to a fractional power", "clamp the base, or take its abs"
        )
    if base.lacks_zero or (exponent and exponent.low >= 0):
        return _overflow(case)
    if base.has_zero and exponent and exponent.high < 0:
        return Reason(Why.ZERO, "it raised 0 to a negative power", _AT_ZERO)
    return Reason(Why.OPEN, f"it raised 0 to a negative power, or overflowed {case.output.dtype}", _AT_ZERO)


@_rule("nll_loss(2d)?_forward")
def _no_labels(case: Case) -> Reason | None:
    weight = case.event.outputs[-1].digest
    if not (case.is_nan and weight and weight.finite and weight.max == 0):
        return None
    advice = 'skip such a batch, or use reduction="sum" and divide by the number of labels, at least 1'
    return Reason(Why.EMPTY, "no label counts (each is ignore_index or has weight 0), so the mean is 0 / 0", advice)


@_rule(r"(var|std)(_mean)?|mean|(nan)?median|\w+_loss|binary_cross_entropy\w*")
def _too_few(case: Case) -> Reason | None:
    ref = case.get("self").ref
    if case.is_nan and ref and not ref.numel:
        return Reason(Why.EMPTY, "its input is empty", "handle the case in which nothing is selected before this op")
    correction = case.event.arguments.get("correction")
    if case.is_nan and ref and re.match(r"aten\.(var|std)", case.event.name):
        count = ref.numel // case.output.numel
        if count <= (1 if correction is None else correction):
            text = f"it has {count} element{'s' * (count != 1)} to work on, which leaves no degree of freedom"
            return Reason(Why.EMPTY, text, "pass correction=0, or handle a batch of one apart")
    if not case.is_nan and "ctc" in case.event.name:
        advice = "make the inputs longer than the targets, or pass zero_infinity=True"
        return Reason(Why.DOMAIN, "no alignment of a target to its input is possible", advice)
    return None
