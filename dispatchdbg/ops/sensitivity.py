"""How far the reference moves when its inputs move by one rounding."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from dispatchdbg.model.events import Access
from dispatchdbg.ops import sparse
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.precision import is_inexact
from dispatchdbg.ops.reference import claims_for, dense, expected_outputs
from dispatchdbg.ops.registry import Claims, NoReference, rule_for

Movement = dict[str, torch.Tensor]
MOST_DRAWS = 24
_DRAWS_OF_A_BLOCK = 8
_FRONTS = (1 / 7, 3 / 7, 5 / 7)  # not halves and quarters, where terms that repeat would all have cancelled
_MOST_POOLING = 8  # an element borrows from its neighbours at most this multiple of its own movement


def on_edge(name: str) -> str:
    """The key, in a Movement, of where a nudge takes an output from finite to not, or back."""
    return f"{name} on edge"


def _is_perturbed(call: Call, name: str, value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return is_inexact(value.dtype) and call.access(name) in (Access.READ, Access.UPDATE)
    return math.isfinite(abs(value)) and not (isinstance(value, float) and value.is_integer() and abs(value) <= 256)


def _moved(base: Claims, call: Call, outputs: Outputs) -> Movement:
    """For integers, 1 where a result changes."""
    try:
        claims = claims_for(call, outputs)
    except NoReference:  # the nudge left the op's domain
        return {}
    movement = {}
    for name, (actual, expected, *_) in base.items():
        other = claims.get(name)
        if other is None or other.expected.shape != expected.shape or other.actual.shape != expected.shape:
            continue
        if not is_inexact(expected.dtype):
            movement[name] = ((other.expected != expected) | (other.actual != actual)).double()
            continue
        change = (other.expected - expected).abs()
        if other.actual is not actual:
            change += (other.actual - actual).abs().nan_to_num(0.0, 0.0)
        if not bool(change.sum() < math.inf):
            movement[on_edge(name)] = (other.expected.isfinite() != expected.isfinite()).double()
        movement[name] = change.nan_to_num_(0.0, 0.0)
    return movement


def combine(into: Movement, more: Movement, how: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> Movement:
    return {**into, **{name: how(into[name], value) if name in into else value for name, value in more.items()}}


def elementwise(call: Call, outputs: Outputs, base: Claims, units: dict[str, float]) -> Iterator[Movement]:
    """Where each result depends on one element of each argument, nudging each both ways gives a sharp bound."""
    total: Movement = {}
    for argument in call.arguments:
        worst: Movement = {}
        for sign in (1, -1):
            nudged = _scaled(call, argument, 1 + sign * units[argument])
            if nudged is not None:
                worst = combine(worst, _moved(base, nudged, outputs), torch.maximum)
        if worst:
            total = combine(total, worst, torch.add)
            yield total


def _scaled(call: Call, argument: str, factor: float) -> Call | None:
    changed = False

    def scale(name: str, value: Any) -> Any:
        nonlocal changed
        if name != argument or not _is_perturbed(call, name, value):
            return value
        changed = True
        return sparse.map_values(value, lambda values: values * factor) if torch.is_tensor(value) else value * factor

    scaled = call.map(scale, torch.Tensor | float | complex)
    return scaled if changed else None


def by_noise(call: Call, outputs: Outputs, base: Claims, units: dict[str, float]) -> Iterator[Movement]:
    """Ever better estimates from seeded noise. One draw may happen to leave an element still, so callers take more.

    A kernel that rounds partial sums moves their terms together. A rule's `blocks` are shapes of noise that do the same
    to the first argument.
    """
    generator, rule = torch.Generator().manual_seed(0), rule_for(call.op)
    origin = rule.origin(call) if rule.origin else 1

    def shake(block: list[int] | None, name: str, value: Any) -> Any:
        if not _is_perturbed(call, name, value):
            return value

        def factors(shape: Sequence[int]) -> torch.Tensor:
            shape = block if block and value is call.first else shape
            noise = torch.empty(shape, dtype=torch.float64, device="cpu").uniform_(-1.5, 1.5, generator=generator)
            return noise.mul_(units[name]).add_(1)

        if not isinstance(value, torch.Tensor):
            return value * factors(()).item()
        if name in rule.coordinates:
            return value + 4 * (factors(value.shape) - 1) * (origin + value.abs())
        return sparse.map_values(value, lambda values: (values * factors(values.shape)).to(values.dtype))

    worst: Movement = {}
    blocks = rule.blocks(call) if rule.blocks else []
    for block in [None] * MOST_DRAWS + blocks * _DRAWS_OF_A_BLOCK:
        shaken = call.map(partial(shake, block), torch.Tensor | float)
        worst = combine(worst, _moved(base, shaken, outputs), torch.maximum)
        yield {name: _pooled(movement) if name in base else movement for name, movement in worst.items()}


def _pooled(movement: torch.Tensor) -> torch.Tensor:
    """Raise elements that moved little by chance towards what their row and column suggest."""
    if movement.numel() < 16:
        return movement
    table = movement.nan_to_num(0.0, 0.0).reshape(-1, movement.shape[-1])
    typical = table.mean(1, keepdim=True) * (table.mean(0) / table.mean().clamp_min(1e-300))
    if 1 in table.shape:
        typical = table.mean().expand(table.shape)
    return torch.maximum(movement, torch.minimum(typical.reshape(movement.shape), _MOST_POOLING * movement))


def of_products(call: Call, base: Claims, unit: float) -> Iterator[Movement]:
    """For sums of products, the op on squared inputs gives the size of the terms in one run.

    A rule's `spread` enlarges those squares where a fast algorithm works on other terms than the definition's.
    """

    def squared(name: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return (
                sparse.map_values(value, lambda x: x.abs().square().to(x.dtype)) if is_inexact(value.dtype) else value
            )
        return abs(value) ** 2 if name in ("alpha", "beta") else value

    sizes = expected_outputs(call.map(squared, torch.Tensor | int | float | complex))
    movement, spread = {}, rule_for(call.op).spread
    for name in base.keys() & sizes.keys():
        squares = dense(sizes[name]).abs().double()
        squares = spread(call, squares, unit) if spread else squares
        movement[name] = squares.sqrt().nan_to_num(math.inf, math.inf) * (1.5 * unit)
    yield movement


def of_partial_sums(call: Call, outputs: Outputs, base: Claims, units: dict[str, float]) -> Movement:
    """Half a rounding of what a running total reaches on its way, beyond its end: much, where sorted terms cancel.

    The summed dimensions are not known, so the front of each is nudged against its back.
    """
    step = 1 / 8 if rule_for(call.op).products else 1 / 4  # both factors move
    steps = {
        name: step * units[name]
        for name, value in call.arguments.items()
        if torch.is_tensor(value) and _is_perturbed(call, name, value) and not sparse.is_sparse(value)
    }

    def tilt(front: float, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name not in steps:
            return tensor
        sides = [torch.where(torch.arange(size, device="cpu") < front * size, 1.0, -1.0) for size in tensor.shape]
        slope = sum(side.double().view(-1, *[1] * back) for back, side in enumerate(reversed(sides)))
        return (tensor * (1 + steps[name] * slope)).to(tensor.dtype)

    worst: Movement = {}
    for front in _FRONTS:
        worst = combine(worst, _moved(base, call.map(partial(tilt, front)), outputs), torch.maximum)
    of_the_total = sum(size * call[name].dim() for name, size in steps.items())
    return {
        name: (worst[name] - of_the_total * claim.expected.abs()).nan_to_num_(0.0).clamp_min_(0)
        for name, claim in base.items()
        if name in worst and is_inexact(claim.expected.dtype)
    }
