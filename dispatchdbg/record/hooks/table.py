"""Every function that a recording replaces, in one table. `dispatchdbg doctor` checks it against the installed torch.

A row names a function and the method of a hook class that runs in its place. That method gets the original function,
and then its arguments.
"""

import importlib
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from enum import Enum
from functools import partial, reduce
from types import ModuleType
from typing import Any, NamedTuple

import torch

from dispatchdbg.record.hooks.imports import when_imported
from dispatchdbg.record.hooks.patching import replaced
from dispatchdbg.torch_compat import (
    APPLYING_CLASS,
    CHECKPOINT_GENERATOR,
    COMPILES_UNDER_A_MODE,
    GUARDS_SEE_MODES,
    RELEASE,
)


class Group(Enum):
    """Patches that are installed together. The value says what is lost without one of them."""

    HOST_ACCESS = "some reads and writes of tensors outside the dispatcher are not seen"
    STORAGE_ADDRESS = "writes through a storage's address are not seen"
    CUDA_SYNC = "some waits for the GPU are not seen, and a race may be reported wrongly"
    GRAPHS = "CUDA graphs are not recorded"
    INDUCTOR = "the graphs of compiled regions are not stored"
    REGIONS = "compiled regions are not recorded"
    EAGER = "`cond` and its like may fail under `eager`"
    GUARDS = "a compiled function is compiled again on each call, and then runs eager"
    NO_COMPILER = "compiled functions run eager with no warning, and stay eager after the recording"
    TRITON = "Triton kernels are not recorded"
    NCCL = "exchanges between the GPUs of one process are not recorded"
    C10D = "a collective's result may be stored before it arrives, and a race on it may be reported wrongly"
    DISPATCHER = "the native recorder misses some custom ops, or records work that is not the program's"
    KERNELS = "a kernel that the program replaces may be its own reference"
    STORAGE_OBJECTS = "a weak reference to a storage may crash the program"
    NAMES = "the loss and the gradients have no names"
    AUTOGRAD = "custom backwards and recomputations are not compared with their forwards"
    THREADS = "other threads are not recorded"


class Patch(NamedTuple):
    """One function of torch that a recording replaces, and the name of the hook that wraps it."""

    module: str  # it is patched once the program has imported it
    function: str  # a dotted path from the module
    hook: str
    is_expected: bool = True  # False in a build or release of torch that has no such function, and so nothing to see
    passes_name: bool = False  # the hook gets the function's name first
    skipped_in_regions: bool = False  # Inductor calls the function for each kernel, and a stored graph says enough


def _each(module: str, functions: str, hook: str, is_expected: bool = True, passes_name: bool = False) -> list[Patch]:
    return [Patch(module, function, hook, is_expected, passes_name) for function in functions.split()]


_GENERATOR = "cell_contents"  # of a context manager: patching it there also reaches those who imported it by name
_CUDA = torch.backends.cuda.is_built()
_DISTRIBUTED = torch.distributed.is_available()
_NCCL = _CUDA and _DISTRIBUTED and torch.distributed.is_nccl_available()

PATCHES: dict[Group, list[Patch]] = {
    Group.HOST_ACCESS: [
        Patch("torch", "Tensor.data_ptr", "address_taken", skipped_in_regions=True),
        *_each("torch", "UntypedStorage._share_cuda_ UntypedStorage._byteswap", "storage_handed_over"),
        Patch("torch", "Tensor.const_data_ptr", "address_taken", RELEASE >= (2, 13)),
        *_each("torch", "Tensor.numpy Tensor.__dlpack__ Tensor.apply_ Tensor.map_ Tensor.map2_", "exported"),
        *_each("torch", "to_dlpack utils.dlpack.to_dlpack", "exported"),
        *_each("torch", "Tensor.tolist Tensor.__repr__ Tensor.__reduce_ex__", "read"),
        *_each("torch", "_sobol_engine_draw _sobol_engine_ff_ _sobol_engine_scramble_", "written_by_pointer"),
        *_each("torch", "_sobol_engine_initialize_state_ _saturate_weight_to_fp16", "written_by_pointer"),
    ],
    Group.STORAGE_ADDRESS: _each("torch", "UntypedStorage.data_ptr TypedStorage.data_ptr", "address_taken"),
    Group.CUDA_SYNC: [
        Patch("torch", "cuda.Event.record", "event_recorded"),
        *_each("torch", "cuda.Event.query Event.query", "event_polled"),
        *_each("torch", "cuda.Stream.query Stream.query", "stream_polled"),
        Patch("torch", "_C._cuda_emptyCache", "cache_emptied", _CUDA),
        Patch("torch", "_C._accelerator_emptyCache", "cache_emptied", _CUDA and RELEASE >= (2, 9)),
        Patch("torch", "distributed.Work.is_completed", "work_polled", _DISTRIBUTED),
    ],
    Group.GRAPHS: [
        Patch("torch", "cuda.CUDAGraph.capture_begin", "begin_capture"),
        Patch("torch", "cuda.CUDAGraph.capture_end", "end_capture"),
        Patch("torch", "cuda.CUDAGraph.replay", "replay"),
    ],
    Group.INDUCTOR: [
        Patch("torch._inductor.compile_fx", "compile_fx", "graph_compiled"),
        Patch("torch", "_TorchCompileWrapper.__call__", "other_back_end_called"),
    ],
    Group.REGIONS: [Patch("torch._inductor.output_code", "CompiledFxGraph.__call__", "graph_called")],
    Group.EAGER: [
        Patch("torch._higher_order_ops.utils", "_set_compilation_env", "with_dynamo"),
        # These import it by name.
        Patch("torch._higher_order_ops.cond", "_set_compilation_env", "with_dynamo", RELEASE < (2, 10)),
        Patch("torch._higher_order_ops.while_loop", "_set_compilation_env", "with_dynamo", RELEASE < (2, 11)),
        Patch("torch.nn.attention.flex_attention", "_set_compilation_env", "with_dynamo", RELEASE < (2, 11)),
    ],
    Group.GUARDS: [
        Patch("torch._dynamo.convert_frame", "_disable_current_modes", "compilation_began", GUARDS_SEE_MODES),
        Patch("torch._dynamo.guards", "CheckFunctionManager.__init__", "guards_built", GUARDS_SEE_MODES),
    ],
    Group.NO_COMPILER: [
        Patch("torch._dynamo.eval_frame", "_callback_from_stance", "compiler_entered", not COMPILES_UNDER_A_MODE)
    ],
    Group.TRITON: [
        Patch("triton.runtime.jit", "JITFunction.run", "kernel_launched"),
        Patch("triton.runtime.autotuner", "Autotuner.run", "tuned"),
        Patch("triton.runtime.autotuner", "Autotuner._bench", "config_timed"),
        Patch(
            "torch._inductor.runtime.triton_heuristics",
            "CachingAutotuner.run",
            "generated_kernel_launched",
            skipped_in_regions=True,
        ),
    ],
    Group.NCCL: [
        *_each("torch._C", "_nccl_all_reduce _nccl_reduce _nccl_broadcast", "exchange", _NCCL, passes_name=True),
        *_each("torch._C", "_nccl_all_gather _nccl_reduce_scatter", "exchange", _NCCL, passes_name=True),
        *_each("torch._C", "_broadcast _broadcast_out _broadcast_coalesced", "exchange", _CUDA, passes_name=True),
    ],
    Group.C10D: [
        Patch("torch", "distributed.Work.wait", "waited", _DISTRIBUTED),
        Patch("torch", "distributed.Work.is_completed", "polled", _DISTRIBUTED),
        Patch("torch", "distributed.Work.get_future", "future_taken", _DISTRIBUTED),
        *_each("torch", "distributed.Work.synchronize distributed.Work.boxed", "handed_over", False),
        *_each(
            "torch", "distributed.Work.get_future_result distributed.Work.block_current_stream", "handed_over", False
        ),
        Patch("torch", "_C.Future.wait", "future_waited"),
        Patch("torch", "_C.Future.done", "polled"),
        *_each("torch", "_C.Future.then _C.Future.add_done_callback", "callback_added"),
        Patch("torch", "_C._collect_all", "futures_collected"),
    ],
    Group.DISPATCHER: [
        Patch("torch._ops", "_get_packet", "op_looked_up"),
        Patch("torch.library", "Library.impl", "kernel_registered"),
        Patch("torch.utils._python_dispatch", f"_disable_current_modes.{_GENERATOR}", "modes_disabled"),
    ],
    Group.KERNELS: [Patch("torch.library", "Library.impl", "kernel_registered")],
    Group.STORAGE_OBJECTS: [Patch("torch", "Tensor.untyped_storage", "storage_taken")],
    Group.NAMES: [Patch("torch", "autograd._engine_run_backward", "backward_called")],
    Group.AUTOGRAD: [
        Patch("torch.autograd.function", f"{APPLYING_CLASS}.apply", "function_applied"),
        Patch("torch.autograd.function", "BackwardCFunction.apply", "backward_called"),
        Patch("torch.utils.checkpoint", CHECKPOINT_GENERATOR, "checkpointed"),
    ],
    Group.THREADS: [
        # `Thread.start` waits for this method, which calls `run` and handles what that raises.
        Patch("threading", "Thread._bootstrap_inner", "thread_started"),
        Patch("_thread", "start_new_thread", "raw_thread_started"),
    ],
}

threads_in_regions: set[int] = set()  # that are running a compiled region whose graph is stored


def install(group: Group, hooks: object, undo: ExitStack, missing: Callable[[str, str], None]) -> None:
    """Until `undo` closes. `missing` gets the name of a function that should be there and is not, and what is lost."""

    def apply(patch: Patch, module: ModuleType) -> None:
        owner, name = _owner(patch, module)
        if hasattr(owner, name):
            hook = getattr(hooks, patch.hook)
            exempt = threads_in_regions if patch.skipped_in_regions else ()
            undo.enter_context(replaced(owner, name, partial(hook, name) if patch.passes_name else hook, exempt))
        elif patch.is_expected:
            missing(f"{patch.module}.{patch.function}", group.value)

    for patch in PATCHES[group]:
        undo.enter_context(when_imported(patch.module, partial(apply, patch)))


def _owner(patch: Patch, module: ModuleType | None) -> tuple[Any, str]:
    *path, name = patch.function.split(".")
    owner: Any = reduce(lambda owner, part: getattr(owner, part, None), path, module)
    return next(iter(getattr(owner, "__closure__", None) or ()), None) if name == _GENERATOR else owner, name


def missing_functions() -> Iterator[str]:
    """Those that this torch should have and lacks. It imports every module of the table whose package is installed."""
    for patch in (patch for patches in PATCHES.values() for patch in patches if patch.is_expected):
        if importlib.util.find_spec(patch.module.partition(".")[0]):
            module = importlib.import_module(patch.module) if importlib.util.find_spec(patch.module) else None
            if not hasattr(*_owner(patch, module)):
                yield f"{patch.module}.{patch.function}"


def main() -> None:
    print(*missing_functions())
