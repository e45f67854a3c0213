"""The fast paths that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` take in inference."""

import torch
from torch.nn import functional

from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.precision import roundoff
from dispatchdbg.ops.reference import direct_claims
from dispatchdbg.ops.registry import Axis, Claim, Claims, Split, provides

_ATTENTION = ("embed_dim", "num_heads", "qkv_weight", "qkv_bias", "proj_weight", "proj_bias", "mask")
_MASK_OF_ALL_SAMPLES = 0  # a `mask_type`. The others have a row for each sample


@provides("splits", "_native_multi_head_attention _transformer_encoder_layer_fwd")
def _per_sequence(call: Call) -> list[Split]:
    """A sequence costs more than its own size, since the op holds its attention scores and its hidden layer."""
    x, heads = call.first, call.get("num_heads", call.get("num_head"))
    if x.dim() != 3 or (call["mask"] is not None and call["mask_type"] is None):
        return []
    names = ["src", "query", "key", "value", *call.result_names()]
    names += ["mask"] * (call["mask_type"] != _MASK_OF_ALL_SAMPLES)
    widest = max(heads * x.shape[1], *(tensor.shape[0] for name, tensor in call.tensors() if "weight" in name))
    sequences = next(iter(call.op.parameters))
    return [Split([Axis(len(x), dict.fromkeys(names, 0), cost=widest / x.shape[2], costly=sequences)])]


@provides("claims", "_transformer_encoder_layer_fwd")
def _either_gelu(call: Call, outputs: Outputs) -> Claims:
    """On CUDA, the activation is the tanh form of GELU, which cuBLASLt fuses into the product."""
    if not call["use_gelu"] or not call.first.numel():
        return direct_claims(call, outputs)

    def normalized(x: torch.Tensor, number: int, *, is_before: bool) -> torch.Tensor:
        weight, bias = call[f"norm_weight_{number}"], call[f"norm_bias_{number}"]
        return (
            functional.layer_norm(x, weight.shape, weight, bias, call["eps"]) if is_before == call["norm_first"] else x
        )

    def feed_forward(x: torch.Tensor, number: int) -> torch.Tensor:
        return functional.linear(x, call[f"ffn_weight_{number}"], call[f"ffn_bias_{number}"])

    x, arguments = normalized(call.first, 1, is_before=True), (call[name] for name in _ATTENTION)
    attended, _ = torch.ops.aten._native_multi_head_attention(x, x, x, *arguments, False, True, call["mask_type"])
    x = normalized(attended + call.first, 1, is_before=False)
    hidden, name = feed_forward(normalized(x, 2, is_before=True), 1), call.result_names()[0]
    exact, by_tanh = (
        normalized(x + feed_forward(functional.gelu(hidden, approximate=form), 2), 2, is_before=False)
        for form in ("none", "tanh")
    )
    of_constants = roundoff(torch.float32) * exact.abs().amax(-1, keepdim=True)  # GELU's are float32, even in float64
    return {name: Claim(outputs[name], exact, slack=((exact - by_tanh).abs() + of_constants).nan_to_num(0.0, 0.0))}
