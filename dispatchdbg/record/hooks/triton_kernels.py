"""Triton launches, as events of their own: the program's, an autotuner's, and those inside a compiled region."""

import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.devices.base import own_work
from dispatchdbg.model.events import SOURCE, TRIAL, Access
from dispatchdbg.ops import kernels
from dispatchdbg.ops.operator import leaves
from dispatchdbg.record.core import Launch, OpenEvent, Results, Stores
from dispatchdbg.record.hooks.front_end import FrontEnd

_RECORDED_TRIALS = 2  # of the hundreds that an autotuner runs. The second shows whether it builds on the first


class _Tuning(threading.local):
    tuner: dict[str, Any] | None = None  # what the trace says of the autotuner whose trials this thread is running
    runs = 0


class TritonHooks:
    """A kernel that an op launches is part of that op, and gets no event."""

    def __init__(self, front_end: FrontEnd) -> None:
        self._front_end, self._recorder, self._session = front_end, front_end.recorder, front_end.session
        self._tuning = _Tuning()
        self._writes: dict[tuple[Any, ...], set[str]] = {}

    def _stands_alone(self) -> bool:
        event = self._recorder.current
        is_a_part = own_work.depth or (event and event.plan.op)
        return self._session.recording and torch.cuda.is_initialized() and not is_a_part

    def tuned(self, original: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._tuning.runs = 0
        return original(tuner, *args, **kwargs)

    def config_timed(self, original: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The autotuner's own ops, which clear caches and reset tensors, are not the program's."""
        if not self._stands_alone():
            return original(tuner, *args, **kwargs)
        has_hook = bool(tuner.user_defined_pre_hook or tuner.user_defined_post_hook or kwargs["config"].pre_hook)
        self._tuning.tuner = {"reset": [*tuner.reset_to_zero, *tuner.restore_value], "has_hook": has_hook}
        try:
            with self._front_end.suspended():
                return original(tuner, *args, **kwargs)
        finally:
            self._tuning.tuner = None

    def kernel_launched(self, original: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("warmup") or not self._stands_alone():
            return original(kernel, *args, **kwargs)
        tuning, launch = self._tuning, None
        tuning.runs += tuning.tuner is not None
        with self._session.guarded():
            given = _bound(kernel, args, kwargs)
            tensors = dict(_tensors(given))
            accesses = self._accesses(kernel, given, tensors)
            if tuning.tuner and tuning.runs > _RECORDED_TRIALS:
                for name in (name for name in tensors if accesses[name] != Access.READ):
                    self._recorder.memory.invalidate(tensors[name])
            else:
                device = torch.device("cuda", torch.cuda.current_device())
                launch = Launch(
                    f"triton.{kernel.fn.__name__}", device, tuple(accesses.items()), Results.ALL, subject=kernel
                )
                launch = launch if tuning.tuner else launch._replace(stores=Stores.ALL)
        if launch is None:
            with self._recorder.memory.lending():
                return original(kernel, *args, **kwargs)
        if callable(kwargs.get("grid")):
            kwargs["grid"] = kwargs["grid"](given)
        others = {name: kernels.plain(value) for name, value in (given | kwargs).items() if not torch.is_tensor(value)}
        others = {name: value for name, value in others.items() if name != "warmup"} | {
            "grid": _sizes(kwargs.get("grid"))
        }
        detail = {SOURCE: kernels.source_hash(kernel)} | (
            {TRIAL: {"run": tuning.runs, **tuning.tuner}} if tuning.tuner else {}
        )

        def run(event: OpenEvent) -> Any:
            if event.index >= 0:
                with self._session.guarded():
                    self._recorder.annotate(event, **detail)
            return original(kernel, *args, **kwargs)

        # Inside a compiled region, generated code calls the kernel, so it gets the region's line.
        at = region.at if (region := self._recorder.current) else self._front_end.locator.position(sys._getframe())
        return self._recorder.record(launch, list(tensors.values()), others, at, run)

    def _accesses(self, kernel: Any, given: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, Access]:
        """A kernel declares nothing, so its stores are looked up in its code. An unwritten tensor is an output."""
        written: Any = tensors
        if not self._session.options.light and tensors.keys() <= {
            name for name in given if torch.is_tensor(given[name])
        }:
            key = (kernel, *(_variant(value, at in kernel.constexprs) for at, value in enumerate(given.values())))
            if key not in self._writes:
                from dispatchdbg.compiler_compat import written_by_kernel

                with self._front_end.suspended(), self._recorder.memory.lending(), torch_compat.no_torch_function():
                    self._writes[key] = written_by_kernel(kernel, given)
            written = self._writes[key]
        unwritten = self._recorder.memory.is_unwritten
        return {
            name: Access.READ if name not in written else Access.WRITE if unwritten(tensor) else Access.UPDATE
            for name, tensor in tensors.items()
        }

    def generated_kernel_launched(self, original: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Only in a region with no stored graph, where a kernel's name is all that says what failed."""
        region = self._recorder.current  # outside a region, Inductor is tuning the kernel
        if region is None or getattr(region.work, "subject", None) or not self._stands_alone():
            return original(kernel, *args, **kwargs)
        name, work = kernel.inductor_meta.get("kernel_name", "kernel"), partial(original, kernel, *args, **kwargs)
        device = torch.device("cuda", torch.cuda.current_device())
        return self._front_end.launch(f"triton.{name}", device, {}, work, at=region.at)


def _bound(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """In the order of the kernel's parameters. One that is missing is left out, for Triton to report."""
    given = {one.name: one.default for one in kernel.params if one.has_default}
    given |= dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    return {name: given[name] for name in kernel.arg_names if name in given}


def _tensors(given: dict[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in given.items():
        for label, item in leaves(name, value):
            # A descriptor or a reinterpreted tensor keeps its memory in `base`.
            if torch.is_tensor(tensor := item if torch.is_tensor(item) else getattr(item, "base", None)):
                yield label, tensor


def _variant(value: Any, is_constant: bool) -> Any:
    """As much of an argument as Triton compiles a kernel anew for."""
    if torch.is_tensor(value):
        return value.dtype
    return repr(value) if is_constant else (type(value), type(value) is int and value == 1)


def _sizes(grid: Any) -> Any:
    return [kernels.plain(size) for size in grid] if isinstance(grid, list | tuple) else None
