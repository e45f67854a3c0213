"""The program's models and optimizers, and the tensors that they hold.

It refers to no tensor. A strong reference would keep memory alive, and a weak one breaks `swap_tensors`.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.optim import Optimizer

from dispatchdbg import torch_compat
from dispatchdbg.model.names import FROZEN, OPTIMIZED, Symbol, TensorRole
from dispatchdbg.record.hooks import variables


class Holder(NamedTuple):
    """A place that holds a tensor. `fetch` gives what is there now, and raises LookupError if the place is gone."""

    symbol: Symbol
    fetch: Callable[[], Any]


def _alive(owner: "weakref.ref[Any]") -> Any:
    if (value := owner()) is None:
        raise LookupError
    return value


def _in_module(module: "weakref.ref[Module]", table: str, key: str) -> Any:
    return getattr(module(), "__dict__", {})[table][key]


def _in_group(optimizer: "weakref.ref[Optimizer]", group: int, at: int) -> Any:
    return _alive(optimizer).param_groups[group]["params"][at]


def _in_state(optimizer: "weakref.ref[Optimizer]", group: int, at: int, key: object) -> Any:
    return _alive(optimizer).state.get(_in_group(optimizer, group, at), {})[key]


def _unwrapped(module: Module) -> Module:
    while True:
        children = torch_compat.children_of(module)
        is_parallel = isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel)
        if not (inner := [one for key, one in children if key in torch_compat.WRAPPED or is_parallel]):
            return module
        module = inner[0]


def _unregistered(module: Module) -> Iterator[tuple[str, Module]]:
    """Those in a plain list or dict, which `parameters()` misses, and so most optimizers too."""
    for key, value in list(vars(module).items()):
        if type(value) in (list, tuple, dict) and key[:1] != "_":
            yield from ((name, one) for name, one in variables.items_of(key, value) if issubclass(type(one), Module))


def _walk(root: Module) -> Iterator[tuple[str, Module]]:
    """As `named_modules`, without the names that wrappers add, and safe from a thread that changes the model.

    Then come the modules that it holds and did not register.
    """
    pending, seen = deque([("", root)]), set()
    while pending:
        prefix, module = pending.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield prefix, module
            children = reversed(torch_compat.children_of(module))
            pending += [(prefix + f"{key}." * (key not in torch_compat.WRAPPED), one) for key, one in children]
            pending.extendleft((f"{prefix}{key}.", one) for key, one in _unregistered(module))


def _parameters_of(root: Module) -> list[torch.Tensor]:
    tables = (torch_compat.tensors_of(module, torch_compat.PARAMETERS) for _, module in _walk(root))
    return [tensor for table in tables for _, tensor in table]


def gradient_of(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """`functional_call` puts other tensors in a module, and asking one of those for its gradient warns."""
    return tensor.grad if tensor is not None and tensor.is_leaf else None


class Models:
    """Knows each model by the variable that holds it, or else by its class."""

    def __init__(self) -> None:
        self._roots: weakref.WeakValueDictionary[str, Module] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._bare: dict[tuple[int, int, int], str] = {}  # by optimizer, group and position: those in no module
        self._paths: dict[int, tuple[weakref.ref[Module], str]] = {}  # by id, as of the last call of `holders`

    def path_of(self, module: Module) -> str:
        """Within its model. It is empty for a whole model, and for a module that is in none."""
        known, path = self._paths.get(id(module), (None, ""))
        return path if known and known() is module else ""

    def add_root(self, root: Module) -> bool:
        """For a module that was called from no other. Whether that gives new names."""
        wanted = set(map(id, _parameters_of(root)))
        if not wanted or wanted <= {id(one) for known in self._roots.values() for one in _parameters_of(known)}:
            return False
        self._adopt_holders_of(wanted, [*variables.on_stack(), ("self", root)])
        return True

    def add_those_with_gradients(self, held: list[tuple[str, Any]]) -> bool:
        """After a backward pass that reached no known parameter. Whether it reached those of any of these variables."""
        inside = (one for _, value in held if isinstance(value, Module) for one in _parameters_of(value))
        wanted = {id(one) for one in inside if gradient_of(one) is not None}
        self._adopt_holders_of(wanted, held if wanted else [])
        return bool(wanted)

    def add_optimizer(self, optimizer: Optimizer) -> bool:
        """Whether it is new."""
        if id(optimizer) in self._optimizers:
            return False
        self._optimizers[id(optimizer)] = optimizer
        self._bare = {place: name for place, name in self._bare.items() if place[0] != id(optimizer)}
        return True

    def _adopt_holders_of(self, wanted: set[int], held: list[tuple[str, Any]]) -> None:
        """The largest modules that have these parameters. A program may call only the parts of its model."""
        modules = [(name, _unwrapped(value)) for name, value in held if isinstance(value, Module)]
        owned = {id(module): set(map(id, _parameters_of(module))) for _, module in modules}
        for name, module in sorted(modules, key=lambda item: (-len(owned[id(item[1])]), item[0] == "self")):
            if wanted & owned[id(module)]:
                wanted = wanted - owned[id(module)]
                if not any(module is known for known in self._roots.values()):
                    name = type(module).__name__ if name == "self" else name
                    labels = itertools.chain([name], (f"{name}#{number}" for number in itertools.count(2)))
                    self._roots[next(label for label in labels if label not in self._roots)] = module

    def holders(self) -> list[Holder]:
        """A tensor that is in several places has its first name, as in `named_parameters`."""
        found = self._in_models()
        places = {id(tensor): place for place, tensor in self._optimized() if id(tensor) not in found}
        if not self._bare.keys() >= set(places.values()):
            held = variables.on_stack()  # a compiled function calls no module
            self._adopt_holders_of(set(places), held)
            found, called = self._in_models(), {id(value): name for name, value in reversed(held)}
            self._bare |= {place: called.get(key, "") for key, place in places.items() if place not in self._bare}
        states = []
        for (number, group, at), tensor in self._optimized():
            optimizer = self._optimizers[number]
            if id(tensor) not in found:
                given = optimizer.param_groups[group].get("param_names", ())[at : at + 1]
                name = next(iter(given), self._bare.get((number, group, at))) or f"param_groups[{group}][{at}]"
                symbol = Symbol(TensorRole.PARAMETER, "", str(name), "" if tensor.requires_grad else FROZEN)
                found[id(tensor)] = Holder(symbol, partial(_in_group, weakref.ref(optimizer), group, at))
            state, (owner, fetch) = optimizer.state.get(tensor), found[id(tensor)]
            found[id(tensor)] = Holder(owner._replace(key=owner.key or OPTIMIZED), fetch)
            for key, value in list(state.items()) if isinstance(state, dict) else ():
                if isinstance(value, torch.Tensor):
                    fetch = partial(_in_state, weakref.ref(optimizer), group, at, key)
                    states.append(Holder(owner._replace(role=TensorRole.STATE, key=str(key)), fetch))
        return [*found.values(), *states]

    def _optimized(self) -> list[tuple[tuple[int, int, int], torch.Tensor]]:
        return [
            ((number, group, at), tensor)
            for number, optimizer in list(self._optimizers.items())
            for group, settings in enumerate(getattr(optimizer, "param_groups", ()))
            for at, tensor in enumerate(settings["params"])
        ]

    def _in_models(self) -> dict[int, Holder]:
        found: dict[int, Holder] = {}
        walks = [(label, list(_walk(root))) for label, root in list(self._roots.items())]
        self._paths = {}
        for label, walk in sorted(walks, key=lambda item: -len(item[1])):  # one may have become part of another
            for prefix, module in walk:
                self._paths.setdefault(id(module), (weakref.ref(module), prefix[:-1]))
                for table, role in (
                    (torch_compat.PARAMETERS, TensorRole.PARAMETER),
                    (torch_compat.BUFFERS, TensorRole.BUFFER),
                ):
                    for key, tensor in torch_compat.tensors_of(module, table):
                        is_frozen = role == TensorRole.PARAMETER and not tensor.requires_grad
                        symbol = Symbol(role, label, prefix + key, FROZEN if is_frozen else "")
                        found.setdefault(
                            id(tensor), Holder(symbol, partial(_in_module, weakref.ref(module), table, key))
                        )
        return found
