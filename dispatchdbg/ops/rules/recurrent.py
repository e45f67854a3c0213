"""Whole RNNs (cuDNN and oneDNN) and fused cells."""

import math
from collections.abc import Sequence

import torch

from dispatchdbg.model.coverage import Reason
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.reference import gradients, named
from dispatchdbg.ops.registry import Claim, Claims, NoReference, declare, provides

_CUDNN_MODES = ("rnn_relu", "rnn_tanh", "lstm", "gru")


def _cudnn(
    call: Call, x: torch.Tensor, hx: torch.Tensor, cx: torch.Tensor, *weights: torch.Tensor
) -> Sequence[torch.Tensor]:
    """Through torch's plain implementation, which is what float64 gets on the CPU."""
    if call["dropout"] and call["train"] and call["num_layers"] > 1:
        raise NoReference(Reason.RNN_DROPOUT)
    mode = _CUDNN_MODES[call["mode"]]
    options = (
        _as_matrices(call, weights),
        call["weight_stride0"] >= 4,
        call["num_layers"],
        0.0,
        False,
        call["bidirectional"],
    )
    state = (hx, cx) if mode == "lstm" else hx
    if call["batch_sizes"]:
        return tuple(getattr(torch, mode)(x, torch.tensor(call["batch_sizes"], device="cpu"), state, *options))
    return tuple(getattr(torch, mode)(x, state, *options, call["batch_first"]))


def _as_matrices(call: Call, weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Autocast passes each weight as one column. A layer has two matrices, maybe two biases, maybe a projection."""
    gates = (1, 1, 4, 3)[call["mode"]] * call["hidden_size"]
    shapes = [(gates, -1)] * 2 + [(gates,)] * 2 * (call["weight_stride0"] >= 4) + [(-1, call["hidden_size"])]
    return [weight.reshape(shapes[at % call["weight_stride0"]]) for at, weight in enumerate(weights)]


def _cudnn_inputs(call: Call) -> list[torch.Tensor]:
    return [call["input"], call["hx"], call.get("cx", call["hx"]), *call["weight"]]


@provides("reference", "_cudnn_rnn")
def _cudnn_forward(call: Call) -> Outputs:
    return named(call, *_cudnn(call, *_cudnn_inputs(call)))


def _upstream(call: Call) -> list[torch.Tensor | None]:
    return [call[name] for name in ("grad_output", "grad_hy", "grad_cy")]


@provides("reference", "_cudnn_rnn_backward", unrepeatable=True)
def _cudnn_backward(call: Call) -> Outputs:
    x, hx, cx, *weights = gradients(lambda *inputs: _cudnn(call, *inputs), _cudnn_inputs(call), _upstream(call))
    by_weight = {f"3[{position}]": gradient for position, gradient in enumerate(weights)}
    return named(call, x, hx, cx if call.get("cx") is not None else None) | by_weight


@provides("claims", "_cudnn_rnn_flatten_weight", exact=True)
def _flatten(call: Call, outputs: Outputs) -> Claims:
    """The order, and the zeros that stand for missing biases, are cuDNN's business."""
    values = torch.cat([weight.flatten() for weight in call.first])
    padded = torch.nn.functional.pad(values, (0, outputs["0"].numel() - len(values)))
    return {"sorted values": Claim(outputs["0"].flatten().sort().values, padded.sort().values)}


def _onednn(
    call: Call, x: torch.Tensor, hx: torch.Tensor, cx: torch.Tensor, *weights: torch.Tensor
) -> Sequence[torch.Tensor]:
    """One direction of one LSTM layer, always with time first."""
    state = [tensor.reshape(1, x.shape[1], -1) for tensor in (hx, cx)]
    used = weights if call["has_biases"] else weights[:2]
    output, hy, cy = torch.lstm(
        x.flip(0) if call["reverse"] else x, state, used, call["has_biases"], 1, 0.0, False, False, False
    )
    return output.flip(0) if call["reverse"] else output, hy.reshape(hx.shape), cy.reshape(cx.shape)


@provides("reference", "mkldnn_rnn_layer")
def _onednn_forward(call: Call) -> Outputs:
    return named(call, *_onednn(call, call["input"], call["hx_"], call["cx_"], *(call[f"weight{n}"] for n in range(4))))


@provides("reference", "mkldnn_rnn_layer_backward")
def _onednn_backward(call: Call) -> Outputs:
    inputs = [call["input"], call["hx_"], call["cx_tmp"], *(call[f"weight{n}"] for n in range(1, 5))]
    x, hx, cx, *weights = gradients(lambda *leaves: _onednn(call, *leaves), inputs, _upstream(call))
    return named(call, x, *weights[:2], *(weights[2:] if call["has_biases"] else (None, None)), hx, cx)


@provides("longest", "_cudnn_rnn _cudnn_rnn_backward mkldnn_rnn_layer mkldnn_rnn_layer_backward")
def _tokens_or_features(call: Call) -> int:
    """Their flat buffers are far longer than any of their sums."""
    *tokens, features = call["input"].shape
    return int(max(math.prod(tokens), features + call["hidden_size"]))


@provides("wide_scale", "_cudnn_rnn_backward mkldnn_rnn_layer_backward")
def _saturated_gates(call: Call) -> float:
    """A gate's slope comes from 1 - gate, which cancels as it saturates. That error adds up over the tokens."""
    x, upstream = call["input"], [one for one in _upstream(call) if one is not None and one.numel()]
    if not upstream or not x.numel():
        return 0.0
    largest = max(one.abs().nan_to_num(0.0, 0.0).max() for one in upstream) * x.abs().nan_to_num(0.0, 0.0).max()
    return float(largest) * math.sqrt(x.numel() / x.shape[-1]) / 4


@provides("reference", "_thnn_fused_lstm_cell")
def _lstm_cell(call: Call) -> Outputs:
    gates = call["input_gates"] + call["hidden_gates"] + call.get("input_bias", 0) + call.get("hidden_bias", 0)
    admit, keep, new, emit = gates.chunk(4, 1)
    admit, keep, new, emit = admit.sigmoid(), keep.sigmoid(), new.tanh(), emit.sigmoid()
    cell = keep * call["cx"] + admit * new
    return named(call, emit * cell.tanh(), cell, torch.cat([admit, keep, new, emit], 1))


@provides("reference", "_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(call: Call) -> Outputs:
    admit, keep, new, emit = call["workspace"].chunk(4, 1)
    squashed, by_hidden = call["cy"].tanh(), call.get("grad_hy", 0)
    by_cell = by_hidden * emit * (1 - squashed**2) + call.get("grad_cy", 0)
    by_gates = [
        by_cell * new * admit * (1 - admit),
        by_cell * call["cx"] * keep * (1 - keep),
        by_cell * admit * (1 - new**2),
        by_hidden * squashed * emit * (1 - emit),
    ]
    return named(call, torch.cat(by_gates, 1), by_cell * keep, torch.cat(by_gates, 1).sum(0))


@provides("reference", "_thnn_fused_gru_cell")
def _gru_cell(call: Call) -> Outputs:
    outer, inner = ((call[f"{side}_gates"] + call.get(f"{side}_bias", 0)).chunk(3, 1) for side in ("input", "hidden"))
    reset, keep = (outer[0] + inner[0]).sigmoid(), (outer[1] + inner[1]).sigmoid()
    new = (outer[2] + reset * inner[2]).tanh()
    return named(call, new + keep * (call["hx"] - new), torch.cat([reset, keep, new, call["hx"], inner[2]], 1))


@provides("reference", "_thnn_fused_gru_cell_backward")
def _gru_cell_backward(call: Call) -> Outputs:
    (reset, keep, new, hidden, inner), gradient = call["workspace"].chunk(5, 1), call["grad_hy"]
    by_new = gradient * (1 - keep) * (1 - new**2)
    shared = [by_new * inner * reset * (1 - reset), gradient * (hidden - new) * keep * (1 - keep)]
    by_input, by_hidden = torch.cat([*shared, by_new], 1), torch.cat([*shared, by_new * reset], 1)
    return named(call, by_input, by_hidden, gradient * keep, by_input.sum(0), by_hidden.sum(0))


# Libraries approximate tanh and the sigmoid to an absolute error, not a relative one.
declare("_cudnn_rnn mkldnn_rnn_layer", scale=lambda call: 0.25)
declare("_cudnn_init_dropout_state", claims=lambda call, outputs: {})
