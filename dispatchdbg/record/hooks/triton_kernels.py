"""Triton launches, as events of their own: the program's, and those inside a compiled region."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from dispatchdbg.model.events import Access
from dispatchdbg.ops.operator import leaves
from dispatchdbg.record.hooks.dispatch_mode import Inputs, RecordingMode


class TritonHooks:
    """A kernel that an op launches is part of that op, and gets no event."""

    def __init__(self, mode: RecordingMode) -> None:
        self._mode, self._recorder, self._session = mode, mode.recorder, mode.session

    def _stands_alone(self) -> bool:
        event = self._recorder.current
        return self._session.recording and torch.cuda.is_initialized() and not (event and event.plan.op)

    def kernel_launched(self, original: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        work = partial(original, kernel, *args, **kwargs)
        if kwargs.get("warmup") or not self._stands_alone():
            return work()
        inputs: Inputs = {}
        with self._session.guarded():
            for name, value in (*zip(kernel.arg_names, args, strict=False), *kwargs.items()):
                for label, item in leaves(name, value):
                    # A descriptor or a reinterpreted tensor keeps its memory in `base`.
                    tensor: Any = item if torch.is_tensor(item) else getattr(item, "base", None)
                    if torch.is_tensor(tensor):
                        # A kernel declares nothing, so it may write any argument. An unwritten one is an output.
                        inputs[label] = (
                            tensor,
                            Access.WRITE if self._recorder.memory.is_unwritten(tensor) else Access.UPDATE,
                        )
        return self._launch(kernel.fn.__name__, inputs, work)

    def generated_kernel_launched(self, original: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        work = partial(original, kernel, *args, **kwargs)
        if not self._stands_alone() or self._recorder.current is None:  # outside a region, Inductor is tuning it
            return work()
        return self._launch(kernel.inductor_meta.get("kernel_name", "kernel"), {}, work)

    def _launch(self, name: str, inputs: Inputs, work: Callable[[], Any]) -> Any:
        """Inside a compiled region, generated code calls the kernel, so it gets the region's line."""
        region, device = self._recorder.current, torch.device("cuda", torch.cuda.current_device())
        return self._mode.launch(f"triton.{name}", device, inputs, work, at=region.at if region else None)
