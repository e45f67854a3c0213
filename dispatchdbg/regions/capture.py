"""Turning what dynamo captured, or a Python function, into a stored graph, by running it under a mode.

Ops are taken as the program calls them, above autograd. The stored graph then runs as the program does in eager mode,
and compiles to the code that the program got.
"""

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from dispatchdbg import compiler_compat, torch_compat
from dispatchdbg.compiler_compat import SYMBOLIC, FakeTensor, FakeTensorMode, tree_leaves, tree_map_only
from dispatchdbg.devices.base import own_work
from dispatchdbg.model.events import Access, Role
from dispatchdbg.model.graph import HIGHER_ORDER, Graph, Input, Node, Site, tagged
from dispatchdbg.ops import arguments, dispatch
from dispatchdbg.ops.arguments import Undecodable, dtype_name
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.operator import operator_of
from dispatchdbg.regions import settings, symbols
from dispatchdbg.regions.call import copies, with_autograd
from dispatchdbg.regions.interpreter import STORED_HIGHER_ORDER, Mode, on_own_thread
from dispatchdbg.torch_compat import DispatchKey

_ABOVE_US = (DispatchKey.AutogradFunctionality, DispatchKey.ADInplaceOrView)
_CHECKPOINTS = ("tag_activation_checkpoint", "wrap_activation_checkpoint")
# Higher-order ops that only call their body, and where its arguments begin among theirs.
_INLINED = {**dict.fromkeys((*_CHECKPOINTS, "wrap"), 1), "invoke_subgraph": 2}
# These act on autograd with no op, so a graph of ops would have another derivative than the program.
_ACTS_ON_AUTOGRAD = re.compile(r"dual_level|hook(?!s_)|trace_wrapped|^(requires_grad_|grad|backward)$")
_MOST_CONSTANT = 1 << 16  # elements


class _Effects(Mode):
    """Stands below autograd, where ops say truly what they write and whether they are random."""

    def __init__(self) -> None:
        super().__init__()
        self.written: set[torch.UntypedStorage] = set()
        self.has_drawn = False

    def handle(self, call: Call, run: Callable[[], Any]) -> Any:
        self.written.update(tensor.untyped_storage() for _, tensor in call.tensors(Access.WRITE, Access.UPDATE))
        self.has_drawn |= call.draws
        return run()


class _Tracer(torch_compat.TorchDispatchMode):
    """Builds one graph, or one body. A real tensor that it meets becomes a further input, and is kept in `captured`.

    With no fake mode, ops really run, on copies of those tensors.
    """

    def __init__(
        self, fake_mode: FakeTensorMode | None, locate: Callable[[], Site], outer: "_Tracer | None" = None
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph, self.fake_mode, self.locate = Graph(), fake_mode, locate
        self.root: _Tracer = outer.root if outer else self
        self.effects: _Effects = outer.effects if outer else _Effects()
        self.captured: list[torch.Tensor] = []
        self.entry = self.now = settings.current()
        self.checkpoint = 0
        self._values: dict[int, tuple[int, Any, Any]] = {}  # by id: the value's, the object, and its grad_fn
        self._stand_ins: dict[int, torch.Tensor] = {}  # by the id of a captured tensor
        self._copies: dict[Any, torch.Tensor] = {}
        self._count = 0
        self._inputs: list[Any] = []
        self._sites: dict[tuple[Any, ...], int] = {}
        self._bound: set[str] = set(outer._bound) if outer else set()

    def _define(self, item: Any) -> int:
        self._count += 1
        if torch.is_tensor(item):
            self._values[id(item)] = (self._count, item, item.grad_fn)
            if self.root.graph.device == "cpu" and not item.is_meta:
                self.root.graph.device = str(item.device)
        return self._count

    def add_input(self, example: Any) -> Any:
        if torch.is_tensor(example):
            is_plain = isinstance(example, FakeTensor) if self.fake_mode else type(example) is torch.Tensor
            if not is_plain or example.layout != torch.strided or example.is_nested:
                raise Undecodable("it takes a sparse or nested tensor, or a subclass such as DTensor")
            example = example.detach() if id(example) in self._values else example
            shape, stride = ([self._size(size) for size in sizes] for sizes in (example.shape, example.stride()))
            described = (dtype_name(example.dtype), str(example.device), shape, stride, example.requires_grad)
            self.graph.inputs.append(Input(self._define(example), *described, example.is_leaf))
        elif isinstance(example, (*SYMBOLIC, int, float)) or self is not self.root:
            number = self._size(example) if isinstance(example, (*SYMBOLIC, int, float)) else None
            self.graph.inputs.append(Input(self._define(example), number=number))
        else:
            raise Undecodable(f"it takes a {type(example).__name__}")
        self._inputs.append(example)
        return example

    def _size(self, number: Any) -> Any:
        if name := symbols.name_of(tree := symbols.encode(number)):
            self._bound.add(name)
            self.root.graph.hints.setdefault(name, compiler_compat.hint_of(number))
        return tree

    def _own(self, tensor: torch.Tensor) -> Any:
        if isinstance(tensor, FakeTensor) or id(tensor) in self._values:
            return tensor
        if self is not self.root:
            raise Undecodable("the body of a higher-order op holds a tensor")
        if id(tensor) not in self._stand_ins:
            with torch_compat.no_modes():
                stand_in = (
                    self.fake_mode.from_tensor(tensor, static_shapes=True) if self.fake_mode else self._copy(tensor)
                )
            self._stand_ins[id(tensor)] = self.add_input(stand_in)
            self.captured.append(tensor)
        return self._stand_ins[id(tensor)]

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        with _autograd(excluded=False):
            return with_autograd(copies([tensor], made=self._copies)[0], tensor.requires_grad, tensor.is_leaf)

    def encode(self, value: Any) -> Any:
        if isinstance(value, fx.GraphModule):
            self.graph.bodies.append(_body(value, self))
            return {"graph": len(self.graph.bodies) - 1}
        if isinstance(value, list | tuple):
            items = [self.encode(item) for item in value]
            return {"tuple": items} if isinstance(value, tuple) else items
        if isinstance(value, dict):
            return {"dict": {name: self.encode(item) for name, item in value.items()}}
        if torch.is_tensor(value):
            return {"tensor": self._value_of(self._own(value))}
        tree = symbols.encode(value) if isinstance(value, SYMBOLIC) else arguments.encode(value, id)
        if isinstance(tree, dict) and tree.keys() & {"opaque", "generator", "stream"}:
            raise Undecodable(f"an op in it takes a {type(value).__name__}")
        if not self._bound.issuperset(tagged(tree, "symbol")):
            raise Undecodable("it uses a dynamic size that none of its inputs has")
        return tree

    def _value_of(self, tensor: torch.Tensor) -> int:
        if id(tensor) not in self._values:
            raise Undecodable("it makes a tensor with no op")
        value, _, made_by = self._values[id(tensor)]
        is_custom = tensor.grad_fn is not made_by and isinstance(
            tensor.grad_fn, torch.autograd.function.BackwardCFunction
        )
        if is_custom and self.fake_mode:  # of a Python function, only the forward is compared
            raise Undecodable("it has an autograd.Function whose backward dynamo did not capture")
        return value

    def add_node(self, op: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        """`args` and `kwargs` are encoded."""
        site, sites = self.locate(), self.root.graph.sites
        number = self.root._sites.setdefault((site.module, *site.stack), len(sites))
        sites += [site] * (number == len(sites))
        results = [self._define(leaf) for leaf in tree_leaves(result)]
        node = Node(op, list(args), kwargs, results, number, settings.changes(self.now, self.entry))
        node.draws, node.checkpoint, self.effects.has_drawn = self.effects.has_drawn, self.checkpoint, False
        self.graph.nodes.append(node)
        self.bind(result)

    def bind(self, result: Any) -> None:
        """The last node gave this, which may hold symbols that depend on data, as the result of `nonzero` does."""
        node = self.graph.nodes[-1]
        for value, leaf in zip(node.results, tree_leaves(result), strict=True):
            places = [([value], leaf)]
            if torch.is_tensor(leaf):
                self._values[id(leaf)] = (value, leaf, leaf.grad_fn)
                places = [([value, dim], size) for dim, size in enumerate(leaf.shape)]
            for place, number in places:
                name = symbols.name_of(symbols.encode(number)) if isinstance(number, SYMBOLIC) else None
                if name and name not in self._bound:
                    node.binds[name] = place
                    self._size(number)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs, constant = operator_of(func), kwargs or {}, None
        if op.base in ("lift_fresh", "lift_fresh_copy") and not isinstance(args[0], FakeTensor):
            constant = [_constant(args[0])]
        else:
            args, kwargs = tree_map_only(torch.Tensor, self._own, (args, kwargs))
        is_query = op.role == Role.VIEW and not any("Tensor" in str(one.type) for one in op.schema.returns)
        if is_query and not op.base.startswith(("_assert_scalar", "sym_constrain")):
            return func(*args, **kwargs)
        if op.base in ("detach", "detach_") and self._is_new(args[0]):  # torch does this to what a factory returns
            result = func(*args, **kwargs)
            self._values[id(result)] = (self._values[id(args[0])][0], result, None)
            return result
        encoded = constant or [self.encode(item) for item in args], {n: self.encode(v) for n, v in kwargs.items()}
        with torch_compat.keys_of_outermost_call(), _autograd(excluded=False):
            result = func(*args, **kwargs)
        self.add_node("aten.lift_fresh_copy.default" if constant else op.name, *encoded, result)
        return result

    def _is_new(self, tensor: torch.Tensor) -> bool:
        last = self.graph.nodes[-1].results if self.graph.nodes else []
        return (
            [self._values.get(id(tensor), [None])[0]] == last
            and not tensor.requires_grad
            and torch_compat.base_of(tensor) is None
        )

    def tracing(self) -> contextlib.ExitStack:
        """With autograd's keys off, a composite op arrives whole."""
        stack = contextlib.ExitStack()
        dispatcher = compiler_compat.enable_python_dispatcher()
        for context in (
            self.fake_mode or contextlib.nullcontext(),
            dispatcher,
            self.effects,
            self,
            _autograd(excluded=True),
        ):
            stack.enter_context(context)
        return stack

    def has_made(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._values and all(tensor is not given for given in self._inputs)

    def finish(self, outputs: Any) -> Graph:
        self.graph.outputs = self.encode(outputs)
        self.graph.mutated = [
            position
            for position, example in enumerate(self._inputs)
            if torch.is_tensor(example) and example.untyped_storage() in self.effects.written
        ]
        return self.graph


def _autograd(*, excluded: bool) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    for key in _ABOVE_US:
        stack.enter_context(torch_compat.key_excluded(key, excluded))
    return stack


def _constant(tensor: torch.Tensor) -> dict[str, Any]:
    if tensor.numel() > _MOST_CONSTANT:
        raise Undecodable(f"it holds a constant of more than {_MOST_CONSTANT:,} elements")
    with dispatch.unobserved():
        values = arguments.encode(tensor.flatten().tolist(), id)
    layout = {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape), "device": str(tensor.device)}
    return {"constant": values, **layout}


class _Walk(fx.Interpreter):
    """Runs dynamo's nodes under a tracer. Each node knows its source line, and has a fake tensor as an example."""

    node: fx.Node | None = None  # that is running, in any walk of this thread's capture

    def __init__(self, module: fx.GraphModule, tracer: _Tracer, graph: fx.Graph | None = None) -> None:
        super().__init__(module, graph=graph)
        self._tracer, self.extra_traceback = tracer, False

    def run_node(self, n: fx.Node) -> Any:
        if n.op in ("placeholder", "output", "get_attr"):
            return super().run_node(n)
        tracer, example, name = self._tracer, n.meta.get("example_value"), getattr(n.target, "__name__", n.target)
        _Walk.node, tracer.now = n, settings.current()
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        if _ACTS_ON_AUTOGRAD.search(str(name)):
            raise Undecodable(f"it calls {name}")
        if isinstance(n.target, compiler_compat.HigherOrderOperator):
            return self._higher_order(n.target.name(), args, kwargs, example)
        if name in ("item", "_local_scalar_dense"):
            tracer.add_node("aten.item.default", [tracer.encode(args[0])], {}, example)
            return example
        if isinstance(example, SYMBOLIC):
            return example
        count = len(tracer.graph.nodes)
        with tracer.tracing():
            result = super().run_node(n)
        if n.meta.get("unbacked_bindings") and len(tracer.graph.nodes) > count:
            tracer.bind(example)  # only dynamo's own symbols have the bounds that later nodes count on
            return example
        return result

    def _higher_order(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], example: Any) -> Any:
        tracer, node = self._tracer, _Walk.node
        if name in _INLINED:
            outer = tracer.checkpoint
            tracer.checkpoint = outer or (len(tracer.graph.nodes) + 1) * (name in _CHECKPOINTS)
            result = _Walk(args[0], tracer).run(*args[_INLINED[name] :])
            tracer.checkpoint = outer
            return result
        if name not in STORED_HIGHER_ORDER:
            raise Undecodable("it launches a Triton kernel" if "triton" in name else f"it calls {HIGHER_ORDER}{name}")
        indexing = compiler_compat.TransformGetItemToIndex() if name == "flex_attention" else contextlib.nullcontext()
        with indexing:  # as flex attention traces its bodies
            encoded = [tracer.encode(item) for item in args], {key: tracer.encode(kwargs[key]) for key in kwargs}
        _Walk.node = node
        tracer.add_node(HIGHER_ORDER + name, *encoded, example)
        return example


def _placeholders(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def _body(module: fx.GraphModule, outer: _Tracer) -> Graph:
    tracer = _Tracer(outer.fake_mode, outer.locate, outer)
    examples = [tracer.add_input(node.meta.get("example_value")) for node in _placeholders(module.graph)]
    # A body with no grad mode of its own may write a parameter, as the forward of an autograd.Function does.
    with settings.applied({}):
        return tracer.finish(_Walk(module, tracer).run(*examples))


def from_dynamo(
    module: fx.GraphModule, graph: fx.Graph, given: Sequence[Any], locate: Callable[[fx.Node], Site]
) -> tuple[Graph, list[torch.Tensor]]:
    """The stored graph, and the tensors that follow dynamo's inputs. Raises Undecodable, or what an op raises."""
    examples = [node.meta.get("example_value", one) for node, one in zip(_placeholders(graph), given, strict=True)]
    everything = tree_leaves([examples, [node.meta.get("example_value") for node in graph.nodes]])
    fake_mode = next((item.fake_mode for item in everything if isinstance(item, FakeTensor)), None)
    if fake_mode is None:
        raise Undecodable("it does not come from torch.compile")
    entry = settings.current()

    def trace() -> tuple[Graph, list[torch.Tensor]]:
        with settings.applied(entry), compiler_compat.leaving_no_trace(fake_mode):
            tracer = _Tracer(fake_mode, lambda: locate(_Walk.node))  # type: ignore[arg-type]
            tracer.graph.settings = entry
            inputs = [tracer.add_input(example) for example in examples]
            return tracer.finish(list(_Walk(module, tracer, graph).run(*inputs))), tracer.captured

    # A graph's nodes enter autocast, vmap and more. On a thread of its own, none of that outlives a failure.
    return on_own_thread(trace)


def from_python(function: Callable[[], list[torch.Tensor]], locate: Callable[[], Site]) -> tuple[Graph, list[Any]]:
    """The graph of the ops that a function runs now, and the tensors that it takes. It works on copies of them."""

    def locate_and_note_settings() -> Site:
        with torch_compat.keys_of_outermost_call():  # autocast is off inside a handler
            tracer.now = settings.current()
        return locate()

    # The program's own hooks, such as those of checkpointing, must not hear of what this call saves.
    with settings.applied({}), own_work(), torch.autograd.graph.saved_tensors_hooks(lambda one: one, lambda one: one):
        tracer = _Tracer(None, locate_and_note_settings)
        tracer.graph.settings = tracer.entry
        with tracer.tracing(), compiler_compat.as_if_compiling():
            outputs = function()
        return tracer.finish([output for output in outputs if tracer.has_made(output)]), tracer.captured
