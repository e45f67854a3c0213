"""CTC. Each back end lays out its table of partial sums in its own way, so the reference builds its own."""

import math

import torch

from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.registry import Claim, Claims, declare, provides

aten = torch.ops.aten


def _loss_and_gradient(
    call: Call, log_probs: torch.Tensor, upstream: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    lengths = [torch.as_tensor(call[name], device="cpu").tolist() for name in ("input_lengths", "target_lengths")]
    problem, options = (log_probs, call["targets"], *lengths), (call["blank"], call["zero_infinity"])
    loss, table = aten._ctc_loss(*problem, *options)
    return loss, aten._ctc_loss_backward(
        torch.ones_like(loss) if upstream is None else upstream, *problem, loss, table, *options
    )


def _gradient_claim(actual: torch.Tensor, gradient: torch.Tensor, loss: torch.Tensor, upstream: torch.Tensor) -> Claim:
    """It is a difference of exponentials of sums as large as the loss. An impossible target has no gradient."""
    scale = upstream.abs() * (1 + loss.nan_to_num(0.0, 0.0).abs())
    return Claim(actual, gradient, scale[:, None], torch.where(loss.isinf(), math.inf, 0.0)[:, None])


@provides("claims", "_ctc_loss_backward", unrepeatable=True)
def _backward(call: Call, outputs: Outputs) -> Claims:
    loss, gradient = _loss_and_gradient(call, call["log_probs"], call["grad"])
    return {"0": _gradient_claim(outputs["0"], gradient, loss, call["grad"])}


@provides("claims", "_cudnn_ctc_loss", unrepeatable=True)
def _cudnn(call: Call, outputs: Outputs) -> Claims:
    """cuDNN normalizes its input again, and gives 0 for an impossible target."""
    loss, gradient = _loss_and_gradient(call, call["log_probs"].log_softmax(-1), None)
    return {
        "0": Claim(outputs["0"], loss, 1.0, torch.where(loss.isinf(), math.inf, 0.0)),
        "1": _gradient_claim(outputs["1"], gradient, loss, torch.ones_like(loss)),
    }


declare("_ctc_loss", scale=lambda call: 1.0)
