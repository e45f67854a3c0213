"""Checking a call that is too large for float64 and has no pieces, where its result is exact.

With no rounding to explain, nothing needs to be widened. The CPU compares the outputs a chunk at a time, with what the
op's rule asks of them or else with the result of its own kernel.
"""

import itertools
import math
from collections.abc import Iterator

import torch

from dispatchdbg.model.coverage import Reason
from dispatchdbg.ops import mismatch, reference, slices, sparse
from dispatchdbg.ops.arithmetic import differ, same
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.comparison import Judgement
from dispatchdbg.ops.mismatch import Positions
from dispatchdbg.ops.precision import is_inexact
from dispatchdbg.ops.registry import Chunk, NoReference, is_classified, rule_for

Box = list[range]  # of the first dimensions of a tensor


def boxes(shape: torch.Size) -> Iterator[Box]:
    """They cover a tensor in row-major order."""
    if not shape:
        yield []
        return
    dim = next(dim for dim in range(len(shape)) if shape[dim + 1 :].numel() <= slices.PIECE)
    step = slices.PIECE // max(shape[dim + 1 :].numel(), 1)
    for *outer, start in itertools.product(*map(range, shape[:dim]), range(0, shape[dim], step)):
        yield [*(range(at, at + 1) for at in outer), range(start, min(start + step, shape[dim]))]


def blocks(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Views of tensors of one shape. On the CPU, a large temporary costs more in page faults than in arithmetic."""
    first = tensors[0]
    if not first.is_cpu or first.numel() <= slices.PIECE:
        yield tensors
        return
    permuted = [tensor.permute(sorted(range(first.dim()), key=first.stride, reverse=True)) for tensor in tensors]
    for box in boxes(permuted[0].shape):
        yield tuple(tensor[_slices(box)] for tensor in permuted)


def _slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(run.start, run.stop) for run in box)


def within(tensor: torch.Tensor, box: Box) -> torch.Tensor:
    """On the host."""
    return reference.to_host(tensor.detach()[_slices(box)])


def positions(tensor: torch.Tensor, box: Box) -> Positions:
    return Positions(tuple(tensor.shape), {dim: [run] for dim, run in enumerate(box)})


def require_room(size: int) -> None:
    if not reference.fits_on_host(size):
        raise NoReference(Reason.TOO_LARGE)


def can_check(call: Call, outputs: Outputs) -> bool:
    rule, tensors = rule_for(call.op), [*dict(call.tensors()).values(), *outputs.values()]
    if any(map(sparse.is_sparse, tensors)) or not is_classified(call.op):
        return False
    is_integral = not any(is_inexact(tensor.dtype) for tensor in tensors)
    return bool(rule.chunks) or ((rule.exact or is_integral) and not (rule.claims or call.draws))


def by_the_kernel(call: Call, outputs: Outputs) -> Iterator[Chunk]:
    require_room(sum(tensor.nbytes for tensor in {**dict(call.tensors()), **outputs}.values()))
    on_host = {name: reference.to_host(tensor) for name, tensor in outputs.items()}
    for name, (actual, expected, *_) in reference.claims_for(reference.snapshot(call), on_host).items():
        if actual.shape != expected.shape:
            yield Chunk(name, actual, expected)
        for box in boxes(actual.shape):
            yield Chunk(name, within(actual, box), within(expected, box), positions(actual, box))


def judge(call: Call, outputs: Outputs) -> Judgement:
    """Raises NoReference if the host's memory is short."""
    for name, actual, expected, where in (rule_for(call.op).chunks or by_the_kernel)(call, outputs):
        label = mismatch.output_label(name, len(outputs) > 1)
        if actual.shape != expected.shape:
            return Judgement(divergence=math.inf, mismatch=mismatch.of_shape(label, actual, expected))
        if differ(actual, expected) and (wrong := ~same(actual, expected)).any():
            found = mismatch.of_values(label, actual, expected, wrong.new_zeros(()), wrong * 2.0, where)
            return Judgement(divergence=math.inf, mismatch=found)
    return Judgement(divergence=0.0)
