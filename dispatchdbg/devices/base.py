"""The back end for any device, through torch's own blocking calls. The others refine it."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch

from dispatchdbg.devices.host import digest_memory, memory
from dispatchdbg.devices.layout import Layout
from dispatchdbg.model.digest import POSITION_BITS, Digest
from dispatchdbg.model.errors import first_line
from dispatchdbg.model.indexed import Selection
from dispatchdbg.store.journal import PIECE_BYTES, Journal, Segment

NO_STREAM = -1


class _OwnWork(threading.local):
    """Whether this thread is doing the tool's work. A wait that it makes meanwhile is not the program's."""

    depth = 0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        # The program may have asked torch to warn of, or raise at, each wait.
        strictness = torch.cuda.get_sync_debug_mode() if torch.cuda.is_initialized() else 0
        self.depth += 1
        try:
            if strictness:
                torch.cuda.set_sync_debug_mode(0)
            yield
        finally:
            self.depth -= 1
            if strictness:
                torch.cuda.set_sync_debug_mode(strictness)


own_work = _OwnWork()


class Listener(Protocol):
    """What a back end needs of a recording."""

    run: str
    journal: Journal

    def waited(self, device: str, reason: str) -> None: ...
    def warn(self, message: str) -> None: ...
    def abandon(self, error: BaseException) -> None: ...


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Backend:
    marks = False  # whether it queues progress marks
    digests_freely = False  # whether it can digest without making the host wait

    def __init__(self, device: torch.device, listener: Listener | None = None) -> None:
        self.device = device
        self.name = str(device)
        self.listener = listener

    def describe(self) -> dict[str, Any]:
        """What replay compares to tell whether it runs on the same set-up."""
        name_of = getattr(torch.get_device_module(self.device.type), "get_device_name", None)
        return {"name": name_of(self.device.index) if name_of else self.device.type}

    def stream(self) -> int:
        return NO_STREAM

    def is_capturing(self, stream: int) -> bool:
        """Whether work on this stream goes into a graph, and does not run now."""
        return False

    def begin(self, index: int, stream: int) -> None:
        """Queue an event's begin mark."""

    def end(self, index: int, stream: int) -> None:
        """Queue an event's end mark."""

    def plan(self, layouts: list[Layout]) -> Any:
        """Whatever can be prepared once for outputs of these layouts. One thread uses the plan."""
        return layouts

    def digest(
        self,
        plan: Any,
        segment: Segment,
        index: int,
        stream: int,
        tensors: Sequence[torch.Tensor],
        addresses: list[int],
    ) -> None:
        """Send the digests of an event's outputs to the trace, and mark its end."""
        for layout, tensor in zip(plan, tensors, strict=True):
            segment.write_digest(index << POSITION_BITS | layout.position, self.digest_now(tensor, layout))
        self.end(index, stream)

    def plan_indexed(self, selection: Selection, on_host: list[bool]) -> Any:
        """Like `plan`, for the elements that an op indexed, or None. `on_host` says which indices lie on the CPU."""
        return None

    def digest_indexed(self, plan: Any, segment: Segment, index: int, stream: int, addresses: list[int]) -> None:
        """Like `digest`. `addresses` are those of the first element of the written tensor, and then of each index."""
        raise NotImplementedError(f"{self.name} has made no such plan")

    def digest_now(self, tensor: torch.Tensor, layout: Layout) -> Digest:
        last = sum((size - 1) * step for size, step in zip(layout.shape, layout.stride, strict=True))
        with own_work():
            copy = as_bytes(tensor.untyped_storage())[layout.offset :][: max(last + 1, 0) * layout.itemsize].cpu()
        return digest_memory(copy.untyped_storage().data_ptr(), layout._replace(offset=0))

    def capture(self, segment: Segment, index: int, storage: torch.UntypedStorage, start: int, stop: int) -> None:
        """Send bytes of a storage to the trace, as the next op on the current stream will find them."""
        self._waited("to copy a value")
        for offset in range(start, stop, PIECE_BYTES):
            with own_work():
                copy = as_bytes(storage)[offset : min(offset + PIECE_BYTES, stop)].cpu()
            segment.append_value(index, offset - start, memory(copy.untyped_storage().data_ptr(), copy.numel()))

    def settle(self, stream: int) -> None:
        """Wait for the tool's own work on a stream that the program has just emptied."""

    def synchronize(self) -> None:
        """Wait for the device, and raise its error the way torch does."""
        which = () if self.device.type == "mps" else (self.device,)
        with own_work():
            torch.get_device_module(self.device.type).synchronize(*which)

    def is_busy(self) -> bool:
        """Whether the current stream has work left, asked without waiting."""
        return False

    def fault(self, stream: int) -> str | None:
        """What has killed the device so far, asked without waiting."""
        return None

    def error(self) -> str | None:
        """Wait for the device, and say what killed it, if anything did."""
        try:
            self.synchronize()
        except RuntimeError as error:
            return first_line(error)
        return None

    def close(self, *, release: bool = True) -> None:
        """Send what is left to the trace. To release what it holds, the device must be idle or dead."""

    def _waited(self, reason: str) -> None:
        if self.listener:
            self.listener.waited(self.name, reason)
