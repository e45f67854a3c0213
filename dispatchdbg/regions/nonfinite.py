"""Following NaN and Inf through ops as they run, back to the one that made them."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from dispatchdbg.model import traits
from dispatchdbg.model.events import Access, Role
from dispatchdbg.ops import reference
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.operator import leaves

_Place = TypeVar("_Place")


@dataclass
class Origin(Generic[_Place]):
    """An op that gave a NaN or an Inf which its inputs do not explain. `call` has copies of what it was given."""

    place: _Place
    call: Call
    name: str  # of the output
    output: torch.Tensor
    is_nan: bool
    from_mask: bool  # it was given a deliberate Inf
    order: int


def _has(tensor: torch.Tensor, test: Callable[[torch.Tensor], torch.Tensor]) -> bool:
    is_float = tensor.layout == torch.strided and (tensor.is_floating_point() or tensor.is_complex())
    return is_float and bool(test(tensor.float() if tensor.itemsize == 1 else tensor).any())


class NonFiniteTracker(Generic[_Place]):
    """Knows, for each storage that holds such a value, its origin. One with none came in, or is a mask."""

    def __init__(self) -> None:
        self._origins: weakref.WeakKeyDictionary[torch.UntypedStorage, Origin[_Place]] = weakref.WeakKeyDictionary()
        self._count = 0

    def origin_of(self, tensor: torch.Tensor) -> Origin[_Place] | None:
        return self._origins.get(tensor.untyped_storage()) if tensor.layout == torch.strided else None

    def moved(self, source: torch.Tensor, target: torch.Tensor) -> None:
        if origin := self.origin_of(source):
            self._origins[target.untyped_storage()] = origin

    def watch(
        self, place: _Place, call: Call, run: Callable[[], Any], outputs_of: Callable[[Any], Outputs] | None = None
    ) -> Any:
        if call.op.role in (Role.VIEW, Role.ALLOCATE):
            return run()
        read = [tensor for _, tensor in call.tensors(Access.READ, Access.UPDATE)]
        numbers = [item for _, item in leaves("", list(call.arguments.values())) if isinstance(item, float)]
        with_nan = [self.origin_of(tensor) for tensor in read if _has(tensor, torch.isnan)]
        with_nan += [None] * any(map(math.isnan, numbers))
        with_inf = [self.origin_of(tensor) for tensor in read if _has(tensor, torch.isinf)]
        with_inf += [None] * any(map(math.isinf, numbers))
        before = call.map(lambda name, tensor: tensor.clone() if call.access(name) == Access.UPDATE else tensor)
        result, self._count = run(), self._count + 1
        internal = reference.scratch_names(call) | set(map(str, traits.internal_outputs(call.op.name)))
        for name, output in (outputs_of or call.outputs)(result).items():
            is_nan = _has(output, torch.isnan)
            if name in internal or not (is_nan or _has(output, torch.isinf)):
                continue
            made = [origin for origin in (with_nan if is_nan and with_nan else with_inf) if origin]
            if made:
                self._origins[output.untyped_storage()] = min(made, key=lambda origin: origin.order)
            elif not (with_nan if is_nan else with_inf):
                kept = before.map(lambda _, tensor: tensor.clone())
                origin = Origin(place, kept, name, output.clone(), is_nan, bool(with_inf), self._count)
                self._origins[output.untyped_storage()] = origin
        return result
