"""What lets a large call be checked in every element: its own accelerator, or an allowance of work on the CPU."""

import math
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

from dispatchdbg.ops import stock
from dispatchdbg.ops.call import CPU, Call
from dispatchdbg.ops.operator import Operator
from dispatchdbg.ops.registry import Place, is_classified, is_elementwise, rule_for
from dispatchdbg.ops.streams import on_own_stream

LARGEST_PIECE = 1 << 24  # far below 2**31, where kernels are most often wrong
SMALLEST_PIECE = 1 << 18
_BYTES_AN_ELEMENT = 192  # of a piece, for all the float64 tensors that its comparison holds at once
_ALLOWANCE = 1 << 28  # elements, which is some seconds of one core
_PRODUCTS_AN_ELEMENT = 256  # multiplications that take as long as comparing one element
_SLOW = 20  # float64 against float32. Data-centre GPUs are below 10 even against TF32, and the others 32 or 64
_MOST_SLOW_SECONDS = 0.25  # for one call's products
_MOST_SIGNATURES = 1 << 16


def multiplications(call: Call, tensors: dict[str, torch.Tensor]) -> float:
    """Exact for a matrix product, and near enough for a convolution."""
    largest = sorted(tensor.numel() for tensor in tensors.values())[-3:]
    return math.sqrt(math.prod(largest)) if rule_for(call.op).products else 0.0


class Signatures(set[Hashable]):
    """Of calls. Dynamic shapes make new ones without end, so it forgets."""

    def add(self, signature: Hashable) -> None:
        if len(self) >= _MOST_SIGNATURES:
            self.clear()
        super().add(signature)


class Accelerator:
    """A device that computes references."""

    def __init__(self, device: torch.device, piece: int = LARGEST_PIECE) -> None:
        """Raises RuntimeError or TypeError if it has no float64."""
        self.device, self.piece, self.needing_noise = device, piece, Signatures()
        if is_cuda := device.type == "cuda":
            room = max(torch.cuda.mem_get_info(device)[0] // 2 // _BYTES_AN_ELEMENT, SMALLEST_PIECE)
            self.piece = min(self.piece, 1 << room.bit_length() - 1)
        side = min(math.isqrt(self.piece), 2048)
        with self.working():
            # The stream's later blocks are cut from this one. Otherwise each new size would reserve its own.
            torch.empty(self.piece * _BYTES_AN_ELEMENT * is_cuda, dtype=torch.uint8, device=device)
            wide, narrow = (self._seconds_to_multiply(side, dtype) for dtype in (torch.float64, torch.float32))
        self.slowdown, self._multiplications_a_second = wide / narrow, side**3 / wide

    def _seconds_to_multiply(self, side: int, dtype: torch.dtype) -> float:
        matrix, times = torch.ones(side, side, dtype=dtype, device=self.device), []
        for _ in range(3):
            began = time.perf_counter()
            float((matrix @ matrix)[0, 0])
            times.append(time.perf_counter() - began)
        return min(times)

    @property
    def place(self) -> Place:
        return Place(self.device, self.piece)

    def place_for_first_look(self, op: Operator) -> Place:
        """Larger pieces, since a first look holds half as many tensors, or a quarter for the simplest ops."""
        rule = rule_for(op)
        holds_more = rule.reference or rule.scale or rule.wide_scale or op.random or op.base.startswith("_foreach")
        is_lean = rule.lean or (is_elementwise(op) and not holds_more)
        return Place(self.device, self.piece * (1 if self.piece == SMALLEST_PIECE else 4 if is_lean else 2))

    def is_too_slow_for(self, multiplications: float) -> bool:
        return self.slowdown > _SLOW and multiplications > _MOST_SLOW_SECONDS * self._multiplications_a_second

    def make_do_with_less(self) -> bool:
        """After it has run out of memory. False if its pieces cannot be smaller."""
        if could := self.piece > SMALLEST_PIECE:
            self.piece = max(self.piece // 4, SMALLEST_PIECE)
        return could

    @contextmanager
    def working(self) -> Iterator[None]:
        # Tuning would try every algorithm for each shape of piece, and empty the program's cache.
        tunes, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
        try:
            with on_own_stream(self.device):
                yield
        finally:
            torch.backends.cudnn.benchmark = tunes


@cache
def _measured(device: torch.device) -> Accelerator | None:
    try:
        return Accelerator(device)
    except (RuntimeError, TypeError):
        return None


class ReferenceDevices:
    """Chooses where a large call is checked. It owns the CPU's allowance, and the calls that it has glanced at."""

    def __init__(self, allowance: float | None = None) -> None:
        self._allowance = _ALLOWANCE if allowance is None else allowance
        self.glanced_at = Signatures()

    def accelerator_for(self, call: Call) -> Accelerator | None:
        """The call's own device, if it can safely run the reference. Solvers and the like can kill a context."""
        rule, device = rule_for(call.op), self._device_of(call)
        is_simple = rule.splits or rule.condense or rule.exact or is_elementwise(call.op)
        if device == CPU or not (is_simple and is_classified(call.op)) or rule.asserts or rule.own_layout:
            return None
        if stock.is_lost(call.op, device.type.upper()):  # the kernel under test would be its own reference
            return None
        return self._accelerator_of(device)

    def _accelerator_of(self, device: torch.device) -> Accelerator | None:
        return _measured(device)

    def _device_of(self, call: Call) -> torch.device:
        return call.indexed_device

    def can_afford(self, elements: float, multiplications: float) -> bool:
        """Whether the CPU is to check all of a large call. If so, that comes out of the allowance."""
        cost = elements + multiplications / _PRODUCTS_AN_ELEMENT
        if affords := cost <= self._allowance:
            self._allowance -= cost
        return affords
