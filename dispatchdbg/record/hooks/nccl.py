"""What torch.cuda.nccl and torch.cuda.comm, and so DataParallel, move between GPUs with no op."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from dispatchdbg.model.events import Access
from dispatchdbg.ops.operator import leaves
from dispatchdbg.record.core import Results
from dispatchdbg.record.hooks.front_end import FrontEnd, Inputs

# The leading parameters of each function.
_FUNCTIONS = {
    "_nccl_all_reduce": ("inputs", "outputs", "op", "streams", "comms"),
    "_nccl_reduce": ("inputs", "output", "root", "op", "streams", "comms"),
    "_nccl_broadcast": ("buffers", "root", "streams", "comms"),
    "_nccl_all_gather": ("inputs", "outputs", "streams", "comms"),
    "_nccl_reduce_scatter": ("inputs", "outputs", "op", "streams", "comms"),
    "_broadcast": ("input", "devices"),
    "_broadcast_out": ("input", "outputs"),
    "_broadcast_coalesced": ("inputs", "devices"),
}


class NcclHooks:
    """Records each exchange as one event that runs on all of its GPUs."""

    def __init__(self, front_end: FrontEnd) -> None:
        self._front_end = front_end

    def exchange(self, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        work = partial(original, *args, **kwargs)
        if not self._front_end.is_recording_here():
            return work()
        given = dict(zip(_FUNCTIONS[name], args, strict=False))
        named = _tensors(given)
        indices = [tensor.get_device() for tensor, _ in named.values() if tensor.is_cuda]
        indices += [index for index in _items(given.get("devices")) if isinstance(index, int) and index >= 0]
        if not indices:
            return work()
        device, *others = (torch.device("cuda", index) for index in dict.fromkeys(indices))
        results = Results.UNKNOWN  # with its own communicators, other processes take part, and a NaN may be theirs
        if given.get("comms") is None:  # a broadcast hands its input back among its results
            results = Results.NEW if "devices" in given else Results.ANYWHERE
        with self._front_end.suspended(), ExitStack() as streams:
            for stream in _items(given.get("streams")):  # so that our marks and digests go where the work does
                if isinstance(stream, torch.cuda.Stream):
                    streams.enter_context(torch.cuda.stream(stream))
            return self._front_end.launch(
                f"cuda.{name[1:]}", device, named, work, results=results, others=tuple(others)
            )


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Collection) and not torch.is_tensor(value) else [value]


def _tensors(given: dict[str, Any]) -> Inputs:
    named: Inputs = {}
    for parameter, value in given.items():
        found = leaves(parameter, value if torch.is_tensor(value) else _items(value))
        for number, (label, tensor) in enumerate(one for one in found if torch.is_tensor(one[1])):
            if parameter != "buffers":
                access = Access.WRITE if parameter.startswith("output") else Access.READ
            elif given.get("root") == 0 and given.get("comms") is None:
                access = Access.WRITE if number else Access.READ
            else:  # the sender is not known: torch checks `root`, and then sends from rank 0 all the same
                access = Access.UPDATE
            named[label] = (tensor, access)
    return named
