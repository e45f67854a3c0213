"""The lines of a script that restore torch's settings, in the words a user would write."""

from collections.abc import Mapping
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.ops import flags
from dispatchdbg.ops.operator import Operator
from dispatchdbg.replay.repro import literals

_MATMUL = "torch.backends.cuda.matmul"
_LINES = {
    "grad": "torch.set_grad_enabled({})",
    "deterministic": "torch.use_deterministic_algorithms({}, warn_only=True)",
    "threads": "torch.set_num_threads({})",
    "flush_denormal": "torch.set_flush_denormal({})",
    "mkldnn": "torch.backends.mkldnn.enabled = {}",
    "mkldnn_deterministic": "torch.backends.mkldnn.deterministic = {}",
    "nnpack": "torch.backends.nnpack.set_flags({})",
    **{
        f"{name}_sdp": f"torch.backends.cuda.enable_{name}_sdp({{}})"
        for name in ("flash", "mem_efficient", "cudnn", "math")
    },
    "math_sdp_reduction": "torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp({})",
    "fp16_reduction_cpu": "torch._C._set_cpu_allow_fp16_reduced_precision_reduction({})",
    **{
        f"mkldnn_{op}_precision": f"torch.backends.mkldnn.{op}.fp32_precision = {{}}"
        for op in ("matmul", "conv", "rnn")
    },
    "matmul_precision": f"{_MATMUL}.fp32_precision = {{}}",
    **{f"{op}_precision": f"torch.backends.cudnn.{op}.fp32_precision = {{}}" for op in ("conv", "rnn")},
    "cudnn": "torch.backends.cudnn.enabled = {}",
    "cudnn_benchmark": "torch.backends.cudnn.benchmark = {}",
    "cudnn_deterministic": "torch.backends.cudnn.deterministic = {}",
    "fp16_reduction": f"{_MATMUL}.allow_fp16_reduced_precision_reduction = {{}}",
    "bf16_reduction": f"{_MATMUL}.allow_bf16_reduced_precision_reduction = {{}}",
    "fp16_accumulation": f"{_MATMUL}.allow_fp16_accumulation = {{}}",
    **torch_compat.OLDER_SETTING_LINES,
}
# For these, the value is a member's name.
_MEMBERS = {
    "default_dtype": "torch.set_default_dtype(torch.{})",
    "blas": "torch.backends.cuda.preferred_blas_library(torch._C._BlasBackend.{})",
    "linalg": "torch.backends.cuda.preferred_linalg_library(torch._C._LinalgBackend.{})",
}
_MACHINE_SPECIFIC = {"threads"}


def lines_for(
    settings: Mapping[str, Any], device_type: str, op: Operator | None, defaults: Mapping[str, Any]
) -> list[str]:
    """Only what differs from a fresh torch. Values are read back from torch, so none is the trace's own text."""
    flags.apply(settings)
    found = []
    for name, value in flags.current(device_type, op).items():
        if value == defaults.get(name) and name not in _MACHINE_SPECIFIC:
            continue
        if name in _MEMBERS:
            found.append(_MEMBERS[name].format(value))
        elif name in _LINES:
            value = tuple(value) if isinstance(value, list) else value
            found.append(_LINES[name].format(literals.string(value) if isinstance(value, str) else repr(value)))
        else:
            found.append(literals.comment(f"The run also had {name} = {value}"))
    return found


def generator_line(device: torch.device, state: str) -> str:
    if device.type == "cpu":
        return f"torch.set_rng_state({state})"
    return f"torch.{device.type}.set_rng_state({state}, DEVICE)"
