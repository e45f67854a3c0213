"""An op together with its arguments."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from dispatchdbg.model.events import Access
from dispatchdbg.ops.operator import Operator, leaves

Outputs = dict[str, torch.Tensor]
CPU = torch.device("cpu")
_LISTS = (list, tuple)
_MAY_HOLD_TENSORS = (*_LISTS, torch.Tensor)


@dataclass(frozen=True)
class Part:
    """What a piece of a large call must know of the whole."""

    shapes: Mapping[str, torch.Size]  # of the whole call's arguments
    start: int = 0  # along the axis that was cut
    scale: torch.Tensor | float = 0.0  # the size of the terms that came before it, whose roundings it inherits
    terms: int = 0  # how many those are
    neighbours: float = 0.0  # the size of other pieces' terms, where a kernel mixes their roundings with its own
    claims: "Callable[[Call, Outputs], Any] | None" = None  # in place of the rule's, if the op cannot compute the piece


@dataclass(frozen=True)
class Call:
    op: Operator
    arguments: dict[str, Any]  # by name; those left at their defaults may be missing
    through: Callable[..., Any] | None = None  # runs in place of the op
    autocast: tuple[str, torch.dtype] | None = None  # a device type, and the dtype of the ops that this op calls there
    part: Part | None = None  # if it is a piece of a larger call

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name] if name in self.arguments else self.op.parameters[name].default_value

    def get(self, name: str, default: Any = None) -> Any:
        """For rules that serve several overloads, which do not all have the argument."""
        value = self[name] if name in self.op.parameters else None
        return default if value is None else value

    @property
    def first(self) -> Any:
        return self[next(iter(self.op.parameters))]

    @property
    def device(self) -> torch.device:
        """Where its work runs. A tensor on the CPU may be an operand of any device's op."""
        given = [tensor.device for _, tensor in self.tensors()]
        asked = [value for value in self.arguments.values() if isinstance(value, torch.device)]
        return next((device for device in (*given, *asked) if device.type != "cpu"), CPU)

    @property
    def indexed_device(self) -> torch.device:
        """As a tensor names it. A factory may be given plain "cuda"."""
        device = self.device
        return torch.empty(0, device=device).device if device.index is None and device.type != "cpu" else device

    def signature(self) -> Hashable:
        """What chooses its kernel and that kernel's path: layouts and options, but no value and no float."""
        return self.op.name, *((name, _signature(value)) for name, value in self.arguments.items())

    def access(self, name: str) -> Access:
        return self.op.access(name, self.arguments)

    def tensors(self, *accesses: Access) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensor arguments with one of these accesses, or all of them."""
        for name, value in self.arguments.items():
            if not isinstance(value, _MAY_HOLD_TENSORS) or (accesses and self.access(name) not in accesses):
                continue
            if isinstance(value, torch.Tensor):
                yield name, value
            else:
                yield from ((leaf, item) for leaf, item in leaves(name, value) if isinstance(item, torch.Tensor))

    def with_arguments(self, /, **changed: Any) -> Self:
        return self._with({**self.arguments, **changed})

    def _with(self, arguments: dict[str, Any]) -> Self:
        """Several times as quick as `replace`, and each piece of a call needs a dozen."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), arguments=arguments)
        return copy

    def map(self, change: Callable[[str, Any], Any], kind: Any = torch.Tensor) -> Self:
        """Change each value of a kind, in lists too. `change` gets the argument's name and the value."""
        return self._with({name: _mapped(change, kind, name, value) for name, value in self.arguments.items()})

    def map_leaves(self, change: Callable[[str, torch.Tensor], torch.Tensor]) -> Self:
        """As `map`, but a tensor in a list goes by its own name, such as `self[2]`."""
        return self._with({name: _mapped_leaves(change, name, one) for name, one in self.arguments.items()})

    @property
    def draws(self) -> bool:
        """Attention and RNNs are tagged as random even with no dropout."""
        return self.op.random and bool(self.get("dropout_p", self.get("dropout", 1))) and bool(self.get("train", True))

    def run(self) -> Outputs:
        if self.autocast:
            with torch.autocast(*self.autocast, cache_enabled=False):
                return replace(self, autocast=None).run()
        if self.through is None:
            return self.outputs(self.op.func(**self.arguments))
        keywords = {name: value for name, value in self.arguments.items() if self.op.parameters[name].kwarg_only}
        positional = [self[name] for name, parameter in self.op.parameters.items() if not parameter.kwarg_only]
        return self.outputs(self.through(*positional, **keywords))

    def run_on_copies(self) -> Outputs:
        """Leave the arguments as they are, even if the op mutates them."""
        written = (Access.WRITE, Access.UPDATE)
        return self.map(lambda name, tensor: tensor.clone() if self.access(name) in written else tensor).run()

    def outputs(self, result: Any) -> Outputs:
        """Mutated arguments and results by name. A Python number counts as a tensor."""
        outputs = dict(self.tensors(Access.WRITE, Access.UPDATE))
        for name, value in self.op.results(result):
            if isinstance(value, torch.Tensor):
                outputs[name] = value
            elif isinstance(value, bool | int | float | complex):
                outputs[name] = torch.tensor(value, dtype=_number_dtype(value), device="cpu")
        return outputs

    def result_names(self) -> list[str]:
        """What the op's results are called in `outputs`: by position, or by the `out` argument that receives each."""
        outs = [name for name, parameter in self.op.parameters.items() if parameter.is_out]
        if not outs and self.op.is_in_place:
            return [next(iter(self.op.parameters))]
        return outs or [str(position) for position in range(len(self.op.schema.returns))]


# A closure that calls itself is a cycle, which would keep tensors alive until Python's next collection.
def _mapped(change: Callable[[str, Any], Any], kind: Any, name: str, value: Any) -> Any:
    if isinstance(value, _LISTS):
        return [_mapped(change, kind, name, item) for item in value]
    return change(name, value) if isinstance(value, kind) else value


def _mapped_leaves(change: Callable[[str, torch.Tensor], torch.Tensor], name: str, value: Any) -> Any:
    if isinstance(value, _LISTS):
        return [_mapped_leaves(change, f"{name}[{position}]", item) for position, item in enumerate(value)]
    return change(name, value) if isinstance(value, torch.Tensor) else value


def _signature(value: Any) -> Hashable:
    if isinstance(value, _LISTS):
        return tuple(map(_signature, value))
    if isinstance(value, torch.Tensor):
        is_strided = value.layout == torch.strided and not value.is_nested
        return (value.dtype, value.device, *((value.shape, value.stride()) if is_strided else ()))
    is_option = isinstance(value, int | str | torch.dtype | torch.memory_format | None)
    return value if is_option else type(value).__name__


def _number_dtype(value: complex) -> torch.dtype:
    if isinstance(value, int):
        return torch.bool if isinstance(value, bool) else torch.int64 if value < 2**63 else torch.uint64
    return torch.float64 if isinstance(value, float) else torch.complex128
