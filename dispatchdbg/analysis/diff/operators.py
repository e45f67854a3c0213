"""What a comparison needs to know of an op, told from its name alone."""

import re
from enum import IntEnum
from functools import cache, lru_cache

from dispatchdbg.model import traits

_BLENDS = frozenset({"add", "sub", "mul", "div", "lerp", "copy"})


class Response(IntEnum):
    """How a small change in an op's inputs shows in its outputs."""

    SMOOTH = 0  # in proportion
    ADDING = 1  # terms of the inputs' size may cancel
    SUMMING = 2  # so may many of them
    PRODUCT = 3  # or the products of two inputs
    GRADIENT = 4  # or those of the incoming gradient
    EXPONENTIAL = 5  # in proportion to the inputs' size too
    STEEP = 6  # a few elements, near a step or a pole, may change altogether
    FREE = 7  # the result is not unique, or depends on a condition number


_RESPONSES = {
    Response.FREE: r"_?linalg_(?!vector_norm|cross).*|.*(solve|cholesky|inverse).*|geqrf|ormqr|lu_unpack|_?unique.*",
    Response.STEEP: r"(threshold|hard\w+|leaky_relu|_prelu_kernel|softshrink|\w*max_pool\w*)_backward"
    r"|(\w+_loss|\w+entropy)_backward"
    r"|threshold|hardshrink|sign|sgn|round|floor|ceil|trunc|frac|fmod|remainder|floor_divide|heaviside|histc|angle"
    r"|div|addcdiv|reciprocal|r?sqrt|pow|log(2|10|1p|it)?|tan|atan2|acos|asin|erfinv|_fused_\w+|fake_quantize\w+",
    Response.GRADIENT: r"\w*(norm|convolution|attention|softmax)\w*_backward\w*",
    Response.EXPONENTIAL: r"exp(2|m1)?|sin|cos|sinh|cosh|_(safe_)?softmax|\w*attention\w*|\w*(rnn|lstm|gru)\w*",
    Response.PRODUCT: r"(add|badd)?b?mm|(add)?mv|v?dot",
    Response.SUMMING: r"(nan|cum)?sum|trace|index_add|scatter_add",
    Response.ADDING: r"add|r?sub|lerp|addcmul|mean|var(_mean)?|std(_mean)?|\w*avg_pool\dd|\w+_loss(2d)?(_forward)?"
    r"|\w*(batch|layer|group)_norm\w*|dist|_cdist_forward",
}
# One computation that goes by another name on another device or version.
_FAMILIES = {
    "batch_norm_backward": r"\w*batch_norm_backward",
    "batch_norm": r"(native|cudnn|miopen)_batch_norm|_(native_)?batch_norm_(legit|with_update|no_update)\w*",
    "attention_backward": r"_scaled_dot_product_\w+_backward",
    "attention": r"_scaled_dot_product_\w+",
    "softmax": r"_(safe_)?softmax",
}
_CHOOSES = re.compile(r"sort|topk|mode|kthvalue|(nan)?median|(arg|cum)?(max|min)|\w*max_pool\w*")


_ROUNDS = re.compile(r"round|floor|ceil|trunc|frac|fmod|remainder|floor_divide|histc|fake_quantize\w+")
_STEPS = re.compile(
    r"(threshold|hard\w+|leaky_relu|_prelu_kernel|softshrink|\w*max_pool\w*)_backward|threshold|hardshrink|sign|sgn"
    r"|heaviside|angle"
)
_WHOLE = re.compile(
    r"linear|matmul|einsum|conv\w+|\w+_norm|scaled_dot_product_attention|(log_)?softmax|\w+_pool\dd|\w+_loss|square"
)
_SELECTS = re.compile(
    r"clone|copy|_to_copy|lift_fresh_copy|cat|stack|index|index_select|gather|embedding|where|masked_fill|flip|roll"
    r"|repeat|tri[lu]|constant_pad_nd|clamp(_min|_max)?|relu|abs|neg|a?(max|min)(imum)?|fill|zero|scalar_tensor"
    r"|(new_)?(zeros|ones|full)(_like)?"
)


def _base(op: str) -> str:
    """add for aten.add_.Tensor and for aten._foreach_add.List."""
    return op.partition(".")[2].partition(".")[0].removeprefix("_foreach_").removesuffix("_")


@cache
def response(op: str) -> Response:
    return next((kind for kind, names in _RESPONSES.items() if re.fullmatch(names, _base(op))), Response.SMOOTH)


@cache
def family(op: str) -> str:
    known = (name for name, names in _FAMILIES.items() if re.fullmatch(names, _base(op)))
    return next(known, "foreach " * ("_foreach_" in op) + _base(op))


@cache
def internal_bits(op: str) -> int:
    """The outputs that the program never sees, as a mask of `output_bit`."""
    return sum({output_bit(str(name)) for name in traits.internal_outputs(op)})


@lru_cache(4096)
def output_bit(name: str) -> int:
    """Each result has a bit of its own, and all mutated arguments that can be scratch share one."""
    if digits := re.match(r"[0-9]+", name):
        return 2 << min(int(digits[0][:2]), 16)
    return int(name in traits.SCRATCH_ARGUMENTS)


def is_fused(op: str) -> bool:
    return _base(op).startswith("_fused_ada")


def divides(op: str) -> bool:
    return _base(op) in ("div", "addcdiv") or is_fused(op)


def breaks_ties(op: str) -> bool:
    """Whether equal inputs may rightly give other indices on another device."""
    return bool(_CHOOSES.fullmatch(_base(op)))


def rounds(op: str) -> bool:
    """Whether it has a step at each round number, which is where a program's data often lie."""
    return bool(_ROUNDS.fullmatch(_base(op)))


def has_step(op: str) -> bool:
    return bool(_STEPS.fullmatch(_base(op)))


def selects(op: str) -> bool:
    """Whether it only moves, picks or fills in values, so that any kernel gives the same bits."""
    return bool(_SELECTS.fullmatch(_base(op)))


def computes_whole(op: str) -> bool:
    """Whether it is a composite op, whose result some op of another name writes in eager mode."""
    return bool(_WHOLE.fullmatch(_base(op)))


def adds(op: str) -> bool:
    return _base(op) in ("add", "sub", "rsub")


def scales_by_history(op: str) -> bool:
    """As Adam's update does."""
    return _base(op) == "addcdiv" or is_fused(op)


def heeds_grad_mode(op: str) -> bool:
    """Whether it may pick another kernel when no backward will follow."""
    return bool(re.search(r"rnn|attention|convolution|norm", op))


def makes_tensors(op: str) -> bool:
    return _base(op) not in ("_local_scalar_dense", "equal", "allclose")


def multiplies_matrices(op: str) -> bool:
    return response(op) == Response.PRODUCT or _base(op) == "convolution"


def blends(op: str) -> bool:
    """Whether a moving average may be made of it."""
    return traits.is_copy(op) or _base(op) in _BLENDS


def accumulates(op: str) -> bool:
    """Whether autograd sums the terms of a gradient with it."""
    return _base(op) == "add"
