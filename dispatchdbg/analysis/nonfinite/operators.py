"""What following a NaN needs to know of operators, by name."""

import re
from functools import lru_cache
from typing import NamedTuple

from dispatchdbg.model.traits import internal_outputs, is_copy

FUSED_OPTIMIZERS = ("_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad")
_PER_ELEMENT = "|".join(FUSED_OPTIMIZERS) + r"|_foreach_\w+|_amp_foreach_\w+|cuda\.broadcast_coalesced"
_INFINITY_IS_A_SETTING = r"\w*norm\w*|\w*dist\w*|clamp\w*|nan_to_num|hardtanh\w*|softplus\w*"
_CLEANS = r"nan\w+|where|masked_(fill|select)|index(_put)?|_index_put_impl|clamp\w*|fm(in|ax)"
_MOVES = (
    r"cat|stack|where|fill|masked_\w+|index(_put|_select|_copy|_fill)?|gather|scatter|\w+_scatter"
    r"|tri[ul]|repeat|flip|roll|constant_pad_nd|sort|topk|cuda\.(nccl_)?(broadcast\w*|all_gather)"
)
_POINTWISE = r"add|r?sub|mul|div|exp|expm1|pow|_to_copy"
_SOFTMAX = r"_(safe_|log_|masked_)?softmax"
_SWALLOWS_MASKS = r"_(safe_|masked_)?softmax|\w*softmax_backward\w*|\w*attention\w*|_transformer_\w+|_ctc_loss\w*"
_LOSSES = (
    r"nll_loss(2d)?_forward|(mse|smooth_l1|huber|soft_margin|multi_margin)_loss|multilabel_margin_loss_forward"
    r"|binary_cross_entropy(_with_logits)?|_(cudnn_)?ctc_loss|miopen_ctc_loss"
)
HOST_READS = ("tolist", "repr", "numpy", "reduce_ex")  # no ops; the last is pickling, as in torch.save
EXPORTS = HOST_READS[2:]  # what leaves this way may yet be masked, out of sight
UNSCALE = "_amp_foreach_non_finite_check_and_unscale"


class Traits(NamedTuple):
    base: str  # aten._foreach_div_.List is "div"
    scratch: frozenset[str]  # names of outputs
    per_element: bool  # output n of a list depends only on element n of each list
    writes_scalars: bool  # an infinite scalar argument ends up in the output
    cleans: bool  # it is used to replace or skip non-finite elements
    moves: bool  # it does no arithmetic
    pointwise: bool
    softmax: bool
    swallows_masks: bool  # a -inf going in does not come out as an Inf
    loss: bool


@lru_cache(maxsize=4096)
def traits_of(op: str) -> Traits:
    name = (op.split(".")[1] if op.startswith("aten.") else op).removesuffix("_")
    base = name.removeprefix("_foreach_")

    def among(pattern: str) -> bool:
        return bool(re.fullmatch(pattern, base))

    return Traits(
        base,
        frozenset(map(str, internal_outputs(op))),
        bool(re.fullmatch(_PER_ELEMENT, name)),
        not among(_INFINITY_IS_A_SETTING),
        among(_CLEANS),
        is_copy(op) or among(_MOVES),
        among(_POINTWISE),
        among(_SOFTMAX),
        among(_SWALLOWS_MASKS),
        among(_LOSSES),
    )


def element_of(name: str) -> str:
    """`[3]` for `self[3]` and `0[1][3]`, and empty for a tensor that is in no list."""
    return name[name.rindex("[") :] if name.endswith("]") else ""
