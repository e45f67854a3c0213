"""Ops that compare their inputs with each other or with a step. They do not round them, so a tie has one answer."""

import torch

from dispatchdbg.ops.call import Call
from dispatchdbg.ops.precision import is_inexact
from dispatchdbg.ops.registry import declare, provides

declare(
    """floor ceil trunc frac sign round.default round.out _foreach_floor _foreach_ceil _foreach_trunc _foreach_frac
    _foreach_sign _foreach_round signbit isnan isinf isposinf isneginf heaviside logical_not logical_and logical_or
    logical_xor""",
    compared=("self", "other"),
)
# Back ends differ on whether they round the threshold to the tensor's dtype, so that is not listed.
declare(
    """threshold threshold_backward hardtanh_backward hardshrink hardshrink_backward softshrink_backward
    leaky_relu_backward hardsigmoid_backward""",
    compared=("self",),
)


def _in_common_dtype(call: Call, *names: str) -> Call:
    """Operands are compared after promotion. In float16, 1e-12 is 0 and 1e5 is Inf."""
    dtype = torch.result_type(*(call[name] for name in names))

    def promote(value: torch.Tensor | complex) -> torch.Tensor | complex:
        if isinstance(value, torch.Tensor):
            return value.to(dtype)
        return torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype).item()

    return call.with_arguments(**{name: promote(call[name]) for name in names}) if dtype.is_floating_point else call


@provides("prepare", "eq ne lt le gt ge", compared=("self", "other"))
def _promote_operands(call: Call) -> Call:
    is_in_place = call.op.is_in_place  # its result has the dtype that `self` had
    promoted = _in_common_dtype(call, "self", "other")
    return promoted.with_arguments(self=call["self"]) if is_in_place else promoted


@provides("prepare", "remainder fmod floor_divide", exact_tensors=True)
def _promote_integer_tensors(call: Call) -> Call:
    """Their kernels start from fmod, which is exact. So 8 % 4 is 0, and never 4."""
    promoted = _in_common_dtype(call, "self", "other")
    integers = (name for name in ("self", "other") if torch.is_tensor(call[name]) and not is_inexact(call[name].dtype))
    return call.with_arguments(**{name: promoted[name] for name in integers})


@provides("prepare", "bucketize searchsorted", compared=("self", "boundaries", "sorted_sequence"))
def _promote_with_boundaries(call: Call) -> Call:
    return _in_common_dtype(call, "self", "boundaries" if "boundaries" in call.arguments else "sorted_sequence")
