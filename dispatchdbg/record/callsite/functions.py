"""Custom autograd functions: whose they are, and where each call was made."""

import inspect
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dispatchdbg import torch_compat
from dispatchdbg.record.callsite import frames
from dispatchdbg.record.callsite.sites import Resume
from dispatchdbg.record.core import Site


class Definition(NamedTuple):
    name: str
    parameters: list[str]
    library: bool


class Application(NamedTuple):
    """One call of a custom function or a checkpointed block. It holds no tensor, so it keeps no memory alive."""

    begin: int  # the index of its first boundary
    names: Sequence[str]  # of its arguments
    site: Site
    resume: Resume


class FunctionObserver:
    """Hears of the calls of custom functions. If it raises, the recording stops and the program goes on."""

    def forward_began(self, function: Any, call: Application, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Before any of its ops."""

    def forward_ended(self, call: Application, node: Any, outputs: dict[str, torch.Tensor]) -> None:
        """`node` is None if it raised, or if no output has a gradient."""

    def backward_began(self, node: Any, incoming: dict[str, torch.Tensor]) -> None:
        """Before any of its ops."""

    def backward_ended(self, node: Any, returned: dict[str, torch.Tensor]) -> dict[str, Any]:
        """Gives what to add to the `detail` of the last boundary."""
        return {}


def definition_of(function: Any) -> Definition | None:
    """None for torch's own functions, which wrap compiled regions, collectives and hooks."""
    if registered := torch_compat.registered_backward(function):
        op, backward = registered
        arguments = torch_compat.schema_of(op).arguments
        is_flattened = any("List[" in str(one.type) and "Tensor" in str(one.type) for one in arguments)
        name = str(op).removesuffix(".default")
        parameters = [] if is_flattened else [one.name for one in arguments if not one.kwarg_only]
    else:
        name, backward = function.__name__, function.backward
        backward = function.vjp if backward is torch.autograd.Function.backward else backward
        code = getattr(inspect.unwrap(function.forward), "__code__", None)
        takes_context = function.setup_context is torch.autograd.Function.setup_context
        parameters = list(code.co_varnames[takes_context : code.co_argcount]) if code else []
    code = getattr(inspect.unwrap(backward), "__code__", None)
    if code and frames.is_internal(code.co_filename):
        return None
    return Definition(name, parameters, bool(code) and _is_installed(inspect.unwrap(backward).__module__ or ""))


def _is_installed(module: str) -> bool:
    """Whether an installer put its package where it lies, be that in `site-packages` or in a folder of choice."""
    package = module.partition(".")[0]
    if not (file := getattr(sys.modules.get(package), "__file__", None)):
        return False
    return frames.frame_at(file, 0, "").library or any(Path(file).parent.parent.glob(f"{package}-*.dist-info"))
