"""Giving a graph's definition the very random numbers that its compiled code drew.

Inductor draws one seed for each random op, in the graph's order, and its kernels derive their numbers from it. The ops
that it leaves to ATen, such as fused attention, draw from the generator. Both are seen as the compiled code runs.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch

from dispatchdbg import compiler_compat, torch_compat
from dispatchdbg.model import traits
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.generators import drawing_from, random_state
from dispatchdbg.ops.operator import operator_of
from dispatchdbg.regions import settings
from dispatchdbg.regions.interpreter import Mode, as_module, on_own_thread

_ATTENTION = traits.ATTENTION.split()
_SEEDS_FROM = -(2**63)  # the lower bound with which Inductor asks for seeds


class UnmatchedDraws(Exception):
    """The compiled code did not draw for the graph's random ops one by one."""


def _family(call: Call) -> str:
    return call.op.family.removesuffix("_functional").removesuffix("_like")


@dataclass
class _Drawn:
    """What one of ATen's random ops gave the compiled code."""

    family: str
    outputs: list[torch.Tensor]


@dataclass
class _AttentionDropout:
    """Fused attention keeps its mask to itself. `call` has the op's arguments, with zeros for values."""

    call: Call
    state: torch.Tensor | None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.call["query"].shape[:3], self.call["key"].shape[2])

    @cached_property
    def mask(self) -> torch.Tensor:
        """With equal scores, and values that are rows of an identity matrix, the result shows which weights stay."""
        value, columns = self.call["value"], []
        keys, width = value.shape[2:]
        for start in range(0, keys, width):
            rows = torch.arange(keys, device=value.device)[:, None] - start == torch.arange(width, device=value.device)
            with drawing_from(value.device, self.state):
                result = self.call.with_arguments(value=rows.to(value.dtype).expand_as(value).contiguous()).run()
            columns.append(result["0"] != 0)
        return torch.cat(columns, -1)[..., :keys]


class DrawLog(Mode):
    """Notes what compiled code draws while this mode is on."""

    def __init__(self) -> None:
        super().__init__()
        self.seeds: list[list[torch.Tensor]] = []  # a list for each way of naming a device, such as "cuda" and "cuda:0"
        self.calls: list[_Drawn | _AttentionDropout] = []
        self.has_own_generators = False  # whose state the code keeps from call to call, as it may for checkpointing

    def handle(self, call: Call, run: Callable[[], Any], generator: torch.Generator | None = None) -> Any:
        if not call.draws:
            return run()
        if call.op.family in _ATTENTION:
            zeros = call.map(lambda _, tensor: _zeros_like(tensor))
            state = generator.get_state() if generator else random_state(call["query"].device)
            self.calls.append(_AttentionDropout(zeros, state))
            return run()
        result = run()
        outputs = [tensor.clone() for tensor in call.outputs(result).values()]
        if call.get("low") == _SEEDS_FROM or call.op.base == "inductor_seeds":
            self.seeds.append([seed.clone() for seed in outputs[0].split(1)])
        else:
            self.calls.append(_Drawn(_family(call), outputs))
        return result

    def handle_higher_order(self, name: str, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        if "rng_state" not in name:
            return run()
        # Under checkpointing, such an op wraps one of ATen's, whose numbers the backward must draw again.
        wrapped, generator = operator_of(args[0]), kwargs.get("rng_state")
        call = Call(wrapped, wrapped.bind(args[1:], {key: kwargs[key] for key in kwargs if key != "rng_state"}))
        self.has_own_generators |= generator is not None
        if not call.draws or wrapped.family in _ATTENTION:
            return self.handle(call, run, generator)
        result = run()
        self.handle(call, lambda: result if generator else result[1])
        return result


class SeedsDrawn(Exception):
    """Ends a run under `SeedLog`."""


class SeedLog(DrawLog):
    """Stops the compiled code at its first draw, before any kernel can be given a random index."""

    def handle(self, call: Call, run: Callable[[], Any], generator: torch.Generator | None = None) -> Any:
        result = super().handle(call, run, generator)
        if call.draws:
            raise SeedsDrawn
        return result


def _zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    """With its strides, which may be 0 or padded for the kernel's sake."""
    extent = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.new_zeros(max(extent, 0)).as_strided(tensor.shape, tensor.stride())


class Draws:
    """Answers the random ops of one run of the definition, in order, from a log."""

    def __init__(self, log: DrawLog, mode: Mode) -> None:
        self._unused, self._seeds = list(map(deque, log.seeds)), dict[torch.device, deque[torch.Tensor]]()
        self._calls, self._mode = deque(log.calls), mode

    def finish(self) -> None:
        if self._calls or self._unused or any(self._seeds.values()):
            raise UnmatchedDraws

    def answer(self, call: Call, run: Callable[[], Any]) -> Any:
        head = self._calls[0] if self._calls else None
        if call.op.family in _ATTENTION:
            if not (isinstance(head, _AttentionDropout) and head.call.op is call.op):
                raise UnmatchedDraws
            with drawing_from(call["query"].device, self._calls.popleft().state):  # type: ignore[union-attr]
                return run()
        if call.op.family == "native_dropout":
            mask = self._mask(call["input"], call["p"], head)
            return call["input"] * mask * (1 / (1 - call["p"]) if call["p"] < 1 else 0), mask
        if isinstance(head, _Drawn) and head.family == _family(call):
            return self._as_drawn(call, run)
        if call.op.family in ("rand", "randn", "randint"):
            result = run()
            bounds = (call.get("low", 0), call["high"]) if call.op.family == "randint" else ()
            return result.copy_(self._from_seed(call.get("device", result.device), result, call.op.family, bounds))
        return self._decomposed(call, run)

    def _as_drawn(self, call: Call, run: Callable[[], Any]) -> Any:
        result, drawn = run(), self._calls.popleft()
        outputs: Outputs = call.outputs(result)
        assert isinstance(drawn, _Drawn)
        if [one.shape for one in outputs.values()] != [one.shape for one in drawn.outputs]:
            raise UnmatchedDraws
        for ours, theirs in zip(outputs.values(), drawn.outputs, strict=True):
            ours.copy_(theirs)
        return result

    def _mask(self, values: torch.Tensor, chance: float, head: _Drawn | _AttentionDropout | None) -> torch.Tensor:
        if isinstance(head, _Drawn) and head.family == "native_dropout" and head.outputs[1].shape == values.shape:
            self._calls.popleft()
            return head.outputs[1]
        # Attention that the program wrote out, or that has no fused kernel in float64, is fused in the compiled code.
        if isinstance(head, _AttentionDropout) and math.isclose(head.call["dropout_p"], chance, rel_tol=1e-6):
            batch, heads, *weights = head.shape
            if values.shape in ((batch, heads, *weights), (batch * heads, *weights)):
                self._calls.popleft()
                return head.mask.reshape(values.shape)
        if chance in (0, 1):
            return torch.full_like(values, not chance, dtype=torch.bool)
        with self._mode:
            return torch.rand_like(values, dtype=torch.float32) > chance

    def _decomposed(self, call: Call, run: Callable[[], Any]) -> Any:
        """Inductor's formula gives the values. Their dtype and strides are the op's own."""
        function = compiler_compat.select_decomp_table().get(call.op.func)
        keywords = {name: value for name, value in call.arguments.items() if call.op.parameters[name].kwarg_only}
        positional = [value for name, value in call.arguments.items() if name not in keywords]
        result = run()
        with self._mode:
            values = function(*positional, **keywords) if function else NotImplemented
        if not (torch.is_tensor(values) and torch.is_tensor(result)):
            raise UnmatchedDraws
        return result if values is result else result.copy_(values)

    def _from_seed(self, named: torch.device, like: torch.Tensor, kind: str, bounds: tuple[int, ...]) -> torch.Tensor:
        there = [at for at, seeds in enumerate(self._unused) if seeds[0].device == like.device]
        if named not in self._seeds and there:
            self._seeds[named] = self._unused.pop(there[0])
        if not self._seeds.get(named):
            raise UnmatchedDraws
        seed = self._seeds[named].popleft()
        with torch_compat.no_modes():
            (numbers,) = _generator(like.device, kind, bounds)(seed, max(like.numel(), 2))
        return torch.as_tensor(numbers)[: like.numel()].view(like.shape)


@cache
def _generator(device: torch.device, kind: str, bounds: tuple[int, ...]) -> Callable[..., Any]:
    """Inductor's own code for a seed's numbers. Each depends on the seed and on its flat position alone."""
    mode = compiler_compat.new_fake_mode()
    module = as_module(lambda seed, count: [compiler_compat.inductor_random(seed, count, kind, bounds)], 2, 1)

    def compile_it() -> Any:
        seed = mode.from_tensor(torch.zeros(1, dtype=torch.int64, device=device), static_shapes=True)
        with settings.compiler_set_to({"inductor.fallback_random": False}), compiler_compat.compiling_in(mode):
            return compiler_compat.BACKENDS["inductor"](module, [seed, compiler_compat.new_symbol(mode, "n", 1 << 16)])

    function: Callable[..., Any] = on_own_thread(compile_it)
    return function
