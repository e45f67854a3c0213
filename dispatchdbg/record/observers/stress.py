"""The option `stress`: delays that make a rare race likely."""

import random
from collections import Counter

import torch

from dispatchdbg import torch_compat
from dispatchdbg.record.core import Observer, OpenEvent

_LONGEST_DELAY = 10_000_000  # GPU cycles, about 5 ms
_LEAST_CHANCE = 0.01


class Stress(Observer):
    """Holds a stream back before some events. That changes when work runs, and never in what order it may."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._calls: Counter[str] = Counter()
        self._stream = 0

    def before(self, event: OpenEvent, inputs: list[torch.Tensor]) -> None:
        if event.plan.device_type != "cuda":
            return
        name = event.work.name
        self._calls[name] += 1
        # Races live at copies and where streams meet. Elsewhere, a rare op gets as many delays as a common one.
        likely = event.plan.columns.get("non_blocking") or event.stream != self._stream
        self._stream = event.stream
        if self._random.random() < (0.5 if likely else max(0.5 / self._calls[name] ** 0.5, _LEAST_CHANCE)):
            with torch.cuda.device(event.plan.device):
                torch_compat.delay_stream(int(_LONGEST_DELAY * 10 ** -self._random.random()))
