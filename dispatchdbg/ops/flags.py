"""Global settings that change what an op computes."""

import contextlib
import json
import operator
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch

from dispatchdbg import torch_compat
from dispatchdbg.model import traits
from dispatchdbg.ops.arguments import DTYPES
from dispatchdbg.ops.operator import Operator
from dispatchdbg.ops.registry import is_classified, uses_libraries


class Flag(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]


def _native(name: str, setter: str | None = None) -> Flag:
    get, assign = torch_compat.setting(name, setter)
    return Flag(get, lambda value: assign(*(value if isinstance(value, list) else [value])))


def _precision(backend: str, op: str) -> Flag:
    return Flag(*torch_compat.fp32_precision(backend, op))


def _choice(name: str, kind: Any) -> Flag:
    flag = _native(name)
    return Flag(flag.get, lambda member: flag.set(kind.__members__[member]))


def _flushes_denormals(smallest: float = sys.float_info.min) -> bool:
    return smallest / 2 == 0  # torch has no getter, but Python's floats obey the same register


_get_deterministic, _set_deterministic = torch_compat.setting("deterministic_algorithms")
_get_priority, _set_priority = torch_compat.setting("sdp_priority_order")
_ALWAYS = {
    "grad": Flag(torch.is_grad_enabled, torch.set_grad_enabled),
    "default_dtype": Flag(torch.get_default_dtype, lambda name: torch.set_default_dtype(DTYPES[name])),
    "deterministic": Flag(_get_deterministic, partial(_set_deterministic, warn_only=True)),
}
_CPU = {
    "threads": Flag(torch.get_num_threads, lambda count: torch.set_num_threads(min(count, 1024))),
    "flush_denormal": Flag(_flushes_denormals, torch.set_flush_denormal),
}
_CPU_LIBRARIES = {
    "mkldnn": _native("mkldnn_enabled"),
    "mkldnn_deterministic": _native("mkldnn_deterministic"),
    "nnpack": _native("nnpack_enabled"),
    "fp16_reduction_cpu": _native("cpu_allow_fp16_reduced_precision_reduction"),
    **{f"mkldnn_{op}_precision": _precision("mkldnn", op) for op in ("matmul", "conv", "rnn")},
}
_CUDA_LIBRARIES = {
    **{f"{op}_precision": _precision("cuda", op) for op in ("matmul", "conv", "rnn")},
    "cudnn": _native("cudnn_enabled"),
    "cudnn_benchmark": _native("cudnn_benchmark"),
    "cudnn_deterministic": _native("cudnn_deterministic"),
    "fp16_reduction": _native("cublas_allow_fp16_reduced_precision_reduction"),
    "bf16_reduction": _native("cublas_allow_bf16_reduced_precision_reduction"),
    "fp16_accumulation": _native("cublas_allow_fp16_accumulation"),
    "blas": _choice("blas_preferred_backend", torch_compat.BlasBackend),
    "linalg": _choice("linalg_preferred_backend", torch_compat.LinalgBackend),
}
_ATTENTION = {
    **{
        f"{name}_sdp": _native(f"{name}_sdp_enabled", f"sdp_use_{name}")
        for name in ("flash", "mem_efficient", "cudnn", "math")
    },
    "math_sdp_reduction": _native("math_sdp_allow_fp16_bf16_reduction"),
    "sdp_priority": Flag(lambda: tuple(_get_priority()), _set_priority),
}
_ALL = _ALWAYS | _CPU | _CPU_LIBRARIES | _CUDA_LIBRARIES | _ATTENTION
AUTOCAST = "autocast"  # it is set for one call, and not by `apply`


# Libraries read these once, so a replay cannot set them. It can only see that its own differ.
_VARIABLES = """MKL_CBWR MKL_ENABLE_INSTRUCTIONS ONEDNN_MAX_CPU_ISA DNNL_MAX_CPU_ISA ONEDNN_DEFAULT_FPMATH_MODE
    DNNL_DEFAULT_FPMATH_MODE NVIDIA_TF32_OVERRIDE TORCH_ALLOW_TF32_CUBLAS_OVERRIDE CUBLAS_WORKSPACE_CONFIG
    CUBLAS_EMULATE_SINGLE_PRECISION CUBLAS_EMULATE_DOUBLE_PRECISION PYTORCH_TUNABLEOP_ENABLED"""


def variables() -> dict[str, str]:
    return {name: os.environ[name] for name in _VARIABLES.split() if name in os.environ}


def flags_for(device_type: str, op: Operator | None) -> dict[str, Flag]:
    """Only those that can matter to an op, since each is read on every call. With no op, all of the device's."""
    flags = _ALWAYS | (_CPU if device_type == "cpu" else {})
    if op is None or uses_libraries(op):
        flags |= {"cpu": _CPU_LIBRARIES, "cuda": _CUDA_LIBRARIES}.get(device_type, {})
    if op is None or op.family in traits.CALLS_ATTENTION or not is_classified(op):
        flags |= _ATTENTION
    return flags


@dataclass(frozen=True, eq=False)
class Readers:
    """The settings that a recording reads before each call of an op."""

    names: tuple[str, ...]
    getters: tuple[Callable[[], Any], ...]

    def read(self) -> dict[str, Any]:
        """As a trace has them."""
        return dict(_as_recorded(self.names, *map(operator.call, self.getters)))


@lru_cache(typed=True)
def _as_recorded(names: tuple[str, ...], *values: Any) -> Any:
    return json.loads(to_json(dict(zip(names, values, strict=True))))


def _readers(flags: Mapping[str, Flag]) -> Readers:
    return Readers(tuple(flags), tuple(flag.get for flag in flags.values()))


@cache
def readers_of(device_type: str, op: Operator, autocast_inside: Callable[[Operator, str], Any]) -> Readers:
    """How to find the autocast state that an op's inner ops get depends on the front end."""
    autocast = Flag(partial(autocast_inside, op, device_type), lambda _: None)
    return _readers(flags_for(device_type, op) | ({AUTOCAST: autocast} if op.calls_ops else {}))


def to_json(values: Mapping[str, Any]) -> str:
    return json.dumps(values, default=lambda value: getattr(value, "name", None) or str(value).removeprefix("torch."))


def current(device_type: str, op: Operator | None = None) -> dict[str, Any]:
    return _readers(flags_for(device_type, op)).read()


def apply(values: Mapping[str, Any]) -> None:
    """Set what this build of torch can."""
    for name, value in values.items():
        if name in _ALL:
            with contextlib.suppress(RuntimeError, TypeError, KeyError):
                _ALL[name].set(value)
