"""The stream on which checks do their work, so that the program's cached blocks stay as they are."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch


@cache
def _own_stream(device: torch.device) -> Any:
    return torch.get_device_module(device.type).Stream(device)


@contextmanager
def on_own_stream(device: torch.device) -> Iterator[None]:
    """It waits for the program's stream first, and for its own at the end."""
    if device.type == "cpu" or not hasattr(module := torch.get_device_module(device.type), "stream"):
        yield
        return
    stream = _own_stream(device)
    module.current_stream(device).synchronize()
    try:
        with module.stream(stream):
            yield
    finally:
        stream.synchronize()
