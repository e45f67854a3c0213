"""Every private name of torch's compiler that the package calls, once. `torch_compat` has the rest of torch.

Importing this imports Inductor, which takes seconds. So it is imported only where a program has compiled something.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FrameType
from typing import Any

import torch
import torch.fx.traceback
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._dynamo import eval_frame, symbolic_convert, utils
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex as TransformGetItemToIndex
from torch._dynamo.backends.debugging import boxed_nop
from torch._dynamo.source import LocalSource
from torch._functorch import config as aot_config
from torch._functorch.aot_autograd import aot_module_simplified
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext, tracing
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor import compile_fx, inductor_prims
from torch._inductor import config as inductor_config
from torch._inductor.decomposition import select_decomp_table as select_decomp_table
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils.checkpoint import CheckpointPolicy

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
HigherOrderOperator = torch._ops.HigherOrderOperator
CONFIGS: dict[str, Any] = {"inductor": inductor_config, "aot": aot_config}
CONFIG_MODULES = {"inductor": "torch._inductor.config", "aot": "torch._functorch.config"}


def options_of(config: Any) -> dict[str, Any]:
    """Unlike `get_config_copy`, it copies nothing: an option may hold any object of the program's."""
    return {name: getattr(config, name) for name, entry in config._config.items() if not entry.hide}


def default_of(config: Any, name: str) -> Any:
    return config._config[name].default


def expression_of(number: Any) -> Any:
    """Compiling may have specialized a float with no guard. The definition keeps it a symbol."""
    return number.node._expr if isinstance(number, torch.SymFloat) else number.node.expr


def hint_of(number: Any) -> Any:
    return number.node.hint if number.node.has_hint() else None


def higher_order_op(name: str) -> Any:
    return torch._ops._higher_order_ops[name]


@contextlib.contextmanager
def leaving_no_trace(fake_mode: FakeTensorMode) -> Iterator[None]:
    """Work on dynamo's fake tensors that must add no guard and no symbol to the compilation."""
    with contextlib.ExitStack() as stack:
        if shapes := fake_mode.shape_env:
            stack.enter_context(shapes.suppress_guards())
            stack.enter_context(shapes.ignore_fresh_unbacked_symbols())
        yield


def mark_for_recomputation(checkpoint: int) -> None:
    """Tag the ops that AOT autograd traces next, as activation checkpointing does. 0 ends that."""
    meta = torch.fx.traceback.get_current_meta()
    tags = {"recompute": CheckpointPolicy.PREFER_RECOMPUTE, "ac_graph_id": checkpoint}
    for name, tag in tags.items():
        if checkpoint:
            meta[name] = tag
        else:
            meta.pop(name, None)


def new_fake_mode() -> FakeTensorMode:
    return FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)


def new_symbol(fake_mode: FakeTensorMode, name: str, hint: float) -> Any:
    shapes, source = fake_mode.shape_env, LocalSource(name)
    assert shapes is not None
    if isinstance(hint, float):
        symbol = shapes.create_unspecified_symbol(hint, source, DimDynamic.DYNAMIC)
        return shapes.create_symfloatnode(symbol, hint=hint, source=source)
    create = shapes.create_symbol if hint > 1 else shapes.create_unspecified_symbol
    return shapes.create_symintnode(create(hint, source, DimDynamic.DYNAMIC), hint=hint, source=source)


def guards_hold(fake_mode: FakeTensorMode, values: list[tuple[Any, Any]]) -> bool:
    """Whether what was compiled under this mode is valid when each symbol has the value beside it."""
    assert fake_mode.shape_env is not None
    given = {symbol.node._expr: value for symbol, value in values if isinstance(symbol, SYMBOLIC)}
    return all(guard.expr.subs(given) == True for guard in fake_mode.shape_env.guards)  # noqa: E712  it may stay symbolic


def _with_aot_autograd(module: torch.fx.GraphModule, inputs: list[Any], *, decomposes: bool) -> Any:
    with enable_python_dispatcher():
        return aot_module_simplified(
            module,
            inputs,
            boxed_nop,  # type: ignore[arg-type]
            partition_fn=min_cut_rematerialization_partition,
            decompositions=select_decomp_table() if decomposes else None,
            keep_inference_input_mutations=True,
        )


# By the names that `torch.compile` knows them by. Each goes one stage further than the one before.
BACKENDS: dict[str, Callable[[torch.fx.GraphModule, list[Any]], Any]] = {
    "aot_eager": partial(_with_aot_autograd, decomposes=False),
    "aot_eager_decomp_partition": partial(_with_aot_autograd, decomposes=True),
    "inductor": getattr(compile_fx.compile_fx, "__wrapped__", compile_fx.compile_fx),
}


def compiling_in(fake_mode: FakeTensorMode) -> contextlib.AbstractContextManager[Any]:
    return tracing(TracingContext(fake_mode))


def inductor_random(seeds: torch.Tensor, count: int, kind: str, bounds: tuple[int, ...]) -> torch.Tensor:
    """To be compiled: the numbers that Inductor's kernels draw from the first seed."""
    seed = inductor_prims.lookup_seed(seeds, 0)
    drawn = inductor_prims.randint(*bounds, [count], seed) if bounds else inductor_prims.random([count], seed, kind)
    assert isinstance(drawn, torch.Tensor)
    return drawn


def written_by_kernel(kernel: Any, arguments: dict[str, Any]) -> set[str]:
    """The tensors that a Triton kernel stores to, from its intermediate code. All of them, if that cannot be read."""
    given = {
        name: torch.empty(2, dtype=one.dtype, device="cpu") if torch.is_tensor(one) else one
        for name, one in arguments.items()
    }
    was_off, triton_kernel_wrap.log.disabled = triton_kernel_wrap.log.disabled, True
    try:
        if hasattr(triton_kernel_wrap, "identify_mutated_tensors"):
            return set(triton_kernel_wrap.identify_mutated_tensors(kernel, given, {}))
        return {one.name for one in triton_kernel_wrap.identify_accessed_tensors(kernel, given, {}).read_writes.writes}
    finally:
        triton_kernel_wrap.log.disabled = was_off


def is_compiling_a_frame() -> bool:
    """Whether dynamo, and not an export or the program itself, has called the compiler."""
    frame = getattr(symbolic_convert.tls, "current_tx", None)
    return frame is not None and not frame.output.export


def is_whole_graph_of_frame(graph: torch.fx.Graph) -> bool:
    return graph is symbolic_convert.InstructionTranslator.current_tx().output.graph


def frame_being_compiled() -> tuple[CodeType, str | None]:
    """The code that dynamo is compiling, and why it may have effects besides those of its graph."""
    frame = symbolic_convert.InstructionTranslator.current_tx()
    output = frame.output
    if output.compile_subgraph_reason.graph_break:
        return frame.f_code, "it has a graph break"
    if frame.symbolic_torch_function_state.mode_stack:  # dynamo takes them off the stack around the graph
        return frame.f_code, "it runs under a TorchFunctionMode"
    effects = output.side_effects
    changes_objects = any(variable.source for variable in effects._get_modified_vars())
    if changes_objects or effects.tensor_hooks or output.random_calls or frame.debug_locals:
        return frame.f_code, "it has side effects"
    return frame.f_code, None


def compiled_frame(code: CodeType) -> FrameType | None:
    """The innermost frame that runs what dynamo made of this code."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and utils.orig_code_map.get(frame.f_code) is not code:
        frame = frame.f_back
    return frame


@contextlib.contextmanager
def as_if_compiling() -> Iterator[None]:
    """Python code then takes the branches that dynamo saw, and the compiled functions that it calls run eager."""
    was_compiling, stance = torch.compiler._is_compiling_flag, eval_frame._stance
    torch.compiler._is_compiling_flag, eval_frame._stance = True, eval_frame.DynamoStance("force_eager")
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag, eval_frame._stance = was_compiling, stance
