"""Computing a range of an output where the work is not independent: with a halo, an offset or a carry."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from dispatchdbg.ops.call import Call
from dispatchdbg.ops.operator import leaves, operator_of
from dispatchdbg.ops.precision import is_inexact, widened
from dispatchdbg.ops.registry import Axis, Split, provides

aten = torch.ops.aten
_CARRY_CHUNK = 1 << 24


def told(call: Call, **known: Any) -> Call:
    """A piece, with more of what it must know of the whole."""
    assert call.part
    return replace(call, part=replace(call.part, **known))


def _window(tensor: torch.Tensor, dim: int, start: int, length: int) -> torch.Tensor:
    """With zeros where it reaches past either end."""
    size = tensor.shape[dim]
    first, stop = min(max(start, 0), size), min(max(start + length, 0), size)
    inside = tensor.detach().narrow(dim, first, stop - first)
    if stop - first == length:
        return inside
    before = min(max(-start, 0), length)
    return functional.pad(inside, [0, 0] * (tensor.dim() - 1 - dim) + [before, length - before - (stop - first)])


def _geometry(call: Call, name: str) -> list[int]:
    """One number stands for all the dimensions."""
    values = list(call[name])
    return values * (call["weight"].dim() - 2) if len(values) == 1 else values


def _with_geometry(call: Call, at: int, **changed: int) -> Call:
    lists = {name: _geometry(call, name) for name in changed}
    return call.with_arguments(**{name: [*own[:at], changed[name], *own[at + 1 :]] for name, own in lists.items()})


def _filter(call: Call, at: int) -> tuple[int, int, int]:
    """Its stride, padding, and the distance from its first tap to its last."""
    stride, padding, dilation = (_geometry(call, name)[at] for name in ("stride", "padding", "dilation"))
    return stride, padding, dilation * (call["weight"].shape[2 + at] - 1)


def _gathering(source: str, at: int, call: Call, run: range) -> Call:
    """For positions that each read a window of `source`."""
    stride, padding, reach = _filter(call, at)
    window = _window(call[source], 2 + at, run.start * stride - padding, (len(run) - 1) * stride + reach + 1)
    return _with_geometry(call.with_arguments(**{source: window}), at, padding=0, output_padding=0)


def _scattering(source: str, at: int, call: Call, run: range) -> Call:
    """For positions that several elements of `source` add into. The padding crops the result to just those."""
    stride, padding, reach = _filter(call, at)
    first = (run.start + padding - reach) // stride
    cropped = run.start + padding - first * stride
    last, rest = divmod(len(run) + 2 * cropped - reach - 1, stride)
    call = call.with_arguments(**{source: _window(call[source], 2 + at, first, last + 1)})
    return _with_geometry(call, at, padding=cropped, output_padding=rest * call["transposed"])


def _with_range_of(name: str, cut: Callable[[Call, range], Call], at: int, call: Call, run: range) -> Call:
    return cut(call.with_arguments(**{name: call[name].detach().narrow(2 + at, run.start, len(run))}), run)


def of_convolution(call: Call) -> list[Axis]:
    axes = []
    for at, size in enumerate(call["input"].shape[2:]):
        stride, padding, reach = _filter(call, at)
        if call["transposed"]:
            length, cut = (
                (size - 1) * stride - 2 * padding + reach + 1 + _geometry(call, "output_padding")[at],
                _scattering,
            )
        else:
            length, cut = (size + 2 * padding - reach - 1) // stride + 1, _gathering
        axes.append(Axis(length, {"input": 2 + at, "0": 2 + at}, cut=partial(cut, "input", at)))
    return axes


def of_input_gradient(call: Call) -> list[Axis]:
    cut = _gathering if call["transposed"] else _scattering
    return [
        Axis(
            size,
            dict.fromkeys(("grad_output", "input", "0"), 2 + at),
            cut=partial(_with_range_of, "input", partial(cut, "grad_output", at), at),
        )
        for at, size in enumerate(call["input"].shape[2:])
    ]


def of_weight_gradient(call: Call) -> list[Axis]:
    """Along these, partial results add up."""
    narrow, wide = ("input", "grad_output") if call["transposed"] else ("grad_output", "input")
    return [
        Axis(
            size, {narrow: 2 + at, wide: 2 + at}, cut=partial(_with_range_of, narrow, partial(_gathering, wide, at), at)
        )
        for at, size in enumerate(call[narrow].shape[2:])
    ]


class _Carries:
    """The scan's total of everything before a range, and the size of those terms, in float64.

    Another kernel works that out, in chunks, where the input lies. Each range goes on from the last one before it.
    """

    _REDUCE = {"cumsum": torch.sum, "cumprod": torch.prod, "logcumsumexp": torch.logsumexp}  # noqa: RUF012

    def __init__(self, family: str, dim: int) -> None:
        self._reduce: Any = self._REDUCE[family]
        self._dim, self._adds = dim, family == "cumsum"
        self._known: dict[Any, dict[int, tuple[torch.Tensor, torch.Tensor]]] = {}

    def joined(self, total: torch.Tensor, terms: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self._reduce(torch.cat([total, terms], self._dim), self._dim, keepdim=True)
        return result

    def before(self, source: torch.Tensor, wide: torch.dtype, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
        # Pieces along the other axes are views of one tensor, unless a sample has gathered them.
        known = self._known.setdefault((source.untyped_storage(), source.storage_offset(), source.shape), {})
        nothing = source.narrow(self._dim, 0, 0).to(wide)
        at = max((at for at in known if at <= stop), default=0)
        total, squares = known.get(at, (nothing, nothing.abs().sum(self._dim, keepdim=True)))
        step = max(_CARRY_CHUNK * source.shape[self._dim] // source.numel(), 1)
        for start in range(at, stop, step):
            terms = source.narrow(self._dim, start, min(step, stop - start)).to(wide)
            total = self.joined(total, self._reduce(terms, self._dim, keepdim=True))
            if self._adds and is_inexact(wide):
                squares = squares + torch.linalg.vector_norm(terms, dim=self._dim, keepdim=True).square()
        known[stop] = total, squares
        return total, squares


def of_scan(call: Call) -> list[Axis]:
    x, dim = call.first, call["dim"] % call.first.dim()
    kind = call.get(
        "dtype", call.get("out", x).dtype if x.is_floating_point() or "out" in call.arguments else torch.int64
    )
    if is_inexact(kind) != is_inexact(x.dtype) or (is_inexact(kind) and kind.itemsize < x.itemsize):
        return []  # each term is converted before it is added
    carries, wide = _Carries(call.op.family, dim), widened(x.dtype) if is_inexact(kind) else torch.int64
    if not is_inexact(kind) and (kind != wide or call.op.is_in_place) and x.dtype != wide:
        return []  # it wraps around sooner than the carry would

    def cut(piece: Call, run: range) -> Call:
        source = piece.first.detach()
        total, squares = carries.before(source, wide, run.start)
        terms = source.narrow(dim, run.start, len(run)).to(wide, copy=True)
        terms.narrow(dim, 0, 1).copy_(carries.joined(total, terms.narrow(dim, 0, 1)))
        return told(piece.with_arguments(self=terms), scale=squares.double().sqrt(), terms=run.stop)

    return [Axis(x.shape[dim], dict.fromkeys(["self", *call.result_names()], dim), cut=cut)]


def of_concatenation(call: Call) -> Axis:
    rank = max(tensor.dim() for tensor in call.first)
    dim = call["dim"] % rank
    lengths = [tensor.shape[dim] if tensor.dim() == rank else 0 for tensor in call.first]  # `[]` goes with any rank

    def cut(piece: Call, run: range) -> Call:
        kept, start = [], 0
        for tensor, length in zip(piece.first, lengths, strict=True):
            first, stop = (min(max(at - start, 0), length) for at in (run.start, run.stop))
            kept.append(tensor.detach().narrow(dim, first, stop - first) if length else tensor)
            start += length
        return piece.with_arguments(tensors=kept)

    names = [name for name, _ in leaves("tensors", call.first)]
    return Axis(sum(lengths), dict.fromkeys([*names, *call.result_names()], dim), cut=cut)


def of_flip(call: Call) -> list[Axis]:
    def cut(dim: int, size: int, piece: Call, run: range) -> Call:
        return piece.with_arguments(self=piece.first.detach().narrow(dim, size - run.stop, len(run)))

    sizes = {dim: call.first.shape[dim] for dim in sorted(dim % call.first.dim() for dim in call["dims"])}
    names = ["self", *call.result_names()]
    return [Axis(size, dict.fromkeys(names, dim), cut=partial(cut, dim, size)) for dim, size in sizes.items()]


def of_triangle(call: Call) -> list[Axis]:
    def cut(dim: int, piece: Call, run: range) -> Call:
        diagonal = piece["diagonal"] + (run.start if dim == -2 else -run.start)
        return piece.with_arguments(self=piece.first.detach().narrow(dim, run.start, len(run)), diagonal=diagonal)

    names = ["self", *call.result_names()]
    return [Axis(call.first.shape[dim], dict.fromkeys(names, dim), cut=partial(cut, dim)) for dim in (-2, -1)]


def _is_floating(call: Call, numbers: list[Any]) -> bool:
    dtype = call["out"].dtype if "out" in call.arguments else call.get("dtype")
    return bool(dtype.is_floating_point) if dtype else any(isinstance(number, float) for number in numbers)


@provides("splits", "arange")
def _arange(call: Call) -> list[Split]:
    start, end, step = numbers = [call.get("start", 0), call["end"], call.get("step", 1)]
    is_whole = all(isinstance(number, int) for number in numbers)
    if not (is_whole or _is_floating(call, numbers)) or not step:
        return []
    op = operator_of(aten.arange.start_out if "out" in call.arguments else aten.arange.start_step)

    def cut(piece: Call, run: range) -> Call:
        last = start + step * (run.stop if is_whole else run.stop - 0.5)  # so that rounding cannot change the length
        piece = replace(piece, op=op).with_arguments(start=start + step * run.start, end=last, step=step)
        return told(piece, scale=float(max(abs(start), abs(end))))

    size = len(range(start, end, step)) if is_whole else math.ceil((end - start) / step)
    return [Split([Axis(size, dict.fromkeys(call.result_names(), 0), cut=cut)])]


@provides("splits", "linspace")
def _linspace(call: Call) -> list[Split]:
    start, end, steps = call["start"], call["end"], call["steps"]
    if not (isinstance(start, int | float) and isinstance(end, int | float) and _is_floating(call, [0.0])):
        return []

    def cut(piece: Call, run: range) -> Call:
        first, last = (start + (end - start) * (at / (steps - 1)) for at in (run[0], run[-1]))
        return told(piece.with_arguments(start=first, end=last, steps=len(run)), scale=float(max(abs(start), abs(end))))

    return [Split([Axis(steps, dict.fromkeys(call.result_names(), 0), cut=cut)])]


@provides("splits", "eye")
def _eye(call: Call) -> list[Split]:
    columns = call.get("m", call["n"])

    def cut(piece: Call, run: range) -> Call:
        def rows(*_: object, **options: Any) -> torch.Tensor:
            result = torch.zeros(len(run), columns, **options)
            result.diagonal(run.start).fill_(1)
            return result

        return replace(piece, through=rows)

    return [] if "out" in call.arguments else [Split([Axis(call["n"], {"0": 0}, cut=cut)])]
