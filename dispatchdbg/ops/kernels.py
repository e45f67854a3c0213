"""A launch of a Triton kernel as the call of an op, so that it can be checked, and reproduced, like one."""

import gc
import hashlib
import inspect
import itertools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

from dispatchdbg.model.errors import UsageError
from dispatchdbg.ops import registry
from dispatchdbg.ops.arguments import Undecodable
from dispatchdbg.ops.call import Call, Outputs
from dispatchdbg.ops.operator import Operator, operator_of

NAMESPACE = "triton_kernel"
_DTYPE = "triton.language."  # how the text of one of Triton's dtypes begins
_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion")  # the only ones that a replay passes
_DEFINITIONS: dict[str, Callable[..., Any]] = {}  # by the hash of a kernel's source
_numbers = itertools.count()


def jit_function(target: Any) -> Any:
    """The kernel inside an autotuner or heuristics. None for anything else."""
    if (runtime := sys.modules.get("triton.runtime")) is None:
        return None
    while isinstance(target, runtime.KernelInterface) and not isinstance(target, runtime.JITFunction):
        target = target.fn
    return target if isinstance(target, runtime.JITFunction) else None


def source_hash(kernel: Any) -> str:
    return _hashed(kernel.src)


@cache
def _hashed(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()[:16]


def define(kernel: Any, function: Callable[..., Any]) -> None:
    wanted = [name for name, one in inspect.signature(function).parameters.items() if one.kind != one.VAR_KEYWORD]
    if unknown := [name for name in wanted if name not in kernel.arg_names]:
        raise UsageError(
            f"the reference of {kernel.fn.__name__} takes `{unknown[0]}`, which is none of the kernel's parameters: "
            f"{', '.join(kernel.arg_names)}"
        )
    _DEFINITIONS[source_hash(kernel)] = function


@cache
def imported(source: str) -> Any:
    """The kernel with this hash, among those that code has defined in this process."""
    if (runtime := sys.modules.get("triton.runtime")) is None:
        return None
    found = (thing for thing in gc.get_objects() if issubclass(type(thing), runtime.JITFunction))
    return next((kernel for kernel in found if source_hash(kernel) == source), None)


def plain(value: Any) -> Any:
    """An argument that is no tensor, as a trace can hold it."""
    value = getattr(value, "value", value) if type(value).__name__ == "constexpr" else value
    if type(value).__name__ == "dtype" and type(value).__module__.startswith("triton"):
        return _DTYPE + value.codegen_name()
    return value if value is None or type(value) in (bool, int, float, str) else object()


def _restored(value: Any) -> Any:
    if not (isinstance(value, str) and value.startswith(_DTYPE)):
        return value
    language = sys.modules["triton.language"]
    if not isinstance(dtype := vars(language).get(value.removeprefix(_DTYPE)), language.dtype):
        raise Undecodable
    return dtype


@dataclass(frozen=True, eq=False)
class KernelLaunch:
    """A kernel with its grid and scalars. Its op takes the tensors."""

    kernel: Any
    grid: tuple[int, ...]
    scalars: dict[str, Any]  # and options such as num_warps
    written: tuple[str, ...]

    @classmethod
    def of(cls, kernel: Any, arguments: Mapping[str, Any], written: tuple[str, ...]) -> "KernelLaunch":
        """From an event's `args`. Raises Undecodable."""
        grid, names = arguments.get("grid"), (*kernel.arg_names, *_OPTIONS)
        scalars = {name: _restored(value) for name, value in arguments.items() if name in names}
        if not isinstance(grid, list | tuple) or any(type(value) is object for value in scalars.values()):
            raise Undecodable
        return cls(kernel, tuple(grid), scalars, written)

    @property
    def has_definition(self) -> bool:
        return source_hash(self.kernel) in _DEFINITIONS

    @property
    def settings(self) -> dict[str, Any]:
        """Triton multiplies float32 matrices in TF32 unless a kernel says otherwise, whatever torch's settings are."""
        source = self.kernel.src
        return {"matmul_precision": "tf32"} if ".dot(" in source and "ieee" not in source else {}

    def call(self, tensors: dict[str, torch.Tensor]) -> Call:
        if {*tensors, *self.scalars} - set(_OPTIONS) != set(self.kernel.arg_names):
            raise Undecodable
        op = _operator(source_hash(self.kernel), self.kernel.fn.__name__, tuple(tensors), self.written)
        return Call(op, dict(tensors), through=_Launching(self, tuple(tensors)))

    def launch(self, **tensors: torch.Tensor) -> None:
        self.kernel[self.grid](**tensors, **self.scalars)


@dataclass(frozen=True)
class _Launching:
    launch: KernelLaunch
    names: tuple[str, ...]

    def __call__(self, *tensors: torch.Tensor) -> None:
        self.launch.launch(**dict(zip(self.names, tensors, strict=True)))


def launch_of(call: Call) -> KernelLaunch | None:
    return call.through.launch if isinstance(call.through, _Launching) else None


def _expected(call: Call) -> Outputs:
    launch = launch_of(call)
    assert launch is not None
    function = _DEFINITIONS[source_hash(launch.kernel)]
    parameters = inspect.signature(function).parameters
    takes_all = any(one.kind == one.VAR_KEYWORD for one in parameters.values())

    def define_outputs(*tensors: torch.Tensor) -> None:
        given = launch.scalars | dict(zip(call.arguments, tensors, strict=True))
        function(
            **{
                name: value
                for name, value in given.items()
                if name in parameters or (takes_all and name not in _OPTIONS)
            }
        )

    return replace(call, through=define_outputs).run_on_copies()


@cache
def _library() -> torch.library.Library:
    return torch.library.Library(NAMESPACE, "FRAGMENT")


@cache
def _operator(source: str, name: str, tensors: tuple[str, ...], written: tuple[str, ...]) -> Operator:
    """It is only a schema, which says what the kernel writes."""
    base = f"{name}_{next(_numbers)}"
    parameters = (f"Tensor(a{at}!) {one}" if one in written else f"Tensor {one}" for at, one in enumerate(tensors))
    _library().define(f"{base}({', '.join(parameters)}) -> ()")
    if source in _DEFINITIONS:
        registry.define(f"{NAMESPACE}.{base}", _expected)
    return operator_of(getattr(getattr(torch.ops, NAMESPACE), base).default)
