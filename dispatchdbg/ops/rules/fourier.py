"""Fourier transforms."""

import math
from functools import cache, partial

import torch

from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.registry import Axis, Split, declare, provides
from dispatchdbg.ops.rules.ranges import told

_REAL = "_fft_r2c _fft_c2r"
_ALL = f"{_REAL} _fft_c2c"
_LARGEST_RADIX = 127  # of cuFFT. For a length with a larger prime factor it uses Bluestein's algorithm

declare(_ALL, normwise=True, mixed_dims=lambda call: call["dim"], longest=lambda call: 1)


def _is_from_half_a_spectrum(call: Call) -> bool:
    return "last_dim_size" in call.op.parameters


def _lengths(call: Call) -> list[int]:
    lengths = [call.first.shape[dim] for dim in call["dim"]]
    return [*lengths[:-1], call["last_dim_size"]] if _is_from_half_a_spectrum(call) else lengths


def _norm_of_terms(call: Call, order: int) -> torch.Tensor:
    """Of each signal. A coefficient's terms are the samples times factors of magnitude 1."""
    norm: torch.Tensor = torch.linalg.vector_norm(call.first.detach(), order, call["dim"], keepdim=True)
    mirrored: float = 2 ** (1 / order) if _is_from_half_a_spectrum(call) else 1
    return norm * float(mirrored / math.prod(_lengths(call)) ** (call["normalization"] / 2))


@provides("norms", _ALL, needs_no_noise=True)
def _terms(call: Call) -> Outputs:
    return {call.result_names()[0]: _norm_of_terms(call, 2)} if call["dim"] and call.first.numel() else {}


def _has_large_prime_factor(length: int) -> bool:
    for factor in range(2, _LARGEST_RADIX + 1):
        while length > 1 and not length % factor:
            length //= factor
    return length > 1


@provides("wide_scale", _REAL)
def _largest_signal(call: Call) -> float:
    """For Bluestein's algorithm, cuFFT packs two real signals into a complex one. Each gets the other's roundings.

    On an H200 that error was up to 1.2 roundings of the other's 1-norm for a real input, and 8 for a real output.
    cuFFT chooses the pairs, so the batch's largest signal stands for any partner.
    """
    if call.part and call.part.neighbours:
        return call.part.neighbours
    if call.op.base == "_fft_c2c" or not (call.first.numel() and any(map(_has_large_prime_factor, _lengths(call)))):
        return 0.0
    return float(_norm_of_terms(call, 1).nan_to_num(0.0, 0.0).max()) / (1 if _is_from_half_a_spectrum(call) else 4)


@provides("splits", _ALL)
def _per_signal(call: Call) -> list[Split]:
    x, names, of_the_whole = call.first, ["self", *call.result_names()], cache(partial(_largest_signal, call))
    others = sorted(set(range(x.dim())) - {dim % x.dim() for dim in call["dim"]})

    def among_all(piece: Call, _count: int) -> Call:
        return told(piece, neighbours=of_the_whole())

    return [Split([Axis(x.shape[dim], dict.fromkeys(names, dim), among_all) for dim in others])]
