"""Fused optimizers and loss scaling. Their CPU kernels serve, if the bookkeeping stays in float32."""

import torch

from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.precision import roundings, roundoff
from dispatchdbg.ops.reference import direct_claims, expected_outputs
from dispatchdbg.ops.registry import Claims, declare, provides

_POWER_ERROR = 8  # roundings that CUDA's powf may lose

declare(
    "_fused_adam _fused_adamw _fused_sgd _fused_adagrad _amp_foreach_non_finite_check_and_unscale",
    elementwise=True,
    narrow=("state_steps", "grad_scale", "found_inf", "inv_scale"),
)
declare("_amp_update_scale", own_dtype=True)


@provides("claims", "_amp_foreach_non_finite_check_and_unscale")
def _found_inf(call: Call, outputs: Outputs) -> Claims:
    """A piece that holds no Inf says nothing of the others."""
    claims = direct_claims(call, outputs)
    if call.part and (found := claims.get("found_inf")):
        claims["found_inf"] = found._replace(slack=(found.expected == 0).double())
    return claims


@provides("wide_scale", "_fused_adam _fused_adamw")
def _bias_correction(call: Call) -> Outputs:
    """CUDA computes 1 - beta ** step in float32. In the first steps that cancels, and it scales the whole update."""
    expected, scales = expected_outputs(call), {}
    for position, (before, count) in enumerate(zip(call["self"], call["state_steps"], strict=True)):
        step, name = max(float(count), 1.0), f"self[{position}]"
        first, second = (
            (step + _POWER_ERROR) * call[beta] ** step / (1 - call[beta] ** step) for beta in ("beta1", "beta2")
        )
        if name in expected:
            scales[name] = (expected[name] - before).abs() * (first + second / 2) / roundings(roundoff(torch.float32))
    return scales
