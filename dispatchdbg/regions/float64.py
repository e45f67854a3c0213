"""Running a region's graph in float64: exactly, or with each op rounding several times as coarsely as it may.

How far the rounded runs fall from the exact one measures what rounding can do to the region's results.
"""

import math
import random
from collections.abc import Callable
from typing import Any

import torch

from dispatchdbg.compiler_compat import tree_leaves, tree_map_only
from dispatchdbg.model.events import Access, Role
from dispatchdbg.model.graph import Node
from dispatchdbg.ops import dispatch, flags
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.chunks import blocks
from dispatchdbg.ops.operator import Operator
from dispatchdbg.ops.precision import Precision, is_inexact, roundings, roundoff, widened
from dispatchdbg.ops.registry import is_elementwise, rule_for
from dispatchdbg.regions import settings
from dispatchdbg.regions.draws import DrawLog
from dispatchdbg.regions.drift import relative_drifts
from dispatchdbg.regions.eager import EagerRun, NodeFacts, OpByOp, Place, Result, is_strided

# Pointwise ops that give the exact result wherever their dtype has it. A compiler may approximate any other.
_CORRECTLY_ROUNDED = frozenset(
    """add sub rsub mul addcmul abs sgn clamp clamp_min clamp_max maximum minimum fmax fmin hardtanh copysign
    _foreach_add _foreach_sub _foreach_mul""".split()  # noqa: SIM905
)
_CASTS = ("_to_copy", "copy", "clone")
_RUNS_WITHOUT_DRIFT = 4  # most results pass within these, and estimating a drift costs a sample of each sum's terms
_LOGS_OF_SUMS = ("logsumexp", "_log_softmax")


class Float64Run(OpByOp):
    """With no seed it is the exact run. Each seed rounds differently."""

    def __init__(self, eager: EagerRun, log: DrawLog | None, seed: int | None = None) -> None:
        super().__init__(eager.region, log)
        self._eager, self._seed = eager, seed
        on_device = flags.flags_for(self.region.device.type, None)
        self._flags = {name: value for name, value in self.region.graph.settings.items() if name in on_device}
        self._scale = random.Random(seed).uniform(0.5, 1)

    def results(self) -> Outputs:
        return self.evaluate(dtype_for=widened, changed=settings.without_autocast(self.region.graph.settings))

    def node_settings(self, node: Node) -> dict[str, Any]:
        return settings.without_autocast(node.settings)

    def call_traced(self, target: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        args, kwargs = tree_map_only(torch.dtype, widened, (args, kwargs))
        return target(*args, **kwargs)

    def call_node(self, node: Node, target: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        facts, op = self._eager.facts.get(id(node)), self.program.operator(node.op)
        if facts is None:  # rounding has chosen the other branch of a `cond`
            return self.call_traced(target, args, kwargs)
        if op and (op.role == Role.OPAQUE or rule_for(op).own_dtype or op.name == "aten.view.dtype"):
            result = self._in_own_dtypes(node, op, facts, args, kwargs)
        else:
            try:
                result = self.call_traced(target, *self._with_own_numbers(op, facts, args, kwargs))
            except (RuntimeError, NotImplementedError) as error:  # it has no kernel for float64
                if op is None or isinstance(error, torch.OutOfMemoryError):
                    raise
                result = self._in_own_dtypes(node, op, facts, args, kwargs)
        given = {item.untyped_storage() for item in tree_leaves([args, kwargs]) if is_strided(item)}
        wanted = iter(one for one in facts.results if one)
        return tree_map_only(is_strided, lambda tensor: _conformed(tensor, next(wanted), given), result)

    def _in_own_dtypes(
        self, node: Node, op: Operator, facts: NodeFacts, args: list[Any], kwargs: dict[str, Any]
    ) -> Any:
        dtypes, wide = iter(filter(None, facts.arguments)), Call(op, op.bind(tuple(args), kwargs))
        own_args, own_kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(next(dtypes)), (args, kwargs))
        with settings.applied({**self.region.graph.settings, **node.settings, "grad": torch.is_grad_enabled()}):
            result = op.func(*own_args, **own_kwargs)
        written = dict(Call(op, op.bind(tuple(own_args), own_kwargs)).tensors(Access.WRITE, Access.UPDATE))
        originals = {
            id(written[name]): tensor.copy_(written[name]) for name, tensor in wide.tensors() if name in written
        }
        return tree_map_only(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result)

    def _with_own_numbers(
        self, op: Operator | None, facts: NodeFacts, args: list[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """A kernel takes a Python number as float32, or rounds it to the tensor's dtype. A comparison shows which."""
        dtypes = [*facts.arguments, *(one.dtype for one in facts.results if one)]
        dtype = next((one.to_real() for one in dtypes if one and is_inexact(one)), torch.float64)
        if op is None or dtype == torch.float64:
            return args, kwargs
        if op.base == "rms_norm" and op.bind(tuple(args), kwargs).get("eps") is None:  # its default follows the dtype
            return [], op.bind(tuple(args), kwargs) | {"eps": torch.finfo(torch.float32).eps}
        if not (is_elementwise(op) or rule_for(op).exact):
            return args, kwargs
        dtype = dtype if (self._seed or 0) % 2 and dtype.itemsize > 1 else torch.float32

        def rounded(number: float) -> float:
            return _rounded_number(number, dtype)

        return tree_map_only(float, rounded, args), tree_map_only(float, rounded, kwargs)

    def run_op(self, place: Place, call: Call, run: Callable[[], Any]) -> Any:
        op, dtype = call.op, self._eager.coarsest.get((id(place.node), place.is_backward))
        if op.role == Role.ALLOCATE:
            return self._unwritten(run())
        rule = rule_for(op)
        if self._seed is None or op.role == Role.VIEW or dtype is None or (rule.exact and op.family not in _CASTS):
            return run()
        steps = rule.compared or rule.exact_tensors or call.get("rounding_mode")
        is_exact = bool(rule.exact or steps or op.family in _CORRECTLY_ROUNDED)
        precision = Precision.of(op, self._flags | place.node.settings)
        if is_exact or call.draws or op.role == Role.OPAQUE:
            result = run()
        else:
            result = self._run_on_rounded_inputs(call, dtype, precision)
            if self._seed > _RUNS_WITHOUT_DRIFT:
                self._drift(place, call, call.outputs(result), dtype, precision)
        for tensor in call.outputs(result).values():
            keeps_exact = (is_exact or not is_elementwise(op)) and tensor.dtype == widened(tensor.dtype)
            self._round(tensor, dtype, precision.unit(dtype), keeps_exact=keeps_exact)
        return result

    def after_higher_order(self, result: Any) -> Any:
        place = self.place("")
        if (
            self._seed is not None
            and place
            and (dtype := self._eager.coarsest.get((id(place.node), place.is_backward)))
        ):
            # Its inner ops are out of sight, and it may multiply matrices in TF32.
            unit = max(roundoff(dtype), Precision.of_any_op(self._flags).unit(dtype))
            for tensor in filter(torch.is_tensor, tree_leaves(result)):
                self._round(tensor, dtype, 4 * unit, keeps_exact=False)
        return result

    def _unwritten(self, tensor: torch.Tensor) -> torch.Tensor:
        """What the graph makes of memory that it never wrote differs between the runs, so anything is allowed there."""
        garbage = math.nan if is_inexact(tensor.dtype) else 1
        return tensor.fill_(0 if self._seed is None else garbage) if is_strided(tensor) else tensor

    def _run_on_rounded_inputs(self, call: Call, dtype: torch.dtype, precision: Precision) -> Any:
        """Roundings inside an op follow the size of its terms, which may cancel in the result."""
        inner = _accumulating(dtype)
        longest = max((max(tensor.shape, default=1) for _, tensor in call.tensors()), default=1)
        if len(tensors := list(call.tensors())) == 1:  # a reduction may run over several dimensions
            longest = tensors[0][1].numel()
        growth = 1.0 if is_elementwise(call.op) else max(math.sqrt(longest) / 16, 1)
        unit = max(precision.unit(inner), growth * precision.accumulator(inner))

        def shaken(name: str, tensor: torch.Tensor) -> torch.Tensor:
            if call.access(name) != Access.READ or not is_strided(tensor) or not tensor.is_floating_point():
                return tensor
            for (part,) in blocks(copy := tensor.clone()):  # sums of small integers are exact
                part += self._error(part, inner, unit).masked_fill_(part == part.round(), 0)
            return copy

        moved = call.map(shaken)
        return dispatch.call_faithfully(moved.op, **moved.arguments)

    def _drift(self, place: Place, call: Call, outputs: Outputs, dtype: torch.dtype, precision: Precision) -> None:
        inner, known = _accumulating(dtype), self._eager.drifts
        key = id(place.node), place.is_backward, call.op.name, *(tensor.shape for tensor in outputs.values())
        if key not in known:
            known[key] = relative_drifts(call, outputs, precision.accumulator(inner))
        for name, drift in known[key].items():
            tensor, unit = outputs[name], drift / roundings(drift)
            for (part,) in blocks(tensor) if tensor.is_floating_point() and 0 not in tensor.stride() else ():
                size = part.abs() + 1 if call.op.base in _LOGS_OF_SUMS else part  # a log's error is absolute
                part += self._error(size, inner, unit).masked_fill_(part == part.round(), 0)  # a count is exact

    def _error(self, values: torch.Tensor, dtype: torch.dtype, unit: float) -> torch.Tensor:
        """That of rounding to a grid which each seed shifts. Equal values err alike, as they do in a real kernel."""
        exponent = torch.frexp(values.double()).exponent
        least = math.frexp(torch.finfo(dtype).tiny)[1]
        spacing = torch.exp2(exponent.clamp_(least, 1023).double()).mul_(unit / self._scale)
        steps = values / spacing
        error = steps.round().sub_(steps).mul_(spacing).mul_(roundings(unit) * self._scale)
        return error.nan_to_num_(0.0, 0.0, 0.0).to(values.dtype)

    def _round(self, tensor: torch.Tensor, dtype: torch.dtype, unit: float, *, keeps_exact: bool) -> None:
        if not (is_strided(tensor) and is_inexact(tensor.dtype)) or 0 in tensor.stride() or tensor.itemsize == 1:
            return
        values = torch.view_as_real(tensor) if tensor.is_complex() and not tensor.is_conj() else tensor
        if values.is_complex():
            return
        for (part,) in blocks(values):
            error = self._error(part, dtype, unit)
            if keeps_exact and dtype != torch.float64:
                error.masked_fill_(part.to(dtype).to(part.dtype) == part, 0)
            elif keeps_exact:
                error.masked_fill_(part == part.round(), 0)
            part += error
            if dtype.itemsize > 1:  # the narrowest types saturate
                part.copy_(part.where(part.abs() <= torch.finfo(dtype).max, part * math.inf))


def _accumulating(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def _rounded_number(number: float, dtype: torch.dtype) -> float:
    if not math.isfinite(number) or not torch.finfo(dtype).tiny <= abs(number) <= torch.finfo(dtype).max:
        return number
    mantissa, exponent = math.frexp(number)
    return math.ldexp(round(mantissa / roundoff(dtype)) * roundoff(dtype), exponent)


def _conformed(tensor: torch.Tensor, own: Result, given: set[torch.UntypedStorage]) -> torch.Tensor:
    """Later views count on a result's strides, and later writes on its memory being its own."""
    wide = widened(own.dtype)
    is_copy = tensor.untyped_storage() not in given
    if not own.is_fresh and tensor.dtype == wide:
        return tensor
    if is_copy and tensor.dtype == wide and tensor.stride() == own.stride:
        return tensor
    if 0 in own.stride or not own.is_fresh:
        return tensor.to(wide, copy=True)
    return torch.empty_strided(tensor.shape, own.stride, dtype=wide, device=tensor.device).copy_(tensor)
