"""Every private name of torch that the package calls, once. What it replaces in torch is in `record/hooks/table.py`.

A name that differs between releases is adapted here and nowhere else. Most are plain aliases, since the recorder calls
them for every op.
"""

import inspect
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch._C import DispatchKey as DispatchKey
from torch._C import DispatchKeySet as DispatchKeySet
from torch._C._dynamo import eval_frame
from torch._decomp import decomposition_table as decomposition_table
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from dispatchdbg.model.version import release_of

RELEASE = release_of(torch.__version__)
COMPILES_UNDER_A_MODE = RELEASE >= (2, 9)  # before, dynamo skips a function that it meets under a mode, for good
GUARDS_SEE_MODES = RELEASE == (2, 9)  # dynamo builds guards with modes off, and then they fail under any mode
HANDS_OUT_KERNELS = RELEASE >= (2, 9)
STORAGES_LINGER = RELEASE < (2, 10)  # a storage's Python object outlives it, for as long as C++ has a weak pointer

_C: Any = torch._C
_Guard = Callable[..., AbstractContextManager[Any]]


def _in_cuda_builds(name: str) -> Any:
    """None in other builds, where nothing calls it."""
    return getattr(_C, name, None)


# Operators and their kernels
registered_op_names: Callable[[], list[str]] = _C._dispatch_get_all_op_names
has_kernel: Callable[[str, DispatchKey], bool] = _C._dispatch_has_kernel_for_dispatch_key
scoped_library: _Guard = torch.library._scoped_library


def computed_kernel(name: str, key: DispatchKey) -> Any:
    """The kernel that a call would reach now. Raises RuntimeError if there is none to be had."""
    if not HANDS_OUT_KERNELS:
        raise RuntimeError("this torch does not hand out its kernels")
    return _C._dispatch_get_computed_kernel_for_dispatch_key(name, key)


def python_kernels() -> set[str]:
    """Those that `torch.library` has registered, as NAMESPACE/OP/KEY."""
    return torch.library._impls


def schema_of(op: Any) -> torch.FunctionSchema:
    schema: torch.FunctionSchema = op._schema
    return schema


def qualified_name(op: Any) -> str | None:
    """Of an overload, of all of an op's overloads, or of what `torch.library.custom_op` returns."""
    if isinstance(op, OpOverload):
        return schema_of(op).name
    return getattr(op, "_qualified_op_name", None) or getattr(op, "_qualname", None)


def entry_point(op: Any) -> Callable[..., Any]:
    """What calling the op calls, which saves a Python frame."""
    entry: Callable[..., Any] = op._op if type(op) is OpOverload else op
    return entry


def call_kernel(op: Any, key: DispatchKey, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op._op_dk(key, *args, **kwargs)


def call_on_cpu(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Its CPU kernel, with autograd still on for the ops that the kernel calls."""
    return op.redispatch(DispatchKeySet(DispatchKey.CPU), *args, **kwargs)


# Dispatch keys
TRACER_KEY: DispatchKey = _C._dispatch_key_parse("Tracer")
keys_of: Callable[[torch.Tensor], DispatchKeySet] = _C._dispatch_keys
keys_below: Callable[[DispatchKey], DispatchKeySet] = _C._dispatch_keyset_full_after
included_keys: Callable[[], DispatchKeySet] = _C._dispatch_tls_local_include_set
excluded_keys: Callable[[], DispatchKeySet] = _C._dispatch_tls_local_exclude_set
key_excluded: _Guard = _C._SetExcludeDispatchKeyGuard
keys_forced: _Guard = _C._ForceDispatchKeyGuard
keys_of_outermost_call: _Guard = _C._RestorePythonTLSSnapshot
no_autocast: _Guard = _C._DisableAutocast
no_torch_function: _Guard = _C.DisableTorchFunction
no_torch_dispatch: _Guard = _C._DisableTorchDispatch

# Dispatch modes, which are per thread
mode_stack: Callable[[], list[Any]] = _python_dispatch._get_current_dispatch_mode_stack
mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
push_mode: Callable[[Any], None] = _C._push_on_torch_dispatch_stack
pop_mode: Callable[[], Any] = partial(_C._pop_torch_dispatch_stack, None)
no_modes: _Guard = _python_dispatch._disable_current_modes
TRACING_TENSORS = (FakeTensor, FunctionalTensor)


def is_tracing() -> bool:
    """Whether torch is working out a graph, as export and the compiler do, on tensors that hold no values."""
    keys = (_C._TorchDispatchModeKey.FAKE, _C._TorchDispatchModeKey.FUNCTIONAL)
    return any(_C._get_dispatch_mode(key) is not None for key in keys)


def is_transforming() -> bool:
    """Whether tensors may be stand-ins: those of a tracer, or of `torch.func`."""
    return is_tracing() or _C._is_tracing() or bool(_C._are_functorch_transforms_active())


def hide_from_dynamo(function: Any, *, with_callees: bool = True) -> None:
    """Dynamo would otherwise compile it, and what it calls, when it runs inside a compiled function."""
    if RELEASE < (2, 7):
        _C._dynamo.eval_frame.skip_code(function.__code__)
        return
    skip = eval_frame._FrameAction.SKIP
    inside = skip if with_callees else eval_frame._FrameAction.DEFAULT
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, inside))


def would_compile(callback: Any) -> bool:
    """Whether a frame callback of dynamo's before 2.9 is that of `torch.compile`, and not of `export` or `disable`."""
    return bool(callback) and not getattr(getattr(callback, "_torchdynamo_orig_callable", None), "_export", False)


# Tensors and storages
storage_address: Callable[[torch.UntypedStorage], int] = _C.StorageBase.data_ptr  # the subclass's method is hooked
tensor_address: Callable[[torch.Tensor], int] = _C.TensorBase.data_ptr  # and so is this one's
is_zero_tensor: Callable[[torch.Tensor], bool] = _C.TensorBase._is_zerotensor


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is one that `torch.func` made, or any other with no storage behind it."""
    return bool(_C._functorch.is_functorch_wrapped_tensor(tensor) or not _C._has_storage(tensor))


def identity_of(tensor: torch.Tensor | torch.UntypedStorage) -> int:
    """It stays when the Python object is made anew, and a later tensor may get it again."""
    return getattr(tensor, "_stands_for", tensor._cdata)


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether it is a wrapper that a `vmap` or another transform of `torch.func` has made."""
    return bool(_C._functorch.is_legacy_batchedtensor(tensor) or _C._functorch.is_functorch_wrapped_tensor(tensor))


def base_of(value: Any) -> Any:
    """The tensor that a view was made from. None for anything else."""
    return value._base if isinstance(value, torch.Tensor) else None


def has_own_dispatch(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not _C._disabled_torch_dispatch_impl


def set_lazy_bits(tensor: torch.Tensor, *, conj: bool, neg: bool) -> None:
    _C._set_conj(tensor, conj)
    _C._set_neg(tensor, neg)


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Its indices and values, whether or not it is coalesced."""
    return tensor._indices(), tensor._values()


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """Of a DTensor; any other tensor is its own."""
    return getattr(tensor, "_local_tensor", tensor)


def untyped(storage: torch.UntypedStorage | torch.TypedStorage) -> torch.UntypedStorage:
    """The public method warns that typed storages are deprecated."""
    return storage._untyped_storage if isinstance(storage, torch.TypedStorage) else storage


# Modules and autograd
MODULE_CALL: CodeType = torch.nn.Module._call_impl.__code__
RUN_BACKWARD: CodeType = torch.autograd.graph._engine_run_backward.__code__
current_autograd_node: Callable[[], Any] = _C._current_autograd_node
current_backward_pass: Callable[[], int] = _C._current_graph_task_id  # -1 outside any
next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr
sequence_number_of: Callable[[Any], int] = operator.methodcaller("_sequence_nr")  # of an autograd node
PARAMETERS, BUFFERS = "_parameters", "_buffers"  # a module's tables of its own tensors
WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")  # the one child of a wrapper
# The class through which each call of an autograd function reaches C++. Before 2.14 that is a base of `Function`.
APPLYING_CLASS = "Function" if RELEASE >= (2, 14) else "_SingleLevelFunction"
CHECKPOINT_GENERATOR = "_checkpoint_without_reentrant_generator" + "_impl" * (RELEASE >= (2, 14))
function_of: Callable[[Any], Any] = operator.attrgetter("_forward_cls")  # of a custom function's node
RecomputationEnds: type[Exception] = torch.utils.checkpoint._StopRecomputationError


def tensors_of(module: torch.nn.Module, table: str) -> list[tuple[str, torch.Tensor]]:
    return [item for item in list(vars(module).get(table, {}).items()) if isinstance(item[1], torch.Tensor)]


def children_of(module: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    return [item for item in list(vars(module).get("_modules", {}).items()) if isinstance(item[1], torch.nn.Module)]


def engine_roots(frame: FrameType) -> list[Any]:
    """The autograd nodes from which a call of RUN_BACKWARD began."""
    roots = frame.f_locals["t_outputs"]
    return [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]


@cache
def _saved_names(kind: type) -> list[str]:
    return [name.removeprefix("_raw_") for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_by(node: Any) -> Iterator[tuple[torch.Tensor, int, Callable[[], object]]]:
    """What an autograd node still holds: each tensor, its version now, and a function that unpacks it as backward does.

    It leaves out what hooks have packed, since unpacking would run them.
    """
    kind: type = type(node)
    for name in _saved_names(kind):
        try:
            raw = getattr(node, f"_raw_{name}")
        except RuntimeError:  # backward has freed it
            continue
        saved = [one for one in (raw if isinstance(raw, tuple) else [raw]) if one is not None]
        if all(getattr(one, "unpack_hook", True) is None for one in saved):
            unpack = partial(getattr, node, name if isinstance(node, _C._FunctionBase) else f"_{name}")
            yield from ((one.data, one.data._version, unpack) for one in saved if one.data is not None)


def attributes_of(thing: object) -> dict[str, Any]:
    """Those that can be read without running any of its code, with a module's parameters, buffers and children."""
    try:
        own = dict(object.__getattribute__(thing, "__dict__"))
    except AttributeError:
        return {}
    for name in ("_parameters", "_buffers", "_modules") if issubclass(type(thing), torch.nn.Module) else ():
        own |= own.pop(name, {})
    return own


def registered_backward(function: Any) -> tuple[Any, Any] | None:
    """For the autograd function that `register_autograd` makes: its op, and the backward that was registered."""
    if not function.__name__.startswith("GeneratedBackwardFor_"):
        return None
    known = inspect.getclosurevars(function.forward).nonlocals
    if "orig_forward" in known:  # a wrapper, which flattens lists of tensors
        known = inspect.getclosurevars(known["orig_forward"]).nonlocals
    return (known["op"], known["info"]._backward_fn) if {"op", "info"} <= known.keys() else None


def forward_of(function: Any) -> Callable[..., Any]:
    """What to call with the arguments that an autograd function's `apply` got, to run its forward again."""
    if (registered := registered_backward(function)) is None:
        return lambda *args: function.apply(*args)
    return lambda *args: registered[0](*args[:-1], **args[-1].keyword_only_args)


def gradient_shapes(node: Any) -> list[list[int]]:
    """Of the gradients that an autograd node takes."""
    return [list(one.shape) for one in node._input_metadata]


# Settings
BlasBackend, LinalgBackend = _C._BlasBackend, _C._LinalgBackend
_Accessors = tuple[Callable[..., Any], Callable[..., Any]]


def _fixed(value: object) -> _Accessors:
    """For a setting that this release does not have yet."""
    return lambda: value, lambda *_: None


def setting(getter: str, setter: str | None = None) -> _Accessors:
    """A global setting's getter and setter, by the names that follow `_get_` and `_set_`."""
    if getter == "cublas_allow_fp16_accumulation" and RELEASE < (2, 7):
        return _fixed(False)
    return getattr(_C, f"_get_{getter}"), getattr(_C, f"_set_{setter or getter}")


def fp32_precision(backend: str, family: str) -> _Accessors:
    """The older `allow_tf32` and `get_float32_matmul_precision` raise once the user has set `fp32_precision`."""
    if RELEASE < (2, 9):
        return _older_precision(backend, family)
    get, assign = setting("fp32_precision_getter", "fp32_precision_setter")
    return partial(get, backend, family), partial(assign, backend, family)


def _older_precision(backend: str, family: str) -> _Accessors:
    """The switches that came before `fp32_precision`, in its words."""
    if backend == "cuda":
        reduced, (is_on, switch) = "tf32", setting("cublas_allow_tf32" if family == "matmul" else "cudnn_allow_tf32")
    elif family == "matmul":
        reduced, (is_on, switch) = "bf16", _MEDIUM_PRECISION
    else:
        return _fixed("none")

    def assign(value: str) -> None:
        if is_on() != (value == reduced):  # both kinds of matrix product share one variable, so leave it if it agrees
            switch(value == reduced)

    return lambda: reduced if is_on() else "none", assign


_MEDIUM_PRECISION: _Accessors = (
    lambda: torch.get_float32_matmul_precision() == "medium",
    lambda is_on: torch.set_float32_matmul_precision("medium" if is_on else "highest"),
)
# What a script writes for a recorded setting, where this release has other words than the newest.
OLDER_SETTING_LINES = {
    "matmul_precision": 'torch.backends.cuda.matmul.allow_tf32 = {} == "tf32"',
    **dict.fromkeys(("conv_precision", "rnn_precision"), 'torch.backends.cudnn.allow_tf32 = {} == "tf32"'),
    "mkldnn_matmul_precision": 'torch.set_float32_matmul_precision("medium" if {} == "bf16" else "highest")',
} if RELEASE < (2, 9) else {}  # fmt: skip


# CUDA. None of these starts a context
current_cuda_device: Callable[[], int] = _in_cuda_builds("_cuda_getDevice")
current_raw_stream: Callable[[int], int] = _in_cuda_builds("_cuda_getCurrentRawStream")
has_cuda_context: Callable[[int], bool] = _in_cuda_builds("_cuda_hasPrimaryContext")
is_stream_capturing: Callable[[], bool] = _in_cuda_builds("_cuda_isCurrentStreamCapturing")


def synchronize_cuda() -> None:
    """With no change of device around it."""
    _C._cuda_synchronize()


def delay_stream(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def use_cuda_allocator(allocate: int | None, free: int | None) -> None:
    """By the addresses of two C functions."""
    _C._cuda_changeCurrentAllocator(_C._cuda_customAllocator(allocate, free))


# Collectives
def process_group_named(name: str) -> Any:
    return _C._distributed_c10d._resolve_process_group(name)


def backend_name(group: Any, device: torch.device) -> str:
    return str(group._get_backend(device).name())


def collectives_issued(group: Any) -> int:
    return int(group._get_sequence_number_for_group())
