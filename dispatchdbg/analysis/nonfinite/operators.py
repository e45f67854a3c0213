"""What following a NaN needs to know of operators, by name."""

import re
from functools import lru_cache
from typing import NamedTuple

# Results that only the op's own backward reads. They hold -inf, or padding that nothing wrote.
_SCRATCH = {
    r"_(cudnn_|miopen_)?ctc_loss|miopen_ctc_loss|log_sigmoid_forward|nll_loss2d_forward|_thnn_fused_gru_cell": "1",
    r"_scaled_dot_product_\w*attention\w*(?<!_backward)|_\w+_attention_forward\w*": "12345678",
    r"_thnn_fused_lstm_cell": "2",
    r"_cudnn_rnn|miopen_rnn|mkldnn_rnn_layer": "34",
    r"cudnn_batch_norm|_batch_norm_(with|no)_update": "3",
}
FUSED_OPTIMIZERS = ("_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad")
_PER_ELEMENT = "|".join(FUSED_OPTIMIZERS) + r"|_foreach_\w+|_amp_foreach_\w+|cuda\.broadcast_coalesced"
_INFINITY_IS_A_SETTING = r"\w*norm\w*|\w*dist\w*|clamp\w*|nan_to_num|hardtanh\w*|softplus\w*"
_CLEANS = r"nan\w+|where|masked_(fill|select)|index(_put)?|_index_put_impl|clamp\w*|fm(in|ax)"
_MOVES = (
    r"_to_copy|copy|clone|cat|stack|where|fill|masked_\w+|index(_put|_select|_copy|_fill)?|gather|scatter|\w+_scatter"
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
        frozenset(output for pattern, outputs in _SCRATCH.items() if among(pattern) for output in outputs),
        bool(re.fullmatch(_PER_ELEMENT, name)),
        not among(_INFINITY_IS_A_SETTING),
        among(_CLEANS),
        among(_MOVES),
        among(_POINTWISE),
        among(_SOFTMAX),
        among(_SWALLOWS_MASKS),
        among(_LOSSES),
    )


def element_of(name: str) -> str:
    """`[3]` for `self[3]` and `0[1][3]`, and empty for a tensor that is in no list."""
    return name[name.rindex("[") :] if name.endswith("]") else ""
