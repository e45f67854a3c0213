"""How far the reference moves when its inputs move by one rounding."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, TypeGuard

import torch

from dispatchdbg.model.events import Access
from dispatchdbg.ops import sparse
from dispatchdbg.ops.arithmetic import largest
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.operator import leaves
from dispatchdbg.ops.precision import is_inexact
from dispatchdbg.ops.reference import claims_for, dense, expected_outputs
from dispatchdbg.ops.registry import Claim, Claims, NoReference, rule_for

Sensitivity = dict[str, torch.Tensor]
_MayJump = Callable[[torch.Tensor, torch.Tensor], bool]  # whether a change of some values is worth a second nudge
MOST_DRAWS = 24
REACH = 1.5  # roundings, by which noise moves an input at most
_DRAWS_OF_A_BLOCK = 8
_FRONTS = (1 / 7, 3 / 7, 5 / 7)  # not halves and quarters, where terms that repeat would all have cancelled
_STEP = 8  # a nudge has crossed a step if it moves a result this many times as far as a second nudge does
_MOST_POOLING = 8  # an element borrows from its neighbours at most this multiple of its own sensitivity


def on_edge(name: str) -> str:
    """The key, in a Sensitivity, of where a nudge takes an output from finite to not, or back."""
    return f"{name} on edge"


def steps(name: str) -> tuple[str, str]:
    """The keys, in a Sensitivity, of how far an output jumps up and down where a nudge takes it over a step."""
    return f"{name} steps up", f"{name} steps down"


def _is_perturbed(call: Call, name: str, value: Any) -> bool:
    rule = rule_for(call.op)
    if name in rule.compared:
        return False
    if rule.exact_tensors and isinstance(value, torch.Tensor):
        return not value.dim() and is_inexact(value.dtype) and _is_perturbed(call, name, value.item())
    if isinstance(value, torch.Tensor):
        return is_inexact(value.dtype) and call.access(name) in (Access.READ, Access.UPDATE)
    return math.isfinite(abs(value)) and not (isinstance(value, float) and value.is_integer() and abs(value) <= 256)


def _claims_or_none(call: Call, outputs: Outputs) -> Claims:
    try:
        return claims_for(call, outputs)
    except NoReference:  # the nudge left the op's domain
        return {}


def _is_like(other: Claim | None, claim: Claim) -> TypeGuard[Claim]:
    return other is not None and other.expected.shape == other.actual.shape == claim.expected.shape


def _change(before: Claim, after: Claim) -> torch.Tensor:
    change = after.expected - before.expected
    change = change.abs() if change.is_complex() else change.abs_()
    if after.actual is not before.actual:
        change += (after.actual - before.actual).abs().nan_to_num(0.0, 0.0)
    return change


def _moved(
    base: Claims, nudged: Callable[[int], Call], outputs: Outputs, may_jump: _MayJump | None = None
) -> Sensitivity:
    """`nudged` gives the call after a number of equal nudges.

    A smooth result moves as far again with the second. One that does not has jumped, and the jump is kept apart:
    a kernel may land on the other side of a step, but not many steps away.
    """
    claims, sensitivity = _claims_or_none(nudged(1), outputs), Sensitivity()
    further = cache(lambda: _claims_or_none(nudged(2), outputs))
    for name, claim in base.items():
        if not _is_like(other := claims.get(name), claim):
            continue
        if not is_inexact(claim.expected.dtype):
            sensitivity |= _as_steps(name, other.expected.double() - claim.expected.double())
            continue
        change = _change(claim, other)
        if not bool(change.sum() < math.inf):
            sensitivity[on_edge(name)] = (other.expected.isfinite() != claim.expected.isfinite()).double()
            change.nan_to_num_(0.0, 0.0)
        sensitivity[name] = change
        is_plain = other.actual is claim.actual and not claim.expected.is_complex() and change.numel()
        if is_plain and may_jump and may_jump(change, claim.expected) and _is_like(last := further().get(name), claim):
            second = _change(other, last)
            if (jumped := change > _STEP * second).any():
                sensitivity[name] = second.where(jumped, change)
                sensitivity |= _as_steps(name, (other.expected - claim.expected).where(jumped, 0))
    return sensitivity


def _as_steps(name: str, jump: torch.Tensor) -> Sensitivity:
    return dict(zip(steps(name), (jump.clamp_min(0), (-jump).clamp_min(0)), strict=True))


def _any_moves_far(unit: float, change: torch.Tensor, expected: torch.Tensor) -> bool:
    return bool((change > expected.abs().mul_(_STEP * unit)).any())


def _moves_far_for_its_tensor(unit: float, change: torch.Tensor, expected: torch.Tensor) -> bool:
    """In any large tensor some sum cancels, and then moves by many roundings of itself."""
    if not math.isfinite(size := float(largest(expected))):
        size = float(expected.abs().nan_to_num_(0.0, 0.0).max())
    return float(change.max()) > _STEP**2 * unit * size


def combine(
    into: Sensitivity, more: Sensitivity, how: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
) -> Sensitivity:
    return {**into, **{name: how(into[name], value) if name in into else value for name, value in more.items()}}


def elementwise(call: Call, outputs: Outputs, base: Claims, units: dict[str, float]) -> Iterator[Sensitivity]:
    """Where each result depends on one element of each argument, nudging each both ways gives a sharp bound."""
    total: Sensitivity = {}
    for argument, value in call.arguments.items():
        numbers = (item for _, item in leaves(argument, value) if isinstance(item, torch.Tensor | float | complex))
        if not any(_is_perturbed(call, argument, item) for item in numbers):
            continue
        worst: Sensitivity = {}
        for sign in (1, -1):
            nudged = partial(_scaled, call, argument, sign * units[argument])
            worst = combine(
                worst, _moved(base, nudged, outputs, partial(_any_moves_far, units[argument])), torch.maximum
            )
        # Slopes add up. A step is the same one, whichever argument crosses it.
        total = combine(total, {name: value for name, value in worst.items() if name in base}, torch.add)
        total = combine(total, {name: value for name, value in worst.items() if name not in base}, torch.maximum)
        yield total


def _scaled(call: Call, argument: str, nudge: float, times: int) -> Call:
    factor = 1 + times * nudge

    def scale(name: str, value: Any) -> Any:
        if name != argument or not _is_perturbed(call, name, value):
            return value
        return sparse.map_values(value, lambda values: values * factor) if torch.is_tensor(value) else value * factor

    return call.map(scale, torch.Tensor | float | complex)


def by_noise(call: Call, outputs: Outputs, base: Claims, units: dict[str, float]) -> Iterator[Sensitivity]:
    """Ever better estimates from seeded noise. One draw may happen to leave an element still, so callers take more.

    A kernel that rounds partial sums moves their terms together. A rule's `blocks` are shapes of noise that do the same
    to the first argument.
    """
    device, rule = call.device, rule_for(call.op)
    generator = torch.Generator(device).manual_seed(0)
    origin = rule.origin(call) if rule.origin else 1

    def shaken(block: list[int] | None, state: torch.Tensor, times: int) -> Call:
        generator.set_state(state)
        return call.map(partial(shake, block, times), torch.Tensor | float)

    def shake(block: list[int] | None, times: int, name: str, value: Any) -> Any:
        if not _is_perturbed(call, name, value):
            return value

        def factors(shape: Sequence[int]) -> torch.Tensor:
            shape = block if block and value is call.first else shape
            noise, reach = torch.empty(shape, dtype=torch.float64, device=device), REACH * times * units[name]
            return noise.uniform_(-reach, reach, generator=generator).add_(1)

        if not isinstance(value, torch.Tensor):
            return value * factors(()).item()
        if name in rule.coordinates:
            return value + 4 * (factors(value.shape) - 1) * (origin + value.abs())
        return sparse.map_values(value, lambda values: (values * factors(values.shape)).to(values.dtype))

    worst: Sensitivity = {}
    may_jump = partial(_moves_far_for_its_tensor, max(units.values(), default=0.0))
    blocks = rule.blocks(call) if rule.blocks else []
    # Each kind of noise comes early, since callers stop at the first estimate that explains the error.
    for block in [None, *blocks, *[None] * (MOST_DRAWS - 1), *blocks * (_DRAWS_OF_A_BLOCK - 1)]:
        draw = partial(shaken, block, generator.get_state())
        worst = combine(worst, _moved(base, draw, outputs, may_jump), torch.maximum)
        yield {name: _pooled(sensitivity) if name in base else sensitivity for name, sensitivity in worst.items()}


def _pooled(sensitivity: torch.Tensor) -> torch.Tensor:
    """Raise elements that moved little by chance towards what their row and column suggest."""
    if sensitivity.numel() < 16:
        return sensitivity
    table = sensitivity.reshape(-1, sensitivity.shape[-1])
    columns = table.mean(0)
    mean = columns.mean()
    typical = mean if 1 in table.shape else table.mean(1, keepdim=True) * (columns / mean.clamp_min(1e-300))
    return typical.clamp(table, _MOST_POOLING * table).reshape(sensitivity.shape)


def squared(call: Call) -> Call:
    """For a sum of products, the call that adds up the squares of its terms."""

    def square(name: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return sparse.map_values(value, _squared_magnitude) if is_inexact(value.dtype) else value
        return abs(value) ** 2 if name in ("alpha", "beta") else value

    return call.map(square, torch.Tensor | int | float | complex)


def quick_norms(call: Call) -> Outputs | None:
    """For a sum of products of a half type, the 2-norms of its terms, in float32. A GPU convolves faster in that.

    None for other calls, where that may be the kernel under test. A norm is 0 where its square overflows.
    """
    if not all(tensor.is_floating_point() and tensor.itemsize == 2 for _, tensor in call.tensors()):
        return None
    squares = expected_outputs(squared(call.map(lambda _, tensor: tensor.float())))
    return {name: one.sqrt_().nan_to_num_(0.0, 0.0) for name, one in squares.items()}


def _squared_magnitude(values: torch.Tensor) -> torch.Tensor:
    return values.abs().square().to(values.dtype) if values.is_complex() else values.square()


def of_products(call: Call, base: Claims, unit: float) -> Iterator[Sensitivity]:
    """For sums of products, the op on squared inputs gives the size of the terms in one run.

    A rule's `spread` enlarges those squares where a fast algorithm works on other terms than the definition's.
    """
    sizes = expected_outputs(squared(call))
    sensitivity, spread = {}, rule_for(call.op).spread
    for name in base.keys() & sizes.keys():
        squares = dense(sizes[name]).abs().double()
        squares = spread(call, squares, unit) if spread else squares
        sensitivity[name] = squares.sqrt_().nan_to_num_(math.inf, math.inf).mul_(REACH * unit)
    yield sensitivity


def of_norms(call: Call, base: Claims, unit: float) -> Iterator[Sensitivity]:
    """The same for an op whose rule gives the 2-norm of each element's terms.

    `by_noise` finds more in the end, but needs many runs to get this far in every element of a large tensor.
    """
    if norms := rule_for(call.op).norms:
        yield {
            name: size.nan_to_num_(0.0, 0.0).mul_(REACH * unit) for name, size in norms(call).items() if name in base
        }


def of_partial_sums(call: Call, outputs: Outputs, base: Claims, units: dict[str, float]) -> Sensitivity:
    """Half a rounding of what a running total reaches on its way, beyond its end: much, where sorted terms cancel.

    The summed dimensions are not known, so the front of each is nudged against its back.
    """
    step = 1 / 8 if rule_for(call.op).products else 1 / 4  # both factors move
    slopes = {
        name: step * units[name]
        for name, value in call.arguments.items()
        if torch.is_tensor(value) and _is_perturbed(call, name, value) and not sparse.is_sparse(value)
    }

    def tilt(front: float, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name not in slopes:
            return tensor
        positions = (torch.arange(size, device=tensor.device) for size in tensor.shape)
        sides = [torch.where(at < front * len(at), 1.0, -1.0) for at in positions]
        slope = sum(side.double().view(-1, *[1] * back) for back, side in enumerate(reversed(sides)))
        return (tensor * (1 + slopes[name] * slope)).to(tensor.dtype)

    def tilted(front: float, _times: int) -> Call:
        return call.map(partial(tilt, front))

    worst: Sensitivity = {}
    for front in _FRONTS:
        worst = combine(worst, _moved(base, partial(tilted, front), outputs), torch.maximum)
    of_the_total = sum(size * call[name].dim() for name, size in slopes.items())
    return {
        name: (worst[name] - of_the_total * claim.expected.abs()).nan_to_num_(0.0).clamp_min_(0)
        for name, claim in base.items()
        if name in worst and is_inexact(claim.expected.dtype)
    }
