"""The state of a device's default random generator."""

import contextlib
from collections.abc import Iterator

import torch


def random_state(device: torch.device) -> torch.Tensor | None:
    """None for a device that does not give it."""
    if device.type == "cpu":
        return torch.default_generator.get_state()
    get_state = getattr(torch.get_device_module(device.type), "get_rng_state", None)
    return get_state(device) if get_state else None


def set_random_state(device: torch.device, state: torch.Tensor | None) -> None:
    if state is None:
        return
    if device.type == "cpu":
        torch.set_rng_state(state)
    elif device.type == "cuda":
        # Setting the generator itself would make cuDNN's RNNs draw a new seed for their dropout. This alias does not.
        index = torch.cuda.current_device() if device.index is None else device.index
        torch.cuda.init()
        torch.cuda.default_generators[index].graphsafe_get_state().set_state(state)
    else:
        torch.get_device_module(device.type).set_rng_state(state, device)


@contextlib.contextmanager
def drawing_from(device: torch.device, state: torch.Tensor | None) -> Iterator[None]:
    """The program's own numbers go on afterwards as if nothing had been drawn."""
    before = random_state(device)
    try:
        set_random_state(device, state)
        yield
    finally:
        set_random_state(device, before)
