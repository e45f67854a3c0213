"""The arithmetic of a comparison, in few passes over large tensors and with few waits for their device."""

import math

import torch

from dispatchdbg.devices.cuda import ratio
from dispatchdbg.ops.call import CPU

Terms = list[tuple[torch.Tensor | float | None, float]]  # each with its weight
NEED_NO_WIDENING = ratio.DTYPES  # the dtypes of results that `worst_ratio` takes as they are


def largest(values: torch.Tensor) -> torch.Tensor:
    """The greatest magnitude, or NaN. A GPU finds it in one pass, for which the CPU's kernel is slow."""
    found: torch.Tensor = values.abs().max() if values.is_cpu else torch.linalg.vector_norm(values, math.inf)
    return found


def same(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Where two tensors are equal, or both NaN."""
    return (left == right) | (left.isnan() & right.isnan())


def differ(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    try:
        return torch.tensor(not torch.equal(left, right), device=CPU) if left.is_cpu else (left != right).any()
    except NotImplementedError:  # types with no arithmetic
        return differ(*(side.contiguous().view(-1).view(torch.uint8) for side in (left, right)))


def weighted_sum(terms: Terms) -> torch.Tensor:
    """In float64, with one op for each tensor. A number on the CPU goes with the tensors of any device."""
    numbers = sum(term * weight for term, weight in terms if isinstance(term, int | float))
    total = torch.tensor(numbers, dtype=torch.float64, device=CPU)
    for term, weight in terms:
        if isinstance(term, torch.Tensor):
            total = torch.add(total, term.double(), alpha=weight)
    return total


def _kernel_for(actual: torch.Tensor, expected: torch.Tensor) -> ratio.RatioKernel | None:
    serves = all(side.is_cuda and side.dtype in ratio.DTYPES for side in (actual, expected))
    return ratio.kernel_for(expected.device.index) if serves else None


def worst_exact_ratio(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """As `worst_ratio` where no error is allowed: 0 if the two are equal, and otherwise Inf or NaN."""
    if kernel := _kernel_for(actual, expected):
        return kernel(actual, expected, 0.0, 0.0, [])
    return torch.where(differ(actual, expected), math.inf, 0.0)


def worst_ratio(actual: torch.Tensor, expected: torch.Tensor, relative: float, terms: Terms) -> torch.Tensor:
    """The greatest `|actual - expected| / (relative * |expected| + weighted_sum(terms))`, or NaN.

    On a GPU, equal infinities count as 0.
    """
    if kernel := _kernel_for(actual, expected):
        tensors, floor = [], 0.0
        for term, weight in terms:
            if isinstance(term, torch.Tensor) and term.is_cuda:
                tensors.append((term if term.dtype in ratio.DTYPES else term.double(), weight))
            elif term is not None:
                floor += float(term) * weight
        return kernel(actual, expected, relative, floor, tensors)
    return largest((actual.double() - expected).div_(weighted_sum([*terms, (expected.abs(), relative)])))


def greatest(ratios: list[torch.Tensor]) -> float:
    """With one wait for the device. A NaN counts as infinite."""
    groups = ([ratio for ratio in ratios if ratio.is_cpu == is_cpu] for is_cpu in (True, False))
    values = [value for group in groups if group for value in torch.stack(group).tolist()]
    return math.inf if any(map(math.isnan, values)) else max(values, default=0.0)
