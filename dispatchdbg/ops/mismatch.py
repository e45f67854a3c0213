"""Saying where and by how much an output is wrong."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from dispatchdbg.ops.arguments import dtype_name

_BOUNDARIES = (32, 31, 16)
_MAP = (16, 32)  # rows and columns at most


@dataclass
class Mismatch:
    headline: str  # follows the op's name
    details: list[str]
    evidence: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    help: list[str] = field(default_factory=list)


@dataclass
class Positions:
    """Where the slices that were checked lie in the whole output."""

    shape: tuple[int, ...]
    runs: dict[int, list[range]]  # by dimension
    name: str | None = None  # of the whole output, where the piece calls it something else

    def index(self, dim: int, within: int) -> int:
        for run in self.runs.get(dim, ()):
            if within < len(run):
                return run[within]
            within -= len(run)
        return within


def output_label(name: str, several: bool) -> str:
    if name[0].isdigit():
        return f"output {name}" if several else "output"
    return name


def of_shape(label: str, actual: torch.Tensor, expected: torch.Tensor) -> Mismatch:
    shapes = {"actual_shape": list(actual.shape), "expected_shape": list(expected.shape)}
    return Mismatch(f"gives {label} the shape {list(actual.shape)}, where {list(expected.shape)} is right", [], shapes)


def of_dtype(label: str, actual: torch.dtype, expected: str) -> Mismatch:
    dtypes = {"actual_dtype": dtype_name(actual), "expected_dtype": expected}
    return Mismatch(f"gives {label} the dtype {dtype_name(actual)}, where {expected} is right", [], dtypes)


def _number(value: torch.Tensor) -> Any:
    number = value.item()
    return number if not isinstance(number, complex) and math.isfinite(number) else str(number)


def _text(value: torch.Tensor) -> str:
    number = value.item()
    return str(number) if isinstance(number, int) else f"{number:.8g}"


def of_values(
    label: str,
    actual: torch.Tensor,
    expected: torch.Tensor,
    allowed: torch.Tensor,
    ratio: torch.Tensor,
    positions: Positions | None,
) -> Mismatch:
    wrong, whole = ratio > 1, positions or Positions(tuple(ratio.shape), {})
    count, total = int(wrong.sum()), wrong.numel()
    at = tuple(int(part) for part in torch.unravel_index(ratio.argmax(), ratio.shape)) if ratio.dim() else ()
    position, limit = [whole.index(dim, within) for dim, within in enumerate(at)], allowed.expand(ratio.shape)[at]
    details = [
        f"worst     {label}{position or ''} is {_text(actual[at])}",
        f"expected  {_text(expected[at])}, and rounding allows {float(limit):.2g} either way",
    ]
    spans = (_span(wrong, dim) for dim in range(wrong.dim()))
    box = [[whole.index(dim, first), whole.index(dim, last) + 1] for dim, (first, last) in enumerate(spans)]
    if region := _region(label, box, whole):
        details.insert(0, f"where     {'in the slices checked, ' * bool(whole.runs)}{region}")
    evidence = {"output": label, "wrong": count, "elements": total, "region": box, "position": position}
    evidence |= {"actual": _number(actual[at]), "expected": _number(expected[at]), "allowed": _number(limit)}
    evidence["map"] = _map(wrong, sliced=bool(whole.runs))
    share = f"{count:,} of {total:,} elements{' checked' * bool(whole.runs)}" if total > 1 else "its one element"
    return Mismatch(f"is wrong in {share}" + ("" if label == "output" else f" of {label}"), details, evidence)


def _map(wrong: torch.Tensor, sliced: bool) -> dict[str, Any]:
    """The tensor as a coarse matrix, for `export` to draw. A cell is a digit: the ninths of it that are wrong."""
    shape, total = list(wrong.shape), wrong.numel()
    split = min(range(len(shape) or 1), key=lambda dims: abs(math.log(2 * math.prod(shape[:dims]) ** 2 / total)))
    bands = wrong.reshape(math.prod(shape[:split]), -1).tensor_split(min(_MAP[0], math.prod(shape[:split])))
    cells = [band.tensor_split(min(_MAP[1], band.shape[1]), 1) for band in bands]
    rows = ["".join(str(-(-9 * int(cell.count_nonzero()) // cell.numel())) for cell in row) for row in cells]
    return {"shape": shape, "row_dims": split, "sliced": sliced, "rows": rows}


def _span(wrong: torch.Tensor, dim: int) -> tuple[int, int]:
    along = wrong.movedim(dim, 0).reshape(wrong.shape[dim], -1).any(1).nonzero()
    return int(along[0]), int(along[-1])


def _region(label: str, box: list[list[int]], whole: Positions) -> str | None:
    shape = whole.shape
    narrowed = [dim for dim, span in enumerate(box) if span != [0, shape[dim]]]
    if not narrowed:
        return None

    def sliced(spans: list[list[int]]) -> str:
        parts = (
            _slice(start, stop, size) for (start, stop), size in zip(spans[: narrowed[-1] + 1], shape, strict=False)
        )
        return f"{label}[{', '.join(parts)}]"

    dim = narrowed[0]
    start, stop = box[dim]
    saw_the_rest = start > whole.index(dim, 0) if start else dim not in whole.runs or stop < whole.runs[dim][-1].stop
    if len(narrowed) > 1 or (start and stop < shape[dim]) or not saw_the_rest:
        text = f"only within {sliced(box)}"
    else:
        text = f"{sliced([*box[:dim], [0, start] if start else [stop, shape[dim]]])} agrees, {sliced(box)} differs"
    inner = math.prod(shape[dim + 1 :])
    for power in _BOUNDARIES if start else ():
        if start in (2**power - 1, 2**power):
            return f"{text}: the error starts at index 2**{power}{' - 1' * (start % 2)}"
        if math.prod(shape[:dim]) == 1 and abs(2**power - start * inner) < inner <= 2**power // 16:
            return f"{text}: the error starts at element 2**{power}"
    return text


def _slice(start: int, stop: int, size: int) -> str:
    return str(start) if stop == start + 1 and size > 1 else f"{start or ''}:{stop if stop < size else ''}"
