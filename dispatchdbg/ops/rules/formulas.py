"""Activations, losses and windows whose formula cancels, rounds or underflows inside."""

import torch

from dispatchdbg.ops.call import Call
from dispatchdbg.ops.reference import expected_outputs
from dispatchdbg.ops.registry import declare, provides

declare("hann_window hamming_window blackman_window bartlett_window kaiser_window", scale=lambda call: 1.0)
declare("gelu", wide_scale=lambda call: call.first.abs())  # 1 + erf(x)
declare(
    "gelu_backward mish_backward silu_backward",
    wide_scale=lambda call: call.first.abs() * (1 + call["self"].abs().clamp(max=8)),
)
declare("elu_backward", wide_scale=lambda call: call.first.abs())
declare("binary_cross_entropy", asserts=True)
declare("binary_cross_entropy", wide_scale=lambda call: call.get("weight", torch.ones((), device="cpu")).abs().max())


@provides("scale", "glu_backward")
def _gate_terms(call: Call) -> torch.Tensor:
    """The gate's slope comes from 1 - gate, which cancels as it saturates."""
    values, gates = call["self"].chunk(2, call["dim"])
    return torch.cat([torch.zeros_like(values), (call["grad_output"] * values).abs() * gates.sigmoid()], call["dim"])


@provides("wide_scale", "silu mish glu")
def _underflowing_gate(call: Call) -> torch.Tensor:
    """The gate may underflow where its product with a large value would not."""
    values: torch.Tensor = call.first.chunk(2, call["dim"])[0] if "dim" in call.op.parameters else call.first
    return values.abs() * (torch.finfo(torch.float32).tiny * 2**20)


@provides("wide_scale", "logit")
def _upper_bound(call: Call) -> torch.Tensor | float:
    """Values are clamped to 1 - eps, and one rounding of that is a large share of eps."""
    eps = call.get("eps", 0)
    return (call.first >= 1 - eps).double() / (16 * eps) if eps > 0 else 0.0


@provides("scale", "remainder fmod")
def _dividend(call: Call) -> torch.Tensor:
    """The quotient multiplies a rounding of the divisor. A nudge does not show that where it moves by whole periods."""
    return torch.as_tensor(call["self"], dtype=torch.float64, device=call.device).abs()


@provides("wide_scale", "_dirichlet_grad")
def _digamma_terms(call: Call) -> torch.Tensor:
    """Its formulas have a difference of digammas as a factor. For a small draw, so has an alternating series."""
    x, alpha, total = call["x"], call["alpha"], call["total"]
    (gradient,) = expected_outputs(call).values()
    sizes = 1 + alpha.digamma().abs() + total.digamma().abs() + x.log().abs()
    series = x / alpha * ((1 + x) / (1 - x)) ** (total - alpha) * sizes + total * gradient.abs()
    factor = gradient.abs() * sizes / (total.digamma() - alpha.digamma()).abs()
    return torch.where((x <= 0.5) & (total * x * (1 - x) < 2.5), series, factor)


@provides("wide_scale", "_standard_gamma_grad")
def _expansion_terms(call: Call) -> torch.Tensor:
    """CUDA evaluates its expansions in float32, where they lose up to 4,000 roundings. A shape near 8 is the worst."""
    (gradient,) = expected_outputs(call).values()
    return 512 * gradient.abs()


@provides("scale", "logspace")
def _exponent_terms(call: Call) -> torch.Tensor:
    """Kernels form the exponent, and hold the base, in the result's dtype. The power magnifies those roundings."""
    start, end, base = (torch.as_tensor(call[name], device="cpu").abs().double() for name in ("start", "end", "base"))
    (powers,) = expected_outputs(call).values()
    return powers.abs() * (start + end) * (1 + base.log().abs())


@provides("scale", "binary_cross_entropy_with_logits")
def _logit_terms(call: Call) -> torch.Tensor:
    sizes: torch.Tensor = (call["self"] * call.get("weight", 1)).abs() * (1 + call["target"].abs())
    return sizes if call["reduction"] == 0 else sizes.mean() if call["reduction"] == 1 else sizes.sum()
